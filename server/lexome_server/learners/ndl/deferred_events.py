"""A buffer for the first events of a model without D, from which a reverse pass computes scores and W.

With equal betas, the activation of any input x after an event is that of another input under the W before the event:

    x W′ = (x − y c) W + y lambda t        where y = beta x · (alpha ∘ c)

W starts at 0, so a pass backward through all events leaves x W as the sum of the second terms. That gives any input's
scores without W. With each single cue as an input it gives W itself, at n elements per cue occurrence for n cues, where
learning forward takes m for m outcomes: a quarter of the work at the paper's size.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from lexome_server.concurrency.parallel import THREAD_COUNT, parallel_map
from lexome_server.learners.batch import EventBatch, Hyperparameters
from lexome_server.learners.ndl import kernels
from lexome_server.learners.ndl.staged_batch import NdlStagedBatch
from lexome_server.numerics.growable_matrix import allocate_mapped_zeros
from lexome_server.numerics.simd import VECTOR_WIDTH, round_up_to_vector_width
from lexome_server.numerics.sparse_batch import Floats, Indices, SparseBatch, SparseBatchArrays

REVERSE_PASS_COST_FACTOR = 1.3  # the reverse pass also accumulates the outcomes' scores
_MIN_ENTRIES_FOR_COST_CHECK = 2**20  # before this, it is unknown whether the outcomes will outnumber the cues
_MAX_BATCH_COUNT = 4096  # each batch costs a kernel call for each vector of inputs
_INDEX_BYTES = 4


def is_reverse_pass_faster(cue_count: int, outcome_count: int) -> bool:
    return REVERSE_PASS_COST_FACTOR * round_up_to_vector_width(cue_count) < outcome_count


class _DeferredBatch(NamedTuple):
    """A batch in the learner's dtype, with beta and lambda multiplied in.

    The latest event is first, because the reverse pass reads memory a third faster in ascending order.
    """

    cues: SparseBatchArrays
    rates: Floats  # alpha × beta for each of `cues.column_ids`
    targets: SparseBatchArrays


class DeferredEventBuffer:
    """The deferred batches of one learner.

    Attributes:
        entry_count: The size of the buffer, in sparse matrix entries.
        cue_count: The number of cues in all staged batches. The learner maintains it.
        outcome_count: The number of outcomes in all staged batches. The learner maintains it.
        materialization_requested: Whether the buffer is closed, and W should be computed.
        materialized_fraction: The fraction of the work that `iter_weight_blocks` has completed. It stays below 1.
    """

    def __init__(self, dtype: np.dtype[Any], max_entry_count: int) -> None:
        self.entry_count = 0
        self.cue_count = 0
        self.outcome_count = 0
        self.materialization_requested = False
        self.materialized_fraction = 0.0
        self._dtype = dtype
        self._max_entry_count = max_entry_count
        self._batches: list[_DeferredBatch] = []
        # Workspaces are reused, because the page faults of a new one take longer than a reverse pass.
        self._free_workspaces: list[Floats] = []

    def can_accept(self, batch: NdlStagedBatch, cue_count: int, outcome_count: int) -> bool:
        """Return whether `batch` can be deferred, and deferring is likely to be faster for a model of this size."""
        hyperparameters = batch.hyperparameters
        beta1, beta2 = hyperparameters.betas
        if beta1 != beta2 or hyperparameters.eta_d or batch.is_w_frozen or batch.overshoot_count:
            return False
        entry_count = self.entry_count + _count_entries(batch)
        is_full = entry_count > self._max_entry_count or len(self._batches) >= _MAX_BATCH_COUNT
        if is_full or self.materialization_requested:
            return False
        return entry_count <= _MIN_ENTRIES_FOR_COST_CHECK or is_reverse_pass_faster(cue_count, outcome_count)

    def estimate_memory_bytes(self, next_batch: NdlStagedBatch | None, cue_count: int, outcome_count: int) -> int:
        """Return the memory after adding any `next_batch`, with a workspace for each thread and as many queries."""
        itemsize = self._dtype.itemsize
        workspace_elements = 2 * THREAD_COUNT * VECTOR_WIDTH * (2 * cue_count + 3 * outcome_count)
        entry_count = self.entry_count + (_count_entries(next_batch) if next_batch else 0)
        return entry_count * (_INDEX_BYTES + itemsize) + workspace_elements * itemsize

    def append_batch(self, batch: NdlStagedBatch) -> None:
        outcomes = batch.events.outcomes
        rates = (batch.hyperparameters.betas[0] * batch.events.alphas).astype(self._dtype)
        targets = SparseBatchArrays(outcomes.indptr, outcomes.local_indices, batch.targets.values, outcomes.column_ids)
        self._batches.append(_DeferredBatch(_reverse_entries(batch.cues), rates, _reverse_entries(targets)))
        self.entry_count += _count_entries(batch)

    def iter_forward_batches(self) -> Iterator[NdlStagedBatch]:
        """Yield the batches in their original order, for a learner to commit."""
        for batch in self._batches:
            cues = batch.cues._replace(values=batch.cues.values.astype(np.float64))
            events = EventBatch(
                cues=SparseBatch(*_reverse_entries(cues)),
                outcomes=SparseBatch(*_reverse_entries(batch.targets)),
                alphas=batch.rates.astype(np.float64),
            )
            yield NdlStagedBatch(events, Hyperparameters(), self._dtype)

    def iter_weight_blocks(self) -> Iterator[tuple[Indices, Floats]]:
        """Compute W by reverse passes. Yield cue indices and their weights, of shape (outcome_count, len(indices))."""
        # Cues are grouped by the last batch in which they occur, because their pass can skip all later batches.
        batch_counts = np.zeros(self.cue_count, np.int64)
        for batch_count, batch in enumerate(self._batches, 1):
            batch_counts[batch.cues.column_ids] = batch_count
        work_fractions = batch_counts / (batch_counts.sum() + 1)
        block_size = THREAD_COUNT * VECTOR_WIDTH
        for cue_indices in np.split(batch_counts.argsort(kind="stable"), range(block_size, self.cue_count, block_size)):
            indptr = np.arange(len(cue_indices) + 1)
            one_hot_inputs = SparseBatch.from_csr(indptr, cue_indices.astype(np.uint32), np.ones(len(cue_indices)))
            yield cue_indices, self.compute_scores(one_hot_inputs, batch_counts[cue_indices[-1]])
            self.materialized_fraction += work_fractions[cue_indices].sum()

    def compute_scores(self, inputs: SparseBatch, batch_count: int | None = None) -> Floats:
        """Compute the activations of `inputs` by reverse passes.

        Args:
            inputs: A row for each input.
            batch_count: Use only this many first batches. No later batch may contain a cue of `inputs`.

        Returns:
            Shape (outcome_count, len(inputs)).
        """
        cue_count = self.cue_count
        outcome_count = self.outcome_count
        scores = np.empty((outcome_count, round_up_to_vector_width(len(inputs))), self._dtype)

        def score_input_vector(start: int) -> None:
            workspace = self._acquire_workspace(2 * (cue_count + outcome_count))
            boundaries = np.cumsum([cue_count, outcome_count, outcome_count, cue_count])
            dense_inputs, vector_scores, score_scratch, input_scratch, _ = np.split(workspace, boundaries)
            workspace[: cue_count + 2 * outcome_count] = 0
            vector_inputs = inputs.slice_rows(start, start + VECTOR_WIDTH)
            dense_inputs[vector_inputs.get_column_indices(), vector_inputs.get_row_indices()] = vector_inputs.values
            for batch in reversed(self._batches[:batch_count]):
                kernels.run_reverse_pass(
                    inputs=dense_inputs,
                    cues=batch.cues,
                    rates=batch.rates,
                    targets=batch.targets,
                    scores=vector_scores,
                    input_scratch=input_scratch,
                    score_scratch=score_scratch,
                )
            scores[:, start : start + VECTOR_WIDTH] = vector_scores
            self._free_workspaces.append(workspace)

        parallel_map(score_input_vector, range(0, len(inputs), VECTOR_WIDTH), self.entry_count * scores.shape[1])
        return scores[:, : len(inputs)]

    def _acquire_workspace(self, vector_count: int) -> Floats:
        """Return a buffer of shape (at least vector_count, VECTOR_WIDTH). Thread-safe."""
        with suppress(IndexError):
            workspace = self._free_workspaces.pop()
            if len(workspace) >= vector_count:
                return workspace
        return allocate_mapped_zeros((vector_count, VECTOR_WIDTH), self._dtype)


def _reverse_entries(matrix: SparseBatchArrays) -> SparseBatchArrays:
    """Return a copy of `matrix` with the rows, and the entries within each row, in reverse order."""
    return SparseBatchArrays(
        indptr=matrix.indptr[-1] - matrix.indptr[::-1],
        local_indices=matrix.local_indices[::-1].copy(),
        values=matrix.values[::-1].copy(),
        column_ids=matrix.column_ids,
    )


def _count_entries(batch: NdlStagedBatch) -> int:
    """Return the size of `batch` in entries. An event and an element of a column dictionary each count as two."""
    cues = batch.events.cues
    outcomes = batch.events.outcomes
    index_count = len(cues.column_ids) + len(outcomes.column_ids) + batch.event_count
    return len(cues.local_indices) + len(outcomes.local_indices) + 2 * index_count
