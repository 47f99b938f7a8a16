"""The progress counter of each model name."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

from lexome_server.concurrency.progress import ProgressCounter


class ProgressCounterTable:
    """A counter exists while a model's loader, or a call that creates the model, refers to it. Thread-safe."""

    def __init__(self) -> None:
        self._counters: WeakValueDictionary[str, ProgressCounter] = WeakValueDictionary()
        self._lock = threading.Lock()

    def get_step_count(self, name: str) -> int:
        counter = self._counters.get(name)
        return counter.step_count if counter else 0

    def get_or_create(self, name: str) -> ProgressCounter:
        with self._lock:
            return self._counters.setdefault(name, ProgressCounter())

    @contextmanager
    def share_counter(self, name: str, alias: str) -> Iterator[None]:
        """Make the model `alias` report its progress as the model `name`."""
        counter = self.get_or_create(name)
        with self._lock:
            self._counters[alias] = counter
        try:
            yield
        finally:
            with self._lock:
                del self._counters[alias]
