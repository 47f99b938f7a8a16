"""The specs of the model kinds."""

import pytest

from lexome_protos.errors import InvalidInputError
from lexome_protos.model_kinds import MODEL_KINDS
from lexome_protos.settings import Settings
from lexome_server.learners.kinds import LEARNER_SPECS
from lexome_server.learners.spec import Capability, LayerSpec
from lexome_server.model.learner_registry import get_learner_spec, has_capability, require_capability

LINEAR = "SINGLE_LAYER LINEAR_ACTIVATIONS LINEAR_SCORES"
NDL = f"{LINEAR} DECISION_MATRIX WEIGHT_DELTAS PYNDL_PARAMETERS"


def create_settings(**setting_values):
    return Settings().with_changes(setting_values, creating=True)


def test_every_kind_has_spec():
    assert {spec.kind for spec in LEARNER_SPECS} == set(MODEL_KINDS)


@pytest.mark.parametrize(
    ("setting_values", "expected_names"),
    [
        ({}, f"{NDL} DECISION_LEARNING_RATE COST_ESTIMATE"),
        ({"d_rule": "kalman"}, NDL),
        ({"kind": "delta"}, "SINGLE_LAYER BIASES UNIT_INTERVAL_TARGETS"),
        ({"kind": "delta", "units": "linear"}, LINEAR),
        ({"kind": "hebb"}, LINEAR),
        ({"kind": "hebb", "auto": True}, "SINGLE_LAYER LINEAR_ACTIVATIONS AUTO_ASSOCIATION"),
        ({"kind": "backprop"}, "HIDDEN_LAYERS BIASES UNIT_INTERVAL_TARGETS"),
        ({"kind": "srn", "units": "linear"}, "HIDDEN_LAYERS BIASES"),
        ({"kind": "competitive"}, "SINGLE_LAYER"),
    ],
)
def test_capabilities_of_kind(setting_values, expected_names):
    settings = create_settings(**setting_values)
    names = {capability.name for capability in Capability if has_capability(settings, capability)}
    assert names == set(expected_names.split())


@pytest.mark.parametrize(
    ("capability", "expected_kinds"),
    [
        (Capability.HIDDEN_LAYERS, "backprop or srn"),
        (Capability.DECISION_MATRIX, "ndl"),
        (Capability.COST_ESTIMATE, "ndl with d_rule='widrow-hoff'"),
        (Capability.LINEAR_SCORES, "ndl, delta with units='linear' or hebb with auto=False"),
    ],
)
def test_missing_capability_error_names_supported_kinds(capability, expected_kinds):
    with pytest.raises(InvalidInputError) as error:
        require_capability(create_settings(kind="competitive"), capability, "a result")
    assert (
        str(error.value) == f"this competitive model cannot provide a result: that requires the kind {expected_kinds}"
    )


def test_layers_of_recurrent_network():
    settings = create_settings(kind="srn", hidden=(4, 7), recurrent=1, units="linear")
    assert get_learner_spec(settings).get_layers(settings) == (
        LayerSpec(unit_count=4, context_size=0, has_bias=True),
        LayerSpec(unit_count=7, context_size=7, has_bias=True),
        LayerSpec(unit_count=None, context_size=0, has_bias=True),
    )


def test_matrix_sets_depend_on_d_rule():
    kalman_spec = get_learner_spec(create_settings(d_rule="kalman"))
    matrices = kalman_spec.find_matrix_set(["W", "D", "L"])
    assert [matrix.get_shape(cue_count=2, outcome_count=3) for matrix in matrices] == [(3, 2), (3, 3), (3, 3)]
    assert kalman_spec.find_matrix_set(["W", "D", "V"]) is None
    assert get_learner_spec(create_settings()).find_matrix_set(["W", "D", "L"]) is None
