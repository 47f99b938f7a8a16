"""The lifecycle of one in-memory instance of a model. Loading the model again creates another instance."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto

from lexome_protos.errors import LexomeError, UnavailableError


class ModelUnloadedError(UnavailableError):
    """This instance of the model no longer serves the call, which may be repeated on the next instance."""


class LifecycleStatus(Enum):
    """An instance moves down this list, and may skip entries. Only RESTORING can return to OPEN."""

    OPEN = auto()
    RESTORING = auto()  # a restore is waiting for the writer, so long reads are stopped
    CLOSING = auto()  # the writer accepts no jobs, and queries are still served
    FAILED = auto()  # the state is ahead of the log or half changed, so it must be neither served nor saved
    CLOSED = auto()


_WRITABLE_STATUSES = (LifecycleStatus.OPEN, LifecycleStatus.RESTORING)
_READABLE_STATUSES = (*_WRITABLE_STATUSES, LifecycleStatus.CLOSING)


class Lifecycle:
    """An instance's status, and the error that its jobs get once it is closing. Thread-safe."""

    def __init__(self, model_name: str) -> None:
        self.status = LifecycleStatus.OPEN
        self._close_error: LexomeError = ModelUnloadedError(f"model {model_name!r} was unloaded")
        self._lock = threading.Lock()

    @property
    def is_writable(self) -> bool:
        return self.status in _WRITABLE_STATUSES

    @property
    def is_readable(self) -> bool:
        return self.status in _READABLE_STATUSES

    def build_close_error(self) -> LexomeError:
        """Return a copy of the error that closed the instance, so that threads share no traceback."""
        return _copy_error(self._close_error)

    def raise_if_closed(self) -> None:
        """Raise the error that closed the instance, unless it is writable."""
        if not self.is_writable:
            raise self.build_close_error()

    def advance_to(self, status: LifecycleStatus, close_error: LexomeError | None = None) -> bool:
        """Change to `status` unless the instance has reached it already, and return whether the status changed.

        The `close_error` of the change that ends writability is kept. The default is a ModelUnloadedError.
        """
        with self._lock:
            if status.value <= self.status.value:
                return False
            if close_error is not None and self.is_writable:
                self._close_error = close_error
            self.status = status
            return True

    @contextmanager
    def mark_restoring(self) -> Iterator[None]:
        """Have the status RESTORING in this context, and return to OPEN unless the instance was closed in it."""
        self.advance_to(LifecycleStatus.RESTORING)
        try:
            yield
        finally:
            with self._lock:
                if self.status is LifecycleStatus.RESTORING:
                    self.status = LifecycleStatus.OPEN


def wrap_failure(error: Exception, description: str) -> LexomeError:
    """Return the client's error for a failure of the instance.

    An UnavailableError keeps its type, because a backend recovers from lost shards and the client should retry.
    """
    return _copy_error(error) if isinstance(error, UnavailableError) else LexomeError(f"{description}: {error!r}")


def _copy_error(error: LexomeError) -> LexomeError:
    return type(error)(*error.args)
