"""Iterators that pass items between an event loop and a thread, in either direction.

The two sides synchronise once per block of items, and the producer is at most two blocks ahead of the consumer.
"""

import asyncio
import queue
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterator, KeysView, Mapping, ValuesView
from contextlib import closing
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from lexome.aio.cancellable_connection import CancellableConnection
from lexome.aio.thread_future import resolve_future_threadsafe
from lexome.operations.learning import flush_active_upload
from lexome.packing import PAUSE, Event

Item = TypeVar("Item")

_BLOCK_ITEM_COUNT = 1024
_TIME_SLICE_SECONDS = 0.002  # for which items that are always ready may keep other tasks from running
_PAUSE_DETECTION_SECONDS = 0.005  # without an item, after which a source counts as paused

# The bridges whose source the current task is reading, outermost first.
_active_bridges: ContextVar[tuple["AsyncToSyncIterator", ...]] = ContextVar("active_bridges", default=())


@dataclass
class _Barrier:
    reached: "asyncio.Future[None]"
    flush_model_name: str | None  # the model that must have learned all earlier items before `reached` completes


@dataclass
class _EndOfSource:
    error: BaseException | None = None


async def flush_active_sources(model_name: str) -> None:
    """If this task is reading a source for the model to learn, wait until the events read so far are learned."""
    for bridge in _active_bridges.get():
        if bridge.model_name == model_name:
            await bridge.add_barrier(flush_model_name=model_name)


class AsyncToSyncIterator:
    """Makes an async source readable by a call's thread, through `iter_items`. All other methods run on the loop.

    Attributes:
        model_name: The model that may learn from the source, if any.
        reader_task: The task that reads the source. It starts reading when the thread requests the first item.
    """

    def __init__(self, source: AsyncIterable[Any], connection: CancellableConnection, model_name: str | None) -> None:
        self.model_name = model_name
        self._source = source
        self._connection = connection
        self._loop = asyncio.get_running_loop()
        self._queue: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._pending_barriers: set[asyncio.Future[None]] = set()
        self._is_closed = False
        self._is_exhausted = False
        self._first_item_requested: asyncio.Future[None] = self._loop.create_future()
        reader_context = copy_context()
        reader_context.run(_active_bridges.set, (*_active_bridges.get(), self))
        self.reader_task = self._loop.create_task(self._read_source(), context=reader_context)
        connection.add_cancel_callback(self._stop_reading)

    def add_barrier(self, flush_model_name: str | None = None) -> "asyncio.Future[None]":
        """Return a future that completes when the thread has consumed all items so far, or the call is cancelled.

        With `flush_model_name`, the thread also waits until that model has learned them.
        """
        reached: asyncio.Future[None] = self._loop.create_future()
        if self._is_closed:
            reached.set_result(None)
        else:
            self._pending_barriers.add(reached)
            reached.add_done_callback(self._pending_barriers.discard)
            self._queue.put(_Barrier(reached, flush_model_name))
        return reached

    def _stop_reading(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self.reader_task.cancel()
            self._queue.put(_EndOfSource())
            for reached in self._pending_barriers:
                resolve_future_threadsafe(reached)

    async def _read_source(self) -> None:
        enqueue = self._queue.put
        item_count = 0
        previous_block_consumed = self._first_item_requested
        try:
            await self._first_item_requested
            time_slice_end = time.monotonic() + _TIME_SLICE_SECONDS
            async for item in self._source:
                if self._is_closed:  # the source has suppressed its cancellation
                    break
                enqueue(_copy_item(item))
                item_count += 1
                if item_count % _BLOCK_ITEM_COUNT == 0:
                    await previous_block_consumed
                    previous_block_consumed = self.add_barrier()
                if time.monotonic() > time_slice_end:
                    await asyncio.sleep(0)
                    time_slice_end = time.monotonic() + _TIME_SLICE_SECONDS
            enqueue(_EndOfSource())
        except BaseException as error:  # the thread raises it after the earlier items
            enqueue(_EndOfSource(error))

    def iter_items(self, *, insert_pauses: bool = False) -> Iterator[Any]:
        """Yield the source's items on the call's thread. With `insert_pauses`, yield PAUSE when the source blocks."""
        if not self._first_item_requested.done():
            resolve_future_threadsafe(self._first_item_requested)
        while not self._is_exhausted:
            try:
                item = self._queue.get(timeout=_PAUSE_DETECTION_SECONDS if insert_pauses else None)
            except queue.Empty:
                yield PAUSE
                item = self._queue.get()
            self._connection.raise_if_cancelled()
            if type(item) is _Barrier:
                if item.flush_model_name is not None:
                    flush_active_upload(item.flush_model_name)
                resolve_future_threadsafe(item.reached)
            elif type(item) is _EndOfSource:
                self._is_exhausted = True
                if item.error is not None:
                    raise item.error
            else:
                yield item


def _copy_item(item: Any) -> Any:
    """Copy an event or input, because its source may modify it. An invalid item is kept for packing to reject."""
    if type(item) is Event:
        return Event(_copy_labels(item.cues), _copy_labels(item.outcomes), item.sequence, item.reset)
    if isinstance(item, (tuple, list)) and len(item) == 2:
        return _copy_labels(item[0]), _copy_labels(item[1])
    return _copy_labels(item)


def _copy_labels(labels: Any) -> Any:
    if type(labels) is list:  # the most common case
        return labels.copy()
    if isinstance(labels, str):
        return labels
    if hasattr(labels, "copy"):
        return labels.copy()
    if isinstance(labels, Mapping):
        return dict(labels)
    return list(labels) if isinstance(labels, Iterator | KeysView | ValuesView) else labels


class SyncToAsyncIterator(Generic[Item]):
    """Makes the results of a call's thread readable by the event loop."""

    def __init__(self, connection: CancellableConnection) -> None:
        self._connection = connection
        self._items: deque[Item] = deque()
        self._item_available: asyncio.Future[None] | None = None
        self._block_permits: queue.SimpleQueue[None] = queue.SimpleQueue()  # one for each further block to produce
        self._block_permits.put(None)
        connection.add_cancel_callback(lambda: self._block_permits.put(None))

    def produce_items(self, items: Generator[Item, None, None]) -> None:
        """Read `items` into the buffer, on the call's thread. This blocks while the buffer is full."""
        last_notified_future = None
        with closing(items):  # otherwise an exception's traceback keeps the stream and its gRPC thread alive
            for item_count, item in enumerate(self._connection.iter_until_cancelled(items), 1):
                self._items.append(item)
                item_available = self._item_available
                if item_available is not None and item_available is not last_notified_future:
                    resolve_future_threadsafe(item_available)
                    last_notified_future = item_available
                if item_count % _BLOCK_ITEM_COUNT == 0:
                    self._block_permits.get()

    async def iter_items(self, producer_finished: "asyncio.Future[None]") -> AsyncGenerator[Item, None]:
        """Yield the buffered items on the loop, until `producer_finished` is done and the buffer is empty."""
        item_count = 0
        time_slice_end = time.monotonic() + _TIME_SLICE_SECONDS
        while self._items or not producer_finished.done():
            if not self._items:
                self._item_available = producer_finished.get_loop().create_future()
                if not self._items:  # the thread may have added an item just before the future existed
                    await asyncio.wait([self._item_available, producer_finished], return_when=asyncio.FIRST_COMPLETED)
                continue
            yield self._items.popleft()
            item_count += 1
            if item_count % _BLOCK_ITEM_COUNT == 0:
                self._block_permits.put(None)
            if time.monotonic() > time_slice_end:
                await asyncio.sleep(0)
                time_slice_end = time.monotonic() + _TIME_SLICE_SECONDS
