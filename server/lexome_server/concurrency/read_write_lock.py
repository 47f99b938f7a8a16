"""The lock between a learner's readers and its one writer."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from lexome_protos.errors import DeadlineExceededError
from lexome_server.concurrency.cancellation import MAX_WAIT_SECONDS, wait_until


class ReadWriteLock:
    """A phase-fair lock for one writer thread: read phases and write phases alternate, so neither side starves.

    A waiting writer blocks new readers. While it waits for a slow reader, however, fast readers are still admitted,
    so a long read delays learning but no other query.
    """

    def __init__(self) -> None:
        self._condition = threading.Condition(threading.Lock())
        self._reader_count = 0
        self._slow_reader_count = 0
        self._blocked_reader_count = 0  # readers that wait for the next write to end
        self._woken_reader_count = 0  # readers that waited for the last write, and must enter before the next one
        self._write_count = 0
        self._is_write_requested = False
        self._is_writing = False
        self._write_request_time = 0.0

    def get_writer_delay(self) -> float:
        """Return the seconds for which the writer has been waiting for readers, or 0."""
        is_waiting = self._is_write_requested and not self._is_writing
        return time.monotonic() - self._write_request_time if is_waiting else 0

    @contextmanager
    def read_lock(self, is_slow: bool = False) -> Iterator[None]:
        """Hold the lock for reading. A reader with `is_slow` never overtakes a waiting writer.

        Raises:
            CallCancelledError: The call was cancelled while it waited.
            DeadlineExceededError: The wait exceeded MAX_WAIT_SECONDS.
        """
        with self._condition:
            if self._is_writing or (self._is_write_requested and (is_slow or not self._slow_reader_count)):
                self._wait_for_next_write()
            self._reader_count += 1
            self._slow_reader_count += is_slow
        try:
            yield
        finally:
            with self._condition:
                self._reader_count -= 1
                self._slow_reader_count -= is_slow
                if self._is_write_requested:
                    self._condition.notify_all()

    def _wait_for_next_write(self) -> None:
        initial_write_count = self._write_count

        def has_write_ended() -> bool:
            return self._write_count > initial_write_count

        self._blocked_reader_count += 1
        try:
            wait_until(lambda seconds: self._condition.wait_for(has_write_ended, seconds), "a change")
        finally:
            if has_write_ended():
                self._woken_reader_count -= 1
            else:
                self._blocked_reader_count -= 1

    @contextmanager
    def write_lock(self) -> Iterator[None]:
        """Hold the lock for writing. The wait is not cancellable, because a maintenance step may be half complete.

        Raises:
            DeadlineExceededError: The wait exceeded MAX_WAIT_SECONDS.
        """
        try:
            with self._condition:
                self._write_request_time = time.monotonic()
                self._is_write_requested = True
                if not self._condition.wait_for(self._has_no_readers, MAX_WAIT_SECONDS):
                    raise DeadlineExceededError(f"a change waited more than {MAX_WAIT_SECONDS:g} s for queries")
                self._is_writing = True
            yield
        finally:
            with self._condition:
                self._is_write_requested = False
                self._is_writing = False
                self._write_count += 1
                self._woken_reader_count += self._blocked_reader_count
                self._blocked_reader_count = 0
                self._condition.notify_all()

    def _has_no_readers(self) -> bool:
        return not self._reader_count and not self._woken_reader_count
