"""Invariants that hold for every kind of model, tested through a real server."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pandas
import pytest

import lexome
from connectionist_oracle import generate_events, get_all_weights
from scratch import create_model_factory, generate_model_name

MODEL_SETTINGS = {
    "ndl": {"eta": 0.1, "eta_d": 0.1},
    "kalman": {"eta": 0.1, "d_rule": "kalman"},
    "linear-delta": {"kind": "delta", "units": "linear"},
    "delta": {"kind": "delta", "momentum": 0.5, "decay": 0.01},
    "hebb": {"kind": "hebb", "decay": 0.01},
    "auto": {"kind": "hebb", "auto": True},
    "backprop": {"kind": "backprop", "hidden": [5, 3], "momentum": 0.5, "seed": 3},
    "competitive": {"kind": "competitive", "eta": 0.9},
    "srn": {"kind": "srn", "hidden": [3, 6, 3], "momentum": 0.5, "window": 4},
}
# Every event names its sequence, because an unnamed sequence ends with its call, and the tests split calls anywhere.
EVENTS = [
    lexome.Event(*event, event.sequence or "c", event.reset) for event in generate_events(7, 120, outcome_count=150)
]
ALL_OUTCOMES = lexome.Top(1000)


@pytest.fixture(params=MODEL_SETTINGS)
def model_settings(request):
    return MODEL_SETTINGS[request.param] | {"dtype": "float64"}


@pytest.fixture
def train_model(client, model_settings):
    """A function that creates a model with `model_settings`, and learns each list of events in one call."""
    with create_model_factory(client, **model_settings) as create_model:
        yield create_model


class ObservableState(NamedTuple):
    settings: lexome.Settings
    counts: tuple  # of events, cues and outcomes
    outcomes: list
    arrays: list  # the scores of some inputs, and the weights


def read_observable_state(model):
    info = model.info()
    results = model.classify_sequence(EVENTS[-9:], rule=ALL_OUTCOMES)
    scores = np.array([[result.outcomes[label] for label in sorted(result.outcomes)] for result in results])
    return ObservableState(
        settings=info.settings,
        counts=(info.events_seen, info.cue_count, info.outcome_count),
        outcomes=sorted(results[0].outcomes),
        arrays=[scores, *get_all_weights(model)],
    )


def assert_same_state(model, expected_model):
    """Compare exactly, except for the kind ndl, whose order of summation depends on the batches."""
    actual = read_observable_state(model)
    expected = read_observable_state(expected_model)
    assert actual.settings == expected.settings
    assert actual.counts == expected.counts
    assert actual.outcomes == expected.outcomes
    tolerance = 1e-10 if actual.settings.kind == "ndl" else 0
    for actual_array, expected_array in zip(actual.arrays, expected.arrays, strict=True):
        assert np.isfinite(actual_array).all()
        np.testing.assert_allclose(actual_array, expected_array, rtol=0, atol=tolerance)


def assert_same_after_learning(model, expected_model):
    """Compare after more events, which exposes the state that no query returns: velocities, contexts, covariances."""
    model.learn(EVENTS[70:])
    expected_model.learn(EVENTS[70:])
    assert_same_state(model, expected_model)


def assert_measures_with_learning_equal_a_loop(model, reference_model, events, **options):
    expected_rows = []
    for event in events:
        expected_rows.append(reference_model.measures([event], **options))
        reference_model.learn([event])
    expected = pandas.concat(expected_rows, ignore_index=True).drop(columns=["event", "outcome"])
    actual = model.measures(events, learn=True, **options).drop(columns=["event", "outcome"])
    pandas.testing.assert_frame_equal(actual, expected, atol=1e-9)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_state_does_not_depend_on_batching(train_model, model_settings, dtype):
    if model_settings.get("kind", "ndl") == "ndl":
        dtype = "float64"  # its tolerance is for float64
    batches = [*([event] for event in EVENTS[:20]), EVENTS[20:27], EVENTS[27:]]
    assert_same_state(train_model(*batches, dtype=dtype), train_model(EVENTS, dtype=dtype))


def test_label_added_late_equals_label_declared_at_the_start(train_model, model_settings):
    if "hidden" in model_settings:
        pytest.skip("in a network with hidden layers, a label's unit affects learning from the label's first event")
    first_cues, first_outcomes = EVENTS[0]
    zero_cues = {cue: 0.0 for cues, _ in EVENTS for cue in cues}
    zero_outcomes = {outcome: 0.0 for _, outcomes in EVENTS for outcome in outcomes}
    first_event = (zero_cues | first_cues, zero_outcomes | first_outcomes)
    assert_same_state(train_model([first_event, *EVENTS[1:]]), train_model(EVENTS))


def test_model_is_recovered_from_its_event_log(start_server, train_model, model_settings, tmp_path):
    expected_model = train_model(EVENTS[:40])
    expected_model.configure(eta=0.05)
    expected_model.learn(EVENTS[40:70])
    with start_server() as (_, client):
        model = client.create("model", **model_settings)
        model.learn(EVENTS[:40])
        model.configure(eta=0.05)
        model.learn(EVENTS[40:70])
        # The copy is what a crash would leave: the empty model's snapshot and the event log.
        shutil.copytree(tmp_path / "data/models", tmp_path / "crashed/models")
    assert [path.name for path in (tmp_path / "crashed").rglob("*.h5")] == ["0.h5"]
    with start_server(tmp_path / "crashed") as (_, client):
        assert_same_after_learning(client.model("model"), expected_model)


def test_fork_is_an_independent_copy(train_model):
    model = train_model(EVENTS[:70])
    fork = model.fork(generate_model_name())
    model.learn(EVENTS[:5])
    assert_same_after_learning(fork, train_model(EVENTS[:70]))
    assert_same_after_learning(model, train_model(EVENTS[:70], EVENTS[:5]))


def test_restore_reverts_state_and_settings(train_model):
    model = train_model(EVENTS[:70])
    model.checkpoint("saved")
    model.configure(eta=0.01)
    model.learn(EVENTS[::-1])
    model.restore("saved", discard=True)
    assert_same_after_learning(model, train_model(EVENTS[:70]))


def test_imported_export_equals_the_model(client, train_model, tmp_path):
    model = train_model(EVENTS[:70])
    model.export(tmp_path / "model.h5")
    assert_same_after_learning(client.import_model(generate_model_name(), tmp_path / "model.h5"), model)


def test_model_without_labels_can_be_forked_and_queried(train_model):
    model = train_model([([], [])]).fork(generate_model_name())
    result = model.classify(["new"])
    assert (result.outcomes, result.unknown_cues, result.events_seen) == ({}, ["new"], 1)
    assert_same_after_learning(model, train_model([([], [])]))


def test_rejected_event_does_not_change_the_model(train_model, model_settings):
    kind = model_settings.get("kind")
    extra_settings = {"units": "linear"} if kind in ("delta", "backprop", "srn") else {}
    rejected_event = lexome.Event({"huge": 1e9}, {"HUGE": 1e9}, "a")
    expected_error = lexome.DivergenceError
    if kind == "competitive":  # it cannot diverge
        rejected_event = lexome.Event({"huge": np.inf})
        expected_error = lexome.InvalidInputError
    model = train_model(**extra_settings)
    with pytest.raises(expected_error, match="event 71") as error_info:
        model.learn([*EVENTS[:70], rejected_event, *EVENTS[70:]])
    assert error_info.value.learned == 70
    assert_same_after_learning(model, train_model(EVENTS[:70], **extra_settings))


def test_query_during_vocabulary_growth_sees_exactly_one_revision(train_model):
    events = [
        ([f"c{number}.{index}" for index in range(3)] + ["c"], [f"O{number}.{index}" for index in range(40)])
        for number in range(12)
    ]
    model = train_model(events[:1])
    results = []
    with ThreadPoolExecutor(1) as executor:
        learn_future = executor.submit(lambda: [model.learn([event]) for event in events[1:]])
        while not (results and learn_future.done()):
            results.append(model.classify(["c"], rule=ALL_OUTCOMES))
        learn_future.result()
    reference_model = train_model()
    expected_scores = {}
    for event in events:
        events_seen = reference_model.learn([event]).events_seen
        expected_scores[events_seen] = reference_model.classify(["c"], rule=ALL_OUTCOMES).outcomes
    for result in results:
        assert result.outcomes == pytest.approx(expected_scores[result.events_seen], abs=1e-10)


@pytest.mark.parametrize("score_type", ["activation", "prediction"])
def test_evaluate_with_learning_equals_a_loop(train_model, score_type):
    events = [lexome.Event(*event, reset=True) for event in EVENTS[:16]]
    reference_model = train_model()
    expected_rows = []
    for event in events:
        expected_rows.append(reference_model.evaluate([event], scores=score_type, per_event=True).rows.iloc[0])
        reference_model.learn([event])
    evaluation = train_model().evaluate(events, scores=score_type, learn=True, per_event=True)
    for column in "rms_error", "accepted", "hits", "out_of_vocabulary":
        assert evaluation.rows[column].tolist() == pytest.approx([row[column] for row in expected_rows], abs=1e-7)
    assert evaluation.rms_error == pytest.approx(np.sqrt(np.mean(evaluation.rows["rms_error"] ** 2)))


def test_measures_with_learning_equal_a_loop(train_model):
    events = [lexome.Event(*event, reset=True) for event in EVENTS[:70]]
    assert_measures_with_learning_equal_a_loop(train_model(), train_model(), events)


@pytest.mark.parametrize(
    "changes",
    [{"alpha": {"c0": 0.3}, "betas": (0.2, 0.05), "lambda_": 2}, {"option": 1}, {"option": 3}, {"eta_d": 0}],
    ids=str,
)
def test_measures_with_learning_equal_a_loop_for_every_ndl_variant(client, changes):
    events = [*EVENTS[20:60], (["c0"], {"late": 0}), ([], ["late"]), ({"c1": 0.5}, {"late": 2}), (["c1"], [])] * 2
    with create_model_factory(client, dtype="float64", eta=0.1, eta_d=0.1) as create_model:
        models = [create_model(EVENTS[:20]) for _ in range(2)]
        for model in models:
            model.solve(EVENTS[:40])
            model.configure(**changes)
        assert_measures_with_learning_equal_a_loop(*models, events, scores=["solved", "activation", "prediction"])


def test_receipt_has_the_rms_error_of_evaluate_with_learning(train_model, model_settings):
    rms_error = train_model().learn(EVENTS).rms_error
    if "eta_d" in model_settings:  # ndl with the Widrow-Hoff rule
        assert rms_error is None
    else:
        score_type = "activation" if "auto" in model_settings else "prediction"
        assert rms_error == pytest.approx(train_model().evaluate(EVENTS, scores=score_type, learn=True).rms_error)


def test_threshold_rules_and_analyses_agree_with_the_scores(train_model):
    model = train_model(EVENTS)
    cues = {"c0": 1.0, "c1": 1.0}
    scores = model.classify(cues, rule=ALL_OUTCOMES).outcomes
    assert model.classify(cues).outcomes == {label: score for label, score in scores.items() if score > 0.4}
    for rule in lexome.Gap(), lexome.ExpectedRank():
        accepted_scores = model.classify(cues, rule=rule).outcomes
        assert list(accepted_scores.items()) == list(scores.items())[: len(accepted_scores)]
    top_outcome = next(iter(scores))
    row = model.measures([(cues, [top_outcome])]).iloc[0]
    assert row["prediction"] == (scores[top_outcome] if row["outcome"] == top_outcome else scores["c0"])
    curve = model.watch(EVENTS[:2], inputs=[cues], outcomes=[top_outcome], scores="prediction")
    assert curve["value"].iloc[0] == scores[top_outcome]
    expected_vector = [
        result.outcomes[top_outcome] for result in model.classify_sequence(EVENTS[:9], rule=ALL_OUTCOMES)
    ]
    assert model.space(EVENTS[:9]).vectors([top_outcome]).values[0].tolist() == pytest.approx(expected_vector)
