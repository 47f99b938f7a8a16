"""A server on a data directory, from startup to clean shutdown."""

import os
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Self

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from lexome_protos import server_discovery
from lexome_protos.errors import InvalidInputError, UnavailableError
from lexome_protos.limits import MAX_REQUEST_BYTES
from lexome_protos.v1.lexome_pb2_grpc import add_LexomeServicer_to_server
from lexome_server.application import unix_sockets
from lexome_server.application.server_config import ServerConfig
from lexome_server.concurrency.cancellation import MAX_WAIT_SECONDS
from lexome_server.learners.ndl.sharding.backend import RecoveryListener, RecoveryStage
from lexome_server.registry.memory_budget import MemoryBudget
from lexome_server.registry.model_registry import ModelRegistry
from lexome_server.registry.system_memory import compute_default_budget
from lexome_server.rpc.admission import MAX_CONCURRENT_CALLS, Admission
from lexome_server.rpc.authentication import Authenticator
from lexome_server.rpc.interceptor import SERVICE, RequestInterceptor
from lexome_server.rpc.metrics_exporter import MetricsExporter
from lexome_server.rpc.servicer import Servicer
from lexome_server.storage.data_directory import DataDirectory

_SHUTDOWN_GRACE_SECONDS = 2  # for calls to finish before they are cancelled
_GRPC_STOP_TIMEOUT_SECONDS = 60
_LOCK_TIMEOUT_SECONDS = 0.5
_EMBEDDED_SERVER_EXIT_TIMEOUT_SECONDS = 10
_LOCK_POLL_INTERVAL_SECONDS = 0.025
_SPARE_THREAD_COUNT = 256  # for rejecting calls, and for ending those that have lost their slot
_FLOW_CONTROL_WINDOW_BYTES = 4 * 2**20
_GRPC_OPTIONS = [
    ("grpc.so_reuseport", 0),  # otherwise two servers silently share a port
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.keepalive_time_ms", 120_000),  # ends the calls of a client whose machine is unreachable
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),  # clients may ping that often
    ("grpc.http2.max_pings_without_data", 0),
    # The thread that accepts calls also copies their requests. By default, gRPC cancels a call not accepted in 30 s.
    ("grpc.server_max_unrequested_time_in_server", int(MAX_WAIT_SECONDS)),
    # A queued call buffers one window outside of the request memory, and BDP probing grows the window without a fixed
    # bound. The window holds a whole batch of the Python client, which arrives while the previous one is learned.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", _FLOW_CONTROL_WINDOW_BYTES),
    ("grpc.http2.max_frame_size", _FLOW_CONTROL_WINDOW_BYTES),  # without BDP probing, it would stay at 16 KiB
]


class Server:
    """A server that listens from its construction until `stop`. Its health is NOT_SERVING until `mark_ready`.

    Args:
        data_directory: Where the models are stored. It is created if necessary, and locked.
        config: Everything else.

    Attributes:
        registry: The models.
        address: The public address with the port that was bound, or an embedded server's private socket.
        metrics_port: The port of the Prometheus endpoint, or None if there is none.

    Raises:
        InvalidInputError: An address or the TLS certificate is invalid.
        UnavailableError: Another server holds the data directory, or an address cannot be bound.
    """

    def __init__(self, data_directory: Path, config: ServerConfig) -> None:
        access_policy = config.access_policy
        for address in filter(None, (config.listen, config.metrics)):
            access_policy.validate_listen_address(address)
        with ExitStack() as resources, ExitStack() as startup:
            data_directory.mkdir(0o700, parents=True, exist_ok=True)
            self._lock = resources.enter_context(_lock_data_directory(data_directory, is_embedded=not config.listen))
            startup.enter_context(self._lock.send_heartbeats())
            _restrict_model_access(data_directory)
            budget = _create_memory_budget(config)
            self.registry = ModelRegistry(
                DataDirectory(data_directory), budget, config.backend, config.checkpoint_policy, bool(config.metrics)
            )
            authenticator = resources.enter_context(closing(Authenticator(access_policy)))
            admission = Admission()
            metrics = MetricsExporter(self.registry, admission)
            self.metrics_port = None
            if config.metrics:
                self.metrics_port = resources.enter_context(metrics.serve_http(config.metrics, authenticator))
            thread_count = sum(MAX_CONCURRENT_CALLS.values()) + _SPARE_THREAD_COUNT
            executor = resources.enter_context(ThreadPoolExecutor(thread_count, "lexome-call"))
            interceptor = RequestInterceptor(authenticator, admission, metrics, self.registry)
            self._grpc_server = grpc.server(executor, interceptors=[interceptor], options=_GRPC_OPTIONS)
            self._health = health.HealthServicer()
            self._mark_not_ready()
            config.backend.add_recovery_listener(
                RecoveryListener(RecoveryStage.HEALTH, on_failure=self._mark_not_ready, on_recovery=self.mark_ready)
            )
            self._add_services()
            public_address = config.listen and self._bind_public_address(config.listen, config, authenticator)
            private_directory = resources.enter_context(unix_sockets.create_private_directory())
            private_address = self._bind_address(f"unix:{private_directory}/socket", None)
            self.address = public_address or private_address
            self._grpc_server.start()
            token = access_policy.local_token if access_policy.has_tokens else None
            server_discovery.ServerEndpoint(private_address, token, public_address, os.getpid()).write(self._lock)
            self._resources = resources.pop_all()

    def mark_ready(self) -> None:
        """Make health checks report SERVING."""
        self._set_health_status(health_pb2.HealthCheckResponse.SERVING)

    def stop(self) -> None:
        """End all calls, save every changed model, and release the data directory."""
        with self._resources, self._lock.send_heartbeats():
            with suppress(OSError):  # a stale endpoint is harmless, and the models must still be saved
                server_discovery.ServerEndpoint.clear(self._lock)
            self._health.enter_graceful_shutdown()
            stopped = self._grpc_server.stop(_SHUTDOWN_GRACE_SECONDS)
            self.registry.close()
            stopped.wait(_GRPC_STOP_TIMEOUT_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _mark_not_ready(self) -> None:
        self._set_health_status(health_pb2.HealthCheckResponse.NOT_SERVING)

    def _set_health_status(self, status: int) -> None:
        for service_name in "", SERVICE.full_name:
            self._health.set(service_name, status)

    def _add_services(self) -> None:
        add_LexomeServicer_to_server(Servicer(self.registry), self._grpc_server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc_server)
        service_names = [SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(service_names, self._grpc_server)

    def _bind_public_address(self, address: str, config: ServerConfig, authenticator: Authenticator) -> str:
        """Like `_bind_address`, and apply the access policy to the socket."""
        if address.startswith("unix:"):
            with unix_sockets.guard_bind(address, config.access_policy.is_owner_only):
                return self._bind_address(address, config.tls)
        bound_address = self._bind_address(address, config.tls)
        authenticator.add_grpc_address(bound_address)
        return bound_address

    def _bind_address(self, address: str, tls_paths: tuple[Path, Path] | None) -> str:
        """Bind `address`, and return it with port 0 replaced by the port that was chosen."""
        try:
            if tls_paths:
                port = self._grpc_server.add_secure_port(address, _load_tls_credentials(*tls_paths))
            else:
                port = self._grpc_server.add_insecure_port(address)
        except RuntimeError:
            raise UnavailableError(f"cannot listen on {address}: it is in use, or not this machine's") from None
        return address if address.startswith("unix:") else f"{address.rpartition(':')[0]}:{port}"


def _create_memory_budget(config: ServerConfig) -> MemoryBudget:
    """Return the budget for models. If the backend has memory of its own, the budget tracks its size."""
    backend = config.backend
    if backend.memory_bytes is None:
        return MemoryBudget(config.memory or compute_default_budget())

    def update_total_bytes() -> None:
        budget.set_total_bytes(min(filter(None, [config.memory, backend.memory_bytes])))

    budget = MemoryBudget(0, compute_default_budget())
    update_total_bytes()
    # After a recovery, a cluster may have fewer nodes or more.
    backend.add_recovery_listener(
        RecoveryListener(RecoveryStage.MEMORY_BUDGET, on_failure=lambda: None, on_recovery=update_total_bytes)
    )
    return budget


def _load_tls_credentials(certificate_path: Path, key_path: Path) -> grpc.ServerCredentials:
    try:
        # gRPC would reject invalid files without reporting the cause.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate_path, key_path, password="")
    except OSError as error:
        raise InvalidInputError(
            f"{certificate_path} and {key_path} must be a PEM certificate and its key: {error}"
        ) from None
    return grpc.ssl_server_credentials([(key_path.read_bytes(), certificate_path.read_bytes())])


def _restrict_model_access(data_directory: Path) -> None:
    """Keep other users from reading the models. The data directory may hold other files, so it keeps its mode."""
    models_directory = data_directory / "models"
    with suppress(OSError):  # the disk is full, or its file system has no modes
        models_directory.mkdir(0o700, exist_ok=True)
        models_directory.chmod(0o700)


def _lock_data_directory(data_directory: Path, is_embedded: bool) -> server_discovery.FileLock:
    """Acquire the server lock of `data_directory`, and return it.

    A client that looks for the server holds the lock briefly, so this retries. A listening server also waits for an
    embedded one to exit, since a command that was launched just after it may have started one first.

    Raises:
        UnavailableError: Another server holds the lock.
    """
    lock = server_discovery.open_server_lock(data_directory)
    start_time = time.monotonic()
    while not lock.acquire(wait=False):
        endpoint = server_discovery.ServerEndpoint.read(lock)
        waits_for_exit = not is_embedded and not (endpoint and endpoint.address)
        timeout = _EMBEDDED_SERVER_EXIT_TIMEOUT_SECONDS if waits_for_exit else _LOCK_TIMEOUT_SECONDS
        if time.monotonic() - start_time > timeout:
            lock.close()
            holder = f" (process {endpoint.pid}, {endpoint.address or 'embedded'})" if endpoint else ""
            raise UnavailableError(f"another server{holder} holds the data directory {data_directory}")
        time.sleep(_LOCK_POLL_INTERVAL_SECONDS)
    with suppress(OSError):
        server_discovery.ServerEndpoint.clear(lock)  # left by a server that was killed
    return lock
