"""The gRPC API as a client in another language sees it."""

import errno
import struct
from dataclasses import fields

import grpc
import pytest

import lexome
from lexome_protos.v1 import lexome_pb2 as pb
from lexome_server.rpc import learning_handlers
from oracle import assert_close, parse_events

VALID_EVENT = pb.Event(cues=["a"], outcomes=["A"])


def learn_batches(stub, model_name, *batches):
    return stub.Learn(pb.LearnRequest(model=model_name, batch=batch) for batch in batches)


def build_batch(*events):
    return pb.Batch(events=events)


def pack_counts(counts):
    return struct.pack(f"<{len(counts)}I", *counts)


def build_packed_batch(cue_bytes, cue_counts, outcome_bytes=b"", outcome_counts=None, cue_values=b""):
    if outcome_counts is None:
        outcome_counts = [0] * len(cue_counts)
    cues = pb.PackedLabels(labels=cue_bytes, counts=pack_counts(cue_counts), values=cue_values)
    outcomes = pb.PackedLabels(labels=outcome_bytes, counts=pack_counts(outcome_counts))
    return pb.Batch(packed=pb.PackedEvents(cues=cues, outcomes=outcomes))


def test_event_lists_and_packed_events_are_learned_with_pyndl_parameters(stub, client):
    settings = pb.Settings(alpha=0.5, betas=[0.4, 0.2], lambda_=2, dtype="float64")
    stub.CreateModel(pb.CreateModelRequest(model="raw", settings=settings))
    batches = [build_batch(VALID_EVENT), pb.Batch(), build_packed_batch(b"a\0", [1], b"B\0", [1])]
    assert [receipt.learned for receipt in learn_batches(stub, "raw", *batches)][-3:] == [1, 1, 2]
    assert_close(client.model("raw").weights(), [[0.36], [0.4]])


def test_text_is_learned_and_classified_with_default_options(stub, create_model):
    model = create_model(eta=0.2)
    list(learn_batches(stub, model.name, build_batch(pb.Event(text="Mary", outcomes=["MARY"]))))
    assert stub.Classify(pb.ClassifyRequest(model=model.name, text="mary!")).outcomes == ["MARY"]


@pytest.mark.parametrize(
    ("batch", "message", "learned_count"),
    [
        (build_batch(VALID_EVENT, {"text": "x", "cues": ["x"]}), "event 3: specify text or cues", 2),
        (
            build_batch(VALID_EVENT, {"cues": ["x", "y"], "cue_values": [1]}),
            "event 3: cue_values has 1 values for 2",
            2,
        ),
        (build_batch(VALID_EVENT, {"outcomes": ["X\0"]}), "event 3: outcomes: .* NUL", 2),
        (
            build_batch(VALID_EVENT, {"cues": ["x", "x"], "cue_values": [1, 2]}),
            "event 3: cue_values: 'x' is repeated",
            2,
        ),
        (build_batch({"outcomes": [""]}, {"cues": [""]}), "event 2: outcomes", 1),
        (build_packed_batch(b"a\0\xff\0", [1, 1]), "event 3: cues: .* not UTF-8", 2),
        (build_packed_batch(b"a\0b\0", [1]), "packed.cues.labels", 1),
        (build_packed_batch(b"a\0b", [1]), "packed.cues.labels", 1),
        (build_packed_batch(b"a\0", [2**32 - 1, 2]), "packed.cues.labels", 1),
        (build_packed_batch(b"a\0", [1], cue_values=b"1234"), "packed.cues.values", 1),
        (build_packed_batch(b"a\0", [1], outcome_counts=[]), "packed.outcomes.counts", 1),
        (pb.Batch(events=[VALID_EVENT], packed=pb.PackedEvents()), "not both", 1),
    ],
)
def test_a_validation_error_names_the_field_and_the_event(stub, create_model, batch, message, learned_count):
    model = create_model()
    receipts = []
    with pytest.raises(grpc.RpcError, match=message) as error:
        receipts += learn_batches(stub, model.name, build_batch(VALID_EVENT), batch, build_batch(VALID_EVENT))
    assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert receipts[-1].learned == model.info().events_seen == learned_count


def test_an_upload_without_its_last_request_is_not_evaluated(stub, create_model):
    with pytest.raises(grpc.RpcError, match="last"):
        list(stub.Evaluate(iter([pb.EvaluateRequest(model=create_model().name, batch=build_batch(VALID_EVENT))])))


def test_a_stream_cannot_change_its_model(stub, create_model):
    with pytest.raises(grpc.RpcError, match="cannot change"):
        list(stub.Learn(iter([pb.LearnRequest(model=create_model().name), pb.LearnRequest(model=create_model().name)])))


def test_an_error_with_long_labels_keeps_its_status_code(create_model):
    with pytest.raises(lexome.NotFoundError):
        create_model().weights(cues=["😀" * 1000] * 5)


@pytest.mark.parametrize(
    ("error_number", "error_type", "message"),
    [
        (errno.EMFILE, lexome.ExhaustedError, "ulimit -n"),
        (errno.ENFILE, lexome.ExhaustedError, "operating system is out of file descriptors"),
        (errno.EIO, lexome.LexomeError, "disk reported an I/O error"),
    ],
)
def test_operating_system_errors_name_their_cause(client, monkeypatch, error_number, error_type, message):
    def raise_os_error(*_):
        raise OSError(error_number, "injected")

    monkeypatch.setattr(learning_handlers, "estimate_learning_cost", raise_os_error)
    with pytest.raises(error_type, match=message):
        client.estimate(parse_events("a -> A"))


def test_the_settings_message_has_every_setting():
    assert [field.name for field in fields(lexome.Settings)] == list(pb.Settings.DESCRIPTOR.fields_by_name)


def test_learn_batch_is_idempotent_and_reports_the_events_learned_before_an_error(stub, create_model):
    model_name = create_model().name
    request_id = pb.RequestId(producer="p", number=1)
    request = pb.LearnRequest(model=model_name, batch=build_batch(VALID_EVENT, VALID_EVENT), id=request_id)
    for _ in range(2):
        receipt = stub.LearnBatch(request)
        assert (receipt.learned, receipt.events_seen, receipt.HasField("finishing")) == (2, 2, False)
    with pytest.raises(grpc.RpcError) as error:
        stub.LearnBatch(pb.LearnRequest(model=model_name, batch=build_batch(VALID_EVENT, {"cues": [""]}, VALID_EVENT)))
    assert error.value.details() == "event 2: cues: a label is empty"
    assert dict(error.value.trailing_metadata()) == {"lexome-learned": "1", "lexome-event": "2"}
    assert stub.GetModel(pb.ModelRequest(model=model_name)).events_seen == 3
