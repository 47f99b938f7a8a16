"""The declaration of the kind competitive."""

from typing import TYPE_CHECKING

from lexome_server.learners.spec import (
    UNCONDITIONAL,
    WEIGHT_MATRIX,
    Capability,
    LearnerEnvironment,
    LearnerSettings,
    LearnerSpec,
)

if TYPE_CHECKING:
    from lexome_server.learners.competitive.learner import CompetitiveLearner


def _create_learner(settings: LearnerSettings, environment: LearnerEnvironment) -> "CompetitiveLearner":
    from lexome_server.learners.competitive.learner import CompetitiveLearner

    return CompetitiveLearner(
        settings.dtype,
        environment.write_lock,
        unit_count=settings.clusters,
        has_conscience=settings.conscience,
        seed=settings.seed,
    )


def _get_unit_labels(settings: LearnerSettings) -> list[str]:
    return [f"unit-{unit}" for unit in range(settings.clusters)]


COMPETITIVE_SPEC = LearnerSpec(
    kind="competitive",
    create_learner=_create_learner,
    capabilities={Capability.SINGLE_LAYER: UNCONDITIONAL},
    matrix_sets=((WEIGHT_MATRIX,), ()),
    get_fixed_outcomes=_get_unit_labels,
    outcome_count_setting="clusters",
)
