"""The River classifiers."""

import copy

import numpy as np
import pytest
from river import datasets, evaluate, feature_extraction, metrics, preprocessing

import lexome
from lexome.river import LexomeClassifier, LexomeMultiLabelClassifier
from oracle import Oracle, generate_random_events


def test_multi_label_scores_match_the_oracle(estimator_server):
    events = generate_random_events(np.random.default_rng(0), 60, 12, 5)
    classifier = LexomeMultiLabelClassifier(eta=0.1, eta_d=0.1, fit_intercept=False, server=estimator_server.address)
    assert classifier.predict_one({"c0": 1}) == {}
    for cues, outcomes in events:
        classifier.learn_one(dict.fromkeys(cues, 1), dict.fromkeys(outcomes, True) | {"never": False})
    oracle = Oracle(events).learn(events)
    oracle.assert_matches(classifier.model)
    last_cues, _ = events[-1]
    x = dict.fromkeys([*last_cues, "unknown"], 1)
    expected_scores = oracle.scores(last_cues) | {"never": 0}
    assert classifier.score_one(x) == pytest.approx(expected_scores)
    assert classifier.predict_one(x) == {label: score > 0.4 for label, score in expected_scores.items()}
    assert classifier.clone().predict_one(x) == {}
    classifier.rule = lexome.Top(1)
    predicted_labels = [label for label, is_present in classifier.predict_one(x).items() if is_present]
    assert predicted_labels == [max(expected_scores, key=expected_scores.get)]


def test_any_hashable_feature_or_class_is_accepted_and_invalid_values_are_rejected(estimator_server):
    original = LexomeClassifier(server=estimator_server.address)
    examples = [({1: 1, "gap": None}, 1), ({"1": 1}, "1"), ({"colour": "red"}, ("a", 2)), ({"": True}, "")]
    assert original.predict_one({}) is None
    for x, y in examples * 8:
        original.learn_one(x, y)
    for classifier in original, copy.deepcopy(original):
        assert [classifier.predict_one(x) for x, _ in examples] == [y for _, y in examples]
    assert sum(original.predict_proba_one({1: 1}).values()) == pytest.approx(1)
    for x, y in ({"x": float("nan")}, 1), ({"x": [1]}, 1), ([1], 1), ({}, [1]), ({}, None):
        with pytest.raises(lexome.InvalidInputError, match="must be"):
            original.learn_one(x, y)
    assert original.model.info().events_seen == 32


def test_classifiers_work_in_pipelines(estimator_server):
    pipeline = preprocessing.StandardScaler() | LexomeClassifier(server=estimator_server.address)
    accuracy = evaluate.progressive_val_score(datasets.Phishing().take(80), pipeline, metrics.Accuracy())
    assert accuracy.get() > 0.7
    examples = [("the dog barks", {"dog": True, "cat": False}), ("a cat and a dog", {"dog": True, "cat": True})] * 20
    first_text, first_labels = examples[0]
    tagger = LexomeMultiLabelClassifier(server=estimator_server.address)
    for model in feature_extraction.BagOfWords() | tagger, tagger.clone():
        metric = metrics.multioutput.MicroAverage(metrics.F1())
        assert evaluate.progressive_val_score(examples, model, metric).get() > 0.75
        assert model.predict_one(first_text) == first_labels
