"""A panel: a range of outcomes with their columns of every matrix. It is the unit of growth and of placement.

Vectors are rows, so W is cues × outcomes. `ndl/learner.py` defines the matrices.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from lexome_server.learners.base import WriteLockFactory
from lexome_server.learners.ndl.sharding.device import DeviceMatrix, PanelDevice
from lexome_server.numerics.sparse_batch import Floats


class Panel:
    """The outcomes `first_outcome : first_outcome + width`. A column without a label is an outcome that never occurs.

    Attributes:
        column_offset: The panel's first column in a result that concatenates the shard's panels.
        applied_count: The number of pending rows that this panel's D0 and V already include.
    """

    def __init__(
        self, first_outcome: int, column_offset: int, dtype: np.dtype[Any], device: PanelDevice, with_v: bool
    ) -> None:
        self.first_outcome = first_outcome
        self.column_offset = column_offset
        self.width = 0
        self.dtype = dtype
        self.device = device
        self.w = device.create_matrix(dtype)  # (cue_count, width)
        self.d = device.create_matrix(dtype)  # D0: (outcome_count, width), or no rows while D is the identity
        self.a = device.create_matrix(dtype)  # (max_pending_count, width)
        self.r = device.create_matrix(dtype)  # (max_pending_count, width)
        self.v = device.create_matrix(dtype) if with_v else None  # W D0: (cue_count, width)
        self.applied_count = 0

    @property
    def outcomes(self) -> slice:
        return slice(self.first_outcome, self.first_outcome + self.width)

    @property
    def column_capacity(self) -> int:
        return self.w.column_capacity

    def get_matrix(self, matrix_name: str) -> DeviceMatrix:
        """Return the panel's part of the matrix "W", "D", "A", "R" or "V"."""
        if matrix_name == "W":
            return self.w
        matrix = {"D": self.d, "A": self.a, "R": self.r, "V": self.v}[matrix_name]
        if matrix is None:
            raise KeyError(f"the panel at outcome {self.first_outcome} has no matrix {matrix_name}")
        return matrix

    def reserve_capacity(
        self,
        *,
        width: int,
        column_capacity: int,
        cue_count: int,
        d_row_count: int,
        pending_row_count: int,
        write_lock: WriteLockFactory,
    ) -> None:
        """Grow to `width` columns, and extend D0 with the identity. A reallocation allocates `column_capacity`."""
        if width <= self.column_capacity:
            column_capacity = self.column_capacity
        diagonal_start = max(self.d.row_count, self.first_outcome)
        new_diagonal = np.arange(diagonal_start, min(d_row_count, self.first_outcome + width))
        row_counts = [
            (self.w, cue_count),
            (self.v, cue_count),
            (self.a, pending_row_count),
            (self.r, pending_row_count),
            (self.d, d_row_count),
        ]
        for matrix, row_count in row_counts:
            if matrix is not None:
                with nullcontext() if matrix.has_capacity(row_count, column_capacity) else write_lock():
                    matrix.reserve_capacity(row_count, column_capacity)
        if new_diagonal.size:
            self.d.data[new_diagonal, new_diagonal - self.first_outcome] = 1
        self.width = width

    def remove_applied_rows(self, applied_count: int, pending_count: int) -> None:
        """Remove the first `applied_count` of the `pending_count` rows of A and R, and move the others up."""
        for matrix in self.a, self.r:
            # PyTorch cannot copy between overlapping ranges, so the rows move in chunks.
            for start in range(applied_count, pending_count, applied_count):
                stop = min(start + applied_count, pending_count)
                matrix.data[start - applied_count : stop - applied_count] = matrix.data[start:stop]
        self.applied_count = 0


class PanelExport(NamedTuple):
    """One panel's part of a matrix, on the host, for other shards."""

    first_outcome: int
    values: Floats


def select_remote_exports(exports_by_shard: Sequence[list[PanelExport]], own_shard_index: int) -> list[PanelExport]:
    """Return the exports of all shards except `own_shard_index`."""
    return [
        export
        for shard_index, exports in enumerate(exports_by_shard)
        if shard_index != own_shard_index
        for export in exports
    ]
