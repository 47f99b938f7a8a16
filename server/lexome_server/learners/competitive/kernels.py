"""The compiled loops of competitive learning. `learner.py` describes the rule."""

import math

import numpy as np

from lexome_server.numerics.jit import ZERO, kernel
from lexome_server.numerics.matrix_kernels import EntryRange, sum_row_vectors
from lexome_server.numerics.simd import VECTOR_WIDTH
from lexome_server.numerics.sparse_batch import CompactIndices, Floats, Indices, SparseBatchArrays

# The rows of `unit_statistics`, which has a column for each unit. Checkpoints store them in this order.
SCALE = 0
SQUARED_NORM = 1
WIN_COUNT = 2
STATISTIC_COUNT = 3

MIN_SCALE = 2.0**-24
_MIN_WEIGHT_MAGNITUDE = 2.0**-63


@kernel
def compute_activations(
    weights: Floats,
    unit_statistics: Floats,
    indptr: Indices,
    row_indices: CompactIndices,
    values: Floats,
    event_start: int,
    event_stop: int,
    out: Floats,
) -> None:
    """Write c · w − ‖w‖² / 2 for the events `event_start:event_stop` to the same rows of `out`.

    `indptr`, `row_indices` and `values` are the cues in CSR form, and refer to rows of the unscaled `weights`.
    """
    sums = np.empty((1, weights.shape[1]), weights.dtype)
    for event in range(event_start, event_stop):
        entries = EntryRange(indptr[event], indptr[event + 1], ZERO)
        for column in range(0, weights.shape[1], VECTOR_WIDTH):
            sum_row_vectors(weights, row_indices, values, entries, column=column, out=sums, out_column=column)
        for unit in range(out.shape[1]):
            out[event, unit] = sums[0, unit] * unit_statistics[SCALE, unit] - unit_statistics[SQUARED_NORM, unit] / 2


@kernel
def scale_column(weights: Floats, unit: int, factor: float) -> None:
    """Multiply the column `unit` of `weights` by `factor`, and flush tiny values to zero."""
    for row in range(len(weights)):
        weight = weights[row, unit] * factor
        weights[row, unit] = weight if abs(weight) > _MIN_WEIGHT_MAGNITUDE else 0


@kernel
def learn_events(
    weights: Floats,
    unit_statistics: Floats,
    column_factors: Floats,
    tie_break_order: Indices,
    eta: float,
    has_conscience: bool,
    cues: SparseBatchArrays,
    activations_out: Floats,
) -> None:
    """Learn a batch event by event, and record each event's activations before its own update.

    Args:
        weights: Shape (len(cues.column_ids), width). The unscaled rows of the batch's cues, updated in place.
        unit_statistics: Shape (STATISTIC_COUNT, unit_count), updated in place.
        column_factors: Shape (unit_count,). Accumulates the factors by which the columns of `weights` are rescaled.
        tie_break_order: The units, in the order in which they win ties.
        eta: The learning rate.
        has_conscience: Whether a unit's distance is weighted by its win count.
        cues: The inputs.
        activations_out: Shape (event_count, unit_count).
    """
    indptr, local_indices, values, _ = cues
    for event in range(len(activations_out)):
        compute_activations(weights, unit_statistics, indptr, local_indices, values, event, event + 1, activations_out)
        squared_input_norm = 0.0
        for entry in range(indptr[event], indptr[event + 1]):
            squared_input_norm += np.float64(values[entry]) ** 2
        if not (eta and indptr[event + 1] > indptr[event]):
            continue
        winner = tie_break_order[0]
        min_cost = np.inf
        for unit in tie_break_order:
            squared_distance = max(0, squared_input_norm - 2 * activations_out[event, unit])
            cost = squared_distance * (unit_statistics[WIN_COUNT, unit] if has_conscience else 1)
            if cost < min_cost:
                winner = unit
                min_cost = cost
        unit_statistics[WIN_COUNT, winner] += 1
        rate = max(eta, 1 / unit_statistics[WIN_COUNT, winner]) if has_conscience else eta
        retention = 1 - rate
        squared_norm = unit_statistics[SQUARED_NORM, winner]
        inner_product = activations_out[event, winner] + squared_norm / 2
        unit_statistics[SQUARED_NORM, winner] = max(
            0, retention**2 * squared_norm + 2 * retention * rate * inner_product + rate**2 * squared_input_norm
        )
        scale = retention * unit_statistics[SCALE, winner]
        if scale < MIN_SCALE:
            mantissa = math.frexp(scale)[0] if scale else 1.0
            scale_column(weights, winner, scale / mantissa)
            column_factors[winner] *= scale / mantissa
            scale = mantissa
        unit_statistics[SCALE, winner] = scale
        for entry in range(indptr[event], indptr[event + 1]):
            weights[local_indices[entry], winner] += rate * values[entry] / scale
