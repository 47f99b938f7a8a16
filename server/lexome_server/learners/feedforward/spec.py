"""The declarations of the kinds delta, hebb, backprop and srn."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from lexome_server.learners.spec import (
    UNCONDITIONAL,
    WEIGHT_MATRIX,
    Capability,
    LayerSpec,
    LearnerEnvironment,
    LearnerSettings,
    LearnerSpec,
    SettingValues,
)

if TYPE_CHECKING:
    from lexome_server.learners.feedforward.forward_kernels import NetworkConfig
    from lexome_server.learners.feedforward.learner import FeedforwardLearner

_LINEAR_UNITS: SettingValues = {"units": "linear"}
_LOGISTIC_UNITS: SettingValues = {"units": "logistic"}
# A checkpoint has W if that is the entire state, and otherwise only state arrays.
_MATRIX_SETS = ((WEIGHT_MATRIX,), ())


def _get_layers(settings: LearnerSettings) -> tuple[LayerSpec, ...]:
    hidden_layers = [
        LayerSpec(unit_count, context_size=unit_count if layer == settings.recurrent else 0, has_bias=True)
        for layer, unit_count in enumerate(settings.hidden)
    ]
    return *hidden_layers, LayerSpec(has_bias=bool(hidden_layers) or settings.units == "logistic")


def _build_config(settings: LearnerSettings, is_hebbian: bool) -> "NetworkConfig":
    from lexome_server.learners.feedforward.forward_kernels import NetworkConfig

    has_logistic_outputs = settings.units == "logistic"
    return NetworkConfig(
        has_logistic_outputs=has_logistic_outputs,
        apply_activation_derivative=has_logistic_outputs and settings.loss == "squared",
        is_hebbian=is_hebbian,
        seed=np.uint64(settings.seed),
        initial_weight_range=settings.spread,
    )


def _create_gradient_learner(settings: LearnerSettings, environment: LearnerEnvironment) -> "FeedforwardLearner":
    from lexome_server.learners.feedforward.learner import FeedforwardLearner

    config = _build_config(settings, is_hebbian=False)
    return FeedforwardLearner(settings.dtype, environment.write_lock, config, _get_layers(settings))


def _create_hebbian_learner(settings: LearnerSettings, environment: LearnerEnvironment) -> "FeedforwardLearner":
    from lexome_server.learners.feedforward.auto_associator import AutoAssociator
    from lexome_server.learners.feedforward.learner import FeedforwardLearner

    learner_class = AutoAssociator if settings.auto else FeedforwardLearner
    config = _build_config(settings, is_hebbian=True)
    return learner_class(settings.dtype, environment.write_lock, config, _get_layers(settings))


DELTA_SPEC = LearnerSpec(
    kind="delta",
    create_learner=_create_gradient_learner,
    capabilities={
        Capability.SINGLE_LAYER: UNCONDITIONAL,
        Capability.BIASES: _LOGISTIC_UNITS,
        Capability.UNIT_INTERVAL_TARGETS: _LOGISTIC_UNITS,
        Capability.LINEAR_ACTIVATIONS: _LINEAR_UNITS,
        Capability.LINEAR_SCORES: _LINEAR_UNITS,
    },
    matrix_sets=_MATRIX_SETS,
    get_layers=_get_layers,
)

HEBB_SPEC = LearnerSpec(
    kind="hebb",
    create_learner=_create_hebbian_learner,
    capabilities={
        Capability.SINGLE_LAYER: UNCONDITIONAL,
        Capability.LINEAR_ACTIVATIONS: UNCONDITIONAL,
        Capability.LINEAR_SCORES: {"auto": False},
        Capability.AUTO_ASSOCIATION: {"auto": True},
    },
    matrix_sets=_MATRIX_SETS,
    get_layers=_get_layers,
)

BACKPROP_SPEC = LearnerSpec(
    kind="backprop",
    create_learner=_create_gradient_learner,
    capabilities={
        Capability.HIDDEN_LAYERS: UNCONDITIONAL,
        Capability.BIASES: UNCONDITIONAL,
        Capability.UNIT_INTERVAL_TARGETS: _LOGISTIC_UNITS,
    },
    matrix_sets=_MATRIX_SETS,
    get_layers=_get_layers,
)

# The setting `recurrent` gives one hidden layer its context.
SRN_SPEC = replace(BACKPROP_SPEC, kind="srn")
