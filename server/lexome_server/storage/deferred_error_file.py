"""A file object for h5py that defers I/O errors.

HDF5 flushes buffers when an object is garbage-collected, and h5py can only ignore an error there. The file would then
be incomplete without any exception. So errors are recorded instead of raised, and the writer checks for them.
"""

import io
from pathlib import Path
from typing import Any


class DeferredErrorFile(io.FileIO):
    """Records the first error, discards later writes, and raises it in `raise_if_failed` and on exit."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "w+")
        self._error: OSError | None = None

    def write(self, buffer: Any, /) -> int:
        remaining = memoryview(buffer).cast("B")
        byte_count = len(remaining)
        try:
            while remaining and self._error is None:
                remaining = remaining[super().write(remaining) :]
        except OSError as error:
            self._error = error
        return byte_count

    def readinto(self, buffer: Any, /) -> int:
        """Fill `buffer`, with zeros past the end of the file and after any error.

        HDF5 reads back what it wrote for a dataset of strings, and follows the heap addresses in it. h5py ignores the
        returned count, so after a dropped write a short read would leave uninitialized addresses, and HDF5 would crash.
        """
        view = memoryview(buffer).cast("B")
        byte_count = 0
        try:
            if self._error is None:
                byte_count = super().readinto(view)
        except OSError as error:
            self._error = error
        view[byte_count:] = bytes(len(view) - byte_count)
        return len(view)

    def truncate(self, size: int | None = None, /) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._error = self._error or error
            return 0

    def raise_if_failed(self) -> None:
        """Raise the first error of a read, write or truncation."""
        if self._error is not None:
            raise self._error

    def __exit__(self, *_: object) -> None:
        """Close the file, and raise a recorded error in place of any that HDF5 raised because of it."""
        self.close()
        self.raise_if_failed()
