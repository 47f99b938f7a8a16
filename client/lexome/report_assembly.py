"""Assembling tables and matrices from streamed responses.

numpy, pandas and xarray are slow to import, so each is imported where it is first needed.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from lexome_protos.v1 import lexome_pb2 as pb

if TYPE_CHECKING:
    import pandas
    import xarray
    from numpy.typing import NDArray


class ReportAccumulator:
    """Collects the contents of one call's reports.

    Attributes:
        learned_count: The number of learned events, from the latest receipt.
        model_version: The keys "events_seen" and "revision". They are valid after the last report.
        evaluations: An evaluation for each score type.
        pruning: The summary of a pruning call.
        matrix: The pieces of the call's matrix.
        tables: The chunks of the call's table.
    """

    def __init__(self) -> None:
        self.learned_count = 0
        self.model_version: dict[str, int] = {}
        self.evaluations: list[pb.Evaluation] = []
        self.pruning = pb.Pruning()
        self.matrix = MatrixAccumulator()
        self.tables: list[pb.Table] = []

    def add_report(self, report: pb.Report) -> None:
        self.evaluations += report.evaluations
        if report.HasField("rows"):
            self.tables.append(report.rows)
        if report.HasField("matrix"):
            self.matrix.add_piece(report.matrix)
        if report.HasField("pruning"):
            self.pruning = report.pruning
        if report.HasField("receipt"):
            self.learned_count = report.receipt.learned
        self.model_version = {"events_seen": report.events_seen, "revision": report.revision}

    def build_dataframe(self) -> "pandas.DataFrame":
        """Return all rows received so far, with `model_version` as the DataFrame's `attrs`."""
        dataframe = build_dataframe(self.tables)
        dataframe.attrs = dict(self.model_version.items())
        return dataframe


def build_dataframe(tables: Iterable[pb.Table]) -> "pandas.DataFrame":
    """Concatenate the rows of `tables`, which have the same columns. An empty label becomes a missing value."""
    import numpy as np
    import pandas

    chunks_by_column: dict[str, list[NDArray[Any]]] = {}
    for table in tables:
        for column in table.columns:
            chunks_by_column.setdefault(column.name, []).append(_parse_column(column))
    return pandas.DataFrame({name: np.concatenate(chunks) for name, chunks in chunks_by_column.items()})


def _parse_column(column: pb.Column) -> "NDArray[Any]":
    import numpy as np

    match column.WhichOneof("kind"):
        case "numbers":
            return np.array(column.numbers.cells[:], np.float64)
        case "counts":
            return np.array(column.counts.cells[:], np.int64)
        case "texts":
            return np.array([text or None for text in column.texts.cells], object)
        case _:
            return np.fromiter((label_list.labels[:] for label_list in column.lists.cells), object)


class MatrixAccumulator:
    """Assembles a matrix from its pieces: a header, then all labels, and then the elements in row-major order."""

    def __init__(self, pieces: Iterable[pb.MatrixPiece] = ()) -> None:
        self._header = pb.MatrixPiece()
        self._row_labels: list[str] = []
        self._column_labels: list[str] = []
        self._buffer: Any = b""  # an array of bytes, which is allocated when the first elements arrive
        self._received_bytes = 0
        for piece in pieces:
            self.add_piece(piece)

    def add_piece(self, piece: pb.MatrixPiece) -> None:
        import numpy as np

        if piece.dtype:
            self._header = piece
        self._row_labels += piece.rows
        self._column_labels += piece.columns
        data = piece.cells
        if not data:
            return
        if not self._received_bytes:
            element_count = len(self._row_labels) * len(self._column_labels)
            self._buffer = np.empty(element_count * np.dtype(self._header.dtype).itemsize, np.uint8)
        self._buffer[self._received_bytes : self._received_bytes + len(data)] = np.frombuffer(data, np.uint8)
        self._received_bytes += len(data)

    def build_data_array(self, name: str, dims: list[str]) -> "xarray.DataArray":
        """Return the complete matrix without copying it. `dims` names the row and the column dimension."""
        import numpy as np
        import xarray

        row_dimension, column_dimension = dims
        elements = np.frombuffer(self._buffer, np.dtype(self._header.dtype).newbyteorder("<"))
        return xarray.DataArray(
            elements.reshape(len(self._row_labels), len(self._column_labels)),
            coords=[
                (row_dimension, np.array(self._row_labels, object)),
                (column_dimension, np.array(self._column_labels, object)),
            ],
            name=name,
            attrs={"events_seen": self._header.events_seen, "revision": self._header.revision},
        )
