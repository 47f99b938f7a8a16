"""The models of a data directory, by name."""

import resource
import secrets
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import structlog

from lexome_protos.errors import (
    AlreadyExistsError,
    DamagedError,
    ExhaustedError,
    InvalidInputError,
    LexomeError,
    NotFoundError,
    UnavailableError,
)
from lexome_protos.limits import MAX_MODEL_COUNT
from lexome_protos.results import Checkpoint, Info
from lexome_protos.settings import Settings
from lexome_server.concurrency.cancellation import disable_cancellation, hold_lock, raise_if_cancelled
from lexome_server.concurrency.generators import call_as_generator, run_to_completion
from lexome_server.concurrency.progress import bind_progress_counter
from lexome_server.learners.ndl.sharding.backend import Backend, RecoveryListener, RecoveryStage
from lexome_server.model.model_state import ModelState
from lexome_server.model.producer_table import IdempotencyKey
from lexome_server.registry.checkpoint_transfer import call_with_current_format, write_imported_checkpoint
from lexome_server.registry.memory_budget import MemoryBudget, ReservationType
from lexome_server.registry.model_loader import ModelLoader
from lexome_server.registry.progress_counters import ProgressCounterTable
from lexome_server.runtime.checkpoint_manager import CheckpointPolicy
from lexome_server.runtime.lifecycle import ModelUnloadedError
from lexome_server.runtime.loaded_model import LoadedModel
from lexome_server.runtime.model_metrics import ModelMetrics
from lexome_server.runtime.model_resources import ModelResources
from lexome_server.runtime.model_status import ModelStatus, StatusReport, StatusTracker
from lexome_server.runtime.state_serialization import write_empty_checkpoint
from lexome_server.storage.data_directory import DataDirectory, ModelDirectory
from lexome_server.storage.event_log import DESCRIPTORS_PER_LOG
from lexome_server.storage.filesystem import link_or_copy

Item = TypeVar("Item")
Result = TypeVar("Result")

_TEMPORARY_PREFIX = "lexome-temporary-"
_READ_SNAPSHOT_PREFIX = f"{_TEMPORARY_PREFIX}snapshot-"
_DELETE_RETRY_SECONDS = 30
_BASE_DESCRIPTOR_COUNT = 32  # for gRPC, lock files and the files of loads and saves in progress
_MAX_SUGGESTED_NAMES = 10

log = structlog.get_logger()


class ModelRegistry:
    """Creates, finds and deletes models, and loads them on demand. Thread-safe.

    A method that takes a model's name raises NotFoundError if there is no such model, and UnavailableError if it needs
    the model's lifecycle lock after `close`. A change with an `idempotency_key` is safe to repeat.

    Attributes:
        loaders: The entry of each model that has been used since the start.
    """

    def __init__(
        self,
        data_directory: DataDirectory,
        budget: MemoryBudget,
        backend: Backend,
        checkpoint_policy: CheckpointPolicy,
        track_accuracy: bool,
    ) -> None:
        """Delete the temporary forks of an earlier run. `track_accuracy` enables each model's running accuracy."""
        self.data_directory = data_directory
        self.disk = data_directory.disk
        self.budget = budget
        self.backend = backend
        self.loaders: dict[str, ModelLoader] = {}
        self._checkpoint_policy = checkpoint_policy
        self._track_accuracy = track_accuracy
        self._is_closed = False
        self._names_to_reload: set[str] = set()  # after a failure of the backend
        self._progress_counters = ProgressCounterTable()
        budget.limit_loaded_models(_get_max_open_logs())
        for name in data_directory.list_model_names():
            if name.startswith(_TEMPORARY_PREFIX):
                data_directory.get_model_directory(name).delete_model()
        backend.add_recovery_listener(
            RecoveryListener(RecoveryStage.MODELS, self._unload_after_backend_failure, self._reload_after_recovery)
        )

    # Status and progress

    def list_statuses(self) -> list[StatusReport]:
        """Return the status of every model but temporary forks, sorted by name, without loading or locking any."""
        reports = []
        for name in self.data_directory.list_model_names():
            if not name.startswith(_TEMPORARY_PREFIX):
                loader = self.loaders.get(name)
                reports.append(
                    loader.status_tracker.get_report() if loader else StatusReport(name, ModelStatus.UNLOADED)
                )
        return reports

    def get_progress_step_count(self, name: str) -> int:
        """Return a number that changes while long work on model `name` advances, without locking the model."""
        return self._progress_counters.get_step_count(name)

    def require_model_directory(self, name: str) -> ModelDirectory:
        """Return the directory of an existing model, without loading or locking it."""
        directory = self.data_directory.get_model_directory(name)
        if not directory.exists():
            names = [report.name for report in self.list_statuses()]
            hint = f"there are {', '.join(names[:_MAX_SUGGESTED_NAMES])}" if names else "there are none yet"
            raise NotFoundError(f"there is no model {name!r}; {hint}")
        return directory

    # Using a model

    @contextmanager
    def acquire_model(self, name: str, is_retry: bool = False) -> Iterator[LoadedModel]:
        """Load the model if necessary, and pin it. A restore, a delete or a failure can still close the instance.

        With `is_retry`, this waits for the lifecycle lock, and so for whatever closed the previous instance.
        """
        loader = self.loaders.get(name)
        model = loader.model if loader and not is_retry else None
        if not (loader and model and model.lifecycle.is_readable and self.budget.pin_reservation(loader.reservation)):
            with self._lock_entry(name) as loader:
                model = loader.get_or_load()
                self.budget.pin_reservation(loader.reservation)
        try:
            yield model
        finally:
            self.budget.unpin_reservation(loader.reservation)

    def iter_with_model(
        self, name: str, create_generator: Callable[[LoadedModel], Generator[Item, None, Result]]
    ) -> Generator[Item, None, Result]:
        """Delegate to a generator while the model is pinned, and to a new one after each ModelUnloadedError."""
        is_retry = False
        while True:
            try:
                with self.acquire_model(name, is_retry) as model:
                    return (yield from create_generator(model))
            except ModelUnloadedError:
                raise_if_cancelled()
                is_retry = True

    def call_with_model(self, name: str, function: Callable[[LoadedModel], Result]) -> Result:
        """Return `function(model)`, calling it again with the next instance after each ModelUnloadedError."""
        return run_to_completion(self.iter_with_model(name, lambda model: call_as_generator(partial(function, model))))

    # Creating and deleting models

    def create_model(self, name: str, settings: Settings, idempotency_key: IdempotencyKey) -> Info:
        """Create an empty model. Raises AlreadyExistsError if another request has used `name`."""
        settings.check_model_size(0, 0)
        _check_public_name(name)
        return self._create_from_file(name, idempotency_key, partial(write_empty_checkpoint, settings))

    def fork_model(self, parent_name: str, name: str, idempotency_key: IdempotencyKey) -> Info:
        """Create an independent copy of the current state of model `parent_name`."""
        self.require_model_directory(parent_name)
        _check_public_name(name)
        return self._create_from_file(name, idempotency_key, partial(self._copy_checkpoint, parent_name))

    def import_file(
        self,
        name: str,
        receive_file: Callable[[Path], None],
        setting_changes: dict[str, Any],
        idempotency_key: IdempotencyKey,
    ) -> Info:
        """Create a model from the untrusted file that `receive_file` writes. Raises InvalidInputError if invalid."""
        _check_public_name(name)
        write_file = partial(write_imported_checkpoint, self.disk, self.budget, receive_file, setting_changes)
        try:
            return self._create_from_file(name, idempotency_key, write_file)
        except DamagedError as error:  # only the learner can validate its arrays
            raise InvalidInputError(f"cannot import the file: {error.__cause__ or error}") from None

    @contextmanager
    def create_temporary_fork(self, parent_name: str, is_read_snapshot: bool = False) -> Iterator[str]:
        """Yield the name of an unlisted fork, which is deleted on exit, or else at the server's next start.

        With `is_read_snapshot`, the fork's reservation has the type READ_SNAPSHOT.
        """
        self.require_model_directory(parent_name)
        name = (_READ_SNAPSHOT_PREFIX if is_read_snapshot else _TEMPORARY_PREFIX) + secrets.token_hex(8)
        with self._progress_counters.share_counter(parent_name, name):  # clients know only the parent's name
            try:
                self._create_from_file(name, IdempotencyKey(), partial(self._copy_checkpoint, parent_name))
                yield name
            finally:
                self._delete_temporary_fork(name)

    def delete_model(self, name: str) -> None:
        """Delete a model with its checkpoints."""
        with self._lock_entry(name) as loader:
            loader.unload(save=False)
            loader.directory.delete_model()

    def _delete_temporary_fork(self, name: str) -> None:
        """Delete the fork if it exists. After a failure, retry in the background until the registry is closed."""
        try:
            with suppress(NotFoundError), disable_cancellation():
                self.delete_model(name)
        except (LexomeError, OSError) as error:
            if not self._is_closed:
                log.error("cannot delete a temporary fork, and will retry", model=name, problem=str(error))
                timer = threading.Timer(_DELETE_RETRY_SECONDS, self._delete_temporary_fork, [name])
                timer.daemon = True
                timer.start()

    def _copy_checkpoint(self, name: str, output_path: Path) -> None:
        self.call_with_checkpoint(name, lambda path: link_or_copy(path, output_path))

    def _create_from_file(self, name: str, idempotency_key: IdempotencyKey, write_file: Callable[[Path], None]) -> Info:
        """Create a model from the checkpoint that `write_file` writes.

        `write_file` runs without the lifecycle lock, because it may wait for a slow upload or for another model.
        """
        counter = self._progress_counters.get_or_create(name)
        with bind_progress_counter(counter), self.disk.create_temp_path() as temp_path:
            is_new_name = not self.data_directory.get_model_directory(name).exists()
            if is_new_name:
                self.data_directory.validate_new_name(name)
                if self.data_directory.has_models(MAX_MODEL_COUNT):
                    raise ExhaustedError(f"the server has {MAX_MODEL_COUNT:,} models, which is its limit")
                self.disk.require_free_space(1, "a new model")
                write_file(temp_path)
            with self._lock_entry(name, must_exist=False) as loader:
                if is_new_name and not loader.directory.exists():
                    return loader.create_from_checkpoint(temp_path, idempotency_key).get_info()
                if idempotency_key.producer and loader.directory.exists() and loader.has_applied(idempotency_key):
                    return loader.get_or_load().get_info()
                raise AlreadyExistsError(f"there is a model {name!r} already")

    # Checkpoints

    def create_checkpoint(self, name: str, checkpoint_name: str) -> Checkpoint:
        """Save the model's current state as a named checkpoint."""
        checkpoints = self.require_model_directory(name).named_checkpoints
        checkpoints.validate_new_name(checkpoint_name)  # reject an invalid name before a long write
        return self.call_with_checkpoint(name, lambda path: checkpoints.add_checkpoint(path, checkpoint_name))

    def open_export_file(self, name: str) -> BinaryIO:
        """Open a checkpoint of the model's current state for reading. The caller closes it."""
        return self.call_with_checkpoint(name, lambda path: path.open("rb"))

    def call_with_checkpoint(self, name: str, function: Callable[[Path], Result]) -> Result:
        """Call `function` with a verified checkpoint file of the model's current state, which exists during the call.

        An unloaded model is loaded only if its log has changes that no snapshot has.
        """
        call_with_snapshot = partial(call_with_current_format, self.disk, name, function)

        def save_and_call(model: LoadedModel, state: ModelState) -> Result:
            return call_with_snapshot(model.checkpoint_manager.save_snapshot(state, verify=True))

        with self._lock_entry(name) as loader:
            snapshot_path = loader.find_current_snapshot()
            if snapshot_path is not None:
                return call_with_snapshot(snapshot_path)
            loader.load_for_saving()
        return self.call_with_model(name, lambda model: model.submit_to_writer(partial(save_and_call, model)).result())

    def restore_checkpoint(
        self, name: str, checkpoint_name: str, discard: bool, idempotency_key: IdempotencyKey
    ) -> Info:
        """See `ModelLoader.restore_checkpoint`."""
        with self._lock_entry(name) as loader:
            return loader.restore_checkpoint(checkpoint_name, discard, idempotency_key).get_info()

    def delete_checkpoint(self, name: str, checkpoint_name: str) -> None:
        with self._lock_entry(name) as loader:
            loader.directory.delete_checkpoint(checkpoint_name)

    # Starting and stopping

    def load_all(self, should_stop: Callable[[], bool], names: list[str] | None = None) -> None:
        """Load the models `names`, or all, so that any corruption is reported. Those that fit stay in memory."""
        for name in self.data_directory.list_model_names() if names is None else names:
            if should_stop():
                return
            try:
                self.call_with_model(name, LoadedModel.get_info)
            except Exception as error:
                loader = self.loaders.get(name)
                if loader is None or not loader.status_tracker.get_report().error:  # otherwise it is logged already
                    log.error("cannot load", model=name, problem=str(error))

    def close(self) -> None:
        """Stop all writers, and then save every loaded model."""
        self._is_closed = True
        for loader in list(self.loaders.values()):
            model = loader.model
            if model:
                model.stop_writer(ModelUnloadedError("the server is stopping"))
        for loader in list(self.loaders.values()):
            try:
                with hold_lock(loader.reservation.lock, f"model {loader.name!r}"):
                    loader.close()
            except Exception as error:  # its log has every acknowledged change, and the other models must be saved
                log.error("cannot close", model=loader.name, problem=str(error))
        self.disk.reserve_startup_space()

    def _unload_after_backend_failure(self) -> None:
        """Unload all models without saving. Their shards are lost, and their logs have every change."""
        for loader in list(self.loaders.values()):
            with hold_lock(loader.reservation.lock, f"model {loader.name!r}"):
                if loader.model:
                    self._names_to_reload.add(loader.name)
                    loader.unload(save=False)

    def _reload_after_recovery(self) -> None:
        self.load_all(lambda: self._is_closed, sorted(self._names_to_reload))
        self._names_to_reload &= {name for name, loader in self.loaders.copy().items() if not loader.model}

    # Entries

    @contextmanager
    def _lock_entry(self, name: str, must_exist: bool = True) -> Iterator[ModelLoader]:
        """Yield the model's loader with its lifecycle lock held. On exit, remove it if the model does not exist."""
        new_loader = self._create_loader(name)
        while True:
            loader = self.loaders.setdefault(name, new_loader)
            with hold_lock(loader.reservation.lock, f"model {name!r}"), bind_progress_counter(loader.progress_counter):
                if self.loaders.get(name) is not loader:  # removed during the wait
                    continue
                try:
                    if self._is_closed:
                        raise UnavailableError("the server is stopping")
                    if must_exist:
                        self.require_model_directory(name)
                    yield loader
                    return
                finally:
                    # A loader whose directory cannot be read is kept: a second loader would open its log again.
                    with suppress(OSError):
                        if not loader.directory.exists():
                            loader.unload(save=False)
                            del self.loaders[name]

    def _create_loader(self, name: str) -> ModelLoader:
        resources = ModelResources(
            name=name,
            directory=self.data_directory.get_model_directory(name),
            metrics=ModelMetrics(self._track_accuracy),
            status_tracker=StatusTracker(name),
            progress_counter=self._progress_counters.get_or_create(name),
        )
        is_read_snapshot = name.startswith(_READ_SNAPSHOT_PREFIX)
        reservation_type = ReservationType.READ_SNAPSHOT if is_read_snapshot else ReservationType.MODEL
        return ModelLoader(resources, self.budget, reservation_type, self.backend, self._checkpoint_policy)


def _check_public_name(name: str) -> None:
    if name.startswith(_TEMPORARY_PREFIX):
        raise InvalidInputError(f"model names that start with {_TEMPORARY_PREFIX} are reserved for the server")


def _get_max_open_logs() -> int:
    """Return how many event logs fit in half of the spare file descriptors. The other half is for connections."""
    descriptor_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if descriptor_limit == resource.RLIM_INFINITY:
        return MAX_MODEL_COUNT
    return max(2, (descriptor_limit - _BASE_DESCRIPTOR_COUNT) // (2 * DESCRIPTORS_PER_LOG))
