"""The protocols through which a model uses its learner.

A learner has arrays and no labels. Cues and outcomes are indexed in the order in which they were first learned.

One writer thread calls all methods. Any number of reader threads may call `compute_scores` and
`compute_hidden_activations` concurrently while they hold the model's read lock. The writer holds the write lock during
`commit_batch`, and the learner acquires it through its `WriteLockFactory` for every other change that readers can see.

Properties and `get_*` methods have no side effects. A learner subclasses `ModelLearner` to inherit the defaults.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from lexome_server.learners.batch import EventBatch, Hyperparameters, SequenceBatch
from lexome_server.numerics import ranking
from lexome_server.numerics.sparse_batch import Floats, Indices, SparseBatch

LearnerScoreType = Literal["activation", "prediction"]
# Each item is a matrix name, a range of outcomes, and their block of shape (len(outcomes), input_count).
MatrixBlocks = Iterable[tuple[str, range, Floats]]
StateArrays = dict[str, NDArray[Any]]
WriteLockFactory = Callable[[], AbstractContextManager[object]]
# Resizes the learner's memory reservation to a total in bytes, and returns whether that succeeded. It may checkpoint
# and evict other models on the calling thread.
MemoryReserver = Callable[[int], bool]

# Input indices of `read_block`. Context unit j has the index FIRST_CONTEXT_INPUT_INDEX - j.
BIAS_INPUT_INDEX = -1
FIRST_CONTEXT_INPUT_INDEX = -2


class BatchTooLargeError(Exception):
    """The batch's contents lowered the batch size limit, possibly to 0. Call `get_max_batch_size` again."""


class StagedBatch(Protocol):
    """The result of `stage_batch`. Its other attributes are private to the learner."""

    @property
    def overshoot_count(self) -> int:
        """The number of events whose update overshoots its target."""


StagedBatchT = TypeVar("StagedBatchT", bound=StagedBatch)


class Learner(Protocol[StagedBatchT]):
    """Learning, scoring and memory accounting."""

    # Whether the matrices count against the backend's memory, which may be a GPU's or a cluster's, or the host's.
    uses_backend_memory: ClassVar[bool] = False

    @property
    def largest_target(self) -> float:
        """The largest absolute target value learned so far, which scales the divergence check."""

    @property
    def context_size(self) -> int:
        """The number of context units, which carry over from one event of a sequence to the next."""
        return 0

    @property
    def reported_score_type(self) -> LearnerScoreType | None:
        """The score type whose error is reported during learning, if staging computes one at little cost."""
        return None

    def get_max_batch_size(self, queued_count: int, hyperparameters: Hyperparameters, has_recent_queries: bool) -> int:
        """Return how many of `queued_count` events `stage_batch` accepts.

        0 means that `run_maintenance_step` must run first. `has_recent_queries` lowers the limit, to shorten the time
        for which `commit_batch` blocks readers.
        """

    def stage_batch(
        self, events: EventBatch, hyperparameters: Hyperparameters, check_divergence: bool = True
    ) -> StagedBatchT:
        """Compute the update for `events` without changing any score.

        Raises:
            LearnerDivergenceError: `check_divergence` is true, and an event would make the weights diverge.
            BatchTooLargeError: The caller must retry with fewer events, or after maintenance.
        """

    def commit_batch(self, batch: StagedBatchT) -> None:
        """Apply `batch`, which must be the most recently staged one. The caller holds the write lock."""

    def compute_scores(
        self, inputs: SparseBatch, score_type: LearnerScoreType, sequences: SequenceBatch | None = None
    ) -> Floats:
        """Score `inputs`, all of whose cues must have been staged before.

        A learner with deferred events also calls its own `request_materialization`, because scores are far slower
        without W. That only sets a flag: the writer thread does the work later.

        Returns:
            Shape (len(inputs), width), where width is at least the number of outcomes.
        """

    def compute_prequential_scores(self, batch: StagedBatchT, score_type: LearnerScoreType) -> Floats:
        """Score each event of the most recently staged `batch` with the weights just before its own update.

        A cue does not contribute to the event in which it first occurs. A learner with deferred events may
        materialize W before it returns.

        Returns:
            Shape (event_count, width), as for `compute_scores`.
        """

    def get_max_prequential_batch_size(self, score_type: LearnerScoreType) -> int | None:
        """Return the largest batch that `compute_prequential_scores` supports, or None if there is no limit."""
        return None

    def compute_squared_errors(
        self, inputs: SparseBatch, scores: Floats, outcome_counts: Indices, targets: SparseBatch
    ) -> Floats:
        """Return the squared error of each input.

        Only `scores[i, : outcome_counts[i]]` is valid. A target for any other outcome is compared with the score 0.
        """
        target_columns = targets.get_column_indices()
        return ranking.compute_squared_errors(scores, outcome_counts, targets.indptr, target_columns, targets.values)

    def compute_hidden_activations(
        self, inputs: SparseBatch, layer: int, sequences: SequenceBatch | None = None
    ) -> Floats:
        """Return the activations of the hidden layer `layer`, of shape (len(inputs), unit_count).

        Raises:
            IndexError: There is no such layer.
        """
        raise IndexError(f"the learner has no hidden layer {layer}")

    @staticmethod
    def compute_weight_deltas(
        events: EventBatch,
        hyperparameters: Hyperparameters,
        activations: Floats,
        outcome_indices: Indices,
        event_counts: Indices,
    ) -> Floats:
        """Return the changes to W within a staged batch, as `ndl.weight_deltas.compute_weight_deltas` specifies.

        Raises:
            TypeError: The learner's spec does not declare `Capability.WEIGHT_DELTAS`.
        """
        raise TypeError("the learner cannot compute the weights between the events of a batch")

    def estimate_memory_bytes(
        self,
        cue_count: int = 0,
        outcome_count: int = 0,
        hyperparameters: Hyperparameters | None = None,
        matrix_names: Collection[str] = (),
    ) -> int:
        """Return an upper bound on the learner's memory.

        Without arguments, the bound is for the current state. Otherwise it is for the state after growing to
        `cue_count` and `outcome_count`, learning with `hyperparameters`, and loading the matrices `matrix_names`.
        """

    def release_memory(self) -> None:
        """Free the matrices, even if references to the learner remain. The learner is unusable afterwards."""


class SupportsMaintenance(Protocol):
    """Deferred work, which changes no score beyond rounding. The defaults are for a learner that defers nothing.

    The writer thread calls `schedule_maintenance`, and then `run_maintenance_step` while `needs_maintenance` is true.
    It may stage and commit batches between any two steps.
    """

    @property
    def pending_event_count(self) -> int:
        """The number of committed events whose maintenance can wait for an idle period."""
        return 0

    @property
    def needs_maintenance(self) -> bool:
        """Whether `run_maintenance_step` is due without waiting for an idle period."""
        return False

    def schedule_maintenance(self) -> None:
        """Make optional work due if it is worthwhile and its memory can be reserved. This may evict other models."""
        return

    def run_maintenance_step(self) -> None:
        """Run one step of maintenance, if there is any. After an exception, the learner must be discarded."""
        return

    def flush_pending_updates(self) -> None:
        """Complete all deferred work, so that the matrices and state arrays are the learner's entire state."""
        while self.pending_event_count or self.needs_maintenance:
            self.run_maintenance_step()

    def request_materialization(self) -> None:
        """Stop deferring events, and make the computation of W from the deferred ones due. Thread-safe."""
        return

    def get_materialization_progress(self) -> float:
        """Return the completed fraction of that computation. It is 1 only if no event is deferred. Thread-safe."""
        return 1.0


class SupportsStateIO(Protocol):
    """Saving and loading, on the writer thread.

    After `flush_pending_updates`, the state consists of the matrices, the state arrays and `largest_target`.
    """

    def get_matrix_names(self) -> list[str]:
        """Return the names of the matrices that have a row for each outcome, and are saved in blocks."""

    def get_state_arrays(self) -> StateArrays:
        """Return the state that is not in the matrices. The keys are names in the checkpoint file."""
        return {}

    def read_block(self, matrix_name: str, outcome_indices: Indices, input_indices: Indices) -> Floats:
        """Return a copy of a submatrix, after completing any deferred work that it depends on.

        Args:
            matrix_name: "W" is the weights from the cues, and "W1" is the weights into layer 1.
            outcome_indices: The outcomes, or the units of a hidden layer.
            input_indices: The inputs. Negative indices are the bias and the context units: see BIAS_INPUT_INDEX.

        Returns:
            Shape (len(outcome_indices), len(input_indices)).
        """

    def load_matrices(
        self, cue_count: int, outcome_count: int, matrix_names: list[str], largest_target: float, blocks: MatrixBlocks
    ) -> None:
        """Initialize a new learner, which has no readers yet. W alone suffices if it can be the entire model.

        Raises:
            ValueError: The learner cannot be built from these matrices.
        """

    def load_state_arrays(self, arrays: StateArrays) -> None:
        """Load the untrusted result of `get_state_arrays`, directly after `load_matrices`.

        Raises:
            ValueError: An array is missing, unexpected or invalid.
        """
        validate_state_arrays(arrays, {})


class ModelLearner(Learner[StagedBatchT], SupportsMaintenance, SupportsStateIO, Protocol[StagedBatchT]):
    """Everything that a model requires of its learner."""


class ArraySpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: DTypeLike


def validate_state_arrays(arrays: StateArrays, expected_specs: Mapping[str, ArraySpec]) -> None:
    """Raise ValueError unless `arrays` has exactly the names, shapes and dtypes of `expected_specs`."""
    for name in sorted(arrays.keys() | expected_specs.keys()):
        if name not in arrays:
            raise ValueError(f"array {name!r} is missing")
        if name not in expected_specs:
            raise ValueError(f"array {name!r:.80} is not valid for the model's kind and settings")
        array = arrays[name]
        expected = expected_specs[name]
        if array.shape != expected.shape or array.dtype != expected.dtype:
            raise ValueError(
                f"array {name!r} must have shape {tuple(map(int, expected.shape))} and dtype "
                f"{np.dtype(expected.dtype)}, got {array.shape} and {array.dtype}"
            )
