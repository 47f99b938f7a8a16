"""Moving a call's data to disk, so that the call holds no request memory while it waits.

Spilling is optional. If the disk is full or no file descriptor is free, the data stays in memory under its
reservation, which costs concurrency but fails no call.
"""

import io
import pickle
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, Any, Generic, TypeVar

from lexome_protos.errors import InvalidInputError
from lexome_server.rpc.request_memory import UNRESERVED_BYTES
from lexome_server.storage.filesystem import Disk

Item = TypeVar("Item")


class SpillFile:
    """A temporary file, which is created on the first write. It may be written again after `close`."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._file: IO[bytes] | None = None
        self._size_bytes = 0

    def try_append(self, data: bytes | bytearray) -> Callable[[], bytes] | None:
        """Write `data`, and return a function that reads it back, or None if it cannot be written."""
        try:
            if len(data) > self._disk.get_free_bytes():
                return None
            with self._open_at(self._size_bytes) as raw_file:
                if raw_file.write(data) != len(data):
                    return None
        except OSError:
            return None
        offset = self._size_bytes
        self._size_bytes += len(data)
        return partial(self._read_range, offset, len(data))

    def close(self) -> None:
        """Delete the contents."""
        if self._file is not None:
            self._file.close()
        self._file = None
        self._size_bytes = 0

    def _read_range(self, offset: int, byte_count: int) -> bytes:
        with self._open_at(offset) as raw_file:
            return raw_file.read(byte_count)

    def _open_at(self, offset: int) -> io.FileIO:
        """Return an unbuffered view of the file, in which a failed write does not make later reads fail."""
        if self._file is None:
            self._file = self._disk.create_spooled_file(1)
        raw_file = io.FileIO(self._file.fileno(), "r+", closefd=False)
        raw_file.seek(offset)
        return raw_file


def can_spill(disk: Disk, byte_count: int) -> bool:
    """Return whether two more temporary files can be opened, with `byte_count` bytes in total."""
    with closing(SpillFile(disk)) as first_file, closing(SpillFile(disk)) as second_file:
        can_open = all(file.try_append(b"") is not None for file in (first_file, second_file))
    return can_open and byte_count <= disk.get_free_bytes()


@dataclass(slots=True)
class ItemHandle(Generic[Item]):
    """An item that is in memory or on disk.

    Attributes:
        load: Returns the item. It is valid until the next handle is requested.
        byte_count: The memory that the loaded item takes.
        row_count: The number of inputs that the item covers.
    """

    load: Callable[[], Item]
    byte_count: int
    row_count: int


def create_item_handle(item: Item, byte_count: int, row_count: int) -> ItemHandle[Item]:
    """Return the handle of an item that is in memory."""
    return ItemHandle(lambda: item, byte_count, row_count)


def prefetch_items(source: Generator[ItemHandle[Item], None, None], disk: Disk) -> Iterator[ItemHandle[Item]]:
    """Exhaust `source`, so that it releases its reservations, and then yield its items in order.

    Up to `UNRESERVED_BYTES` of the items stay in memory, and the others are spilled. An item that cannot be spilled
    is yielded while `source` is suspended, and so is still covered by the reservations of `source`.

    Raises:
        InvalidInputError: `source` raised it. The items before the error are yielded first.
    """
    pending_handles: deque[ItemHandle[Item]] = deque()
    unreserved_bytes = 0
    input_error = None
    with closing(SpillFile(disk)) as file, closing(source):
        try:
            for handle in source:
                if unreserved_bytes + handle.byte_count <= UNRESERVED_BYTES:
                    unreserved_bytes += handle.byte_count
                    pending_handles.append(handle)
                else:
                    spilled_handle = _try_spill_item(handle, file)
                    pending_handles.append(spilled_handle or handle)
                    while spilled_handle is None and pending_handles:
                        yield pending_handles.popleft()
                del handle
        except InvalidInputError as error:
            input_error = InvalidInputError(*error.args, event=error.event)  # the traceback refers to the request
        while pending_handles:
            yield pending_handles.popleft()
    if input_error is not None:
        raise input_error


def _try_spill_item(handle: ItemHandle[Item], file: SpillFile) -> ItemHandle[Item] | None:
    read_pickle = file.try_append(pickle.dumps(handle.load(), pickle.HIGHEST_PROTOCOL))
    return None if read_pickle is None else replace(handle, load=partial(_load_pickle, read_pickle))


def _load_pickle(read_pickle: Callable[[], bytes]) -> Any:
    return pickle.loads(read_pickle())
