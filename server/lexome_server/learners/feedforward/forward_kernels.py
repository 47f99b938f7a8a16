"""The memory layout and the compiled forward pass of a layered network.

The cue weights are a matrix with a row for each cue. All other weights are in one *dense* matrix that is one vector
wide. It has, for each layer and within that for each vector of units, a row for each dense input of the layer. Those
are the previous layer's units, any context units, and any bias, in that order. A pass therefore reads memory
sequentially, and new outcomes only append rows.

Every sum has a fixed order, and padding columns add zeros to it. The results are therefore bitwise independent of how
events are divided into batches.
"""

from typing import NamedTuple

import numpy as np

from lexome_server.learners.feedforward.lazy_decay import ParameterArrays
from lexome_server.numerics.counter_rng import sample_uniform
from lexome_server.numerics.jit import ZERO, kernel
from lexome_server.numerics.matrix_kernels import EntryRange, sum_row_vectors
from lexome_server.numerics.simd import VECTOR_WIDTH, add_scaled, load_vector, store_vector, zero_vector
from lexome_server.numerics.sparse_batch import CompactIndices, Floats, Indices, Mask

# The columns of `layer_layout`, an integer table with a row for each layer.
FIRST_ROW = 0  # in the dense matrix
DENSE_INPUTS = 1
PREVIOUS_UNITS = 2
CONTEXT_UNITS = 3
UNIT_COUNT = 4
LAYOUT_COLUMN_COUNT = 5

INITIAL_CONTEXT_VALUE = 0.5  # as in Elman's networks
_MIN_NET_INPUT = -40  # of a logistic unit, so that no product of activations is denormal


class NetworkConfig(NamedTuple):
    """The properties of a network that never change."""

    has_logistic_outputs: bool  # hidden units are always logistic
    apply_activation_derivative: bool  # an output delta is multiplied by y (1 − y)
    is_hebbian: bool  # an output delta is the target instead of the error
    seed: np.uint64
    initial_weight_range: float  # initial weights are uniform within ± this value


class Workspace(NamedTuple):
    """The buffers of a pass over some events. The last three fields are those of a `SequenceBatch`."""

    units: Floats  # (layer_count, widest layer): the activations; initially 0
    dense_inputs: Floats  # (layer_count, largest DENSE_INPUTS); initially 1, which the bias inputs remain
    sequence_indices: Indices
    reset_mask: Mask
    contexts: Floats


@kernel
def initialize_dense_weights(
    dense_weights: Floats, layer_layout: Indices, layer: int, unit_start: int, unit_stop: int, config: NetworkConfig
) -> None:
    """Assign the random initial dense weights of the units `unit_start:unit_stop` of `layer`."""
    input_count = layer_layout[layer, DENSE_INPUTS]
    for unit in range(unit_start, unit_stop):
        first_row = layer_layout[layer, FIRST_ROW] + unit // VECTOR_WIDTH * input_count
        for input_index in range(input_count):
            weight = config.initial_weight_range * sample_uniform(config.seed, layer + 1, input_index, unit)
            dense_weights[first_row + input_index, unit % VECTOR_WIDTH] = weight


@kernel
def apply_sigmoid(units: Floats, layer: int, unit_count: int) -> None:
    for unit in range(unit_count):
        net_input = units[layer, unit]
        units[layer, unit] = 1 / (1 + (np.exp(-_MIN_NET_INPUT) if net_input < _MIN_NET_INPUT else np.exp(-net_input)))


@kernel
def propagate_forward(
    dense_weights: Floats,
    layer_layout: Indices,
    units: Floats,
    dense_inputs: Floats,
    contexts: Floats,
    sequence_index: int,
    layer_count: int,
    config: NetworkConfig,
) -> None:
    """Compute `dense_inputs` and `units` of the first `layer_count` layers, from the cues' net input in `units[0]`."""
    for layer in range(layer_count):
        first_row = layer_layout[layer, FIRST_ROW]
        previous_unit_count = layer_layout[layer, PREVIOUS_UNITS]
        for unit in range(previous_unit_count):
            dense_inputs[layer, unit] = units[layer - 1, unit]
        for unit in range(layer_layout[layer, CONTEXT_UNITS]):
            dense_inputs[layer, previous_unit_count + unit] = contexts[sequence_index, unit]
        for column in range(0, layer_layout[layer, UNIT_COUNT], VECTOR_WIDTH):
            net_inputs = zero_vector(dense_weights) if layer else load_vector(units, 0, column)
            for input_index in range(layer_layout[layer, DENSE_INPUTS]):
                weights = load_vector(dense_weights, first_row + input_index, 0)
                net_inputs = add_scaled(net_inputs, dense_inputs[layer, input_index], weights)
            store_vector(units, layer, column, net_inputs)
            first_row += layer_layout[layer, DENSE_INPUTS]
        if config.has_logistic_outputs or layer < len(layer_layout) - 1:
            apply_sigmoid(units, layer, layer_layout[layer, UNIT_COUNT])


@kernel
def store_context(layer_layout: Indices, units: Floats, contexts: Floats, sequence_index: int) -> None:
    """Copy the recurrent layer's activations to the sequence's row of `contexts`."""
    for layer in range(len(layer_layout)):
        for unit in range(layer_layout[layer, CONTEXT_UNITS]):
            contexts[sequence_index, unit] = units[layer, unit]


@kernel
def compute_layer_activations(
    cue_parameters: ParameterArrays,
    dense_weights: Floats,
    layer_layout: Indices,
    config: NetworkConfig,
    indptr: Indices,
    cue_indices: CompactIndices,
    weight_coefficients: Floats,
    velocity_coefficients: Floats,
    workspace: Workspace,
    layer_count: int,
    output_layer: int,
    out: Floats,
) -> None:
    """Run the first `layer_count` layers for each input, and write the activations of `output_layer` to `out`.

    The inputs are a CSR matrix with `indptr` and `cue_indices`. Each entry has two coefficients: its value times the
    lazy decay factors ww and wv, which give the cue's current weights. `velocity_coefficients` is empty without
    momentum.
    """
    cue_weights, cue_velocities = cue_parameters
    units, dense_inputs, sequence_indices, reset_mask, contexts = workspace
    for event in range(len(out)):
        sequence_index = sequence_indices[event]
        if reset_mask[event]:
            contexts[sequence_index] = INITIAL_CONTEXT_VALUE
        entries = EntryRange(indptr[event], indptr[event + 1], ZERO)
        for column in range(0, layer_layout[0, UNIT_COUNT], VECTOR_WIDTH):
            sum_row_vectors(cue_weights, cue_indices, weight_coefficients, entries, column, units, out_column=column)
            if len(velocity_coefficients):
                weight_term = load_vector(units, 0, column)
                sum_row_vectors(
                    cue_velocities, cue_indices, velocity_coefficients, entries, column, units, out_column=column
                )
                store_vector(units, 0, column, add_scaled(weight_term, 1, load_vector(units, 0, column)))
        propagate_forward(
            dense_weights, layer_layout, units, dense_inputs, contexts, sequence_index, layer_count, config
        )
        store_context(layer_layout, units, contexts, sequence_index)
        for column in range(0, layer_layout[output_layer, UNIT_COUNT], VECTOR_WIDTH):
            store_vector(out, event, column, load_vector(units, output_layer, column))
