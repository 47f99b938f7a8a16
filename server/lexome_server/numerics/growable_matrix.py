"""Zero-initialized matrices that grow with amortized reallocation."""

import copy
import mmap
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar, cast

import numpy as np

from lexome_server.concurrency.parallel import parallel_map, split_range
from lexome_server.numerics.sparse_batch import Floats

_HAS_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage").exists()
_HUGE_PAGE_BYTES = 2**21
_MOVE_CHUNK_BYTES = 2**25


class SliceableArray(Protocol):
    """The operations that `GrowableMatrix` needs from its backing array."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, key: Any, /) -> Any: ...


ArrayT = TypeVar("ArrayT", bound=SliceableArray)


class GrowableMatrix(ABC, Generic[ArrayT]):
    """A matrix with spare capacity. A subclass allocates the memory.

    Attributes:
        data: The backing array, of shape (row_capacity, column_capacity).
        row_count: The number of rows that are in use.
    """

    _GROWTH_FACTOR: ClassVar[float]

    def __init__(self, empty_array: ArrayT) -> None:
        self.data = empty_array
        self.row_count = 0

    @property
    def active_rows(self) -> ArrayT:
        """A view of the first `row_count` rows."""
        rows: ArrayT = self.data[: self.row_count]
        return rows

    @property
    def column_capacity(self) -> int:
        return self.data.shape[1]

    def zeros_like(self) -> Self:
        """Return a matrix of zeros with the same row count and capacity."""
        matrix = copy.copy(self)
        matrix.data = self._allocate_zeros(*self.data.shape)
        return matrix

    def has_capacity(self, row_count: int, column_count: int) -> bool:
        """Return whether `reserve_capacity` can provide this shape without a reallocation."""
        row_capacity, column_capacity = self.data.shape
        return row_count <= row_capacity and column_count <= column_capacity

    def reserve_capacity(self, row_count: int, column_count: int) -> None:
        """Grow to at least this shape. Unless `has_capacity` is true, the caller must exclude all readers."""
        if not self.has_capacity(row_count, column_count):
            row_capacity, column_capacity = self.data.shape
            new_data = self._allocate_zeros(
                max(int(self._GROWTH_FACTOR * row_count), row_capacity), max(column_count, column_capacity)
            )
            if column_capacity and self.row_count:
                self._move_rows(self.data, new_data)
            self.data = new_data
        self.row_count = max(self.row_count, row_count)

    @abstractmethod
    def prefault_pages(self) -> None:
        """Make the operating system back the active rows with physical memory."""

    @abstractmethod
    def _allocate_zeros(self, row_count: int, column_count: int) -> ArrayT:
        """Return a new backing array with the dtype of `data`."""

    @abstractmethod
    def _move_rows(self, source: ArrayT, destination: ArrayT) -> None:
        """Copy the active rows to the top left of `destination`. `source` is invalid afterwards."""


class HostMatrix(GrowableMatrix[Floats]):
    """A growable matrix in this process's memory. Spare rows use only address space until they are written."""

    _GROWTH_FACTOR = 2.0

    def __init__(self, dtype: np.dtype[Any]) -> None:
        super().__init__(np.zeros((0, 0), dtype))

    def prefault_pages(self) -> None:
        self.active_rows.ravel()[:: mmap.PAGESIZE // self.data.itemsize] += 0

    def _allocate_zeros(self, row_count: int, column_count: int) -> Floats:
        return allocate_mapped_zeros((row_count, column_count), self.data.dtype)

    def _move_rows(self, source: Floats, destination: Floats) -> None:
        # The source's pages are freed as they are copied, so a reallocation needs almost no extra memory.
        rows_per_chunk = max(1, _MOVE_CHUNK_BYTES // source.strides[0])
        for start in range(0, self.row_count, rows_per_chunk):
            stop = min(start + rows_per_chunk, self.row_count)
            copy_in_parallel(source[start:stop], destination[start:stop, : source.shape[1]])
            copied_bytes = source[:stop].nbytes // _HUGE_PAGE_BYTES * _HUGE_PAGE_BYTES
            cast(mmap.mmap, source.base).madvise(mmap.MADV_DONTNEED, 0, copied_bytes)


def copy_in_parallel(source: Floats, destination: Floats) -> None:
    """Copy `source` to `destination`, which has the same two-dimensional shape."""
    if source.size:
        # The tasks are small because the latency of page faults varies widely.
        row_slices = split_range(len(source), max(1, 2 * _HUGE_PAGE_BYTES // destination.strides[0]))
        parallel_map(lambda rows: np.copyto(destination[rows], source[rows]), row_slices, 4 * source.size)


def allocate_mapped_zeros(shape: tuple[int, int], dtype: np.dtype[Any]) -> Floats:
    """Return zeros in an anonymous memory map, which is page-aligned and is unmapped when the array is freed."""
    memory_map = mmap.mmap(-1, max(shape[0] * shape[1] * dtype.itemsize, 1), flags=mmap.MAP_PRIVATE)
    if _HAS_HUGE_PAGES:
        memory_map.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray(shape, dtype, memory_map)
