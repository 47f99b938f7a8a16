"""Concurrency limits, cancellation and shutdown for the calls of an asyncio client."""

import asyncio
import math
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from typing import Any, Literal, TypeVar

from lexome.aio.cancellable_connection import CancellableConnection
from lexome.aio.iterator_bridges import AsyncToSyncIterator, flush_active_sources
from lexome.aio.thread_future import ThreadFuture
from lexome.operations.partial_results import add_learned_count_note, attach_partial_result
from lexome.transport.connection import Connection
from lexome_protos.errors import DeadlineExceededError, UnavailableError

Result = TypeVar("Result")
CallCategory = Literal["query", "change", "stream"]

# As on the server, each category has a separate limit, so that none starves another. These are well below the server's
# limits, so a `gather` of thousands of calls is queued instead of rejected.
_MAX_CONCURRENT_CALLS: dict[CallCategory, int] = {"query": 32, "change": 64, "stream": 256}
_THREAD_EXIT_TIMEOUT_SECONDS = 1  # after a cancellation; only a thread that is blocked in the user's code needs longer


class ActiveCall:
    """One call of the synchronous client: its connection, its thread, and the tasks that read its async sources."""

    def __init__(self, shared_connection: Connection) -> None:
        self.connection = CancellableConnection(shared_connection)
        self._futures: list[asyncio.Future[None]] = []
        self._thread_future: ThreadFuture[Any] | None = None

    def bridge_source(self, source: AsyncIterable[Any], model_name: str | None) -> AsyncToSyncIterator:
        """Make `source` readable by the call's thread. `model_name` is the model that may learn from it, if any."""
        bridge = AsyncToSyncIterator(source, self.connection, model_name)
        self._futures.append(bridge.reader_task)
        return bridge

    def to_sync_argument(self, argument: Any, model_name: str | None) -> Any:
        """Convert an async iterable or an iterator to an iterator that stops on cancellation. Keep other values."""
        if isinstance(argument, AsyncIterable):
            return self.bridge_source(argument, model_name).iter_items()
        return self.connection.iter_until_cancelled(argument) if isinstance(argument, Iterator) else argument

    def start_thread(self, function: Callable[[], Result]) -> ThreadFuture[Result]:
        thread_future = ThreadFuture(function)
        self._thread_future = thread_future
        self._futures.append(thread_future.finished)
        return thread_future

    async def cancel_and_wait(self) -> None:
        """Cancel whatever is still running, and wait briefly for the thread and the reader tasks to exit."""
        self.connection.cancel()
        pending_futures = [future for future in self._futures if not future.done()]
        if pending_futures:
            await asyncio.wait(pending_futures, timeout=_THREAD_EXIT_TIMEOUT_SECONDS)

    def copy_partial_result(self, cancellation: asyncio.CancelledError) -> None:
        """Copy `learned` and `rows` from the exception that ended the thread to `cancellation`."""
        error = self._thread_future.error if self._thread_future else None
        learned_count = getattr(error, "learned", None)
        if learned_count is not None:
            attach_partial_result(cancellation, learned_count=learned_count, rows=getattr(error, "rows", None))
        if learned_count:
            add_learned_count_note(cancellation, learned_count)


class Dispatcher:
    """Starts and tracks the calls that share `connection`. It belongs to one event loop."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._semaphores = {category: asyncio.Semaphore(limit) for category, limit in _MAX_CONCURRENT_CALLS.items()}
        self._start_locks = {category: asyncio.Lock() for category in (*_MAX_CONCURRENT_CALLS, None)}
        self._active_calls: set[ActiveCall] = set()
        self._is_closed = False
        self._last_success_time = -math.inf
        self._last_timeout_time = -math.inf

    async def run_in_thread(
        self,
        category: CallCategory,
        model_name: str | None,
        function: Callable[..., Result],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Result:
        """Return `function(connection, *args, **kwargs)`, with async iterables converted to iterators.

        Args:
            category: The concurrency limit that applies.
            model_name: The model that the call uses, if any.
            function: A blocking function, whose first argument is a CancellableConnection.
            *args: Its other positional arguments.
            **kwargs: Its keyword arguments.
        """
        # A source may be infinite or wait for another call, so a call that reads one must not occupy a slot.
        reads_source = any(isinstance(argument, AsyncIterable | Iterator) for argument in (*args, *kwargs.values()))
        async with self.open_call(None if reads_source else category, model_name) as call:
            sync_args = [call.to_sync_argument(argument, model_name) for argument in args]
            sync_kwargs = {name: call.to_sync_argument(argument, model_name) for name, argument in kwargs.items()}
            thread_future = call.start_thread(lambda: function(call.connection, *sync_args, **sync_kwargs))
            return await thread_future.wait_for_result()

    @asynccontextmanager
    async def open_call(self, category: CallCategory | None, model_name: str | None) -> AsyncIterator[ActiveCall]:
        """Wait for a slot in `category`, unless that is None, and yield a call that is cancelled on exit."""
        if model_name is not None:
            await flush_active_sources(model_name)
        async with self._hold_slot(category):
            # Starting a thread waits for the GIL. Hundreds of starts in one iteration of the loop would stall it.
            async with self._start_locks[category]:
                await asyncio.sleep(0)
            if self._is_closed:
                raise UnavailableError("the client is closed")
            call = ActiveCall(self.connection)
            self._active_calls.add(call)
            try:
                try:
                    yield call
                finally:
                    self._active_calls.discard(call)
                    await call.cancel_and_wait()
            except asyncio.CancelledError as cancellation:
                call.copy_partial_result(cancellation)
                raise

    @asynccontextmanager
    async def _hold_slot(self, category: CallCategory | None) -> AsyncIterator[None]:
        """Wait for a slot. The wait times out if the calls ahead time out, and none has succeeded for that long."""
        if category is None:
            yield
            return
        queued_time = time.monotonic()
        async with self._semaphores[category]:
            progress_time = max(queued_time, self._last_success_time)
            timeout = self.connection.timeout
            if self._last_timeout_time > progress_time and time.monotonic() - progress_time >= timeout:
                raise DeadlineExceededError(
                    f"the calls queued before this one made no progress on the server at {self.connection.address} "
                    f"for {timeout:g} s"
                )
            try:
                yield
            except DeadlineExceededError:
                self._last_timeout_time = time.monotonic()
                raise
            self._last_success_time = time.monotonic()

    async def close(self, close_connection: Callable[[], None]) -> None:
        """Cancel all calls, including those that wait for a blocked source, and run the blocking `close_connection`."""
        self._is_closed = True
        for call in self._active_calls:
            call.connection.cancel()
        close_future = ThreadFuture(close_connection)
        await asyncio.gather(*[call.cancel_and_wait() for call in self._active_calls])
        await close_future.wait_for_result()
