"""Correlations between the columns of a matrix that is streamed in chunks of rows and never held in memory.

The correlations of a constant column are NaN.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from lexome_server.concurrency.parallel import parallel_map, split_range, sum_arrays
from lexome_server.numerics.blas import MULTIPLICATIONS_PER_ELEMENT
from lexome_server.numerics.sparse_batch import Floats, Indices

# Each call starts a new pass over the matrix, and returns its chunks of shape (chunk_row_count, column_count).
ChunkReader = Callable[[], Iterable[Floats]]

_SUBSPACE_ITERATIONS = 4
_MAX_COLUMNS_FOR_FULL_MATRIX = 1024  # up to here, the full correlation matrix costs less than further passes
_OVERSAMPLED_COMPONENTS = 20  # extra components, which contain most of the subspace iteration's error
_ROUNDING_ERROR_ULPS = 8  # a matrix product may round the same input's scores differently in different rows
_MAX_PAIRS_PER_CHUNK = 1024
_MAX_COLUMNS_PER_TASK = 4096


def correlate_pairs(read_chunks: ChunkReader, first_columns: Indices, second_columns: Indices) -> Floats:
    """Return the correlation of columns `first_columns[i]` and `second_columns[i]` for each i, in one pass."""
    pair_count = len(first_columns)
    used_columns, local_indices = np.unique(np.concatenate([first_columns, second_columns]), return_inverse=True)
    first_indices, second_indices = local_indices.reshape(2, -1)
    products = np.zeros(pair_count)
    centerer = _StreamingCenterer(len(used_columns))
    for rows in centerer.center_chunks(chunk.take(used_columns, axis=1) for chunk in read_chunks()):
        columns = np.ascontiguousarray(rows.T)
        for pairs in split_range(pair_count, _MAX_PAIRS_PER_CHUNK):
            products[pairs] += np.vecdot(columns[first_indices[pairs]], columns[second_indices[pairs]])
    inverse_norms = centerer.compute_inverse_norms()
    return np.clip(products * inverse_norms[first_indices] * inverse_norms[second_indices], -1, 1)


def correlate_with_all(read_chunks: ChunkReader, column_count: int, selected_columns: Indices) -> Floats:
    """Return the correlations of `selected_columns` with all columns, in one pass.

    Returns:
        Shape (len(selected_columns), column_count).
    """
    products = np.zeros((len(selected_columns), column_count))
    centerer = _StreamingCenterer(column_count)
    for rows in centerer.center_chunks(read_chunks()):
        _add_transposed_product(products, rows.take(selected_columns, axis=1), rows)
    inverse_norms = centerer.compute_inverse_norms()
    products *= inverse_norms
    products *= inverse_norms[selected_columns, None]
    return np.clip(products, -1, 1, out=products)


def count_component_passes(column_count: int) -> int:
    """Return how many passes `compute_components` makes over a matrix with `column_count` columns."""
    return 1 if column_count <= _MAX_COLUMNS_FOR_FULL_MATRIX else _SUBSPACE_ITERATIONS


def compute_components(read_chunks: ChunkReader, column_count: int, component_count: int, dtype: str) -> Floats:
    """Return a low-rank factor X of the correlation matrix.

    Xᵀ X approximates the correlations, and equals them once `component_count` reaches their rank. It is Nyström's
    approximation, on the basis of all columns or on a basis from a subspace iteration.

    Returns:
        Shape (component_count, column_count), with the largest component first.
    """
    if column_count <= _MAX_COLUMNS_FOR_FULL_MATRIX:
        projected = np.nan_to_num(correlate_with_all(read_chunks, column_count, np.arange(column_count)))
        core_matrix = projected
    else:
        basis_size = min(column_count, component_count + _OVERSAMPLED_COMPONENTS)
        basis, projected = _iterate_subspace(read_chunks, column_count, basis_size)
        core_matrix = projected @ basis
    eigenvalues, eigenvectors = np.linalg.eigh(core_matrix)
    significant_indices = np.flatnonzero(eigenvalues > eigenvalues.max() * np.finfo(dtype).eps)
    retained_indices = significant_indices[-component_count - _OVERSAMPLED_COMPONENTS :]
    factor = (eigenvectors[:, retained_indices] / np.sqrt(eigenvalues[retained_indices])).T @ projected
    _, principal_axes = np.linalg.eigh(factor @ factor.T)
    components = np.zeros((component_count, column_count), dtype)
    components[: len(factor)] = principal_axes[:, ::-1][:, :component_count].T @ factor
    return components


def _iterate_subspace(read_chunks: ChunkReader, column_count: int, basis_size: int) -> tuple[Floats, Floats]:
    """Approximate the dominant eigenvectors of the correlation matrix.

    Returns:
        The basis, of shape (column_count, basis_size), and its transpose times the correlation matrix.
    """
    projected = np.random.default_rng(0).standard_normal((basis_size, column_count))
    inverse_norms = np.ones(column_count)
    for _ in range(_SUBSPACE_ITERATIONS):
        basis = np.linalg.qr(projected.T).Q
        projected = np.zeros((basis_size, column_count))
        centerer = _StreamingCenterer(column_count)
        scaled_basis = basis * inverse_norms[:, None]
        for rows in centerer.center_chunks(read_chunks()):
            scaled_basis = scaled_basis.astype(rows.dtype, copy=False)
            _add_transposed_product(projected, _multiply_matrices(rows, scaled_basis), rows)
        inverse_norms = np.nan_to_num(centerer.compute_inverse_norms())
        projected *= inverse_norms
    return basis, projected


class _StreamingCenterer:
    """Centers chunks so that the sum of their Xᵀ X is the scatter matrix of all rows about their common mean."""

    def __init__(self, column_count: int) -> None:
        self._squared_norms = np.zeros(column_count)
        self._noise_floor = np.zeros(column_count)  # the squared norm that rounding can give a constant column

    def center_chunks(self, chunks: Iterable[Floats]) -> Iterator[Floats]:
        """Yield each chunk minus its own mean, preceded by a row that corrects for the shift of the running mean.

        This is Chan's update. Unlike a difference of raw sums, it is exact for a constant and stable in float32.
        """
        row_count = 0
        mean = np.zeros(len(self._squared_norms))
        for chunk in chunks:
            rows = np.empty((len(chunk) + 1, chunk.shape[1]), chunk.dtype)
            np.subtract(chunk, chunk[0], out=rows[1:])
            offset = rows[1:].mean(axis=0)
            rows[1:] -= offset
            mean_difference = chunk[0] - mean + offset
            chunk_fraction = len(chunk) / (row_count + len(chunk))
            rows[0] = mean_difference * np.sqrt(row_count * chunk_fraction)
            row_count += len(chunk)
            mean = mean + chunk_fraction * mean_difference
            self._squared_norms += np.einsum("ij,ij->j", rows, rows)
            self._noise_floor = row_count * np.square(_ROUNDING_ERROR_ULPS * np.finfo(chunk.dtype).eps * mean)
            yield rows

    def compute_inverse_norms(self) -> Floats:
        """Return 1 / norm for each centered column, or NaN for a constant column."""
        return 1 / np.sqrt(np.where(self._squared_norms > self._noise_floor, self._squared_norms, np.nan))


def _add_transposed_product(out: Floats, left: Floats, right: Floats) -> None:
    """Compute `out += left.T @ right` on all cores."""

    def add_columns(columns: slice) -> None:
        out[:, columns] += left.T @ right[:, columns]

    element_count = out.size * len(left) // MULTIPLICATIONS_PER_ELEMENT
    parallel_map(add_columns, split_range(right.shape[1], _MAX_COLUMNS_PER_TASK), element_count)


def _multiply_matrices(left: Floats, right: Floats) -> Floats:
    """Return `left @ right`, with the inner dimension split between the cores."""
    inner_slices = split_range(len(right), _MAX_COLUMNS_PER_TASK)
    element_count = right.size * len(left) // MULTIPLICATIONS_PER_ELEMENT
    return sum_arrays(parallel_map(lambda inner: left[:, inner] @ right[inner], inner_slices, element_count))
