"""`lexome.read_table`: word lists and other small tables that do not contain events."""

import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from lexome.io.formats import delimited
from lexome.io.formats.delimited import DelimitedTable, Row
from lexome.io.sources import FileSource, LineReader
from lexome_protos.errors import InvalidInputError

if TYPE_CHECKING:
    import pandas

INPUT_COLUMNS = ("word", "text", "cues")

_R_SINGLE_COLUMN_HEADER = re.compile(r'(?:""[\t,; ])?"(\w+)"')
_R_ROW_NUMBER = re.compile(r'"\d+"([\t,; ])"')  # captures the separator
_R_VECTOR_COLUMN = "x"  # the column name that R writes for a vector


def read_table(
    path: str | os.PathLike[str], *, columns: Sequence[str] = INPUT_COLUMNS, encoding: str = "utf-8"
) -> "pandas.DataFrame":
    """Read a word list or a small table, with every cell as a string.

    The separator, quoting and compression are detected. Words such as "NA" and "007" are not converted.

    Args:
        path: The file, or "-" for standard input.
        columns: The header is the first line that contains one of these names, in any case. A file with one item per
            line needs no header, and its column receives the first of these names.
        encoding: The text encoding of the file.

    Returns:
        A DataFrame with all columns of the file except row names. An empty cell is "".

    Raises:
        NotFoundError: The file does not exist.
        InvalidInputError: The file is unreadable or not in `encoding`, a row is invalid, a column name is repeated, or
            the file has several columns and no header.
    """
    import pandas

    header, *rows = read_rows(path, columns, encoding)
    return pandas.DataFrame(rows, columns=header, dtype=object)


def read_rows(path: str | os.PathLike[str], columns: Sequence[str], encoding: str) -> list[list[str]]:
    """Read a file as `read_table` does, without importing pandas. Return the header, followed by the rows."""
    source = FileSource(path, encoding)
    expected_names = [name.lower() for name in columns]

    def is_header(names: list[str]) -> bool:
        return bool({*names} & {*expected_names}) and not any(map(delimited.is_number, names))

    with source.open_lines() as lines:
        table = delimited.find_table(lines, is_header) or _find_r_single_column_table(lines, expected_names)
        rows = list((table or DelimitedTable(lines, [])).iter_rows())
        for line_number, cells in rows:
            if decoding_error := source.find_decoding_error("".join(cells)):
                source.report_invalid_line(line_number, decoding_error)
    return _parse_table_rows(table, rows) if table else _parse_list_rows(source, rows, expected_names)


def _find_r_single_column_table(lines: LineReader, expected_names: list[str]) -> DelimitedTable | None:
    """Detect a vector or a one-column data frame that R saved, with or without row numbers."""
    header_match = _R_SINGLE_COLUMN_HEADER.fullmatch((lines.peek_line(0) or "").strip())
    if not header_match or header_match[1].lower() not in (*expected_names, _R_VECTOR_COLUMN):
        return None
    name = expected_names[0] if header_match[1] == _R_VECTOR_COLUMN else header_match[1]
    row_number_match = _R_ROW_NUMBER.match(lines.peek_line(1) or "")
    if row_number_match:
        return DelimitedTable(lines, ["", name], separator=row_number_match[1], is_quoted=True, first_row_index=1)
    return DelimitedTable(lines, [name], is_quoted=True, first_row_index=1)


def _parse_list_rows(source: FileSource, rows: list[Row], expected_names: list[str]) -> list[list[str]]:
    """Return the header and the rows of a file with one item per line, adding the header if it is absent."""
    items = []
    for line_number, cells in rows:
        item = cells[0].rstrip(",;")
        if any(cells[1:]) or {*item} & {*",;"}:
            source.report_invalid_line(
                line_number, f"the row has several columns, but no header names {' or '.join(expected_names)}"
            )
        if item:
            is_quoted = len(item) > 2 and item[0] == item[-1] == '"'
            items.append([item[1:-1] if is_quoted else item])
    has_header = bool(items) and items[0][0].lower() in expected_names
    return items if has_header else [expected_names[:1], *items]


def _parse_table_rows(table: DelimitedTable, rows: list[Row]) -> list[list[str]]:
    """Return the header and the padded rows, without row names, repeated headers and unnamed empty columns."""
    source = table.lines.source
    names = table.column_names
    for line_number, cells in rows:
        if any(cells[len(names) :]):
            source.report_invalid_line(
                line_number, f"the row has {len(cells)} columns, but the header has {len(names)}"
            )
        cells.extend([""] * (len(names) - len(cells)))
    column_indices = [
        index for index, name in enumerate(names) if name or (index > 0 and any(cells[index] for _, cells in rows))
    ]
    header = [names[index] or f"column_{index + 1}" for index in column_indices]
    for name in header:
        if header.count(name) > 1:
            raise InvalidInputError(f"{source.name}: the header names {name} twice")
    data_rows = [[cells[index] for index in column_indices] for _, cells in rows if cells[: len(names)] != names]
    return [header, *data_rows]
