"""Loading, unloading and restoring one model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import structlog

from lexome_protos.errors import DamagedError, ExhaustedError
from lexome_server.concurrency.cancellation import disable_cancellation
from lexome_server.learners.ndl.sharding.backend import Backend
from lexome_server.model.model_state import ModelState
from lexome_server.model.producer_table import IdempotencyKey
from lexome_server.registry.memory_budget import MemoryBudget, MemoryReservation, OverBudgetError, ReservationType
from lexome_server.runtime import state_serialization
from lexome_server.runtime.checkpoint_manager import CheckpointManager, CheckpointPolicy
from lexome_server.runtime.lifecycle import ModelUnloadedError
from lexome_server.runtime.loaded_model import LoadedModel
from lexome_server.runtime.log_records import build_start_record
from lexome_server.runtime.log_replay import replay_record
from lexome_server.runtime.model_resources import ModelResources
from lexome_server.runtime.model_status import ModelStatus
from lexome_server.runtime.recovery import (
    HistorySummary,
    RecoveredState,
    read_last_revision,
    recover_state,
    summarize_history,
)
from lexome_server.storage.checkpoint_file import CheckpointFile
from lexome_server.storage.event_log import LogRecord

log = structlog.get_logger()

_MAX_UNMARKED_REVISIONS = 10**6  # more than a corrupt history can be ahead of its high-water mark


class _PreparedRestore(NamedTuple):
    start_record: LogRecord
    can_reuse_state: bool  # the checkpoint holds exactly the state that is in memory


class ModelLoader:
    """A model's entry in the registry, whether or not it is loaded. Hold `reservation.lock` to call any method.

    Attributes:
        model: The current instance, or None while the model is unloaded. It may be read without the lock.
    """

    def __init__(
        self,
        resources: ModelResources,
        budget: MemoryBudget,
        reservation_type: ReservationType,
        backend: Backend,
        checkpoint_policy: CheckpointPolicy,
    ) -> None:
        self.name = resources.name
        self.directory = resources.directory
        self.metrics = resources.metrics
        self.status_tracker = resources.status_tracker
        self.progress_counter = resources.progress_counter
        self.reservation = MemoryReservation(budget, self.unload, reservation_type)
        self.model: LoadedModel | None = None
        self._state: ModelState | None = None  # owns the reserved memory, also before `model` exists
        self._resources = resources
        self._budget = budget
        self._backend = backend
        self._checkpoint_policy = checkpoint_policy

    def get_or_load(self) -> LoadedModel:
        """Return a writable instance, and recover one from disk if there is none.

        Raises:
            DamagedError: The model's files are corrupt.
            ExhaustedError: Memory, disk space or file descriptors are exhausted.
        """
        if self.model is not None and self.model.lifecycle.is_writable:
            return self.model
        self.unload(save=False)
        try:
            with self._track_loading():
                return self._start_model(recover_state(self.name, self.directory.get_history(), self._load_state))
        except Exception as error:
            self.status_tracker.record_failure("load", error)
            raise

    def load_for_saving(self) -> LoadedModel:
        """Like `get_or_load`, for a caller that needs only a snapshot. An error explains why that requires loading."""
        try:
            return self.get_or_load()
        except OverBudgetError as error:
            summary = self._summarize_history()
            if summary is None or summary.current_snapshot_path is not None:
                raise
            raise OverBudgetError(
                f"model {self.name!r} has changes that are only in its log, as after a crash, and must be loaded to "
                "save them. Start the server once with a larger --memory and stop it normally, or give up the current "
                f"state by restoring a checkpoint with discard=True (--discard). Cause: {error}"
            ) from None

    def unload(self, save: bool = True) -> None:
        """Close the instance, if there is one, and release its memory. Without `save`, loading replays its log."""
        if self.model is not None:
            try:
                self._close_model(save)
            finally:
                self.model = None
                self._release_memory()
            log.info("unloaded", model=self.name)

    def close(self) -> None:
        """Save and close the instance, if there is one, when the server stops. Its memory is not released."""
        self._close_model(save=True)

    def has_applied(self, idempotency_key: IdempotencyKey) -> bool:
        """Return whether the model has applied the request. This loads the model."""
        with self.get_or_load().read_state() as state:
            return state.producers.get_progress(idempotency_key) is not None

    def find_current_snapshot(self) -> Path | None:
        """Return a verified snapshot that has every change, if the model is unloaded and has one."""
        return _verify_current_snapshot(self._summarize_history())

    def create_from_checkpoint(self, path: Path, idempotency_key: IdempotencyKey) -> LoadedModel:
        """Create the model's directory, with the checkpoint file at `path` as its state."""
        with CheckpointFile(path) as file:
            start_record = build_start_record(file.metadata.revision, {}, idempotency_key, file.digest)
            return self._activate_checkpoint(file, start_record, self.directory.create_model)

    # Restoring

    def restore_checkpoint(self, checkpoint_name: str, discard: bool, idempotency_key: IdempotencyKey) -> LoadedModel:
        """Replace the model's state with a named checkpoint. Unless `discard`, the old state becomes a checkpoint too.

        The current state is loaded only if it has to be saved first. If the checkpoint is corrupt, nothing changes:
        the model is loaded again on its next use.
        """
        summary = self._summarize_history()
        if summary is not None and summary.producers.get_progress(idempotency_key) is None:
            snapshot_path = None if discard else _verify_current_snapshot(summary)
            if discard or snapshot_path is not None:
                return self._restore_unloaded(checkpoint_name, idempotency_key, summary, snapshot_path)
        try:
            model = self.load_for_saving()
        except DamagedError:
            return self._restore_damaged(checkpoint_name, idempotency_key)
        except ExhaustedError:
            if discard and self._summarize_history() is None:  # loading failed before it reached the corruption
                return self._restore_damaged(checkpoint_name, idempotency_key)
            raise
        if self.has_applied(idempotency_key):
            return model
        return self._restore_loaded(checkpoint_name, idempotency_key, model, discard)

    def _restore_unloaded(
        self,
        checkpoint_name: str,
        idempotency_key: IdempotencyKey,
        summary: HistorySummary,
        snapshot_to_preserve: Path | None,
    ) -> LoadedModel:
        with self._open_checkpoint(checkpoint_name) as file:
            if snapshot_to_preserve is not None:
                self._preserve_replaced_state(snapshot_to_preserve, summary.revision)
            producers = summary.producers.to_json()
            start_record = build_start_record(summary.revision + 1, producers, idempotency_key, file.digest)
            return self._activate_checkpoint(file, start_record, self.directory.replace_history)

    def _restore_damaged(self, checkpoint_name: str, idempotency_key: IdempotencyKey) -> LoadedModel:
        with self._open_checkpoint(checkpoint_name) as file:
            known_revision = file.metadata.revision
            with suppress(DamagedError):  # the history is missing
                known_revision = max(known_revision, read_last_revision(self.directory.get_history()))
            revision = known_revision + _MAX_UNMARKED_REVISIONS
            start_record = build_start_record(revision, file.metadata.producers, idempotency_key, file.digest)
            write_history = partial(self.directory.replace_history, is_damaged=True)
            return self._activate_checkpoint(file, start_record, write_history)

    def _restore_loaded(
        self, checkpoint_name: str, idempotency_key: IdempotencyKey, model: LoadedModel, discard: bool
    ) -> LoadedModel:
        with self._open_checkpoint(checkpoint_name) as file:
            with model.lifecycle.mark_restoring():
                job = model.submit_to_writer(partial(self._prepare_restore, model, file, discard, idempotency_key))
                prepared = job.result()
            if prepared.can_reuse_state:
                self._close_model(save=False)
            else:
                self.unload(save=False)  # first, since two large models may not fit in memory
            return self._activate_checkpoint(file, prepared.start_record, self.directory.replace_history)

    def _prepare_restore(
        self,
        model: LoadedModel,
        file: CheckpointFile,
        discard: bool,
        idempotency_key: IdempotencyKey,
        state: ModelState,
    ) -> _PreparedRestore:
        """Preserve `state` unless `discard`, and stop the writer. This runs as the writer's last job."""
        manager = model.checkpoint_manager
        # Loading verifies the file too, but by then the model would have no valid snapshot to recover from.
        if manager.is_latest_snapshot(file.path) and (discard or manager.has_saved(state)):
            try:
                file.verify_checksums()
            except DamagedError:
                manager.save_snapshot(state, verify=True)
                raise
        if not discard:
            snapshot_path = manager.save_snapshot(state, verify=not manager.is_latest_snapshot(file.path))
            self._preserve_replaced_state(snapshot_path, state.revision)
        model.stop_writer(ModelUnloadedError(f"model {self.name!r} is being restored"))
        return _PreparedRestore(
            start_record=build_start_record(
                state.revision + 1, state.producers.to_json(), idempotency_key, file.digest
            ),
            can_reuse_state=manager.has_saved(state) and manager.is_latest_snapshot(file.path),
        )

    def _open_checkpoint(self, checkpoint_name: str) -> CheckpointFile:
        path = self.directory.named_checkpoints.get_path(checkpoint_name)
        self.directory.disk.require_free_space(1, "a restore")
        return CheckpointFile(path)

    def _preserve_replaced_state(self, snapshot_path: Path, revision: int) -> None:
        self.directory.named_checkpoints.preserve_snapshot(snapshot_path, f"before-restore-{revision}")

    def _summarize_history(self) -> HistorySummary | None:
        """Return None if the model is loaded or its history is corrupt."""
        if self.model is not None:
            return None
        try:
            return summarize_history(self.directory.get_history())
        except DamagedError:
            return None

    # Loading

    def _activate_checkpoint(
        self, file: CheckpointFile, start_record: LogRecord, write_history: Callable[[Path, LogRecord], None]
    ) -> LoadedModel:
        """Load `file`, which verifies it, and only then make it the first snapshot of a new history."""
        with self._track_loading():
            state = self._state or self._load_state(file)
            write_history(file.path, start_record)
            self.status_tracker.clear_failure("save")
            self.status_tracker.clear_failure("learn")
            replay_record(state, start_record, self.directory.get_history())
            return self._start_model(RecoveredState(state, start_record.revision, state.events_seen))

    def _load_state(self, file: CheckpointFile) -> ModelState:
        self._release_state()  # of an attempt with a corrupt snapshot
        self._state = ModelState(file.metadata.settings, self._backend, self.reservation.resize)
        self.reservation.set_memory_location(self._state.learner.uses_backend_memory)
        state_serialization.load_checkpoint(self._state, file)
        return self._state

    def _start_model(self, recovered: RecoveredState) -> LoadedModel:
        state = recovered.state
        checkpoint_manager = CheckpointManager(self._resources, recovered, self._checkpoint_policy)
        checkpoint_manager.reclaim_disk_space(state)
        self.model = LoadedModel(self._resources, state, checkpoint_manager)
        replayed_count = state.revision - recovered.snapshot_revision
        log.info("loaded", model=self.name, events_seen=state.events_seen, entries_replayed=replayed_count)
        return self.model

    def _close_model(self, save: bool) -> None:
        if self.model is not None:
            with disable_cancellation():
                self.model.close(save)
            self.model = None

    @contextmanager
    def _track_loading(self) -> Iterator[None]:
        """Report the status of the enclosed load, and release its memory if it fails.

        The load cannot be cancelled, since a caller that timed out would otherwise restart it on every retry.
        """
        self.status_tracker.record_load_status(ModelStatus.LOADING)
        try:
            with disable_cancellation():
                yield
        except BaseException:
            self._release_memory()
            raise
        self.status_tracker.clear_failure("load")
        self.status_tracker.record_load_status(ModelStatus.LOADED)

    def _release_memory(self) -> None:
        self.status_tracker.record_load_status(ModelStatus.UNLOADED)
        self._release_state()
        self._budget.release_reservation(self.reservation)

    def _release_state(self) -> None:
        if self._state is not None:
            self._state.release_memory()
            self._state = None


def _verify_current_snapshot(summary: HistorySummary | None) -> Path | None:
    """Return the summary's current snapshot, or None if it has none or that is corrupt."""
    if summary is None or summary.current_snapshot_path is None:
        return None
    try:
        with CheckpointFile(summary.current_snapshot_path) as file:
            file.verify_checksums()
    except DamagedError:
        return None
    return file.path
