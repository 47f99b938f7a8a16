"""The recursive least-squares (RLS) update of D and of the covariance for one batch. `learner.py` stores the state.

Subtracting from the covariance loses its small eigenvalues to rounding, and the filter diverges once one is negative.
So only a square root L is stored, with L Lᵀ as the covariance, which no rounding can make indefinite (Potter's form). A
block of events, stacked as the rows of A and T, is one observation:

    F = √eta_d A L            C Cᵀ = I + F Fᵀ, with C lower triangular            Z = C⁻¹ F
    G = Z Lᵀ                  E = √eta_d C⁻¹ (lambda T − A D)                     H = (I + C⁻¹)⁻¹ Z
    D += Gᵀ E                 L −= Gᵀ H

Since C is triangular, rows i of G and E are the gain and the error of event i when it is learned alone, up to a factor.
That is 10 m² operations per event for m outcomes, all in matrix products. `SequentialUpdate` applies the same equations
to blocks of one event, which is faster while D fits in the L1 and L2 caches.

Both classes take these arguments, and change none of them:

    batch: The staged update of W.
    activations: Shape (event_count, m), each before the event's own update of W.
    padded_d: D in its top left corner. Its width is a multiple of VECTOR_WIDTH.
    covariance_sqrt: L, of shape (m, m).
    eta_d: The inverse of the observation noise variance.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy.linalg import lapack

from lexome_server.concurrency.parallel import parallel_map, split_range
from lexome_server.learners.ndl.staged_batch import NdlStagedBatch
from lexome_server.numerics.blas import MULTIPLICATIONS_PER_ELEMENT, add_product
from lexome_server.numerics.jit import kernel
from lexome_server.numerics.matrix_kernels import multiply_sparse_dense
from lexome_server.numerics.simd import round_up_to_vector_width
from lexome_server.numerics.sparse_batch import Floats, Mask, SparseBatchArrays

_MIN_ELEMENTS_TO_SPLIT = 1_000_000  # in the unit of `parallel_map`
_MAX_GRAM_NORM_BY_DTYPE = {"float32": 30, "float64": 1e4}  # up to this ‖F Fᵀ‖, forming it loses no significant digit


class RlsUpdate(Protocol):
    """A computed update, which has not been applied."""

    finite_mask: Mask  # (event_count,). An event whose values overflow is omitted from the update

    def compute_prequential_predictions(self) -> Floats:
        """Return each event's prediction just before its own update, of shape (event_count, m)."""

    def update_d(self, d: Floats) -> None: ...

    def update_covariance_sqrt(self, covariance_sqrt: Floats) -> None: ...


class BlockUpdate(RlsUpdate):
    """Learns all events of a batch as one observation, by matrix products."""

    def __init__(
        self, batch: NdlStagedBatch, activations: Floats, padded_d: Floats, covariance_sqrt: Floats, eta_d: float
    ) -> None:
        size = len(covariance_sqrt)
        dtype = covariance_sqrt.dtype
        self._activations = activations
        self._prior_predictions = multiply_in_parallel(activations, padded_d[:size, :size])
        predictions = self._prior_predictions
        if batch.hyperparameters.option == 2:
            # W's update scales an activation and adds sparse terms, so the new a D needs only a few rows of D.
            activations, retention, increments = _apply_own_update(batch, activations)
            outcomes = batch.events.outcomes
            sparse_terms = SparseBatchArrays(outcomes.indptr, outcomes.local_indices, increments, outcomes.column_ids)
            width = round_up_to_vector_width(size)
            added_terms = np.empty((batch.event_count, width), dtype)
            multiply_sparse_dense(sparse_terms, padded_d, 0, width, added_terms, out_offset=0)
            predictions = retention * predictions + added_terms[:, :size]
        residuals = -predictions
        residuals[batch.target_event_indices, batch.targets.column_indices] += batch.targets.values
        projections = multiply_in_parallel(activations, covariance_sqrt)
        self.finite_mask = np.asarray((np.isfinite(residuals) & np.isfinite(projections)).all(axis=1))
        residuals[~self.finite_mask] = 0
        projections[~self.finite_mask] = 0

        whitening_matrix, directions = _whiten_projections(projections, eta_d)  # C⁻¹ and Z
        working_dtype = directions.dtype
        error_factor = (np.sqrt(eta_d) * whitening_matrix).astype(working_dtype)
        errors = multiply_in_parallel(error_factor, residuals.astype(working_dtype, copy=False))
        correction_factor = -_invert_lower(np.eye(batch.event_count) + whitening_matrix).astype(working_dtype)
        corrections = multiply_in_parallel(correction_factor, directions)
        self._errors = _convert_and_flush(errors, dtype)  # E
        self._corrections = _convert_and_flush(corrections, dtype)  # −H
        gains = multiply_in_parallel(covariance_sqrt, _convert_and_flush(directions, dtype).T)
        self._gains = _convert_and_flush(gains, dtype)  # Gᵀ

    def compute_prequential_predictions(self) -> Floats:
        earlier_event_factors = np.tril(multiply_in_parallel(self._activations, self._gains), -1)
        return self._prior_predictions + multiply_in_parallel(earlier_event_factors, self._errors)

    def update_d(self, d: Floats) -> None:
        add_product(d, self._gains, self._errors)

    def update_covariance_sqrt(self, covariance_sqrt: Floats) -> None:
        add_product(covariance_sqrt, self._gains, self._corrections)


class SequentialUpdate(RlsUpdate):
    """Learns the events one at a time on float64 copies, so that it rounds D and L once, as a block update does."""

    def __init__(
        self, batch: NdlStagedBatch, activations: Floats, padded_d: Floats, covariance_sqrt: Floats, eta_d: float
    ) -> None:
        size = len(covariance_sqrt)
        self._d = padded_d[:size, :size].astype(np.float64)
        self._covariance_sqrt = covariance_sqrt.astype(np.float64)
        self._predictions = activations.astype(np.float64, "C")
        inputs = _apply_own_update(batch, activations).activations if batch.hyperparameters.option == 2 else activations
        targets = np.zeros(activations.shape)
        targets[batch.target_event_indices, batch.targets.column_indices] = batch.targets.values
        self.finite_mask = _run_filter(
            d=self._d,
            covariance_sqrt=self._covariance_sqrt,
            inputs=inputs.astype(np.float64, "C"),
            targets=targets,
            eta_d=eta_d,
            max_residual_norm=float(np.finfo(covariance_sqrt.dtype).max),
            probes=self._predictions,
        )

    def compute_prequential_predictions(self) -> Floats:
        return self._predictions

    def update_d(self, d: Floats) -> None:
        d[:] = _convert_and_flush(self._d, d.dtype)

    def update_covariance_sqrt(self, covariance_sqrt: Floats) -> None:
        covariance_sqrt[:] = _convert_and_flush(self._covariance_sqrt, covariance_sqrt.dtype)


@kernel
def _run_filter(
    d: Floats,
    covariance_sqrt: Floats,
    inputs: Floats,
    targets: Floats,
    eta_d: float,
    max_residual_norm: float,
    probes: Floats,
) -> Mask:
    """Update `d` and `covariance_sqrt` for each row of `inputs` and `targets`, and return which rows were finite.

    Each row of `probes` is replaced with its product with `d` just before the corresponding update.
    """
    finite_mask = np.ones(len(inputs), np.bool_)
    for event in range(len(inputs)):
        probes[event] = probes[event] @ d
        residual = targets[event] - inputs[event] @ d
        projection = inputs[event] @ covariance_sqrt
        variance = 1 + eta_d * (projection @ projection)  # C²
        if not (np.abs(residual).sum() <= max_residual_norm and variance < np.inf):
            finite_mask[event] = False
            continue
        unscaled_gain = covariance_sqrt @ projection
        correction_factor = 1 / (1 + 1 / np.sqrt(variance))
        for row in range(len(d)):
            gain = eta_d * unscaled_gain[row] / variance
            for column in range(len(d)):
                d[row, column] += gain * residual[column]
            for column in range(len(d)):
                covariance_sqrt[row, column] -= gain * correction_factor * projection[column]
    return finite_mask


class _UpdatedActivations(NamedTuple):
    """Each event's activations after its own update of W: the earlier ones times `retention`, plus `increments`."""

    activations: Floats  # (event_count, m)
    retention: Floats  # (event_count, 1)
    increments: Floats  # one for each entry of the targets


def _apply_own_update(batch: NdlStagedBatch, activations: Floats) -> _UpdatedActivations:
    beta1, beta2 = batch.hyperparameters.betas
    targets = batch.targets.values
    present_indices = (batch.target_event_indices, batch.targets.column_indices)
    target_terms = beta1 * targets - (beta1 - beta2) * activations[present_indices]
    effective_rates = batch.effective_rates[batch.target_event_indices]
    increments = (target_terms * (targets != 0) * effective_rates).astype(activations.dtype)
    retention = (1 - beta2 * batch.effective_rates[:, None]).astype(activations.dtype)
    updated_activations = retention * activations
    updated_activations[present_indices] += increments
    return _UpdatedActivations(updated_activations, retention, increments)


def _whiten_projections(projections: Floats, eta_d: float) -> tuple[Floats, Floats]:
    """Return C⁻¹ and Z for `projections` = A L. The dtype of Z is precise enough for the remaining products."""
    event_count, size = projections.shape
    for dtype in dict.fromkeys([projections.dtype, np.dtype(np.float64)]):
        rows = projections.astype(dtype, copy=False)
        gram_matrix = np.multiply(rows @ rows.T, eta_d, dtype=np.float64)
        if np.abs(gram_matrix).sum(axis=1).max() <= _MAX_GRAM_NORM_BY_DTYPE[dtype.name]:
            whitening_matrix = _invert_lower(lapack.dpotrf(np.eye(event_count) + gram_matrix, lower=True)[0])
            return whitening_matrix, multiply_in_parallel((np.sqrt(eta_d) * whitening_matrix).astype(dtype), rows)
    # [Z, C⁻¹] is an orthonormal basis of [F, I], which Householder QR finds without squaring the condition number.
    basis, triangular_factor = np.linalg.qr(np.vstack([np.sqrt(eta_d) * rows.T, np.eye(event_count)]))
    basis = (basis * np.where(triangular_factor.diagonal() < 0, -1, 1)).T
    return np.tril(basis[:, size:]), basis[:, :size]


def _invert_lower(lower_triangular: Floats) -> Floats:
    # scipy holds the GIL, but at the size of a block that lasts well under a millisecond.
    inverse: Floats = lapack.dtrtri(lower_triangular, lower=True)[0]
    return inverse


def _convert_and_flush(array: Floats, dtype: np.dtype[Any]) -> Floats:
    """Return `array` in `dtype`, with 0 for every element whose square would be denormal. It may modify `array`."""
    array = np.ascontiguousarray(array, dtype)
    _flush_small_values(array.reshape(-1), np.sqrt(np.finfo(dtype).tiny))
    return array


@kernel
def _flush_small_values(values: Floats, min_magnitude: float) -> None:
    for index in range(len(values)):
        values[index] = values[index] if abs(values[index]) >= min_magnitude else np.float32(0)


def multiply_in_parallel(left: Floats, right: Floats) -> Floats:
    """Return `left @ right` in the dtype of `right`, with the longer axis of the result split between the cores."""
    product = np.empty((len(left), right.shape[1]), right.dtype)
    element_count = right.size * max(1, len(left) // MULTIPLICATIONS_PER_ELEMENT)
    if element_count < _MIN_ELEMENTS_TO_SPLIT:
        np.matmul(left, right, out=product)
        return product
    axis_length = max(product.shape)
    slices = split_range(axis_length, axis_length)
    if len(left) == axis_length:
        parallel_map(lambda rows: np.matmul(left[rows], right, out=product[rows]), slices, element_count)
    else:
        parallel_map(lambda columns: np.matmul(left, right[:, columns], out=product[:, columns]), slices, element_count)
    return product
