"""Repeated requests are applied once, and interrupted runs resume."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import lexome
from lexome_protos.v1 import lexome_pb2 as pb
from lexome_protos.v1.lexome_pb2_grpc import LexomeStub
from lexome_server.model import producer_table
from oracle import assert_close, parse_events

pytestmark = pytest.mark.backend


def send_events(stub, model_name, event_offset, event_count, producer="p", request_number=1):
    """Send identical events in one Learn call, and return its last receipt."""
    request = pb.LearnRequest(
        model=model_name,
        batch=pb.Batch(events=[pb.Event(cues=["a"], outcomes=["A"])] * event_count),
        id={"producer": producer, "number": request_number},
        sequence=event_offset,
    )
    return list(stub.Learn(iter([request])))[-1]


def test_resent_events_are_skipped(stub, create_model):
    model = create_model()
    attempts = [(0, 3), (0, 3), (1, 4), (0, 1), (5, 1)]
    assert [send_events(stub, model.name, *attempt).learned for attempt in attempts] == [3, 3, 5, 5, 6]
    assert send_events(stub, model.name, 0, 1, request_number=2).learned == 1
    assert send_events(stub, model.name, 0, 1, producer="other").learned == 1
    assert_close(model.weights(), [[1 - 0.9**8]])
    for message, attempt in [("request number 1 is stale", (6, 1)), ("has learned 1 of its", (2, 1, "other"))]:
        with pytest.raises(grpc.RpcError, match=message) as error_info:
            send_events(stub, model.name, *attempt)
        assert error_info.value.code() == grpc.StatusCode.ABORTED


def test_retries_concurrent_with_their_original_are_applied_once(stub, create_model):
    model = create_model(eta=1e-4)
    with ThreadPoolExecutor() as executor:
        receipts = executor.map(lambda _: send_events(stub, model.name, 0, 9000), range(3))
        assert {receipt.learned for receipt in receipts} == {9000}
    assert_close(model.weights(), [[1 - (1 - 1e-4) ** 9000]])


def test_every_change_is_idempotent_across_a_restart(start_server):
    def send_changes(stub):
        stub.CreateModel(pb.CreateModelRequest(model="m", settings={"eta": 0.1}, id={"producer": "create"}))
        stub.Configure(pb.ConfigureRequest(model="m", settings={"eta": 0.2}, id={"producer": "configure"}))
        stub.CreateCheckpoint(pb.CheckpointRequest(model="m", name="x"))
        stub.RestoreCheckpoint(pb.RestoreRequest(model="m", name="x", id={"producer": "restore"}))
        send_events(stub, "m", 0, 2)
        stub.ForkModel(pb.ForkRequest(model="m", name="copy", id={"producer": "fork"}))

    infos_by_run = []
    for is_first_run in True, False:
        with start_server() as (server, client), grpc.insecure_channel(server.address) as channel:
            send_changes(LexomeStub(channel))
            if is_first_run:
                client.model("m").configure(eta=0.3)
                client.model("copy").learn(parse_events("b -> B"))
            infos_by_run.append([client.model(name).info() for name in ("m", "copy")])
    assert infos_by_run[0] == infos_by_run[1]


def test_request_cannot_resume_after_a_restore(stub, create_model):
    model = create_model()
    model.checkpoint("empty")
    send_events(stub, model.name, 0, 2)
    model.restore("empty")
    with pytest.raises(grpc.RpcError, match="was restored"):
        send_events(stub, model.name, 0, 3)
    assert model.info().events_seen == 0


def test_old_producers_are_evicted_but_resume_points_are_not(monkeypatch):
    monkeypatch.setattr(producer_table, "MAX_PRODUCER_COUNT", 2)
    producers = producer_table.ProducerTable({})
    producers.record_progress("file", producer_table.ProducerProgress(0, "", "source", "fingerprint"))
    for name in "abac":
        producers.record_progress(name, producer_table.ProducerProgress(0, ""))
    assert list(producers.to_json()) == ["a", "c", "file"]


def test_resume_works_after_a_rejection_or_a_move_but_not_after_an_edit_or_a_restore(create_model, tmp_path):
    original_path = tmp_path / "events.tab"
    original_path.write_text("a\tA\n" + "_".join(map(str, range(200))) + "\tB\nc\tC\n")
    model = create_model()
    with pytest.raises(lexome.DivergenceError):
        model.learn(lexome.read(original_path), resume=True)  # there is no resume point, so it starts at event 1
    model.configure(eta=0.001)
    model.checkpoint("x")
    moved_path = tmp_path / "moved.tab"
    moved_path.write_bytes(original_path.read_bytes())
    receipt = model.learn(lexome.read(moved_path), resume=True)
    assert (receipt.resumed, receipt.learned, receipt.events_seen) == (1, 3, 3)
    with pytest.raises(lexome.InvalidInputError, match="has changed"):
        model.learn(lexome.read(original_path, moved_path), resume=True)
    assert model.learn(lexome.read(moved_path)).events_seen == 6
    moved_path.write_text("a\tA\n")
    with pytest.raises(lexome.InvalidInputError, match="has changed"):
        model.learn(lexome.read(moved_path), resume=True)
    model.restore("x")
    with pytest.raises(lexome.AbortedError, match="was restored"):
        model.learn(lexome.read(original_path), resume=True)
    with pytest.raises(lexome.InvalidInputError, match="only regular files"):
        model.learn(parse_events("a -> A"), resume=True)
    assert model.info().events_seen == 1
