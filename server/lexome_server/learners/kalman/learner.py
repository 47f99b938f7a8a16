"""W as in `ndl/learner.py`, and D by the Kalman rule (recursive least squares). `reference.py` is the definition.

D is the state of a filter whose prior is the identity, and an event observes it with a noise variance of 1 / eta_d.
After any events, each with the eta_d that applied to it, D is therefore the exact minimizer of

    ‖D − I‖² + Σ eta_d ‖lambda t − a D‖²

With a constant eta_d, that is the usual filter that starts from P = eta_d I, or ridge regression with a penalty of
1 / eta_d. A change of eta_d reweights only the later events, and with eta_d = 0 they do not count. `rls_update.py` has
the arithmetic.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from lexome_server.learners.base import LearnerScoreType, MatrixBlocks, ModelLearner, WriteLockFactory
from lexome_server.learners.batch import EventBatch, Hyperparameters, SequenceBatch
from lexome_server.learners.divergence import LearnerDivergenceError
from lexome_server.learners.kalman.rls_update import BlockUpdate, RlsUpdate, SequentialUpdate, multiply_in_parallel
from lexome_server.learners.ndl.learner import NdlLearner
from lexome_server.learners.ndl.sharding.backend import Backend
from lexome_server.learners.ndl.staged_batch import NdlStagedBatch
from lexome_server.learners.ndl.weight_deltas import compute_weight_deltas
from lexome_server.numerics.growable_matrix import HostMatrix
from lexome_server.numerics.matrix_kernels import copy_transposed
from lexome_server.numerics.simd import VECTOR_WIDTH, round_up_to_vector_width
from lexome_server.numerics.sparse_batch import Floats, Indices, SparseBatch

_MAX_BLOCK_SIZE = 128  # events. More do not speed up the products, and the block's triangular systems become costly
_MIN_BLOCK_SIZE_LIMIT = 16  # a product with fewer rows is limited by memory bandwidth
_MIN_OUTCOMES_FOR_BLOCKS = 128  # with fewer, a block's triangular systems cost more than sequential updates
_MAX_SEQUENTIAL_BATCH_SIZE = 512
_MAX_COMMIT_MULTIPLICATIONS_WITH_QUERIES = 500_000_000  # about 10 ms, for which queries wait
_WORKSPACE_BYTES_PER_OUTCOME = 12 * 8 * _MAX_BLOCK_SIZE  # of a block update; a sequential update takes twice that


class KalmanLearner(ModelLearner[NdlStagedBatch]):
    """Learns W with an `NdlLearner`, and stores D and the covariance's square root L in the host's memory."""

    compute_weight_deltas = staticmethod(compute_weight_deltas)

    def __init__(
        self,
        dtype: str,
        write_lock: WriteLockFactory,
        backend: Backend,
        min_outcomes_for_blocks: int = _MIN_OUTCOMES_FOR_BLOCKS,
    ) -> None:
        """Create an empty learner. `backend` stores W, and must use the host's memory."""
        self.dtype = np.dtype(dtype)
        self._write_lock = write_lock
        self._min_outcomes_for_blocks = min_outcomes_for_blocks
        self._w_learner = NdlLearner(dtype, write_lock, backend)
        self._square_matrices = {"D": HostMatrix(self.dtype), "L": HostMatrix(self.dtype)}
        self._outcome_count = 0  # of W. All of them are inputs of D, even if D starts to learn later
        self._d_size = 0  # the rows and columns of D and L; 0 while both are the identity
        self._staged_activations: Floats = np.zeros((0, 0))  # each before the event's own update of W
        self._staged_update: RlsUpdate | None = None
        self._pending_covariance_update: RlsUpdate | None = None

    @property
    def largest_target(self) -> float:
        return self._w_learner.largest_target

    @property
    def reported_score_type(self) -> LearnerScoreType:
        return "prediction"

    @property
    def _uses_sequential_updates(self) -> bool:
        return self._d_size < self._min_outcomes_for_blocks

    # Learning

    def get_max_batch_size(self, queued_count: int, hyperparameters: Hyperparameters, has_recent_queries: bool) -> int:
        w_hyperparameters = replace(hyperparameters, eta_d=0)
        max_size = self._w_learner.get_max_batch_size(queued_count, w_hyperparameters, has_recent_queries)
        if not (hyperparameters.eta_d or self._d_size):
            return max_size
        if self._uses_sequential_updates and self._d_size:
            return min(max_size, _MAX_SEQUENTIAL_BATCH_SIZE)
        if has_recent_queries:
            commit_size = _MAX_COMMIT_MULTIPLICATIONS_WITH_QUERIES // max(1, self._d_size**2)
            max_size = min(max_size, max(_MIN_BLOCK_SIZE_LIMIT, commit_size))
        return min(max_size, _MAX_BLOCK_SIZE)

    def stage_batch(
        self, events: EventBatch, hyperparameters: Hyperparameters, check_divergence: bool = True
    ) -> NdlStagedBatch:
        self.flush_pending_updates()
        batch = self._w_learner.stage_batch(events, replace(hyperparameters, eta_d=0), check_divergence)
        self._staged_update = None
        self._outcome_count = max(self._outcome_count, events.outcomes.get_column_count())
        if hyperparameters.eta_d or self._d_size:
            self._reserve_capacity(self._outcome_count)
        if hyperparameters.eta_d:
            self._staged_activations = self._w_learner.compute_prequential_scores(batch, "activation")
            update_class = SequentialUpdate if self._uses_sequential_updates else BlockUpdate
            with np.errstate(over="ignore", invalid="ignore"):
                self._staged_update = update_class(
                    batch,
                    activations=self._staged_activations[:, : self._d_size],
                    padded_d=self._square_matrices["D"].data,
                    covariance_sqrt=self._get_square_matrix("L"),
                    eta_d=hyperparameters.eta_d,
                )
            # The filter never overshoots, but very large values can overflow.
            finite_mask = self._staged_update.finite_mask
            if check_divergence and not finite_mask.all():
                raise LearnerDivergenceError(int(finite_mask.argmin()), "D", np.inf, stable_eta_d=0)
        return batch

    def commit_batch(self, batch: NdlStagedBatch) -> None:
        self._w_learner.commit_batch(batch)
        if self._staged_update:
            self._staged_update.update_d(self._get_square_matrix("D"))
            self._pending_covariance_update = self._staged_update
            self._staged_update = None

    # Scoring

    def compute_scores(
        self, inputs: SparseBatch, score_type: LearnerScoreType, sequences: SequenceBatch | None = None
    ) -> Floats:
        activations = self._w_learner.compute_scores(inputs, "activation")
        return activations if score_type == "activation" else self._multiply_by_d(activations)

    def compute_prequential_scores(self, batch: NdlStagedBatch, score_type: LearnerScoreType) -> Floats:
        if self._staged_update is None:
            activations = self._w_learner.compute_prequential_scores(batch, "activation")
            return activations if score_type == "activation" else self._multiply_by_d(activations)
        scores = self._staged_activations.copy()
        if score_type == "prediction":
            with np.errstate(over="ignore", invalid="ignore"):
                scores[:, : self._d_size] = self._staged_update.compute_prequential_predictions()
        return scores

    def _multiply_by_d(self, scores: Floats) -> Floats:
        """Replace the activations in `scores` with the predictions, and return the array."""
        if self._d_size:
            scores[:, : self._d_size] = multiply_in_parallel(scores[:, : self._d_size], self._get_square_matrix("D"))
        return scores

    # Maintenance. No query reads L, so its update runs after the write lock is released.

    @property
    def pending_event_count(self) -> int:
        return len(self._pending_covariance_update.finite_mask) if self._pending_covariance_update else 0

    @property
    def needs_maintenance(self) -> bool:
        return self._pending_covariance_update is not None

    def run_maintenance_step(self) -> None:
        if self._pending_covariance_update:
            self._pending_covariance_update.update_covariance_sqrt(self._get_square_matrix("L"))
            self._pending_covariance_update = None

    # Memory

    def _get_square_matrix(self, matrix_name: str) -> Floats:
        """Return a view of "D" or "L" without the spare capacity."""
        return self._square_matrices[matrix_name].data[: self._d_size, : self._d_size]

    def _reserve_capacity(self, outcome_count: int) -> None:
        """Grow D and L. No score changes: for an outcome that has never been active, both are still the identity."""
        if outcome_count > self._d_size:
            new_diagonal = np.arange(self._d_size, outcome_count)
            column_capacity = self._get_column_capacity(outcome_count)
            with self._write_lock():
                for matrix in self._square_matrices.values():
                    matrix.reserve_capacity(outcome_count, column_capacity)
                    matrix.data[new_diagonal, new_diagonal] = 1
                self._d_size = outcome_count

    def _get_column_capacity(self, outcome_count: int) -> int:
        """Return the columns to allocate. An odd number of vectors distributes the rows over the cache's sets."""
        current_capacity = self._square_matrices["D"].column_capacity
        if outcome_count <= current_capacity:
            return current_capacity
        return round_up_to_vector_width(outcome_count + outcome_count // 8) | VECTOR_WIDTH

    def estimate_memory_bytes(
        self,
        cue_count: int = 0,
        outcome_count: int = 0,
        hyperparameters: Hyperparameters | None = None,
        matrix_names: Collection[str] = (),
    ) -> int:
        has_d = self._d_size or "D" in matrix_names or (hyperparameters and hyperparameters.eta_d)
        d_size = max(outcome_count, self._d_size) if has_d else 0
        matrix_bytes = 2 * d_size * self._get_column_capacity(d_size) * self.dtype.itemsize
        workspace_bytes = _WORKSPACE_BYTES_PER_OUTCOME * max(d_size, 2 * min(d_size, self._min_outcomes_for_blocks))
        return self._w_learner.estimate_memory_bytes(cue_count, outcome_count) + matrix_bytes + workspace_bytes

    def release_memory(self) -> None:
        self._w_learner.release_memory()
        self._square_matrices = {matrix_name: HostMatrix(self.dtype) for matrix_name in self._square_matrices}
        self._d_size = 0
        self._staged_activations = np.zeros((0, 0))
        self._staged_update = None
        self._pending_covariance_update = None

    # Saving and loading. Blocks are outcomes × inputs, as in the paper.

    def get_matrix_names(self) -> list[str]:
        return ["W", *self._square_matrices] if self._d_size else ["W"]

    def read_block(self, matrix_name: str, outcome_indices: Indices, input_indices: Indices) -> Floats:
        if matrix_name == "W":
            return self._w_learner.read_block(matrix_name, outcome_indices, input_indices)
        if not self._d_size:
            return np.equal.outer(outcome_indices, input_indices).astype(self.dtype)
        if matrix_name == "L":
            self.flush_pending_updates()
        block = np.empty((len(outcome_indices), len(input_indices)), self.dtype)
        matrix = self._square_matrices[matrix_name].data
        copy_transposed(matrix, input_indices, outcome_indices, block, into_matrix=False)
        return block

    def load_matrices(
        self, cue_count: int, outcome_count: int, matrix_names: list[str], largest_target: float, blocks: MatrixBlocks
    ) -> None:
        self._outcome_count = outcome_count
        if "D" in matrix_names:
            self._reserve_capacity(max(outcome_count, 1))
        self._w_learner.load_matrices(cue_count, outcome_count, ["W"], largest_target, self._load_square_blocks(blocks))

    def _load_square_blocks(self, blocks: MatrixBlocks) -> Iterator[tuple[str, range, Floats]]:
        """Load the blocks of D and L as they are read, and yield the blocks of W."""
        for matrix_name, outcomes, block in blocks:
            if matrix_name == "W":
                yield matrix_name, outcomes, block
            elif matrix_name in self._square_matrices:
                self._get_square_matrix(matrix_name)[: block.shape[1], outcomes.start : outcomes.stop] = block.T
