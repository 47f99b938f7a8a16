"""Spooling of events to a temporary file, so that they can be read repeatedly or in any order in bounded memory."""

import marshal
import mmap
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Generic, TypeVar

from lexome.wire_format import PackedEvent, PackedEventSource

Item = TypeVar("Item")

_EVENTS_PER_CHUNK = 1024


class Spool(Generic[Item]):
    """Serialized items in a memory-mapped temporary file. The heap holds only one 8-byte offset per item."""

    def __init__(self, buffer: mmap.mmap, offsets: "array[int]") -> None:
        self._buffer = buffer
        self._offsets = offsets

    def iter_items(self, indices: Iterable[int] | None = None) -> Iterator[Item]:
        """Yield the items at `indices`, or by default all items in order."""
        buffer = self._buffer
        offsets = self._offsets
        for index in range(len(offsets) - 1) if indices is None else indices:
            yield marshal.loads(buffer[offsets[index] : offsets[index + 1]])


@contextmanager
def spool_items(items: Iterable[Item]) -> Iterator[Spool[Item]]:
    """Write all `items`, which `marshal` must support, to a temporary file that exists until the block exits."""
    with tempfile.TemporaryFile() as file:
        offsets = array("q", [file.write(b"\0")])  # an empty file cannot be memory-mapped
        for item in items:
            offsets.append(offsets[-1] + file.write(marshal.dumps(item)))  # type: ignore[arg-type]
        file.flush()
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as buffer:
            yield Spool(buffer, offsets)


class SpooledEvents(PackedEventSource):
    """A reiterable copy of an event stream, which is not parsed again."""

    def __init__(self, chunks: Spool[list[PackedEvent]], event_count: int) -> None:
        self._chunks = chunks
        self.event_count = event_count

    def iter_packed(self) -> Iterator[PackedEvent]:
        for chunk in self._chunks.iter_items():
            yield from chunk

    def __length_hint__(self) -> int:
        return self.event_count


@contextmanager
def spool_events(events: Iterator[PackedEvent], report_progress: Callable[[int], None]) -> Iterator[SpooledEvents]:
    """Spool all `events` in chunks, and call `report_progress` with the number written after each chunk."""
    event_count = 0

    def iter_chunks() -> Iterator[list[PackedEvent]]:
        nonlocal event_count
        while chunk := list(islice(events, _EVENTS_PER_CHUNK)):
            yield chunk
            event_count += len(chunk)
            report_progress(event_count)

    with spool_items(iter_chunks()) as chunks:
        yield SpooledEvents(chunks, event_count)
