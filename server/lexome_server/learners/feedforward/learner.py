"""A layered network that learns by the generalized delta rule, or by Hebb's rule.

Each event is a forward pass, followed by this update of the weight from an input x to a unit with the error signal δ:

    v = momentum v + eta (x δ − decay w)        w += v

An output unit's δ is t − y, times y (1 − y) for a logistic unit under the squared loss; under Hebb's rule it is t. A
hidden unit's δ is h (1 − h) Σ w δ, summed over the next layer. A context is a layer's activations at the previous event
of the same sequence, and no error is propagated through it.

Momentum and decay change a cue's weights while the cue is absent. That change has a closed form (`lazy_decay.py`), so
a row is updated only when its cue occurs again, and an event costs nothing for absent cues.

`network.py` has the state and the forward pass, `trainer.py` learns, and `state_io.py` saves and loads.
"""

from collections.abc import Collection, Sequence

import numpy as np

from lexome_server.learners.base import LearnerScoreType, MatrixBlocks, ModelLearner, StateArrays, WriteLockFactory
from lexome_server.learners.batch import EventBatch, Hyperparameters, SequenceBatch
from lexome_server.learners.feedforward import state_io
from lexome_server.learners.feedforward.forward_kernels import NetworkConfig
from lexome_server.learners.feedforward.network import Network
from lexome_server.learners.feedforward.trainer import FeedforwardStagedBatch, Trainer
from lexome_server.learners.spec import LayerSpec
from lexome_server.numerics.sparse_batch import Floats, Indices, SparseBatch


class FeedforwardLearner(ModelLearner[FeedforwardStagedBatch]):
    """The learner of the kinds delta, hebb, backprop and srn. Its activations and predictions are the same."""

    def __init__(
        self, dtype: str, write_lock: WriteLockFactory, config: NetworkConfig, layers: Sequence[LayerSpec]
    ) -> None:
        self._network = Network(np.dtype(dtype), write_lock, config, layers)
        self._trainer = Trainer(self._network)
        self._is_loaded_from_w = False

    @property
    def cue_count(self) -> int:
        return self._network.cue_count

    @property
    def largest_target(self) -> float:
        return self._network.largest_target

    @property
    def context_size(self) -> int:
        return self._network.context_size

    @property
    def reported_score_type(self) -> LearnerScoreType:
        return "activation"

    # Learning

    def get_max_batch_size(self, queued_count: int, hyperparameters: Hyperparameters, has_recent_queries: bool) -> int:
        return min(queued_count, self._trainer.get_max_batch_size(has_recent_queries))

    def stage_batch(
        self, events: EventBatch, hyperparameters: Hyperparameters, check_divergence: bool = True
    ) -> FeedforwardStagedBatch:
        return self._trainer.stage_batch(events, hyperparameters, check_divergence)

    def commit_batch(self, batch: FeedforwardStagedBatch) -> None:
        self._trainer.commit_batch(batch)

    # Scoring

    def compute_scores(
        self, inputs: SparseBatch, score_type: LearnerScoreType, sequences: SequenceBatch | None = None
    ) -> Floats:
        return self._network.compute_activations(inputs, len(self._network.hidden_sizes), sequences)

    def compute_hidden_activations(
        self, inputs: SparseBatch, layer: int, sequences: SequenceBatch | None = None
    ) -> Floats:
        unit_count = self._network.hidden_sizes[layer]
        return self._network.compute_activations(inputs, layer, sequences)[:, :unit_count]

    def compute_prequential_scores(self, batch: FeedforwardStagedBatch, score_type: LearnerScoreType) -> Floats:
        return batch.activations

    # Memory

    def estimate_memory_bytes(
        self,
        cue_count: int = 0,
        outcome_count: int = 0,
        hyperparameters: Hyperparameters | None = None,
        matrix_names: Collection[str] = (),
    ) -> int:
        with_momentum = bool(hyperparameters and hyperparameters.momentum)
        return self._network.estimate_memory_bytes(cue_count, outcome_count, with_momentum)

    def release_memory(self) -> None:
        self._network.release_memory()
        self._trainer.release_memory()

    # Saving and loading

    def get_matrix_names(self) -> list[str]:
        return state_io.get_matrix_names(self._network)

    def get_state_arrays(self) -> StateArrays:
        return state_io.get_state_arrays(self._network)

    def read_block(self, matrix_name: str, outcome_indices: Indices, input_indices: Indices) -> Floats:
        layer = int(matrix_name.removeprefix("W") or 0)
        return state_io.read_layer_block(self._network, layer, outcome_indices, input_indices)

    def load_matrices(
        self, cue_count: int, outcome_count: int, matrix_names: list[str], largest_target: float, blocks: MatrixBlocks
    ) -> None:
        state_io.load_matrices(self._network, cue_count, outcome_count, matrix_names, blocks)
        self._network.largest_target = largest_target
        self._is_loaded_from_w = bool(matrix_names)

    def load_state_arrays(self, arrays: StateArrays) -> None:
        if self._is_loaded_from_w:  # W was imported, or is the network's entire saved state
            state_io.initialize_dense_parameters(self._network, arrays)
        else:
            state_io.load_state_arrays(self._network, arrays)
