"""Preparing the input of a solve: its options, and its events as sparse matrices."""

import uuid
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lexome_protos.errors import InvalidInputError
from lexome_protos.settings import Settings
from lexome_server.learners.spec import WEIGHT_MATRIX
from lexome_server.model.cooccurrence_counts import count_label_pairs
from lexome_server.model.labeled_batch import LabeledBatch, LabeledRows, check_encoding_key
from lexome_server.model.vocabulary import Vocabulary
from lexome_server.numerics.sparse_batch import SparseBatch
from lexome_server.numerics.sparse_ops import CsrMatrix, stack_batches
from lexome_server.solver.least_squares import MAX_BLOCK_ELEMENTS, LeastSquaresProblem
from lexome_server.storage.checkpoint_contents import CheckpointContents, CheckpointMetadata
from lexome_server.storage.spool import Spool

_MAX_BUFFERED_ENTRIES = 2**22
_BYTES_PER_BUFFERED_ENTRY = 12  # an index and a value
INPUT_BUFFER_BYTES = _BYTES_PER_BUFFERED_ENTRY * _MAX_BUFFERED_ENTRIES  # for the events that are not yet spooled


@dataclass(frozen=True)
class SolverOptions:
    """The options of the message `SolveRequest`.

    Attributes:
        from_counts: Whether to fit the model's co-occurrence counts instead of uploaded events.
        equilibrium: Whether to solve for the equilibrium of W instead of for D.
        cutoff: The fraction of the largest eigenvalue below which eigenvalues are ignored. None selects the default.
        ridge: The constant that is added to each retained eigenvalue.
    """

    from_counts: bool
    equilibrium: bool
    cutoff: float | None
    ridge: float


class SolverInputBuilder:
    """Encodes the events to fit with the model's label ids, and spools them in chunks of matrices (C, T).

    New outcomes are fitted too. New cues have no weights, so only the equilibrium includes them.

    Attributes:
        event_count: The number of events to fit. This and the other attributes are final after `finish_input`.
        chunk_count: The number of spooled chunks, or 1 for co-occurrence counts.
        max_chunk_entries: The number of sparse entries in the largest chunk.
        pair_count: The number of label pairs in all events, which measures the cost of computing CᵀC and CᵀT.
        max_count_entries: An upper bound on the number of nonzero elements of CᵀT.
    """

    def __init__(
        self, model_contents: CheckpointContents, options: SolverOptions, spool: Spool[tuple[CsrMatrix, CsrMatrix]]
    ) -> None:
        self.event_count = 0
        self.chunk_count = 0
        self.max_chunk_entries = 0
        self.pair_count = 0
        self.max_count_entries = 0
        self._options = options
        self._spool = spool
        self._model_metadata = model_contents.metadata
        self._model_outcome_count = len(model_contents.outcomes)
        self._cues = Vocabulary(model_contents.cues)
        self._outcomes = Vocabulary(model_contents.outcomes)
        self._allowed_outcomes = frozenset(self._model_metadata.settings.outcomes or ())
        self._cue_frequencies = model_contents.cue_frequencies
        self._largest_outcome_set = self._model_metadata.largest_outcome_set
        self._cooccurrence_counts = np.zeros(0)  # of each outcome with any cue
        self._max_chunk_events = _MAX_BUFFERED_ENTRIES
        if self.build_problem().uses_w_as_basis:  # the solver then holds all activations of a chunk
            self._max_chunk_events = max(1, MAX_BLOCK_ELEMENTS // self._model_outcome_count)
        self._buffered_cues: list[SparseBatch] = []
        self._buffered_outcomes: list[SparseBatch] = []
        self._buffered_event_count = 0
        self._buffered_entry_count = 0

    def add_batch(self, batch: LabeledBatch) -> None:
        """Add events to fit.

        Raises:
            InvalidInputError: The options select the co-occurrence counts.
            AbortedError: `batch` was decoded for a model with other settings.
        """
        if self._options.from_counts and len(batch):
            raise InvalidInputError("specify events or from_counts, not both")
        check_encoding_key(batch.encoding_key, self._model_metadata.settings)
        start = 0
        while start < len(batch):
            events = batch.slice_events(start, start + self._max_chunk_events - self._buffered_event_count)
            self._buffer_events(events)
            if (
                self._buffered_event_count >= self._max_chunk_events
                or self._buffered_entry_count >= _MAX_BUFFERED_ENTRIES
            ):
                self._flush_buffer()
            start += len(events)

    def finish_input(self, stored_entry_counts: list[int]) -> None:
        """Spool the remaining events.

        Args:
            stored_entry_counts: The numbers of entries in the model's stored CᵀC and CᵀT, for `from_counts`.

        Raises:
            InvalidInputError: There are no events, or none that affects the fit.
        """
        if self._options.from_counts:
            self.event_count = self._model_metadata.events_seen
            self.chunk_count = 1
            self.max_chunk_entries = sum(stored_entry_counts)
            self.pair_count = self.max_chunk_entries
            self.max_count_entries = stored_entry_counts[1]
        elif self._buffered_event_count:
            self._flush_buffer()
        if not self.event_count:
            raise InvalidInputError("there are no events")
        if not self.max_count_entries:
            raise InvalidInputError("there is nothing to fit: no event has both an outcome and a cue with weights")

    def build_problem(self) -> LeastSquaresProblem:
        """Return the problem for the labels that have been added so far."""
        return LeastSquaresProblem(
            cue_count=len(self._cues),
            input_count=None if self._options.equilibrium else self._model_outcome_count,
            outcome_count=len(self._outcomes),
            dtype=self._model_metadata.settings.dtype,
            cutoff=self._options.cutoff,
            ridge=self._options.ridge,
        )

    def build_checkpoint_contents(self) -> CheckpointContents:
        """Return the contents of the result's file, which is a model without D whose W is the solved weights."""
        model_settings = self._model_metadata.settings
        metadata = CheckpointMetadata(
            settings=Settings(eta_d=0, dtype=model_settings.dtype, lambda_=model_settings.lambda_),
            events_seen=self._model_metadata.events_seen,
            revision=self._model_metadata.revision,
            lineage=uuid.uuid4().hex,
            largest_outcome_set=self._largest_outcome_set,
        )
        return CheckpointContents(
            metadata, self._cues.labels, self._outcomes.labels, self._cue_frequencies, [WEIGHT_MATRIX.name]
        )

    def _buffer_events(self, events: LabeledBatch) -> None:
        if self._options.equilibrium:
            cues = _encode_and_add_labels(self._cues, events.cues)
        else:
            cues, _ = self._cues.split_known_unknown(events.cues)
        outcomes = _encode_and_add_labels(self._outcomes, events.outcomes.filter_labels(self._allowed_outcomes))
        self._largest_outcome_set = int(outcomes.sum_by_row(outcomes.values > 0).max(initial=self._largest_outcome_set))
        self.pair_count += int(count_label_pairs(cues, outcomes).sum())
        self._buffered_cues.append(cues)
        self._buffered_outcomes.append(outcomes)
        self._buffered_event_count += len(events)
        self._buffered_entry_count += len(cues.local_indices) + len(outcomes.local_indices)

    def _flush_buffer(self) -> None:
        cue_count = len(self._cues)
        outcome_count = len(self._outcomes)
        cues = stack_batches(self._buffered_cues, cue_count)
        outcomes = stack_batches(self._buffered_outcomes, outcome_count)
        self._spool.add_item((cues, outcomes))
        self._cue_frequencies = _add_padded(self._cue_frequencies, np.bincount(cues.indices, minlength=cue_count))
        cue_counts_by_target = np.repeat(np.diff(cues.indptr), np.diff(outcomes.indptr))
        chunk_counts = np.bincount(outcomes.indices, cue_counts_by_target, outcome_count)
        self._cooccurrence_counts = _add_padded(self._cooccurrence_counts, chunk_counts)
        self.max_count_entries = int(self._cooccurrence_counts.clip(max=cue_count).sum())
        self.event_count += self._buffered_event_count
        self.chunk_count += 1
        self.max_chunk_entries = max(self.max_chunk_entries, self._buffered_entry_count)
        self._buffered_cues = []
        self._buffered_outcomes = []
        self._buffered_event_count = 0
        self._buffered_entry_count = 0


def _add_padded(shorter: NDArray[Any], longer: NDArray[Any]) -> NDArray[Any]:
    """Return the sum of two vectors, with `shorter` padded with zeros."""
    return np.asarray(longer + np.pad(shorter, (0, len(longer) - len(shorter))))


def _encode_and_add_labels(vocabulary: Vocabulary, labeled_rows: LabeledRows) -> SparseBatch:
    rows, new_labels = vocabulary.encode_with_new_labels(labeled_rows)
    vocabulary.extend(new_labels)
    return rows
