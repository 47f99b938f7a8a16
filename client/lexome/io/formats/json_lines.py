"""The format `jsonl`: one JSON object per line, with the column names of an event table as its keys."""

import functools
import json
from collections.abc import Iterator

from lexome.io.columns import OUTCOME_COLUMNS, REQUIRED_COLUMNS_HINT, ColumnIndices, parse_frequency
from lexome.io.sources import BYTE_ORDER_MARK, LineReader, Record, is_code_fence
from lexome.wire_format import EventValidationError


def read_records(lines: LineReader) -> Iterator[Record]:
    """Yield a record for each valid line, and report each invalid line to its source."""
    source = lines.source
    for line_number, line in enumerate(lines.iter_lines(), 1):
        if line.isspace() or is_code_fence(line):
            continue
        try:
            row = json.loads(line.lstrip(BYTE_ORDER_MARK))
            if not isinstance(row, dict):
                raise EventValidationError(f"expected a JSON object, got {type(row).__name__}")
            # A null is an absent key, as in a saved table with both cues and text. Null outcomes are an empty list.
            row = {key: value for key, value in row.items() if value is not None or key.lower() in OUTCOME_COLUMNS}
            indices = _find_column_indices(tuple(row))
            cells = list(row.values())
            outcomes = cells[indices.outcomes]
            event = indices.parse_event(cells[indices.input], [] if outcomes is None else outcomes, split_strings=False)
            if indices.has_sequence_columns and source.uses_sequence_columns:
                event = indices.attach_row_sequence(event, cells)
            frequency = 1 if indices.frequency is None else parse_frequency(cells[indices.frequency])
        except json.JSONDecodeError as error:
            reason = f"expected one complete JSON object: {error.msg}, at column {error.colno}"
            source.report_invalid_line(line_number, source.find_decoding_error(line) or reason)
        except (EventValidationError, ValueError, RecursionError) as error:
            source.report_invalid_line(line_number, source.find_decoding_error(line) or error)
        else:
            yield event, frequency, line_number


@functools.lru_cache
def _find_column_indices(keys: tuple[str, ...]) -> ColumnIndices:
    indices = ColumnIndices.from_names([key.strip().lower() for key in keys])
    if indices is None:
        raise EventValidationError(f"the object needs the keys {REQUIRED_COLUMNS_HINT}; it has {', '.join(keys):.80}")
    return indices
