"""Timeouts that are measured from a call's last progress.

gRPC's own deadline is fixed when a call starts, and a blocked read of a stream has no timeout. So one thread per
connection monitors all its calls, polls the server's progress counters for those without a response, and cancels
those that have made no progress for the timeout.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import grpc

ModelNames = tuple[str, ...]

_POLLS_PER_TIMEOUT = 20
_MAX_POLL_INTERVAL_SECONDS = 1.0
_IDLE_SECONDS = 5.0  # without a call, after which the thread exits


class CallTimer:
    """The state of one call, which its own threads and the watchdog share."""

    # Class attributes are the defaults, so that creating a timer adds almost no latency to a query.
    model_names: ModelNames = ()  # whose progress on the server counts as this call's
    call: Any = None  # None if the call has a gRPC deadline, and cannot be cancelled
    wait_start_time: float | None = None  # None until the watchdog next sees the call waiting
    is_reading_source = False
    is_response_due: Callable[[], bool] = staticmethod(lambda: False)  # even while the source is being read
    step_count: int | None = None  # the last polled value of the server's progress counter
    has_server_progress = False
    has_expired = False

    def __init__(self, request_progress: Callable[[ModelNames], "grpc.Future[Any]"]) -> None:
        """`request_progress` starts a GetProgress call on the same server."""
        self.request_progress = request_progress

    def is_waiting(self) -> bool:
        """Return whether the call waits for the server, and not for the user's source or consumer."""
        return not self.is_reading_source or self.is_response_due()

    def record_step_count(self, step_count: int) -> None:
        """Store the server's progress counter, and restart the timer if it has changed."""
        if self.step_count is not None and step_count != self.step_count:
            self.has_server_progress = True
            self.wait_start_time = None
        self.step_count = step_count


class Watchdog:
    """Cancels calls after `timeout` seconds without progress. Its thread runs only while there are calls."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._poll_interval_seconds = min(timeout / _POLLS_PER_TIMEOUT, _MAX_POLL_INTERVAL_SECONDS)
        self._timers: set[CallTimer] = set()
        self._closed = threading.Event()
        self._thread_lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def add_timer(self, timer: CallTimer) -> None:
        self._timers.add(timer)
        with self._thread_lock:
            if self._thread is None or not self._thread.is_alive():  # a forked process inherits no thread
                self._thread = threading.Thread(target=self._poll_timers, name="lexome-watchdog", daemon=True)
                self._thread.start()

    def remove_timer(self, timer: CallTimer) -> None:
        self._timers.discard(timer)

    def close(self) -> None:
        self._closed.set()

    def _poll_timers(self) -> None:
        probes: dict[ModelNames, grpc.Future[Any]] = {}
        last_active_time = time.monotonic()
        poll_time = last_active_time
        while not self._closed.wait(self._poll_interval_seconds):
            # While this process is suspended, or another thread holds the GIL, no response can be received.
            was_suspended = time.monotonic() - poll_time > self.timeout / 2
            poll_time = time.monotonic()
            with self._thread_lock:
                timers = self._timers.copy()
                if timers:
                    last_active_time = time.monotonic()
                elif time.monotonic() - last_active_time > _IDLE_SECONDS:
                    self._thread = None
                    return
            step_counts = _pop_step_counts(probes)
            for timer in timers:
                if was_suspended:
                    timer.wait_start_time = None
                if timer.model_names in step_counts:
                    timer.record_step_count(step_counts[timer.model_names])
                if self._update_timer(timer) and timer.model_names not in probes:
                    with suppress(ValueError):  # the channel was closed meanwhile
                        probes[timer.model_names] = timer.request_progress(timer.model_names)

    def _update_timer(self, timer: CallTimer) -> bool:
        """Start, stop or expire `timer`, and return whether the server's progress must be polled for it."""
        wait_start_time = timer.wait_start_time
        if not timer.is_waiting():
            timer.wait_start_time = None
            return False
        if wait_start_time is None:
            timer.wait_start_time = time.monotonic()
            return False
        if time.monotonic() - wait_start_time < self.timeout or timer.call is None:
            return True
        timer.has_expired = True
        timer.call.cancel()
        return False


def _pop_step_counts(probes: dict[ModelNames, "grpc.Future[Any]"]) -> dict[ModelNames, int]:
    """Remove the finished calls from `probes`, and return the step counts of those that succeeded."""
    step_counts = {}
    for model_names, probe in list(probes.items()):
        if probe.done():
            del probes[model_names]
            with suppress(grpc.RpcError, grpc.FutureCancelledError):
                step_counts[model_names] = probe.result().step_count
    return step_counts
