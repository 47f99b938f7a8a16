"""Conversion of a row's cells to an event, by column name. Tables, DataFrames and JSON objects share this logic."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from lexome.wire_format import (
    NO_LABELS,
    EventValidationError,
    PackedEvent,
    PackedLabels,
    attach_sequence,
    pack_event,
    pack_labels,
)

# The accepted names of each column, in order of precedence.
CUE_COLUMNS = ("cues", "cue")
TEXT_COLUMNS = ("sentence", "text", "utterance")
OUTCOME_COLUMNS = ("outcomes", "outcome", "lexomes", "lexomes in the message", "labels", "label", "tags")
FREQUENCY_COLUMNS = ("frequency", "freq", "f", "frequencies", "count")
SEQUENCE_COLUMNS = ("sequence",)
RESET_COLUMNS = ("reset",)

REQUIRED_COLUMNS_HINT = "cues, sentence or text, and outcomes, lexomes or labels"
IGNORE_SEQUENCES_HINT = "if the columns sequence and reset have another meaning, set the option ignore_sequences"

_RESET_VALUES = {
    **dict.fromkeys(["", "0", "0.0", "false", "no", "f"], False),
    **dict.fromkeys(["1", "1.0", "true", "yes", "t"], True),
}
_MAX_FREQUENCY_DIGITS = 12
_MAX_FREQUENCY = 10**_MAX_FREQUENCY_DIGITS
_UNDERSCORE_TO_NUL = bytes.maketrans(b"_", b"\0")
_TEXT_OUTCOME_SEPARATOR = re.compile(r"[\s_,;]+")
_PYTHON_LIST = re.compile(r"""\[(?:'[^']*'|"[^"]*")(?:,? (?:'[^']*'|"[^"]*"))*\]|\[\]""")
_AMBIGUOUS_THOUSANDS = re.compile(r"\d{1,3}[.,]\d{3}")


@dataclass(frozen=True)
class ColumnIndices:
    """The index in a row of each column that defines an event, or None for an absent optional column.

    Attributes:
        is_text: Whether the column `input` contains text, as opposed to cues.
    """

    input: int
    is_text: bool
    outcomes: int
    frequency: int | None
    sequence: int | None
    reset: int | None

    @classmethod
    def from_names(cls, column_names: Sequence[str]) -> "ColumnIndices | None":
        """Find the columns in the lower-case `column_names`. Return None if the input or the outcomes are absent.

        Raises:
            EventValidationError: The name of one of these columns occurs more than once.
        """
        cue_index = _find_column(column_names, CUE_COLUMNS)
        text_index = _find_column(column_names, TEXT_COLUMNS)
        outcome_index = _find_column(column_names, OUTCOME_COLUMNS)
        frequency_index = _find_column(column_names, FREQUENCY_COLUMNS)
        sequence_index = _find_column(column_names, SEQUENCE_COLUMNS)
        reset_index = _find_column(column_names, RESET_COLUMNS)
        input_index = text_index if cue_index is None else cue_index
        if input_index is None or outcome_index is None:
            return None
        return cls(
            input=input_index,
            is_text=cue_index is None,
            outcomes=outcome_index,
            frequency=frequency_index,
            sequence=sequence_index,
            reset=reset_index,
        )

    @property
    def has_sequence_columns(self) -> bool:
        return self.sequence is not None or self.reset is not None

    def attach_row_sequence(self, event: PackedEvent, cells: Sequence[Any]) -> PackedEvent:
        """Return `event` with the sequence name and the reset flag from its row's `cells`."""
        sequence_cell = None if self.sequence is None or self.sequence >= len(cells) else cells[self.sequence]
        reset_cell = None if self.reset is None or self.reset >= len(cells) else cells[self.reset]
        return attach_sequence_cells(event, sequence_cell, reset_cell)

    def parse_event(self, input_cell: Any, outcome_cell: Any, split_strings: bool = True) -> PackedEvent:
        """Convert two cells of any type to an event.

        Args:
            input_cell: Text, or cues as a string, list or mapping.
            outcome_cell: Outcomes as a string, integer, list or mapping.
            split_strings: Whether a string contains labels with separators. If not, a string is one outcome, and is
                invalid as cues.

        Raises:
            EventValidationError: A cell has an invalid type or value.
            ValueError: A string of labels contains NUL or is not valid Unicode.
        """
        if isinstance(outcome_cell, str) and split_strings:
            _reject_python_list(outcome_cell)
            outcomes = split_labels(_TEXT_OUTCOME_SEPARATOR.sub("_", outcome_cell) if self.is_text else outcome_cell)
        else:
            if isinstance(outcome_cell, float) and outcome_cell.is_integer():
                outcome_cell = int(outcome_cell)
            outcome_labels = [outcome_cell] if isinstance(outcome_cell, str | Integral) else outcome_cell
            outcomes = pack_labels(_stringify_integer_labels(outcome_labels), "outcomes")
        if self.is_text:
            if not isinstance(input_cell, str):
                raise EventValidationError(f"the text must be a string, got {input_cell!r:.40}")
            return pack_event(input_cell, outcomes)
        if not isinstance(input_cell, str):
            return pack_event(_stringify_integer_labels(input_cell), outcomes)
        if not split_strings:
            raise EventValidationError('cues must be a list, or map cues to values; for text, use the key "text"')
        return (*split_labels(input_cell), *outcomes, "")


def parse_sequence_name(cell: Any) -> Any:
    """Normalize a cell of the column `sequence`, without validating it. None is a missing value."""
    if not isinstance(cell, float | str):
        return cell
    # pandas converts 1 to 1.0 in a column with missing values.
    digits = str(cell).removesuffix(".0")
    return digits if digits.isdecimal() else str(cell)


def parse_reset_flag(cell: Any) -> Any:
    """Convert a cell of the column `reset` to a boolean. An unrecognized value is returned for later validation."""
    return _RESET_VALUES.get(cell.strip().lower(), cell) if isinstance(cell, str) else cell or False


def attach_sequence_cells(event: PackedEvent, sequence_cell: Any, reset_cell: Any) -> PackedEvent:
    """Return `event` with the values of these cells. Raise EventValidationError if one is invalid."""
    try:
        return attach_sequence(event, parse_sequence_name(sequence_cell), parse_reset_flag(reset_cell))
    except EventValidationError as error:
        raise EventValidationError(f"{error}; {IGNORE_SEQUENCES_HINT}") from None


def split_labels(cell: str) -> PackedLabels:
    """Pack the underscore-separated labels in `cell`, omitting empty ones.

    Raises:
        EventValidationError: `cell` is the `repr` of a Python list.
        ValueError: `cell` contains NUL or is not valid Unicode.
    """
    if "\0" in cell:
        raise ValueError("a label contains NUL")
    if cell[:1] == "[":
        _reject_python_list(cell)
    if "__" in cell or cell[:1] == "_" or cell[-1:] == "_":
        cell = "_".join(filter(None, cell.split("_")))
    return (cell.encode().translate(_UNDERSCORE_TO_NUL), cell.count("_") + 1, None) if cell else NO_LABELS


def parse_frequency(cell: Any) -> int:
    """Convert a cell such as 3, "3.0", "3,0" or "1e+05" to an integer.

    Raises:
        EventValidationError: `cell` is not an integer in [0, `_MAX_FREQUENCY`], or is ambiguous like "1.000".
    """
    if type(cell) is str and cell.isascii() and cell.isdigit() and len(cell) < _MAX_FREQUENCY_DIGITS:
        return int(cell)
    if isinstance(cell, str) and _AMBIGUOUS_THOUSANDS.fullmatch(cell):
        raise EventValidationError(
            f"the frequency {cell!r} may have a thousands separator or a decimal separator; remove the separator"
        )
    try:
        frequency = float(cell.replace(",", ".") if isinstance(cell, str) else cell)
    except (TypeError, ValueError, OverflowError):
        frequency = -1
    if not 0 <= frequency <= _MAX_FREQUENCY or frequency % 1:
        raise EventValidationError(f"the frequency {cell!r:.40} is not an integer from 0 to {_MAX_FREQUENCY:,}")
    return int(frequency)


def _reject_python_list(cell: str) -> None:
    if _PYTHON_LIST.fullmatch(cell):
        raise EventValidationError(
            f"{cell:.40} is a Python list, as saved by pandas; join its labels with _, or use JSON Lines"
        )


def _stringify_integer_labels(labels: Any) -> Any:
    """Convert the integers in a list or array to strings, because many data sets use integer labels."""
    if isinstance(labels, Mapping) or not hasattr(labels, "__len__") or isinstance(labels, set | frozenset):
        return labels
    if {*map(type, labels)} <= {str}:
        return labels
    return [str(label) if isinstance(label, Integral) and not isinstance(label, bool) else label for label in labels]


def _find_column(column_names: Sequence[str], accepted_names: Sequence[str]) -> int | None:
    """Return the index of the first of `accepted_names` that is in `column_names`, or None."""
    for name in accepted_names:
        if column_names.count(name) > 1:
            raise EventValidationError(f"there are {column_names.count(name)} columns named {name}")
        if name in column_names:
            return column_names.index(name)
    return None
