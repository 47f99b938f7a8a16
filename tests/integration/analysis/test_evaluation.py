"""Evaluation metrics and intruders, with and without learning."""

import numpy as np
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lexome
from oracle import assert_close, generate_random_events, parse_events
from trained_models import LEARNER_SCORE_TYPES, create_model_with_activations, train_analysis_model

pytestmark = pytest.mark.backend


@pytest.fixture(scope="module")
def trained(create_model):
    return train_analysis_model(create_model)


def test_intruders_and_precision_at_k_match_hand_calculation(create_model):
    model = create_model_with_activations(create_model, A=0.9, B=0.7, C=0.5, D=0.5, E=0.1)
    result = model.evaluate(parse_events("a -> A", "a -> B C", "a -> E Z", "a -> Z"), per_event=True, named_intruders=3)
    rows = result.rows
    assert_close(rows[["intruders", "intruder_ratio", "worst_rank"]], [[0, 0, 1], [2, 1, 4], [4, 4, 5], [np.nan] * 3])
    assert rows["named_intruders"].tolist() == [[], ["A", "D"], ["A", "B", "C"], []]
    assert rows[["true", "accepted", "hits", "out_of_vocabulary"]].values.tolist()[1:3] == [[2, 4, 2, 0], [2, 4, 0, 1]]
    assert (result.intruders, result.median_intruders, result.worst_rank) == (2, 2, pytest.approx(10 / 3))
    assert result.precision_at == pytest.approx({1: 1 / 4, 3: 2 / 12, 5: 4 / 20})
    assert (result.intruder_deciles[0], result.intruder_deciles[1], result.ratio_deciles[0.5]) == (0, 4, 1)
    assert result.commonest_intruders == {"A": 2, "B": 1, "C": 1, "D": 1}


def test_tie_counts_against_true_outcome(create_model):
    model = create_model_with_activations(create_model, A=0.5, B=0.5, C=0.1)
    for true_outcome in "A", "B":
        assert model.evaluate([(["a"], [true_outcome])], rule=lexome.Top(1)).recall == 0
        assert model.evaluate([(["a"], [true_outcome])], rule=lexome.Top(2)).recall == 1
    assert model.evaluate([(["a"], ["A", "B"])], rule=lexome.Top(1)).recall == 0.5


def test_intruders_are_nan_without_known_true_outcome(trained):
    result = trained.model.evaluate(parse_events("c0 -> unknown"))
    assert np.isnan([result.intruders, result.worst_rank, result.median_intruders]).all()


def test_several_score_types_equal_separate_evaluations(trained):
    model, _, events = trained
    model.solve(events)
    evaluations = model.evaluate(iter(events), scores=[*LEARNER_SCORE_TYPES, "solved"], per_event=True)
    assert evaluations == {score_type: model.evaluate(events, scores=score_type) for score_type in evaluations}
    row_means = evaluations.rows.groupby("scores", sort=False)[["jaccard", "precision_at_3", "intruders"]].mean()
    assert_close(evaluations.to_pandas()[row_means.columns], row_means)
    pandas.testing.assert_frame_equal(evaluations["solved"].to_pandas(), evaluations.to_pandas().loc[["solved"]])


def test_evaluate_words_accepts_list_mapping_and_dataframe(create_model):
    model = create_model(eta=0.1, eta_d=0)
    model.learn([("dog", ["dog"]), ("cats", ["CAT"])] * 9)
    assert model.evaluate_words(["dog", "cats"]).jaccard == 0.5
    assert model.evaluate_words({"dog": "dog", "cats": "CAT"}).jaccard == 1
    assert model.evaluate_words(pandas.DataFrame({"Word": ["cats"], "Outcome": ["CAT"]})).jaccard == 1


@settings(max_examples=12)
@given(
    seed=st.integers(0, 2**32),
    rule=st.sampled_from([lexome.Cutoff(0.1), lexome.Cutoff(-1), lexome.Top(4), lexome.Gap()]),
    option=st.sampled_from([2, 3]),
    allowed_outcomes=st.sampled_from([None, ["O0", "O3", "O9"]]),
)
def test_evaluation_with_learning_equals_loop_over_events(create_model, seed, rule, option, allowed_outcomes):
    # Distinct values prevent tied scores, whose order would depend on rounding.
    events = [
        [{label: 1 - 0.01 * index for index, label in enumerate(labels)} for labels in event]
        for event in generate_random_events(np.random.default_rng(seed), 40, 12, 20)
    ]
    events[5] = ([], ["O0"])
    events[6] = (["c0"], {"O0": 0, "O1": 0.5})
    loop_model = create_model(option=option, outcomes=allowed_outcomes)
    stream_model = create_model(option=option, outcomes=allowed_outcomes)
    event_rows = []
    for event in events:
        event_rows.append(loop_model.evaluate([event], scores=LEARNER_SCORE_TYPES, rule=rule, per_event=True).rows)
        loop_model.learn([event])
    result = stream_model.evaluate(events, scores=LEARNER_SCORE_TYPES, rule=rule, per_event=True, learn=True)
    columns = ["true", "accepted", "hits", "out_of_vocabulary", "hamming", "intruders", "precision_at_3"]
    assert_close(result.rows[columns], pandas.concat(event_rows).sort_values("scores", kind="stable")[columns])
    assert_close(stream_model.decision(), loop_model.decision())
    assert result["prediction"].events_seen == 40
    loop_model.delete()
    stream_model.delete()


def test_evaluation_with_learning_and_expected_ranks_equals_loop_over_events(create_model):
    events = generate_random_events(np.random.default_rng(0), 40, 12, 20)
    rule = lexome.ExpectedRank(samples=20)
    loop_model = create_model()
    expected_counts = []
    for cues, outcomes in events:
        expected_counts.append(len(loop_model.classify(cues, rule=rule).outcomes))
        loop_model.learn([(cues, outcomes)])
    result = create_model().evaluate(events, rule=rule, learn=True, per_event=True)
    assert result.rows["accepted"].tolist() == expected_counts
