"""The clients and temporary models of one process's estimators, and their deletion."""

import multiprocessing.util
import os
import queue
import shutil
import tempfile
import threading
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import lexome
from lexome_protos import server_discovery
from lexome_protos.errors import InvalidInputError, LexomeError

# An address, a function that returns a client, or None for an embedded server.
ServerSpec = str | Callable[[], lexome.Client] | None

_DATA_DIRECTORY_PREFIX = "lexome-estimators-"
_TRUE_STRINGS = ("1", "true", "t", "yes", "y", "on")  # as on the command line


class ModelManager:
    """Creates temporary models, and deletes each when its owner is garbage-collected or the process exits."""

    def __init__(self) -> None:
        self._clients_by_address: dict[str | None, lexome.Client] = {}
        self._clients_by_model_name: dict[str, lexome.Client] = {}
        self._embedded_data_directory: Path | None = None
        self._connection_lock = threading.Lock()
        self._deletion_lock = threading.Lock()
        # A finalizer can run on any thread, even one that holds a lock of gRPC, so it only queues the model's name.
        self._deletion_queue: queue.SimpleQueue[str] = queue.SimpleQueue()
        threading.Thread(target=self._process_deletion_queue, name="lexome-scratch", daemon=True).start()
        # Unlike atexit, this also runs in multiprocessing's workers, and never in a fork of this process.
        multiprocessing.util.Finalize(None, self._shut_down, exitpriority=0)

    def create_owned_model(
        self, owner: object, server: ServerSpec, create_model: Callable[[lexome.Client, str], lexome.Model]
    ) -> lexome.Model:
        """Return `create_model(client, name)` for a unique name. The model is deleted when `owner` is collected.

        Raises:
            InvalidInputError: `server` is a function that does not return a client.
        """
        client = server() if callable(server) else self._get_or_create_client(server)
        if not isinstance(client, lexome.Client):
            raise InvalidInputError(f"server must return a lexome.Client, got {client!r}")
        name = f"estimator-{uuid.uuid4().hex}"
        self._clients_by_model_name[name] = client
        weakref.finalize(owner, self._deletion_queue.put, name)
        return create_model(client, name)

    def _get_or_create_client(self, address: str | None) -> lexome.Client:
        with self._connection_lock:
            if address not in self._clients_by_address:
                client = self._open_embedded_server() if address is None else _connect_with_environment(address)
                self._clients_by_address[address] = client
            return self._clients_by_address[address]

    def _open_embedded_server(self) -> lexome.Client:
        _delete_stale_directories()
        if self._embedded_data_directory is None:
            self._embedded_data_directory = Path(tempfile.mkdtemp(prefix=_DATA_DIRECTORY_PREFIX))
        return lexome.open(self._embedded_data_directory)

    def _process_deletion_queue(self) -> None:
        while True:
            self._delete_model(self._deletion_queue.get())

    def _delete_model(self, name: str) -> None:
        with self._deletion_lock:
            client = self._clients_by_model_name.get(name)
            if client is None:
                return
            try:
                client.delete(name)
            except (lexome.UnavailableError, lexome.DeadlineExceededError):
                return  # `_shut_down` retries
            except LexomeError:
                pass  # the model was never created, or the user has deleted it
            del self._clients_by_model_name[name]

    def _shut_down(self) -> None:
        for name in list(self._clients_by_model_name):
            self._delete_model(name)
        for client in self._clients_by_address.values():
            with suppress(lexome.DeadlineExceededError):
                client.close()
        if self._embedded_data_directory:
            shutil.rmtree(self._embedded_data_directory, ignore_errors=True)


# A forked child gets a manager of its own, so that it does not delete its parent's models.
_managers_by_process_id: dict[int, ModelManager] = {}
_managers_lock = threading.Lock()


def get_model_manager() -> ModelManager:
    """Return the singleton of the current process."""
    process_id = os.getpid()
    with _managers_lock:
        if process_id not in _managers_by_process_id:
            _managers_by_process_id[process_id] = ModelManager()
        return _managers_by_process_id[process_id]


def _connect_with_environment(address: str) -> lexome.Client:
    """Connect without TLS, with the token in LEXOME_TOKEN. Another host requires LEXOME_ALLOW_CLEARTEXT_TOKEN."""
    allows_cleartext_token = os.environ.get("LEXOME_ALLOW_CLEARTEXT_TOKEN", "").lower() in _TRUE_STRINGS
    return lexome.connect(address, os.environ.get("LEXOME_TOKEN") or None, insecure=allows_cleartext_token)


def _delete_stale_directories() -> None:
    """Delete this user's temporary data directories that no process has locked, which killed processes leave."""
    for directory in Path(tempfile.gettempdir()).glob(f"{_DATA_DIRECTORY_PREFIX}*"):
        with suppress(OSError):
            if directory.is_symlink() or directory.stat().st_uid != os.getuid():
                continue
            if not (directory / "models").is_dir():
                continue  # it may be so new that its process has not locked it yet
            with (
                server_discovery.open_clients_lock(directory) as clients_lock,
                server_discovery.open_server_lock(directory) as server_lock,
            ):
                if clients_lock.acquire(wait=False) and server_lock.acquire(wait=False):
                    shutil.rmtree(directory)
