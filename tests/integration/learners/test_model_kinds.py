"""Each connectionist kind, compared with its reference implementation and tested on its characteristic task."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lexome
from connectionist_oracle import create_oracle, generate_events, get_all_weights, run_forward_pass, to_dense_vector
from scratch import create_model_factory

ETAS = st.sampled_from([0.0, 0.02, 0.1])
DECAYS = st.sampled_from([0.0, 0.2])
SEEDS = st.integers(0, 2**64 - 1)
OUTPUT_SETTINGS = [{"units": "linear"}, {"loss": "squared"}, {"loss": "cross-entropy"}]
GRADIENT_SETTINGS = {"eta": ETAS, "momentum": st.sampled_from([0.0, 0.3, 0.8]), "decay": DECAYS}
BACKPROP_LAYERS = st.fixed_dictionaries({"hidden": st.sampled_from([1, 5, [3, 65, 2]]), "seed": SEEDS})
SRN_LAYERS = st.sampled_from([{"hidden": 4}, {"hidden": [3, 70, 2]}, {"hidden": [2, 3], "recurrent": 0, "spread": 1}])

# By kind, a strategy for the settings with which a model is created.
FIXED_SETTINGS = {
    "delta": st.sampled_from(OUTPUT_SETTINGS),
    "hebb": st.fixed_dictionaries({"auto": st.booleans()}),
    "backprop": st.builds(dict.__or__, st.sampled_from(OUTPUT_SETTINGS), BACKPROP_LAYERS),
    "srn": st.builds(dict.__or__, st.sampled_from(OUTPUT_SETTINGS), SRN_LAYERS),
    "competitive": st.fixed_dictionaries(
        {"clusters": st.sampled_from([1, 3, 70]), "conscience": st.booleans(), "seed": SEEDS}
    ),
}
# By kind, a strategy for each setting that changes between calls.
CHANGING_SETTINGS = {
    "delta": GRADIENT_SETTINGS,
    "hebb": {"eta": ETAS, "decay": DECAYS},
    "backprop": GRADIENT_SETTINGS,
    "srn": GRADIENT_SETTINGS | {"window": st.sampled_from([0, 1, 3])},
    "competitive": {"eta": st.sampled_from([0.0, 0.05, 0.9, 1.0])},
}
XOR_EVENTS = [({"x": x, "y": y}, ["ON"] if x != y else []) for x in (0, 1) for y in (0, 1)]


@pytest.fixture(scope="module")
def create_scratch_model(client):
    with create_model_factory(client) as create_model:
        yield create_model


def assert_arrays_close(actual_arrays, expected_arrays, tolerance=1e-10):
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("kind", FIXED_SETTINGS)
@settings(max_examples=10)
@given(data=st.data(), seed=st.integers(0, 1000), outcome_count=st.sampled_from([3, 150]))
def test_kind_matches_its_reference_implementation(create_scratch_model, kind, data, seed, outcome_count):
    events = generate_events(seed, 90, outcome_count=outcome_count)
    model = create_scratch_model(kind=kind, **data.draw(FIXED_SETTINGS[kind]))
    oracle = create_oracle(model.info().settings, events)
    for batch in events[:17], events[17:18], events[18:55], events[55:]:
        changes = data.draw(st.fixed_dictionaries(CHANGING_SETTINGS[kind]))
        oracle.settings = model.configure(**changes).settings
        expected_errors = oracle.learn_events(batch)
        assert model.learn(batch).rms_error ** 2 == pytest.approx(np.mean(np.square(expected_errors)), abs=1e-10)
    assert_arrays_close(get_all_weights(model), oracle.weights)
    if kind != "competitive":
        inputs = events[-20:]
        *expected_hidden, expected_scores = oracle.compute_activations(inputs)
        results = model.classify_sequence(inputs, scores="activation", rule=lexome.Top(1000))
        assert_arrays_close([to_dense_vector(result.outcomes, oracle.outcomes) for result in results], expected_scores)
        hidden_activations = [model.hidden(inputs, layer=layer).values for layer in range(len(expected_hidden))]
        assert_arrays_close(hidden_activations, expected_hidden)


@pytest.mark.parametrize(
    ("kind", "model_settings"),
    [("delta", {}), ("hebb", {}), ("backprop", {"momentum": 0.5}), ("srn", {"decay": 0.01}), ("competitive", {})],
)
def test_float32_is_close_to_the_reference_implementation(create_scratch_model, kind, model_settings):
    events = generate_events(1, 400, cue_count=80, outcome_count=70)
    model = create_scratch_model(kind=kind, dtype="float32", **model_settings)
    oracle = create_oracle(model.info().settings, events)
    oracle.learn_events(events)
    model.learn(events)
    assert_arrays_close(get_all_weights(model), oracle.weights, 1e-4)


@pytest.mark.parametrize("output_settings", OUTPUT_SETTINGS)
@pytest.mark.parametrize(
    ("kind", "layer_settings"), [("delta", {}), ("backprop", {"hidden": [3, 2]}), ("srn", {"hidden": 3})]
)
def test_update_equals_negative_numerical_gradient(create_scratch_model, kind, layer_settings, output_settings):
    cues = {"a": 0.7, "b": -1.2}
    outcomes = {"A": 1.0, "B": 0.25}
    model = create_scratch_model([(cues, outcomes)] * 2, kind=kind, eta=0.1, **layer_settings, **output_settings)
    model_settings = model.info().settings
    initial_weights = get_all_weights(model)
    targets = to_dense_vector(outcomes, outcomes)

    def compute_loss():
        activations = run_forward_pass(initial_weights, model_settings, to_dense_vector(cues, cues), np.full(3, 0.5))[1]
        outputs = activations[-1]
        if model_settings.loss == "squared":
            return np.square(targets - outputs).sum() / 2
        return -(targets * np.log(outputs) + (1 - targets) * np.log(1 - outputs)).sum()

    model.learn([(cues, outcomes)])
    for initial_layer, updated_layer in zip(initial_weights, get_all_weights(model), strict=True):
        for index in np.ndindex(initial_layer.shape):
            weight = initial_layer[index]
            initial_layer[index] = weight + 1e-5
            upper_loss = compute_loss()
            initial_layer[index] = weight - 1e-5
            gradient = (upper_loss - compute_loss()) / 2e-5
            initial_layer[index] = weight
            assert updated_layer[index] - weight == pytest.approx(-0.1 * gradient, abs=1e-9)


def test_xor_requires_a_hidden_layer(create_scratch_model):
    delta_model = create_scratch_model(XOR_EVENTS * 1000, kind="delta", momentum=0.9)
    backprop_model = create_scratch_model(XOR_EVENTS * 1000, kind="backprop", hidden=4, momentum=0.9)
    assert delta_model.evaluate(XOR_EVENTS).rms_error > 0.49
    assert backprop_model.evaluate(XOR_EVENTS).rms_error < 0.02
    assert backprop_model.hidden([cues for cues, _ in XOR_EVENTS]).sizes == {"inputs": 4, "units": 4}


@pytest.mark.parametrize("kind", ["delta", "hebb", "backprop", "srn"])
def test_default_settings_learn_a_simple_task(client, kind):
    events = [("the dog barks", ["DOG", "BARK"]), ("a cat sleeps", ["CAT", "SLEEP"]), ("fish swim", ["FISH"])]
    model = client.create(f"default-{kind}", kind=kind)
    model.learn(events * 30)
    assert [set(model.classify(text).outcomes) for text, _ in events] == [set(outcomes) for _, outcomes in events]


def test_seed_determines_the_initial_weights(create_scratch_model):
    def get_initial_weights(seed):
        event = ([f"c{index}" for index in range(99)], [])
        model = create_scratch_model([event], kind="backprop", seed=seed, spread=0.2, eta=0, hidden=100)
        return model.weights(layer=0).values.ravel()

    weights = get_initial_weights(seed=1)
    assert (weights == get_initial_weights(seed=1)).all()
    assert abs(np.corrcoef(weights, get_initial_weights(seed=2))[0, 1]) < 0.03
    assert np.quantile(weights, [0, 0.25, 0.5, 1]) == pytest.approx([-0.2, -0.1, 0, 0.2], abs=0.01)


def test_linear_delta_without_momentum_equals_ndl_w(create_scratch_model):
    events = generate_events(2, 100)
    delta_model = create_scratch_model(events, kind="delta", units="linear", eta=0.1)
    ndl_model = create_scratch_model(events, eta=0.1, eta_d=0)
    assert_arrays_close(
        [delta_model.weights(), delta_model.explain(["c0", "c1"]).cues["activation"]],
        [ndl_model.weights(), ndl_model.explain(["c0", "c1"]).cues["activation"]],
    )
    assert delta_model.prune(events, keep=9).jaccard_lost == ndl_model.prune(events, keep=9).jaccard_lost


def test_auto_associator_completes_signed_patterns(create_scratch_model):
    cues = [f"c{index}" for index in range(100)]
    patterns = np.random.default_rng(0).choice([-1.0, 1.0], (5, 100))
    model = create_scratch_model(kind="hebb", auto=True, dtype="float32")
    model.learn((dict(zip(cues, pattern, strict=True)), ["IGNORED"]) for pattern in patterns)
    for pattern in patterns:
        noisy_input = dict(zip(cues, pattern * np.where(np.arange(100) % 5, 1, -1), strict=True))
        partial_input = dict(zip(cues[:35], pattern, strict=False))
        for cue_values in noisy_input, partial_input:
            scores = model.classify(cue_values, rule=lexome.Top(100)).outcomes
            assert (to_dense_vector(scores, cues) == pattern).all()


def test_auto_associator_completes_sets_of_cues(create_scratch_model):
    model = create_scratch_model([(list("abcd"), []), (list("defg"), []), (list("xyz"), [])], kind="hebb", auto=True)
    assert model.classify(["a"]).outcomes == dict.fromkeys("abcd", 1)
    assert model.classify(["e", "f", "g", "x"]).outcomes == dict.fromkeys("defg", 1)


@pytest.mark.parametrize("seed", range(4))
def test_competitive_units_converge_to_cluster_centres(create_scratch_model, seed):
    rng = np.random.default_rng(seed)
    centres = np.array([[1, 1], [1, 5], [5, 1], [5, 5]])
    points = centres[rng.integers(4, size=600)] + rng.normal(0, 0.3, (600, 2))
    model = create_scratch_model(kind="competitive", seed=seed)
    model.learn(({"x": x, "y": y}, ["IGNORED"]) for x, y in points)
    winners = [model.classify({"x": x, "y": y}).outcomes for x, y in centres]
    assert sorted(label for labels in winners for label in labels) == [f"unit-{index}" for index in range(4)]
    assert model.weights(outcomes=[label for [label] in winners]).values == pytest.approx(centres, abs=0.2)
    assert model.evaluate(({"x": x, "y": y}, []) for x, y in points).rms_error == pytest.approx(0.3 * 2**0.5, rel=0.1)


@pytest.mark.parametrize(
    "model_settings", [{"kind": "hebb"}, {"kind": "hebb", "auto": True}, {"kind": "delta"}, {"kind": "competitive"}]
)
def test_single_layer_weights_can_be_lesioned_and_imported(client, create_scratch_model, model_settings):
    events = generate_events(3, 60)
    model = create_scratch_model(events, **model_settings)
    weights = model.weights()
    intact_model = client.import_model(f"{model.name}-intact", weights, **model_settings)
    assert_arrays_close([intact_model.evaluate(events).rms_error], [model.evaluate(events).rms_error], 1e-9)
    weights[::2, 1::3] = 0
    lesioned_model = client.import_model(f"{model.name}-lesioned", weights, **model_settings)
    assert lesioned_model.weights().equals(weights)


def test_layer_weights_are_labelled_and_can_be_sliced(create_scratch_model):
    model = create_scratch_model([(["a", "b"], ["A"])], kind="srn", hidden=[1, 2, 1])
    assert [model.weights(layer=layer)["inputs"].values.tolist() for layer in (0, 1, -1)] == [
        ["a", "b", "(bias)"],
        ["0", "(context 0)", "(context 1)", "(bias)"],
        ["0", "(bias)"],
    ]
    weight_slice = model.weights(layer=1, outcomes=["1"], cues=["(bias)", "(context 1)", "0"])
    assert weight_slice.values.tolist() == [model.weights(layer=1).values[1, [3, 2, 0]].tolist()]
    assert model.hidden([["a"]]).equals(model.hidden([["a"]], layer=-2))


def test_decayed_weights_never_become_denormal(create_scratch_model):
    model = create_scratch_model(kind="backprop", dtype="float32", hidden=2, eta=0.5, decay=1, momentum=0.3)
    model.learn([(["once"], ["A"])] + [({"never": 0}, [])] * 400)
    magnitudes = np.abs(np.concatenate([layer.ravel() for layer in get_all_weights(model)]))
    assert magnitudes.min() == 0
    assert magnitudes[magnitudes > 0].min() > np.finfo(np.float32).tiny


def test_divergence_error_suggests_a_stable_rate(create_scratch_model):
    model = create_scratch_model(kind="delta", units="linear", eta=0.5)
    cues = list("abcdefgh")
    with pytest.raises(lexome.DivergenceError, match=r"event 3 was refused: the weights would .* eta=0\.1 works"):
        model.learn([(cues, ["A"])] * 10)
    assert model.info().overshoots == 2
    model.configure(eta=0.1)
    model.learn([(cues, ["A"])] * 30)
    assert model.classify(cues).outcomes == pytest.approx({"A": 1})


def test_divergence_from_momentum_is_detected(create_scratch_model):
    model = create_scratch_model(kind="delta", units="linear", eta=0.9, momentum=0.95)
    with pytest.raises(lexome.DivergenceError, match="momentum=0 works"):
        model.learn([(["a"], ["A"]), *[(["b"], [])] * 20] * 50)
    model.configure(momentum=0)
    model.learn([(["a"], ["A"])] * 20)
    assert model.classify(["a"]).outcomes == pytest.approx({"A": 1})
