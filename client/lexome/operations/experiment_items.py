"""Conversion of the words or trials of an experiment to events."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import repeat
from typing import TYPE_CHECKING, Any, TypeAlias

from lexome import wire_format
from lexome.io.columns import RESET_COLUMNS, SEQUENCE_COLUMNS, parse_reset_flag, parse_sequence_name
from lexome.io.formats.dataframe import replace_missing_with_none
from lexome.io.formats.word_list import INPUT_COLUMNS
from lexome.packing import Event, EventLike, is_dataframe, iterate_argument
from lexome_protos.errors import InvalidInputError

if TYPE_CHECKING:
    import pandas

Items: TypeAlias = "Iterable[str | EventLike] | Mapping[str, str] | pandas.DataFrame"

_EMPTY_EVENT = wire_format.pack_event("", wire_format.NO_LABELS)


def to_events(items: Items) -> Iterable[EventLike]:
    """Convert `items` to events. A word is both the text and the outcome, unless a mapping or a table names another.

    Raises:
        InvalidInputError: `items` is not iterable, or is a table with a missing input column or input value.
    """
    if isinstance(items, wire_format.PackedEventSource):
        return items
    if is_dataframe(items):
        return _table_to_events(items)
    if isinstance(items, Mapping):
        return [(word, [outcome]) for word, outcome in items.items()]
    item_iterator = iterate_argument(items, "items", "words or events")
    events = ((item, [item] if item else []) if isinstance(item, str) else item for item in item_iterator)
    return events if item_iterator is items else list(events)


def build_item_table(items: Items) -> "pandas.DataFrame | None":
    """Return the columns that identify each item: a table itself, a column `word` for words, or None for events."""
    import pandas

    if isinstance(items, pandas.DataFrame):
        return items
    if isinstance(items, Collection) and all(isinstance(item, str) for item in items):
        return pandas.DataFrame({"word": list(items)}, items.index if isinstance(items, pandas.Series) else None)
    return None


def find_column(table: Any, *names: str) -> Any:
    """Return the column of `table` for the first of `names` that matches, or None.

    An exact match takes precedence over a case-insensitive one.

    Raises:
        InvalidInputError: Several columns match the same name.
    """
    for name in names:
        matches = [column for column in table.columns if column == name]
        matches = matches or [column for column in table.columns if str(column).lower() == name.lower()]
        if len(matches) > 1:
            raise InvalidInputError(f"the table has {len(matches)} columns named {name}")
        if matches:
            return matches[0]
    return None


def require_column(table: Any, *names: str) -> Any:
    """Return the result of `find_column`. Raise InvalidInputError if there is no such column."""
    column = find_column(table, *names)
    if column is None:
        raise InvalidInputError(
            f"the table needs a column named {' or '.join(names)}; it has {', '.join(map(str, table.columns)):.200}"
        )
    return column


def _table_to_events(table: Any) -> list[EventLike]:
    input_column = require_column(table, *INPUT_COLUMNS)
    outcome_column = find_column(table, "outcome", "outcomes")
    if outcome_column is None and input_column.lower() == "word":
        outcome_column = input_column
    missing_count = int(table[input_column].isna().sum())
    if missing_count:
        raise InvalidInputError(
            f"the column {input_column} has {missing_count:,} missing values. pandas reads the words null, nan and NA "
            "as missing, unless you specify keep_default_na=False"
        )
    inputs = _split_labels(table[input_column]) if input_column.lower() == "cues" else table[input_column].tolist()
    outcomes = repeat(()) if outcome_column is None else _read_outcomes(table, outcome_column)
    sequence_names = _read_optional_column(
        table,
        SEQUENCE_COLUMNS,
        parse_sequence_name,
        lambda name: wire_format.attach_sequence(_EMPTY_EVENT, name, False),
    )
    reset_flags = _read_optional_column(
        table, RESET_COLUMNS, parse_reset_flag, lambda reset: wire_format.attach_sequence(_EMPTY_EVENT, "", reset)
    )
    return list(map(Event, inputs, outcomes, sequence_names or repeat(""), reset_flags or repeat(False)))


def _read_outcomes(table: Any, column: str) -> Iterator[Any]:
    """Yield the outcome labels of each row. Only the column `outcomes` can have several."""
    values = table[column].astype(object).where(table[column].notna(), "")
    if column.lower() == "outcomes":
        return _split_labels(values)
    return ([value] if value != "" else [] for value in values)


def _read_optional_column(
    table: Any, names: tuple[str, ...], parse_value: Callable[[Any], Any], validate_value: Callable[[Any], object]
) -> list[Any]:
    """Return the parsed values of a column, or an empty list if it is absent or has an invalid value.

    An invalid value is not an error, because an experiment's table may use the column name for another purpose.
    """
    column = find_column(table, *names)
    if column is None:
        return []
    values = list(map(parse_value, replace_missing_with_none(table[column])))
    try:
        for value in values:
            validate_value(value)
    except wire_format.EventValidationError:
        return []
    return values


def _split_labels(values: Iterable[Any]) -> Iterator[Any]:
    """Split each string at underscores, as in an event file. Other values are already collections of labels."""
    return ([label for label in value.split("_") if label] if isinstance(value, str) else value for value in values)
