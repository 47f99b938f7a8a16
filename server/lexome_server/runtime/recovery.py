"""Recovery of a model from its latest valid snapshot and the log records that follow it."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import structlog

from lexome_protos.errors import DamagedError
from lexome_server.model.model_state import ModelState
from lexome_server.model.producer_table import ProducerTable
from lexome_server.runtime import log_records
from lexome_server.runtime.log_replay import replay_record
from lexome_server.storage import event_log
from lexome_server.storage.checkpoint_file import CheckpointFile
from lexome_server.storage.event_log import LogRecord
from lexome_server.storage.high_water_mark import get_mark_path, read_mark
from lexome_server.storage.history import History

log = structlog.get_logger()


@dataclass(frozen=True)
class RecoveredState:
    """A state, the snapshot that it was loaded from, and the time that replaying the log took."""

    state: ModelState
    snapshot_revision: int
    snapshot_events_seen: int
    replay_seconds: float = 0


@dataclass(frozen=True)
class HistorySummary:
    """The properties of a history that can be read without loading the model."""

    revision: int
    producers: ProducerTable
    current_snapshot_path: Path | None  # None if the log has later changes. Its digest is not verified


def recover_state(
    model_name: str, history: History, load_snapshot: Callable[[CheckpointFile], ModelState]
) -> RecoveredState:
    """Load the latest valid snapshot with `load_snapshot`, and replay the log.

    Corrupt files are renamed only once every acknowledged change is recovered. No other error changes any file.

    Raises:
        DamagedError: An acknowledged change may be lost.
    """
    revisions = history.list_snapshot_revisions()
    error_messages = []
    for index, revision in enumerate(revisions):
        try:
            with _open_snapshot(history, revision) as file:
                state = load_snapshot(file)
        except DamagedError as error:
            error_messages.append(str(error))
            continue
        start_time = time.monotonic()
        try:
            for record in _read_log_records(history, revision, file):
                replay_record(state, record, history)
        except DamagedError as error:
            error_messages.append(str(error))
            # The first snapshot needs the log's start record. A later one at the high-water mark needs no record.
            is_complete = index == 0 and read_mark(history.log_path) == state.revision == revision
            if not is_complete or revision == history.first_revision:
                break
            history.replace_corrupt_log(valid_revision=revision)
        history.quarantine_snapshots(revisions[:index], valid_revision=revision)
        for message in error_messages:
            log.error("recovered despite a corrupt file", model=model_name, problem=message)
        return RecoveredState(state, revision, file.metadata.events_seen, time.monotonic() - start_time)
    raise DamagedError(
        f"model {model_name!r} cannot be loaded: {'; '.join(error_messages) or 'it has no snapshot'}. Its files are "
        "unchanged. Replace them with a backup, restore a named checkpoint, or delete the model"
    )


def summarize_history(history: History) -> HistorySummary:
    """Read a snapshot's metadata and the log after it. Raises DamagedError if no snapshot gives a complete history."""
    for snapshot_revision in history.list_snapshot_revisions():
        with suppress(DamagedError), _open_snapshot(history, snapshot_revision) as file:
            revision = snapshot_revision
            producers = ProducerTable(file.metadata.producers)
            for record in _read_log_records(history, snapshot_revision, file):
                revision = record.revision
                producers = log_records.apply_to_producers(producers, record)
            return HistorySummary(revision, producers, file.path if revision == snapshot_revision else None)
    raise DamagedError(f"{history.path.name} is damaged")


def read_last_revision(history: History) -> int:
    """Return the latest revision that the history's snapshots or its high-water mark show."""
    return max(history.first_revision, *history.list_snapshot_revisions(), read_mark(history.log_path) or 0)


def _open_snapshot(history: History, revision: int) -> CheckpointFile:
    file = CheckpointFile(history.get_snapshot_path(revision))
    if revision not in (history.first_revision, file.metadata.revision):
        with file:
            raise DamagedError(f"{file.path.name} was overwritten with another checkpoint")
    return file


def _read_log_records(history: History, snapshot_revision: int, snapshot: CheckpointFile) -> Iterator[LogRecord]:
    """Yield the records that follow a snapshot. Raises DamagedError unless they reach the last known revision."""
    if read_mark(history.log_path) is None:
        mark_name = f"{history.path.name}/{get_mark_path(history.log_path).name}"
        raise DamagedError(f"{mark_name} is missing or damaged, so the log may have lost its last records")
    expected_revision = snapshot_revision if snapshot_revision == history.first_revision else snapshot_revision + 1
    for record in event_log.read_records(history.log_path, expected_revision):
        if record.revision != expected_revision:
            break
        _check_snapshot_identity(snapshot, record)
        yield record
        expected_revision += 1
    else:
        if expected_revision > read_last_revision(history):
            return
    raise DamagedError(
        f"{history.path.name}/{history.log_path.name} is damaged: revision {expected_revision} is missing"
    )


def _check_snapshot_identity(snapshot: CheckpointFile, record: LogRecord) -> None:
    """Raise DamagedError if `record` is a start record that identifies another file than `snapshot`."""
    expected_digest = record.metadata.get(log_records.SNAPSHOT_DIGEST_KEY, snapshot.digest)
    # A first snapshot that was rewritten to repair it has another digest, but the history's lineage and revision.
    is_repaired = (
        snapshot.metadata.lineage == record.metadata.get(log_records.LINEAGE_KEY)
        and snapshot.metadata.revision == record.revision
    )
    if expected_digest != snapshot.digest and not is_repaired:
        raise DamagedError(f"{snapshot.path.name} was overwritten with another checkpoint")
