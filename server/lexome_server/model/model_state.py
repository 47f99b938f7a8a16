"""The in-memory state of a model, and the operations that change it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lexome_protos.settings import Settings
from lexome_server.concurrency.read_write_lock import ReadWriteLock
from lexome_server.learners.batch import EventBatch, Hyperparameters, SequenceBatch
from lexome_server.learners.ndl.sharding.backend import Backend
from lexome_server.learners.spec import LearnerEnvironment
from lexome_server.model.cooccurrence_counts import CooccurrenceCounts
from lexome_server.model.labeled_batch import LabeledBatch, check_encoding_key
from lexome_server.model.learner_registry import get_learner_spec
from lexome_server.model.memory_accounting import MemoryAccountant, ReservationResizer
from lexome_server.model.producer_table import ProducerTable
from lexome_server.model.sequence_contexts import DefaultSequenceKey, SequenceContexts, StagedContexts
from lexome_server.model.vocabulary import Vocabulary
from lexome_server.numerics.sparse_batch import Floats, Indices, SparseBatch

_MAX_SCORE_CHUNK_ELEMENTS = 2**23
_MAX_SCORE_CHUNK_SIZE = 2048  # inputs


class EncodedEvents(NamedTuple):
    """Events whose labels are encoded as the model's ids."""

    cues: SparseBatch
    outcomes: SparseBatch
    new_cues: list[str]  # the labels that are not in the vocabulary yet, in the order of their ids
    new_outcomes: list[str]
    contexts: StagedContexts | None


@dataclass(frozen=True)
class StagedChange:
    """The result of `ModelState.stage_batch`. `learner_batch` is the learner's own StagedBatch."""

    learner_batch: Any
    events: EventBatch
    new_cues: list[str]
    new_outcomes: list[str]
    contexts: StagedContexts | None


class ModelCounters(NamedTuple):
    """The counters of a saved model. ModelState describes them."""

    events_seen: int
    revision: int
    overshoots: int
    largest_outcome_set: int


class ModelState:
    """Everything that a model has learned. Only its own methods assign its attributes.

    Readers hold `lock` for reading. The one writer holds it for writing around each change.

    Attributes:
        events_seen: The number of events learned.
        revision: The number of the latest change.
        overshoots: The number of events whose update overshot its target.
        largest_outcome_set: The largest number of outcomes in one event.
        lineage: An id that changes with each restore, and differs between successive models of one name.
        allowed_outcomes: The only outcomes that events may have, or empty if there is no restriction.
        counts: The co-occurrence counts, if the setting `keep_counts` is on.
        solved: An immutable state whose activations are this model's solved scores.
    """

    def __init__(
        self,
        settings: Settings,
        backend: Backend,
        resize_reservation: ReservationResizer = lambda size_bytes, timeout_seconds=0: None,
    ) -> None:
        """Create an empty state. Without `resize_reservation`, its memory is unlimited."""
        self.lock = ReadWriteLock()
        self.settings = settings
        self.memory_accountant = MemoryAccountant(self, settings, resize_reservation)
        environment = LearnerEnvironment(self.lock.write_lock, backend, self.memory_accountant.try_reserve_for_learner)
        self.learner = get_learner_spec(settings).create_learner(settings, environment)
        self.contexts = SequenceContexts(self.learner.context_size, settings.dtype)
        self.cues = Vocabulary()
        self.outcomes = Vocabulary()
        self.events_seen = 0
        self.revision = 0
        self.overshoots = 0
        self.largest_outcome_set = 0
        self.lineage = ""
        self.producers = ProducerTable({})
        self.allowed_outcomes = frozenset(settings.outcomes or ())
        self.counts = CooccurrenceCounts() if settings.keep_counts else None
        self.solved: ModelState | None = None
        self._cue_frequency_buffer = np.zeros(0, np.int64)  # has spare capacity for new cues
        self._backend = backend

    # Reading

    @property
    def cue_frequencies(self) -> Indices:
        """The number of events that had each cue, of shape (cue_count,)."""
        return self._cue_frequency_buffer[: len(self.cues)]

    @property
    def hyperparameters(self) -> Hyperparameters:
        settings = self.settings
        return Hyperparameters(
            betas=settings.betas,
            lambda_=settings.lambda_,
            eta_d=settings.eta_d,
            option=settings.option,
            eta=settings.rate,
            momentum=settings.momentum,
            decay=settings.decay,
        )

    def get_memory_bytes(self) -> int:
        """Return an upper bound on the model's memory, including its labels and solved scores."""
        return self.memory_accountant.get_total_bytes()

    def get_score_chunk_size(self, new_outcome_count: int = 0) -> int:
        """Return how many inputs to score at once, for the model's outcomes plus `new_outcome_count` others."""
        outcome_count = max(1, len(self.outcomes) + new_outcome_count)
        return max(1, min(_MAX_SCORE_CHUNK_SIZE, _MAX_SCORE_CHUNK_ELEMENTS // outcome_count))

    def split_into_chunks(self, input_count: int) -> list[tuple[int, int]]:
        """Return the (start, stop) ranges in which to score `input_count` inputs."""
        chunk_size = self.get_score_chunk_size()
        return [(start, min(start + chunk_size, input_count)) for start in range(0, input_count, chunk_size)]

    def read_outcome_block(self, matrix_name: str, outcome_range: range, input_count: int) -> Floats:
        """Return a copy of a matrix's rows, of shape (len(outcome_range), input_count). For the writer thread."""
        outcome_indices = np.arange(outcome_range.start, outcome_range.stop)
        return self.learner.read_block(matrix_name, outcome_indices, np.arange(input_count))

    # Learning

    def stage_batch(self, batch: LabeledBatch, default_sequence_key: DefaultSequenceKey) -> StagedChange:
        """Reserve memory for `batch` and compute its update, without changing anything that readers see.

        Raises:
            LearnerDivergenceError: An event would make the weights diverge.
            BatchTooLargeError: The caller must retry with fewer events, or after maintenance.
            ExhaustedError: The events do not fit in memory.
        """
        check_encoding_key(batch.encoding_key, self.settings)
        cues, new_cues = self.cues.encode_with_new_labels(batch.cues)
        labeled_outcomes = batch.outcomes.filter_labels(self.allowed_outcomes)
        outcomes, new_outcomes = self.outcomes.encode_with_new_labels(labeled_outcomes)
        contexts = self.contexts.stage_contexts(batch.sequences, self.settings.window, default_sequence_key)
        self.memory_accountant.reserve_for_events(EncodedEvents(cues, outcomes, new_cues, new_outcomes, contexts))
        alphas = self._compute_alphas(cues, partial(batch.cues.get_labels, batch.cues.rows.column_ids))
        events = EventBatch(cues, outcomes, alphas, contexts.sequences if contexts else None)
        learner_batch = self.learner.stage_batch(events, self.hyperparameters)
        return StagedChange(learner_batch, events, new_cues, new_outcomes, contexts)

    def commit_batch(self, staged: StagedChange) -> None:
        """Apply the most recent result of `stage_batch`. The caller holds the write lock."""
        self.add_labels(staged.new_cues, staged.new_outcomes)
        self._commit_events(staged.learner_batch, staged.events)
        self.finish_batch(staged.contexts, staged.learner_batch.overshoot_count)

    def replay_events(self, cues: SparseBatch, outcomes: SparseBatch, sequences: SequenceBatch | None) -> None:
        """Learn part of a logged batch, between `add_labels` and `finish_batch`.

        The events were acknowledged, so they are not checked for divergence.

        Raises:
            BatchTooLargeError: The caller must retry with fewer events, or after maintenance.
        """
        alphas = self._compute_alphas(cues, partial(self.cues.get_labels, cues.column_ids))
        events = EventBatch(cues, outcomes, alphas, sequences)
        self._commit_events(self.learner.stage_batch(events, self.hyperparameters, check_divergence=False), events)

    def add_labels(self, new_cues: list[str], new_outcomes: list[str]) -> None:
        """Append labels to the vocabularies."""
        self.cues.extend(new_cues)
        self.outcomes.extend(new_outcomes)
        if len(self.cues) > len(self._cue_frequency_buffer):
            self._cue_frequency_buffer = np.pad(self._cue_frequency_buffer, (0, len(self.cues)))

    def finish_batch(self, contexts: StagedContexts | None, overshoot_count: int) -> None:
        """Store the contexts and the overshoots of a batch whose events have been learned."""
        self.contexts.commit_contexts(contexts)
        self.overshoots += overshoot_count

    def merge_pending_counts(self) -> None:
        """Merge buffered events into `counts` if that is due. It needs no lock, since no query reads the counts."""
        if self.counts and self.counts.needs_merge:
            self.counts.merge_pending(len(self.cues), len(self.outcomes))

    def _compute_alphas(self, cues: SparseBatch, get_labels: Callable[[], list[str]]) -> Floats:
        """Return the learning rate of each of `cues.column_ids`. `get_labels` returns their labels."""
        default_rate = self.settings.rate
        cue_alphas = self.settings.cue_alphas
        if not cue_alphas:
            return np.full(len(cues.column_ids), default_rate)
        return np.array([cue_alphas.get(label, default_rate) for label in get_labels()], float)

    def _commit_events(self, learner_batch: Any, events: EventBatch) -> None:
        self.learner.commit_batch(learner_batch)
        cues = events.cues
        outcomes = events.outcomes
        self.cue_frequencies[cues.column_ids] += np.bincount(cues.local_indices)
        self.largest_outcome_set = int(outcomes.sum_by_row(outcomes.values > 0).max(initial=self.largest_outcome_set))
        self.events_seen += len(cues)
        if self.counts:
            self.counts.add_batch(cues, outcomes)

    # Other changes. The caller holds the write lock, unless the state has no readers yet.

    def replace_settings(self, settings: Settings) -> None:
        self.settings = settings
        self.memory_accountant.record_settings(settings)

    def advance_revision(self, revision: int) -> None:
        self.revision = revision

    def start_lineage(self, lineage: str, producers: ProducerTable) -> None:
        self.lineage = lineage
        self.producers = producers

    def create_solved_state(self, settings: Settings) -> "ModelState":
        """Return an empty state for `replace_solved`, whose memory is reserved in addition to this state's."""
        return ModelState(settings, self._backend, self.memory_accountant.reserve_additional)

    def replace_solved(self, solved: "ModelState | None") -> None:
        """Free the current solved scores, and replace them with `solved`."""
        if self.solved:
            self.solved.release_memory()
        self.solved = solved

    def release_memory(self) -> None:
        """Free the large arrays, even if references to the state remain. The state is unusable afterwards."""
        self.learner.release_memory()
        self.replace_solved(None)
        self.counts = None

    # Loading a saved model into an empty state

    def load_counters(self, counters: ModelCounters) -> None:
        self.events_seen = counters.events_seen
        self.revision = counters.revision
        self.overshoots = counters.overshoots
        self.largest_outcome_set = counters.largest_outcome_set

    def load_labels(self, cues: list[str], outcomes: list[str], cue_frequencies: Indices) -> None:
        """Fill the vocabularies. If the model's kind has fixed outcomes, events cannot add any to `outcomes`."""
        self.add_labels(cues, outcomes)
        self._cue_frequency_buffer = cue_frequencies
        if get_learner_spec(self.settings).get_fixed_outcomes(self.settings):
            self.allowed_outcomes = frozenset(outcomes)

    def load_counts(self, counts: CooccurrenceCounts) -> None:
        self.counts = counts
