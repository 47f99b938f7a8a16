"""A server's peak resident memory under concurrent requests of the largest legal size. Linux only.

Each case has a server of its own, with `--memory 100MB`, and each caller has its own connection. By default, each
method runs with one shape of request. With `--shapes`, each method runs with each of the specified shapes.
"""

import string
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice, product
from typing import NamedTuple

import grpc
import numpy as np

from harness import create_parser, get_peak_memory_bytes, start_server
from lexome_protos.limits import MAX_BATCH_TEXT_LENGTH
from lexome_protos.v1 import lexome_pb2 as pb

REQUEST_TYPES = {"ClassifyMany": pb.ClassifyManyRequest, "Learn": pb.LearnRequest, "Evaluate": pb.EvaluateRequest}
CHARACTERS = string.ascii_letters + string.digits
OUTCOME_COUNT = 10


class CaseResult(NamedTuple):
    idle_rss_bytes: int
    peak_rss_bytes: int
    statuses: list[str]  # of each call
    seconds: float


def build_packed_batch(cue_lists):
    """Return a batch with one event for each list of cues, all with the same outcome."""
    event_count = len(cue_lists)
    cues = pb.PackedLabels(
        labels="".join("\0".join([*labels, ""]) for labels in cue_lists).encode(),
        counts=np.array([len(labels) for labels in cue_lists], "<u4").tobytes(),
    )
    outcomes = pb.PackedLabels(labels=b"0\0" * event_count, counts=np.ones(event_count, "<u4").tobytes())
    return pb.Batch(packed=pb.PackedEvents(cues=cues, outcomes=outcomes))


def build_packed_tiny(byte_count):
    """Return packed events with one-byte labels, which is the most labels for the size."""
    event_count = byte_count // (4 * len(CHARACTERS) + 10)
    return build_packed_batch([2 * CHARACTERS] * event_count)


def build_packed_distinct(byte_count):
    """Return packed events whose labels all differ. They fit no model of 100 MB, so they are not learned."""
    labels = map("".join, product(CHARACTERS, repeat=4))
    event_count = byte_count // 510
    return build_packed_batch([[next(labels) for _ in range(100)] for _ in range(event_count)])


def build_listed_tiny(byte_count):
    """Return a list of events with one-byte labels, which takes the most memory to parse."""
    event = pb.Event(cues=2 * CHARACTERS, outcomes=["0"])
    return pb.Batch(events=[event] * (byte_count // (event.ByteSize() + 3)))


def build_listed_long(byte_count):
    """Return a list of events with labels of 4,000 bytes."""
    event = pb.Event(cues=[4000 * character for character in "abcd"], outcomes=["0"])
    return pb.Batch(events=[event] * (byte_count // (event.ByteSize() + 3)))


def build_text(byte_count):
    """Return the most text that a request may have, in characters of 4 bytes, padded with long sequence names."""
    text = "".join(chr(0x20000 + index) for index in range(32))
    event = pb.Event(text=text, outcomes=["0"], sequence="s" * 100)
    return pb.Batch(events=[event] * min(MAX_BATCH_TEXT_LENGTH // len(text), byte_count // (event.ByteSize() + 3)))


BATCH_BUILDERS = {
    "packed-tiny": build_packed_tiny,
    "packed-distinct": build_packed_distinct,
    "listed-tiny": build_listed_tiny,
    "listed-long": build_listed_long,
    "text": build_text,
}
DEFAULT_SHAPES = {"ClassifyMany": "listed-long", "Learn": "packed-tiny", "Evaluate": "packed-tiny"}


def send_request(address, method, data):
    """Return the name of the call's status code."""
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    with grpc.insecure_channel(address, options) as channel:
        try:
            for _ in channel.stream_stream(f"/lexome.v1.Lexome/{method}")(iter([data]), timeout=3600):
                pass
        except grpc.RpcError as error:
            return error.code().name
    return "OK"


def measure_case(method, batch, arguments):
    """Send `batch` to `method` from all callers at once, and return a `CaseResult`."""
    with (
        tempfile.TemporaryDirectory() as directory,
        start_server(directory, "--memory", "100MB") as (client, address, pid, _),
    ):
        requests = []
        for index in range(arguments.models):
            model = client.create(f"m{index}", eta=1e-5, eta_d=0, ngrams=arguments.ngrams)
            model.learn([(list(CHARACTERS), [str(outcome)]) for outcome in range(OUTCOME_COUNT)])
            request = REQUEST_TYPES[method](model=model.name, batch=batch)
            if method == "Evaluate":
                request.last = True
            requests.append(request.SerializeToString())
        idle_rss_bytes = get_peak_memory_bytes(pid)
        start_time = time.perf_counter()
        with ThreadPoolExecutor(arguments.callers) as executor:
            statuses = list(
                executor.map(partial(send_request, address, method), islice(cycle(requests), arguments.callers))
            )
        return CaseResult(idle_rss_bytes, get_peak_memory_bytes(pid), statuses, time.perf_counter() - start_time)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--callers", type=int, default=32)
    parser.add_argument("--models", type=int, default=1, help="the number of models to distribute the callers over")
    parser.add_argument("--megabytes", type=float, default=15, help="the size of each request")
    parser.add_argument("--ngrams", type=int, nargs="+", default=[3])
    parser.add_argument("--methods", nargs="+", choices=REQUEST_TYPES, default=list(REQUEST_TYPES))
    parser.add_argument("--shapes", nargs="+", choices=BATCH_BUILDERS)
    arguments = parser.parse_args()
    print("| Method | Shape | Request | Answered | Idle RSS | Peak RSS | Time |\n|---|---|---|---|---|---|---|")
    for method in arguments.methods:
        for shape in arguments.shapes or [DEFAULT_SHAPES[method]]:
            if (method, shape) == ("Learn", "packed-distinct"):
                continue
            batch = BATCH_BUILDERS[shape](int(arguments.megabytes * 1e6))
            result = measure_case(method, batch, arguments)
            failures = "".join(f", {status}" for status in sorted(set(result.statuses) - {"OK"}))
            answered = f"{result.statuses.count('OK')} of {len(result.statuses)}{failures}"
            print(
                f"| {method} | {shape} | {batch.ByteSize() / 1e6:.1f} MB | {answered} "
                f"| {result.idle_rss_bytes / 1e6:.0f} MB | {result.peak_rss_bytes / 1e6:.0f} MB "
                f"| {result.seconds:.0f} s |",
                flush=True,
            )


if __name__ == "__main__":
    main()
