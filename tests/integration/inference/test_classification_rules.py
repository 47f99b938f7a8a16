"""Classifying inputs under each threshold rule, singly and in streams."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import lexome
from lexome import Cutoff, ExpectedRank, Gap, Top
from oracle import assert_close, parse_events
from trained_models import create_model_with_activations, train_query_model

pytestmark = pytest.mark.backend

RULES = [Cutoff(0.15), Cutoff(-1), Top(3), Gap(), ExpectedRank(), ExpectedRank(50, 7, uniform=True, literal=True)]


@pytest.fixture(scope="module")
def trained(create_model):
    return train_query_model(create_model)


def test_unknown_cues_are_listed_and_not_learned(create_model):
    model = create_model()
    model.learn(parse_events("a -> A"))
    result = model.classify(["a", "zz"], scores="activation", rule=Cutoff(0))
    assert (result.outcomes, result.unknown_cues) == ({"A": pytest.approx(0.1)}, ["zz"])
    assert (result.events_seen, result.revision, result.table_revision) == (1, 1, None)
    assert model.info().cue_count == 1


@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_only_top_accepts_outcomes_for_input_without_known_cues(create_model, rule):
    model = create_model()
    assert model.classify("anything", rule=rule).outcomes == {}
    model.learn(parse_events("a ->"))
    assert model.classify(["a"], rule=rule).outcomes == {}
    model.learn(parse_events("a -> A"))
    for cues in ["zz"], [], "":
        assert model.classify(cues, rule=rule).outcomes == ({"A": 0} if isinstance(rule, Top) else {})


def test_cutoff_and_top_return_outcomes_in_descending_order(create_model):
    model = create_model_with_activations(create_model, LOW=0.25, HIGH=0.75, MID=0.5)
    assert list(model.classify(["a"]).outcomes.items()) == [("HIGH", 0.75), ("MID", 0.5)]
    assert list(model.classify(["a"], rule=Cutoff(0.5)).outcomes) == ["HIGH"]
    assert list(model.classify({"a": -1}, rule=Top(99)).outcomes) == ["LOW", "MID", "HIGH"]


@pytest.mark.parametrize(
    ("activations", "expected_outcomes"),
    [
        # The largest difference would accept only A, and a ratio without the floor would accept C too.
        ({"A": 1, "B": 0.45, "C": 0.1, "D": 0.001}, ["A", "B"]),
        ({"A": 1, "B": 0.9}, ["A", "B"]),
        ({"A": -1, "B": -0.5}, []),
    ],
)
def test_gap_accepts_outcomes_above_largest_ratio(create_model, activations, expected_outcomes):
    model = create_model_with_activations(create_model, **activations)
    assert list(model.classify(["a"], rule=Gap()).outcomes) == expected_outcomes


def test_large_and_zero_targets_do_not_change_thresholds(create_model):
    model = create_model_with_activations(create_model, A=1, B=0.45, C=0.1, D=0.001)
    model.learn([(["x"], {"RT": 600} | {f"O{index}": 0 for index in range(50)})])
    assert list(model.classify(["a"], rule=Gap()).outcomes) == ["A", "B"]
    assert len(model.expected_ranks(1).mean) == 4


def drop_scores(classifications):
    return [replace(result, outcomes=list(result.outcomes)) for result in classifications]


def compute_expected_metrics(scores, cues, true_outcomes, accepted_outcomes):
    """Return one event's Hamming loss, Jaccard index, precision, recall and intruder count."""
    true_count = len(true_outcomes)
    accepted_count = len(accepted_outcomes)
    # Without cues all scores tie, and a tie counts against the true outcome.
    hit_count = len(true_outcomes & accepted_outcomes) if cues else 0
    lowest_true_score = min((scores[outcome] for outcome in true_outcomes if outcome in scores), default=np.inf)
    intruder_count = sum(score >= lowest_true_score for label, score in scores.items() if label not in true_outcomes)
    return [
        (true_count + accepted_count - 2 * hit_count) / len(true_outcomes | set(scores)),
        hit_count / (true_count + accepted_count - hit_count) if true_count or accepted_count else 1,
        hit_count / accepted_count if accepted_count else not true_count,
        hit_count / true_count if true_count else 1,
        intruder_count if lowest_true_score < np.inf else np.nan,
    ]


@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_classify_many_and_evaluate_agree_with_classify(trained, rule):
    model, oracle, events = trained
    test_events = [*events[:30], (["c1", "new"], ["O1", "NEW"]), (["c2"], []), ([], ["O2"]), ([], [])]
    single_results = [model.classify(cues, rule=rule) for cues, _ in test_events]
    streamed_results = model.classify_many((cues for cues, _ in test_events * 70), rule=rule)
    assert drop_scores(streamed_results) == drop_scores(single_results) * 70
    expected_metrics = [
        compute_expected_metrics(oracle.scores(cues), cues, set(outcomes), set(result.outcomes))
        for (cues, outcomes), result in zip(test_events, single_results, strict=True)
    ]
    result = model.evaluate(test_events * 150, rule=rule)
    assert_close(
        [result.hamming, result.jaccard, result.precision, result.recall, result.intruders],
        np.nanmean(expected_metrics, axis=0),
    )
    assert (result.events, result.out_of_vocabulary, result.events_seen) == (len(test_events) * 150, 150, 600)


@pytest.mark.parametrize("invalid_input", [[""], [7]])
def test_invalid_input_raises_after_results_of_earlier_inputs(trained, invalid_input):
    results = trained.model.classify_many([["c1"]] * 1500 + [invalid_input, ["c2"]])
    assert len(list(itertools.islice(results, 1500))) == 1500
    with pytest.raises(lexome.InvalidInputError, match="input 1501: cues") as error:
        next(results)
    assert error.value.event == 1501


def test_pause_delivers_results_of_all_earlier_inputs(trained):
    results = []

    def iter_inputs():
        for burst_size in 3, 0, 1024, 1500:
            previous_count = len(results)
            yield from [["c1"]] * burst_size
            yield lexome.PAUSE
            assert len(results) == previous_count + burst_size
        yield [7]

    with pytest.raises(lexome.InvalidInputError, match="input 2528: cues"):
        for result in trained.model.classify_many(iter_inputs()):
            results.append(result)
    assert len(results) == 2527


def test_results_split_over_several_responses_match_their_inputs(create_model):
    model = create_model(eta=1, eta_d=0)
    outcomes = [f"{index:é>300}" for index in range(200)]
    model.learn([([f"c{size}"], outcomes[:size]) for size in range(200)])
    inputs = [[f"c{size}", *(f"{index:u>200}" for index in range(size % 7))] for size in range(200)]
    actual = [(list(result.outcomes), result.unknown_cues, result.cue_count) for result in model.classify_many(inputs)]
    assert actual == [(outcomes[:size], cues[1:], 1) for size, cues in enumerate(inputs)]


@pytest.mark.parametrize(
    ("call", "expected_message"),
    [
        (lambda model: model.classify("x", scores="best"), "scores must be"),
        (lambda model: model.classify("x", rule=0.4), "rule must be"),
        (lambda model: model.classify("x", rule=Top(0)), "top must be"),
        (lambda model: model.classify("x", rule=Top(-1)), "rule cannot be"),
        (lambda model: model.classify("x", rule=Cutoff(float("nan"))), "cutoff must be"),
        (lambda model: model.classify("x", rule=ExpectedRank(samples=0)), "samples must be"),
        (lambda model: model.classify(None), "cues must be"),
        (lambda model: model.classify({"c1": float("inf")}), "cue_values"),
        (lambda model: model.classify_many("one text"), "inputs must be an iterable"),
        (lambda model: model.learn("events.tab"), "events must be an iterable"),
        (lambda model: model.evaluate([]), "no events"),
        (lambda model: model.evaluate([(["c1"], ["O1"]), (["c1"], "O1")]), "event 2: outcomes"),
        (lambda model: model.evaluate([(["c1"], ["O1"]), ([""], [])]), "event 2: cues"),
        (lambda model: model.expected_ranks(999), "cue_count must be"),
        (lambda model: model.expected_ranks(-1), "cue_count cannot be -1"),
    ],
)
def test_invalid_argument_error_names_parameter(trained, call, expected_message):
    with pytest.raises(lexome.InvalidInputError, match=expected_message):
        call(trained.model)
