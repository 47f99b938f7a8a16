"""The lock files through which the processes that use one data directory find each other.

The server holds an exclusive lock on the server lock file, and writes its endpoint into it. Each client that opens the
directory holds a shared lock on the clients lock file. An embedded server stops once it can lock that file exclusively.
It therefore lives exactly as long as its clients, because the operating system releases the locks of a dead process.

While the server starts or stops it cannot answer calls, so it updates its lock file's mtime as a heartbeat.
"""

import fcntl
import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

_MIN_CONTENT_BYTES = 1024  # enough for any endpoint
_HEARTBEAT_INTERVAL_SECONDS = 0.1


def open_private_file(path: str, flags: int) -> int:
    """Open a file descriptor, creating a missing file with mode 0600. This is an `opener` for `open`."""
    return os.open(path, flags | os.O_CREAT, 0o600)


class FileLock:
    """An advisory lock on a file, which is created if it is missing. Closing releases the lock."""

    def __init__(self, path: Path) -> None:
        self.file = open(path, "r+b", buffering=0, opener=open_private_file)  # noqa: SIM115

    def acquire(self, *, shared: bool = False, wait: bool = True) -> bool:
        """Acquire the lock, or convert it between shared and exclusive.

        Args:
            shared: Whether other processes may hold a shared lock at the same time.
            wait: Whether to block until the lock is available.

        Returns:
            Whether the lock was acquired, which is always true with `wait`.
        """
        operation = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        try:
            fcntl.flock(self.file, operation if wait else operation | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def overwrite(self, content: bytes) -> None:
        """Replace the contents in place, padded with spaces. The file keeps its block, so this works on a full disk."""
        size_bytes = max(_MIN_CONTENT_BYTES, self.file.seek(0, os.SEEK_END))
        self.file.seek(0)
        self.file.write(content.ljust(size_bytes))

    @contextmanager
    def send_heartbeats(self) -> Iterator[None]:
        """Update the file's mtime periodically while the block runs."""
        stop_event = threading.Event()

        def update_mtime() -> None:
            while not stop_event.wait(_HEARTBEAT_INTERVAL_SECONDS):
                with suppress(OSError):
                    os.utime(self.file.fileno())

        thread = threading.Thread(target=update_mtime, name="lexome-heartbeat", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()

    def get_last_heartbeat(self) -> int:
        """Return the file's mtime in nanoseconds."""
        return os.fstat(self.file.fileno()).st_mtime_ns

    def close(self) -> None:
        if not self.file.closed:
            fcntl.flock(self.file, fcntl.LOCK_UN)  # a forked child would otherwise keep the lock
            self.file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()


def open_server_lock(data_directory: Path) -> FileLock:
    return FileLock(data_directory / ".lexome-server.lock")


def open_clients_lock(data_directory: Path) -> FileLock:
    return FileLock(data_directory / ".lexome-clients.lock")


@dataclass(frozen=True)
class ServerEndpoint:
    """The contents of the server lock file. Clients of other versions read it, so its JSON keys must not change.

    Attributes:
        socket: The gRPC target of the unix socket that is private to the server's user.
        token: A token that is valid until the server stops, or None if the server requires no token.
        address: The server's public address, or None for an embedded server.
        pid: The server's process id.
    """

    socket: str
    token: str | None
    address: str | None
    pid: int

    def write(self, lock: FileLock) -> None:
        """Publish the endpoint in the server lock file."""
        values = {"socket": self.socket, "token": self.token, "address": self.address, "pid": self.pid}
        lock.overwrite(json.dumps(values).encode() + b"\n")

    @staticmethod
    def clear(lock: FileLock) -> None:
        """Remove any endpoint from the server lock file."""
        if lock.file.seek(0, os.SEEK_END):
            lock.overwrite(b"")

    @classmethod
    def read(cls, lock: FileLock) -> Self | None:
        """Return the endpoint in the server lock file, or None while the server starts or stops."""
        lock.file.seek(0)
        try:
            values = json.loads(lock.file.read())
        except ValueError:  # the file is blank, or is being overwritten
            return None
        return cls(socket=values["socket"], token=values["token"], address=values["address"], pid=values["pid"])
