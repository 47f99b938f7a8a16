"""Counters that show a waiting client that long work, such as loading or saving a model, still advances."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

PROGRESS_INTERVAL_SECONDS = 0.25  # between the progress messages of a streaming call


class ProgressCounter:
    """Counts completed steps. Only a change of `step_count` has a meaning, so concurrent increments need no lock."""

    def __init__(self) -> None:
        self.step_count = 0

    def increment(self) -> None:
        self.step_count += 1


_progress_counters: ContextVar[tuple[ProgressCounter, ...]] = ContextVar("progress_counters", default=())


@contextmanager
def bind_progress_counter(counter: ProgressCounter) -> Iterator[None]:
    """Direct this thread's calls of `report_progress` to `counter`, in addition to the counters already bound."""
    token = _progress_counters.set((*_progress_counters.get(), counter))
    try:
        yield
    finally:
        _progress_counters.reset(token)


def report_progress() -> None:
    """Count one completed step of long work on each counter that is bound to this thread."""
    for counter in _progress_counters.get():
        counter.increment()
