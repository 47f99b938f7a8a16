"""The chunks in which analyses produce large tables and matrices."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_ROWS_PER_CHUNK = 100_000

# An array of floats or of non-negative integers, a list of labels, or a tuple with a list of labels for each row.
Column = NDArray[Any] | list[str] | tuple[list[str], ...]
# Consecutive rows of a table, by column name.
TableChunk = dict[str, Column]


@dataclass(frozen=True)
class MatrixHeader:
    """The row and column labels of a matrix, and the model's version. The elements follow in `MatrixChunk`s."""

    rows: list[str]
    columns: list[str]
    dtype: str
    events_seen: int
    revision: int


@dataclass(frozen=True)
class MatrixChunk:
    """The next elements of a matrix, in row-major order. The array may have any shape."""

    elements: NDArray[np.floating[Any]]


def concatenate_tables(tables: Sequence[TableChunk]) -> TableChunk:
    """Return the rows of all `tables`, which must have the same columns."""
    if not tables:
        return {}
    return {name: _concatenate_columns([table[name] for table in tables]) for name in tables[0]}


def _concatenate_columns(columns: list[Any]) -> Column:
    if isinstance(columns[0], np.ndarray):
        return np.concatenate(columns)
    values = chain.from_iterable(columns)
    return list(values) if isinstance(columns[0], list) else tuple(values)
