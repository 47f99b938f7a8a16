"""The directory of the server's private unix socket, and exclusive, owner-only binding of a public unix socket."""

import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from lexome_protos.errors import UnavailableError
from lexome_protos.server_discovery import FileLock

_MAX_PARENT_PATH_LENGTH = 70  # a socket's path is limited to about 100 bytes
_PROBE_TIMEOUT_SECONDS = 1


def create_private_directory() -> tempfile.TemporaryDirectory[str]:
    """Create a directory with mode 0700 for the private socket, in shared memory if the disk is full."""
    with suppress(OSError):
        parent_directory = tempfile.gettempdir()
        if len(parent_directory) > _MAX_PARENT_PATH_LENGTH:
            parent_directory = "/tmp"
        return tempfile.TemporaryDirectory(prefix="lexome-", dir=parent_directory)
    return tempfile.TemporaryDirectory(prefix="lexome-", dir="/dev/shm")


@contextmanager
def guard_bind(address: str, is_owner_only: bool) -> Iterator[None]:
    """Make the binding of a `unix:PATH` address exclusive. gRPC itself would replace any socket at PATH.

    Args:
        address: The address that the block binds.
        is_owner_only: Whether to create the socket without permissions for other users.

    Raises:
        UnavailableError: Another process listens on the socket or is binding it, or its directory is not writable.
    """
    socket_path = Path(unquote(urlsplit(address).path))
    lock_path = socket_path.parent / f".{socket_path.name}.lexome-lock"
    try:
        lock = FileLock(lock_path)
    except OSError as error:
        raise UnavailableError(f"cannot listen on {address}: {error.strerror}") from None
    with lock:
        if not lock.acquire(wait=False):
            raise UnavailableError(f"cannot listen on {address}: another server is binding it")
        # A chmod after the binding would not close a connection that was made before it.
        previous_umask = os.umask(0o077)
        try:
            if not is_owner_only:
                os.umask(previous_umask)
            if _may_have_listener(socket_path):
                raise UnavailableError(f"cannot listen on {address}: it is in use")
            yield
        finally:
            os.umask(previous_umask)
            lock_path.unlink(missing_ok=True)


def _may_have_listener(socket_path: Path) -> bool:
    """Return False only if there is no socket, or a stale one that a killed server left behind."""
    if not socket_path.is_socket():
        return False
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(_PROBE_TIMEOUT_SECONDS)
        try:
            probe.connect(str(socket_path))
        except OSError as error:
            return not isinstance(error, ConnectionRefusedError)
    return True
