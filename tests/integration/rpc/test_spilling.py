"""Queries on a server that cannot write temporary files."""

import errno
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from lexome_protos.v1 import lexome_pb2 as pb
from lexome_server.rpc import batch_splitting, receive_limiter
from limited_server import (
    EVENTS_PER_MEGABYTE,
    LONG_EVENT,
    build_large_request,
    count_classified_inputs,
    start_limited_server,
)
from processes import wait_until


@pytest.fixture(params=["no free space", "no file descriptor", "failing writes"])
def limited(request, start_server, monkeypatch):
    """A limited server with a model "m", on which temporary files fail in one of three ways."""
    if request.param == "failing writes" and not Path("/dev/full").exists():
        pytest.skip("writes to /dev/full")

    def open_temporary_file(**_):
        if request.param == "no file descriptor":
            raise OSError(errno.EMFILE, "injected")
        return Path("/dev/full").open("r+b")

    with start_limited_server(start_server, monkeypatch) as limited_server, monkeypatch.context() as patches:
        model = limited_server.client.create("m", eta_d=0)
        model.learn([(list(LONG_EVENT.cues[:1]), ["A"]), (map(str, range(600)), map(str, range(600)))])
        model.classify(["0"])
        if request.param == "no free space":
            usage = shutil.disk_usage(".")._replace(free=0)
            patches.setattr(shutil, "disk_usage", lambda _: usage)
        patches.setattr(tempfile, "TemporaryFile", open_temporary_file)
        yield limited_server


def test_concurrent_large_classifications_are_served_in_order(limited, monkeypatch):
    monkeypatch.setattr(batch_splitting, "MAX_PART_LABELS", 700)
    request = build_large_request(pb.ClassifyManyRequest, "m", 3)
    expected_cues = [f"{index:04000}" for index in range(len(request.batch.events))]
    for event, cue in zip(request.batch.events, expected_cues, strict=True):
        event.cues[:] = [cue] * 4
    calls = [limited.stub.ClassifyMany(iter([request] * 2), timeout=120) for _ in range(3)]
    with ThreadPoolExecutor(len(calls)) as executor:
        for responses in executor.map(list, calls):
            assert [cue for response in responses for cue in response.unknown_cues] == 2 * expected_cues
    wait_until(lambda: limited.count_holders() == 0)


def test_large_responses_are_sent(limited):
    request = build_large_request(pb.ClassifyManyRequest, "m", 2)
    responses = list(limited.stub.ClassifyMany(iter([request]), timeout=120))
    assert len(responses) > 1
    assert count_classified_inputs(responses) == 2 * EVENTS_PER_MEGABYTE


def test_more_concurrent_analyses_than_permits_are_served(limited):
    requests = [pb.EvaluateRequest(model="m", last=is_last) for is_last in (False, True)]
    for request in requests:
        for index in range(300):
            request.batch.events.add(cues=[f"{index:04000}"], outcomes=["A"])
    calls = [limited.stub.Evaluate(iter(requests), timeout=120) for _ in range(2 * receive_limiter.PERMIT_COUNT)]
    for call in calls:
        assert [evaluation.events for report in call for evaluation in report.evaluations] == [600]
    assert limited.client.model("m").weights().shape == (601, 601)
