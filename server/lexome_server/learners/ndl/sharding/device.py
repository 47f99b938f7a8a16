"""The interface of a device, which stores the matrices of a shard and runs the arithmetic on them."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, NewType, Protocol, Self, TypeVar

import numpy as np

from lexome_server.learners.ndl.staged_batch import NdlStagedBatch
from lexome_server.numerics.growable_matrix import GrowableMatrix, SliceableArray
from lexome_server.numerics.sparse_batch import Floats, Indices, SparseBatchArrays

Item = TypeVar("Item")
Result = TypeVar("Result")
ArrayT = TypeVar("ArrayT", bound=SliceableArray)
SparseT = TypeVar("SparseT")


class DeviceArray(Protocol):
    """An array on any device: only the operations that numpy's arrays and PyTorch's tensors have in common."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def T(self) -> Self: ...
    def __len__(self) -> int: ...
    def __getitem__(self, key: Any, /) -> Self: ...
    def __setitem__(self, key: Any, value: Self | float, /) -> None: ...
    def __matmul__(self, other: Self, /) -> Self: ...
    def __iadd__(self, other: Self, /) -> Self: ...
    def __isub__(self, other: Self, /) -> Self: ...


# A sparse matrix on any device. Only the device that created it can use it.
DeviceSparseMatrix = NewType("DeviceSparseMatrix", object)


class Basis(NamedTuple, Generic[ArrayT]):
    """The fixed factor X of a matrix M = W X that follows the updates of W."""

    matrix: ArrayT  # X
    row_indices: Indices  # for each entry of a batch's targets, its row of X
    target_terms: Floats  # for each such entry, its target term


class Device(Protocol[ArrayT, SparseT]):
    """The operations on dense matrices of the type ArrayT and sparse ones of the type SparseT.

    `Floats` and `Indices` are always numpy's arrays, on the host. The bounds of `columns` are multiples of
    VECTOR_WIDTH.
    """

    thread_count: int  # the number of tiles that `parallel_map` can process concurrently
    max_transpose_outcomes: int  # the outcomes in one call of `copy_transposed`

    def parallel_map(
        self, function: Callable[[Item], Result], items: Sequence[Item], element_count: int
    ) -> list[Result]:
        """Apply `function` to `items`, as `concurrency.parallel.parallel_map` does."""

    def create_matrix(self, dtype: np.dtype[Any]) -> GrowableMatrix[ArrayT]:
        """Return a matrix of shape (0, 0)."""

    def allocate_array(self, shape: tuple[int, int], dtype: np.dtype[Any]) -> ArrayT:
        """Return an uninitialized array."""

    def to_device(self, array: Floats) -> ArrayT:
        """Transfer `array` to the device. The result may share its memory."""

    def to_host(self, array: ArrayT) -> Floats:
        """Transfer `array` to the host. The result may share its memory."""

    def to_device_sparse(self, matrix: SparseBatchArrays) -> SparseT:
        """Transfer `matrix` to the device, for `multiply_sparse_dense`."""

    def copy_array(self, source: ArrayT, destination: ArrayT) -> None: ...

    def multiply_into(self, out: ArrayT, left: ArrayT, right: ArrayT) -> None:
        """Compute `out[:] = left @ right`."""

    def add_product(self, out: ArrayT, left: ArrayT, right: ArrayT) -> None:
        """Compute `out += left @ right`."""

    def multiply_sparse_dense(
        self, sparse_matrix: SparseT, matrix: ArrayT, columns: slice, out: ArrayT, out_offset: int
    ) -> None:
        """Write `sparse_matrix @ matrix[:, columns]` to `out`, from column `out_offset + columns.start`."""

    def flush_and_sum_rows(self, matrix: ArrayT, columns: slice) -> Floats:
        """Flush tiny values in `matrix[:, columns]` to zero, and return the sum of each row."""

    def copy_transposed(
        self, matrix: ArrayT, rows: Indices, columns: Indices, block: ArrayT, into_matrix: bool
    ) -> None:
        """Assign `block[j, i] = matrix[rows[i], columns[j]]`, or the reverse if `into_matrix` is true."""

    def apply_delta_rule(
        self,
        batch: NdlStagedBatch,
        matrix: ArrayT,
        columns: slice,
        *,
        first_outcome: int = 0,
        basis: Basis[ArrayT] | None = None,
        scores_out: ArrayT | None = None,
        after_update: bool = False,
    ) -> None:
        """Update `matrix[:, columns]` for `batch`, as `kernels.apply_delta_rule` defines it.

        Args:
            batch: The events.
            matrix: M, of shape (cue_count, width).
            columns: The columns to process.
            first_outcome: The outcome in column 0, if there is no basis.
            basis: If None, M is W, and the target terms of the outcomes in `columns` are written to `batch`.
            scores_out: If not None, M stays unchanged, and each event's scores are written to `scores_out[:, columns]`.
            after_update: Whether those scores include the event's own update.
        """


# The view that panels have of any device. The type checker rejects numpy-only operations on its arrays.
PanelDevice = Device[DeviceArray, DeviceSparseMatrix]
DeviceMatrix = GrowableMatrix[DeviceArray]
