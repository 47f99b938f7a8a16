"""An ndl learner that defers a new model's first events, and has no matrices until it materializes W from them."""

from collections.abc import Collection, Iterator
from functools import partial

import numpy as np

from lexome_server.learners.base import (
    BatchTooLargeError,
    LearnerScoreType,
    MatrixBlocks,
    MemoryReserver,
    WriteLockFactory,
)
from lexome_server.learners.batch import EventBatch, Hyperparameters, SequenceBatch
from lexome_server.learners.ndl.deferred_events import DeferredEventBuffer, is_reverse_pass_faster
from lexome_server.learners.ndl.deferred_scores import compute_prequential_activations
from lexome_server.learners.ndl.incremental_task import IncrementalTask
from lexome_server.learners.ndl.learner import NdlLearner
from lexome_server.learners.ndl.sharding.backend import Backend
from lexome_server.learners.ndl.staged_batch import NdlStagedBatch
from lexome_server.numerics.simd import VECTOR_WIDTH
from lexome_server.numerics.sparse_batch import Floats, Indices, SparseBatch


class DeferredNdlLearner(NdlLearner):
    """Buffers events while only W is learned, because a reverse pass computes W faster (`deferred_events.py`).

    Deferring ends permanently when a batch cannot be deferred, when scores or weights are read, or on
    `request_materialization`. Once W is materialized, every method behaves as in `NdlLearner`.
    """

    def __init__(
        self,
        dtype: str,
        write_lock: WriteLockFactory,
        backend: Backend,
        try_reserve_memory: MemoryReserver = lambda size_bytes: True,
    ) -> None:
        super().__init__(dtype, write_lock, backend, try_reserve_memory)
        self._buffer: DeferredEventBuffer | None = DeferredEventBuffer(self.dtype, backend.tuning.max_deferred_entries)
        self._buffer_write_lock = write_lock
        self._try_reserve_buffer_memory = try_reserve_memory
        self._materialization = IncrementalTask()
        self._scored_batch: NdlStagedBatch | None = None  # the latest batch, if a reverse pass has scored it

    # Learning

    def get_max_batch_size(self, queued_count: int, hyperparameters: Hyperparameters, has_recent_queries: bool) -> int:
        if self._buffer and self._buffer.materialization_requested:
            return 0
        return super().get_max_batch_size(queued_count, hyperparameters, has_recent_queries)

    def stage_batch(
        self, events: EventBatch, hyperparameters: Hyperparameters, check_divergence: bool = True
    ) -> NdlStagedBatch:
        buffer = self._buffer
        if buffer:
            batch = NdlStagedBatch(events, hyperparameters, self.dtype)
            if self._try_reserve_in_buffer(buffer, batch):
                return batch
            if buffer.entry_count:
                self.request_materialization()
                raise BatchTooLargeError
            self._materialize_synchronously()
        return super().stage_batch(events, hyperparameters, check_divergence)

    def _try_reserve_in_buffer(self, buffer: DeferredEventBuffer, batch: NdlStagedBatch) -> bool:
        """Reserve the memory to defer `batch`, and return whether it is to be deferred."""
        cue_count = max(buffer.cue_count, batch.events.cues.get_column_count())
        outcome_count = max(buffer.outcome_count, batch.events.outcomes.get_column_count())
        if not buffer.can_accept(batch, cue_count, outcome_count):
            return False
        buffer_bytes = buffer.estimate_memory_bytes(batch, cue_count, outcome_count)
        if not self._try_reserve_buffer_memory(super().estimate_memory_bytes(cue_count, outcome_count) + buffer_bytes):
            return False
        buffer.cue_count = cue_count
        buffer.outcome_count = outcome_count
        return True

    def commit_batch(self, batch: NdlStagedBatch) -> None:
        if self._buffer:
            self._buffer.append_batch(batch)
            if batch is not self._scored_batch:
                self._scored_batch = None
            self.update_largest_target(batch)
        else:
            super().commit_batch(batch)

    # Scoring

    def compute_scores(
        self, inputs: SparseBatch, score_type: LearnerScoreType, sequences: SequenceBatch | None = None
    ) -> Floats:
        """Score `inputs`. While events are deferred, request materialization and score by a reverse pass."""
        buffer = self._buffer
        if buffer:
            self.request_materialization()
            return buffer.compute_scores(inputs).T.copy()
        return super().compute_scores(inputs, score_type)

    def compute_prequential_scores(self, batch: NdlStagedBatch, score_type: LearnerScoreType) -> Floats:
        """Score the events of `batch`, and materialize W first unless the batch is small and isolated.

        An occasional small batch, such as an accuracy sample, costs one reverse pass. Consecutive ones need W.
        """
        buffer = self._buffer
        if buffer and buffer.entry_count and batch.event_count <= VECTOR_WIDTH and self._scored_batch is None:
            self._scored_batch = batch
            return compute_prequential_activations(batch, buffer.compute_scores(batch.events.cues).T)
        self._materialize_synchronously()
        return super().compute_prequential_scores(batch, score_type)

    # Maintenance

    @property
    def needs_maintenance(self) -> bool:
        return self._buffer.materialization_requested if self._buffer else super().needs_maintenance

    def request_materialization(self) -> None:
        buffer = self._buffer
        if buffer and buffer.entry_count:
            buffer.materialization_requested = True

    def get_materialization_progress(self) -> float:
        buffer = self._buffer
        return buffer.materialized_fraction if buffer and buffer.entry_count else 1.0

    def run_maintenance_step(self) -> None:
        if self._buffer and self._buffer.materialization_requested:
            self._materialization.run_step(partial(self._iter_materialization_steps, self._buffer))
        else:
            super().run_maintenance_step()

    def flush_pending_updates(self) -> None:
        self._materialize_deferred_events()
        super().flush_pending_updates()

    def _materialize_deferred_events(self) -> None:
        """Materialize W if any event is deferred. An empty buffer stays open."""
        if self._buffer and self._buffer.entry_count:
            self._materialize_synchronously()

    def _materialize_synchronously(self) -> None:
        """Materialize W and discard the buffer, even if it is empty."""
        if self._buffer:
            self._buffer.materialization_requested = True
            while self._buffer:
                self.run_maintenance_step()

    def _iter_materialization_steps(self, buffer: DeferredEventBuffer) -> Iterator[None]:
        """Compute W from `buffer`. Readers continue to use the buffer until W is complete."""
        self.reserve_capacity(buffer.cue_count, buffer.outcome_count, with_d=False)
        if is_reverse_pass_faster(buffer.cue_count, buffer.outcome_count):
            self.prefault_matrices(["W"])  # otherwise the threads would wait for faults on the same pages
            for cue_indices, block in buffer.iter_weight_blocks():
                self.write_block("W", np.arange(len(block)), cue_indices, block)
                yield
        else:
            for batch in buffer.iter_forward_batches():
                super().commit_batch(batch)
        with self._buffer_write_lock():
            self._buffer = None
        if buffer.entry_count:
            self._try_reserve_buffer_memory(self.estimate_memory_bytes())  # shrinks the reservation by the buffer

    # Memory

    def estimate_memory_bytes(
        self,
        cue_count: int = 0,
        outcome_count: int = 0,
        hyperparameters: Hyperparameters | None = None,
        matrix_names: Collection[str] = (),
    ) -> int:
        buffer = self._buffer
        buffer_bytes = 0
        if buffer:
            cue_count = max(cue_count, buffer.cue_count)
            outcome_count = max(outcome_count, buffer.outcome_count)
            if buffer.entry_count:
                buffer_bytes = buffer.estimate_memory_bytes(None, buffer.cue_count, buffer.outcome_count)
        return super().estimate_memory_bytes(cue_count, outcome_count, hyperparameters, matrix_names) + buffer_bytes

    def release_memory(self) -> None:
        self._buffer = None
        self._materialization.cancel()
        super().release_memory()

    # Saving and loading

    def read_block(self, matrix_name: str, outcome_indices: Indices, input_indices: Indices) -> Floats:
        self._materialize_deferred_events()
        return super().read_block(matrix_name, outcome_indices, input_indices)

    def load_matrices(
        self, cue_count: int, outcome_count: int, matrix_names: list[str], largest_target: float, blocks: MatrixBlocks
    ) -> None:
        if cue_count or outcome_count or "D" in matrix_names:
            self._buffer = None  # the reverse pass requires W to start at 0
        super().load_matrices(cue_count, outcome_count, matrix_names, largest_target, blocks)
