"""Compiled loops over dense matrices.

A kernel takes whole C-contiguous arrays and a column range, so that one compiled version serves every view. The bounds
of a column range are multiples of VECTOR_WIDTH.
"""

from typing import NamedTuple

import numpy as np

from lexome_server.numerics.jit import kernel
from lexome_server.numerics.simd import (
    CACHE_LINE_BYTES,
    VECTOR_WIDTH,
    add_scaled,
    flush_to_zero,
    load_vector,
    prefetch_vector,
    store_vector,
    zero_vector,
)
from lexome_server.numerics.sparse_batch import CompactIndices, Floats, Indices, SparseBatchArrays

PREFETCH_DISTANCE = 16  # rows; the hardware prefetcher cannot predict indirect accesses
_TRANSPOSE_BLOCK_ROWS = 16  # one cache line of the transposed block
_MIN_ROW_REUSE_FOR_PACKING = 1.2


class EntryRange(NamedTuple):
    """The entries `start:stop` of a sparse matrix. Entry j refers to the dense index `index_offset + indices[j]`."""

    start: int
    stop: int
    index_offset: int


@kernel
def allocate_scratch(matrix: Floats, vector_count: int) -> Floats:
    """Return an uninitialized, cache-aligned array of shape (vector_count, VECTOR_WIDTH) and the dtype of `matrix`."""
    buffer = np.empty((vector_count + 1) * VECTOR_WIDTH, matrix.dtype)
    offset = (CACHE_LINE_BYTES - np.int64(buffer.ctypes.data) % CACHE_LINE_BYTES) // buffer.itemsize
    return buffer[offset : offset + vector_count * VECTOR_WIDTH].reshape(vector_count, VECTOR_WIDTH)


@kernel
def gather_vectors(matrix: Floats, row_indices: Indices, column: int, scratch: Floats) -> None:
    """Copy `matrix[row_indices, column : column + VECTOR_WIDTH]` to the first rows of `scratch`."""
    for index in range(len(row_indices)):
        if index + PREFETCH_DISTANCE < len(row_indices):
            prefetch_vector(matrix, row_indices[index + PREFETCH_DISTANCE], column)
        store_vector(scratch, index, 0, load_vector(matrix, row_indices[index], column))


@kernel
def scatter_vectors(scratch: Floats, matrix: Floats, row_indices: Indices, column: int) -> None:
    """Copy the vectors of `gather_vectors` back to `matrix`, and flush tiny values to zero."""
    for index in range(len(row_indices)):
        if index + PREFETCH_DISTANCE < len(row_indices):
            prefetch_vector(matrix, row_indices[index + PREFETCH_DISTANCE], column)
        store_vector(matrix, row_indices[index], column, flush_to_zero(load_vector(scratch, index, 0)))


@kernel
def multiply_sparse_dense(
    sparse_matrix: SparseBatchArrays, matrix: Floats, column_start: int, column_stop: int, out: Floats, out_offset: int
) -> None:
    """Write `sparse_matrix @ matrix[:, column_start:column_stop]` to `out`, from column `out_offset + column_start`."""
    indptr, local_indices, values, column_ids = sparse_matrix
    # If several sparse rows refer to the same dense rows, a packed copy of those stays in the cache.
    is_packed = len(local_indices) > _MIN_ROW_REUSE_FOR_PACKING * len(column_ids)
    source = allocate_scratch(matrix, len(column_ids)) if is_packed else matrix
    source_rows = np.arange(len(column_ids)) if is_packed else column_ids
    for column in range(column_start, column_stop, VECTOR_WIDTH):
        if is_packed:
            gather_vectors(matrix, column_ids, column, source)
        source_column = 0 if is_packed else column
        for row in range(len(indptr) - 1):
            total = zero_vector(matrix)
            for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
                vector = load_vector(source, source_rows[local_indices[entry]], source_column)
                total = add_scaled(total, values[entry], vector)
            store_vector(out, row, out_offset + column, total)


@kernel
def sum_row_vectors(
    matrix: Floats,
    row_indices: CompactIndices,
    values: Floats,
    entries: EntryRange,
    column: int,
    out: Floats,
    out_column: int,
) -> None:
    """Multiply one sparse row by the vectors at `column` of `matrix`, and store the sum at `out[0, out_column]`."""
    total = zero_vector(matrix)
    for entry in range(np.uint64(entries.start), np.uint64(entries.stop)):
        total = add_scaled(total, values[entry], load_vector(matrix, entries.index_offset + row_indices[entry], column))
    store_vector(out, 0, out_column, total)


@kernel
def invert_unit_lower(matrix: Floats) -> Floats:
    """Return (I + strict_lower(matrix))⁻¹ in float64. An overflow in one row does not affect earlier rows."""
    inverse = np.zeros(matrix.shape)
    for row_index in range(len(matrix)):
        row = inverse[row_index]
        row[row_index] = 1
        for earlier_index in range(row_index):
            factor = matrix[row_index, earlier_index]
            earlier_row = inverse[earlier_index]
            for column in range(earlier_index + 1):
                row[column] -= factor * earlier_row[column]
    return inverse


@kernel
def flush_and_sum_rows(matrix: Floats, column_start: int, column_stop: int) -> Floats:
    """Flush tiny values in `matrix[:, column_start:column_stop]` to zero, and return the sum of each row."""
    lane_sums = allocate_scratch(matrix, len(matrix))
    for row in range(len(matrix)):
        total = zero_vector(matrix)
        for column in range(column_start, column_stop, VECTOR_WIDTH):
            vector = flush_to_zero(load_vector(matrix, row, column))
            store_vector(matrix, row, column, vector)
            total = add_scaled(total, 1, vector)
        store_vector(lane_sums, row, 0, total)
    row_sums: Floats = lane_sums.sum(axis=1)
    return row_sums


@kernel
def copy_transposed(matrix: Floats, rows: Indices, columns: Indices, block: Floats, into_matrix: bool) -> None:
    """Assign `block[j, i] = matrix[rows[i], columns[j]]`, or the reverse if `into_matrix` is true."""
    for start in range(0, len(rows), _TRANSPOSE_BLOCK_ROWS):
        block_rows = rows[start : start + _TRANSPOSE_BLOCK_ROWS]
        for column_index, column in enumerate(columns):
            segment = block[column_index, start : start + _TRANSPOSE_BLOCK_ROWS]
            if into_matrix:
                for index in range(len(block_rows)):
                    matrix[np.uint64(block_rows[index]), np.uint64(column)] = segment[index]
            else:
                for index in range(len(block_rows)):
                    segment[index] = matrix[np.uint64(block_rows[index]), np.uint64(column)]
