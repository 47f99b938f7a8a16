"""The order in which a memory pool grants reservations, and the calls that it preempts."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from lexome_server.concurrency.cancellation import CallCancelledError, bind_cancellation_check
from lexome_server.concurrency.memory_pool import QUEUE_PROGRESS, MemoryPool, Reservation


class StalledCall:
    def __init__(self):
        self.is_preempted = False

    def is_stalled(self):
        return True

    def cancel_for_memory(self):
        self.is_preempted = True


def reserve_immediately(pool, byte_count, owner, call=None):
    reservation = Reservation(byte_count, owner, call)
    pool.acquire(reservation, lambda: pytest.fail("the reservation had to wait"))
    return reservation


def enqueue_reservation(executor, pool, byte_count, owner):
    reservation = Reservation(byte_count, owner)
    is_waiting = threading.Event()
    executor.submit(pool.acquire, reservation, is_waiting.set)
    assert is_waiting.wait(60)
    return reservation


def poll_once_and_cancel(pool, byte_count, owner):
    with bind_cancellation_check(lambda: True), pytest.raises(CallCancelledError):
        pool.acquire(Reservation(byte_count, owner))


def test_a_large_reservation_is_not_overtaken():
    pool = MemoryPool(100)
    first = reserve_immediately(pool, 40, "a")
    reserve_immediately(pool, 40, "b")
    step_count = QUEUE_PROGRESS.step_count
    with ThreadPoolExecutor(2) as executor:
        large = enqueue_reservation(executor, pool, 50, "c")
        small = enqueue_reservation(executor, pool, 20, "d")
        pool.release(first)
        assert (large.granted.is_set(), small.granted.is_set()) == (True, False)
        pool.shrink_reservation(large, 40)
        assert small.granted.is_set()
    assert QUEUE_PROGRESS.step_count > step_count


def test_one_owner_takes_at_most_half_even_with_oversized_reservations():
    pool = MemoryPool(100)
    oversized = reserve_immediately(pool, 1000, "a")
    with ThreadPoolExecutor(1) as executor:
        waiter = enqueue_reservation(executor, pool, 1, "a")
        reserve_immediately(pool, 50, "b")
        pool.release(oversized)
        assert waiter.granted.is_set()


def test_a_cancelled_waiter_leaves_the_queue():
    pool = MemoryPool(100)
    holder = reserve_immediately(pool, 50, "a")
    poll_once_and_cancel(pool, 50, "a")
    pool.release(holder)
    reserve_immediately(pool, 50, "a")


def test_spare_memory_extends_the_capacity_but_not_an_owners_share():
    pool = MemoryPool(100, lambda: 200 - pool.get_reserved_bytes())
    for owner in "abc":
        reserve_immediately(pool, 60, owner)
    poll_once_and_cancel(pool, 1, "a")
    poll_once_and_cancel(pool, 21, "d")
    reserve_immediately(pool, 20, "d")


@pytest.mark.parametrize(
    ("owner", "byte_count", "expected_preemptions"),
    [
        ("a", 15, [False, True, False]),  # blocked by its own share, which one of its calls frees
        ("a", 50, [True, True, False]),
        ("c", 30, [False, False, True]),  # blocked by the capacity
        ("b", 40, [False, False, False]),  # also blocked by a call that is not stalled
    ],
)
def test_only_the_stalled_calls_that_unblock_a_waiter_are_preempted(owner, byte_count, expected_preemptions):
    pool = MemoryPool(100)
    calls = [StalledCall() for _ in range(3)]
    for holder_owner, call in zip("aab", calls, strict=True):
        reserve_immediately(pool, 20, holder_owner, call)
    reserve_immediately(pool, 20, "b")
    poll_once_and_cancel(pool, byte_count, owner)
    assert [call.is_preempted for call in calls] == expected_preemptions
