"""The compiled loops that learn a batch of events.

They work on a *staged* copy of the batch's cue weights, which is one vector wide like the dense matrix: for each vector
of units, it has a row for each distinct cue of the batch.
"""

from typing import NamedTuple

import numpy as np

from lexome_server.learners.feedforward.forward_kernels import (
    DENSE_INPUTS,
    INITIAL_CONTEXT_VALUE,
    UNIT_COUNT,
    NetworkConfig,
    Workspace,
    apply_sigmoid,
    initialize_dense_weights,
    propagate_forward,
    store_context,
)
from lexome_server.learners.feedforward.lazy_decay import LazyDecay, ParameterArrays, apply_lazy_decay
from lexome_server.learners.feedforward.update_kernels import (
    SgdStep,
    compute_output_deltas,
    propagate_backward,
    update_weights,
)
from lexome_server.numerics.counter_rng import sample_uniform
from lexome_server.numerics.jit import ZERO, kernel
from lexome_server.numerics.matrix_kernels import PREFETCH_DISTANCE, EntryRange, sum_row_vectors
from lexome_server.numerics.simd import VECTOR_WIDTH, add_scaled, load_vector, prefetch_vector, store_vector
from lexome_server.numerics.sparse_batch import CompactIndices, Floats, Indices, Mask


class TrainingBatch(NamedTuple):
    """A batch as a kernel argument. It is flat, because numba is slow to determine the type of a nested tuple."""

    # The cues, as in `SparseBatch`
    cue_indptr: Indices
    local_cue_indices: CompactIndices
    cue_values: Floats
    cue_ids: Indices
    # The outcomes, as a CSR matrix
    target_indptr: Indices
    outcome_indices: Indices
    target_values: Floats
    decay_factors: Floats  # (cue entry count, 4), or no rows without momentum and decay
    activations_out: Floats  # (event_count, output_width): receives the activations before each event's update


@kernel
def copy_staged_vectors(matrix: Floats, cue_ids: Indices, vector_index: int, staged: Floats, into_matrix: bool) -> None:
    """Copy one vector of each row `cue_ids` of `matrix` to the `staged` matrix, or the reverse if `into_matrix`."""
    column = vector_index * VECTOR_WIDTH
    first_row = vector_index * len(cue_ids)
    for index in range(len(cue_ids)):
        prefetch_vector(matrix, cue_ids[min(index + PREFETCH_DISTANCE, len(cue_ids) - 1)], column)
        if into_matrix:
            store_vector(matrix, cue_ids[index], column, load_vector(staged, first_row + index, 0))
        else:
            store_vector(staged, first_row + index, 0, load_vector(matrix, cue_ids[index], column))


@kernel
def train_single_layer(
    cue_parameters: ParameterArrays,
    staged_parameters: ParameterArrays,
    biases: ParameterArrays,
    config: NetworkConfig,
    batch: TrainingBatch,
    first_step: SgdStep,
    vector_start: int,
    vector_stop: int,
    squared_deltas_out: Floats,
) -> None:
    """Stage and train the output vectors `vector_start:vector_stop` of a network without hidden layers.

    Such outcomes are independent, so each vector passes through the entire batch while its rows stay in the cache.
    `squared_deltas_out`, of shape (vector_count, event_count), receives the sums of the squared deltas.
    """
    cue_indptr, local_indices, cue_values, cue_ids, target_indptr, outcome_indices, targets, decay_factors, out = batch
    eta, momentum, shrinkage, first_step_index = first_step
    lazy_decay = LazyDecay(momentum, shrinkage)
    cue_weights, cue_velocities = cue_parameters
    staged_weights, staged_velocities = staged_parameters
    bias_weights = biases.weights
    units = np.empty((1, VECTOR_WIDTH), staged_weights.dtype)
    deltas = np.empty((1, VECTOR_WIDTH), staged_weights.dtype)
    bias_indices = np.zeros(1, np.uint32)
    bias_inputs = np.ones(1, staged_weights.dtype)
    unit_count = ZERO + VECTOR_WIDTH
    for vector_index in range(vector_start, vector_stop):
        copy_staged_vectors(cue_weights, cue_ids, vector_index, staged_weights, into_matrix=False)
        if momentum:
            copy_staged_vectors(cue_velocities, cue_ids, vector_index, staged_velocities, into_matrix=False)
        first_outcome = vector_index * VECTOR_WIDTH
        bias_entries = EntryRange(ZERO, len(bias_inputs), vector_index)
        for event in range(len(out)):
            entries = EntryRange(cue_indptr[event], cue_indptr[event + 1], vector_index * len(cue_ids))
            if len(decay_factors):
                apply_lazy_decay(staged_parameters, local_indices, decay_factors, entries, ZERO, lazy_decay)
            sum_row_vectors(staged_weights, local_indices, cue_values, entries, column=ZERO, out=units, out_column=ZERO)
            if config.has_logistic_outputs:
                net_inputs = add_scaled(load_vector(units, 0, 0), 1, load_vector(bias_weights, vector_index, 0))
                store_vector(units, 0, 0, net_inputs)
                apply_sigmoid(units, ZERO, unit_count)
            store_vector(out, event, first_outcome, load_vector(units, 0, 0))
            target_entries = EntryRange(target_indptr[event], target_indptr[event + 1], -first_outcome)
            squared_deltas = compute_output_deltas(
                units, deltas, ZERO, unit_count, outcome_indices, targets, target_entries, config
            )
            squared_deltas_out[vector_index, event] = squared_deltas
            if squared_deltas or momentum or shrinkage:  # under Hebb's rule, most vectors have no deltas
                step = SgdStep(eta, momentum, shrinkage, first_step_index + event)
                update_weights(staged_parameters, local_indices, cue_values, entries, deltas, ZERO, ZERO, step)
                if config.has_logistic_outputs:
                    update_weights(biases, bias_indices, bias_inputs, bias_entries, deltas, ZERO, ZERO, step)


@kernel
def _initialize_cue_weights(
    staged_weights: Floats, cue_ids: Indices, local_index: int, unit_count: int, config: NetworkConfig
) -> None:
    """Assign the random initial weights from one new cue to the first layer's `unit_count` units."""
    for unit in range(unit_count):
        weight = config.initial_weight_range * sample_uniform(config.seed, ZERO, cue_ids[local_index], unit)
        staged_weights[unit // VECTOR_WIDTH * len(cue_ids) + local_index, unit % VECTOR_WIDTH] = weight


@kernel
def train_multilayer(
    staged_parameters: ParameterArrays,
    dense_parameters: ParameterArrays,
    layer_layout: Indices,
    config: NetworkConfig,
    batch: TrainingBatch,
    first_step: SgdStep,
    new_cue_mask: Mask,
    workspace: Workspace,
) -> Floats:
    """Train a network with hidden layers. The output layer's UNIT_COUNT in `layer_layout` grows with new outcomes.

    `new_cue_mask` marks the cue entries that are a cue's first occurrence.

    Returns:
        Shape (3, event_count): the squared norms of the output layer's inputs, its deltas, and the hidden deltas.
    """
    cue_indptr, local_indices, cue_values, cue_ids, target_indptr, outcome_indices, targets, decay_factors, out = batch
    units, dense_inputs, sequence_indices, reset_mask, contexts = workspace
    eta, momentum, shrinkage, first_step_index = first_step
    lazy_decay = LazyDecay(momentum, shrinkage)
    staged_weights = staged_parameters.weights
    dense_weights = dense_parameters.weights
    layer_count = len(layer_layout)
    output_layer = layer_count - 1
    first_layer_size = layer_layout[0, UNIT_COUNT]
    squared_norms = np.zeros((3, len(out)))
    deltas = np.zeros_like(units)
    known_cue_values = cue_values.copy()
    input_indices = np.arange(dense_inputs.shape[1]).astype(np.uint32)
    for event in range(len(out)):
        start = cue_indptr[event]
        stop = cue_indptr[event + 1]
        sequence = sequence_indices[event]
        if reset_mask[event]:
            contexts[sequence] = INITIAL_CONTEXT_VALUE
        for column in range(0, first_layer_size if len(decay_factors) else 0, VECTOR_WIDTH):
            entries = EntryRange(start, stop, column // VECTOR_WIDTH * len(cue_ids))
            apply_lazy_decay(staged_parameters, local_indices, decay_factors, entries, ZERO, lazy_decay)
        pass_count = 1
        for entry in range(start, stop):
            if new_cue_mask[entry]:
                pass_count = 2
                known_cue_values[entry] = 0
                _initialize_cue_weights(staged_weights, cue_ids, local_indices[entry], first_layer_size, config)
        target_entries = EntryRange(target_indptr[event], target_indptr[event + 1], ZERO)
        outcome_count = layer_layout[output_layer, UNIT_COUNT]
        for entry in range(target_entries.start, target_entries.stop):
            if outcome_indices[entry] >= outcome_count:
                new_count = outcome_indices[entry] + 1
                initialize_dense_weights(dense_weights, layer_layout, output_layer, outcome_count, new_count, config)
                outcome_count = new_count
        layer_layout[output_layer, UNIT_COUNT] = outcome_count

        # A query ignores unknown cues, so the recorded activations come from a first pass without the new ones.
        for pass_index in range(pass_count):
            values = cue_values if pass_index else known_cue_values
            for column in range(0, first_layer_size, VECTOR_WIDTH):
                entries = EntryRange(start, stop, column // VECTOR_WIDTH * len(cue_ids))
                sum_row_vectors(staged_weights, local_indices, values, entries, ZERO, out=units, out_column=column)
            propagate_forward(dense_weights, layer_layout, units, dense_inputs, contexts, sequence, layer_count, config)
            for column in range(0, 0 if pass_index else out.shape[1], VECTOR_WIDTH):
                store_vector(out, event, column, load_vector(units, output_layer, column))
        store_context(layer_layout, units, contexts, sequence)

        step = SgdStep(eta, momentum, shrinkage, first_step_index + event)
        for input_index in range(layer_layout[output_layer, DENSE_INPUTS]):
            squared_norms[0, event] += dense_inputs[output_layer, input_index] ** 2
        squared_norms[1, event] = compute_output_deltas(
            units, deltas, output_layer, outcome_count, outcome_indices, targets, target_entries, config
        )
        squared_norms[2, event] = propagate_backward(
            dense_parameters, layer_layout, input_indices, dense_inputs, deltas, step
        )
        for column in range(0, first_layer_size, VECTOR_WIDTH):
            entries = EntryRange(start, stop, column // VECTOR_WIDTH * len(cue_ids))
            update_weights(staged_parameters, local_indices, cue_values, entries, deltas, ZERO, column, step)
    return squared_norms
