"""A model's `checkpoints` directory.

A named checkpoint is a hard link to a snapshot in the history. It therefore needs no second write, and deleting it
does not affect the model. Saving under an existing NAME keeps the replaced file as `NAME@previous`, which is not a
valid name for a new checkpoint.
"""

from contextlib import suppress
from pathlib import Path

from lexome_protos.errors import DamagedError, LexomeError, NotFoundError
from lexome_protos.results import Checkpoint
from lexome_server.storage import names, trailer_checksum
from lexome_server.storage.checkpoint_file import CheckpointFile
from lexome_server.storage.filesystem import Disk, link_or_copy, list_directory

_PREVIOUS_SUFFIX = "@previous"


class NamedCheckpoints:
    def __init__(self, model_directory: Path, disk: Disk) -> None:
        self._model_name = model_directory.name
        self._directory = model_directory / "checkpoints"
        self._previous_directory = self._directory / "previous"
        self._disk = disk

    def validate_new_name(self, name: str) -> None:
        """Raise InvalidInputError unless a checkpoint may be saved under `name`."""
        names.validate_name(name, "checkpoint")
        current_paths = _list_paths(self._directory)
        if name not in current_paths:
            names.check_name_conflict(name, [*current_paths, *_list_paths(self._previous_directory)], "checkpoint")

    def get_path(self, name: str) -> Path:
        """Return the file of an existing checkpoint. The name must match exactly, on every file system."""
        names.validate_name(name.removesuffix(_PREVIOUS_SUFFIX), "checkpoint")
        path = self._list_all_paths().get(name)
        if path is None:
            raise NotFoundError(f"model {self._model_name!r} has no checkpoint {name!r}")
        return path

    def list_checkpoints(self) -> list[Checkpoint]:
        """Return the checkpoints, oldest first."""
        checkpoints = []
        for name, path in self._list_all_paths().items():
            with suppress(FileNotFoundError):  # deleted concurrently
                checkpoints.append(self._describe_checkpoint(name, path))
        return sorted(checkpoints, key=lambda checkpoint: (checkpoint.created, checkpoint.name))

    def has_lexome_file(self) -> bool:
        """Return whether Lexome wrote any of the files. Other programs also keep `checkpoints/*.h5`."""
        for path in self._list_all_paths().values():
            with suppress(FileNotFoundError, IsADirectoryError):
                if trailer_checksum.has_trailer(path):
                    return True
        return False

    def preserve_snapshot(self, snapshot_path: Path, name: str) -> None:
        """Ensure that a durable checkpoint links to a valid snapshot: an existing one, or else a new one `name`."""
        for path in _list_paths(self._directory).values():
            if path.samefile(snapshot_path):
                self._disk.sync_parents(path)  # the call that made the link may have failed before syncing it
                return
        self.add_checkpoint(snapshot_path, name)

    def add_checkpoint(self, snapshot_path: Path, name: str) -> Checkpoint:
        """Link a valid snapshot as checkpoint `name`. A different state under that name becomes `NAME@previous`."""
        self.validate_new_name(name)
        path = self._directory / f"{name}.h5"
        with self._disk.create_temp_path() as new_link, self._disk.create_temp_path() as previous_link:
            link_or_copy(snapshot_path, new_link)
            if name in _list_paths(self._directory) and _has_different_state(path, snapshot_path):
                link_or_copy(path, previous_link)
                self._disk.commit_atomically(previous_link, self._previous_directory / path.name)
            self._disk.commit_atomically(new_link, path)
        return self._describe_checkpoint(name, path)

    def delete_checkpoint(self, name: str) -> None:
        self._disk.remove(self.get_path(name))

    def remove_empty_directories(self) -> None:
        for directory in (self._previous_directory, self._directory, self._directory.parent):
            with suppress(OSError):
                directory.rmdir()

    def _list_all_paths(self) -> dict[str, Path]:
        previous_paths = {name + _PREVIOUS_SUFFIX: path for name, path in _list_paths(self._previous_directory).items()}
        return _list_paths(self._directory) | previous_paths

    def _describe_checkpoint(self, name: str, path: Path) -> Checkpoint:
        size_bytes = path.stat().st_size
        relative_path = path.relative_to(self._disk.root).as_posix()
        try:
            with CheckpointFile(path) as file:
                return Checkpoint(
                    name,
                    size_bytes,
                    relative_path,
                    events_seen=file.metadata.events_seen,
                    revision=file.metadata.revision,
                    created=file.created,
                )
        except LexomeError:
            return Checkpoint(name, size_bytes, relative_path, damaged=True)


def _list_paths(directory: Path) -> dict[str, Path]:
    paths = list_directory(directory, suffix=".h5")
    return {names.decode_file_name(path.stem): path for path in paths if not path.name.startswith(".")}


def _has_different_state(path: Path, snapshot_path: Path) -> bool:
    """Compare the digests. Return False for a corrupt `path`, which must not replace a valid previous checkpoint."""
    with CheckpointFile(snapshot_path) as snapshot:
        try:
            with CheckpointFile(path) as file:
                if file.digest == snapshot.digest:
                    return False
                file.verify_checksums()
        except DamagedError:
            return False
        except LexomeError:  # a newer format version
            return True
    return True
