"""The limits on calls in progress, and idle or slow calls that must not block others."""

import queue
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import lexome
from lexome_protos.v1 import lexome_pb2 as pb
from lexome_protos.v1.lexome_pb2_grpc import LexomeStub
from lexome_server.rpc import admission
from lexome_server.rpc.admission import MAX_CONCURRENT_CALLS, CallCategory
from lexome_server.rpc.authentication import AccessPolicy
from lexome_server.storage import checkpoint_file
from limited_server import READ_TOKEN, TOKEN, block_writer, build_token_metadata
from oracle import parse_events
from processes import wait_until

METHOD_PATHS = {
    CallCategory.WRITE_STREAM: "/lexome.v1.Lexome/Learn",
    CallCategory.QUERY_STREAM: "/lexome.v1.Lexome/ClassifyMany",
    CallCategory.ANALYSIS: "/lexome.v1.Lexome/Explain",
    CallCategory.QUERY: "/lexome.v1.Lexome/Classify",
    CallCategory.CHANGE: "/lexome.v1.Lexome/Configure",
    CallCategory.PROGRESS_CHECK: "/lexome.v1.Lexome/GetProgress",
    CallCategory.HEALTH_CHECK: "/grpc.health.v1.Health/Check",
    CallCategory.HEALTH_WATCH: "/grpc.health.v1.Health/Watch",
}
IDLE_SECONDS = admission._MIN_IDLE_SECONDS + 0.1


def wait_for_finished_call(calls):
    return wait_until(lambda: [call for call in calls if call.done()])[0]


def test_idle_calls_in_every_slot_do_not_block_new_calls(start_server, monkeypatch):
    for category in CallCategory.QUERY_STREAM, CallCategory.ANALYSIS:  # WRITE_STREAM covers their full size
        monkeypatch.setitem(MAX_CONCURRENT_CALLS, category, 16)
    excess_count = 8
    requests = queue.SimpleQueue()
    with start_server() as (server, client), grpc.insecure_channel(server.address) as channel:
        model = client.create("m")
        idle_calls = [
            channel.stream_stream(METHOD_PATHS[category])(iter(requests.get, None))
            for category, slot_count in MAX_CONCURRENT_CALLS.items()
            for _ in range(slot_count + excess_count)
        ]
        try:
            wait_until(lambda: sum(call.done() for call in idle_calls) >= len(METHOD_PATHS) * excess_count)
            time.sleep(IDLE_SECONDS)
            server.mark_ready()
            assert client.healthy()
            assert model.learn(parse_events("a -> A")).learned == model.classify(["a"]).events_seen == 1
            assert model.configure(eta=0.5).settings.eta == 0.5
        finally:
            for call in idle_calls:
                requests.put(None)
                call.cancel()


def test_a_stream_that_lost_its_slot_resumes_with_its_next_event(start_server, monkeypatch):
    monkeypatch.setitem(MAX_CONCURRENT_CALLS, CallCategory.WRITE_STREAM, 1)
    with start_server() as (server, _), lexome.connect(server.address) as client:
        model = client.create("m")
        other_model = client.create("other")

        def iter_events():
            yield from parse_events("a -> A")
            model.info()
            with pytest.raises(lexome.ExhaustedError, match="1 streams in progress"):
                other_model.learn([])
            time.sleep(IDLE_SECONDS)
            other_model.learn([])
            yield from parse_events("a -> A")

        assert model.learn(iter_events()).events_seen == 2


def test_calls_waiting_on_one_model_leave_slots_for_queries_and_other_models(start_server, monkeypatch):
    monkeypatch.setitem(MAX_CONCURRENT_CALLS, CallCategory.ANALYSIS, 10)
    monkeypatch.setitem(MAX_CONCURRENT_CALLS, CallCategory.QUERY, 5)
    with start_server() as (server, client), grpc.insecure_channel(server.address) as channel:
        models = [client.create(name) for name in ("m", "other")]
        for model in models:
            model.learn(parse_events("a -> A"))
        with block_writer(server, "m"):
            calls = [LexomeStub(channel).Explain.future(pb.ExplainRequest(model="m", cues=["a"])) for _ in range(9)]
            rejected_call = wait_for_finished_call(calls)
            assert "8 analyses in progress for model 'm'" in rejected_call.details()
            assert [model.classify(["a"]).events_seen for model in models] == [1, 1]
            assert models[1].explain(["a"]).outcome == "A"
        assert [call.result().outcome for call in calls if call is not rejected_call] == ["A"] * 8


def test_the_read_only_token_leaves_slots_for_the_full_token(start_server, monkeypatch):
    monkeypatch.setitem(MAX_CONCURRENT_CALLS, CallCategory.QUERY, 5)
    monkeypatch.setattr(admission, "_MIN_IDLE_SECONDS", 600)
    requests = queue.SimpleQueue()
    with (
        start_server(access_policy=AccessPolicy(TOKEN, READ_TOKEN)) as (server, client),
        grpc.insecure_channel(server.address) as channel,
    ):
        model = client.create("m")
        method = channel.stream_unary(METHOD_PATHS[CallCategory.QUERY])
        calls = [method.future(iter(requests.get, None), metadata=build_token_metadata(READ_TOKEN)) for _ in range(5)]
        assert "4 queries in progress with the read-only token" in wait_for_finished_call(calls).details()
        assert model.learn(parse_events("a -> A")).learned == model.info().events_seen == 1
        for _ in calls:
            requests.put(None)


def test_unread_downloads_block_neither_learning_nor_a_restore(stub, create_model):
    model = create_model(eta=1e-4, eta_d=0)
    model.learn([(map(str, range(3000)), map(str, range(2000)))])
    matrix_download = stub.ReadMatrix(pb.ReadMatrixRequest(model=model.name, matrix="W"))
    export_download = stub.ExportModel(pb.ModelRequest(model=model.name))
    matrix_header = next(matrix_download)
    next(export_download)
    model.checkpoint("x")
    assert model.learn(parse_events("a -> A")).events_seen == 2
    assert model.restore("x", discard=True).events_seen == 1
    assert matrix_header.events_seen == 1
    assert sum(len(piece.cells) for piece in matrix_download) == 3000 * 2000 * 8
    export_download.cancel()


def test_queries_are_served_during_a_checkpoint(create_model, monkeypatch):
    model = create_model()
    model.learn(parse_events("a -> A"))
    classifications = []
    write_checkpoint = checkpoint_file.write_checkpoint

    def classify_and_write(*arguments):
        rules = [lexome.Gap(), lexome.ExpectedRank()]
        with ThreadPoolExecutor() as executor:
            classifications.extend(executor.map(lambda rule: model.classify(["a"], rule=rule), rules))
        write_checkpoint(*arguments)

    monkeypatch.setattr(checkpoint_file, "write_checkpoint", classify_and_write)
    model.checkpoint("x")
    assert [classification.events_seen for classification in classifications] == [1, 1]
