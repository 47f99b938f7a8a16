"""Sparse matrices in compressed sparse row (CSR) form, and the array types of the numerical code."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from lexome_server.numerics.jit import kernel

Floats = NDArray[np.floating[Any]]
Indices = NDArray[np.int64]
CompactIndices = NDArray[np.uint32]
Mask = NDArray[np.bool]


class CsrArrays(NamedTuple):
    """A CSR matrix as a kernel argument. Row i consists of the entries `indptr[i] : indptr[i + 1]`."""

    indptr: Indices  # (row_count + 1,)
    column_indices: Indices  # (entry_count,)
    values: Floats  # (entry_count,)


class SparseBatchArrays(NamedTuple):
    """The fields of a `SparseBatch` as a kernel argument. The values have the dtype of the kernel's matrices."""

    indptr: Indices
    local_indices: CompactIndices
    values: Floats
    column_ids: Indices


@dataclass(frozen=True, slots=True)
class SparseBatch:
    """A CSR matrix with a local column dictionary. A row is usually one event.

    Row i consists of the entries `indptr[i] : indptr[i + 1]`, whose columns are distinct. Entry j has the value
    `values[j]` in the column `column_ids[local_indices[j]]`. Local indices are assigned in order of first occurrence.
    """

    indptr: Indices  # (row_count + 1,)
    local_indices: CompactIndices  # (entry_count,)
    values: Floats  # (entry_count,), float64
    column_ids: Indices  # (distinct_column_count,)

    @classmethod
    def from_csr(cls, indptr: Indices, column_indices: CompactIndices, values: Floats) -> "SparseBatch":
        """Build the local column dictionary for a CSR matrix with global `column_indices`."""
        local_indices, column_ids = _factorize_indices(column_indices)
        return cls(indptr, local_indices, values, column_ids)

    def __len__(self) -> int:
        return len(self.indptr) - 1

    def to_arrays(self, dtype: DTypeLike) -> SparseBatchArrays:
        """Return the batch as a kernel argument, with its values converted to `dtype`."""
        values = self.values.astype(dtype, copy=False)
        return SparseBatchArrays(self.indptr, self.local_indices, values, self.column_ids)

    def slice_rows(self, start: int, stop: int) -> "SparseBatch":
        """Return the rows `start:stop`, with a dictionary of only the columns that they use."""
        if start == 0 and stop >= len(self):
            return self
        indptr = self.indptr[start : stop + 1]
        entries = slice(indptr[0], indptr[-1])
        local_indices, used_indices = _factorize_indices(self.local_indices[entries])
        return SparseBatch(indptr - indptr[0], local_indices, self.values[entries], self.column_ids[used_indices])

    def filter_entries(self, entry_mask: Mask) -> "SparseBatch":
        """Return the same rows with only the entries for which `entry_mask` is true."""
        local_indices, used_indices = _factorize_indices(self.local_indices[entry_mask])
        indptr = np.r_[0, np.cumsum(entry_mask)][self.indptr]
        return SparseBatch(indptr, local_indices, self.values[entry_mask], self.column_ids[used_indices])

    def with_column_ids(self, column_ids: Indices) -> "SparseBatch":
        return SparseBatch(self.indptr, self.local_indices, self.values, column_ids)

    def get_row_indices(self) -> Indices:
        """Return the row of each entry."""
        return np.repeat(np.arange(len(self)), self.get_row_lengths())

    def get_column_indices(self) -> Indices:
        """Return the global column of each entry."""
        return self.column_ids.take(self.local_indices)

    def get_column_count(self) -> int:
        """Return the number of columns that a dense matrix needs for these rows, which is at least 1."""
        return int(self.column_ids.max(initial=0)) + 1

    def get_row_lengths(self) -> Indices:
        """Return the number of entries in each row."""
        return self.indptr[1:] - self.indptr[:-1]

    def find_first_occurrences(self, known_column_count: int) -> Mask:
        """Return a mask of the entries in which a new column occurs for the first time.

        The columns from `known_column_count` on are new, and must be numbered in order of first occurrence.
        """
        column_indices = self.get_column_indices()
        return column_indices > np.maximum.accumulate(np.concatenate([[known_column_count - 1], column_indices]))[:-1]

    def compute_squared_norms(self) -> Floats:
        """Return the squared 2-norm of each row, in float64."""
        return np.bincount(self.get_row_indices(), np.square(self.values), len(self)).astype(np.float64, copy=False)

    def sum_by_row(self, entry_counts: NDArray[Any]) -> NDArray[Any]:
        """Return each row's sum of `entry_counts`, an integer or boolean array of shape (entry_count,)."""
        return np.diff(np.concatenate([[0], np.cumsum(entry_counts)])[self.indptr])


@kernel
def _factorize_indices(indices: CompactIndices) -> tuple[CompactIndices, Indices]:
    """Return `codes` and `distinct_indices`, ordered by first occurrence: `distinct_indices[codes] == indices`."""
    upper_bound = 0
    for index in indices:
        upper_bound = max(upper_bound, index + 1)
    code_by_index = np.full(upper_bound, -1, np.int32)
    codes = np.empty(len(indices), np.uint32)
    distinct_indices = np.empty(len(indices), np.int64)
    distinct_count = 0
    for entry, index in enumerate(indices):
        if code_by_index[index] < 0:
            code_by_index[index] = distinct_count
            distinct_indices[distinct_count] = index
            distinct_count += 1
        codes[entry] = code_by_index[index]
    return codes, distinct_indices[:distinct_count]
