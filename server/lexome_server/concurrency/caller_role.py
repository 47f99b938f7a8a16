"""Whether the call that a thread serves was made with the read-only token, which must never stall learning."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_read_only: ContextVar[bool] = ContextVar("is_read_only_caller", default=False)


def is_read_only_caller() -> bool:
    """Return whether this thread serves a call with the read-only token. It is False on threads that serve no call."""
    return _is_read_only.get()


@contextmanager
def bind_read_only_caller(is_read_only: bool) -> Iterator[None]:
    """Set the result of `is_read_only_caller` for this thread."""
    _is_read_only.set(is_read_only)
    try:
        yield
    finally:
        # Not `reset`, which raises if the garbage collector closes an abandoned generator on another thread.
        _is_read_only.set(False)
