"""The format `libsvm`, as used by LIBSVM and the Extreme Classification Repository: `3,7 1:0.5 9:1`."""

import re
from collections.abc import Iterator

from lexome.io.sources import LineReader, Record, is_code_fence
from lexome.wire_format import EventValidationError, PackedEvent

# The Repository's optional first line: the counts of events (captured), features and labels.
_HEADER = re.compile(r"\s*(\d{1,99})\s+\d+\s+\d+\s*")
_LABEL = r"[-+]?+\d++(?:\.\d*+)?+(?!:)"
# Captures the labels and the features.
_EVENT = re.compile(rf"((?:{_LABEL}(?:\s*+,\s*+{_LABEL})*+)?+)(?:\s*+qid:\d++)?+((?:\s*+\d++:[^\s:]++)*+)")


def matches_format(sample: list[str]) -> bool:
    """Return whether most lines of `sample` are events with features, or it consists of only a header."""
    rows = list(filter(None, map(_strip_comment, sample)))
    if rows and _HEADER.fullmatch(rows[0]):
        rows = rows[1:]
    if not rows:
        return bool(sample) and bool(_HEADER.fullmatch(sample[0]))
    return 2 * sum(":" in row and bool(_EVENT.fullmatch(row)) for row in rows) > len(rows)


def read_records(lines: LineReader) -> Iterator[Record]:
    """Yield a record for each valid line. Report invalid lines, and fewer events than the header declares."""
    source = lines.source
    declared_count = None
    row_count = 0
    for line_number, line in enumerate(lines.iter_lines(), 1):
        text = _strip_comment(line)
        if declared_count is None and not row_count and (header_match := _HEADER.fullmatch(text)):
            declared_count = int(header_match[1])
            source.empty_reason = "it has only a header"
            continue
        if text or declared_count is not None:  # the header counts a blank line as an empty event
            row_count += 1
        if not text:
            if declared_count is not None or line == " \n":
                source.ignored_line_counts["with neither labels nor features"] += 1
            continue
        try:
            event = _parse_event(text)
        except (EventValidationError, ValueError) as error:
            source.report_invalid_line(line_number, source.find_decoding_error(line) or error)
        else:
            yield event, 1, line_number
    if declared_count is not None and row_count < declared_count:
        reason = f"the file ends after {row_count:,} of the {declared_count:,} events that its first line declares"
        source.report_invalid_line(line_number, reason, line_count=0)


def _strip_comment(line: str) -> str:
    return "" if is_code_fence(line) else line.partition("#")[0].strip()


def _parse_event(text: str) -> PackedEvent:
    match = _EVENT.fullmatch(text)
    if match is None:
        raise EventValidationError("expected comma-separated labels, followed by features such as 7:0.5")
    outcomes = match[1].replace(",", " ").split()
    feature_tokens = match[2].replace(":", " ").split()
    cues = feature_tokens[::2]
    value_tokens = feature_tokens[1::2]
    values = None if value_tokens.count("1") == len(value_tokens) else list(map(float, value_tokens))
    if len(set(cues)) < len(cues):
        raise EventValidationError("a feature occurs twice")
    return "\0".join(cues).encode(), len(cues), values, "\0".join(outcomes).encode(), len(outcomes), None, ""
