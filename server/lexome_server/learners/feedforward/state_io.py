"""Saving, loading and reading the weights of a layered network.

Cue rows are saved as they are, together with their skipped steps. Saving therefore does not change any later result.
"""

import numpy as np

from lexome_server.learners.base import (
    BIAS_INPUT_INDEX,
    FIRST_CONTEXT_INPUT_INDEX,
    ArraySpec,
    MatrixBlocks,
    StateArrays,
    validate_state_arrays,
)
from lexome_server.learners.feedforward.forward_kernels import (
    CONTEXT_UNITS,
    DENSE_INPUTS,
    PREVIOUS_UNITS,
    initialize_dense_weights,
)
from lexome_server.learners.feedforward.lazy_decay import NO_DECAY, LazyDecay, compute_decay_factors
from lexome_server.learners.feedforward.network import Network
from lexome_server.numerics.growable_matrix import HostMatrix
from lexome_server.numerics.simd import VECTOR_WIDTH
from lexome_server.numerics.sparse_batch import Floats, Indices

# The names of the state arrays in checkpoint files.
_LAZY_DECAY_ARRAY = "drift"  # (momentum, eta × decay)
_STEP_COUNT_ARRAY = "clock"
_SKIPPED_STEPS_ARRAY = "idle"
_CUE_ARRAYS = ("cue_weights", "cue_velocities")
_LAYER_ARRAY_TEMPLATES = ("layer_{}_weights", "layer_{}_velocities")
_BIASES_ARRAY = "biases"  # only with an imported W

_LAZY_DECAY_SPEC = ArraySpec((2,), np.float64)


def get_matrix_names(network: Network) -> list[str]:
    """Return ["W"] if the cue weights are the network's entire state, and otherwise []."""
    return ["W"] if network.lazy_decay == NO_DECAY and not network.layer_layout[0, DENSE_INPUTS] else []


def get_state_arrays(network: Network) -> StateArrays:
    """Return the network's entire state, unless W is that."""
    if get_matrix_names(network):
        return {}
    arrays: StateArrays = {
        _LAZY_DECAY_ARRAY: np.array([network.lazy_decay.momentum, network.lazy_decay.shrinkage]),
        _STEP_COUNT_ARRAY: np.array([network.step_count]),
        _SKIPPED_STEPS_ARRAY: network.count_skipped_steps(slice(network.cue_count)),
    }
    unit_counts = _get_saved_unit_counts(network)
    dense_matrices = network.dense_parameters.get_used_matrices(network.lazy_decay)
    for index, cue_matrix in enumerate(network.cue_parameters.get_used_matrices(network.lazy_decay)):
        arrays[_CUE_ARRAYS[index]] = cue_matrix.data[: network.cue_count, : unit_counts[0]]
        for layer, unit_count in enumerate(unit_counts):
            vector_indices, lanes = divmod(np.arange(unit_count), VECTOR_WIDTH)
            layer_view = network.get_layer_view(dense_matrices[index], layer)
            arrays[_LAYER_ARRAY_TEMPLATES[index].format(layer)] = layer_view[:, vector_indices, lanes]
    return arrays


def read_layer_block(network: Network, layer: int, unit_indices: Indices, input_indices: Indices) -> Floats:
    """Return the current weights into `layer`, as `SupportsStateIO.read_block` defines them."""
    block = np.empty((len(input_indices), len(unit_indices)), network.dtype)
    cue_mask = input_indices >= 0 if layer == 0 else np.zeros(len(input_indices), bool)
    cue_indices = input_indices[cue_mask]
    decay_factors = compute_decay_factors(network.lazy_decay, network.count_skipped_steps(cue_indices))
    block[cue_mask] = sum(
        decay_factors[:, index, None] * matrix.data[np.ix_(cue_indices, unit_indices)]
        for index, matrix in enumerate(network.cue_parameters.get_used_matrices(network.lazy_decay))
    )

    other_indices = input_indices[~cue_mask]
    previous_unit_count, context_size = network.layer_layout[layer, [PREVIOUS_UNITS, CONTEXT_UNITS]]
    dense_input_indices = np.select(
        [other_indices == BIAS_INPUT_INDEX, other_indices <= FIRST_CONTEXT_INPUT_INDEX],
        [previous_unit_count + context_size, previous_unit_count + FIRST_CONTEXT_INPUT_INDEX - other_indices],
        other_indices,
    )
    vector_indices, lanes = divmod(unit_indices, VECTOR_WIDTH)
    layer_view = network.get_layer_view(network.dense_parameters.weights, layer)
    block[~cue_mask] = layer_view[dense_input_indices[:, None], vector_indices, lanes]
    return np.ascontiguousarray(block.T)


def load_matrices(
    network: Network, cue_count: int, outcome_count: int, matrix_names: list[str], blocks: MatrixBlocks
) -> None:
    """Size a new network, and load W if `matrix_names` has it.

    Raises:
        ValueError: There is another matrix, or a network with hidden layers has a W that is not empty.
    """
    network.reserve_capacity(cue_count, outcome_count)
    network.cue_count = cue_count
    network.outcome_count = outcome_count
    can_load_w = not (network.hidden_sizes and (cue_count or outcome_count))
    if matrix_names and not (matrix_names == ["W"] and can_load_w):
        raise ValueError(
            f"a network with hidden={network.hidden_sizes} cannot be loaded from the matrices {matrix_names}"
        )
    for _, outcomes, block in blocks:
        network.cue_parameters.weights.data[:cue_count, outcomes.start : outcomes.stop] = block.T


def initialize_dense_parameters(network: Network, arrays: StateArrays) -> None:
    """Complete a network that was loaded from W: seed its hidden layers, or load its biases if `arrays` has them."""
    dense_weights = network.dense_parameters.weights
    for layer, unit_count in enumerate(network.hidden_sizes):
        initialize_dense_weights(dense_weights.data, network.layer_layout, layer, 0, unit_count, network.config)
    if arrays:
        has_only_biases = network.layer_layout[0, DENSE_INPUTS] == 1
        biases_spec = ArraySpec((network.outcome_count,), network.dtype)
        validate_state_arrays(arrays, {_BIASES_ARRAY: biases_spec} if has_only_biases else {})
        _load_layer(network, dense_weights, 0, np.pad(arrays[_BIASES_ARRAY], (0, 1))[None])


def load_state_arrays(network: Network, arrays: StateArrays) -> None:
    """Load the untrusted result of `get_state_arrays`. Raise ValueError if it is invalid."""
    # The lazy decay determines which other arrays are expected.
    decay_arrays = {name: array for name, array in arrays.items() if name == _LAZY_DECAY_ARRAY}
    validate_state_arrays(decay_arrays, {_LAZY_DECAY_ARRAY: _LAZY_DECAY_SPEC})
    momentum, shrinkage = arrays[_LAZY_DECAY_ARRAY].tolist()
    network.lazy_decay = LazyDecay(momentum, shrinkage)
    validate_state_arrays(arrays, _build_array_specs(network))
    if not (0 <= momentum < 1 and 0 <= shrinkage < 1):
        raise ValueError(
            f"array {_LAZY_DECAY_ARRAY!r} (momentum, eta * decay) must be in [0, 1), got ({momentum}, {shrinkage})"
        )
    network.step_count = int(arrays[_STEP_COUNT_ARRAY][0])
    skipped_steps = arrays[_SKIPPED_STEPS_ARRAY]
    if skipped_steps.min(initial=0) < 0 or skipped_steps.max(initial=0) > network.step_count:
        raise ValueError(
            f"array {_SKIPPED_STEPS_ARRAY!r} must be in [0, {_STEP_COUNT_ARRAY}={network.step_count}], "
            f"got {skipped_steps.min(initial=0)} to {skipped_steps.max(initial=0)}"
        )
    network.last_update_steps[: network.cue_count] = network.step_count - skipped_steps
    dense_matrices = network.dense_parameters.get_used_matrices(network.lazy_decay)
    for index, cue_matrix in enumerate(network.cue_parameters.get_used_matrices(network.lazy_decay)):
        cue_rows = cue_matrix.data[: network.cue_count, : network.first_layer_width]
        _copy_with_padding(network, arrays[_CUE_ARRAYS[index]], cue_rows)
        for layer in range(len(network.layer_layout)):
            _load_layer(network, dense_matrices[index], layer, arrays[_LAYER_ARRAY_TEMPLATES[index].format(layer)])


def _get_saved_unit_counts(network: Network) -> tuple[int, ...]:
    """Return each layer's saved columns. A single layer includes the column of the outcome that never occurs."""
    return (*network.hidden_sizes, network.outcome_count) if network.hidden_sizes else (network.outcome_count + 1,)


def _build_array_specs(network: Network) -> dict[str, ArraySpec]:
    specs = {
        _LAZY_DECAY_ARRAY: _LAZY_DECAY_SPEC,
        _STEP_COUNT_ARRAY: ArraySpec((1,), np.int64),
        _SKIPPED_STEPS_ARRAY: ArraySpec((network.cue_count,), np.int64),
    }
    unit_counts = _get_saved_unit_counts(network)
    for index in range(len(network.cue_parameters.get_used_matrices(network.lazy_decay))):
        specs[_CUE_ARRAYS[index]] = ArraySpec((network.cue_count, unit_counts[0]), network.dtype)
        for layer, unit_count in enumerate(unit_counts):
            shape = (network.layer_layout[layer, DENSE_INPUTS], unit_count)
            specs[_LAYER_ARRAY_TEMPLATES[index].format(layer)] = ArraySpec(shape, network.dtype)
    return specs


def _load_layer(network: Network, dense_matrix: HostMatrix, layer: int, saved_array: Floats) -> None:
    """Write `saved_array`, of shape (dense_input_count, saved unit count), to the layer's part of `dense_matrix`."""
    layer_view = network.get_layer_view(dense_matrix, layer)
    padded_array = np.zeros((len(layer_view), layer_view.shape[1] * VECTOR_WIDTH), network.dtype)
    _copy_with_padding(network, saved_array, padded_array)
    layer_view[:] = padded_array.reshape(layer_view.shape)


def _copy_with_padding(network: Network, saved_array: Floats, destination: Floats) -> None:
    """Copy `saved_array` to the first columns. Without hidden layers, the padding repeats its last column."""
    destination[:, : saved_array.shape[1]] = saved_array
    if not network.hidden_sizes:
        destination[:, saved_array.shape[1] :] = saved_array[:, -1:]
