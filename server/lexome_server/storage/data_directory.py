"""The data directory's layout.

models/NAME/history-R/          the files for recovery; created at revision R, with the model or by a restore
    REVISION.h5                 snapshots: the latest, and a fallback
    log.db, log.mark            the event log since the older snapshot, and its high-water mark
    solved-REVISION.h5          solved scores that the log refers to
models/NAME/checkpoints/        named checkpoints
    NAME.h5
    previous/NAME.h5            the file that NAME.h5 replaced
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import structlog

from lexome_protos.errors import AlreadyExistsError, DamagedError
from lexome_protos.results import Checkpoint
from lexome_server.storage import event_log, names
from lexome_server.storage.event_log import LogRecord
from lexome_server.storage.filesystem import Disk, link_or_copy, list_directory, list_names
from lexome_server.storage.history import HISTORY_NAME_PATTERN, History
from lexome_server.storage.named_checkpoints import NamedCheckpoints

log = structlog.get_logger()

# The total snapshot size is cached for about 100 times the duration of computing it.
_SIZE_CACHE_FILES_PER_STEP = 50
_SIZE_CACHE_SECONDS_PER_STEP = 0.2


class DataDirectory:
    """The root of a server's files. Thread-safe."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.disk = Disk(path)
        self._models_directory = path / "models"
        self._snapshot_size_cache = (0, 0.0)  # the size in bytes, and its expiry on the monotonic clock
        self._names_lock = threading.Lock()
        self._listed_names: set[str] = set()  # a cache, since listing 10,000 models takes milliseconds
        self._reserved_names: set[str] = set()

    def list_model_names(self) -> list[str]:
        with self._names_lock:
            self._listed_names = self._list_entry_names()
            candidate_names = sorted(filter(names.is_valid_name, self._listed_names))
        model_names = []
        for name in candidate_names:
            try:
                if self.get_model_directory(name).exists():
                    model_names.append(name)
            except PermissionError:  # listed, so that loading it reports the error
                model_names.append(name)
        return model_names

    def has_models(self, count: int) -> bool:
        """Return whether there are at least `count` models. This usually needs only one directory listing."""
        return len(list_names(self._models_directory)) >= count and len(self.list_model_names()) >= count

    def get_model_directory(self, name: str) -> "ModelDirectory":
        return ModelDirectory(self, self._models_directory / names.validate_name(name, "model"))

    def has_exact_name(self, name: str) -> bool:
        """Return whether `models/NAME` has exactly this name, and is not an alias of another model's directory.

        Two names for one directory would give its log two writers. A case-insensitive file system makes such
        aliases, and so does a symbolic link.
        """
        with self._names_lock:
            if name not in self._listed_names:
                self._listed_names = self._list_entry_names()
            if name not in self._listed_names:
                return False
        path = self._models_directory / name
        return not (path.is_symlink() and path.resolve().parent == self._models_directory.resolve())

    def validate_new_name(self, name: str) -> None:
        """Raise InvalidInputError if `name` conflicts with a model that exists or is being created."""
        names.check_name_conflict(name, self._reserved_names.copy() | self._list_entry_names(), "model")

    @contextmanager
    def reserve_name(self, name: str) -> Iterator[None]:
        """Validate a new model's name, and reject conflicting names until its directory exists."""
        with self._names_lock:
            self.validate_new_name(name)
            self._reserved_names.add(name)
        try:
            yield
        finally:
            with self._names_lock:
                self._reserved_names.discard(name)
                self._listed_names = set()  # it may contain a deleted model's name that is an alias of this one

    def get_snapshot_bytes(self) -> int:
        """Return the total size of all models' snapshots. With many files, the value is cached and may be stale."""
        start_time = time.monotonic()
        size_bytes, expiry_time = self._snapshot_size_cache
        if start_time >= expiry_time:
            sizes_by_inode = self._read_snapshot_sizes()
            size_bytes = sum(sizes_by_inode.values())
            cache_seconds = len(sizes_by_inode) // _SIZE_CACHE_FILES_PER_STEP * _SIZE_CACHE_SECONDS_PER_STEP
            self._snapshot_size_cache = (size_bytes, start_time + cache_seconds)
        return size_bytes

    def _read_snapshot_sizes(self) -> dict[int, int]:
        """Return the size of each snapshot by inode, so that hard links count once."""
        sizes_by_inode = {}
        for model_directory in list_directory(self._models_directory):
            with suppress(FileNotFoundError, PermissionError):
                for history_directory in list_directory(model_directory, prefix="history-"):
                    stat_results = [path.stat() for path in list_directory(history_directory, suffix=".h5")]
                    sizes_by_inode.update({result.st_ino: result.st_size for result in stat_results})
        return sizes_by_inode

    def _list_entry_names(self) -> set[str]:
        return set(map(names.decode_file_name, list_names(self._models_directory)))


class ModelDirectory:
    """The directory `models/NAME`, which need not exist."""

    def __init__(self, data_directory: DataDirectory, path: Path) -> None:
        self.data_directory = data_directory
        self.disk = data_directory.disk
        self.named_checkpoints = NamedCheckpoints(path, self.disk)
        self._path = path

    def exists(self) -> bool:
        """Return whether there is a history, or at least a named checkpoint to restore."""
        has_files = bool(self._list_histories()) or self.named_checkpoints.has_lexome_file()
        return has_files and self.data_directory.has_exact_name(self._path.name)

    def delete_model(self) -> None:
        self.disk.remove(self._path)

    def list_checkpoints(self) -> list[Checkpoint]:
        return self.named_checkpoints.list_checkpoints()

    def delete_checkpoint(self, name: str) -> None:
        self.named_checkpoints.delete_checkpoint(name)
        if not self._list_histories():
            self.named_checkpoints.remove_empty_directories()

    def get_history(self) -> History:
        """Return the current history. Raises DamagedError if there is none."""
        histories = self._list_histories()
        if not histories:
            raise DamagedError(
                f"model {self._path.name!r} cannot be loaded: its history directory is missing. "
                "Recover it from a backup, restore a named checkpoint, or delete the model"
            )
        return histories[-1]

    def create_model(self, snapshot_path: Path, start_record: LogRecord) -> None:
        """Create the model's directory, with a valid checkpoint file as its snapshot at the record's revision."""
        with self.data_directory.reserve_name(self._path.name), self.disk.create_temp_path() as temp_path:
            # Deleting the model would also delete any other files in its directory.
            if self._path.is_symlink() or self._path.is_file() or list_names(self._path):
                raise AlreadyExistsError(f"the data directory contains models/{self._path.name}, which is not a model")
            temp_path.mkdir()
            _write_history(temp_path / f"history-{start_record.revision}", snapshot_path, start_record)
            self.disk.commit_atomically(temp_path, self._path)

    def replace_history(self, snapshot_path: Path, start_record: LogRecord, is_damaged: bool = False) -> None:
        """Make a valid checkpoint file the model's state. If `is_damaged`, the old history is renamed, not deleted."""
        old_paths = [history.path for history in self._list_histories()]
        new_path = self._path / f"history-{start_record.revision}"
        with self.disk.create_temp_path() as temp_path:
            _write_history(temp_path, snapshot_path, start_record)
            self.disk.commit_atomically(temp_path, new_path)
        try:
            if is_damaged:
                self.disk.quarantine(old_paths, replacement=new_path)
            else:
                self.disk.remove_superseded(old_paths, replacement=new_path)
        except OSError as error:  # the restore has taken effect, and the next one retries
            log.error("cannot remove the old history", model=self._path.name, problem=str(error))

    def _list_histories(self) -> list[History]:
        """Return the histories, oldest first. There are several only after an interrupted `replace_history`."""
        paths = [path for path in list_directory(self._path) if HISTORY_NAME_PATTERN.fullmatch(path.name)]
        return sorted((History(path, self.disk) for path in paths), key=lambda history: history.first_revision)


def _write_history(directory: Path, snapshot_path: Path, start_record: LogRecord) -> None:
    directory.mkdir()
    link_or_copy(snapshot_path, directory / f"{start_record.revision}.h5")
    event_log.create_log_file(directory / "log.db", start_record)
