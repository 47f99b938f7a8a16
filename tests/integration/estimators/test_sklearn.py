"""The scikit-learn classifier."""

import copy
import gc
import pickle
from functools import partial

import numpy as np
import pandas
import pytest
import scipy.sparse
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import lexome
from lexome.sklearn import LexomeClassifier
from oracle import Oracle, assert_close, generate_random_events
from processes import wait_until

EVENTS = generate_random_events(np.random.default_rng(0), 60, 12, 5)
ORACLE_PARAMETERS = {"eta": 0.1, "eta_d": 0.1, "fit_intercept": False}
IRIS_X, IRIS_Y = load_iris(return_X_y=True)


@pytest.fixture
def create_classifier(estimator_server):
    return partial(LexomeClassifier, server=estimator_server.address)


def build_training_data(oracle, events):
    """Return X as a DataFrame whose columns are the cues, and y as an indicator matrix."""
    inputs, targets = oracle.stack_events(events)
    return pandas.DataFrame(inputs.T, columns=oracle.cues), targets.T.astype(int)


@parametrize_with_checks([LexomeClassifier(epochs=1)])
def test_classifier_passes_the_estimator_checks(estimator, check, estimator_server):
    check(clone(estimator).set_params(server=estimator_server.address))


@pytest.mark.parametrize("to_matrix", [np.asarray, scipy.sparse.coo_array, scipy.sparse.csc_matrix])
def test_multi_label_scores_match_the_oracle(create_classifier, to_matrix):
    oracle = Oracle(EVENTS).learn(EVENTS * 2)
    frame, y = build_training_data(oracle, EVENTS)
    X = frame.to_numpy()
    classifier = create_classifier(**ORACLE_PARAMETERS, epochs=2, shuffle=False).fit(to_matrix(X), to_matrix(y))
    expected = np.array([list(oracle.scores(cues).values()) for cues, _ in EVENTS])
    assert_close(classifier.decision_function(to_matrix(X)), expected - 0.4)
    assert (classifier.predict(X) == (expected > 0.4)).all()


def test_partial_fit_accepts_new_classes_and_uses_column_names_as_cues(create_classifier):
    events = [(cues, [{"O0": "m", "O1": "z"}.get(outcomes[0], "a")]) for cues, outcomes in EVENTS]
    oracle = Oracle(events).learn(events)
    X, _ = build_training_data(oracle, events)
    y = [label for _, [label] in events]
    classifier = create_classifier(**ORACLE_PARAMETERS).partial_fit(X[:5], y[:5], classes=["m", "never"])
    assert classifier.classes_.tolist() == ["m", "never"]
    classifier.partial_fit(X[5:], y[5:])
    assert classifier.classes_.tolist() == ["a", "m", "never", "z"]
    oracle.assert_matches(classifier.model_)
    last_cues, _ = events[-1]
    expected = oracle.scores(last_cues)
    assert_close(classifier.decision_function(X[-1:]), [[expected["a"], expected["m"], 0, expected["z"]]])
    with pytest.raises(ValueError, match="one column, as before"):
        classifier.partial_fit(X, np.eye(len(X), 3))
    with pytest.raises(ValueError, match="feature names"):
        classifier.predict(X[X.columns[::-1]])


def test_indicator_matrix_can_gain_but_not_lose_columns(create_classifier):
    classifier = create_classifier(eta=0.4)
    classifier.partial_fit([[1, 0]] * 9, [[1, 1]] * 9)
    classifier.partial_fit([[0, 1]] * 9, [[0, 0, 1]] * 9)
    assert classifier.predict([[0, 1]]).tolist() == [[0, 0, 1]]
    with pytest.raises(ValueError, match="had 3 before"):
        classifier.partial_fit([[1, 0]], [[1, 0]])


def test_automatic_rate_depends_on_the_largest_learned_row(create_classifier):
    classifier = create_classifier().partial_fit([[3.0], [1.0]], [0, 1])
    assert classifier.model_.info().settings.eta == pytest.approx(0.1 / 10)
    with pytest.raises(lexome.InvalidInputError, match="within"):
        classifier.partial_fit([[1e12]], [0])
    assert classifier.partial_fit([[1.0]], [0]).model_.info().settings.eta == pytest.approx(0.1 / 10)
    assert classifier.partial_fit([[7.0]], [0]).model_.info().settings.eta == pytest.approx(0.1 / 50)
    assert classifier.set_params(eta=0.3).partial_fit([[1.0]], [0]).model_.info().settings.eta == 0.3


def test_failed_fit_leaves_the_classifier_unfitted(create_classifier):
    classifier = create_classifier().fit(IRIS_X, IRIS_Y)
    with pytest.raises(lexome.DivergenceError):
        classifier.set_params(eta=5).fit(IRIS_X, IRIS_Y)
    with pytest.raises(ValueError, match="not fitted"):
        classifier.predict(IRIS_X)


@pytest.mark.parametrize(
    ("name", "value"), [("eta", "fast"), ("option", 1), ("server", 5), ("epochs", 0), ("scores", "solved")]
)
def test_error_names_the_invalid_parameter(create_classifier, name, value):
    with pytest.raises((lexome.InvalidInputError, ValueError), match=name):
        create_classifier(**{name: value}).fit(IRIS_X, IRIS_Y)


def test_classifier_works_in_cross_validation_and_grid_search(create_classifier):
    assert cross_val_score(make_pipeline(StandardScaler(), create_classifier()), IRIS_X, IRIS_Y, cv=3).mean() > 0.75
    texts = ["the dog barks", "a dog digs", "the cat purrs", "a cat naps"] * 3
    labels = ["dog", "dog", "cat", "cat"] * 3
    pipeline = make_pipeline(CountVectorizer(), create_classifier())
    search = GridSearchCV(pipeline, {"lexomeclassifier__eta": [0, 0.1]}, cv=2).fit(texts, labels)
    assert search.best_params_ == {"lexomeclassifier__eta": 0.1}
    assert search.predict(["my dog", "my cat"]).tolist() == ["dog", "cat"]


def test_copies_and_refits_have_separate_models_that_are_deleted(estimator_server):
    original = LexomeClassifier(server=partial(lexome.connect, estimator_server.address), epochs=1)
    replaced_model_name = original.fit(IRIS_X, IRIS_Y).model_.name
    expected_scores = original.fit(IRIS_X, IRIS_Y).decision_function(IRIS_X)
    copies = [clone(original).fit(IRIS_X, IRIS_Y), copy.deepcopy(original), pickle.loads(pickle.dumps(original))]
    model_names = {replaced_model_name, *(classifier.model_.name for classifier in (original, *copies))}
    assert len(model_names) == 5
    for classifier in copies:
        assert_close(classifier.decision_function(IRIS_X), expected_scores)
        assert classifier.partial_fit(IRIS_X, IRIS_Y).model_.info().events_seen == 300
    assert original.model_.info().events_seen == 150
    del original, copies, classifier
    gc.collect()
    wait_until(lambda: model_names.isdisjoint(estimator_server.registry.data_directory.list_model_names()))
