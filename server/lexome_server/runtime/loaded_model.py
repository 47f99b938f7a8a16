"""A model in memory: its state, with one writer and any number of readers."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import structlog

from lexome_protos.errors import AbortedError, LexomeError
from lexome_protos.results import Info
from lexome_server.concurrency.caller_role import is_read_only_caller
from lexome_server.concurrency.cancellation import (
    CallCancelledError,
    bind_cancellation_check,
    disable_cancellation,
    get_cancellation_check,
)
from lexome_server.concurrency.progress import bind_progress_counter
from lexome_server.inference.expected_ranks import ExpectedRankCache
from lexome_server.model.model_state import ModelState
from lexome_server.model.producer_table import IdempotencyKey, ProducerProgress
from lexome_server.runtime import log_records
from lexome_server.runtime.checkpoint_manager import CheckpointManager
from lexome_server.runtime.lifecycle import Lifecycle, LifecycleStatus, ModelUnloadedError, wrap_failure
from lexome_server.runtime.log_records import ChangeAuthor
from lexome_server.runtime.maintenance_scheduler import MaintenanceScheduler, materialize_weights
from lexome_server.runtime.model_resources import ModelResources
from lexome_server.runtime.state_serialization import read_solved_state
from lexome_server.runtime.writer_thread import WriterJob, WriterThread
from lexome_server.storage.checkpoint_file import CheckpointFile
from lexome_server.storage.event_log import LogRecord
from lexome_server.storage.filesystem import link_or_copy

Result = TypeVar("Result")
# Receives the seconds for which a read has delayed a change, and returns whether to interrupt the read.
InterruptPolicy = Callable[[float], bool]

log = structlog.get_logger()


class ReadInterruptedError(Exception):
    """A read was stopped because it delayed a change. It may be repeated on a snapshot."""


class LoadedModel:
    """One in-memory instance of a model. Its methods raise ModelUnloadedError once it cannot serve them.

    Attributes:
        encoding_settings: The settings without `cue_alphas`. Only those that encode events, which never change for an
            instance, are current.
        snapshot_lock: Held while a long read has a snapshot of this model.
    """

    def __init__(self, resources: ModelResources, state: ModelState, checkpoint_manager: CheckpointManager) -> None:
        """Start the writer thread."""
        self.name = resources.name
        self.metrics = resources.metrics
        self.status_tracker = resources.status_tracker
        self.progress_counter = resources.progress_counter
        self.disk = resources.directory.disk
        self.checkpoint_manager = checkpoint_manager
        self.scheduler = MaintenanceScheduler(checkpoint_manager.measure_replay_cost, checkpoint_manager.save_if_due)
        self.expected_rank_cache = ExpectedRankCache(shares_limit=True)
        self.encoding_settings = replace(state.settings, cue_alphas={})
        self.snapshot_lock = threading.Lock()
        self.lifecycle = Lifecycle(self.name)
        self._directory = resources.directory
        self._event_log = checkpoint_manager.event_log
        self._state = state
        self.writer = WriterThread(
            model_name=self.name,
            lifecycle=self.lifecycle,
            run_maintenance=lambda is_idle: self.scheduler.run_step(self.state, is_idle),
            on_failure=self._mark_failed,
            progress_counter=self.progress_counter,
        )

    @property
    def state(self) -> ModelState:
        """The state, without a lock. Threads other than the writer use `read_state` for a consistent view."""
        if not self.lifecycle.is_readable:
            raise ModelUnloadedError(f"model {self.name!r} was unloaded")
        return self._state

    @property
    def durable_revision(self) -> int:
        """The latest revision that is on disk."""
        return self._event_log.durable_revision

    # Reading

    @contextmanager
    def read_state(self, is_slow: bool = False) -> Iterator[ModelState]:
        """Hold the read lock. On exit, the log is synced up to the revision read, so no response precedes its data."""
        with self._state.lock.read_lock(is_slow):
            state = self.state
            yield state
            revision = state.revision
        self.sync_revision(revision)

    def get_info(self) -> Info:
        with self.read_state() as state:
            return Info(
                name=self.name,
                events_seen=state.events_seen,
                revision=state.revision,
                cue_count=len(state.cues),
                outcome_count=len(state.outcomes),
                settings=state.settings,
                memory=state.get_memory_bytes(),
                overshoots=state.overshoots,
                solved_at=state.solved.events_seen if state.solved else None,
            )

    def submit_to_writer(self, function: Callable[[ModelState], Result], is_read: bool = False) -> WriterJob[Result]:
        """Run `function` on the writer, with this thread's cancellation check. It pauses learning, but not queries.

        The log is synced and W is materialized first, since scores from deferred events are far slower. The job has
        the priority of a read if `is_read`, or if the caller has the read-only token.
        """

        def run_job() -> Result:
            self.sync_revision(self.state.revision)
            with bind_cancellation_check(self.writer.is_current_job_cancelled):
                materialize_weights(self.state)
                return function(self.state)

        return self.writer.submit(run_job, is_read or is_read_only_caller())

    def submit_read(self, read: Callable[[ModelState], Result], should_interrupt: InterruptPolicy) -> WriterJob[Result]:
        """Like `submit_to_writer`, for a function that changes nothing and calls `raise_if_cancelled` between chunks.

        The job fails with ReadInterruptedError once `should_interrupt` returns True.
        """

        def run_read(state: ModelState) -> Result:
            start_time = time.monotonic()
            with self._allow_interruption(lambda: should_interrupt(self.writer.get_change_delay(start_time))):
                return read(state)

        return self.submit_to_writer(run_read, is_read=True)

    def read_concurrently(self, read: Callable[[ModelState], Result], should_interrupt: InterruptPolicy) -> Result:
        """Like `submit_read`, but on this thread and under the read lock."""
        with (
            bind_progress_counter(self.progress_counter),
            self.read_state(is_slow=True) as state,
            self._allow_interruption(lambda: should_interrupt(state.lock.get_writer_delay())),
        ):
            return read(state)

    @contextmanager
    def _allow_interruption(self, is_overdue: Callable[[], bool]) -> Iterator[None]:
        """Stop the enclosed read if its call is cancelled, if the model is restored or closed, or if `is_overdue`."""
        is_cancelled = get_cancellation_check()
        interruption: Exception | None = None

        def should_stop() -> bool:
            nonlocal interruption
            if self.lifecycle.status is not LifecycleStatus.OPEN:
                interruption = self.lifecycle.build_close_error()
            elif is_overdue():
                interruption = ReadInterruptedError()
            return interruption is not None or is_cancelled()

        try:
            with bind_cancellation_check(should_stop):
                yield
        except CallCancelledError:
            if interruption is None or is_cancelled():
                raise
            raise interruption from None

    def sync_revision(self, revision: int) -> None:
        """Wait until the log is on disk up to `revision`. If that fails, so does this instance."""
        try:
            self._event_log.sync_revision(revision)
        except LexomeError as error:
            self._mark_failed(error)
            raise

    # Changing

    def change_settings(self, changes: Mapping[str, Any], idempotency_key: IdempotencyKey) -> Info:
        """Apply `changes`, by setting name, as a new revision, unless `idempotency_key` was applied already."""

        def apply_changes(state: ModelState) -> Info:
            if state.producers.get_progress(idempotency_key) is None:
                settings = state.settings.with_changes(changes)
                settings.check_model_size(len(state.cues), len(state.outcomes))
                self.disk.require_free_space(1, "logging the change")
                state.memory_accountant.reserve_for_settings(settings)
                author = ChangeAuthor(idempotency_key.producer, ProducerProgress(idempotency_key.number, state.lineage))
                record = log_records.build_configure_record(state.revision + 1, settings, author)
                self.commit_revision(partial(state.replace_settings, settings), record, author)
            return self.get_info()

        return self.submit_to_writer(apply_changes).result()

    def install_solved_weights(self, solution_path: Path, expected_lineage: str) -> int:
        """Durably make the weights in a checkpoint file the model's solved scores, and return the new revision.

        Raises:
            AbortedError: The model's lineage is not `expected_lineage`.
        """

        def install_weights(state: ModelState) -> int:
            if state.lineage != expected_lineage:
                raise AbortedError(f"model {self.name!r} was restored or deleted while it was being solved")
            with CheckpointFile(solution_path) as file:
                solved_state = read_solved_state(state, file)
                record = log_records.build_solve_record(state.revision + 1, file.digest)
            history = self._directory.get_history()
            with self.disk.create_temp_path() as temp_path:
                link_or_copy(solution_path, temp_path)
                self.disk.commit_atomically(temp_path, history.get_solution_path(record.revision))
            self.commit_revision(partial(state.replace_solved, solved_state), record)
            self.sync_revision(state.revision)
            self.checkpoint_manager.try_save_snapshot(state)
            return state.revision

        return self.submit_to_writer(install_weights).result()

    def commit_revision(
        self, apply_change: Callable[[], None], record: LogRecord, author: ChangeAuthor | None = None
    ) -> None:
        """Call `apply_change` under the write lock, and queue `record` in the log. For the writer thread.

        The record follows the change, so that a change that fails is never replayed. Such a failure also fails this
        instance, whose state may be half changed.
        """
        with self._state.lock.write_lock():
            state = self.state
            try:
                apply_change()
                if author is not None:
                    state.producers.record_progress(author.producer, author.progress)
                state.advance_revision(record.revision)
            except Exception as error:
                failure = wrap_failure(error, f"model {self.name!r} failed in a change")
                self._mark_failed(failure)
                raise failure from error
            self._event_log.append_record(record)

    # Closing

    def stop_writer(self, close_error: ModelUnloadedError | None = None) -> None:
        """Make the writer end after its current step. Queued and later jobs fail with `close_error`."""
        self.lifecycle.advance_to(LifecycleStatus.CLOSING, close_error)
        self.writer.wake_up()

    def close(self, save: bool) -> None:
        """Stop the writer, sync and close the log, and save a snapshot if `save`. Queries are served meanwhile."""
        self.stop_writer()
        self.writer.join()
        # An eviction runs on another model's thread, while calls to this model poll this model's counter.
        with closing(self._event_log), disable_cancellation(), bind_progress_counter(self.progress_counter):
            with suppress(LexomeError):
                self.sync_revision(self._state.revision)  # the records that precede a failure are valid
                if save:
                    self.checkpoint_manager.try_save_snapshot(self.state)
            with self._state.lock.write_lock():
                self.lifecycle.advance_to(LifecycleStatus.CLOSED)

    def _mark_failed(self, error: LexomeError) -> None:
        if self.lifecycle.advance_to(LifecycleStatus.FAILED, error):
            log.error("failed, and will be reloaded", model=self.name, problem=str(error))
        self.writer.wake_up()
