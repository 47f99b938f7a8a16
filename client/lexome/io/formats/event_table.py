"""The formats `table` and `pyndl`: delimited tables with one event per row."""

from collections.abc import Iterator
from dataclasses import replace

from lexome.io import columns
from lexome.io.columns import ColumnIndices, parse_frequency, split_labels
from lexome.io.formats import delimited
from lexome.io.formats.delimited import PYNDL_COLUMNS, DelimitedTable
from lexome.io.sources import BYTE_ORDER_MARK, LineReader, Record
from lexome.wire_format import EventValidationError, PackedEvent
from lexome_protos.errors import InvalidInputError

_EVENT_COLUMNS = {*columns.CUE_COLUMNS, *columns.TEXT_COLUMNS, *columns.OUTCOME_COLUMNS, *columns.FREQUENCY_COLUMNS}
_RECOGNIZED_COLUMNS = {"", *_EVENT_COLUMNS, *columns.SEQUENCE_COLUMNS, *columns.RESET_COLUMNS}
# A line is an intended header if it has one name of the first set, or two of the second. "f" is a common label.
_STRONG_HEADER_NAMES = {"cues", "outcomes", "frequency", "lexomes"}
_WEAK_HEADER_NAMES = _EVENT_COLUMNS - {"f"}
_TOTAL_ROW_TITLES = {"total", "totals", "sum", "grand total", "total:"}
_SEPARATOR_NAMES = {"\t": "tab", ",": "comma", ";": "semicolon", "|": "bar", " ": "space"}


def find_table(lines: LineReader, first_line_only: bool, may_be_text: bool) -> DelimitedTable | None:
    """Search the first lines for a header that names an input column and an outcome column.

    Args:
        lines: The open file. No line is consumed.
        first_line_only: Whether to examine only the first line.
        may_be_text: Whether the file could also be raw text.

    Raises:
        InvalidInputError: The header is ambiguous or repeats a column name.
    """
    try:
        return delimited.find_table(
            lines, _is_event_header, first_line_only, _has_only_recognized_columns if may_be_text else None
        )
    except EventValidationError as error:
        raise InvalidInputError(f"{lines.source.name}: {error}") from None


def _is_event_header(names: list[str]) -> bool:
    return ColumnIndices.from_names(names) is not None


def _has_only_recognized_columns(names: list[str]) -> bool:
    return {*names} <= _RECOGNIZED_COLUMNS


def create_headerless_table(lines: LineReader, is_verbatim: bool) -> DelimitedTable:
    """Return a tab-separated table with pyndl's columns.

    Raises:
        InvalidInputError: The first line resembles an incomplete header, or has another separator.
    """
    sample = lines.sample_lines()
    first_line = sample[0] if sample else ""
    cells = max((delimited.split_line(first_line, separator) for separator in "\t,;"), key=len)
    names = {cell.lower() for cell in cells}
    resembles_header = bool(names & _STRONG_HEADER_NAMES) or len(names & _WEAK_HEADER_NAMES) > 1
    if resembles_header or ("\t" not in first_line and len(cells) > 1):
        raise InvalidInputError(
            f"{lines.source.name} needs a header that names {columns.REQUIRED_COLUMNS_HINT}; "
            f"its first line is {first_line.strip()!r:.80}"
        )
    return DelimitedTable(lines, PYNDL_COLUMNS, is_quoted=not is_verbatim and delimited.are_strings_quoted(sample))


def read_records(table: DelimitedTable) -> Iterator[Record]:
    """Yield a record for each valid row of `table`, and report each invalid row to its source."""
    source = table.lines.source
    layout = _RowLayout(table)
    if ignored_columns := layout.get_ignored_columns():
        source.warnings.append(f"Ignored the column(s) {', '.join(ignored_columns):.200} in {source.name}.")
    indices = layout.indices
    input_index = indices.input
    outcome_index = indices.outcomes
    has_sequences = indices.has_sequence_columns and source.uses_sequence_columns
    max_header_cell_length = len(BYTE_ORDER_MARK) + len(layout.column_names[input_index])
    for line_number, cells in table.iter_rows():
        try:
            # Fast path: these two lengths show that the row has no frequency and is not a repeated header.
            if len(cells) == layout.width_without_frequency and len(cells[input_index]) > max_header_cell_length:
                frequency = 1
            elif layout.is_repeated_header(cells):
                continue
            else:
                frequency = layout.parse_row_frequency(cells)
            if not indices.is_text:
                event: PackedEvent = (*split_labels(cells[input_index]), *split_labels(cells[outcome_index]), "")
            elif "\0" in cells[input_index]:
                raise EventValidationError("the text contains NUL")
            else:
                event = indices.parse_event(cells[input_index], cells[outcome_index])
            if has_sequences:
                event = indices.attach_row_sequence(event, cells)
        except (EventValidationError, ValueError) as error:
            source.report_invalid_line(line_number, source.find_decoding_error("".join(cells)) or error)
        else:
            yield event, frequency, line_number


class _RowLayout:
    """The structure of a table's rows, as derived from its header.

    Attributes:
        column_names: The header in lower case.
        width_without_frequency: The cell count of a row without a frequency, or None if every row needs one.
    """

    def __init__(self, table: DelimitedTable) -> None:
        names = [name.lower() for name in table.column_names]
        indices = ColumnIndices.from_names(names)
        assert indices is not None
        self._table = table
        self.column_names = names
        # pyndl's header names two columns, and its rows may have a frequency in a third.
        pyndl_width = len(PYNDL_COLUMNS)
        self._has_pyndl_header = (
            names[:pyndl_width] == PYNDL_COLUMNS and not any(names[pyndl_width:]) and table.separator == "\t"
        )
        self.width_without_frequency: int | None
        if self._has_pyndl_header:
            self.indices = replace(indices, frequency=pyndl_width)
            self.width_without_frequency = pyndl_width
            self._max_width = max(len(names), pyndl_width + 1)
        else:
            self.indices = indices
            self.width_without_frequency = len(names) if indices.frequency is None else None
            self._max_width = len(names)

    def get_ignored_columns(self) -> list[str]:
        indices = self.indices
        used_indices = {indices.input, indices.outcomes, indices.frequency, indices.sequence, indices.reset}
        return [name for index, name in enumerate(self._table.column_names) if name and index not in used_indices]

    def is_repeated_header(self, cells: list[str]) -> bool:
        """Return whether `cells` repeat the header, as in concatenated files. Two non-empty cells are compared.

        Raises:
            EventValidationError: `cells` are a header, but the table started without one.
        """
        leading_cells = [cell.lstrip(BYTE_ORDER_MARK).lower() for cell in cells if cell][:2]
        if leading_cells != [name for name in self.column_names if name][:2]:
            return False
        if not self._table.first_row_index:
            raise EventValidationError("a header follows lines that were parsed as events")
        return True

    def parse_row_frequency(self, cells: list[str]) -> int:
        """Validate a row, and return its frequency, which is 1 if it has none.

        Raises:
            EventValidationError: The row does not match the header, is a row of totals, or has an invalid frequency.
        """
        input_index = self.indices.input
        outcome_index = self.indices.outcomes
        frequency_index = self.indices.frequency
        if len(cells) == 1:
            raise EventValidationError(f"there is no {_SEPARATOR_NAMES[self._table.separator]} between the columns")
        if len(cells) <= max(input_index, outcome_index) or any(cells[self._max_width :]):
            header = ", ".join(name or "(no name)" for name in self.column_names)
            raise EventValidationError(f"the row's {len(cells)} columns do not match the header {header}")
        if frequency_index is None or (self._has_pyndl_header and not any(cells[frequency_index:])):
            return 1
        # In the input column of a row with outcomes, a word such as "total" is a cue.
        has_total_title = cells[0].lower() in _TOTAL_ROW_TITLES and (input_index > 0 or not cells[outcome_index])
        if has_total_title or not (cells[input_index] or cells[outcome_index]):
            raise EventValidationError("the row resembles a row of totals")
        return parse_frequency(cells[frequency_index] if frequency_index < len(cells) else "")
