"""The phases: all operations that the learner can run on a shard.

The first argument of each definition is the value of the label `phase` in the `lexome_shard_*` metrics. These values
are public, and independent of the names of the methods.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from lexome_server.learners.ndl.sharding.low_rank_update import LowRankUpdate
from lexome_server.learners.ndl.sharding.shard import Shard
from lexome_server.learners.ndl.sharding.v_builder import VBuilder

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Phase(Generic[Parameters, Result]):
    """A method of a shard or of one of its components. It can be pickled."""

    metric_label: str
    method: Callable[Concatenate[Any, Parameters], Result]
    get_component: Callable[[Shard], object] | None = None  # None for a method of the shard itself


@dataclass(slots=True)
class ShardCall(Generic[Result]):
    """A phase with its arguments."""

    phase: Phase[..., Result]
    args: tuple[object, ...]
    kwargs: Mapping[str, object]

    def run_on(self, shard: Shard) -> Result:
        phase = self.phase
        component = phase.get_component(shard) if phase.get_component else shard
        return phase.method(component, *self.args, **self.kwargs)


def _get_low_rank_update(shard: Shard) -> LowRankUpdate:
    return shard.low_rank_update


def _get_v_builder(shard: Shard) -> VBuilder:
    return shard.v_builder


# Growth
RESERVE_CAPACITY = Phase("reserve", Shard.reserve_capacity)
PUBLISH_PANELS = Phase("publish", Shard.publish_panels)
PREFAULT_PAGES = Phase("touch", Shard.prefault_pages)

# Learning
COMPUTE_PEAK_SCORES = Phase("peaks", Shard.compute_peak_scores)
COMPUTE_DRY_RUN_SCORES = Phase("dry_run", Shard.compute_dry_run_scores)
STAGE_ACTIVATIONS = Phase("stage_activations", Shard.stage_activations)
STAGE_RESIDUALS = Phase("stage_residuals", Shard.stage_residuals)
UPDATE_MATRIX = Phase("commit", Shard.update_matrix)
UPDATE_V = Phase("commit_v", Shard.update_v)
COMPUTE_PREQUENTIAL_ACTIVATIONS = Phase("foresee_activations", Shard.compute_prequential_activations)
COMPUTE_PREQUENTIAL_PREDICTIONS = Phase("foresee_predictions", Shard.compute_prequential_predictions)

# Queries
COMPUTE_ACTIVATIONS = Phase("activate", Shard.compute_activations)
COMPUTE_PREDICTIONS = Phase("predict", Shard.compute_predictions)
COMPUTE_OVERLAPS_FROM_G = Phase("overlap_fold", LowRankUpdate.compute_overlaps, _get_low_rank_update)

# The low-rank update of D0 and V
BEGIN_LOW_RANK_UPDATE = Phase("begin_fold", LowRankUpdate.begin_update, _get_low_rank_update)
EXPORT_ACTIVATIONS = Phase("give_a", LowRankUpdate.export_activations, _get_low_rank_update)
IMPORT_ACTIVATIONS = Phase("take_a", LowRankUpdate.import_activations, _get_low_rank_update)
ACCUMULATE_CUE_OVERLAPS = Phase("weigh_panel", LowRankUpdate.accumulate_cue_overlaps, _get_low_rank_update)
EXPORT_CUE_OVERLAPS = Phase("give_g", LowRankUpdate.export_cue_overlaps, _get_low_rank_update)
IMPORT_CUE_OVERLAPS = Phase("take_g", LowRankUpdate.import_cue_overlaps, _get_low_rank_update)
APPLY_LOW_RANK_UPDATE = Phase("fold_panel", LowRankUpdate.apply_to_panel, _get_low_rank_update)
FINISH_LOW_RANK_UPDATE = Phase("finish_fold", LowRankUpdate.finish_update, _get_low_rank_update)

# The construction of V
BEGIN_V_PANEL = Phase("begin_v", VBuilder.begin_panel, _get_v_builder)
EXPORT_WEIGHTS = Phase("give_w", VBuilder.export_weights, _get_v_builder)
IMPORT_WEIGHTS = Phase("take_w", VBuilder.import_weights, _get_v_builder)
FINISH_V_PANEL = Phase("finish_v", VBuilder.finish_panel, _get_v_builder)

# Saving and loading
READ_PENDING_ROWS = Phase("give_rows", Shard.read_pending_rows)
READ_BLOCK = Phase("give_block", Shard.read_block)
WRITE_BLOCK = Phase("take_block", Shard.write_block)
