"""Delimited tables as Excel, R and pandas save them: detection of the header, separator, quoting and row names."""

import importlib.util
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import ModuleType

from lexome.io.sources import LineReader, is_code_fence
from lexome_protos.errors import InvalidInputError

Row = tuple[int, list[str]]  # the number of the row's first line, and its cells
HeaderPredicate = Callable[[list[str]], bool]  # receives a line's cells in lower case

PYNDL_COLUMNS = ["cues", "outcomes"]

_SEPARATORS = "\t,;| "
_HEADER_SEARCH_LINE_COUNT = 50
_MAX_CELL_LENGTH = 2**24
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*"')
_NUMBER = re.compile(r"[-+]?[\d.,]*\d(e[-+]?\d+)?", re.IGNORECASE)


def _load_csv_parser() -> ModuleType:
    """Load a private instance of the standard library's CSV parser, with a field size limit of `_MAX_CELL_LENGTH`.

    The limit is module state. Changing it on the shared instance, even temporarily, would affect other threads.
    """
    spec = importlib.util.find_spec("_csv")
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(_MAX_CELL_LENGTH)
    return module


_csv = _load_csv_parser()


@dataclass(frozen=True)
class DelimitedTable:
    """An open file with its detected dialect.

    Attributes:
        column_names: The header's cells. A column of row names has the name "".
        is_quoted: Whether the file quotes every string, as R does.
        first_row_index: The number of lines before the first row.
        is_verbatim: Whether to keep tab-separated cells exactly, without stripping, unquoting or normalizing them.
    """

    lines: LineReader
    column_names: list[str]
    separator: str = "\t"
    is_quoted: bool = False
    first_row_index: int = 0
    is_verbatim: bool = False

    def iter_rows(self) -> Iterator[Row]:
        """Consume the file, and yield the rows that are not blank. Their lengths are not validated."""
        return self._iter_csv_rows() if self.is_quoted or self.separator != "\t" else self._iter_tab_rows()

    def _iter_normalized_lines(self) -> Iterator[str]:
        """Yield the lines in NFC, the form of the cues that a model extracts from text. Some programs save NFD."""
        lines = self.lines.iter_lines(self.first_row_index)
        return lines if self.is_verbatim else map(partial(unicodedata.normalize, "NFC"), lines)

    def _iter_tab_rows(self) -> Iterator[Row]:
        sample = self.lines.sample_lines(self.first_row_index)
        # A space next to an underscore shows that spaces are part of the labels.
        strip_cells = not self.is_verbatim and not any(" _" in line or "_ " in line for line in sample)
        for line_number, line in enumerate(self._iter_normalized_lines(), self.first_row_index + 1):
            cells = line.rstrip("\n").split("\t")
            if strip_cells and (" " in line or "\xa0" in line):
                cells = [cell.strip() for cell in cells]
            if '"' in line and not self.is_verbatim:
                # pyndl does not escape quotation marks in labels. Excel quotes only a cell with one, or with a comma.
                cells = [_unquote_cell(cell) if '"' in cell[1:-1] or "," in cell else cell for cell in cells]
            if (len(cells) > 1 or not is_code_fence(line)) and not line.isspace():
                yield line_number, cells

    def _iter_csv_rows(self) -> Iterator[Row]:
        # R quotes every string, so an unquoted NA in a line with quotes is a missing value.
        separator_pattern = re.escape(self.separator)
        quoted_or_missing = re.compile(
            f"({_QUOTED_CELL.pattern})|(?<![^{separator_pattern}])NA(?={separator_pattern}|$)"
        )
        empty_cell = '""' if self.separator == " " else ""

        def convert_to_standard_csv(line: str) -> str:
            line = _convert_backslash_escapes(line.rstrip(" \n"), self.separator)
            if self.is_quoted and "NA" in line and '"' in line:
                line = quoted_or_missing.sub(lambda match: match[1] or empty_cell, line)
            return line + "\n"

        csv_lines = map(convert_to_standard_csv, self._iter_normalized_lines())
        reader = _csv.reader(csv_lines, delimiter=self.separator, skipinitialspace=True, strict=True)
        while True:
            consumed_line_count = reader.line_num
            line_number = self.first_row_index + consumed_line_count + 1
            try:
                cells = [cell.strip() for cell in next(reader)]
            except StopIteration:
                return
            except _csv.Error as error:
                line_count = reader.line_num - consumed_line_count
                self.lines.source.report_invalid_line(line_number, f"invalid quoting: {error}", line_count)
                continue
            if any(cells) and (len(cells) > 1 or not is_code_fence(cells[0])):
                yield line_number, cells


def find_table(
    lines: LineReader,
    is_header: HeaderPredicate,
    first_line_only: bool = False,
    is_unambiguous_header: HeaderPredicate | None = None,
) -> DelimitedTable | None:
    """Search the first lines for a header with any supported separator.

    Args:
        lines: The open file. No line is consumed.
        is_header: Whether a line's cells are a valid header.
        first_line_only: Whether to examine only the first line, so that no title is allowed.
        is_unambiguous_header: Whether a header cannot be natural-language text. None if the file must be a table.

    Returns:
        The table that starts at the first header, or None if there is none.

    Raises:
        InvalidInputError: It is ambiguous whether a line is the header, or what an unnamed column contains.
    """
    for line_index in range(1 if first_line_only else _HEADER_SEARCH_LINE_COUNT):
        line = lines.peek_line(line_index)
        if line is None:
            break
        is_markdown_row = line.startswith("|")
        for separator in _SEPARATORS:
            names = split_line(line, separator) if separator in line and not is_markdown_row else []
            if len(names) > 1 and is_header([name.lower() for name in names]):
                table = _confirm_header(lines, line_index, names, separator, is_unambiguous_header)
                if table is not None:
                    return table
        if not lines.source.is_reiterable and sum(map(bool, split_line(line, "\t"))) > 1:
            break  # this is a pipe's first event, and waiting for a header would delay it
    return None


def split_line(line: str, separator: str) -> list[str]:
    """Split one line into stripped and unquoted cells, tolerating invalid quoting."""
    line = unicodedata.normalize("NFC", line.strip(" \n").replace("\0", ""))
    reader = _csv.reader([_convert_backslash_escapes(line, separator)], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in next(reader, [])]


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number, with points or commas as its separators."""
    return bool(_NUMBER.fullmatch(cell))


def are_strings_quoted(sample: list[str]) -> bool:
    """Return whether the tab-separated lines in `sample` have non-numeric cells, and all of those are quoted."""
    cells = [cell for line in sample for cell in line.rstrip("\n").split("\t") if cell and not is_number(cell)]
    return bool(cells) and all(map(_QUOTED_CELL.fullmatch, cells))


def _confirm_header(
    lines: LineReader,
    header_index: int,
    names: list[str],
    separator: str,
    is_unambiguous_header: HeaderPredicate | None,
) -> DelimitedTable | None:
    """Return the table with the header at `header_index`, or None if the next lines show that it is a title or text."""
    header_line = lines.peek_line(header_index) or ""
    sample = lines.sample_lines(header_index + 1)
    is_quoted = header_line.lstrip().startswith('"') or are_strings_quoted(sample)
    may_be_text = is_unambiguous_header is not None
    has_text_punctuation = may_be_text and separator != "\t" and f"{separator} " in header_line
    resembles_text = not is_quoted and (separator == " " or has_text_punctuation)
    if resembles_text and not (is_unambiguous_header and is_unambiguous_header([name.lower() for name in names])):
        row_lengths = {*map(len, _split_sample(sample, separator))}
        if len(row_lengths) > 1 or not row_lengths <= {len(names), len(names) + 1}:
            return None
        if may_be_text:
            raise InvalidInputError(
                f"cannot detect the format of {lines.source.name}: line {header_index + 1} may be a table's header or "
                "raw text. Specify the format: table or text"
            )
    _skip_title_lines(lines, header_index, names, separator)
    lines.source.empty_reason = "it has only a header"
    if _has_row_names(lines, names, sample, separator, is_quoted):
        names = ["", *names]
    return DelimitedTable(lines, names, separator, is_quoted, first_row_index=header_index + 1)


def _split_sample(sample: list[str], separator: str) -> list[list[str]]:
    """Split each line, and omit the rows whose cells are all empty."""
    rows = (split_line(line, separator) for line in sample)
    return [row for row in rows if any(row)]


def _convert_backslash_escapes(line: str, separator: str) -> str:
    """Convert quotation marks that R's write.table escaped with a backslash to CSV's doubled ones.

    A line that is already valid CSV is unchanged, because a cell may end in a backslash.
    """
    if '\\"' not in line:
        return line
    cell_pattern = f'(?:{_QUOTED_CELL.pattern}|[^"{separator}]*)'
    is_valid_csv = re.fullmatch(f"{cell_pattern}(?:[{separator}]{cell_pattern})*", line)
    return line if is_valid_csv else line.replace('\\"', '""')


def _skip_title_lines(lines: LineReader, header_index: int, names: list[str], separator: str) -> None:
    """Count the lines above the header as ignored. Raise InvalidInputError if they resemble the table's rows."""
    source = lines.source
    title_rows = [split_line(line, separator) for line in map(lines.peek_line, range(header_index)) if line is not None]
    resembles_row = [sum(map(bool, row)) == sum(map(bool, names)) and separator != " " for row in title_rows]
    if resembles_row and (resembles_row[-1] or sum(resembles_row) > 1):
        raise InvalidInputError(
            f"{source.name}: line {header_index + 1} resembles a header, but the lines above it resemble rows. "
            "Move the header to the first line, or add a blank line below the title"
        )
    title_line_count = sum(any(row) and not is_code_fence(row[0]) for row in title_rows)
    if title_line_count:
        source.ignored_line_counts["above the header"] += title_line_count


def _has_row_names(lines: LineReader, names: list[str], sample: list[str], separator: str, is_quoted: bool) -> bool:
    """Return whether the rows start with an unnamed column of row names, as R's write.table saves them.

    Rows with one cell more than the header may instead end with pyndl's unnamed frequency column.

    Raises:
        InvalidInputError: Both interpretations are possible.
    """
    rows = _split_sample(sample, separator)
    if {*map(len, rows)} != {len(names) + 1} or not any(row[-1] for row in rows):
        return False
    may_have_row_numbers = all(row[0].isdigit() for row in rows)
    may_have_frequencies = any(is_number(row[-1]) for row in rows)
    if is_quoted:
        # R does not quote numbers, so quoted ones may be the frequencies of a pyndl file that has every cell quoted.
        has_pyndl_header = [name.lower() for name in names] == PYNDL_COLUMNS
        is_last_cell_quoted = sample[0].rstrip().endswith('"')
        if not (has_pyndl_header and may_have_frequencies and not may_have_row_numbers and is_last_cell_quoted):
            return True
    elif len({row[0] for row in rows}) < len(rows):  # row names are unique
        return False
    elif len(names) > 2 or not may_have_frequencies:
        # With other separators, the extra cell may result from a decimal comma.
        return may_have_row_numbers or separator in "\t "
    elif not may_have_row_numbers:
        return False
    raise InvalidInputError(
        f"{lines.source.name}: the rows have one column more than the header, which may be row names or frequencies; "
        "name every column"
    )


def _unquote_cell(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if _QUOTED_CELL.fullmatch(cell) else cell
