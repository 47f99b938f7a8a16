"""The durability of a loaded model: its event log, and the snapshots that bound the log's size and replay time."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import structlog

from lexome_protos.errors import DamagedError
from lexome_server.concurrency.cancellation import disable_cancellation
from lexome_server.concurrency.progress import bind_progress_counter
from lexome_server.model.model_state import ModelState
from lexome_server.runtime.model_resources import ModelResources
from lexome_server.runtime.recovery import RecoveredState
from lexome_server.runtime.state_serialization import build_checkpoint_sections
from lexome_server.storage import checkpoint_file
from lexome_server.storage.event_log import DatabaseError, EventLog

log = structlog.get_logger()

LARGE_LOG_BYTES = 256 * 2**20
ASSUMED_SAVE_BYTES_PER_SECOND = 300e6  # until a save has been timed

# The interval between snapshots as a multiple of the duration of a save, and the bounds on the usual interval.
_USUAL_INTERVAL_FACTOR = 20
_MIN_INTERVAL_FACTOR = 11
_MIN_INTERVAL_SECONDS = 30
_MAX_INTERVAL_SECONDS = 600

_DISK_CHECK_INTERVAL_SECONDS = 1
_DISK_CHECK_INTERVAL_BYTES = 2**19  # written to the log
_RECLAIM_RETRY_SECONDS = 30


@dataclass(frozen=True)
class CheckpointPolicy:
    """When snapshots are saved, and how much disk space they may use.

    Attributes:
        interval: The seconds of learning between snapshots. None derives the interval from the duration of a save.
        disk_budget: The bytes for the snapshots of all models. None is half of the space that is available to them.
    """

    interval: float | None = None
    disk_budget: int | None = None

    def get_interval_seconds(self, save_seconds: float, log_bytes: int) -> float:
        """Return the seconds of learning after which a snapshot is due.

        Saving usually takes 1/20 of the learning time. That rises to at most 1/11 where it is needed to keep the
        replay time within ten minutes, or the `log_bytes` written since the last snapshot within LARGE_LOG_BYTES.
        """
        if self.interval is not None:
            return self.interval
        min_interval = _MIN_INTERVAL_FACTOR * save_seconds
        if log_bytes > LARGE_LOG_BYTES:
            return min_interval
        usual_interval = min(max(_USUAL_INTERVAL_FACTOR * save_seconds, _MIN_INTERVAL_SECONDS), _MAX_INTERVAL_SECONDS)
        return max(min_interval, usual_interval)


class CheckpointManager:
    """Owns a model's open event log, and saves and deletes its snapshots.

    Only the writer thread may call its methods. Any thread may call `event_log.sync_revision`.
    """

    def __init__(self, resources: ModelResources, recovered: RecoveredState, policy: CheckpointPolicy) -> None:
        self._model_name = resources.name
        self._status_tracker = resources.status_tracker
        self._progress_counter = resources.progress_counter
        self._data_directory = resources.directory.data_directory
        self._disk = resources.directory.disk
        self._history = resources.directory.get_history()
        self._policy = policy
        self._snapshot_revision = recovered.snapshot_revision
        self._snapshot_events_seen = recovered.snapshot_events_seen
        self._replay_seconds = recovered.replay_seconds  # estimated, for the log after the latest snapshot
        self._save_bytes_per_second = ASSUMED_SAVE_BYTES_PER_SECOND
        self._log_bytes_at_last_save = 0
        self._next_disk_check_time = 0.0
        self._next_disk_check_bytes = 0.0
        self.last_save_time = self._get_snapshot_path().stat().st_mtime
        self.event_log = EventLog(self._history.log_path, recovered.state.revision)
        try:
            self._history.sync_directories()  # SQLite ignores errors in syncing the name of its write-ahead log
        except OSError:
            self.event_log.close()
            raise

    def has_saved(self, state: ModelState) -> bool:
        """Return whether the latest snapshot has the state's revision."""
        return state.revision == self._snapshot_revision

    def is_latest_snapshot(self, path: Path) -> bool:
        """Return whether `path` is the latest snapshot, or a hard link to it."""
        return path.samefile(self._get_snapshot_path())

    @contextmanager
    def measure_replay_cost(self) -> Iterator[None]:
        """Add the duration of the enclosed work, which a replay of the log would repeat, to the snapshot timer."""
        start_time = time.monotonic()
        try:
            yield
        finally:
            self._replay_seconds += time.monotonic() - start_time

    def save_if_due(self, state: ModelState) -> None:
        """Save a snapshot if the policy's interval has elapsed or disk space is low. A failure is only recorded."""
        save_seconds = state.get_memory_bytes() / self._save_bytes_per_second
        log_bytes = self.event_log.bytes_written
        interval_seconds = self._policy.get_interval_seconds(save_seconds, log_bytes - self._log_bytes_at_last_save)
        with bind_progress_counter(self._progress_counter):
            if not self.has_saved(state) and self._replay_seconds >= interval_seconds:
                self.try_save_snapshot(state)
            if time.monotonic() >= self._next_disk_check_time or log_bytes >= self._next_disk_check_bytes:
                self.reclaim_disk_space(state)

    def reclaim_disk_space(self, state: ModelState) -> None:
        """Replace the log with a snapshot if disk space is low. A failure is logged, and retried later."""
        self._next_disk_check_time = time.monotonic() + _DISK_CHECK_INTERVAL_SECONDS
        self._next_disk_check_bytes = self.event_log.bytes_written + _DISK_CHECK_INTERVAL_BYTES
        try:
            if not self._is_disk_low(state):
                return
            self.save_snapshot(state, verify=True)
            self._remove_old_files(keep_fallback=False, is_disk_low=True)
            if not self._is_disk_low(state):
                return
        except Exception as error:
            log.error("cannot reclaim the log's disk space", model=self._model_name, problem=str(error))
        self._next_disk_check_time = time.monotonic() + _RECLAIM_RETRY_SECONDS
        self._next_disk_check_bytes = math.inf

    def try_save_snapshot(self, state: ModelState) -> None:
        """Save a snapshot, and retry after a full interval if that fails. The log still has every change."""
        try:
            self.save_snapshot(state)
        except Exception:  # `save_snapshot` has recorded it
            self._replay_seconds = 0

    def save_snapshot(self, state: ModelState, verify: bool = False) -> Path:
        """Return the path of a snapshot of `state`, and write it first if it does not exist.

        With `verify`, an existing snapshot is checked, and rewritten if it is corrupt. An error is recorded in the
        model's status before it propagates.
        """
        try:
            if not self.has_saved(state) or (verify and not self._is_snapshot_valid()):
                with disable_cancellation():
                    self._write_snapshot(state)
        except Exception as error:
            self._status_tracker.record_failure("save", error)
            raise
        self._status_tracker.clear_failure("save")
        return self._get_snapshot_path()

    def _get_snapshot_path(self) -> Path:
        return self._history.get_snapshot_path(self._snapshot_revision)

    def _write_snapshot(self, state: ModelState) -> None:
        self.event_log.sync_revision(state.revision)
        self.event_log.sync_mark_on_next_write()
        sections = build_checkpoint_sections(state)
        start_time = time.monotonic()
        size_bytes = sum(contents.size_bytes for contents, _ in sections)
        if (
            size_bytes > self._disk.get_free_bytes()
            and len(self._history.list_snapshot_revisions()) > 1
            and self._is_snapshot_valid()
        ):
            self._remove_old_files(keep_fallback=False, is_disk_low=True)
        # A snapshot that frees more than its own size may use the reserve, or a full disk would stay full.
        is_disk_low = self._is_disk_low(state)
        self._disk.require_free_space(size_bytes, f"saving model {self._model_name!r}", include_reserve=is_disk_low)
        with self._disk.create_temp_path() as temp_path:
            checkpoint_file.write_checkpoint(temp_path, *sections)
            self._disk.commit_atomically(temp_path, self._history.get_snapshot_path(state.revision))
        self._snapshot_revision = state.revision
        self._snapshot_events_seen = state.events_seen
        self.last_save_time = time.time()
        self._replay_seconds = 0
        self._log_bytes_at_last_save = self.event_log.bytes_written
        try:
            self._remove_old_files(keep_fallback=not is_disk_low, is_disk_low=is_disk_low)
            if self._exceeds_disk_budget():
                self._remove_old_files(keep_fallback=False, is_disk_low=is_disk_low)
        except (OSError, DatabaseError) as error:  # the snapshot is durable, and the next save tries again
            log.error("cannot trim the log", model=self._model_name, problem=str(error))
        save_seconds = time.monotonic() - start_time
        self._save_bytes_per_second = state.get_memory_bytes() / save_seconds
        log.info(
            "saved",
            model=self._model_name,
            events_seen=state.events_seen,
            size=size_bytes,
            seconds=round(save_seconds, 3),
        )

    def _is_snapshot_valid(self) -> bool:
        """Verify the latest snapshot. An operating-system error other than a missing file propagates."""
        try:
            with checkpoint_file.CheckpointFile(self._get_snapshot_path()) as file:
                file.verify_checksums()
            if file.metadata.events_seen != self._snapshot_events_seen:
                raise DamagedError(f"{file.path.name} was overwritten with another checkpoint")
        except (DamagedError, FileNotFoundError) as error:
            log.error("rewriting a corrupt snapshot", model=self._model_name, problem=str(error))
            return False
        return True

    def _remove_old_files(self, keep_fallback: bool, is_disk_low: bool) -> None:
        """Delete what precedes the latest snapshot, which must have just been written or verified.

        With `keep_fallback`, the previous snapshot and the log after it remain. Snapshots are deleted before their
        log records, so that recovery never finds a snapshot that it cannot replay from.
        """
        first_kept_revision = self._snapshot_revision
        if keep_fallback:
            older_revisions = [
                revision for revision in self._history.list_snapshot_revisions() if revision < self._snapshot_revision
            ]
            first_kept_revision = max(older_revisions, default=self._snapshot_revision)
        self._history.remove_snapshots_before(first_kept_revision, valid_revision=self._snapshot_revision)
        self.event_log.delete_records_before(first_kept_revision, is_disk_low)

    def _is_disk_low(self, state: ModelState) -> bool:
        """Return whether the log is larger than a snapshot, and than the space that would be free after saving one."""
        max_snapshot_bytes = state.get_memory_bytes()
        log_bytes = self.event_log.get_disk_usage()
        return log_bytes > max_snapshot_bytes and log_bytes > self._disk.get_free_bytes() - max_snapshot_bytes

    def _exceeds_disk_budget(self) -> bool:
        used_bytes = self._data_directory.get_snapshot_bytes()
        if self._policy.disk_budget is not None:
            return used_bytes > self._policy.disk_budget
        return used_bytes > (used_bytes + self._disk.get_free_bytes()) // 2
