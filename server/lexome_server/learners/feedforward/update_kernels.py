"""The compiled steps of learning one event: the deltas, backpropagation, and the weight update.

`learner.py` has the rule, and `forward_kernels.py` has the memory layout. `deltas` has the shape of `Workspace.units`.
"""

from typing import NamedTuple

import numpy as np

from lexome_server.learners.feedforward.forward_kernels import (
    DENSE_INPUTS,
    FIRST_ROW,
    PREVIOUS_UNITS,
    UNIT_COUNT,
    NetworkConfig,
)
from lexome_server.learners.feedforward.lazy_decay import ParameterArrays
from lexome_server.numerics.jit import ZERO, kernel
from lexome_server.numerics.matrix_kernels import EntryRange
from lexome_server.numerics.simd import (
    VECTOR_WIDTH,
    add_scaled,
    dot_product,
    flush_to_zero,
    load_vector,
    scale_vector,
    store_vector,
)
from lexome_server.numerics.sparse_batch import CompactIndices, Floats, Indices

_FLUSH_INTERVAL_STEPS = 32  # too few for a flushed weight to decay to a denormal value


class SgdStep(NamedTuple):
    """The coefficients of one step of stochastic gradient descent."""

    eta: float
    momentum: float
    shrinkage: float  # eta × decay
    step_index: int  # the number of events before this one


@kernel
def compute_output_deltas(
    units: Floats,
    deltas: Floats,
    layer: int,
    unit_count: int,
    outcome_indices: Indices,
    target_values: Floats,
    target_entries: EntryRange,
    config: NetworkConfig,
) -> float:
    """Write the deltas of the first `unit_count` units of the output `layer`, and return the sum of their squares.

    A target belongs to the unit `target_entries.index_offset + outcome`, and is ignored if that is out of range.
    """
    for column in range(0, unit_count, VECTOR_WIDTH):
        activations = load_vector(units, layer, column)
        store_vector(deltas, layer, column, scale_vector(0 if config.is_hebbian else -1, activations))
    for entry in range(target_entries.start, target_entries.stop):
        target_unit = target_entries.index_offset + outcome_indices[entry]
        if np.uint64(target_unit) < np.uint64(unit_count):
            deltas[layer, target_unit] += target_values[entry]
    if config.apply_activation_derivative:
        for unit in range(unit_count):
            deltas[layer, unit] *= units[layer, unit] * (1 - units[layer, unit])
    return _flush_and_sum_squares(deltas, layer, unit_count)


@kernel
def _flush_and_sum_squares(deltas: Floats, layer: int, unit_count: int) -> float:
    squared_norm = 0.0
    for column in range(0, unit_count, VECTOR_WIDTH):
        vector = flush_to_zero(load_vector(deltas, layer, column))
        store_vector(deltas, layer, column, vector)
        squared_norm += dot_product(vector, vector)
    return squared_norm


@kernel
def update_weights(
    parameters: ParameterArrays,
    row_indices: CompactIndices,
    inputs: Floats,
    entries: EntryRange,
    deltas: Floats,
    layer: int,
    column: int,
    step: SgdStep,
) -> None:
    """Update each entry's row of `parameters`, one vector wide, by its input times `deltas[layer, column:]`."""
    weights, velocities = parameters
    eta, momentum, shrinkage, step_index = step
    delta_vector = load_vector(deltas, layer, column)
    entry_indices = range(np.uint64(entries.start), np.uint64(entries.stop))
    if momentum:
        for entry in entry_indices:
            row = entries.index_offset + row_indices[entry]
            weight_vector = load_vector(weights, row, 0)
            velocity_vector = scale_vector(momentum, load_vector(velocities, row, 0))
            velocity_vector = add_scaled(velocity_vector, -shrinkage, weight_vector)
            velocity_vector = add_scaled(velocity_vector, eta * inputs[entry], delta_vector)
            store_vector(velocities, row, 0, velocity_vector)
            store_vector(weights, row, 0, add_scaled(weight_vector, 1, velocity_vector))
    elif shrinkage:
        for entry in entry_indices:
            row = entries.index_offset + row_indices[entry]
            weight_vector = scale_vector(1 - shrinkage, load_vector(weights, row, 0))
            store_vector(weights, row, 0, add_scaled(weight_vector, eta * inputs[entry], delta_vector))
    else:
        for entry in entry_indices:
            row = entries.index_offset + row_indices[entry]
            store_vector(weights, row, 0, add_scaled(load_vector(weights, row, 0), eta * inputs[entry], delta_vector))
    if step_index % _FLUSH_INTERVAL_STEPS == 0:  # a row that is absent from this step is flushed by the lazy decay
        for entry in entry_indices:
            row = entries.index_offset + row_indices[entry]
            store_vector(weights, row, 0, flush_to_zero(load_vector(weights, row, 0)))
            if momentum:
                store_vector(velocities, row, 0, flush_to_zero(load_vector(velocities, row, 0)))


@kernel
def propagate_backward(
    dense_parameters: ParameterArrays,
    layer_layout: Indices,
    input_indices: CompactIndices,
    dense_inputs: Floats,
    deltas: Floats,
    step: SgdStep,
) -> float:
    """Compute the hidden deltas from the output deltas, and update all dense weights.

    `input_indices` is 0, 1, 2, …, for all columns of `dense_inputs`. Returns the sum of the hidden deltas' squares.
    """
    dense_weights = dense_parameters.weights
    squared_norm = 0.0
    for layer in range(len(layer_layout) - 1, -1, -1):
        input_count = layer_layout[layer, DENSE_INPUTS]
        previous_unit_count = layer_layout[layer, PREVIOUS_UNITS]
        layer_inputs = dense_inputs[layer]
        for unit in range(previous_unit_count):
            deltas[layer - 1, unit] = 0
        # The last vector is first, because the forward pass has left it in the cache.
        for vector_index in range((layer_layout[layer, UNIT_COUNT] - 1) // VECTOR_WIDTH, -1, -1):
            first_row = layer_layout[layer, FIRST_ROW] + vector_index * input_count
            column = vector_index * VECTOR_WIDTH
            delta_vector = load_vector(deltas, layer, column)
            for unit in range(previous_unit_count):
                deltas[layer - 1, unit] += dot_product(load_vector(dense_weights, first_row + unit, 0), delta_vector)
            entries = EntryRange(ZERO, input_count, first_row)
            update_weights(dense_parameters, input_indices, layer_inputs, entries, deltas, layer, column, step)
        for unit in range(previous_unit_count):
            deltas[layer - 1, unit] *= layer_inputs[unit] * (1 - layer_inputs[unit])
        squared_norm += _flush_and_sum_squares(deltas, layer - 1, previous_unit_count)
    return squared_norm
