"""A limit on the request messages that gRPC receives at once.

gRPC buffers a whole message as soon as the server requests it. It reveals neither the size beforehand nor how much
has arrived, and the request for a message cannot be withdrawn. So a call acquires a permit first, and until then
flow control keeps the message with the client. An idle or slow client loses its permit and continues without one.
"""

import threading
import time
from collections import deque
from dataclasses import dataclass

import psutil

from lexome_server.concurrency.cancellation import wait_until
from lexome_server.concurrency.memory_pool import QUEUE_PROGRESS, compute_poll_interval

PERMIT_COUNT = 8
_MAX_LEASE_SECONDS = 2.0
# Arriving bytes show only in the resident set size. If that is constant for an interval, the clients are idle.
_SAMPLE_INTERVAL_SECONDS = 0.1
_IDLE_RSS_CHANGE_BYTES = 256 * 2**10


@dataclass(eq=False)
class Permit:
    """The right to request one message from gRPC."""

    grant_time: float
    is_revocable: bool = True  # False once the message has arrived


class ReceiveLimiter:
    """Grants permits alternately to the oldest and the newest waiter.

    Serving the newest keeps a small request, whose size is unknown here, from waiting for the whole queue.
    """

    def __init__(self) -> None:
        self._holders: set[Permit] = set()
        self._waiters: deque[tuple[Permit, threading.Event]] = deque()
        self._is_newest_next = False
        self._sample_time = 0.0
        self._sampled_rss_bytes = 0
        self._lock = threading.Lock()

    def acquire(self) -> Permit:
        """Wait for a permit. The wait raises as `wait_until` does."""
        permit = Permit(time.monotonic())
        with self._lock:
            if len(self._holders) < PERMIT_COUNT:
                self._holders.add(permit)
                return permit
            granted = threading.Event()
            self._waiters.append((permit, granted))
        try:
            wait_until(lambda _: self._poll_waiter(granted), "a permit to receive the request")
        except BaseException:
            with self._lock:
                if not granted.is_set():
                    self._waiters.remove((permit, granted))
            self.release(permit)
            raise
        QUEUE_PROGRESS.step_count += 1
        return permit

    def release(self, permit: Permit) -> None:
        """Return `permit`, which may have been revoked or released already."""
        with self._lock:
            self._holders.discard(permit)
            self._grant_waiters()

    def _grant_waiters(self) -> None:
        while self._waiters and len(self._holders) < PERMIT_COUNT:
            permit, granted = self._waiters.pop() if self._is_newest_next else self._waiters.popleft()
            self._is_newest_next = not self._is_newest_next
            self._holders.add(permit)
            permit.grant_time = time.monotonic()
            granted.set()

    def _poll_waiter(self, granted: threading.Event) -> bool:
        with self._lock:
            if time.monotonic() - self._sample_time >= _SAMPLE_INTERVAL_SECONDS:
                self._revoke_expired_permits()
        return granted.wait(compute_poll_interval(self._waiters))

    def _revoke_expired_permits(self) -> None:
        """Take the permits from the holders whose clients are idle or slow, and grant them to waiters."""
        now = time.monotonic()
        try:
            rss_bytes = psutil.Process().memory_info().rss
        except OSError:  # no file descriptor is free
            rss_bytes = self._sampled_rss_bytes
        # Memory that a completed message frees can hide the arrival of others, so the holders must be unchanged too.
        is_idle = abs(rss_bytes - self._sampled_rss_bytes) < _IDLE_RSS_CHANGE_BYTES and all(
            holder.grant_time <= self._sample_time and holder.is_revocable for holder in self._holders
        )
        self._holders = {
            holder
            for holder in self._holders
            if not (holder.is_revocable and (is_idle or now - holder.grant_time > _MAX_LEASE_SECONDS))
        }
        self._grant_waiters()
        self._sample_time = time.monotonic()
        self._sampled_rss_bytes = rss_bytes
