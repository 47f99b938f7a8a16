"""The limits on events, batches, models, samples and responses."""

import grpc
import pytest

import lexome
from lexome_protos import limits
from lexome_protos.v1 import lexome_pb2 as pb
from lexome_server.registry import model_registry


@pytest.mark.parametrize(
    ("build_event", "limit", "message"),
    [
        (lambda size: (["é" * (size // 2) + "x" * (size % 2)], []), limits.MAX_LABEL_BYTES, "more than 4,096 bytes"),
        (lambda size: ("x" * size, []), limits.MAX_TEXT_LENGTH, "100,001 characters"),
        (lambda size: (map(str, range(size)), []), limits.MAX_LABELS_PER_EVENT["cue"], "100,001 cues"),
        (lambda size: ([], map(str, range(size))), limits.MAX_LABELS_PER_EVENT["outcome"], "10,001 outcomes"),
    ],
)
def test_an_event_at_a_limit_is_learned_and_one_over_it_is_rejected(create_model, build_event, limit, message):
    with pytest.raises(lexome.InvalidInputError, match=f"event 2: .*{message}"):
        create_model(eta=1e-6, eta_d=0).learn([build_event(limit), build_event(limit + 1)])


def test_the_events_before_one_with_too_many_cues_are_learned(stub, create_model):
    model = create_model()
    request = pb.LearnRequest(model=model.name, batch={"events": [{"cues": ["a"]}, {"cues": ["a"] * 150_000}]})
    with pytest.raises(grpc.RpcError, match="event 2: at least 100,001 cues"):
        stub.LearnBatch(request)
    assert model.info().events_seen == 1


@pytest.mark.parametrize(
    ("events", "expected_status"),
    [
        ([{}] * (limits.MAX_BATCH_EVENT_COUNT + 1), "INVALID_ARGUMENT"),
        ([{"text": "x" * limits.MAX_TEXT_LENGTH}] * 21, "INVALID_ARGUMENT"),
        ([{"cues": ["x" * limits.MAX_REQUEST_BYTES]}], "RESOURCE_EXHAUSTED"),
    ],
    ids=["events", "text", "bytes"],
)
def test_an_oversized_batch_is_rejected_whole(stub, create_model, events, expected_status):
    model = create_model()
    with pytest.raises(grpc.RpcError) as error:
        list(stub.Learn(iter([pb.LearnRequest(model=model.name, batch={"events": events})])))
    assert error.value.code().name == expected_status
    assert model.info().events_seen == 0


def test_the_clients_batches_stay_within_the_limits(create_model):
    dense_cues = {chr(0x100 + index): 0.01 for index in range(1500)}
    events = [(dense_cues, ["A"])] * 2000 + [("x" * 50_000, ["A"])] * 50
    assert create_model(eta_d=0).learn(events).learned == 2050


def test_the_numbers_of_models_and_of_sampled_cues_are_limited(start_server, monkeypatch):
    monkeypatch.setattr(model_registry, "MAX_MODEL_COUNT", 1)
    with start_server() as (_, client):
        model = client.create("one")
        with pytest.raises(lexome.ExhaustedError, match="1 models"):
            model.fork("two")
        model.learn([(map(str, range(300)), ["A"])])
        with pytest.raises(lexome.InvalidInputError, match="samples × cues"):
            model.expected_ranks(300, rule=lexome.ExpectedRank(limits.MAX_SAMPLE_COUNT))


def test_model_info_fits_the_default_message_limit(stub, create_model):
    alphas = {f"{index:04000}": 0.5 for index in range(1200)}
    model = create_model(cue_alphas=alphas)
    info = stub.GetModel(pb.ModelRequest(model=model.name))
    assert (info.settings_truncated, info.settings.HasField("cue_alphas"), info.settings.eta) == (True, False, 0.1)
    assert model.info().settings.cue_alphas == model.configure(eta=0.2).settings.cue_alphas == alphas
    assert not stub.GetModel(pb.ModelRequest(model=create_model().name)).settings_truncated
