"""A timeout for the server process's shutdown, measured from its last progress."""

import os
import threading
import time

import structlog

from lexome_server.concurrency.progress import ProgressCounter

SHUTDOWN_TIMEOUT_SECONDS = 300.0  # longer than one fsync of the largest checkpoint
_MIN_CPU_FRACTION = 0.05  # threads that only poll use less

log = structlog.get_logger()


def start_shutdown_watchdog(
    progress_counter: ProgressCounter, timeout_seconds: float = SHUTDOWN_TIMEOUT_SECONDS
) -> None:
    """Exit the process with status 1 after `timeout_seconds` with neither a reported step nor computation.

    No data is lost: every acknowledged change is in an event log, which the next start replays.
    """
    threading.Thread(
        target=_exit_when_stalled, args=(progress_counter, timeout_seconds), name="lexome-watchdog", daemon=True
    ).start()


def _exit_when_stalled(progress_counter: ProgressCounter, timeout_seconds: float) -> None:
    while True:
        start_step_count = progress_counter.step_count
        start_cpu_seconds = time.process_time()
        time.sleep(timeout_seconds)
        cpu_fraction = (time.process_time() - start_cpu_seconds) / timeout_seconds
        if progress_counter.step_count == start_step_count and cpu_fraction < _MIN_CPU_FRACTION:
            log.error("exiting, because the shutdown made no progress", timeout_seconds=timeout_seconds)
            os._exit(1)
