"""A model's writer: the one thread that makes all changes, and so gives them a total order.

It also runs the reads that need a state without concurrent maintenance. Changes have priority over those.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from lexome_protos.errors import DeadlineExceededError, LexomeError
from lexome_server.concurrency.cancellation import (
    MAX_WAIT_SECONDS,
    POLL_INTERVAL_SECONDS,
    CallCancelledError,
    get_cancellation_check,
)
from lexome_server.concurrency.generators import call_as_generator
from lexome_server.concurrency.parallel import lower_thread_priority
from lexome_server.concurrency.progress import ProgressCounter, bind_progress_counter
from lexome_server.runtime.lifecycle import Lifecycle, wrap_failure
from lexome_server.runtime.maintenance_scheduler import DEFAULT_IDLE_TIMEOUT_SECONDS

Result = TypeVar("Result")

_READ_SLICE_SECONDS = 0.1  # no further read starts once reads have delayed a change for this long
_MAX_READ_BACKOFF_SECONDS = 10.0
_CHANGE_GAP_SECONDS = 0.05  # a longer gap between changes ends the backoff of reads


class WriterJob(Future[Result]):
    """Queued work of one or more steps. Cancellation ends a wait for it, but never while a step is running.

    Attributes:
        step_results: The result of each completed step. The last step's result is also the job's result.
        queued_time: When the job last entered its queue, on the monotonic clock.
    """

    def __init__(self, writer: "WriterThread", steps: Generator[Result, None, Result], is_read: bool) -> None:
        super().__init__()
        self.is_read = is_read
        self.step_results: list[Result] = []
        self.queued_time = time.monotonic()
        self._steps = steps
        self._writer = writer
        self._is_call_cancelled = get_cancellation_check()
        self._is_abandoned = False
        self._last_step_count = writer.get_step_count()
        self._last_progress_time = self.queued_time

    def is_cancelled(self) -> bool:
        """Return whether the job was abandoned, or the call that submitted it was cancelled."""
        return self._is_abandoned or self._is_call_cancelled()

    def poll(self, timeout_seconds: float) -> bool:
        """Wait for at most `timeout_seconds`, and return whether the job is done. A cancelled job leaves the queue.

        Raises:
            DeadlineExceededError: The writer has made no progress for MAX_WAIT_SECONDS.
        """
        if wait([self], timeout_seconds).done:
            return True
        if self.is_cancelled() and self._writer.try_remove_job(self):
            self.set_exception(CallCancelledError())
            return True
        step_count = self._writer.get_step_count()
        if step_count != self._last_step_count:
            self._last_step_count = step_count
            self._last_progress_time = time.monotonic()
        elif time.monotonic() - self._last_progress_time > MAX_WAIT_SECONDS:
            self._is_abandoned = True
            raise _build_stall_error()
        return False

    def result(self, timeout: float | None = None) -> Result:
        """Return the job's result, or raise its error. Without a `timeout`, the wait ends as `poll` describes."""
        while timeout is None and not self.done():
            self.poll(POLL_INTERVAL_SECONDS)
        return super().result(timeout)

    def abandon(self) -> None:
        """Cancel the job, and wait until the writer has stopped using the caller's resources."""
        self._is_abandoned = True
        while not self.done():
            self.poll(POLL_INTERVAL_SECONDS)

    def run_step(self) -> bool:
        """Run the next step on the writer thread, and return whether another one follows."""
        try:
            if self.is_cancelled():
                raise CallCancelledError
            self.step_results.append(next(self._steps))
        except StopIteration as stop:
            self.step_results.append(stop.value)
            self.set_result(stop.value)
            return False
        except Exception as error:
            self.set_exception(error)
            return False
        self.queued_time = time.monotonic()
        return True


class WriterThread:
    """Runs rounds until the model is closing: one step of each queued change, then reads, then maintenance."""

    def __init__(
        self,
        model_name: str,
        lifecycle: Lifecycle,
        run_maintenance: Callable[[bool], float],
        on_failure: Callable[[LexomeError], None],
        progress_counter: ProgressCounter,
    ) -> None:
        """Start the thread.

        Args:
            model_name: For the thread's name.
            lifecycle: The thread ends once this is not writable. Call `wake_up` after such a change.
            run_maintenance: Runs after each round, with an argument that says whether the writer was idle before it.
                Returns how many seconds the writer may wait for a job.
            on_failure: Receives an error of `run_maintenance`, and must advance `lifecycle`.
            progress_counter: Receives the progress that jobs report.
        """
        self._lifecycle = lifecycle
        self._run_maintenance = run_maintenance
        self._on_failure = on_failure
        self._progress_counter = progress_counter
        self._change_queue: deque[WriterJob[Any]] = deque()
        self._read_queue: deque[WriterJob[Any]] = deque()
        self._condition = threading.Condition()
        self._job_step_count = 0
        self._last_change_time = -math.inf
        self._read_backoff_end_time = -math.inf
        self._current_job: WriterJob[Any] | None = None
        self._thread = threading.Thread(target=self._run_loop, name=f"lexome-writer-{model_name}", daemon=True)
        self._thread.start()

    def submit(self, function: Callable[[], Result], is_read: bool = False) -> WriterJob[Result]:
        """Queue `function` as a job of one step. See `submit_steps`."""
        return self.submit_steps(call_as_generator(function), is_read)

    def submit_steps(self, steps: Generator[Result, None, Result], is_read: bool = False) -> WriterJob[Result]:
        """Queue a job that lets other jobs and maintenance run whenever `steps` yields.

        The job is dropped before its next step if this thread's call is cancelled.

        Raises:
            LexomeError: The model is closing or has failed.
        """
        job = WriterJob(self, steps, is_read)
        with self._condition:
            self._lifecycle.raise_if_closed()
            self._get_queue(job).append(job)
            self._condition.notify()
        return job

    def try_remove_job(self, job: WriterJob[Any]) -> bool:
        """Remove `job` from its queue. Returns False if it is running or done."""
        with self._condition:
            is_queued = job in self._get_queue(job)
            if is_queued:
                self._get_queue(job).remove(job)
            return is_queued

    def get_step_count(self) -> int:
        """Return a number that changes while the writer makes progress."""
        return self._job_step_count + self._progress_counter.step_count

    def is_current_job_cancelled(self) -> bool:
        """Return whether the running job is cancelled. This is the cancellation check of a job that may stop early."""
        return self._current_job is not None and self._current_job.is_cancelled()

    def get_change_delay(self, start_time: float) -> float:
        """Return the seconds for which the oldest queued change has waited since `start_time`, or 0."""
        with self._condition:
            if not self._change_queue:
                return 0
            return time.monotonic() - max(start_time, self._change_queue[0].queued_time)

    def wake_up(self) -> None:
        """Make the thread check the lifecycle. If that is closing, queued jobs fail after the current step."""
        with self._condition:
            self._condition.notify()

    def join(self) -> None:
        """Wait for the thread to end. Raises DeadlineExceededError after MAX_WAIT_SECONDS without progress."""
        step_count = None
        while self._thread.is_alive():
            if step_count == self.get_step_count():
                raise _build_stall_error()
            step_count = self.get_step_count()
            self._thread.join(MAX_WAIT_SECONDS)

    def _get_queue(self, job: WriterJob[Any]) -> deque[WriterJob[Any]]:
        return self._read_queue if job.is_read else self._change_queue

    def _run_loop(self) -> None:
        lower_thread_priority()
        idle_timeout_seconds = DEFAULT_IDLE_TIMEOUT_SECONDS
        while self._lifecycle.is_writable:
            is_idle = self._wait_for_jobs(idle_timeout_seconds)
            for _ in range(len(self._change_queue)):
                self._run_job_step(self._change_queue)
                self._last_change_time = time.monotonic()
            if self._read_queue:
                self._run_reads()
            try:
                if self._lifecycle.is_writable:
                    idle_timeout_seconds = self._run_maintenance(is_idle)
            except Exception as error:
                self._on_failure(wrap_failure(error, "the model's maintenance failed"))
        with self._condition:
            for queue in self._change_queue, self._read_queue:
                while queue:
                    queue.popleft().set_exception(self._lifecycle.build_close_error())

    def _wait_for_jobs(self, timeout_seconds: float) -> bool:
        """Wait until a job may run, for at most `timeout_seconds`. Returns whether no job is queued."""

        def has_change_or_is_closing() -> bool:
            return bool(self._change_queue) or not self._lifecycle.is_writable

        with self._condition:
            if self._read_queue:
                self._condition.wait_for(has_change_or_is_closing, min(timeout_seconds, self._get_read_backoff()))
                return False
            return not self._condition.wait_for(lambda: has_change_or_is_closing() or self._read_queue, timeout_seconds)

    def _get_read_backoff(self) -> float:
        """Return the seconds until reads may start, which is 0 or less if they may start immediately."""
        return min(self._read_backoff_end_time, self._last_change_time + _CHANGE_GAP_SECONDS) - time.monotonic()

    def _run_reads(self) -> None:
        """Run queued reads, and then reserve as much time for changes as the reads have delayed them."""
        if self._get_read_backoff() > 0:
            self._progress_counter.increment()  # the changes that the reads wait for are advancing
            return
        start_time = time.monotonic()
        for _ in range(len(self._read_queue)):
            self._run_job_step(self._read_queue)
            if self.get_change_delay(start_time) > _READ_SLICE_SECONDS:
                break
        backoff_seconds = min(self.get_change_delay(start_time), _MAX_READ_BACKOFF_SECONDS)
        self._read_backoff_end_time = time.monotonic() + backoff_seconds

    def _run_job_step(self, queue: deque[WriterJob[Any]]) -> None:
        """Run one step of the first job in `queue`, and move the job to the end if it has more."""
        with self._condition:
            if not queue or not self._lifecycle.is_writable:
                return
            job = queue.popleft()
        self._current_job = job
        with bind_progress_counter(self._progress_counter):
            has_more_steps = job.run_step()
        if has_more_steps:
            with self._condition:
                queue.append(job)
        self._current_job = None
        self._job_step_count += 1


def _build_stall_error() -> DeadlineExceededError:
    return DeadlineExceededError(f"the model's writer has made no progress for {MAX_WAIT_SECONDS:g} s")
