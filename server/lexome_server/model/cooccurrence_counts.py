"""The running co-occurrence counts CᵀC and CᵀT, which are a stream's sufficient statistics for least squares."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lexome_server.concurrency.parallel import parallel_map
from lexome_server.numerics.sparse_batch import SparseBatch
from lexome_server.numerics.sparse_ops import CsrMatrix, pad_matrix, stack_batches

ENTRY_BYTES = 12  # a float64 count and its int32 column index

_MIN_PAIRS_TO_MERGE = 2**21
_PAIRS_PER_ENTRY_TO_MERGE = 4
_MAX_PENDING_BATCH_COUNT = 10_000


class CooccurrenceCounts:
    """The sparse matrices CᵀC, shape (cue_count, cue_count), and CᵀT, shape (cue_count, outcome_count).

    Adding to a sparse matrix copies it, so batches are buffered until they have several label pairs per stored entry.
    """

    def __init__(self, matrices: list[CsrMatrix] | None = None) -> None:
        self._matrices = matrices or [CsrMatrix((0, 0)), CsrMatrix((0, 0))]
        self._pending_batches: list[tuple[SparseBatch, SparseBatch]] = []
        self._pending_pair_counts = np.zeros(2)

    @classmethod
    def from_arrays(cls, arrays: list[NDArray[Any]], cue_count: int, outcome_count: int) -> Self:
        """Create the counts from the CSR arrays `data`, `indices` and `indptr` of CᵀC, followed by those of CᵀT."""
        cue_matrix = CsrMatrix((arrays[0], arrays[1], arrays[2]), (cue_count, cue_count))
        outcome_matrix = CsrMatrix((arrays[3], arrays[4], arrays[5]), (cue_count, outcome_count))
        return cls([cue_matrix, outcome_matrix])

    def to_arrays(self, cue_count: int, outcome_count: int) -> list[NDArray[Any]]:
        """Merge the pending batches, and return the arrays that `from_arrays` takes."""
        matrices = self.merge_pending(cue_count, outcome_count)
        return [array for matrix in matrices for array in (matrix.data, matrix.indices, matrix.indptr)]

    def add_batch(self, cues: SparseBatch, outcomes: SparseBatch) -> None:
        self._pending_batches.append((cues, outcomes))
        self._pending_pair_counts += count_label_pairs(cues, outcomes)

    @property
    def needs_merge(self) -> bool:
        """Whether enough batches are pending to call `merge_pending`."""
        max_pair_count = max(_MIN_PAIRS_TO_MERGE, _PAIRS_PER_ENTRY_TO_MERGE * self._count_entries())
        return self._pending_pair_counts.sum() > max_pair_count or len(self._pending_batches) > _MAX_PENDING_BATCH_COUNT

    def merge_pending(self, cue_count: int, outcome_count: int) -> list[CsrMatrix]:
        """Add the pending batches to CᵀC and CᵀT, and return both."""
        self._matrices = [
            pad_matrix(self._matrices[0], cue_count, cue_count),
            pad_matrix(self._matrices[1], cue_count, outcome_count),
        ]
        if self._pending_batches:
            factors = [
                stack_batches([cues for cues, _ in self._pending_batches], cue_count),
                stack_batches([outcomes for _, outcomes in self._pending_batches], outcome_count),
            ]
            transposed_cues = factors[0].T.tocsr()
            self._matrices = parallel_map(
                lambda index: self._matrices[index] + transposed_cues @ factors[index],
                [0, 1],
                self._pending_pair_counts.sum(),
            )
            self._pending_batches = []
            self._pending_pair_counts = np.zeros(2)
        return self._matrices

    def estimate_memory_bytes(
        self, cue_count: int, outcome_count: int, next_batch: tuple[SparseBatch, SparseBatch] | None = None
    ) -> int:
        """Return an upper bound, in bytes, for merging the pending batches and the cues and outcomes `next_batch`."""
        pair_counts = self._pending_pair_counts + (count_label_pairs(*next_batch) if next_batch else 0)
        new_entry_count = np.minimum(pair_counts, [cue_count * cue_count, cue_count * outcome_count]).sum()
        return int(2 * ENTRY_BYTES * (self._count_entries() + new_entry_count))

    def _count_entries(self) -> int:
        return sum(matrix.nnz for matrix in self._matrices)


def count_label_pairs(cues: SparseBatch, outcomes: SparseBatch) -> NDArray[np.float64]:
    """Return the number of terms that a batch adds to CᵀC and to CᵀT, shape (2,)."""
    cue_counts = cues.get_row_lengths()
    return np.array([cue_counts @ cue_counts, cue_counts @ outcomes.get_row_lengths()], float)
