"""A labelled reference implementation of the ndl model, and helpers to build events and compare matrices."""

from collections.abc import Mapping

import numpy as np

from lexome_server.learners.batch import Hyperparameters
from lexome_server.learners.ndl.reference import NdlReference


def parse_events(*lines):
    """Return a (cues, outcomes) event for each line, such as "a b -> A" or "b ->"."""
    return [tuple(labels.split() for labels in line.split("->")) for line in lines]


def assert_close(actual, expected, tolerance=1e-10):
    """Assert that all elements agree within the absolute `tolerance`."""
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=0, atol=tolerance)


def generate_random_events(rng, event_count, cue_count, outcome_count):
    """Return events of 1 to 6 cues and 1 to 4 outcomes, from vocabularies that grow linearly to the given sizes."""

    def sample_labels(prefix, vocabulary_size, max_count):
        label_count = min(vocabulary_size, rng.integers(1, max_count + 1))
        return [f"{prefix}{index}" for index in rng.choice(vocabulary_size, label_count, replace=False)]

    events = []
    for fraction in (np.arange(event_count) + 1) / event_count:
        event_cues = sample_labels("c", 1 + int(cue_count * fraction), max_count=6)
        event_outcomes = sample_labels("O", 1 + int(outcome_count * fraction), max_count=4)
        events.append((event_cues, event_outcomes))
    return events


class Oracle:
    """The event-by-event ndl model. The constructor's `events` only declare the labels; `learn` learns events.

    Attributes:
        cues: The cue labels, in order of first occurrence.
        outcomes: The outcome labels, in order of first occurrence.
        reference: The dense matrices W and D.
        eta: The learning rate of W.
        rule: The other hyperparameters.
    """

    def __init__(self, events, eta=0.1, eta_d=0.1, option=2):
        self.cues = list(dict.fromkeys(cue for cues, *_ in events for cue in cues))
        self.outcomes = list(dict.fromkeys(outcome for _, outcomes, *_ in events for outcome in outcomes))
        self.reference = NdlReference(len(self.cues), len(self.outcomes))
        self.eta = eta
        self.rule = Hyperparameters((1.0, 1.0), 1.0, eta_d, option)

    def learn(self, events):
        """Learn `events` in order, and return this oracle."""
        for cues, outcomes in events:
            cue_vector = _to_dense_vector(cues, self.cues)
            target_vector = _to_dense_vector(outcomes, self.outcomes)
            self.reference.learn_event(cue_vector, target_vector, self.eta, self.rule)
        return self

    def scores(self, cues, score_type="prediction"):
        """Return the score of each outcome by label."""
        scores = self.reference.compute_scores(_to_dense_vector(cues, self.cues), score_type)
        return dict(zip(self.outcomes, scores, strict=True))

    def stack_events(self, events):
        """Yield the matrices C, of shape (cue_count, event_count), and T, of shape (outcome_count, event_count)."""
        yield np.array([_to_dense_vector(cues, self.cues) for cues, *_ in events]).T
        yield np.array([_to_dense_vector(outcomes, self.outcomes) for _, outcomes, *_ in events]).T

    def assert_matches(self, model, tolerance=1e-10):
        """Assert that `model` has the same labels, W and D."""
        info = model.info()
        assert (info.cue_count, info.outcome_count) == (len(self.cues), len(self.outcomes))
        assert_close(model.weights(outcomes=self.outcomes, cues=self.cues), self.reference.W, tolerance)
        assert_close(model.decision(outcomes=self.outcomes, inputs=self.outcomes), self.reference.D, tolerance)


def _to_dense_vector(labels, vocabulary):
    values = labels if isinstance(labels, Mapping) else dict.fromkeys(labels, 1.0)
    return np.array([values.get(label, 0.0) for label in vocabulary])
