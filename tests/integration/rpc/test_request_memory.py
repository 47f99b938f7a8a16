"""Large, waiting and stalled requests, and the pools that they reserve memory from."""

import re
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import grpc
import pytest

import lexome
from lexome_protos.v1 import lexome_pb2 as pb
from lexome_server.rpc import admission, receive_limiter
from lexome_server.rpc.authentication import AccessPolicy
from limited_server import (
    EVENTS_PER_MEGABYTE,
    LONG_EVENT,
    READ_TOKEN,
    TOKEN,
    block_writer,
    build_large_request,
    build_token_metadata,
    count_classified_inputs,
    create_request_queue,
    start_limited_server,
)
from oracle import parse_events
from processes import start_server_process, wait_until

TWO_MEGABYTE_EVENT_COUNT = 2 * EVENTS_PER_MEGABYTE


@pytest.fixture
def limited(start_server, monkeypatch):
    with start_limited_server(start_server, monkeypatch) as limited_server:
        yield limited_server


def read_peak_rss_bytes(process):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak resident set size from /proc")
def test_peak_memory_is_bounded_for_over_limit_requests_and_for_many_legal_ones(tmp_path):
    with (
        start_server_process(tmp_path, "--memory", "100MB", stderr=subprocess.DEVNULL) as (process, address),
        lexome.connect(address) as client,
        grpc.insecure_channel(address) as channel,
    ):
        wait_until(client.healthy)
        client.create("m").learn([(list(LONG_EVENT.cues), ["A"])])
        initial_rss_bytes = read_peak_rss_bytes(process)
        classify_many = channel.stream_stream(
            "/lexome.v1.Lexome/ClassifyMany", response_deserializer=pb.ClassifyManyResponse.FromString
        )
        empty_events = b"\x0a\x01m\x12\x80\xc8\xd0\x07" + b"\x0a\x00" * 8_000_000
        with pytest.raises(grpc.RpcError, match=r"batch\.events has more than the limit of 65,536"):
            list(classify_many(iter([empty_events])))
        assert read_peak_rss_bytes(process) - initial_rss_bytes < 100 * 10**6
        data = build_large_request(pb.ClassifyManyRequest, "m", 15).SerializeToString()
        calls = [classify_many(iter([data]), timeout=600) for _ in range(32)]
        assert [count_classified_inputs(call) for call in calls] == [15 * EVENTS_PER_MEGABYTE] * 32
        assert read_peak_rss_bytes(process) - initial_rss_bytes < 800 * 10**6


def test_waiting_requests_block_neither_small_ones_nor_other_models_and_can_be_cancelled(limited):
    stub = limited.stub
    model = limited.client.create("m")
    other_model = limited.client.create("other")
    request = build_large_request(pb.LearnRequest, "m", 2)
    with block_writer(limited.server, "m"):
        calls = [stub.LearnBatch.future(request)]
        wait_until(lambda: limited.count_holders() == 2)  # its payload and its decoded batch
        calls += [stub.LearnBatch.future(request) for _ in range(3)]
        wait_until(lambda: limited.count_waiters() == 3)
        receipt = stub.LearnBatch(build_large_request(pb.LearnRequest, "other", 2), timeout=60)
        assert receipt.learned == TWO_MEGABYTE_EVENT_COUNT
        assert other_model.learn(parse_events("a -> A")).learned == 1
        responses = stub.ClassifyMany(iter([build_large_request(pb.ClassifyManyRequest, "m", 2)]), timeout=60)
        assert count_classified_inputs(responses) == TWO_MEGABYTE_EVENT_COUNT
        calls.pop().cancel()
        wait_until(lambda: limited.count_waiters() == 2)
        small_call = stub.LearnBatch.future(pb.LearnRequest(model="m", batch={"events": [{"cues": ["a"]}]}))
        step_count = stub.GetProgress(pb.ProgressRequest()).step_count
    assert [call.result().learned for call in calls] == [TWO_MEGABYTE_EVENT_COUNT] * 3
    assert small_call.result().learned == 1
    assert stub.GetProgress(pb.ProgressRequest()).step_count > step_count
    assert model.info().events_seen == 3 * TWO_MEGABYTE_EVENT_COUNT + 1
    wait_until(lambda: limited.count_holders() == 0)


def test_idle_streams_and_unread_classifications_hold_no_memory(limited):
    stub = limited.stub
    limited.client.create("m")  # every cue is unknown, so the responses are as large as the request
    limited.client.create("other")
    request_queue, requests = create_request_queue(build_large_request(pb.LearnRequest, "other", 2))
    learn_call = stub.Learn(requests)
    assert next(receipt for receipt in learn_call if receipt.learned == TWO_MEGABYTE_EVENT_COUNT)
    idle_calls = [stub.ClassifyMany(iter(request_queue.get, None)) for _ in range(3 * receive_limiter.PERMIT_COUNT)]
    idle_calls.append(learn_call)
    request = build_large_request(pb.ClassifyManyRequest, "m", 4)
    unread_calls = [stub.ClassifyMany(iter([request]), timeout=120) for _ in range(3)]
    first_counts = [len(next(call).cue_counts) for call in unread_calls]
    wait_until(lambda: limited.count_holders() == 0)
    for first_count, call in zip(first_counts, unread_calls, strict=True):
        assert first_count < first_count + count_classified_inputs(call) == 4 * EVENTS_PER_MEGABYTE
    assert not any(call.done() for call in idle_calls)
    for call in idle_calls:
        request_queue.put(None)
        call.cancel()


def test_a_stalled_call_is_cancelled_when_another_waits_for_its_memory(limited, monkeypatch):
    monkeypatch.setattr(admission, "_MIN_STALL_SECONDS", 0.2)
    limited.client.create("m").learn(parse_events("a -> A"))
    request = pb.CorrelateRequest(model="m", pairs={"first": ["A"] * 10_000, "second": ["A"] * 10_000})
    request_queue, requests = create_request_queue(request)
    stalled_call = limited.stub.Correlate(requests)
    wait_until(lambda: limited.count_holders() == 1)
    assert list(limited.stub.ReadMatrix(pb.ReadMatrixRequest(model="m", matrix="W", rows={"labels": ["A"] * 20_000})))
    assert stalled_call.code() == grpc.StatusCode.CANCELLED
    request_queue.put(None)


def test_solves_with_paused_uploads_neither_block_nor_cancel_each_other(limited, monkeypatch):
    monkeypatch.setattr(admission, "_MIN_STALL_SECONDS", 0)
    events = [pb.Event(cues=["a"], outcomes=["A"])] * 50
    paused_solves = []
    for model_name in "abc":
        limited.client.create(model_name).learn(parse_events("a -> A"))
        request_queue, requests = create_request_queue(pb.SolveRequest(model=model_name, batch={"events": events}))
        paused_solves.append((request_queue, limited.stub.Solve(requests, timeout=120)))
    for model_name in "abc":
        assert limited.client.model(model_name).solve(parse_events("a -> A")).events == 1
    for request_queue, call in paused_solves:
        request_queue.put(pb.SolveRequest(batch={"events": events}, last=True))
        request_queue.put(None)
        assert list(call)[-1].solution.events == 100


@pytest.mark.parametrize(
    ("token", "model_budget_bytes"),
    [(TOKEN, 10**9), (READ_TOKEN, 30 * 10**6)],
    ids=["full token and unused memory", "read-only token and no unused memory"],
)
def test_long_reads_on_two_models_do_not_block_other_reads(start_server, monkeypatch, token, model_budget_bytes):
    config = {"access_policy": AccessPolicy(TOKEN, READ_TOKEN), "memory": model_budget_bytes}
    events = [([f"c{index}"], [f"O{index}"]) for index in range(800)]  # the work on them takes a model's whole share
    inputs = [cues for cues, _ in events]
    batch = pb.Batch(events=[{"cues": cues, "outcomes": outcomes} for cues, outcomes in events])
    metadata = build_token_metadata(token)
    with start_limited_server(start_server, monkeypatch, **config) as limited, ExitStack() as blocked_writers:
        for model_name in ("a", "b", "other"):
            limited.client.create(model_name, eta_d=0).learn(events)
        long_calls = []
        for model_name in "ab":
            blocked_writers.enter_context(block_writer(limited.server, model_name))
            evaluate_request = pb.EvaluateRequest(model=model_name, batch=batch, last=True)
            rule = {"expected_rank": {"samples": 2000}}
            classify_request = pb.ClassifyManyRequest(model=model_name, batch=batch, rule=rule)
            long_calls.append(limited.stub.Evaluate(iter([evaluate_request]), metadata=metadata))
            long_calls.append(limited.stub.ClassifyMany(iter([classify_request]), metadata=metadata))
        wait_until(lambda: limited.count_holders() == len(long_calls))
        other_model = limited.client.model("other")
        assert len(list(limited.client.model("a").classify_many(inputs))) == 800
        assert len(list(other_model.classify_many(inputs))) == 800
        assert len(list(other_model.classify_many(inputs, rule=lexome.ExpectedRank()))) == 800
        assert other_model.evaluate(events).events == 800
        assert other_model.weights().shape == (800, 800)
        assert not any(call.done() for call in long_calls)
        blocked_writers.close()
        assert all(list(call) for call in long_calls)


def test_the_next_batch_is_transmitted_while_the_previous_one_is_learned(limited):
    is_transmitted = threading.Event()

    def iter_requests():
        yield pb.LearnRequest(model="m", batch={"events": [LONG_EVENT]})
        yield build_large_request(pb.LearnRequest, "m", 4)
        is_transmitted.set()  # gRPC requests the next message once flow control has let this one through

    limited.client.create("m")
    with block_writer(limited.server, "m"):
        call = limited.stub.Learn(iter_requests())
        assert is_transmitted.wait(60)
    assert list(call)[-1].learned == 1 + 4 * EVENTS_PER_MEGABYTE
