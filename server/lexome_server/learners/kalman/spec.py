"""The declaration of the kind ndl with the Kalman rule for D."""

from typing import TYPE_CHECKING

from lexome_server.learners.ndl.spec import COMMON_CAPABILITIES
from lexome_server.learners.spec import (
    DECISION_MATRIX,
    WEIGHT_MATRIX,
    LearnerEnvironment,
    LearnerSettings,
    LearnerSpec,
    MatrixSpec,
)

if TYPE_CHECKING:
    from lexome_server.learners.kalman.learner import KalmanLearner

_COVARIANCE_SQRT_MATRIX = MatrixSpec("L", "outcomes")


def _create_learner(settings: LearnerSettings, environment: LearnerEnvironment) -> "KalmanLearner":
    from lexome_server.learners.kalman.learner import KalmanLearner
    from lexome_server.learners.ndl.sharding.local_backend import LocalBackend

    # D and L are in the host's memory, and need all activations there. W therefore ignores the server's backend.
    return KalmanLearner(settings.dtype, environment.write_lock, LocalBackend())


KALMAN_SPEC = LearnerSpec(
    kind="ndl",
    d_rule="kalman",
    create_learner=_create_learner,
    capabilities=COMMON_CAPABILITIES,
    matrix_sets=((WEIGHT_MATRIX,), (WEIGHT_MATRIX, DECISION_MATRIX, _COVARIANCE_SQRT_MATRIX)),
)
