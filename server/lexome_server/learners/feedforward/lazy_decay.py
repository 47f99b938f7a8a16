"""Lazy momentum and weight decay.

While a cue is absent, its weights w and velocities v follow a linear recurrence. Any number of skipped steps is
therefore one 2 × 2 matrix power, which is applied when the cue occurs again.
"""

from typing import NamedTuple

import numpy as np

from lexome_server.numerics.jit import ZERO, kernel
from lexome_server.numerics.matrix_kernels import EntryRange
from lexome_server.numerics.simd import VECTOR_WIDTH, add_scaled, flush_to_zero, load_vector, scale_vector, store_vector
from lexome_server.numerics.sparse_batch import CompactIndices, Floats, Indices

_MIN_FACTOR_MAGNITUDE = 2.0**-60


class LazyDecay(NamedTuple):
    """The coefficients of the recurrence:  v = momentum v − shrinkage w,  w += v."""

    momentum: float
    shrinkage: float  # eta × decay


NO_DECAY = LazyDecay(0.0, 0.0)


class ParameterArrays(NamedTuple):
    """Weights and their velocities, as a kernel argument. Without momentum, `velocities` is never accessed."""

    weights: Floats
    velocities: Floats


@kernel
def compute_decay_factors(lazy_decay: LazyDecay, skipped_steps: Indices) -> Floats:
    """Return a row (ww, wv, vw, vv) for each of `skipped_steps`: w becomes ww w + wv v, and v becomes vw w + vv v."""
    momentum, shrinkage = lazy_decay
    factors = np.empty((len(skipped_steps), 4))
    for row, remaining_steps in enumerate(skipped_steps):
        # Exponentiation by squaring, on matrices in row-major order.
        product = (1.0, 0.0, 0.0, 1.0)
        power = (1 - shrinkage, momentum, -shrinkage, momentum)
        while remaining_steps > 0 and (momentum or shrinkage):
            p, q, r, s = power
            if remaining_steps & 1:
                ww, wv, vw, vv = product
                product = (p * ww + q * vw, p * wv + q * vv, r * ww + s * vw, r * wv + s * vv)
            power = (p * p + q * r, q * (p + s), r * (p + s), s * s + q * r)
            remaining_steps >>= 1
        for column, factor in enumerate(product):
            factors[row, column] = factor if abs(factor) > _MIN_FACTOR_MAGNITUDE else 0
    return factors


@kernel
def advance_update_steps(
    last_update_steps: Indices, indptr: Indices, local_indices: CompactIndices, step_count: int
) -> Indices:
    """Advance `last_update_steps` through a batch, and return the steps that each entry's cue has skipped.

    Args:
        last_update_steps: For each distinct cue of the batch, the step count up to which its weights are current.
        indptr: The batch's cues, as in `SparseBatch`.
        local_indices: The batch's cues, as in `SparseBatch`.
        step_count: The number of events before the batch.
    """
    skipped_steps = np.empty(len(local_indices), np.int64)
    for event in range(len(indptr) - 1):
        for entry in range(indptr[event], indptr[event + 1]):
            skipped_steps[entry] = step_count + event - last_update_steps[local_indices[entry]]
            last_update_steps[local_indices[entry]] = step_count + event + 1
    return skipped_steps


@kernel
def apply_lazy_decay(
    parameters: ParameterArrays,
    row_indices: CompactIndices,
    decay_factors: Floats,
    entries: EntryRange,
    column: int,
    lazy_decay: LazyDecay,
) -> None:
    """Apply each entry's row of `decay_factors` to the vector at `column` of the entry's row of `parameters`."""
    weights, velocities = parameters
    for entry in range(np.uint64(entries.start), np.uint64(entries.stop)):
        row = entries.index_offset + row_indices[entry]
        old_weights = load_vector(weights, row, column)
        new_weights = scale_vector(decay_factors[entry, 0], old_weights)
        if lazy_decay.momentum:
            old_velocities = load_vector(velocities, row, column)
            new_weights = add_scaled(new_weights, decay_factors[entry, 1], old_velocities)
            new_velocities = scale_vector(decay_factors[entry, 2], old_weights)
            new_velocities = add_scaled(new_velocities, decay_factors[entry, 3], old_velocities)
            store_vector(velocities, row, column, flush_to_zero(new_velocities))
        store_vector(weights, row, column, flush_to_zero(new_weights) if lazy_decay.shrinkage else new_weights)


@kernel
def apply_lazy_decay_to_all_rows(
    parameters: ParameterArrays, width: int, decay_factors: Floats, lazy_decay: LazyDecay
) -> None:
    """Apply row i of `decay_factors` to the first `width` columns of row i of `parameters`."""
    row_indices = np.arange(len(decay_factors)).astype(np.uint32)
    for row in range(len(row_indices)):
        for column in range(0, width, VECTOR_WIDTH):
            apply_lazy_decay(parameters, row_indices, decay_factors, EntryRange(row, row + 1, ZERO), column, lazy_decay)
