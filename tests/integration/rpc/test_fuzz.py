"""Seeded random requests for every method, on a server with little memory."""

import math
import os
import random
import resource
import subprocess
from typing import NamedTuple

import grpc
import numpy as np
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message_factory import GetMessageClass

import lexome
from lexome_server.rpc.interceptor import SERVICE
from oracle import parse_events
from processes import start_server_process

CALL_COUNT = int(os.environ.get("FUZZ_CALLS", "5000"))
EXPECTED_STATUSES = {
    "OK",
    "INVALID_ARGUMENT",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "FAILED_PRECONDITION",
    "ABORTED",
    "RESOURCE_EXHAUSTED",
}
# ReadHidden is valid for only one of the three models.
FREQUENT_METHODS = [SERVICE.methods_by_name[name] for name in ("Learn", "ReadHidden")]
FREQUENT_FIELDS = {
    "model",
    "name",
    "batch",
    "events",
    "cues",
    "outcomes",
    "last",
    "matrix",
    "cue_count",
    "every",
    "k",
    "equilibrium",
}


class FieldValues(NamedTuple):
    common: list  # chosen nine times in ten, so that calls also pass validation
    rare: list


VALUES_BY_TYPE = {
    Field.TYPE_STRING: FieldValues(
        ["a", "b", "c", "x y"], ["", "\0", "../a", "é" * 3000, "float64", "count", "\n", "😀"]
    ),
    Field.TYPE_DOUBLE: FieldValues([0.01, 0.5, 1], [0, -1, 30, 1e9, 1e-30, 1e-320, 1e300, math.inf, math.nan]),
    Field.TYPE_BYTES: FieldValues([b"", b"a\0", b"\1\0\0\0"], [b"\0", b"\xff\0", b"\xff" * 4, b"\xff" * 8, b"\x89HDF"]),
    Field.TYPE_BOOL: FieldValues([True], [False]),
    Field.TYPE_ENUM: FieldValues([1, 2, 2, 3], [0, 99, -1]),
    Field.TYPE_INT32: FieldValues([1, 2, 3], [0, -1]),
    Field.TYPE_UINT32: FieldValues([0, 1, 2, 3], [5, 64, 1000, 2**31 - 1]),
    Field.TYPE_UINT64: FieldValues([0, 1, 2, 3], [5, 64, 1000, 2**31 - 1, 2**64 - 1]),
}


def generate_value(field, rng):
    if field.message_type is not None:
        return generate_message(field.message_type, rng)
    values = VALUES_BY_TYPE[field.type]
    return rng.choice(values.rare if rng.random() < 0.1 else values.common)


def generate_message(descriptor, rng):
    values_by_name = {}
    for field in descriptor.fields:
        probability = 0.95 if field.name in FREQUENT_FIELDS and descriptor.name != "Settings" else 0.2
        if rng.random() >= probability:
            continue
        if field.is_repeated:
            elements = [generate_value(field, rng) for _ in range(rng.randrange(4))]
            is_map = field.message_type is not None and field.message_type.GetOptions().map_entry
            values_by_name[field.name] = {entry.key: entry.value for entry in elements} if is_map else elements
        else:
            values_by_name[field.name] = generate_value(field, rng)
    return GetMessageClass(descriptor)(**values_by_name)


def generate_request(method, rng):
    """Return a serialized random request. In one of ten, a byte is replaced by up to two random bytes."""
    data = generate_message(method.input_type, rng).SerializeToString()
    if rng.random() < 0.9 or not data:
        return data
    index = rng.randrange(len(data))
    return data[:index] + rng.randbytes(rng.randrange(3)) + data[index + 1 :]


def send_random_calls(channel, rng):
    """Check the status of each call, and return the names of the methods that succeeded at least once."""
    succeeded_methods = set()
    for _ in range(CALL_COUNT):
        method = rng.choice([*SERVICE.methods, *FREQUENT_METHODS * 4])
        if method.name == "DeleteModel" and rng.random() < 0.95:
            continue
        requests = [generate_request(method, rng) for _ in range(rng.choice([1, 1, 1, 1, 0, 3]))]
        try:
            list(channel.stream_stream(f"/{SERVICE.full_name}/{method.name}")(iter(requests), timeout=60))
            succeeded_methods.add(method.name)
        except grpc.RpcError as error:
            assert error.code().name in EXPECTED_STATUSES, (method.name, requests, error.details())
            assert "out of memory" not in error.details()
    return succeeded_methods


def test_random_requests_cause_no_internal_error_and_corrupt_no_model(tmp_path):
    with (
        start_server_process(tmp_path, "--memory", "100MB", stderr=subprocess.DEVNULL) as (process, address),
        grpc.insecure_channel(address) as channel,
        lexome.connect(address) as client,
    ):
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (3 * 2**30,) * 2)
        client.create("unrelated").learn(parse_events("a -> A"))
        client.create("b", kind="srn")
        client.create("c", kind="competitive")
        succeeded_methods = send_random_calls(channel, random.Random(0))
        assert set(SERVICE.methods_by_name) - succeeded_methods <= {"ImportModel"}  # it has its own fuzz test
        expected_weights = {name: client.model(name).weights(layer=0) for name in client.models()}
        assert all(np.isfinite(weights).all() for weights in expected_weights.values())
        process.kill()
    with lexome.open(tmp_path) as client:
        assert client.model("unrelated").info().events_seen == 1
        for name, weights in expected_weights.items():
            np.testing.assert_allclose(client.model(name).weights(layer=0), weights, rtol=1e-4)
