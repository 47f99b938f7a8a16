"""Operations on scipy's sparse matrices."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from lexome_server.concurrency.parallel import parallel_map, split_range
from lexome_server.numerics.matrix_kernels import multiply_sparse_dense
from lexome_server.numerics.simd import VECTOR_WIDTH
from lexome_server.numerics.sparse_batch import Floats, SparseBatch

if TYPE_CHECKING:
    CsrMatrix = sparse.csr_array[Any, tuple[int, int]]
else:
    CsrMatrix = sparse.csr_array

_MAX_VECTORS_PER_TASK = 4


def stack_batches(batches: Sequence[SparseBatch], column_count: int) -> CsrMatrix:
    """Concatenate the rows of `batches`. The result has 32-bit indices, which scipy's products keep if they can."""
    indptr = np.cumsum(np.concatenate([[0], *(batch.get_row_lengths() for batch in batches)]), dtype=np.int32)
    column_indices = np.concatenate([batch.get_column_indices() for batch in batches], dtype=np.int32)
    values = np.concatenate([batch.values for batch in batches])
    return CsrMatrix((values, column_indices, indptr), (len(indptr) - 1, column_count))


def pad_matrix(matrix: CsrMatrix, row_count: int, column_count: int) -> CsrMatrix:
    """Return `matrix` padded with zeros to the shape (row_count, column_count), without copying its entries."""
    indptr = np.pad(matrix.indptr, (0, row_count - matrix.shape[0]), "edge")
    return CsrMatrix((matrix.data, matrix.indices, indptr), (row_count, column_count))


def multiply_by_dense(left: CsrMatrix, right: Floats) -> Floats:
    """Return `left @ right`, computed on all cores.

    `right` must be a C-contiguous float64 matrix whose width is a multiple of VECTOR_WIDTH.
    """
    product = np.empty((left.shape[0], right.shape[1]))
    left_batch = SparseBatch.from_csr(left.indptr.astype(np.int64), left.indices.astype(np.uint32), left.data)
    left_arrays = left_batch.to_arrays(left.dtype)

    def multiply_vectors(vectors: slice) -> None:
        multiply_sparse_dense(
            left_arrays,
            right,
            column_start=vectors.start * VECTOR_WIDTH,
            column_stop=vectors.stop * VECTOR_WIDTH,
            out=product,
            out_offset=0,
        )

    vector_slices = split_range(right.shape[1] // VECTOR_WIDTH, _MAX_VECTORS_PER_TASK)
    parallel_map(multiply_vectors, vector_slices, left.nnz * right.shape[1])
    return product
