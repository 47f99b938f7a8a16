"""Learning from generators, iterators and array types."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas
import pytest

import lexome
from oracle import Oracle, assert_close, parse_events

pytestmark = pytest.mark.backend


def test_text_lists_and_values_mix_in_one_stream(create_model):
    events = [(["#ma", "x"], ["MARY"]), ("Ma", {"MARY": 0.5, "DIE": 2}), ({"loud": 0.5, "x": -1}, {"ALARM"})]
    model = create_model()
    model.learn(events)
    events[1] = (["#ma", "ma#"], events[1][1])
    Oracle(events).learn(events).assert_matches(model)


def test_source_may_reuse_its_list_across_many_batches(create_model):
    def generate_events():
        cues = [""]
        for index in range(20_000):
            cues[0] = f"c{index % 4}"
            yield cues, [f"O{index % 4}"]

    model = create_model(eta=0.0001)
    assert model.learn(generate_events()).learned == 20_000
    assert_close(model.weights(), np.eye(4) * (1 - 0.9999**5000))


def test_slow_source_is_read_on_the_calling_thread_and_learned_immediately(create_model):
    model = create_model()
    calling_thread = threading.current_thread()

    def generate_events():
        for event_count in range(1, 4):
            assert threading.current_thread() is calling_thread
            yield ["a"], ["A"]
            with ThreadPoolExecutor() as executor:  # a call on this thread would flush the upload
                assert any(executor.submit(model.info).result().events_seen == event_count for _ in range(20_000))

    assert model.learn(generate_events()).learned == 3


def test_call_from_the_source_takes_effect_after_its_earlier_events(create_model):
    model = create_model()

    def generate_events():
        yield from parse_events("a -> A") * 10
        assert model.checkpoint("ten").events_seen == 10
        yield from parse_events("a -> A")
        model.configure(eta=0)
        yield from parse_events("a -> A") * 10

    model.learn(generate_events())
    assert_close(model.weights(), [[1 - 0.9**11]])


def test_numpy_pandas_and_xarray_values_are_accepted(create_model):
    model = create_model(dtype=np.float64, eta=0.1, alpha=pandas.Series({"b": 0.5}))
    model.learn([(pandas.Series({"a": 2, "b": 1}), np.array(["A"])), (pandas.Series(["c"]), ())])
    assert_close(model.weights(cues=model.weights().cues), [[0.2, 0.5, 0]])
    assert model.learn(pandas.DataFrame({"cues": [np.array(["a"])], "outcomes": [["A"]]})).learned == 1


def test_events_before_a_source_error_stay_learned(create_model):
    def generate_events():
        yield from parse_events("a -> A", "a -> A")
        raise KeyError("error in the source")

    model = create_model()
    with pytest.raises(KeyError, match="error in the source"):
        model.learn(generate_events())
    assert model.info().events_seen == 2


@pytest.mark.parametrize(
    ("event_count", "cue_count", "has_invalid_event"), [(3, 5, False), (3, 5, True), (60, 5000, False)]
)
def test_label_iterators_are_not_lost_when_a_short_list_is_streamed(
    create_model, event_count, cue_count, has_invalid_event
):
    model = create_model(eta=1e-5, eta_d=0)
    events = [(map(str, range(10**7, 10**7 + cue_count)), iter(["A"])) for _ in range(event_count)]
    if has_invalid_event:
        with pytest.raises(lexome.InvalidInputError, match="event 4") as raised:
            model.learn([*events, (iter(["a", 1]), ["B"])])
        assert raised.value.learned == 3
    else:
        assert model.learn(events).without_cues == 0
    info = model.info()
    assert (info.events_seen, info.cue_count, info.outcome_count) == (event_count, cue_count, 1)


def test_immutable_exception_of_a_source_propagates_unchanged(create_model):
    class SourceError(Exception):
        learned = property(lambda self: "read-only")

    def generate_events():
        yield ["a"], ["A"]
        raise SourceError

    with pytest.raises(SourceError):
        create_model().evaluate(generate_events(), learn=True)
