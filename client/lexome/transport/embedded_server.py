"""Connecting to the server of a data directory, or starting one. See `lexome_protos.server_discovery`."""

import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, NamedTuple

from lexome.transport.connection import DEFAULT_TIMEOUT_SECONDS, Connection
from lexome_protos import server_discovery, server_log
from lexome_protos.errors import DeadlineExceededError, UnavailableError
from lexome_protos.v1 import lexome_pb2 as pb

_POLL_INTERVAL_SECONDS = 0.01
_CONNECT_RETRY_SECONDS = 10  # for a server that has published its endpoint but refuses connections


class _ServerProbe(NamedTuple):
    is_running: bool  # a server has locked the data directory
    endpoint: server_discovery.ServerEndpoint | None  # None until the server listens


def find_public_server(data_directory: Path) -> server_discovery.ServerEndpoint | None:
    """Return the endpoint of the `lexome serve` process that uses `data_directory`, or None if there is none."""
    with suppress(OSError):
        endpoint = _probe_server(data_directory.expanduser()).endpoint
        if endpoint is not None and endpoint.address:
            return endpoint
    return None


def _probe_server(data_directory: Path) -> _ServerProbe:
    with server_discovery.open_server_lock(data_directory) as server_lock:
        is_running = not server_lock.acquire(shared=True, wait=False)
        return _ServerProbe(is_running, server_discovery.ServerEndpoint.read(server_lock) if is_running else None)


class _ServerProcess:
    """An embedded server that this client has started."""

    def __init__(self, data_directory: Path, memory_bytes: int | None) -> None:
        self._log_path = server_log.get_log_path(data_directory)
        self._log_offset = 0
        server_log.rotate_log(data_directory)
        memory_arguments = [str(memory_bytes)] if memory_bytes else []
        with ExitStack() as exit_stack:
            output: IO[bytes] | int = subprocess.DEVNULL
            with suppress(OSError):  # the server must start even if the log cannot be opened
                output = exit_stack.enter_context(open(self._log_path, "ab", opener=server_discovery.open_private_file))
                self._log_offset = output.tell()
            # A separate session does not receive Ctrl-C, and -P prevents the user's scripts from shadowing modules.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "lexome_server", str(data_directory), *memory_arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        threading.Thread(target=self._process.wait, daemon=True).start()

    def get_cpu_seconds(self) -> float | None:
        """Return the CPU time so far, which is the only sign of progress while the server imports its modules."""
        import psutil  # only a client that starts a server needs it, and it slows `import lexome`

        with suppress(psutil.Error):
            cpu_times = psutil.Process(self._process.pid).cpu_times()
            return cpu_times.user + cpu_times.system
        return None

    def raise_if_exited(self) -> None:
        """Raise UnavailableError with the last line of the server's log if the process has exited."""
        if self._process.returncode is None:
            return
        last_line = ""
        with suppress(OSError):
            output = self._log_path.read_bytes()[self._log_offset :]
            last_line = output.decode(errors="replace").strip().rpartition("\n")[2]
        cause = last_line or f"exit status {self._process.returncode}"
        raise UnavailableError(f"the embedded server failed to start: {cause} (see {self._log_path})")


class EmbeddedConnection(Connection):
    """A connection to the server of a data directory. It starts an embedded server if there is none, or if it dies.

    Args:
        data_directory: The data directory, which is created if necessary.
        memory_bytes: The memory budget of an embedded server, or None for the default.
        reconnect_timeout: As for `Connection`.
        timeout: As for `Connection`. It also limits the time without progress of a server's start and stop.
    """

    def __init__(
        self,
        data_directory: Path,
        memory_bytes: int | None,
        reconnect_timeout: float,
        timeout: float | None = DEFAULT_TIMEOUT_SECONDS,
    ) -> None:
        super().__init__(reconnect_timeout, timeout)
        self._data_directory = data_directory.expanduser().absolute()
        self._memory_bytes = memory_bytes
        self._is_embedded = True  # the server stops when its last client closes
        self._server_process: _ServerProcess | None = None  # while it starts
        self._reconnect_lock = threading.Lock()
        try:
            self._data_directory.mkdir(0o700, parents=True, exist_ok=True)
            self._clients_lock = server_discovery.open_clients_lock(self._data_directory)
        except OSError as error:
            raise UnavailableError(f"cannot use {self._data_directory} as a data directory: {error.strerror}") from None
        try:
            self._wait_until(lambda: self._clients_lock.acquire(shared=True, wait=False), "stop")
            self._connect_to_server()
        except BaseException:
            super().close()
            self._clients_lock.close()
            raise

    def close(self) -> None:
        """Close the connection. The last client of an embedded server waits for it to save and stop.

        Raises:
            DeadlineExceededError: The server made no progress for `timeout` seconds. The connection is closed anyway.
        """
        super().close()
        with self._clients_lock:
            is_last_client = self._is_embedded and self._clients_lock.acquire(wait=False)
        if is_last_client:
            with server_discovery.open_server_lock(self._data_directory) as server_lock:
                # Another client may connect first, and then the server keeps running.
                self._wait_until(
                    lambda: server_lock.acquire(shared=True, wait=False) or self._has_other_client(server_lock), "stop"
                )

    def _wait_until(self, condition: Callable[[], bool], action: str) -> None:
        """Poll `condition`, for at most `timeout` seconds after the server's last progress in its `action`."""
        last_progress_marker = None
        deadline = 0.0
        while not condition():
            progress_marker = self._get_progress_marker()
            if progress_marker != last_progress_marker:
                last_progress_marker = progress_marker
                deadline = time.monotonic() + self.timeout
            elif time.monotonic() >= deadline:
                raise DeadlineExceededError(
                    f"timed out waiting for the server on {self._data_directory} to {action}: "
                    f"it made no progress for {self.timeout:g} s"
                )
            time.sleep(_POLL_INTERVAL_SECONDS)

    def _get_progress_marker(self) -> tuple[int, float | None]:
        process = self._server_process
        with server_discovery.open_server_lock(self._data_directory) as server_lock:
            return server_lock.get_last_heartbeat(), process.get_cpu_seconds() if process else None

    def _has_other_client(self, server_lock: server_discovery.FileLock) -> bool:
        """Return whether a client that connected meanwhile keeps the server running."""
        with server_discovery.open_clients_lock(self._data_directory) as clients_lock:
            if clients_lock.acquire(wait=False) or not clients_lock.acquire(shared=True, wait=False):
                return False  # the lock is free, or the stopping server holds it
            return server_discovery.ServerEndpoint.read(server_lock) is not None

    def prepare_retry(self) -> None:
        """Switch to the current server of the data directory. Restart the server only if it was embedded."""
        self._wait_until(lambda: self._reconnect_lock.acquire(blocking=False), "restart")
        try:
            if self._is_embedded:
                self._connect_to_server()
            else:
                self._refresh_endpoint()  # an embedded server would lock out the one that is restarting
        finally:
            self._reconnect_lock.release()

    def _refresh_endpoint(self) -> _ServerProbe:
        """Probe the data directory, and open a new channel if its server's endpoint has changed."""
        probe = _probe_server(self._data_directory)
        if probe.endpoint is not None and probe.endpoint.socket != self.address:
            self.open_channel(probe.endpoint.socket, probe.endpoint.token)
            self._is_embedded = probe.endpoint.address is None
        return probe

    def _connect_to_server(self) -> None:
        """Wait until a server on the data directory responds, and start one if there is none."""
        retry_deadline: float | None = None

        def try_connect() -> bool:
            nonlocal retry_deadline
            probe = self._refresh_endpoint()
            if not probe.is_running:
                self._ensure_server_started()
            if probe.endpoint is None:
                return False
            try:
                self.call_once(lambda stub: stub.ListModels(pb.ListModelsRequest()))
            except UnavailableError:
                retry_deadline = retry_deadline or time.monotonic() + _CONNECT_RETRY_SECONDS
                if self.is_closed or time.monotonic() > retry_deadline:
                    raise
                return False
            return True

        try:
            self._wait_until(try_connect, "start")
        finally:
            self._server_process = None

    def _ensure_server_started(self) -> None:
        if self._server_process is not None:
            self._server_process.raise_if_exited()
        elif self.is_closed:
            raise UnavailableError("the client is closed")
        else:
            self._server_process = _ServerProcess(self._data_directory, self._memory_bytes)
