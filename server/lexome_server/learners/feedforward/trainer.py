"""Staging and committing batches of a layered network.

Staging learns on copies: of the rows of the batch's cues, and of all dense weights. The commit installs the copies.
"""

from dataclasses import dataclass

import numpy as np

from lexome_server.concurrency.parallel import MIN_PARALLEL_ELEMENTS, parallel_map
from lexome_server.learners.batch import EventBatch, Hyperparameters
from lexome_server.learners.divergence import MAX_STABLE_EFFECTIVE_RATE
from lexome_server.learners.feedforward.divergence_check import SquaredNorms, check_updates
from lexome_server.learners.feedforward.lazy_decay import (
    NO_DECAY,
    LazyDecay,
    advance_update_steps,
    compute_decay_factors,
)
from lexome_server.learners.feedforward.network import Network, ParameterMatrices
from lexome_server.learners.feedforward.training_kernels import (
    TrainingBatch,
    copy_staged_vectors,
    train_multilayer,
    train_single_layer,
)
from lexome_server.learners.feedforward.update_kernels import SgdStep
from lexome_server.numerics.simd import VECTOR_WIDTH
from lexome_server.numerics.sparse_batch import Floats, Indices

_MAX_BATCH_ACTIVATION_ELEMENTS = 2**22
_MAX_BATCH_ACTIVATION_ELEMENTS_WITH_QUERIES = 2**19  # queries wait while the commit copies the batch's rows
_MAX_BATCH_DENSE_ELEMENTS = 2**27  # events × dense weights, which takes some tens of milliseconds
_MIN_BATCH_SIZE_LIMIT = 16  # this many events amortize the copy of the dense weights
_MIN_ELEMENTS_PER_TASK = MIN_PARALLEL_ELEMENTS // 8  # amortizes a kernel call, and still balances the threads


@dataclass(frozen=True)
class FeedforwardStagedBatch:
    """The part of a staged batch that is not in the trainer's matrices."""

    events: EventBatch
    overshoot_count: int
    lazy_decay: LazyDecay
    last_update_steps: Indices  # for each of `events.cues.column_ids`
    activations: Floats  # (event_count, output_width), each before the event's own update


class Trainer:
    """Learns batches for `network`, on staged matrices that it reuses."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._staged_cue_parameters = ParameterMatrices(network.dtype)
        self._staged_dense_parameters = ParameterMatrices(network.dtype)

    def get_max_batch_size(self, has_recent_queries: bool) -> int:
        network = self._network
        max_elements = _MAX_BATCH_ACTIVATION_ELEMENTS
        if has_recent_queries:
            max_elements = _MAX_BATCH_ACTIVATION_ELEMENTS_WITH_QUERIES
        dense_weight_count = max(1, network.dense_parameters.weights.row_count * VECTOR_WIDTH)
        max_size = min(max_elements // network.output_width, _MAX_BATCH_DENSE_ELEMENTS // dense_weight_count)
        return max(_MIN_BATCH_SIZE_LIMIT, max_size)

    def stage_batch(
        self, events: EventBatch, hyperparameters: Hyperparameters, check_divergence: bool
    ) -> FeedforwardStagedBatch:
        """Learn `events` on the staged matrices. See `Learner.stage_batch`."""
        network = self._network
        cue_ids = events.cues.column_ids
        lazy_decay = LazyDecay(float(hyperparameters.momentum), float(hyperparameters.eta * hyperparameters.decay))
        network.reserve_capacity(*self._count_labels_after(events))
        if lazy_decay != network.lazy_decay:
            network.apply_pending_decay()
        self._prepare_staged_matrices(len(cue_ids), lazy_decay)
        is_known_cue = cue_ids < network.cue_count
        last_update_steps = np.where(is_known_cue, network.last_update_steps[cue_ids], network.step_count)
        training_batch = self._build_training_batch(events, lazy_decay, last_update_steps)
        first_step = SgdStep(float(hyperparameters.eta), lazy_decay.momentum, lazy_decay.shrinkage, network.step_count)
        if network.hidden_sizes:
            squared_norms = self._train_multilayer(events, training_batch, first_step, lazy_decay)
        else:
            squared_norms = self._train_single_layer(events, training_batch, first_step)

        has_linear_errors = not (network.config.has_logistic_outputs or network.config.is_hebbian)
        if check_divergence:
            check_updates(
                squared_norms,
                hyperparameters,
                has_linear_errors=has_linear_errors,
                activations=training_batch.activations_out,
                targets=events.outcomes,
                # Random weights produce activations of about 1 before any target has been learned.
                largest_target=max(network.largest_target, 1 if network.hidden_sizes else 0),
            )
        overshoot_count = 0
        if has_linear_errors:
            effective_rates = hyperparameters.eta * squared_norms.output_layer_inputs
            overshoot_count = int(np.count_nonzero(effective_rates > MAX_STABLE_EFFECTIVE_RATE))
        return FeedforwardStagedBatch(
            events, overshoot_count, lazy_decay, last_update_steps, training_batch.activations_out
        )

    def commit_batch(self, batch: FeedforwardStagedBatch) -> None:
        """Install the staged matrices. The caller holds the write lock."""
        network = self._network
        cue_ids = batch.events.cues.column_ids
        dense = network.dense_parameters
        staged_dense = self._staged_dense_parameters
        if network.lazy_decay.momentum and not batch.lazy_decay.momentum:
            network.cue_parameters.velocities.active_rows[:] = 0
            dense.velocities.active_rows[:] = 0
        parallel_map(
            lambda vector_index: self._copy_cue_vectors(cue_ids, batch.lazy_decay, vector_index, into_network=True),
            range(network.first_layer_width // VECTOR_WIDTH),
            4 * len(cue_ids) * network.first_layer_width,
        )
        dense.weights, staged_dense.weights = staged_dense.weights, dense.weights
        if batch.lazy_decay.momentum:
            dense.velocities, staged_dense.velocities = staged_dense.velocities, dense.velocities
        network.lazy_decay = batch.lazy_decay
        network.last_update_steps[cue_ids] = batch.last_update_steps
        network.cue_count, network.outcome_count = self._count_labels_after(batch.events)
        network.step_count += len(batch.activations)
        network.largest_target = float(np.abs(batch.events.outcomes.values).max(initial=network.largest_target))

    def release_memory(self) -> None:
        self._staged_cue_parameters = ParameterMatrices(self._network.dtype)
        self._staged_dense_parameters = ParameterMatrices(self._network.dtype)

    def _count_labels_after(self, events: EventBatch) -> tuple[int, int]:
        """Return the cue count and the outcome count after learning `events`."""
        cue_count = int(events.cues.column_ids.max(initial=self._network.cue_count - 1)) + 1
        outcome_count = int(events.outcomes.column_ids.max(initial=self._network.outcome_count - 1)) + 1
        return cue_count, outcome_count

    def _prepare_staged_matrices(self, batch_cue_count: int, lazy_decay: LazyDecay) -> None:
        """Reserve the staged cue rows, and copy the dense parameters."""
        network = self._network
        for staged_matrix in self._staged_cue_parameters.get_used_matrices(lazy_decay):
            staged_matrix.reserve_capacity(batch_cue_count * network.first_layer_width // VECTOR_WIDTH, VECTOR_WIDTH)
        dense_matrices = network.dense_parameters.get_used_matrices(lazy_decay)
        staged_matrices = self._staged_dense_parameters.get_used_matrices(lazy_decay)
        for matrix, staged_matrix in zip(dense_matrices, staged_matrices, strict=True):
            staged_matrix.reserve_capacity(matrix.row_count, VECTOR_WIDTH)
            staged_matrix.active_rows[:] = matrix.active_rows

    def _build_training_batch(
        self, events: EventBatch, lazy_decay: LazyDecay, last_update_steps: Indices
    ) -> TrainingBatch:
        """Convert `events` for the kernels, and advance `last_update_steps` to the end of the batch."""
        network = self._network
        cues = events.cues
        decay_factors = np.empty((0, 4), network.dtype)
        if lazy_decay != NO_DECAY:
            skipped_steps = advance_update_steps(last_update_steps, cues.indptr, cues.local_indices, network.step_count)
            decay_factors = compute_decay_factors(lazy_decay, skipped_steps).astype(network.dtype)
        return TrainingBatch(
            cue_indptr=cues.indptr,
            local_cue_indices=cues.local_indices,
            cue_values=cues.values.astype(network.dtype),
            cue_ids=cues.column_ids,
            target_indptr=events.outcomes.indptr,
            outcome_indices=events.outcomes.get_column_indices(),
            target_values=events.outcomes.values,
            decay_factors=decay_factors,
            activations_out=np.empty((len(cues), network.output_width), network.dtype),
        )

    def _train_single_layer(self, events: EventBatch, batch: TrainingBatch, first_step: SgdStep) -> SquaredNorms:
        network = self._network
        vector_count = network.output_width // VECTOR_WIDTH
        elements_per_vector = len(batch.cue_values) * VECTOR_WIDTH
        vectors_per_task = max(1, _MIN_ELEMENTS_PER_TASK // max(1, elements_per_vector))
        squared_deltas_by_vector = np.empty((vector_count, len(events.cues)))

        def train_vectors(vector_start: int) -> None:
            train_single_layer(
                cue_parameters=network.cue_parameters.to_arrays(),
                staged_parameters=self._staged_cue_parameters.to_arrays(),
                biases=self._staged_dense_parameters.to_arrays(),
                config=network.config,
                batch=batch,
                first_step=first_step,
                vector_start=vector_start,
                vector_stop=min(vector_start + vectors_per_task, vector_count),
                squared_deltas_out=squared_deltas_by_vector,
            )

        parallel_map(train_vectors, range(0, vector_count, vectors_per_task), vector_count * elements_per_vector)
        squared_cue_norms = events.cues.compute_squared_norms()
        squared_deltas = squared_deltas_by_vector.sum(axis=0)
        return SquaredNorms(squared_cue_norms, squared_deltas, gradients=(1 + squared_cue_norms) * squared_deltas)

    def _train_multilayer(
        self, events: EventBatch, batch: TrainingBatch, first_step: SgdStep, lazy_decay: LazyDecay
    ) -> SquaredNorms:
        network = self._network
        for vector_index in range(network.first_layer_width // VECTOR_WIDTH):
            self._copy_cue_vectors(batch.cue_ids, lazy_decay, vector_index, into_network=False)
        squared_inputs, squared_output_deltas, squared_hidden_deltas = train_multilayer(
            staged_parameters=self._staged_cue_parameters.to_arrays(),
            dense_parameters=self._staged_dense_parameters.to_arrays(),
            layer_layout=network.build_kernel_layout(),
            config=network.config,
            batch=batch,
            first_step=first_step,
            new_cue_mask=events.cues.find_first_occurrences(network.cue_count),
            workspace=network.create_workspace(events.sequences, len(events.cues)),
        )
        squared_gradients = squared_output_deltas + (1 + events.cues.compute_squared_norms()) * squared_hidden_deltas
        return SquaredNorms(squared_inputs, squared_output_deltas, squared_gradients)

    def _copy_cue_vectors(self, cue_ids: Indices, lazy_decay: LazyDecay, vector_index: int, into_network: bool) -> None:
        """Copy one vector of each cue's parameters to the staged matrices, or the reverse if `into_network` is true."""
        parameters = self._network.cue_parameters
        staged = self._staged_cue_parameters
        copy_staged_vectors(parameters.weights.data, cue_ids, vector_index, staged.weights.data, into_network)
        if lazy_decay.momentum:
            copy_staged_vectors(parameters.velocities.data, cue_ids, vector_index, staged.velocities.data, into_network)
