"""The weights that a real server learns from a client's events and settings."""

import collections
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lexome
from lexome.datasets import working_example
from oracle import Oracle, assert_close, generate_random_events, parse_events

pytestmark = pytest.mark.backend


@pytest.mark.parametrize(
    ("option", "event_lines", "expected_w", "expected_d"),
    [
        (2, ["a -> A"], [[0.1]], [[1.009]]),
        (3, ["a -> A"], [[0.1]], [[1.0]]),
        (2, ["a b -> A", "b -> B"], [[0.1, 0.09], [0, 0.1]], [[1.01517704, -0.0009144], [0.0081, 1.009]]),
        (3, ["a b -> A", "b -> B"], [[0.1, 0.09], [0, 0.1]], [[0.999, 0], [0.01, 1]]),
    ],
)
def test_matrices_equal_manually_computed_values(create_model, option, event_lines, expected_w, expected_d):
    model = create_model(option=option)
    model.learn(parse_events(*event_lines))
    assert model.weights().dims == ("outcomes", "cues")
    assert model.decision().dims == ("outcomes", "inputs")
    assert_close(model.weights(), expected_w)
    assert_close(model.decision(), expected_d)


def test_new_model_has_the_default_settings(client):
    assert client.create("defaults").info().settings == lexome.Settings(0.001, 0.001, 2, "float32")


def test_event_without_outcomes_decreases_its_cues_weights(create_model):
    model = create_model()
    model.learn(parse_events("a -> A", "a ->"))
    assert model.weights().outcomes.values.tolist() == ["A"]
    assert_close(model.weights(), [[0.09]])


def test_event_without_cues_changes_nothing_and_is_counted(create_model):
    model = create_model()
    receipt = model.learn([*parse_events("-> A", "a -> A", "->"), ("?!", ["A"])])
    assert (receipt.learned, receipt.without_cues, receipt.events_seen) == (4, 3, 4)
    assert_close(model.weights(), [[0.1]])
    assert_close(model.decision(), [[1.009]])


def test_empty_list_learns_nothing(create_model):
    model = create_model()
    model.learn(parse_events("a -> A"))
    receipt = model.learn([])
    assert (receipt.learned, receipt.events_seen) == (0, 1)


@pytest.mark.parametrize(
    ("duplicates", "expected_weight", "expected_activation"), [("once", 0.19, 0.19), ("count", 0.32, 0.64)]
)
def test_repeated_labels_follow_the_duplicates_setting(create_model, duplicates, expected_weight, expected_activation):
    model = create_model(duplicates=duplicates)
    model.learn(parse_events("a a -> A A") * 2)
    assert_close(model.weights(), [[expected_weight]])
    result = model.classify(["a", "a"], scores="activation", rule=lexome.Top(1))
    assert_close(result.outcomes["A"], expected_activation)


def test_alpha_betas_and_lambda_determine_the_update(create_model):
    model = create_model(alpha=0.5, betas=(0.4, 0.2), lambda_=2)
    model.learn(parse_events("a -> A", "a -> B"))
    assert_close(model.weights(), [[0.36], [0.4]])


def test_eta_replaces_alpha_and_betas(create_model):
    model = create_model(alpha=0.5, betas=(0.4, 0.2))
    model.configure(eta=0.1)
    model.learn(parse_events("a -> A"))
    assert_close(model.weights(), [[0.1]])


def test_alpha_may_map_cues_to_rates(create_model):
    model = create_model(alpha=collections.defaultdict(lambda: 0.2, loud=0.5))
    model.learn(parse_events("loud soft -> A"))
    assert_close(model.weights(), [[0.5, 0.2]])


def test_labels_are_stored_unchanged(create_model):
    labels = ["NA", "null", "nan", "007", "new_york", " ", "=1+1", "a\tb\n", "Bär", "Ba\u0308r", "x" * 300, "😀"]
    model = create_model(eta=0.01)
    model.learn([(labels, labels)])
    assert model.weights().cues.values.tolist() == model.weights().outcomes.values.tolist() == labels


@pytest.mark.parametrize(
    ("text", "expected_cues"),
    [
        ("Bär", "#bä bär är#"),
        ("BA\u0308R", "#bä bär är#"),
        ("It's, it’s_4", "#it its ts# s#i s#4 #4#"),
        ("B\u00adä\u200dr \u2764\ufe0f", "#bä bär är#"),
        ("किताब", "#कि कित िता ताब ाब#"),
    ],
)
def test_text_is_encoded_as_trigrams(create_model, text, expected_cues):
    assert create_model().classify(text).unknown_cues == expected_cues.split()


@settings(max_examples=12)
@given(seed=st.integers(0, 2**32), dtype=st.sampled_from(["float32", "float64"]))
def test_random_splits_with_setting_changes_match_the_oracle(create_model, seed, dtype):
    rng = np.random.default_rng(seed)
    events = generate_random_events(rng, 400, 30, 150)
    model = create_model(dtype=dtype)
    oracle = Oracle(events)
    for start, stop in itertools.pairwise([0, *sorted(rng.integers(0, 400, 6)), 400]):
        changes = {
            "eta": rng.choice([0.02, 0.1]),
            "eta_d": rng.choice([0, 0.05]),
            "option": rng.choice([2, 3]),
        }
        model.configure(**changes)
        oracle.eta = changes["eta"]
        oracle.rule = Oracle([], **changes).rule
        assert model.learn(events[start:stop]).events_seen == stop
        oracle.learn(events[start:stop])
    oracle.assert_matches(model, 1e-10 if dtype == "float64" else 1e-4)


def test_changing_a_rate_does_not_affect_learned_weights(create_model):
    model = create_model()
    model.learn(parse_events("a -> A"))
    model.configure(eta_d=0)
    assert_close(model.classify(["a"], rule=lexome.Top(1)).outcomes["A"], 0.1009)


def test_working_example_reproduces_the_expected_metrics(create_model):
    model = create_model(eta=0.01, eta_d=0.01, dtype="float32")
    events = working_example(seed=2)
    model.learn(events)
    result = model.evaluate(events, scores="activation")
    assert_close([result.jaccard, result.precision, result.recall], [0.99676, 0.99676, 1], 5e-6)


def test_weights_equal_those_of_pyndl(create_model):
    from pyndl import ndl

    events = generate_random_events(np.random.default_rng(3), 300, 40, 30)
    expected = ndl.dict_ndl(iter(events), 0.3, (0.2, 0.1), lambda_=1.5, make_data_array=True)
    model = create_model(alpha=0.3, betas=(0.2, 0.1), lambda_=1.5)
    model.learn(events)
    assert_close(model.weights(outcomes=expected.outcomes.values, cues=expected.cues.values), expected, 1e-12)
