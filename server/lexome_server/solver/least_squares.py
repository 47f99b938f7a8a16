"""The closed form of D (eq. 14), in float64. `NdlReference.compute_solved_weights` is the definition.

Vectors are rows here. Only S = W D is ever used. With the events stacked as C and T, and any Z with Z Zᵀ = W Wᵀ,

    S = Z (Zᵀ CᵀC Z)⁺ Zᵀ CᵀT

and the matrix in parentheses has the same nonzero eigenvalues as the paper's A Aᵀ. With no more outcomes than cues, Z
is W itself. Otherwise it is a Cholesky factor, so that no matrix is outcomes × outcomes. With Z = I, S is the
equilibrium of W. The retained eigenvectors U give Y = Z U Λ^(−1/2), and S = Y Yᵀ CᵀT.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import linalg
from scipy.linalg import blas, lapack

from lexome_server.concurrency.parallel import parallel_map, split_range
from lexome_server.model.cooccurrence_counts import ENTRY_BYTES
from lexome_server.numerics.simd import round_up_to_vector_width
from lexome_server.numerics.sparse_batch import Floats
from lexome_server.numerics.sparse_ops import CsrMatrix, multiply_by_dense

# Matrices (L, X, T) whose products L X and L T are terms of CᵀC and CᵀT: (Cᵀ, C, T) for a chunk of events, and
# (I, CᵀC, CᵀT) for co-occurrence counts.
ProductFactors = tuple[CsrMatrix, CsrMatrix, CsrMatrix]

# The stages of a fit, as clients display them.
_COUNTING_STAGE = "Counting"
_READING_STAGE = "Reading W"
_FACTORING_STAGE = "Factoring"
_EIGENVALUES_STAGE = "Finding eigenvalues"
_WRITING_STAGE = "Writing the weights"
STAGES = (_COUNTING_STAGE, _READING_STAGE, _FACTORING_STAGE, _EIGENVALUES_STAGE, _WRITING_STAGE)

MAX_BLOCK_ELEMENTS = 2**24
_MAX_PRODUCT_CHUNK_ELEMENTS = 2**21
_MAX_SPARSE_ROWS_PER_TASK = 256
_FLOAT64_BYTES = 8
_FLOAT64_EPSILON = float(np.finfo(np.float64).eps)
_WEIGHT_ERROR_ULPS = 8  # the assumed accumulated rounding error of a weight


@dataclass(frozen=True)
class LeastSquaresProblem:
    """The sizes and options of a fit."""

    cue_count: int
    input_count: int | None  # the outcomes of W, which are the inputs of D; None selects the equilibrium
    outcome_count: int
    dtype: str  # of W
    cutoff: float | None  # relative to the largest eigenvalue; None selects `get_default_cutoff`
    ridge: float

    @property
    def uses_w_as_basis(self) -> bool:
        """Whether Z is W."""
        return self.input_count is not None and self.input_count <= self.cue_count

    @property
    def eigenproblem_size(self) -> int:
        """An upper bound on the order of Zᵀ CᵀC Z."""
        return min(self.cue_count, self.input_count or self.cue_count)

    def estimate_memory_bytes(self, cross_entry_count: int) -> int:
        """Return the peak memory, without the `ProductFactors`, if CᵀT has `cross_entry_count` entries."""
        padded_size = round_up_to_vector_width(self.eigenproblem_size)
        basis_bytes = _FLOAT64_BYTES * self.cue_count * padded_size
        eigenproblem_bytes = _FLOAT64_BYTES * padded_size**2
        cross_bytes = ENTRY_BYTES * cross_entry_count
        block_elements = min(MAX_BLOCK_ELEMENTS, round_up_to_vector_width(self.cue_count) * self.outcome_count)
        gram_bytes = 2 * basis_bytes + eigenproblem_bytes if self.uses_w_as_basis else basis_bytes
        counting_bytes = gram_bytes + 3 * cross_bytes
        solving_bytes = basis_bytes + 3 * eigenproblem_bytes + cross_bytes
        return 4 * _FLOAT64_BYTES * block_elements + max(counting_bytes, solving_bytes)

    def get_default_cutoff(self) -> float:
        """Return the relative size below which an eigenvalue is rounding error, from this computation or from W."""
        weight_error = 0 if self.input_count is None else (_WEIGHT_ERROR_ULPS * float(np.finfo(self.dtype).eps)) ** 2
        return max(max(self.eigenproblem_size, 64) * _FLOAT64_EPSILON, weight_error)


class LeastSquaresFit:
    """A solved problem, from which S is computed in blocks.

    Attributes:
        cutoff: The relative cutoff that was used.
        rank: The number of retained eigenvalues.
    """

    def __init__(
        self,
        problem: LeastSquaresProblem,
        weight_blocks: Iterable[Floats],
        factors: Iterable[ProductFactors],
        report_stage: Callable[[str], None],
    ) -> None:
        """Solve `problem`.

        Args:
            problem: The sizes and options.
            weight_blocks: Consecutive blocks of W, each of shape (block_outcome_count, cue_count). They are read once.
            factors: The terms of CᵀC and CᵀT. They are read once.
            report_stage: Called with an element of STAGES when that stage begins.
        """
        self.cutoff = problem.get_default_cutoff() if problem.cutoff is None else problem.cutoff
        self._problem = problem
        cue_count = problem.cue_count
        basis = None  # Z; None for the identity
        if problem.uses_w_as_basis:
            basis = _concatenate_and_pad((block.T for block in weight_blocks), cue_count, problem.eigenproblem_size)
        report_stage(_COUNTING_STAGE)
        gram_matrix, self._cross_by_outcome = _accumulate_products(problem, factors, basis)
        if basis is not None:
            gram_matrix = basis.T @ gram_matrix
        elif problem.input_count is not None:
            report_stage(_READING_STAGE)
            weight_gram_matrix = _compute_weight_gram_matrix(weight_blocks, cue_count)
            report_stage(_FACTORING_STAGE)
            cue_order, basis = _compute_pivoted_cholesky(weight_gram_matrix)
            del weight_gram_matrix
            gram_matrix = _transform_to_basis(gram_matrix, cue_order, basis)
        report_stage(_EIGENVALUES_STAGE)
        eigenvalues, eigenvectors = linalg.eigh(
            gram_matrix.T, lower=True, overwrite_a=True, check_finite=False, driver="evd"
        )
        del gram_matrix
        self.rank = int(np.count_nonzero(eigenvalues > self.cutoff * eigenvalues.max(initial=0)))
        factor: Floats = eigenvectors[:, len(eigenvalues) - self.rank :]
        factor /= np.sqrt(eigenvalues[len(eigenvalues) - self.rank :] + problem.ridge)
        report_stage(_WRITING_STAGE)
        # With Z = W, Y would be as large as Z, so it stays the product of `_cue_matrix` and `_scaled_eigenvectors`.
        # Otherwise `_cue_matrix` is Y Yᵀ.
        self._scaled_eigenvectors = factor if problem.uses_w_as_basis else None
        if basis is None or not problem.uses_w_as_basis:
            factor = factor if basis is None else _multiply_lower(basis, factor)[np.argsort(cue_order)]
            del basis, eigenvectors
            basis = _concatenate_and_pad([factor @ factor.T], cue_count, cue_count)
        self._cue_matrix = basis

    def compute_block(self, outcomes: range) -> Floats:
        """Return the rows `outcomes` of Sᵀ, of shape (len(outcomes), cue_count)."""
        rows = multiply_by_dense(self._cross_by_outcome[outcomes.start : outcomes.stop], self._cue_matrix)
        if self._scaled_eigenvectors is None:
            return rows[:, : self._problem.cue_count]
        return rows @ self._scaled_eigenvectors @ self._scaled_eigenvectors.T @ self._cue_matrix.T


def _accumulate_products(
    problem: LeastSquaresProblem, factors: Iterable[ProductFactors], basis: Floats | None
) -> tuple[Floats, CsrMatrix]:
    """Return CᵀC Z, or CᵀC if `basis` is None, and TᵀC."""
    cue_count = problem.cue_count
    gram_matrix = np.zeros((cue_count, cue_count if basis is None else basis.shape[1]))
    cross_matrix = CsrMatrix((cue_count, problem.outcome_count))
    for left_factor, cues, outcomes in factors:
        if basis is None:
            _add_sparse_product(gram_matrix, left_factor, cues)
        else:
            activations = multiply_by_dense(cues, basis)
            for rows in split_range(cue_count, max(1, _MAX_PRODUCT_CHUNK_ELEMENTS // basis.shape[1])):
                gram_matrix[rows] += multiply_by_dense(left_factor[rows], activations)
        cross_matrix = cross_matrix + left_factor @ outcomes
    return gram_matrix, cross_matrix.T.tocsr()


def _add_sparse_product(out: Floats, left: CsrMatrix, right: CsrMatrix) -> None:
    """Compute `out += left @ right` on all cores."""

    def add_rows(rows: slice) -> None:
        out[rows] += (left[rows] @ right).toarray()

    parallel_map(add_rows, split_range(len(out), _MAX_SPARSE_ROWS_PER_TASK), 64 * right.nnz)


def _compute_weight_gram_matrix(weight_blocks: Iterable[Floats], cue_count: int) -> Floats:
    """Return the lower triangle of W Wᵀ, of shape (cue_count, cue_count)."""
    gram_matrix = np.zeros((cue_count, cue_count), order="F")
    for block in weight_blocks:
        gram_matrix = blas.dsyrk(1, block.astype(np.float64).T, 1, gram_matrix, lower=True, overwrite_c=True)
    return gram_matrix


def _compute_pivoted_cholesky(gram_matrix: Floats) -> tuple[NDArray[np.intp], Floats]:
    """Factor `gram_matrix` in place.

    Returns:
        A permutation of the cues, and for that order a lower trapezoidal Z of full column rank.
    """
    # A rare cue has tiny weights. Scaling the diagonal to 1 makes the numerical rank independent of that.
    row_norms = np.sqrt(gram_matrix.diagonal())
    inverse_norms = 1 / np.where(row_norms > 0, row_norms, 1)
    gram_matrix *= inverse_norms
    gram_matrix *= inverse_norms[:, None]
    factor, pivots, rank, _ = lapack.dpstrf(gram_matrix, lower=True, overwrite_a=True)
    cue_order = pivots - 1
    basis = factor[:, : max(rank, 1)]
    for column in range(basis.shape[1]):
        basis[:column, column] = 0
    basis *= row_norms[cue_order, None]
    return cue_order, basis


def _transform_to_basis(gram_matrix: Floats, cue_order: NDArray[np.intp], basis: Floats) -> Floats:
    """Return Zᵀ G Z. `gram_matrix` is G in the original order of the cues, and is overwritten."""
    gram_matrix[:] = gram_matrix[np.ix_(cue_order, cue_order)]
    return _multiply_lower_transposed(basis, _multiply_lower_transposed(basis, gram_matrix).T)


def _multiply_lower_transposed(lower_trapezoid: Floats, right: Floats) -> Floats:
    """Return `lower_trapezoid.T @ right`, in half the operations of a general product."""
    rank = lower_trapezoid.shape[1]
    product: Floats = blas.dtrmm(1, lower_trapezoid[:rank], right[:rank], lower=True, trans_a=True)
    product += lower_trapezoid[rank:].T @ right[rank:]
    return product


def _multiply_lower(lower_trapezoid: Floats, right: Floats) -> Floats:
    """Return `lower_trapezoid @ right`."""
    rank = lower_trapezoid.shape[1]
    top_rows = blas.dtrmm(1, lower_trapezoid[:rank], right, lower=True) if right.size else right
    return np.concatenate([top_rows, lower_trapezoid[rank:] @ right])


def _concatenate_and_pad(blocks: Iterable[Floats], row_count: int, column_count: int) -> Floats:
    """Concatenate the columns of `blocks` in float64, padded with zeros to a multiple of VECTOR_WIDTH."""
    matrix = np.zeros((row_count, round_up_to_vector_width(max(1, column_count))))
    start = 0
    for block in blocks:
        matrix[:, start : start + block.shape[1]] = block
        start += block.shape[1]
    return matrix
