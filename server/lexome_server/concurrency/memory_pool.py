"""A number of bytes that threads reserve in arrival order."""

import threading
from collections import Counter
from collections.abc import Callable, Sized
from dataclasses import dataclass, field
from typing import Protocol

from lexome_server.concurrency.cancellation import POLL_INTERVAL_SECONDS, wait_until
from lexome_server.concurrency.progress import ProgressCounter

QUEUE_PROGRESS = ProgressCounter()  # advances while requests are queued, so that their clients do not time out

_MAX_POLL_INTERVAL_SECONDS = 1.0


def compute_poll_interval(waiters: Sized) -> float:
    """Return the seconds between one waiter's polls, such that a long queue takes little processor time."""
    return min(_MAX_POLL_INTERVAL_SECONDS, POLL_INTERVAL_SECONDS * max(1, len(waiters)))


class PreemptibleCall(Protocol):
    """The call that holds a reservation. Threads that wait for the pool call these methods."""

    def is_stalled(self) -> bool:
        """Return whether the call has been waiting for its client for too long."""

    def cancel_for_memory(self) -> None:
        """Cancel the call, which then releases its reservations. Repeating this has no effect."""


@dataclass(eq=False)
class Reservation:
    """Bytes of a `MemoryPool`.

    Attributes:
        byte_count: The size of the reservation.
        owner: The key of the share that the bytes count against.
        call: What to preempt if it is stalled and blocks a waiter, or None to never preempt.
        granted: Set once the bytes are reserved.
    """

    byte_count: int
    owner: str
    call: PreemptibleCall | None = None
    granted: threading.Event = field(default_factory=threading.Event)


class MemoryPool:
    """Grants reservations first come, first served, and at most half of the capacity to one owner.

    The other half keeps an owner whose work is blocked from blocking other owners. A reservation larger than that
    share counts as the whole share, so every reservation is granted eventually.

    Args:
        capacity_bytes: The limit on the sum of the reservations.
        get_spare_bytes: Returns how much unused memory there is outside of the pool. A reservation that fits both
            there and in its owner's share is granted beyond the capacity.
    """

    def __init__(self, capacity_bytes: int, get_spare_bytes: Callable[[], int] = lambda: 0) -> None:
        self._capacity_bytes = capacity_bytes
        self._share_bytes = capacity_bytes // 2
        self._get_spare_bytes = get_spare_bytes
        self._holders: list[Reservation] = []
        self._waiters: list[Reservation] = []
        self._lock = threading.Lock()

    def get_reserved_bytes(self) -> int:
        """Return the sum of the granted reservations. It takes no lock, so `get_spare_bytes` may call it."""
        return sum(holder.byte_count for holder in self._holders.copy())

    def acquire(self, reservation: Reservation, before_wait: Callable[[], None] | None = None) -> None:
        """Wait until `reservation` is granted. A thread must not acquire from a pool of which it holds bytes.

        Args:
            reservation: What to reserve.
            before_wait: Called once if the bytes are not available immediately.

        Raises:
            CallCancelledError: The client cancelled the call.
            DeadlineExceededError: The wait exceeded the server's maximum.
        """
        with self._lock:
            self._waiters.append(reservation)
            self._grant_waiters()
        if reservation.granted.is_set():
            return
        try:
            if before_wait is not None:
                before_wait()
            wait_until(lambda _: self._poll_waiter(reservation), "request memory")
        except BaseException:
            self.release(reservation)
            raise
        QUEUE_PROGRESS.step_count += 1

    def shrink_reservation(self, reservation: Reservation, byte_count: int) -> None:
        """Release all but `byte_count` bytes of a granted reservation."""
        with self._lock:
            reservation.byte_count = min(reservation.byte_count, byte_count)
            self._grant_waiters()

    def release(self, reservation: Reservation) -> None:
        """Release a granted reservation, or withdraw a waiting one."""
        with self._lock:
            (self._holders if reservation.granted.is_set() else self._waiters).remove(reservation)
            self._grant_waiters()

    def _grant_waiters(self) -> None:
        for waiter in self._find_grantable_waiters(self._holders):
            self._waiters.remove(waiter)
            self._holders.append(waiter)
            waiter.granted.set()

    def _find_grantable_waiters(self, holders: list[Reservation]) -> list[Reservation]:
        """Return the waiters that fit in addition to `holders`, in arrival order."""
        if not self._waiters:
            return []
        bytes_by_owner: Counter[str] = Counter()
        for holder in holders:
            bytes_by_owner[holder.owner] += min(holder.byte_count, self._share_bytes)
        blocked_owners = set()
        grantable_waiters = []
        granted_bytes = 0
        for waiter in self._waiters:
            counted_bytes = min(waiter.byte_count, self._share_bytes)
            if waiter.owner in blocked_owners or bytes_by_owner[waiter.owner] + counted_bytes > self._share_bytes:
                blocked_owners.add(waiter.owner)
                continue
            bytes_by_owner[waiter.owner] += counted_bytes
            granted_bytes += waiter.byte_count
            if bytes_by_owner.total() > self._capacity_bytes and granted_bytes > self._get_spare_bytes():
                break
            grantable_waiters.append(waiter)
        return grantable_waiters

    def _poll_waiter(self, waiter: Reservation) -> bool:
        """Wait for one poll interval, and return whether `waiter` was granted in it."""
        if waiter.granted.wait(compute_poll_interval(self._waiters)):
            return True
        blocking_calls = []
        with self._lock:
            # Only an owner's oldest waiter can be granted next.
            if waiter is next((other for other in self._waiters if other.owner == waiter.owner), None):
                self._grant_waiters()  # the spare memory may have grown
                blocking_calls = self._find_calls_to_preempt(waiter)
            # A client sees the progress of its own model's work, but not that of other owners.
            if self._holders and all(holder.owner != waiter.owner for holder in self._holders):
                QUEUE_PROGRESS.step_count += 1
        for call in blocking_calls:
            call.cancel_for_memory()
        return False

    def _find_calls_to_preempt(self, waiter: Reservation) -> list[PreemptibleCall]:
        """Return a minimal set of stalled calls whose memory unblocks `waiter`, or none if there is no such set."""
        stalled_calls = {holder: holder.call for holder in self._holders if holder.call and holder.call.is_stalled()}
        remaining_holders = [holder for holder in self._holders if holder not in stalled_calls]
        if not stalled_calls or waiter not in self._find_grantable_waiters(remaining_holders):
            return []
        blocking_calls = []
        for holder, call in stalled_calls.items():
            if waiter in self._find_grantable_waiters([*remaining_holders, holder]):
                remaining_holders.append(holder)
            else:
                blocking_calls.append(call)
        return blocking_calls
