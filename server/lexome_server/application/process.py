"""The life cycle of the server process: process-wide settings, start-up, and the conditions for stopping."""

import gc
import resource
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

import structlog

from lexome_protos.server_discovery import FileLock, open_clients_lock
from lexome_protos.server_log import rotate_log
from lexome_server.application.kernel_warmup import warm_up_kernels
from lexome_server.application.logging_config import configure_logging
from lexome_server.application.malloc_arenas import limit_malloc_arenas
from lexome_server.application.server import Server
from lexome_server.application.server_config import ServerConfig
from lexome_server.application.shutdown_watchdog import start_shutdown_watchdog
from lexome_server.concurrency.progress import ProgressCounter, bind_progress_counter

# A query acquires the GIL many times, and with the default interval would wait up to 5 ms each time.
_GIL_SWITCH_INTERVAL_SECONDS = 0.0005
_STOP_POLL_INTERVAL_SECONDS = 0.5  # a signal that is delivered to another thread does not wake the main thread
_MAX_OPEN_FILES_IF_UNLIMITED = 10_240  # macOS rejects an unlimited soft limit

log = structlog.get_logger()


def run_server(data_directory: Path, config: ServerConfig) -> None:
    """Run a server in this process until SIGTERM, SIGINT or SIGHUP. Call this on the main thread.

    If `config.listen` is None, the server is embedded: it also stops when its last client closes, and it loads models
    and kernels on demand instead of at start-up.

    Raises:
        LexomeError: The server cannot start.
    """
    limit_malloc_arenas()
    configure_logging()
    sys.setswitchinterval(_GIL_SWITCH_INTERVAL_SECONDS)
    _raise_open_file_limit()
    stop_event = threading.Event()
    _install_signal_handlers(stop_event)
    gc.freeze()  # a full collection would traverse all of numba's objects, and stall queries
    is_embedded = config.listen is None
    progress_counter = ProgressCounter()
    with bind_progress_counter(progress_counter), Server(data_directory, config) as server:
        if is_embedded:
            # This reference keeps the lock until the server has stopped, so new clients wait for that.
            clients_lock = open_clients_lock(data_directory)
            threading.Thread(target=_stop_after_last_client, args=(clients_lock, stop_event), daemon=True).start()
        else:
            log.info("recovering", data=str(data_directory))
            warm_up_kernels()
            gc.freeze()
            server.registry.load_all(stop_event.is_set)
        server.mark_ready()
        log.info(
            "serving",
            address=server.address,
            metrics_port=server.metrics_port,
            memory=server.registry.budget.total_bytes,
        )
        while not stop_event.wait(_STOP_POLL_INTERVAL_SECONDS):
            if is_embedded:
                rotate_log(data_directory)
        log.info("stopping")
        start_shutdown_watchdog(progress_counter)


def _raise_open_file_limit() -> None:
    """Raise the soft limit on file descriptors to the hard limit, if the operating system allows it."""
    with suppress(ValueError, OSError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        soft_limit = _MAX_OPEN_FILES_IF_UNLIMITED if hard_limit == resource.RLIM_INFINITY else hard_limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))


def _install_signal_handlers(stop_event: threading.Event) -> None:
    stop_signals = [signal.SIGTERM, signal.SIGINT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        stop_signals.append(signal.SIGHUP)
    for stop_signal in stop_signals:
        signal.signal(stop_signal, lambda *_: stop_event.set())


def _stop_after_last_client(clients_lock: FileLock, stop_event: threading.Event) -> None:
    clients_lock.acquire()
    stop_event.set()
