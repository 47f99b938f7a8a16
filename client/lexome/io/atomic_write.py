"""Atomic and durable replacement of a file, with its permissions preserved."""

import errno
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lexome_protos.errors import InvalidInputError

_ACL_ATTRIBUTE = "system.posix_acl_access"


@contextmanager
def atomic_write_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` atomically and durably if the block succeeds.

    The temporary file exists, is empty, and has the suffix of `path`. If `path` exists, only the current user can
    access the temporary file until it is complete; it then receives the owner, group and permissions of `path`. A
    symbolic link is followed, so the link stays and its target is replaced.

    Raises:
        InvalidInputError: `path` is not a regular file, or a file operation failed. Unless the failure was in the
            final sync of the directory, the previous file is unchanged.
    """
    target_path = Path(os.path.realpath(Path(path).expanduser()))
    temporary_path = target_path.parent / f".part-{os.urandom(6).hex()}{Path(path).suffix}"
    try:
        target_status = _stat_if_exists(target_path)
        if target_status is not None and not stat.S_ISREG(target_status.st_mode):
            raise InvalidInputError(f"cannot write {path}: not a regular file")
        initial_mode = 0o666 if target_status is None else 0o600
        descriptor = os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, initial_mode)
        try:
            yield temporary_path
            _copy_permissions(target_path, descriptor)
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
        temporary_path.replace(target_path)
        _sync_directory(target_path.parent)
    except OSError as error:
        raise InvalidInputError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def _stat_if_exists(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except FileNotFoundError:
        return None


def _copy_permissions(source_path: Path, descriptor: int) -> None:
    """Copy the owner, group, ACL and mode of `source_path`, if it exists, to the open file `descriptor`."""
    source_status = _stat_if_exists(source_path)
    if source_status is None:
        return
    # Only a member of a group can assign it, and only root can assign another owner.
    with suppress(OSError):
        os.fchown(descriptor, -1, source_status.st_gid)
        os.fchown(descriptor, source_status.st_uid, -1)
    mode = source_status.st_mode & 0o777
    if os.fstat(descriptor).st_gid == source_status.st_gid:
        _copy_acl(source_path, descriptor)
    else:
        mode &= ~stat.S_IRWXG  # these permissions were granted to a different group
    if os.fstat(descriptor).st_mode & 0o777 != mode:  # file systems with a fixed mode, such as FAT, reject chmod
        os.fchmod(descriptor, mode)


def _copy_acl(source_path: Path, descriptor: int) -> None:
    """Copy the POSIX ACL. In a file that has one, the mode's group bits are a mask, and alone would grant too much."""
    if sys.platform != "linux":
        return
    with suppress(OSError):
        os.removexattr(descriptor, _ACL_ATTRIBUTE)  # inherited from the directory
    try:
        os.setxattr(descriptor, _ACL_ATTRIBUTE, os.getxattr(source_path, _ACL_ATTRIBUTE))
    except OSError as error:
        if error.errno not in (errno.ENODATA, errno.ENOTSUP):
            raise


def _sync_directory(directory: Path) -> None:
    try:
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # A write-only directory cannot be opened, and some network file systems cannot sync a directory.
        if error.errno not in (errno.EACCES, errno.EINVAL):
            raise
