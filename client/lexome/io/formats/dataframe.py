"""Events from data in memory: a pandas DataFrame, or a pair of matrices."""

from collections.abc import Iterable, Iterator
from itertools import pairwise, repeat
from typing import Any

from lexome.io.columns import REQUIRED_COLUMNS_HINT, ColumnIndices, attach_sequence_cells, parse_frequency
from lexome.io.sources import Record, Source
from lexome.wire_format import EventValidationError, PackedLabels, validate_labels
from lexome_protos.errors import InvalidInputError

_MISSING_VALUE_MESSAGE = (
    "a value is missing. pandas reads empty cells and the labels NA, null and nan as missing values, unless it is "
    "called with keep_default_na=False"
)


class _InMemorySource(Source):
    line_noun = "row"

    def reset_statistics(self) -> None:
        super().reset_statistics()
        self.empty_reason = "it has no rows"


class DataFrameSource(_InMemorySource):
    """A DataFrame with the columns of an event table. Raises InvalidInputError if one is absent or repeated."""

    def __init__(self, frame: Any, skip_invalid_lines: bool) -> None:
        super().__init__("the DataFrame", skip_invalid_lines)
        try:
            indices = ColumnIndices.from_names([str(name).strip().lower() for name in frame.columns])
        except EventValidationError as error:
            raise InvalidInputError(f"{self.name}: {error}") from None
        if indices is None:
            names = ", ".join(map(str, frame.columns))
            raise InvalidInputError(f"{self.name} needs the columns {REQUIRED_COLUMNS_HINT}; it has {names:.200}")
        self._frame = frame
        self._indices = indices

    def read_records(self) -> Iterator[Record]:
        indices = self._indices
        inputs = self._frame.iloc[:, indices.input]
        outcomes = self._frame.iloc[:, indices.outcomes]
        frequencies = repeat(1) if indices.frequency is None else self._frame.iloc[:, indices.frequency]
        missing_mask = inputs.isna().to_numpy() | outcomes.isna().to_numpy()
        sequences = self._get_optional_column(indices.sequence)
        resets = self._get_optional_column(indices.reset)
        has_sequences = indices.has_sequence_columns and self.uses_sequence_columns
        rows = zip(inputs, outcomes, frequencies, missing_mask, sequences, resets, strict=False)
        for row_number, row in enumerate(rows, 1):
            input_cell, outcome_cell, frequency_cell, has_missing_value, sequence_cell, reset_cell = row
            try:
                if has_missing_value:
                    raise EventValidationError(_MISSING_VALUE_MESSAGE)
                event = indices.parse_event(input_cell, outcome_cell)
                if has_sequences:
                    event = attach_sequence_cells(event, sequence_cell, reset_cell)
                frequency = parse_frequency(frequency_cell)
            except (EventValidationError, ValueError) as error:
                self.report_invalid_line(row_number, error)
            else:
                yield event, frequency, row_number

    def _get_optional_column(self, index: int | None) -> Any:
        return repeat(None) if index is None else replace_missing_with_none(self._frame.iloc[:, index])


class MatrixSource(_InMemorySource):
    """Two dense or sparse matrices whose non-zero elements are the values of each event's labels.

    Args:
        cue_matrix: Shape (event_count, cue_count).
        outcome_matrix: Shape (event_count, outcome_count).
        cue_labels: One label per column of `cue_matrix`, or None for the column indices.
        outcome_labels: The same for `outcome_matrix`.

    Raises:
        InvalidInputError: A matrix is not two-dimensional and numeric, or the shapes and labels do not match.
    """

    def __init__(
        self,
        cue_matrix: Any,
        outcome_matrix: Any,
        cue_labels: Iterable[str] | None,
        outcome_labels: Iterable[str] | None,
    ) -> None:
        super().__init__("the matrices", skip_invalid_lines=False)
        self._cues = _LabeledMatrix(cue_matrix, cue_labels, "cues")
        self._outcomes = _LabeledMatrix(outcome_matrix, outcome_labels, "outcomes")
        if cue_matrix.shape[0] != outcome_matrix.shape[0]:
            raise InvalidInputError(
                f"the matrices must have the same row count, got {cue_matrix.shape[0]} and {outcome_matrix.shape[0]}"
            )

    def read_records(self) -> Iterator[Record]:
        rows = zip(self._cues.iter_packed_rows(), self._outcomes.iter_packed_rows(), strict=True)
        for row_number, (cues, outcomes) in enumerate(rows, 1):
            yield (*cues, *outcomes, ""), 1, row_number


class _LabeledMatrix:
    """A CSR copy of a matrix, with one label per column. Error messages name `parameter_name`."""

    def __init__(self, matrix: Any, labels: Iterable[str] | None, parameter_name: str) -> None:
        import numpy as np

        if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
            raise InvalidInputError(
                f"the matrix of {parameter_name} must be two-dimensional and numeric, "
                f"got ndim={matrix.ndim} and dtype={matrix.dtype}"
            )
        self._matrix = copy_to_canonical_csr(matrix, np.float64)
        column_count = self._matrix.shape[1]
        labels = list(map(str, range(column_count))) if labels is None else validate_labels(labels, parameter_name)
        if len(set(labels)) != column_count or len(labels) != column_count:
            raise InvalidInputError(
                f"{parameter_name} must have a different label for each of the {column_count:,} columns"
            )
        self._labels = np.array([label.encode() for label in labels], object)

    def iter_packed_rows(self) -> Iterator[PackedLabels]:
        matrix = self._matrix
        is_binary = (matrix.data == 1).all()
        for start, stop in pairwise(matrix.indptr.tolist()):
            values = None if is_binary else matrix.data[start:stop].tolist()
            yield b"\0".join(self._labels[matrix.indices[start:stop]].tolist()), stop - start, values


def replace_missing_with_none(column: Any) -> Any:
    """Return a copy of the Series `column` with the dtype object, and with None for each missing value."""
    return column.astype(object).where(column.notna(), None)


def copy_to_canonical_csr(matrix: Any, dtype: Any = None) -> Any:
    """Return a CSR copy of a dense or sparse `matrix`, without duplicate entries or explicit zeros."""
    from scipy import sparse

    csr_matrix = sparse.csr_array(matrix, dtype=dtype, copy=True)
    csr_matrix.sum_duplicates()
    csr_matrix.eliminate_zeros()
    return csr_matrix
