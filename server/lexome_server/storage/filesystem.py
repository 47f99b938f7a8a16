"""Crash-safe file operations, and the disk space reserve.

`Disk` is the only code that deletes or renames a model's files. It does so on a user's request (`remove`), or
after syncing the file that replaces them (`commit_atomically`, `remove_superseded`, `quarantine`). Operating-system
errors always propagate: unlike `glob` and `Path.exists`, no function here reports an unreadable path as missing.
"""

import errno
import itertools
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from rich.filesize import decimal

from lexome_protos.errors import ExhaustedError
from lexome_server.concurrency.progress import report_progress

_STARTUP_RESERVE_BYTES = 2**20
_MAX_RESERVE_BYTES = 64 * 2**20  # kept free for queued log records and for recovery
_READ_BLOCK_BYTES = 2**20
# The file system has no hard links (exFAT, some network shares), or the file has reached the link limit.
_LINK_UNSUPPORTED_ERRNOS = {errno.EPERM, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EXDEV, errno.EMLINK}
# The directory is another user's, or on a read-only file system such as a container's image.
_SYNC_UNSUPPORTED_ERRNOS = {errno.EACCES, errno.EPERM, errno.EINVAL, errno.EROFS, errno.ENOTSUP}


class Disk:
    """File operations under `root`. Only the process that holds the data directory's lock may create one."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._temp_directory = root / ".lexome-unfinished"
        shutil.rmtree(self._temp_directory, ignore_errors=True)
        self._temp_directory.mkdir(0o700, exist_ok=True)
        for ancestor in root.resolve().parents:  # the data directory and its ancestors may be new
            try:
                sync_path(ancestor)
            except OSError as error:
                if error.errno not in _SYNC_UNSUPPORTED_ERRNOS:
                    raise
        if self.get_free_bytes() > _STARTUP_RESERVE_BYTES:
            self.reserve_startup_space()

    def reserve_startup_space(self) -> None:
        """Occupy up to 1 MiB that the next start frees, so that it succeeds even if another program fills the disk."""
        reserve_path = self._temp_directory / "startup-reserve"
        with suppress(OSError), reserve_path.open("ab", buffering=0) as file:
            file.write(os.urandom(max(0, _STARTUP_RESERVE_BYTES - file.tell())))

    def get_free_bytes(self, include_reserve: bool = False) -> int:
        """Return the free disk space. Unless `include_reserve`, subtract the reserve for logs and recovery."""
        usage = shutil.disk_usage(self.root)
        reserve_bytes = 0 if include_reserve else min(_MAX_RESERVE_BYTES, usage.total // 8)
        return max(0, usage.free - reserve_bytes)

    def require_free_space(self, size_bytes: int, purpose: str, include_reserve: bool = False) -> None:
        """Raise ExhaustedError unless `size_bytes` are free. `purpose` is a noun phrase for the message."""
        free_bytes = self.get_free_bytes(include_reserve)
        if size_bytes > free_bytes:
            raise ExhaustedError(
                f"the server's disk is full: {purpose} requires {decimal(size_bytes)}, "
                f"and {decimal(free_bytes)} is available. Free disk space, for example by deleting checkpoints"
            )

    def create_spooled_file(self, max_memory_bytes: int) -> IO[bytes]:
        """Return an anonymous temporary file that stays in memory until it exceeds `max_memory_bytes`."""
        return tempfile.SpooledTemporaryFile(max_memory_bytes, dir=str(self._temp_directory))

    @contextmanager
    def create_temp_path(self) -> Iterator[Path]:
        """Yield an unused path for a file or directory, and on exit delete whatever is at that path."""
        path = self._temp_directory / uuid.uuid4().hex
        try:
            yield path
        finally:
            with suppress(OSError):  # the next start deletes any remainder
                if path.is_dir():
                    shutil.rmtree(path)
                path.unlink(missing_ok=True)

    def commit_atomically(self, temp_path: Path, target: Path) -> None:
        """Rename `temp_path` to `target`, atomically and durably."""
        _sync_tree(temp_path, target.name)
        target.parent.mkdir(parents=True, exist_ok=True)
        temp_path.replace(target)
        self.sync_parents(target)

    def sync_parents(self, path: Path) -> None:
        """Make durable every directory entry that leads to `path`."""
        for parent in path.relative_to(self.root).parents:
            sync_path(self.root / parent)

    def remove(self, path: Path) -> None:
        """Delete a file or a directory tree, atomically and durably."""
        if path.is_dir():
            with self.create_temp_path() as temp_path:
                path.rename(temp_path)
                sync_path(path.parent)
        else:
            path.unlink()
            sync_path(path.parent)

    def remove_superseded(self, paths: list[Path], replacement: Path) -> None:
        """Delete `paths` once `replacement`, which the caller has just written or verified, is durable."""
        if paths:
            self.sync_parents(replacement)
        for path in paths:
            self.remove(path)

    def quarantine(self, paths: list[Path], replacement: Path) -> None:
        """Rename `paths`, which have failed a corruption check, to `damaged-NAME` once `replacement` is durable."""
        if paths:
            self.sync_parents(replacement)
        for path in paths:
            prefixes = itertools.chain(["damaged"], (f"damaged-{number}" for number in itertools.count(2)))
            targets = (path.with_name(f"{prefix}-{path.name}") for prefix in prefixes)
            path.rename(next(target for target in targets if not path_exists(target)))
            sync_path(path.parent)


def _sync_tree(path: Path, final_name: str) -> None:
    """Sync a file or directory tree that will be renamed to `final_name`, and make its checkpoint files read-only."""
    if path.is_dir():
        for child in list_directory(path):
            _sync_tree(child, child.name)
    elif final_name.endswith(".h5"):
        path.chmod(path.stat().st_mode & 0o444)  # other hard links may share the file
    sync_path(path)


def list_names(directory: Path) -> list[str]:
    """Return the names of the entries of `directory`, or none if it does not exist."""
    try:
        return os.listdir(directory)  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []


def list_directory(directory: Path, prefix: str = "", suffix: str = "") -> list[Path]:
    """Return the paths in `directory` whose names have that prefix and suffix."""
    return [directory / name for name in list_names(directory) if name.startswith(prefix) and name.endswith(suffix)]


def path_exists(path: Path) -> bool:
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def get_file_size(path: Path) -> int:
    """Return the size in bytes, or 0 if the file does not exist."""
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def iter_file_blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while block := file.read(_READ_BLOCK_BYTES):
            yield block
            report_progress()


def link_or_copy(source: Path, target: Path) -> None:
    """Create a hard link to an immutable file, or a copy if hard links are unsupported."""
    try:
        target.hardlink_to(source)
    except OSError as error:
        if error.errno not in _LINK_UNSUPPORTED_ERRNOS:
            raise
        with target.open("xb") as file:
            file.writelines(iter_file_blocks(source))


def sync_path(path: Path) -> None:
    """Call `fsync` on a file or directory."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
