"""Decoding a stream's batches: in parts, and with the encoding of the model that learns or scores them."""

import threading

import grpc
import numpy as np
import pytest

from lexome import wire_format
from lexome.io.event_packing import pack_events
from lexome_protos.v1 import lexome_pb2 as pb
from lexome_server.rpc import batch_decoding, batch_reading, batch_splitting
from limited_server import create_request_queue
from oracle import assert_close

TEXT_EVENTS = [(f"word{index} text", [f"O{index % 7}"]) for index in range(300)]
VALUED_EVENTS = [({f"é{index % 11}": 0.5, "b": 0.25}, {"A": 2.0, f"O{index % 5}": 1.0}) for index in range(300)]
VALUED_EVENTS[200] = ({"": 1.0}, {"A": 1.0})  # event 501 is invalid


def build_request(request_type, model_name, is_packed):
    request = request_type(model=model_name)
    if is_packed:
        return wire_format.fill_batch(request, list(pack_events(TEXT_EVENTS + VALUED_EVENTS)))
    for text, outcomes in TEXT_EVENTS:
        request.batch.events.add(text=text, outcomes=outcomes)
    for cues, outcomes in VALUED_EVENTS:
        request.batch.events.add(
            cues=cues, cue_values=cues.values(), outcomes=outcomes, outcome_values=outcomes.values()
        )
    return request


@pytest.mark.parametrize("is_packed", [False, True], ids=["event list", "packed"])
def test_a_batch_in_parts_gives_the_same_weights_scores_and_error(stub, create_model, monkeypatch, is_packed):
    def learn_and_classify():
        model = create_model(eta=0.01, eta_d=0.01)
        with pytest.raises(grpc.RpcError, match="event 501: cues: a label is empty"):
            stub.LearnBatch(build_request(pb.LearnRequest, model.name, is_packed))
        assert model.info().events_seen == 500
        request = build_request(pb.ClassifyManyRequest, model.name, is_packed)
        request.rule.top = 1
        responses = []
        with pytest.raises(grpc.RpcError, match="input 501: cues: a label is empty"):
            responses += stub.ClassifyMany(iter([request]))
        return model.weights(), np.concatenate([response.scores for response in responses]), len(responses)

    expected_weights, expected_scores, response_count = learn_and_classify()
    assert (len(expected_scores), response_count) == (500, 1)
    monkeypatch.setattr(batch_splitting, "MAX_PART_LABELS", 500)
    monkeypatch.setattr(batch_decoding, "_SEARCH_BLOCK_BYTES", 64)
    weights, scores, response_count = learn_and_classify()
    assert response_count > 5
    assert_close(weights, expected_weights)
    assert_close(scores, expected_scores)


@pytest.mark.parametrize("method_name", ["ClassifyMany", "Learn", "Evaluate"])
def test_a_stream_aborts_when_its_model_is_recreated_with_another_encoding(
    client, stub, create_model, monkeypatch, method_name
):
    is_decoding = threading.Event()

    def signal_and_decode(*arguments):
        is_decoding.set()
        return batch_decoding.decode_batch(*arguments)

    model = create_model()
    monkeypatch.setattr(batch_reading, "decode_batch", signal_and_decode)
    request_type = getattr(pb, f"{method_name}Request")
    request = request_type(model=model.name, batch={"events": [{"text": "dog", "outcomes": ["A"]}]})
    request_queue, requests = create_request_queue(request)
    call = getattr(stub, method_name)(requests)
    assert is_decoding.wait(60) if method_name == "Evaluate" else next(call)
    client.delete(model.name)
    client.create(model.name, ngrams=2).learn([("dog", ["A"])])
    if method_name == "Evaluate":
        request.last = True
    request_queue.put(request)
    request_queue.put(None)
    with pytest.raises(grpc.RpcError) as error:
        list(call)
    assert error.value.code() == grpc.StatusCode.ABORTED
