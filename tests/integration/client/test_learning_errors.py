"""Divergence, invalid events and invalid settings during learning."""

import re

import numpy as np
import pytest

import lexome
from oracle import Oracle, generate_random_events, parse_events

pytestmark = pytest.mark.backend


@pytest.mark.parametrize("eta_d", [0, 0.001])
def test_divergence_of_w_reports_the_event_and_a_stable_rate(create_model, eta_d):
    events = [([f"c{index}" for index in range(300)], [f"O{event_index}"]) for event_index in range(1200)]
    model = create_model(eta=0.01, eta_d=eta_d)
    with pytest.raises(lexome.DivergenceError, match="event 3 was refused: W") as raised:
        model.learn(events)
    assert raised.value.learned == model.info().events_seen == 2
    Oracle(events[:2], 0.01, eta_d).learn(events[:2]).assert_matches(model)
    suggested_rate = float(re.search(r"eta=(\S+)", str(raised.value))[1])
    assert create_model(eta=suggested_rate, eta_d=eta_d).learn(events).overshoots == 0


def test_divergence_of_d_reports_a_stable_rate(create_model):
    events = [(["a"], [f"O{index}" for index in range(60)])] * 200
    model = create_model()
    with pytest.raises(lexome.DivergenceError, match="D would diverge") as raised:
        model.learn(events)
    Oracle(events).learn(events[: raised.value.learned]).assert_matches(model)
    suggested_rate = float(re.search(r"eta_d=(\S+)", str(raised.value))[1])
    assert create_model(eta_d=suggested_rate).learn(events).overshoots == 0


def test_event_that_would_overflow_d_is_rejected(create_model):
    model = create_model(eta=1, eta_d=1e9, lambda_=1e9, option=3, dtype="float32")
    model.learn([({"a": 1}, {"A": 1e-14}), ({"a": 1}, {"B": 1e9})])  # D grows to 1e22
    model.configure(eta_d=1e-37)
    model.learn([({"b": 1}, {"A": 1e9})])
    with pytest.raises(lexome.DivergenceError, match="event 1 was refused: D"):
        model.learn([({"b": 1}, {"A": 1e9})])
    assert np.isfinite(model.decision()).all()


def test_divergence_of_d_caused_by_w_reports_stable_rates_for_both(create_model):
    events = [([f"c{index}" for index in range(199)], outcomes) for outcomes in (list("ABC"), ["D"])] * 400
    with pytest.raises(lexome.DivergenceError, match="D would diverge") as raised:
        create_model(eta=0.01, eta_d=0.001).learn(events)
    suggested_rates = {name: float(rate) for name, rate in re.findall(r"(eta\w*)=(\S+)", str(raised.value))}
    assert create_model(**suggested_rates).learn(events).overshoots == 0


@pytest.mark.parametrize("eta_d", [0, 0.001])
def test_isolated_overshooting_events_are_learned_and_counted(create_model, eta_d):
    events = generate_random_events(np.random.default_rng(0), 1000, 300, 40)
    overshooting_event = ([f"c{index}" for index in range(250)], ["O1"])
    events[400] = overshooting_event
    events[900] = overshooting_event
    model = create_model(eta=0.01, eta_d=eta_d)
    assert model.learn(events).overshoots == model.info().overshoots == 2
    Oracle(events, 0.01, eta_d).learn(events).assert_matches(model)


@pytest.mark.parametrize(
    ("invalid_event", "message"),
    [
        (([""], ["X"]), "cues: a label is empty"),
        ((["x"], ["X", ""]), "outcomes: a label is empty"),
        ((["x\0y"], ["X"]), "cues: .* contains NUL"),
        (({"x": float("nan")}, ["X"]), "cue_values: 'x' has nan"),
        ((["x"], {"X": 1e300}), "outcome_values: 'X' has 1e\\+300"),
        (({"x": "loud"}, ["X"]), "cues must be strings"),
        ((["x", 7], ["X"]), "cues must be strings"),
        ((["\ud800"], ["X"]), "cues must be strings"),
        (("\ud800", ["X"]), "text: "),
        ((["x"], "X"), "outcomes must be a list"),
        ((None, ["X"]), "cues must be strings"),
        ("xX", "it must be a pair"),
        ((["x"], ["X"], 3), "it must be a pair"),
    ],
)
@pytest.mark.parametrize("valid_count", [0, 2, 5000])
def test_invalid_event_is_identified_and_only_earlier_events_are_learned(
    create_model, invalid_event, message, valid_count
):
    model = create_model()
    with pytest.raises(lexome.InvalidInputError, match=f"event {valid_count + 1}: {message}") as raised:
        model.learn([*parse_events("a -> A") * valid_count, invalid_event, *parse_events("y -> Y") * 5000])
    info = model.info()
    assert raised.value.learned == info.events_seen == valid_count
    assert info.cue_count == info.outcome_count == min(valid_count, 1)


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("eta", float("nan")),
        ("eta", -0.1),
        ("eta", "fast"),
        ("eta_d", float("inf")),
        ("option", 4),
        ("dtype", "float16"),
        ("betas", (1,)),
        ("betas", (1, -1)),
        ("lambda_", 0),
        ("duplicates", "twice"),
        ("alpha", {"a": -1}),
        ("speed", 1),
    ],
)
def test_invalid_setting_is_rejected_with_its_name(client, create_model, setting, value):
    with pytest.raises(lexome.InvalidInputError, match=setting):
        client.create("never", **{setting: value})
    assert "never" not in client.models()
    model = create_model()
    initial_info = model.info()
    with pytest.raises(lexome.InvalidInputError, match=setting):
        model.configure(**{setting: value})
    assert model.info() == initial_info


def test_conflicting_and_fixed_settings_are_rejected(create_model):
    with pytest.raises(lexome.InvalidInputError, match="eta or alpha"):
        create_model(eta=0.1, alpha=0.1)
    with pytest.raises(lexome.InvalidInputError, match="dtype is fixed"):
        create_model().configure(dtype="float32")
