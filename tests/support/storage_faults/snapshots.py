"""Expected model states, and their comparison with what a server reports."""

import io
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache

import h5py
import numpy as np

import lexome
from oracle import Oracle, generate_random_events

SETTINGS = {"eta": 0.1, "eta_d": 0.1, "dtype": "float64"}
TOLERANCE = 1e-10
DAMAGED = "damaged"
EXPORT_KEY = "exports/model.h5"

# Each event has a cue of its own, so that no event can be lost, doubled or reordered without a change in the scores.
EVENTS = [
    ([*cues, f"event-{index}"], outcomes)
    for index, (cues, outcomes) in enumerate(generate_random_events(np.random.default_rng(0), 24, 8, 12))
]
# One query with a random value for every cue depends on all of W and D, and costs less than reading them.
_QUERY_CUES = Oracle(EVENTS).cues
_QUERY = dict(zip(_QUERY_CUES, np.random.default_rng(1).uniform(0.5, 1, len(_QUERY_CUES)).tolist(), strict=True))


@dataclass(frozen=True)
class Snapshot:
    """The expected state of a model or checkpoint that has learned a prefix of EVENTS."""

    event_etas: tuple = ()  # the learning rate at which each event was learned
    eta: float = SETTINGS["eta"]
    solved_at: int | None = None

    @property
    def event_count(self):
        return len(self.event_etas)

    def add_events(self, count):
        return replace(self, event_etas=self.event_etas + (self.eta,) * count)

    def get_next_events(self, count):
        return EVENTS[self.event_count : self.event_count + count]

    def matches(self, observation):
        if observation.event_count != self.event_count:
            return False
        if observation.scores is None:
            return True
        expected_scores = compute_reference(self).scores(_QUERY)
        errors = [abs(observation.scores.get(outcome, 0) - score) for outcome, score in expected_scores.items()]
        return (observation.eta, observation.solved_at) == (self.eta, self.solved_at) and np.max(errors) < TOLERANCE


@dataclass(frozen=True)
class Observation:
    """What a server reports. A checkpoint that was listed and not restored has only its event count."""

    event_count: int
    eta: float | None = None
    solved_at: int | None = None
    scores: dict | None = field(default=None, repr=False)


@cache
def compute_reference(snapshot):
    oracle = Oracle(EVENTS, eta_d=SETTINGS["eta_d"])
    for event, eta in zip(EVENTS, snapshot.event_etas, strict=False):
        oracle.eta = eta
        oracle.learn([event])
    return oracle


def observe_model(model):
    try:
        info = model.info()
    except lexome.DamagedError:
        return DAMAGED
    scores = model.classify(_QUERY, rule=lexome.Top(len(EVENTS))).outcomes
    return Observation(info.events_seen, info.settings.eta, info.solved_at, scores)


@lru_cache(maxsize=4)
def observe_export(contents):
    with h5py.File(io.BytesIO(contents), "r") as file:
        weights = file["W"][:]
        cues = file["cues"].asstr()[:].tolist()
        outcomes = file["outcomes"].asstr()[:].tolist()
    event_count = sum(cue.startswith("event-") for cue in cues)
    oracle = compute_reference(Snapshot().add_events(event_count))
    expected = oracle.reference.W[
        np.ix_(list(map(oracle.outcomes.index, outcomes)), list(map(oracle.cues.index, cues)))
    ]
    return Observation(event_count) if np.abs(weights - expected).max() < TOLERANCE else DAMAGED


def observe_models(client, should_restore):
    """Return an Observation or DAMAGED for each model ("NAME") and each checkpoint ("MODEL/NAME").

    With `should_restore`, each checkpoint is restored and observed as a model, which discards the model's state.
    """
    state = {}
    for name in client.models():
        model = client.model(name)
        state[name] = observe_model(model)
        for checkpoint in model.checkpoints():
            key = f"{name}/{checkpoint.name}"
            state[key] = DAMAGED if checkpoint.damaged else Observation(checkpoint.events_seen)
            if should_restore and not checkpoint.damaged:
                model.restore(checkpoint.name, discard=True)
                state[key] = observe_model(model)
    return state


def is_match(expected, observed):
    """Compare a Snapshot with an Observation. Either may instead be DAMAGED, or None if it is absent."""
    if isinstance(expected, Snapshot) and isinstance(observed, Observation):
        return expected.matches(observed)
    return expected is observed


def get_event_count(state, key):
    return getattr(state.get(key), "event_count", 0)
