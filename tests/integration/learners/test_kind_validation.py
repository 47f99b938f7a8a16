"""Rejection of settings, operations and imported state that are invalid for a model's kind."""

import numpy as np
import pytest

import lexome
from connectionist_oracle import generate_events
from lexome_server.storage import checkpoint_file
from scratch import create_model_factory


@pytest.fixture
def create_scratch_model(client):
    with create_model_factory(client) as create_model:
        yield create_model


@pytest.mark.parametrize(
    ("kind", "model_settings", "expected_message"),
    [
        ("perceptron", {}, "kind must be 'ndl' or 'delta'"),
        ("ndl", {"momentum": 0.9}, "kind ndl has no setting momentum, which is for delta, backprop, srn"),
        ("backprop", {"eta_d": 0.1}, "kind backprop has no setting eta_d"),
        ("backprop", {"hidden": []}, "hidden must have 1 to 8 layers"),
        ("backprop", {"hidden": [5, 0]}, "hidden must be from 1 to 10,000"),
        ("backprop", {"hidden": "many"}, "hidden cannot be"),
        ("backprop", {"spread": 0}, "spread must be greater than 0"),
        ("delta", {"momentum": 1}, "momentum must be less than 1"),
        ("delta", {"decay": 10}, "eta × decay"),
        ("delta", {"units": "linear", "loss": "cross-entropy"}, "requires logistic units"),
        ("srn", {"hidden": [2, 2], "recurrent": 2}, "recurrent must be the index of a hidden layer, from 0 to 1"),
        ("competitive", {"clusters": 0}, "clusters must be from 1"),
        ("competitive", {"eta": 2}, "at most 1"),
        ("hebb", {"auto": True, "outcomes": ["A"]}, "outcomes are its cues"),
    ],
)
def test_invalid_settings_are_rejected(create_scratch_model, kind, model_settings, expected_message):
    with pytest.raises(lexome.InvalidInputError, match=expected_message):
        create_scratch_model(kind=kind, **model_settings)


def test_error_for_an_unsupported_operation_names_the_kind(client, create_scratch_model):
    events = [(["a"], ["A"])]
    model = create_scratch_model(events, kind="backprop")
    first_layer = model.weights(layer=0).rename(units="outcomes", inputs="cues")
    unsupported_operations = [
        model.decision,
        model.weights,
        lambda: model.solve(events),
        lambda: model.explain(["a"]),
        lambda: model.prune(keep=1),
        lambda: model.classify(["a"], scores="solved"),
        lambda: model.learn_in_two_passes(events),
        lambda: model.configure(window=3),
        lambda: model.watch(events, outcomes=["A"], cues=["a"]),
        lambda: model.learn([(["a"], {"A": -1})]),
        lambda: client.estimate(events, kind="backprop"),
        lambda: client.import_model("single-layer", first_layer, kind="backprop"),
    ]
    for operation in unsupported_operations:
        with pytest.raises(lexome.InvalidInputError, match="backprop"):
            operation()
    with pytest.raises(lexome.InvalidInputError, match="this hebb model cannot provide hidden"):
        create_scratch_model(kind="hebb").hidden([["a"]])
    with pytest.raises(lexome.InvalidInputError, match="layer must be from 0 to 1"):
        model.weights(layer=2)
    with pytest.raises(lexome.InvalidInputError, match="hidden is fixed"):
        model.configure(hidden=3)
    assert model.info().events_seen == 1


def test_network_that_exceeds_the_memory_budget_is_not_created(start_server):
    with start_server(memory=10**8) as (_, client):
        with pytest.raises(lexome.ExhaustedError, match="budget"):
            client.create("huge", kind="srn", hidden=[10_000] * 8)
        assert client.models() == []


@pytest.mark.parametrize(
    ("array_name", "corrupt_array"),
    [
        ("cue_weights", lambda array: array[:-1]),
        ("layer_1_velocities", lambda array: np.full_like(array, 1e30)),
        ("idle", lambda array: -array - 1),
        ("contexts", lambda array: array[:, :-1]),
    ],
)
def test_import_rejects_invalid_state_arrays(client, create_scratch_model, tmp_path, array_name, corrupt_array):
    path = tmp_path / "invalid.h5"
    create_scratch_model(generate_events(4, 30), kind="srn", hidden=3, momentum=0.5).export(path)
    with checkpoint_file.CheckpointFile(path) as checkpoint:
        contents = checkpoint.read_contents()
    contents.arrays[array_name] = corrupt_array(contents.arrays[array_name])
    checkpoint_file.write_checkpoint(path, (contents, None))
    with pytest.raises(lexome.InvalidInputError, match=r"import the file: .*(must have shape|within|must be in)"):
        client.import_model("invalid-arrays", path)
    assert "invalid-arrays" not in client.models()
