"""The encoding of each type of change as a record of the event log. The keys and the order of the arrays are stored."""

import uuid
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lexome_protos.settings import Settings
from lexome_server.learners.batch import SequenceBatch
from lexome_server.model.model_state import EncodedEvents, StagedChange
from lexome_server.model.producer_table import IdempotencyKey, ProducerProgress, ProducerTable
from lexome_server.model.sequence_contexts import SequenceContexts, StagedContexts
from lexome_server.numerics.sparse_batch import SparseBatch
from lexome_server.storage.checkpoint_file import FORMAT_VERSION
from lexome_server.storage.event_log import LogRecord
from lexome_server.storage.sequence_names import migrate_sequence_keys

# The keys of a record's metadata.
TYPE_KEY = "kind"
LINEAGE_KEY = "lineage"
SNAPSHOT_DIGEST_KEY = "digest"
SOLUTION_DIGEST_KEY = "solution"
SETTINGS_KEY = "settings"
OVERSHOOT_COUNT_KEY = "overshoots"
_PRODUCERS_KEY = "producers"
_AUTHOR_KEY = "by"
_NEW_CUES_KEY = "cues"
_NEW_OUTCOMES_KEY = "outcomes"
_SEQUENCES_KEY = "sequences"
_FORMAT_KEY = "format"

# The arrays of a LEARN record.
_CUE_ARRAYS = slice(0, 4)
_OUTCOME_ARRAYS = slice(4, 8)
_SEQUENCE_ARRAYS = slice(8, 11)


class RecordType(StrEnum):
    START = "start"
    CONFIGURE = "configure"
    LEARN = "learn"
    SOLVE = "solve"


class ChangeAuthor(NamedTuple):
    """The producer that requested a change, and its progress after that change."""

    producer: str
    progress: ProducerProgress


def build_start_record(
    revision: int, saved_producers: dict[str, list[Any]], idempotency_key: IdempotencyKey, snapshot_digest: str
) -> LogRecord:
    """Return the first record of a history, with a new lineage.

    It identifies the history's first snapshot by `snapshot_digest`, and overrides that file's revision, lineage and
    producer table. The table is `saved_producers` plus the request `idempotency_key`.
    """
    lineage = uuid.uuid4().hex
    producers = ProducerTable(saved_producers)
    producers.record_progress(idempotency_key.producer, ProducerProgress(idempotency_key.number, lineage))
    metadata = {
        TYPE_KEY: RecordType.START.value,
        SNAPSHOT_DIGEST_KEY: snapshot_digest,
        LINEAGE_KEY: lineage,
        _PRODUCERS_KEY: producers.to_json(),
    }
    return LogRecord(revision, metadata)


def build_configure_record(revision: int, settings: Settings, author: ChangeAuthor) -> LogRecord:
    metadata = {
        TYPE_KEY: RecordType.CONFIGURE.value,
        SETTINGS_KEY: settings.to_json(),
        _AUTHOR_KEY: _encode_author(author),
    }
    return LogRecord(revision, metadata)


def build_learn_record(revision: int, staged: StagedChange, author: ChangeAuthor) -> LogRecord:
    metadata = {
        TYPE_KEY: RecordType.LEARN.value,
        _NEW_CUES_KEY: staged.new_cues,
        _NEW_OUTCOMES_KEY: staged.new_outcomes,
        OVERSHOOT_COUNT_KEY: staged.learner_batch.overshoot_count,
        _AUTHOR_KEY: _encode_author(author),
    }
    arrays = _encode_sparse_batch(staged.events.cues) + _encode_sparse_batch(staged.events.outcomes)
    if staged.contexts:
        metadata[_FORMAT_KEY] = FORMAT_VERSION
        metadata[_SEQUENCES_KEY] = staged.contexts.keys
        sequences = staged.contexts.sequences
        arrays += [staged.contexts.steps_since_reset, sequences.sequence_indices, sequences.reset_mask.view(np.uint8)]
    return LogRecord(revision, metadata, arrays)


def build_solve_record(revision: int, solution_digest: str) -> LogRecord:
    """Return a record that refers to the history's solution file for `revision`."""
    return LogRecord(revision, {TYPE_KEY: RecordType.SOLVE.value, SOLUTION_DIGEST_KEY: solution_digest})


def decode_events(record: LogRecord, contexts: SequenceContexts) -> EncodedEvents:
    """Return the events of a LEARN record. `contexts` are the model's contexts before those events."""
    return EncodedEvents(
        cues=_decode_sparse_batch(*record.arrays[_CUE_ARRAYS]),
        outcomes=_decode_sparse_batch(*record.arrays[_OUTCOME_ARRAYS]),
        new_cues=record.metadata[_NEW_CUES_KEY],
        new_outcomes=record.metadata[_NEW_OUTCOMES_KEY],
        contexts=_decode_contexts(record, contexts) if _SEQUENCES_KEY in record.metadata else None,
    )


def apply_to_producers(producers: ProducerTable, record: LogRecord) -> ProducerTable:
    """Return the producer table after `record`: a new one for a START record, and otherwise `producers`, updated."""
    if record.metadata[TYPE_KEY] == RecordType.START:
        return ProducerTable(record.metadata[_PRODUCERS_KEY])
    if _AUTHOR_KEY in record.metadata:
        producer, progress_values = record.metadata[_AUTHOR_KEY]
        producers.record_progress(producer, ProducerProgress.from_json(progress_values))
    return producers


def _encode_author(author: ChangeAuthor) -> list[Any]:
    return [author.producer, author.progress.to_json()]


def _encode_sparse_batch(batch: SparseBatch) -> list[NDArray[Any]]:
    """Return the arguments of `_decode_sparse_batch`. The values are omitted if they are all 1."""
    values = batch.values[:0] if (batch.values == 1).all() else batch.values
    return [batch.indptr, batch.local_indices, values, batch.column_ids]


def _decode_sparse_batch(
    indptr: NDArray[Any], local_indices: NDArray[Any], values: NDArray[Any], column_ids: NDArray[Any]
) -> SparseBatch:
    return SparseBatch(
        indptr=indptr.astype(np.int64),
        local_indices=local_indices.astype(np.uint32),
        values=values.astype(np.float64) if len(values) else np.ones(len(local_indices)),
        column_ids=column_ids.astype(np.int64),
    )


def _decode_contexts(record: LogRecord, contexts: SequenceContexts) -> StagedContexts:
    keys = record.metadata[_SEQUENCES_KEY]
    if _FORMAT_KEY not in record.metadata:  # format 1 stored the names of sequences, not their hashes
        keys = migrate_sequence_keys(keys)
    steps_since_reset, sequence_indices, reset_mask = record.arrays[_SEQUENCE_ARRAYS]
    _, context_values = contexts.get_contexts(keys)
    sequences = SequenceBatch(sequence_indices.astype(np.int64), reset_mask.astype(bool), context_values)
    return StagedContexts(keys, steps_since_reset.astype(np.int64), sequences)
