"""The curves of a comparison, as a chart of characters."""

from collections.abc import Iterator, Mapping

from lexome.comparing import Comparison
from lexome.operations.comparison import DEFAULT_POINT_COUNT

_ROW_COUNT = 13
_COLUMN_COUNT = DEFAULT_POINT_COUNT
_ROWS_PER_TICK = 3
_TICK_LABEL_WIDTH = 9
_OVERLAP_MARKER = "*"


def iter_chart_lines(comparison: Comparison, metric: str, markers: Mapping[str, str]) -> Iterator[str]:
    """Yield the lines of a chart of `metric` against the number of events, from the title to the horizontal axis.

    A point above the range of the vertical axis is drawn in the top row, whose tick label then ends in "+".

    Args:
        comparison: A comparison with at least one point.
        metric: A column of `comparison.curves`.
        markers: The character for each candidate's curve. "*" is drawn where curves overlap.
    """
    low, high = comparison.span(metric)
    event_count = int(comparison.curves["events"].max())
    top_row_index = _ROW_COUNT - 1
    rows = [[" "] * _COLUMN_COUNT for _ in range(_ROW_COUNT)]
    points = comparison.curves[["kind", "events", metric]].dropna()
    for candidate, events_seen, value in points.itertuples(index=False):
        row = rows[round(min(1, (value - low) / (high - low)) * top_row_index)]
        column_index = max(0, events_seen * _COLUMN_COUNT // event_count - 1)
        marker = markers[candidate]
        row[column_index] = marker if row[column_index] in (" ", marker) else _OVERLAP_MARKER

    yield metric
    for row_index in reversed(range(_ROW_COUNT)):
        tick_label = "" if row_index % _ROWS_PER_TICK else f"{low + (high - low) * row_index / top_row_index:.4g}"
        if row_index == top_row_index and comparison.curves[metric].max() > high:
            tick_label += "+"
        yield f"{tick_label:>{_TICK_LABEL_WIDTH}} |{''.join(rows[row_index])}".rstrip()
    indent = " " * (_TICK_LABEL_WIDTH + 1)
    yield f"{indent}+{'-' * _COLUMN_COUNT}"
    yield f"{indent}0" + f"{event_count:,} events".rjust(_COLUMN_COUNT)
