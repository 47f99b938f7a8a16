"""Cancellation of work whose call was cancelled, and waits that such a cancellation ends.

The RPC interceptor binds a check of its call to the handler's thread. Work that moves to another thread passes the
check on with `get_cancellation_check` and `bind_cancellation_check`. Without a bound check, nothing is cancelled.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

from lexome_protos.errors import AbortedError, DeadlineExceededError

CancellationCheck = Callable[[], bool]  # returns whether the call was cancelled

POLL_INTERVAL_SECONDS = 0.05
MAX_WAIT_SECONDS = 3600.0  # for a caller without a deadline; loading the largest models takes minutes

_cancellation_check: ContextVar[CancellationCheck] = ContextVar("cancellation_check", default=lambda: False)


class CallCancelledError(AbortedError):
    """The client cancelled the call, disconnected, or passed its deadline."""

    def __init__(self, message: str = "the client cancelled the call") -> None:
        super().__init__(message)


def get_cancellation_check() -> CancellationCheck:
    """Return the check that is bound to this thread."""
    return _cancellation_check.get()


@contextmanager
def bind_cancellation_check(is_cancelled: CancellationCheck) -> Iterator[None]:
    """Make `is_cancelled` this thread's cancellation check."""
    previous_check = _cancellation_check.get()
    _cancellation_check.set(is_cancelled)
    try:
        yield
    finally:
        # Not `reset`, which raises if the garbage collector closes an abandoned generator on another thread.
        if _cancellation_check.get() is is_cancelled:
            _cancellation_check.set(previous_check)


def disable_cancellation() -> AbstractContextManager[None]:
    """Return a context for work that must run to completion, even if the call is cancelled."""
    return bind_cancellation_check(lambda: False)


def raise_if_cancelled() -> None:
    """Raise CallCancelledError if this thread's cancellation check returns True."""
    if _cancellation_check.get()():
        raise CallCancelledError


def wait_until(try_wait: Callable[[float], object], description: str, timeout: float = MAX_WAIT_SECONDS) -> None:
    """Call `try_wait(seconds)` until it returns a true value.

    Args:
        try_wait: Blocks for at most `seconds`, as `threading.Event.wait` does.
        description: What is awaited, for the error message.
        timeout: The longest total wait in seconds.

    Raises:
        CallCancelledError: The call was cancelled.
        DeadlineExceededError: The wait exceeded `timeout`.
    """
    deadline = time.monotonic() + timeout
    while not try_wait(POLL_INTERVAL_SECONDS):
        raise_if_cancelled()
        if time.monotonic() >= deadline:
            raise DeadlineExceededError(f"the server waited more than {timeout:g} s for {description}")


@contextmanager
def hold_lock(lock: "threading.Lock | threading.Semaphore", description: str) -> Iterator[None]:
    """Hold `lock`. The wait for it raises as `wait_until` does."""
    wait_until(lambda seconds: lock.acquire(timeout=seconds), description)
    try:
        yield
    finally:
        lock.release()
