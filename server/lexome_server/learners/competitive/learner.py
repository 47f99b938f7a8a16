"""Competitive learning: the unit whose weights are nearest to the input wins, and moves toward it.

    w += rate (c − w)

A unit's activation is c · w − ‖w‖² / 2, which is highest for the nearest unit. Its prediction is 1 if it wins, and
otherwise 0.

Weights start at 0, where the basic rule leaves most units permanently. With a conscience, the winner during learning
minimizes win count × distance² (Ahalt et al. 1990). Its rate is at least 1 / win count, so that its weights start as
the mean of its inputs.

An update shrinks all weights of the winner. Each unit therefore has a scale factor apart from its column of the matrix,
and an event writes only the rows of its own cues. When a scale becomes small, a power of 2 is moved from it into the
column, which is exact.
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from lexome_server.learners.base import (
    ArraySpec,
    LearnerScoreType,
    MatrixBlocks,
    ModelLearner,
    StateArrays,
    WriteLockFactory,
    validate_state_arrays,
)
from lexome_server.learners.batch import EventBatch, Hyperparameters, SequenceBatch
from lexome_server.learners.competitive import kernels
from lexome_server.learners.competitive.kernels import MIN_SCALE, SCALE, SQUARED_NORM, STATISTIC_COUNT, WIN_COUNT
from lexome_server.numerics.counter_rng import sample_uniform
from lexome_server.numerics.growable_matrix import HostMatrix
from lexome_server.numerics.simd import round_up_to_vector_width
from lexome_server.numerics.sparse_batch import Floats, Indices, SparseBatch

# The names of the state arrays in checkpoint files.
_WEIGHTS_ARRAY = "cue_weights"
_UNIT_STATISTICS_ARRAY = "units"

_MAX_BATCH_ACTIVATION_ELEMENTS = 2**21
_IMPORTED_WIN_COUNT = 1000  # for a unit with imported weights, so that its next input does not replace them


@dataclass(frozen=True)
class CompetitiveStagedBatch:
    """The learner's state after a batch, computed on copies."""

    events: EventBatch
    cue_weights: Floats  # (len(events.cues.column_ids), width), unscaled
    unit_statistics: Floats  # (STATISTIC_COUNT, unit_count)
    column_factors: Floats  # (unit_count,): the factor on each column, for the cues that are not in the batch
    activations: Floats  # (event_count, unit_count), each before the event's own update
    overshoot_count: int = 0


class CompetitiveLearner(ModelLearner[CompetitiveStagedBatch]):
    """The learner of the kind competitive. Its outcomes are its units, and it ignores the events' outcomes."""

    def __init__(
        self, dtype: str, write_lock: WriteLockFactory, unit_count: int, has_conscience: bool, seed: int
    ) -> None:
        self._write_lock = write_lock
        self._unit_count = unit_count
        self._width = round_up_to_vector_width(unit_count)
        self._has_conscience = has_conscience
        self._weights = HostMatrix(np.dtype(dtype))  # (cue_count, width), unscaled
        self._cue_count = 0
        self._unit_statistics: Floats = np.zeros((STATISTIC_COUNT, unit_count))
        self._unit_statistics[SCALE] = 1
        self._tie_break_order = np.argsort([sample_uniform(np.uint64(seed), 0, 0, unit) for unit in range(unit_count)])

    @property
    def largest_target(self) -> float:
        return 0.0

    @property
    def reported_score_type(self) -> LearnerScoreType:
        return "activation"

    # Learning

    def get_max_batch_size(self, queued_count: int, hyperparameters: Hyperparameters, has_recent_queries: bool) -> int:
        return min(queued_count, _MAX_BATCH_ACTIVATION_ELEMENTS // self._unit_count)

    def stage_batch(
        self, events: EventBatch, hyperparameters: Hyperparameters, check_divergence: bool = True
    ) -> CompetitiveStagedBatch:
        cues = events.cues
        self._reserve_capacity(int(cues.column_ids.max(initial=-1)) + 1)
        batch = CompetitiveStagedBatch(
            events,
            cue_weights=self._weights.data[cues.column_ids],
            unit_statistics=self._unit_statistics.copy(),
            column_factors=np.ones(self._unit_count),
            activations=np.empty((len(cues), self._unit_count)),
        )
        kernels.learn_events(
            weights=batch.cue_weights,
            unit_statistics=batch.unit_statistics,
            column_factors=batch.column_factors,
            tie_break_order=self._tie_break_order,
            eta=float(hyperparameters.eta),
            has_conscience=self._has_conscience,
            cues=cues.to_arrays(batch.cue_weights.dtype),
            activations_out=batch.activations,
        )
        return batch

    def commit_batch(self, batch: CompetitiveStagedBatch) -> None:
        cue_ids = batch.events.cues.column_ids
        for unit in np.flatnonzero(batch.column_factors != 1).tolist():
            kernels.scale_column(self._weights.active_rows, unit, batch.column_factors[unit])
        self._weights.data[cue_ids] = batch.cue_weights
        self._unit_statistics = batch.unit_statistics
        self._cue_count = int(cue_ids.max(initial=self._cue_count - 1)) + 1

    # Scoring

    def compute_scores(
        self, inputs: SparseBatch, score_type: LearnerScoreType, sequences: SequenceBatch | None = None
    ) -> Floats:
        activations = np.empty((len(inputs), self._unit_count))
        weights = self._weights.data
        kernels.compute_activations(
            weights=weights,
            unit_statistics=self._unit_statistics,
            indptr=inputs.indptr,
            row_indices=inputs.get_column_indices().astype(np.uint32),
            values=inputs.values.astype(weights.dtype),
            event_start=0,
            event_stop=len(inputs),
            out=activations,
        )
        return self._convert_to_scores(activations, score_type)

    def compute_prequential_scores(self, batch: CompetitiveStagedBatch, score_type: LearnerScoreType) -> Floats:
        return self._convert_to_scores(batch.activations, score_type)

    def _convert_to_scores(self, activations: Floats, score_type: LearnerScoreType) -> Floats:
        """Return the scores, with the winner's activation in an extra last column for `compute_squared_errors`."""
        scores = np.column_stack([activations, activations.max(axis=1)])
        if score_type == "prediction":
            winners = self._tie_break_order[activations[:, self._tie_break_order].argmax(axis=1)]
            scores[:, :-1] = winners[:, None] == np.arange(self._unit_count)
        return scores

    def compute_squared_errors(
        self, inputs: SparseBatch, scores: Floats, outcome_counts: Indices, targets: SparseBatch
    ) -> Floats:
        """Return the squared distance from each input to its winner's weights."""
        return np.maximum(inputs.compute_squared_norms() - 2 * scores[:, -1], 0)

    # Memory

    def _reserve_capacity(self, cue_count: int) -> None:
        if cue_count > self._weights.row_count or not self._weights.has_capacity(cue_count, self._width):
            with self._write_lock():
                self._weights.reserve_capacity(cue_count, self._width)

    def estimate_memory_bytes(
        self,
        cue_count: int = 0,
        outcome_count: int = 0,
        hyperparameters: Hyperparameters | None = None,
        matrix_names: Collection[str] = (),
    ) -> int:
        weight_bytes = max(cue_count, self._cue_count) * self._width * self._weights.data.itemsize
        return 2 * (weight_bytes + self._unit_statistics.nbytes)  # doubled for the staged copies

    def release_memory(self) -> None:
        self._weights = HostMatrix(self._weights.data.dtype)

    # Saving and loading

    def get_matrix_names(self) -> list[str]:
        return []

    def get_state_arrays(self) -> StateArrays:
        return {
            _WEIGHTS_ARRAY: self._weights.data[: self._cue_count, : self._unit_count],
            _UNIT_STATISTICS_ARRAY: self._unit_statistics,
        }

    def read_block(self, matrix_name: str, outcome_indices: Indices, input_indices: Indices) -> Floats:
        unscaled_weights = self._weights.data[np.ix_(input_indices, outcome_indices)]
        weights = unscaled_weights * self._unit_statistics[SCALE, outcome_indices]
        return np.ascontiguousarray(weights.T, unscaled_weights.dtype)

    def load_matrices(
        self, cue_count: int, outcome_count: int, matrix_names: list[str], largest_target: float, blocks: MatrixBlocks
    ) -> None:
        if outcome_count != self._unit_count or matrix_names not in ([], ["W"]):
            raise ValueError(
                f"a competitive model with clusters={self._unit_count} requires only W, with an outcome for each "
                f"cluster, got the matrices {matrix_names} with {outcome_count} outcomes"
            )
        self._reserve_capacity(cue_count)
        self._cue_count = cue_count
        for _, outcomes, block in blocks:
            units = slice(outcomes.start, outcomes.stop)
            self._weights.data[:cue_count, units] = block.T
            self._unit_statistics[SQUARED_NORM, units] = np.square(block, dtype=np.float64).sum(axis=1)
        self._unit_statistics[WIN_COUNT] = _IMPORTED_WIN_COUNT * (self._unit_statistics[SQUARED_NORM] > 0)

    def load_state_arrays(self, arrays: StateArrays) -> None:
        if not arrays:
            return
        current_arrays = self.get_state_arrays()
        validate_state_arrays(
            arrays, {name: ArraySpec(array.shape, array.dtype) for name, array in current_arrays.items()}
        )
        unit_statistics = arrays[_UNIT_STATISTICS_ARRAY]
        if unit_statistics.min() < 0 or not all(MIN_SCALE <= scale <= 1 for scale in unit_statistics[SCALE]):
            raise ValueError(
                f"array {_UNIT_STATISTICS_ARRAY!r} must have scales in [{MIN_SCALE:g}, 1], and no negative squared "
                "norm or win count"
            )
        current_arrays[_WEIGHTS_ARRAY][:] = arrays[_WEIGHTS_ARRAY]
        self._unit_statistics = unit_statistics
