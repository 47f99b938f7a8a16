"""W and D, learned exactly and at the speed of matrix products. `reference.py` is the definition.

Vectors are rows here, so W is cues × outcomes. In the definition, every event and query scans all of D. Here D is
stored as D0 + Aᵀ R, where A and R have a row for each pending event: its activation, and its scaled residual
eta_d (lambda t − p). With V = W D0 stored as well, a prediction never reads D0:

    p = c V + (a Aᵀ) R

The inner products a Aᵀ are called overlaps. To stage a batch, a dry run of W and V through its events gives the rows A′
and Q′ = A′ D0. Each event's prediction depends on the residuals before it, which makes a triangular system:

    (I + eta_d strict_lower(A′ A′ᵀ)) R′ = eta_d (lambda T′ − Q′ − (A′ Aᵀ) R)

The commit updates W and V, and makes A′ and R′ pending. A low-rank update (`sharding/low_rank_update.py`) later applies
the pending rows to D0 and V. That is 2m² + 4mn operations per event for m outcomes and n cues, or 4m² without V, where
Q′ comes from D0 itself. A small D has no pending rows (`dense_decision.py`).

The matrices are in shards, which may be on other machines. This module determines the order of the phases. Shards
exchange little: the overlaps A′ Aᵀ and the target terms of present outcomes for each batch, and A and G = W Aᵀ for each
low-rank update.
"""

from collections.abc import Collection, Iterator

import numpy as np

from lexome_server.concurrency.parallel import sum_arrays
from lexome_server.learners.base import (
    BatchTooLargeError,
    LearnerScoreType,
    MatrixBlocks,
    MemoryReserver,
    ModelLearner,
    WriteLockFactory,
)
from lexome_server.learners.batch import EventBatch, Hyperparameters, SequenceBatch
from lexome_server.learners.divergence import MAX_STABLE_EFFECTIVE_RATE
from lexome_server.learners.ndl import dense_decision
from lexome_server.learners.ndl.divergence_check import check_d_update, check_w_update
from lexome_server.learners.ndl.incremental_task import IncrementalTask
from lexome_server.learners.ndl.sharding import phases
from lexome_server.learners.ndl.sharding.backend import Backend
from lexome_server.learners.ndl.sharding.shard import ModelShape
from lexome_server.learners.ndl.sharding.shard_group import ShardGroup
from lexome_server.learners.ndl.staged_batch import NdlStagedBatch
from lexome_server.learners.ndl.weight_deltas import compute_weight_deltas
from lexome_server.numerics.matrix_kernels import invert_unit_lower
from lexome_server.numerics.simd import round_up_to_vector_width
from lexome_server.numerics.sparse_batch import Floats, Indices, SparseBatch

_MAX_SAFE_SQUARED_NORM = 1e18  # a larger activation can overflow D at any learning rate


class NdlLearner(ModelLearner[NdlStagedBatch]):
    """Learns W by the Rescorla-Wagner rule and D by the Widrow-Hoff rule, on the shards of a backend."""

    uses_backend_memory = True

    compute_weight_deltas = staticmethod(compute_weight_deltas)

    def __init__(
        self,
        dtype: str,
        write_lock: WriteLockFactory,
        backend: Backend,
        try_reserve_memory: MemoryReserver = lambda size_bytes: True,
    ) -> None:
        """Create an empty learner. It calls `try_reserve_memory` only for optional memory, which buys speed."""
        self.dtype = np.dtype(dtype)
        self._write_lock = write_lock
        self._try_reserve_memory = try_reserve_memory
        self._tuning = backend.tuning
        self._executor = backend.create_executor(self.dtype, write_lock)
        self._shards = ShardGroup(self._executor, panel_owners=(), panel_width=self._tuning.panel_width, width=0)
        self._shape = ModelShape()
        self._outcome_count = 0  # over all staged batches, including rejected ones
        self._largest_target = 0.0
        self._pending_count = 0
        self._rank_of_g = 0  # the number of pending events whose overlaps the active low-rank update has in G
        self._predicts_through_d = True  # at least one panel has no V
        self._flops_lost_without_v = 0.0
        self._is_v_scheduled = False
        self._maintenance = IncrementalTask()
        self._empty_matrix = np.empty((0, 0), dtype)

    @property
    def largest_target(self) -> float:
        return self._largest_target

    @property
    def _uses_dense_decision(self) -> bool:
        return not self._shape.has_v and self._tuning.uses_dense_decision(self._outcome_count)

    # Learning

    def get_max_batch_size(self, queued_count: int, hyperparameters: Hyperparameters, has_recent_queries: bool) -> int:
        tuning = self._tuning
        shape = self._shape
        if self._maintenance.is_active:
            max_size = min(tuning.max_interleaved_batch_size, tuning.max_pending_count - self._pending_count)
            return queued_count if queued_count <= max_size else 0
        if not hyperparameters.eta_d:
            max_size = queued_count
        elif self._uses_dense_decision:
            max_size = tuning.max_dense_batch_size
        else:
            max_size = tuning.get_update_rank(shape.width) - self._pending_count
        commit_size = tuning.get_commit_size(shape.width, shape.has_v, has_recent_queries)
        return max(0, min(queued_count, max_size, commit_size))

    def stage_batch(
        self, events: EventBatch, hyperparameters: Hyperparameters, check_divergence: bool = True
    ) -> NdlStagedBatch:
        outcome_count = events.outcomes.get_column_count()
        self._outcome_count = max(outcome_count, self._outcome_count)
        learns_d = hyperparameters.eta_d > 0
        free_row_count = self._tuning.max_pending_count - self._pending_count
        if learns_d and not self._uses_dense_decision and len(events.cues) > free_row_count:
            raise BatchTooLargeError
        batch = NdlStagedBatch(events, hyperparameters, self.dtype)
        self.reserve_capacity(events.cues.get_column_count(), outcome_count, with_d=learns_d)
        if check_divergence and batch.overshoot_mask.any():
            peak_scores = self._compute_peak_scores("W", batch)
            for event in np.flatnonzero(batch.overshoot_mask).tolist():
                check_w_update(batch, event, float(peak_scores[event]), self._largest_target)
        if learns_d and self._uses_dense_decision:
            self._stage_dense_decision(batch, check_divergence)
        elif learns_d:
            self._stage_pending_rows(batch, check_divergence)
        return batch

    def commit_batch(self, batch: NdlStagedBatch) -> None:
        if not batch.is_w_frozen:
            target_terms = self._shards.call_all(phases.UPDATE_MATRIX, "W", batch)
            if self._shape.has_v:
                self._shards.gather_target_terms(batch, target_terms)
                self._shards.call_all(phases.UPDATE_V, batch)
        if batch.decision_batch:
            self._shards.call_all(phases.UPDATE_MATRIX, "D", batch.decision_batch)
        elif batch.hyperparameters.eta_d:
            self._pending_count += batch.event_count
        self.update_largest_target(batch)

    def update_largest_target(self, batch: NdlStagedBatch) -> None:
        self._largest_target = float(np.abs(batch.targets.values).max(initial=self._largest_target))

    def _compute_dry_run_scores(self, matrix_name: str, batch: NdlStagedBatch, after_update: bool) -> Floats:
        shard_scores = self._shards.call_all(phases.COMPUTE_DRY_RUN_SCORES, matrix_name, batch, after_update)
        return self._shards.concatenate_columns(shard_scores)

    def _compute_peak_scores(self, matrix_name: str, batch: NdlStagedBatch) -> Floats:
        peak_scores: Floats = np.max(self._shards.call_all(phases.COMPUTE_PEAK_SCORES, matrix_name, batch), axis=0)
        return peak_scores

    def _stage_dense_decision(self, batch: NdlStagedBatch, check_divergence: bool) -> None:
        """Set `batch.decision_batch`, the batch that updates a small D directly."""
        activations = self._compute_dry_run_scores("W", batch, after_update=batch.hyperparameters.option == 2)
        decision_batch = dense_decision.build_decision_batch(batch, activations[:, : self._outcome_count])
        batch.decision_batch = decision_batch
        squared_norms = decision_batch.effective_rates / batch.hyperparameters.eta_d
        stable_mask = decision_batch.effective_rates <= MAX_STABLE_EFFECTIVE_RATE
        if check_divergence and not (stable_mask & (squared_norms < _MAX_SAFE_SQUARED_NORM)).all():
            peak_scores = self._compute_peak_scores("D", decision_batch)
            overshoot_mask = ~(stable_mask & np.isfinite(peak_scores))
            for event in np.flatnonzero(overshoot_mask).tolist():
                check_d_update(batch, event, float(peak_scores[event]), self._largest_target, squared_norms[event])
            batch.overshoot_mask |= overshoot_mask

    def _stage_pending_rows(self, batch: NdlStagedBatch, check_divergence: bool) -> None:
        """Write A′ and R′ after the pending rows of A and R, where readers do not see them."""
        shards = self._shards
        pending_count = self._pending_count
        eta_d = batch.hyperparameters.eta_d
        staged_rows = slice(pending_count, pending_count + batch.event_count)
        shard_results = shards.call_all(phases.STAGE_ACTIVATIONS, batch, pending_count)
        partial_overlaps, target_terms = zip(*shard_results, strict=True)
        shards.gather_target_terms(batch, target_terms)
        overlaps = sum_arrays(partial_overlaps)
        scaled_gram_matrix = eta_d * overlaps[:, staged_rows].astype(np.float64)
        with np.errstate(over="ignore"):
            solve_matrix = (-eta_d * invert_unit_lower(scaled_gram_matrix)).astype(self.dtype)
        activations = self._empty_matrix
        if self._predicts_through_d:
            activations = shards.read_pending_rows("A", staged_rows)
            self._record_pass_through_d(batch.event_count, is_learning=True)
        finite_masks = shards.call_all(
            phases.STAGE_RESIDUALS, batch, activations, overlaps[:, :pending_count], solve_matrix
        )

        effective_rates = scaled_gram_matrix.diagonal()
        # Very large values can overflow at any effective rate.
        overshoot_mask = ~np.logical_and.reduce([effective_rates <= MAX_STABLE_EFFECTIVE_RATE, *finite_masks])
        for event in np.flatnonzero(overshoot_mask & check_divergence).tolist():
            [residual] = shards.read_pending_rows("R", slice(pending_count + event, pending_count + event + 1))
            target = batch.build_dense_target(event, shards.width)
            peak_score = float(np.abs(target - (1 - effective_rates[event]) / eta_d * residual).max())
            check_d_update(batch, event, peak_score, self._largest_target, effective_rates[event] / eta_d)
        batch.overshoot_mask |= overshoot_mask

    # Scoring

    def compute_scores(
        self, inputs: SparseBatch, score_type: LearnerScoreType, sequences: SequenceBatch | None = None
    ) -> Floats:
        shards = self._shards
        cues = inputs.to_arrays(self.dtype)
        predicts_through_d = self._predicts_through_d
        rank_of_g = self._rank_of_g
        if not shards:
            return np.empty((len(inputs), 0), self.dtype)
        if score_type == "activation" or not self._shape.has_d:
            shard_results = shards.query_all(phases.COMPUTE_ACTIVATIONS, cues, slice(0, 0), return_activations=True)
            return shards.concatenate_columns([shard_activations for shard_activations, _ in shard_results])
        activations = self._empty_matrix
        if rank_of_g:
            overlaps = shards.query_first(phases.COMPUTE_OVERLAPS_FROM_G, cues)
        else:
            overlaps = np.empty((len(inputs), 0), self.dtype)
        if predicts_through_d or rank_of_g < self._pending_count:
            pending_rows = slice(rank_of_g, self._pending_count)
            shard_results = shards.query_all(
                phases.COMPUTE_ACTIVATIONS, cues, pending_rows, return_activations=predicts_through_d
            )
            shard_activations, partial_overlaps = zip(*shard_results, strict=True)
            overlaps = np.hstack([overlaps, sum_arrays(partial_overlaps)])
            if predicts_through_d:
                activations = shards.concatenate_columns(shard_activations)
                self._record_pass_through_d(len(inputs), is_learning=False)
        return shards.concatenate_columns(shards.query_all(phases.COMPUTE_PREDICTIONS, cues, activations, overlaps))

    def compute_prequential_scores(self, batch: NdlStagedBatch, score_type: LearnerScoreType) -> Floats:
        if score_type == "activation" or not self._shape.has_d:
            return self._compute_dry_run_scores("W", batch, after_update=False)
        if batch.decision_batch:
            probes = self._compute_dry_run_scores("W", batch, after_update=False)[:, : self._outcome_count]
            probe_batch = dense_decision.build_probe_batch(batch, batch.decision_batch.events.cues.values, probes)
            return self._compute_dry_run_scores("D", probe_batch, after_update=False)[::2]
        shards = self._shards
        pending_count = self._pending_count
        rows = slice(0, pending_count + (batch.event_count if batch.hyperparameters.eta_d else 0))
        shard_results = shards.call_all(phases.COMPUTE_PREQUENTIAL_ACTIVATIONS, batch, rows)
        shard_activations, partial_overlaps, target_terms = zip(*shard_results, strict=True)
        shards.gather_target_terms(batch, target_terms)
        activations = shards.concatenate_columns(shard_activations) if self._predicts_through_d else self._empty_matrix
        overlaps = sum_arrays(partial_overlaps)
        overlaps[:, pending_count:] = np.tril(overlaps[:, pending_count:], -1)  # only earlier events contribute
        shard_predictions = shards.call_all(phases.COMPUTE_PREQUENTIAL_PREDICTIONS, batch, activations, overlaps)
        return shards.concatenate_columns(shard_predictions)

    def _record_pass_through_d(self, row_count: int, is_learning: bool) -> None:
        """Update the running total from which `Tuning.is_v_worthwhile` decides."""
        shape = self._shape
        saved_flops = self._tuning.estimate_flops_saved_by_v(shape.cue_count, shape.width, row_count, is_learning)
        self._flops_lost_without_v = max(0, self._flops_lost_without_v + saved_flops)

    # Maintenance

    @property
    def pending_event_count(self) -> int:
        return self._pending_count

    @property
    def needs_maintenance(self) -> bool:
        is_update_due = self._pending_count >= self._tuning.get_update_rank(self._shape.width)
        return is_update_due or self._maintenance.is_active or self._is_v_scheduled

    def schedule_maintenance(self) -> None:
        """Make the construction of V due, if V is worthwhile and its memory can be reserved."""
        if not self.needs_maintenance:
            self._is_v_scheduled = self._try_reserve_v()

    def run_maintenance_step(self) -> None:
        self._is_v_scheduled = False  # every run of the steps ends by reserving and building V
        self._maintenance.run_step(self._iter_maintenance_steps)

    def flush_pending_updates(self) -> None:
        """Apply all pending rows, so that D0 equals D. A V that is only scheduled does not start a maintenance run."""
        while self._pending_count or self._maintenance.is_active:
            self.run_maintenance_step()

    def _iter_maintenance_steps(self) -> Iterator[None]:
        if self._pending_count:
            yield from self._iter_low_rank_update_steps(self._pending_count)
        if self._try_reserve_v():
            yield from self._iter_v_construction_steps(is_d_identity=False)

    def _iter_low_rank_update_steps(self, rank: int) -> Iterator[None]:
        """Apply the first `rank` pending rows to D0 and V, one panel of each shard per step."""
        shards = self._shards  # a shard that is added later has no columns of these rows
        shards.call_all(phases.BEGIN_LOW_RANK_UPDATE, rank, shards.width)
        shards.all_gather(phases.IMPORT_ACTIVATIONS, phases.EXPORT_ACTIVATIONS)
        if self._shape.has_v:
            for panel_index in range(shards.max_panels_per_shard):
                if panel_index:
                    yield
                shards.call_all(phases.ACCUMULATE_CUE_OVERLAPS, panel_index)
            shards.all_gather(phases.IMPORT_CUE_OVERLAPS, phases.EXPORT_CUE_OVERLAPS)
            self._rank_of_g = rank
            yield
        for panel_index in range(shards.max_panels_per_shard):
            if panel_index:
                yield
            shards.call_all(phases.APPLY_LOW_RANK_UPDATE, panel_index)
        with self._write_lock():
            self._shards.call_all(phases.FINISH_LOW_RANK_UPDATE, rank, self._pending_count)
            self._rank_of_g = 0
            self._pending_count -= rank

    def _iter_v_construction_steps(self, is_d_identity: bool) -> Iterator[None]:
        """Compute V = W D0, one panel of each shard per step."""
        self._shape = self._shape._replace(has_v=True)
        while self._predicts_through_d:
            shards = self._shards
            shards.call_all(phases.BEGIN_V_PANEL, is_d_identity)
            for panel_index in range(0 if is_d_identity else shards.max_panels_per_shard):
                shards.all_gather(phases.IMPORT_WEIGHTS, phases.EXPORT_WEIGHTS, panel_index)
            self._predicts_through_d = not all(shards.call_all(phases.FINISH_V_PANEL))
            yield

    def _try_reserve_v(self) -> bool:
        """Reserve the memory for V if V is missing and worthwhile, and return whether to build it."""
        shape = self._shape
        if not shape.has_d or not self._predicts_through_d:
            return False
        if shape.has_v:
            return True
        is_worthwhile = self._tuning.is_v_worthwhile(shape.cue_count, shape.width, self._flops_lost_without_v)
        return is_worthwhile and self._try_reserve_memory(self.estimate_memory_bytes(matrix_names=["V"]))

    # Memory

    def reserve_capacity(self, cue_count: int, outcome_count: int, with_d: bool) -> None:
        """Grow the matrices. No score changes: a label that is added late behaves like one that was always absent."""
        old_shape = self._shape
        self._outcome_count = max(outcome_count, self._outcome_count)
        shape = ModelShape(
            cue_count=max(cue_count, old_shape.cue_count),
            width=max(round_up_to_vector_width(outcome_count), old_shape.width),
            has_d=with_d or old_shape.has_d,
            has_v=old_shape.has_v,
        )
        if shape == old_shape:
            return
        panel_width = self._tuning.panel_width
        size_bytes = self.estimate_memory_bytes(shape.cue_count, shape.width, matrix_names=["D"] if with_d else [])
        panel_owners = self._executor.assign_panels(-(-shape.width // panel_width), size_bytes)
        shards = ShardGroup(self._executor, panel_owners, panel_width, shape.width)
        shards.call_all(phases.RESERVE_CAPACITY, shape, panel_owners)
        if shape.width > old_shape.width:
            with self._write_lock():
                shards.call_all(phases.PUBLISH_PANELS)
                self._shards = shards
        self._shape = shape
        if shape.has_d and not old_shape.has_d and self._try_reserve_v():
            list(self._iter_v_construction_steps(is_d_identity=True))

    def prefault_matrices(self, matrix_names: list[str]) -> None:
        """Back the matrices with physical memory, in parallel, before they are written."""
        self._shards.call_all(phases.PREFAULT_PAGES, matrix_names)

    def estimate_memory_bytes(
        self,
        cue_count: int = 0,
        outcome_count: int = 0,
        hyperparameters: Hyperparameters | None = None,
        matrix_names: Collection[str] = (),
    ) -> int:
        shape = self._shape
        element_count = self._tuning.count_elements(
            max(cue_count, shape.cue_count),
            max(outcome_count, shape.width),
            with_d=shape.has_d or "D" in matrix_names or bool(hyperparameters and hyperparameters.eta_d),
            with_v=shape.has_v or "V" in matrix_names,
        )
        return self.dtype.itemsize * element_count

    def release_memory(self) -> None:
        self._maintenance.cancel()
        self._executor.release_shards()

    # Saving and loading. Blocks are outcomes × inputs, as in the paper.

    def get_matrix_names(self) -> list[str]:
        return ["W", "D", "V"][: 1 + self._shape.has_d + self._shape.has_v]

    def read_block(self, matrix_name: str, outcome_indices: Indices, input_indices: Indices) -> Floats:
        shards = self._shards
        if matrix_name == "D" and not self._shape.has_d:
            return np.equal.outer(outcome_indices, input_indices).astype(self.dtype)
        pending_activations = None
        if matrix_name == "D" and self._pending_count:
            pending_activations = shards.read_pending_rows("A", slice(self._pending_count))[:, input_indices]

        def read_from_shard(shard_index: int, rows: Indices | slice) -> Floats:
            return shards.call_one(
                shard_index, phases.READ_BLOCK, matrix_name, outcome_indices[rows], input_indices, pending_activations
            )

        partitions = shards.partition_outcomes(outcome_indices)
        if len(partitions) == 1:
            return read_from_shard(*partitions[0])
        block = np.empty((len(outcome_indices), len(input_indices)), self.dtype)
        for shard_index, rows in partitions:
            block[rows] = read_from_shard(shard_index, rows)
        return block

    def write_block(self, matrix_name: str, outcome_indices: Indices, input_indices: Indices, block: Floats) -> None:
        """Overwrite a submatrix that no reader uses, with `block` of shape (outcome count, input count)."""
        for shard_index, rows in self._shards.partition_outcomes(outcome_indices):
            shard_block = np.ascontiguousarray(block[rows])
            self._shards.call_one(
                shard_index, phases.WRITE_BLOCK, matrix_name, outcome_indices[rows], input_indices, shard_block
            )

    def load_matrices(
        self, cue_count: int, outcome_count: int, matrix_names: list[str], largest_target: float, blocks: MatrixBlocks
    ) -> None:
        self._shape = ModelShape(has_d="D" in matrix_names, has_v="V" in matrix_names)
        self._predicts_through_d = "V" not in matrix_names
        self._largest_target = largest_target
        self.reserve_capacity(cue_count, max(outcome_count, 1), with_d=False)
        self.prefault_matrices(matrix_names)
        for matrix_name, outcomes, block in blocks:
            self.write_block(matrix_name, np.arange(outcomes.start, outcomes.stop), np.arange(block.shape[1]), block)
