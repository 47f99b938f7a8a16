"""The state of a layered network: its weights and their layout, its growth, and its forward pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lexome_server.learners.base import WriteLockFactory
from lexome_server.learners.batch import SequenceBatch
from lexome_server.learners.feedforward.forward_kernels import (
    CONTEXT_UNITS,
    DENSE_INPUTS,
    FIRST_ROW,
    LAYOUT_COLUMN_COUNT,
    PREVIOUS_UNITS,
    UNIT_COUNT,
    NetworkConfig,
    Workspace,
    compute_layer_activations,
)
from lexome_server.learners.feedforward.lazy_decay import (
    NO_DECAY,
    LazyDecay,
    ParameterArrays,
    apply_lazy_decay_to_all_rows,
    compute_decay_factors,
)
from lexome_server.learners.spec import LayerSpec
from lexome_server.numerics.growable_matrix import HostMatrix
from lexome_server.numerics.simd import VECTOR_WIDTH, round_up_to_vector_width
from lexome_server.numerics.sparse_batch import Floats, Indices, SparseBatch

_STEP_COUNTER_BYTES_PER_CUE = 16  # an int64, with as much spare capacity


class ParameterMatrices:
    """Weights and their velocities. Without momentum the velocities are never written, and use no physical memory."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.weights = HostMatrix(dtype)
        self.velocities = HostMatrix(dtype)

    def get_used_matrices(self, lazy_decay: LazyDecay) -> tuple[HostMatrix, ...]:
        """Return the weights, followed by the velocities if `lazy_decay` has momentum."""
        return (self.weights, self.velocities) if lazy_decay.momentum else (self.weights,)

    def to_arrays(self) -> ParameterArrays:
        return ParameterArrays(self.weights.data, self.velocities.data)

    def reserve_capacity(self, row_count: int, column_count: int) -> None:
        self.weights.reserve_capacity(row_count, column_count)
        self.velocities.reserve_capacity(row_count, column_count)


class _MatrixSizes(NamedTuple):
    output_width: int
    cue_column_capacity: int
    dense_row_count: int


class Network:
    """The committed state of a layered network. `forward_kernels.py` describes the memory layout.

    Without hidden layers, weights start at 0, and there is always a column after the last outcome. It learns as an
    outcome that never occurs, and new columns copy it. A late outcome therefore equals one that existed from the start.

    Attributes:
        hidden_sizes: The unit count of each hidden layer.
        layer_layout: The layout table. The output layer's UNIT_COUNT is 0: see `build_kernel_layout`.
        output_width: The output layer's columns, including the padding.
        step_count: The number of events learned.
        lazy_decay: The recurrence that applies to every cue since its element of `last_update_steps`.
        last_update_steps: For each cue, the step count up to which its row of `cue_parameters` is current.
    """

    def __init__(
        self, dtype: np.dtype[Any], write_lock: WriteLockFactory, config: NetworkConfig, layers: Sequence[LayerSpec]
    ) -> None:
        self.dtype = dtype
        self.config = config
        self.hidden_sizes = tuple(layer.unit_count for layer in layers if layer.unit_count is not None)
        self.context_size = sum(layer.context_size for layer in layers)
        self.layer_layout = _build_layer_layout(layers)
        self.cue_count = 0
        self.outcome_count = 0
        self.output_width = VECTOR_WIDTH
        self.largest_target = 0.0
        self.step_count = 0
        self.lazy_decay = NO_DECAY
        self.last_update_steps = np.zeros(0, np.int64)
        self.cue_parameters = ParameterMatrices(dtype)
        self.dense_parameters = ParameterMatrices(dtype)
        self._write_lock = write_lock
        self._recurrent_layer = next((index for index, layer in enumerate(layers) if layer.context_size), 0)
        self._max_dense_input_count = int(self.layer_layout[:, DENSE_INPUTS].max())

    # Layout

    @property
    def first_layer_width(self) -> int:
        """The columns of `cue_parameters` that are in use, including the padding."""
        return round_up_to_vector_width(self.hidden_sizes[0]) if self.hidden_sizes else self.output_width

    def build_kernel_layout(self) -> Indices:
        """Return a copy of `layer_layout` with the current size of the output layer."""
        layer_layout = self.layer_layout.copy()
        layer_layout[-1, UNIT_COUNT] = self.outcome_count if self.hidden_sizes else self.output_width
        return layer_layout

    def get_layer_view(self, dense_matrix: HostMatrix, layer: int) -> Floats:
        """Return the part of `dense_matrix` for `layer`, of shape (dense_input_count, vector_count, VECTOR_WIDTH)."""
        first_row, input_count = self.layer_layout[layer, [FIRST_ROW, DENSE_INPUTS]]
        vector_count = round_up_to_vector_width((*self.hidden_sizes, self.output_width)[layer]) // VECTOR_WIDTH
        rows = dense_matrix.data[first_row : first_row + vector_count * input_count]
        return rows.reshape(vector_count, input_count, VECTOR_WIDTH).transpose(1, 0, 2)

    # Lazy decay

    def count_skipped_steps(self, cue_indices: Indices | slice) -> Indices:
        """Return the number of events by which each cue's row is out of date."""
        return self.step_count - self.last_update_steps[cue_indices]

    def apply_pending_decay(self) -> None:
        """Make the rows of all cues current, so that `lazy_decay` can change. No score changes beyond rounding."""
        skipped_steps = self.count_skipped_steps(slice(self.cue_count))
        decay_factors = compute_decay_factors(self.lazy_decay, skipped_steps).astype(self.dtype)
        with self._write_lock():
            if self.lazy_decay != NO_DECAY:
                parameters = self.cue_parameters.to_arrays()
                apply_lazy_decay_to_all_rows(parameters, self.first_layer_width, decay_factors, self.lazy_decay)
            self.last_update_steps[:] = self.step_count

    # The forward pass

    def compute_activations(self, inputs: SparseBatch, layer: int, sequences: SequenceBatch | None) -> Floats:
        """Return the activations of `layer`, of shape (len(inputs), padded width). Any thread may call this."""
        decay_factors = compute_decay_factors(self.lazy_decay, self.count_skipped_steps(inputs.column_ids))
        weight_coefficients = (decay_factors[inputs.local_indices, 0] * inputs.values).astype(self.dtype)
        velocity_coefficients = weight_coefficients[:0]
        if self.lazy_decay.momentum:
            velocity_coefficients = (decay_factors[inputs.local_indices, 1] * inputs.values).astype(self.dtype)
        width = round_up_to_vector_width((*self.hidden_sizes, self.output_width)[layer])
        activations = np.zeros((len(inputs), width), self.dtype)
        compute_layer_activations(
            cue_parameters=self.cue_parameters.to_arrays(),
            dense_weights=self.dense_parameters.weights.data,
            layer_layout=self.build_kernel_layout(),
            config=self.config,
            indptr=inputs.indptr,
            cue_indices=inputs.get_column_indices().astype(np.uint32),
            weight_coefficients=weight_coefficients,
            velocity_coefficients=velocity_coefficients,
            workspace=self.create_workspace(sequences, len(inputs)),
            layer_count=1 + max(layer, self._recurrent_layer),  # the contexts must advance too
            output_layer=layer,
            out=activations,
        )
        return activations

    def create_workspace(self, sequences: SequenceBatch | None, event_count: int) -> Workspace:
        """Return the buffers for a pass. If `sequences` is None, every event starts from the initial context."""
        if sequences is None:
            contexts = np.zeros((1, self.context_size), self.dtype)
            sequences = SequenceBatch(np.zeros(event_count, np.int64), np.ones(event_count, bool), contexts)
        layer_count = len(self.layer_layout)
        max_width = round_up_to_vector_width(max([self.output_width, *self.hidden_sizes]))
        return Workspace(
            units=np.zeros((layer_count, max_width), self.dtype),
            dense_inputs=np.ones((layer_count, self._max_dense_input_count), self.dtype),
            sequence_indices=sequences.sequence_indices,
            reset_mask=sequences.reset_mask,
            contexts=sequences.contexts,
        )

    # Memory

    def reserve_capacity(self, cue_count: int, outcome_count: int) -> None:
        """Grow the matrices. No score changes."""
        sizes = self._compute_matrix_sizes(outcome_count)
        old_width = self.output_width
        cue_weights = self.cue_parameters.weights
        if cue_count <= cue_weights.row_count and sizes.output_width == old_width and cue_weights.column_capacity:
            return
        with self._write_lock():
            self.cue_parameters.reserve_capacity(cue_count, sizes.cue_column_capacity)
            self.dense_parameters.reserve_capacity(sizes.dense_row_count, VECTOR_WIDTH)
            step_capacity = len(self.last_update_steps)
            if cue_count > step_capacity:
                self.last_update_steps = np.pad(self.last_update_steps, (0, 2 * cue_count - step_capacity))
            self.output_width = sizes.output_width
            # An absent outcome's weights stay 0 unless it is logistic, and with hidden layers they start random.
            if self.output_width > old_width and self.config.has_logistic_outputs and not self.hidden_sizes:
                self._replicate_absent_outcome(old_width)

    def _replicate_absent_outcome(self, old_width: int) -> None:
        """Copy the last of the `old_width` columns, an outcome that has never occurred, to all new columns."""
        for matrix in self.cue_parameters.get_used_matrices(self.lazy_decay):
            cue_rows = matrix.data[: self.cue_count]
            cue_rows[:, old_width : self.output_width] = cue_rows[:, old_width - 1, None]
        for matrix in self.dense_parameters.get_used_matrices(self.lazy_decay):
            biases = matrix.active_rows.reshape(-1)
            biases[old_width:] = biases[old_width - 1]

    def _compute_matrix_sizes(self, outcome_count: int) -> _MatrixSizes:
        output_width = max(self.output_width, round_up_to_vector_width(outcome_count + 1))
        cue_column_capacity = self.cue_parameters.weights.column_capacity
        if self.hidden_sizes:
            cue_column_capacity = self.first_layer_width
        elif output_width > cue_column_capacity:
            cue_column_capacity = round_up_to_vector_width(outcome_count + outcome_count // 4 + 1)
        output_row_count = self.layer_layout[-1, DENSE_INPUTS] * output_width // VECTOR_WIDTH
        dense_row_count = int(self.layer_layout[-1, FIRST_ROW] + output_row_count)
        return _MatrixSizes(output_width, cue_column_capacity, dense_row_count)

    def estimate_memory_bytes(self, cue_count: int, outcome_count: int, with_momentum: bool) -> int:
        """Return an upper bound on the memory after growing to this size, including the trainer's staged copies."""
        sizes = self._compute_matrix_sizes(outcome_count)
        cue_count = max(cue_count, self.cue_count)
        weight_count = cue_count * sizes.cue_column_capacity + sizes.dense_row_count * VECTOR_WIDTH
        parameter_count = weight_count * (2 if with_momentum or self.lazy_decay.momentum else 1)
        return 2 * parameter_count * self.dtype.itemsize + _STEP_COUNTER_BYTES_PER_CUE * cue_count

    def release_memory(self) -> None:
        self.cue_parameters = ParameterMatrices(self.dtype)
        self.dense_parameters = ParameterMatrices(self.dtype)


def _build_layer_layout(layers: Sequence[LayerSpec]) -> Indices:
    layer_layout = np.zeros((len(layers), LAYOUT_COLUMN_COUNT), np.int64)
    first_row = 0
    previous_unit_count = 0
    for layout_row, layer in zip(layer_layout, layers, strict=True):
        unit_count = layer.unit_count or 0
        input_count = previous_unit_count + layer.context_size + layer.has_bias
        layout_row[FIRST_ROW] = first_row
        layout_row[DENSE_INPUTS] = input_count
        layout_row[PREVIOUS_UNITS] = previous_unit_count
        layout_row[CONTEXT_UNITS] = layer.context_size
        layout_row[UNIT_COUNT] = unit_count
        first_row += input_count * round_up_to_vector_width(unit_count) // VECTOR_WIDTH
        previous_unit_count = unit_count
    return layer_layout
