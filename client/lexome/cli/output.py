"""Printing of results as tables, CSV or JSON. Labels are never interpreted as markup, escape codes or formulas."""

import csv
import io
import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import fields
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Literal

import orjson

from lexome.io.formats.dataframe import replace_missing_with_none
from lexome.io.formula_escaping import escape_formula
from lexome.packing import is_dataframe
from lexome_protos.settings import Settings

if TYPE_CHECKING:
    import pandas
    import xarray
    from _typeshed import DataclassInstance

OutputFormat = Literal["table", "csv", "json"]

_JSON_OPTIONS = orjson.OPT_NON_STR_KEYS | orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_APPEND_NEWLINE
_COLUMN_SEPARATOR = "  "


def escape_unprintable(text: str) -> str:
    """Replace each unprintable character, such as ESC or a line break, with its Python escape sequence."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def print_notice(text: str) -> None:
    """Print one line to standard error."""
    print(escape_unprintable(text), file=sys.stderr)


def print_json(value: Any) -> None:
    """Print `value` as one line of JSON, in UTF-8 regardless of the locale, with null for NaN."""
    sys.stdout.buffer.write(orjson.dumps(value, _to_json_value, _JSON_OPTIONS))


def print_result(result: "DataclassInstance", as_json: bool, as_csv: bool = False) -> None:
    """Print the fields of `result`. In a table or CSV, the items of a field `settings` are listed individually."""
    if as_json:
        print_json(result)
        return
    values = _to_json_value(result)
    if settings := values.pop("settings", None):
        values |= settings.get_applicable_values()
    if as_csv:
        print_csv([list(values), list(values.values())])
    else:
        print_table((name, value) for name, value in values.items() if value not in (None, {}, ""))


def print_dataframe(frame: "pandas.DataFrame", output_format: OutputFormat) -> None:
    """Print `frame` without its index. In JSON, it is a list with one object per row."""
    if output_format == "json":
        print_json(frame)
    elif output_format == "csv":
        print_csv([list(frame.columns)])
        if len(frame):
            _write_csv_rows(zip(*(_format_csv_column(column) for _, column in frame.items()), strict=True))
    else:
        _print_columns([name, *replace_missing_with_none(column).tolist()] for name, column in frame.items())


def print_matrix(matrix: "xarray.DataArray", output_format: OutputFormat) -> None:
    """Print a two-dimensional `matrix` with its labels. In CSV, the corner cell names the dimension of the rows."""
    labels_by_dimension = {str(dimension): matrix[dimension].values.tolist() for dimension in matrix.dims}
    row_labels, column_labels = labels_by_dimension.values()
    if output_format == "json":
        print_json({**labels_by_dimension, "values": matrix.values, **matrix.attrs})
    elif output_format == "csv":
        print_csv([[str(matrix.dims[0]), *column_labels]])
        for label, row in zip(row_labels, matrix.values, strict=True):
            print(_quote_csv_label(str(label)), _format_csv_numbers(row), sep="," if column_labels else "")
    else:
        columns = zip(column_labels, matrix.values.T.tolist(), strict=True)
        _print_columns([["", *row_labels], *([label, *values] for label, values in columns)])


def print_csv(rows: Iterable[Sequence[object]]) -> None:
    _write_csv_rows(map(_format_csv_cell, row) for row in rows)


def print_table(rows: Iterable[Sequence[object]]) -> None:
    """Print `rows`, which must have equal lengths, in left-aligned columns."""
    _print_columns(zip(*rows, strict=True))


def print_row(values: Iterable[object]) -> None:
    """Print the same line as `print_table([values])`, without computing column widths."""
    print(_COLUMN_SEPARATOR.join(map(_format_table_cell, values)))


def _to_json_value(value: Any) -> Any:
    """Convert a DataFrame, array or dataclass to a value that orjson can serialize."""
    if is_dataframe(value):
        names = list(value.columns)
        columns = (replace_missing_with_none(column).tolist() for _, column in value.items())
        return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
    if hasattr(value, "ndim"):
        return orjson.Fragment(_serialize_array(value))
    if isinstance(value, Settings):
        return value.get_applicable_values()
    return {field.name: getattr(value, field.name) for field in fields(value)}


def _serialize_array(array: Any) -> bytes:
    """Return a numpy array as JSON. OPT_SERIALIZE_NUMPY is confined to this call, because it imports numpy."""
    return orjson.dumps(array if array.flags.c_contiguous else array.copy(), option=orjson.OPT_SERIALIZE_NUMPY)


def _write_csv_rows(rows: Iterable[Iterable[object]]) -> None:
    # csv quotes a carriage return only if the line terminator contains one, so CRLF is converted to LF afterwards.
    output = SimpleNamespace(write=lambda line: sys.stdout.write(line[:-2] + "\n"))
    csv.writer(output).writerows(rows)


def _format_csv_column(column: "pandas.Series[Any]") -> Iterable[object]:
    if column.dtype.kind in "fi":
        return _format_csv_numbers(column.to_numpy()).split(",")
    return map(_format_csv_cell, replace_missing_with_none(column).tolist())


def _format_csv_numbers(array: Any) -> str:
    """Join a one-dimensional `array` with commas, formatted as by `_format_csv_cell` but many times faster."""
    text = _serialize_array(array)[1:-1].decode()
    return text.replace("null", "").replace(".0,", ",").removesuffix(".0")


def _quote_csv_label(label: str) -> str:
    buffer = io.StringIO()
    csv.writer(buffer).writerow([_format_csv_cell(label)])
    return buffer.getvalue().removesuffix("\r\n")


def _format_csv_cell(value: object) -> object:
    """Escape a formula, join a list of labels, and convert NaN to an empty cell and 2.0 to 2."""
    match value:
        case str():
            return escape_formula(value)
        case float() if math.isnan(value):
            return None
        case float() if value.is_integer() and abs(value) < 1e15:
            return int(value)
        case list():
            return escape_formula(" ".join(value))
    return value


def _print_columns(columns: Iterable[Iterable[object]]) -> None:
    padded_columns = (_pad_cells(list(map(_format_table_cell, column))) for column in columns)
    sys.stdout.writelines(_COLUMN_SEPARATOR.join(row).rstrip() + "\n" for row in zip(*padded_columns, strict=True))


def _pad_cells(cells: list[str]) -> list[str]:
    """Pad `cells` to the same width on a terminal, where a character can occupy zero, one or two columns."""
    if all(map(str.isascii, cells)):
        width = max(map(len, cells))
        return [cell.ljust(width) for cell in cells]
    from rich.cells import cell_len, set_cell_size

    width = max(map(cell_len, cells))
    return [set_cell_size(cell, width) for cell in cells]


def _format_table_cell(value: object) -> str:
    """Format `value` for a terminal. A mapping or a tuple of labels is summarized by its length."""
    match value:
        case float() if not math.isnan(value):
            return f"{value:,.0f}" if value.is_integer() and 1000 <= abs(value) < 1e12 else f"{value:.5g}"
        case str():
            return escape_unprintable(value)
        case float() | None:
            return "NA"
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case list():
            return escape_unprintable(" ".join(value))
        case dict() | (str(), *_):
            return f"{len(value):,} set"
        case _:
            return escape_unprintable(str(value))
