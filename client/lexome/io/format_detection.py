"""Detection of a file's format, and dispatch to its parser. An ambiguous file is an error."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from lexome.io.columns import REQUIRED_COLUMNS_HINT
from lexome.io.formats import event_table, json_lines, libsvm
from lexome.io.formats.delimited import DelimitedTable
from lexome.io.options import ReaderOptions
from lexome.io.sources import FileSource, LineReader, Record
from lexome_protos.errors import InvalidInputError

_FORMATS_BY_SUFFIX = {
    **dict.fromkeys([".tab", ".tsv", ".csv"], "table"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl"),
    **dict.fromkeys([".svm", ".libsvm", ".svmlight"], "libsvm"),
}
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*("|$)|\s*\[\s*$')
_INNER_UNDERSCORE = re.compile(r"[^\s_]_[^\s_]")
# In natural-language text, a space follows a comma or semicolon.
_SEPARATOR_WITHOUT_SPACE = re.compile(r'[^\s\d][,;]\w|[,;][^\s\d"\'\u2019\u201d]|^"[^"]*"[,;]"')
_FINAL_PUNCTUATION = re.compile(r"[.!?\u3002\uff01\uff1f]\s*$")
_TAB_AFTER_TEXT = re.compile(r"\S *\t")


def read_records(source: FileSource, options: ReaderOptions, text_options: ReaderOptions) -> Iterator[Record]:
    """Open `source`, detect its format, and yield its records.

    Args:
        source: The file to read.
        options: The options that the user specified. A text option among them requires the format `text`.
        text_options: The options for the format `text`, including any that are inherited from a model.

    Raises:
        InvalidInputError: The file is unreadable, ambiguous or invalid, or `options` do not apply to its format.
    """
    with source.open_lines() as lines:
        format_name, table = _detect_format(lines, options.format)
        explicit_keywords = options.get_changed_text_keywords()
        if format_name != "text" and explicit_keywords:
            raise InvalidInputError(
                f"{next(iter(explicit_keywords))} applies only to raw text, but {source.name} has the format "
                f"{format_name}; specify the format if that is wrong"
            )
        if format_name == "text":
            from lexome.io.formats import plain_text  # its regular expressions are slow to compile

            inherited_items = sorted(text_options.get_changed_text_keywords().items() - explicit_keywords.items())
            if inherited_items:
                assignments = ", ".join(f"{name}={value}" for name, value in inherited_items)
                source.warnings.append(f"Read {source.name} with {assignments}, as stored in the model.")
            yield from plain_text.read_records(lines, text_options)
        elif format_name == "jsonl":
            yield from json_lines.read_records(lines)
        elif format_name == "libsvm":
            yield from libsvm.read_records(lines)
        else:
            is_verbatim = format_name == "pyndl"
            table = table or event_table.create_headerless_table(lines, is_verbatim)
            yield from event_table.read_records(replace(table, is_verbatim=is_verbatim))


def _detect_format(lines: LineReader, explicit_format: str | None) -> tuple[str, DelimitedTable | None]:
    """Return the format's name, and the table if the file has a header.

    `explicit_format` takes precedence over the file name's suffix, and that over the first lines.
    """
    format_name = explicit_format or _FORMATS_BY_SUFFIX.get(lines.source.format_suffix)
    if format_name is None:
        sample = lines.sample_lines()
        if sample and _JSON_START.match(sample[0]):
            return "jsonl", None
        if libsvm.matches_format(sample):
            return "libsvm", None
    elif format_name not in ("table", "pyndl"):
        return format_name, None
    table = event_table.find_table(lines, first_line_only=format_name == "pyndl", may_be_text=format_name is None)
    if table is None and explicit_format is None:
        return _detect_headerless_format(lines, has_table_suffix=format_name == "table"), None
    return format_name or "table", table


def _detect_headerless_format(lines: LineReader, has_table_suffix: bool) -> str:
    """Return "table" or "text". Raise InvalidInputError if the first lines could be either."""
    sample = lines.sample_lines()
    if _matches_majority(sample, _TAB_AFTER_TEXT.search):
        if _matches_majority(sample, _resembles_text_with_tabs):
            raise _build_ambiguity_error(lines, "tabs, and spaces or colons between them")
        return "table"
    if has_table_suffix:
        return "table"
    if not sample:
        return "text"
    sample = lines.sample_lines(wait_for_pipe=True)
    if _matches_majority(sample, _INNER_UNDERSCORE.search):
        raise _build_ambiguity_error(lines, "underscores, but no tabs")
    if _matches_majority(sample, _resembles_csv_row):
        raise _build_ambiguity_error(lines, "columns")
    return "text"


def _matches_majority(sample: list[str], predicate: Callable[[str], object]) -> bool:
    return 2 * sum(bool(predicate(line)) for line in sample) > len(sample)


def _resembles_text_with_tabs(line: str) -> bool:
    return (" " in line.strip() or ":\t" in line) and "_" not in line


def _resembles_csv_row(line: str) -> bool:
    return bool(_SEPARATOR_WITHOUT_SPACE.search(line)) and not _FINAL_PUNCTUATION.search(line)


def _build_ambiguity_error(lines: LineReader, line_features: str) -> InvalidInputError:
    return InvalidInputError(
        f"cannot detect the format of {lines.source.name}: its lines have {line_features}. If it is a table, add a "
        f"header that names {REQUIRED_COLUMNS_HINT}. Otherwise specify the format: pyndl or text"
    )
