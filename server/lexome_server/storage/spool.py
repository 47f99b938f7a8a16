"""Buffering a call's requests or responses in a temporary file."""

import os
import pickle
from collections.abc import Iterator
from typing import IO, Any, Generic, TypeVar

from lexome_server.storage.filesystem import Disk

Item = TypeVar("Item")

_UNCHECKED_BYTES = 8 * 2**20  # a spool up to this size is accepted even if the disk is full


class Spool(Generic[Item]):
    """A sequence of pickled items. Add all items first; then one reader at a time can iterate, repeatedly."""

    def __init__(self, disk: Disk, file: IO[bytes], purpose: str) -> None:
        """`purpose` is a noun phrase for the error message of a full disk."""
        self.file = file
        self._disk = disk
        self._purpose = purpose

    def add_item(self, item: Item) -> None:
        pickle.dump(item, self, pickle.HIGHEST_PROTOCOL)

    def write(self, data: Any) -> None:
        """Implement the file protocol for `pickle`, which passes large arrays without copying them."""
        self.require_free_space(memoryview(data).nbytes)
        self.file.write(data)

    def require_free_space(self, additional_bytes: int) -> None:
        """Raise ExhaustedError unless the spool can grow by `additional_bytes`."""
        if self.file.tell() + additional_bytes > _UNCHECKED_BYTES:
            self._disk.require_free_space(additional_bytes, self._purpose)

    def __iter__(self) -> Iterator[Item]:
        return iter_spooled_items(self.file)


def iter_spooled_items(file: IO[bytes]) -> Iterator[Any]:
    """Yield the items that a Spool wrote to `file`, possibly in another process."""
    end_offset = file.seek(0, os.SEEK_END)
    file.seek(0)
    while file.tell() < end_offset:
        yield pickle.load(file)
