"""Models with known weights, for the tests of queries and analyses."""

from typing import NamedTuple

import numpy as np

import lexome
from oracle import Oracle, generate_random_events

LEARNER_SCORE_TYPES = ["activation", "prediction"]
ANALYSIS_RATE = 0.05


class TrainedModel(NamedTuple):
    """A model, and an oracle that has learned the same events."""

    model: lexome.Model
    oracle: Oracle
    events: list


def train_model(create_model, events, rate):
    """Return a TrainedModel whose eta and eta_d are `rate`."""
    model = create_model(eta=rate, eta_d=rate)
    model.learn(events)
    return TrainedModel(model, Oracle(events, rate, rate).learn(events), events)


def train_query_model(create_model):
    """Return a TrainedModel with 600 events, the cues c0 to c25, and about 90 outcomes from O0 up."""
    return train_model(create_model, generate_random_events(np.random.default_rng(5), 600, 25, 90), rate=0.1)


def train_analysis_model(create_model):
    """Return a TrainedModel with 400 events, the cues c0 to c25, and about 70 outcomes from O0 up."""
    return train_model(create_model, generate_random_events(np.random.default_rng(3), 400, 25, 70), ANALYSIS_RATE)


def create_model_with_activations(create_model, **activations):
    """Return a model without D in which the cue "a" gives each outcome its value in `activations`."""
    model = create_model(eta=1, eta_d=0)
    model.learn([(["a"], activations)])
    return model
