"""The values of solved scores, compared with the paper's closed form, and the validation of a solve."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lexome
from lexome.datasets import working_example
from lexome_server.model import cooccurrence_counts
from lexome_server.solver import input_builder
from oracle import Oracle, assert_close, generate_random_events, parse_events

pytestmark = pytest.mark.backend


def read_solved_weights(model, oracle):
    return model.weights(solved=True, outcomes=oracle.outcomes, cues=oracle.cues)


def generate_rank_deficient_events(generator, event_count, cue_count, outcome_count):
    """Return random events with one cue and one outcome duplicated, which makes every matrix rank-deficient."""
    return [
        (cues + ["c0-copy"] * ("c0" in cues), outcomes + ["O0-copy"] * ("O0" in outcomes))
        for cues, outcomes in generate_random_events(generator, event_count, cue_count, outcome_count)
    ]


@settings(max_examples=40)
@given(
    seed=st.integers(0, 2**32),
    label_counts=st.sampled_from([(5, 30), (30, 5), (12, 12), (70, 90), (1, 3)]),
    event_count=st.sampled_from([3, 20, 300]),
    cutoff=st.sampled_from([1e-9, 1e-3]),
    from_counts=st.booleans(),
    has_values=st.booleans(),
)
def test_solved_weights_match_closed_form(
    create_model, seed, label_counts, event_count, cutoff, from_counts, has_values
):
    generator = np.random.default_rng(seed)
    events = generate_rank_deficient_events(generator, event_count, *label_counts)
    if has_values:
        events = [tuple({label: generator.uniform(0.2, 1) for label in labels} for labels in event) for event in events]
    oracle = Oracle(events, eta=0.05).learn(events)
    model = create_model(eta=0.05, keep_counts=from_counts)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(cooccurrence_counts, "_MIN_PAIRS_TO_MERGE", 100)
        monkeypatch.setattr(input_builder, "_MAX_BUFFERED_ENTRIES", 200)
        for start in range(0, event_count, 70):
            model.learn(events[start : start + 70])
        solution = model.solve(None if from_counts else events, cutoff=cutoff)
    cue_matrix, target_matrix = oracle.stack_events(events)
    activations = oracle.reference.W @ cue_matrix
    expected_rank = np.linalg.matrix_rank(activations @ activations.T, rtol=cutoff, hermitian=True)
    assert (solution.events, solution.rank) == (event_count, expected_rank)
    expected_weights = oracle.reference.compute_solved_weights(cue_matrix, target_matrix, cutoff)
    assert_close(read_solved_weights(model, oracle), expected_weights, 1e-5 if cutoff < 1e-6 else 1e-9)
    model.delete()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_solved_scores_classify_working_example_without_error(create_model, dtype):
    events = working_example(seed=0)
    model = create_model(eta=0.01, eta_d=0.01, dtype=dtype)
    model.learn(events)
    assert model.solve(events).rank == 9  # of ten sentences, two have the same outcomes
    assert model.evaluate(events, scores="solved").jaccard == 1
    assert set(model.classify("John kicked the bucket", scores="solved").outcomes) == {"JOHN", "DIE", "PAST"}


def test_large_problem_in_subprocess_matches_closed_form(create_model):
    events = generate_rank_deficient_events(np.random.default_rng(0), 6000, 300, 420)
    model = create_model(eta=0.05, eta_d=0)
    model.learn(events)
    oracle = Oracle(events)
    oracle.reference.W = model.weights(outcomes=oracle.outcomes, cues=oracle.cues).values
    model.solve(events, cutoff=1e-7)
    expected_weights = oracle.reference.compute_solved_weights(*oracle.stack_events(events), 1e-7)
    assert_close(read_solved_weights(model, oracle), expected_weights, 1e-6)


@pytest.mark.parametrize("ridge", [0, 2.5])
def test_equilibrium_is_solved_without_learning(create_model, ridge):
    events = generate_rank_deficient_events(np.random.default_rng(1), 200, 20, 9)
    model = create_model(lambda_=2)
    model.solve(events, equilibrium=True, ridge=ridge)
    oracle = Oracle(events)
    cue_matrix, target_matrix = oracle.stack_events(events)
    gram_matrix = cue_matrix @ cue_matrix.T + ridge * np.eye(len(cue_matrix))
    expected_weights = 2 * target_matrix @ cue_matrix.T @ np.linalg.pinv(gram_matrix, 1e-12)
    assert_close(read_solved_weights(model, oracle), expected_weights, 1e-9)
    assert (model.info().cue_count, model.info().solved_at) == (0, 0)
    assert model.classify(["c0"], scores="solved", rule=lexome.ExpectedRank()).cue_count == 1
    rows = model.measures(parse_events("c0 z -> O0"), scores="solved")
    assert rows[["cue_count", "unknown_cues"]].values.tolist() == [[1, 1]]


def test_model_with_only_solved_scores_rejects_other_queries_until_it_learns(create_model):
    events = parse_events("a -> A", "b -> B")
    model = create_model()
    model.solve(events, equilibrium=True)
    queries = [
        model.weights,
        partial(model.evaluate, events),
        partial(model.measures, events),
        partial(model.classify, ["a"]),
    ]
    for query in queries:
        with pytest.raises(lexome.NotFoundError, match="only solved scores"):
            query()
    assert model.evaluate(events, learn=True).events_seen == 2
    assert model.classify(["a"], scores="activation", rule=lexome.Top(1)).outcomes == pytest.approx({"A": 0.1})


def test_solved_scores_change_only_with_next_solve(create_model):
    model = create_model(keep_counts=True)
    model.learn(parse_events("a -> A", "b -> B"))
    initial_decision_matrix = model.decision()
    model.solve()
    assert_close(model.decision(), initial_decision_matrix)
    model.learn(parse_events("a c -> C", "a c -> C"))
    result = model.classify(["a", "c"], scores="solved", rule=lexome.Top(5))
    assert result.outcomes == pytest.approx({"A": 1, "B": 0})
    assert (result.unknown_cues, result.events_seen, result.revision) == (["c"], 2, model.info().revision)
    assert model.evaluate(parse_events("a -> C"), scores="solved").out_of_vocabulary == 1
    previous_table = model.expected_ranks(1, scores="solved")
    assert model.solve().events_seen == model.info().solved_at == 4
    assert model.classify(["a", "c"], scores="solved").outcomes == pytest.approx({"C": 1})
    assert model.expected_ranks(1, scores="solved").mean != previous_table.mean


def test_fitted_events_may_have_labels_that_w_lacks(create_model):
    model = create_model()
    model.learn(parse_events("a -> A", "b -> B"))
    model.solve(parse_events("a z -> NEW", "b -> B"))
    assert model.classify(["a"], scores="solved").outcomes == pytest.approx({"NEW": 1})
    assert model.info().outcome_count == 2


@pytest.mark.parametrize("outcomes", ["A", "A B C"])
def test_zero_w_gives_zero_solved_weights(create_model, outcomes):
    events = parse_events(f"a b -> {outcomes}")
    model = create_model(eta=0)
    model.learn(events)
    assert model.solve(events).rank == 0
    assert not model.weights(solved=True).any()


@pytest.mark.parametrize(
    ("learned_events", "arguments", "expected_message"),
    [
        ([], {"events": parse_events("a -> A")}, "W is empty"),
        (["a -> A"], {}, "keep_counts"),
        (["a -> A"], {"events": []}, "no events"),
        (["a -> A"], {"events": parse_events("z -> A")}, "nothing to fit"),
        (["a -> A"], {"events": parse_events("a -> A"), "cutoff": 1}, "cutoff"),
        (["a -> A"], {"events": parse_events("a -> A"), "ridge": float("nan")}, "ridge"),
        (["a -> A"], {"events": [(["a"], ["A"]), (["a"], [""])]}, "event 2"),
    ],
)
def test_rejected_solve_does_not_change_model(create_model, learned_events, arguments, expected_message):
    model = create_model()
    model.learn(parse_events(*learned_events))
    initial_info = model.info()
    with pytest.raises(lexome.InvalidInputError, match=expected_message):
        model.solve(**arguments)
    assert model.info() == initial_info
    with pytest.raises(lexome.NotFoundError, match="solve"):
        model.classify(["a"], scores="solved")


def test_solve_or_counts_beyond_memory_budget_are_rejected(start_server):
    with start_server(memory=30 * 10**6) as (_, client):
        events = [([f"c{index}"], [f"O{index}"]) for index in range(1200)]
        model = client.create("m", eta_d=0)
        model.learn(events)
        with pytest.raises(lexome.ExhaustedError, match=r"solving, together with the model, needs [\d.]+ MB.*--memory"):
            model.solve(events)
        counting_model = client.create("counting", eta_d=0, keep_counts=True)
        with pytest.raises(lexome.ExhaustedError, match="event 2"):
            counting_model.learn([(["a"], ["A"]), ([f"c{index}" for index in range(1900)], ["A"])])
        assert counting_model.solve().events == 1
