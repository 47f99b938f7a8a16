"""The declaration of the kind ndl with the Widrow-Hoff rule for D."""

from typing import TYPE_CHECKING

from lexome_server.learners.spec import (
    DECISION_MATRIX,
    UNCONDITIONAL,
    WEIGHT_MATRIX,
    Capability,
    LearnerEnvironment,
    LearnerSettings,
    LearnerSpec,
    MatrixSpec,
)

if TYPE_CHECKING:
    from lexome_server.learners.ndl.deferred_learner import DeferredNdlLearner

_PRODUCT_MATRIX = MatrixSpec("V", "cues")  # W D

# These hold under every rule for D.
COMMON_CAPABILITIES = {
    Capability.SINGLE_LAYER: UNCONDITIONAL,
    Capability.DECISION_MATRIX: UNCONDITIONAL,
    Capability.LINEAR_ACTIVATIONS: UNCONDITIONAL,
    Capability.LINEAR_SCORES: UNCONDITIONAL,
    Capability.WEIGHT_DELTAS: UNCONDITIONAL,
    Capability.PYNDL_PARAMETERS: UNCONDITIONAL,
}
_WIDROW_HOFF_CAPABILITIES = {Capability.DECISION_LEARNING_RATE: UNCONDITIONAL, Capability.COST_ESTIMATE: UNCONDITIONAL}


def _create_learner(settings: LearnerSettings, environment: LearnerEnvironment) -> "DeferredNdlLearner":
    from lexome_server.learners.ndl.deferred_learner import DeferredNdlLearner

    return DeferredNdlLearner(
        settings.dtype, environment.write_lock, environment.backend, environment.try_reserve_memory
    )


NDL_SPEC = LearnerSpec(
    kind="ndl",
    d_rule="widrow-hoff",
    create_learner=_create_learner,
    capabilities=COMMON_CAPABILITIES | _WIDROW_HOFF_CAPABILITIES,
    matrix_sets=(
        (WEIGHT_MATRIX,),
        (WEIGHT_MATRIX, DECISION_MATRIX),
        (WEIGHT_MATRIX, DECISION_MATRIX, _PRODUCT_MATRIX),
    ),
)
