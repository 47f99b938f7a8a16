"""`lexome.write`: saving events as a pyndl event file or as JSON Lines."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

from lexome.io.atomic_write import atomic_write_path
from lexome.io.event_packing import pack_events
from lexome.packing import EventLike
from lexome.wire_format import (
    BASE_LENGTH,
    CUE_COUNT,
    CUE_LABELS,
    CUE_VALUES,
    OUTCOME_COUNT,
    OUTCOME_LABELS,
    OUTCOME_VALUES,
    TEXT,
    PackedEvent,
    PackedLabels,
    unpack_event,
)
from lexome_protos import settings as model_settings
from lexome_protos.errors import InvalidInputError
from lexome_protos.settings import Settings

_EVENTS_PER_CHUNK = 256
_JSON_KEYS = ("cues", "outcomes", "sequence", "reset")


def write(events: Iterable[EventLike], path: str | os.PathLike[str], *, as_json: bool = False, **settings: Any) -> int:
    """Write events as a pyndl event file or as JSON Lines.

    An event's text is written as the cues that a model with `settings` would extract from it. An existing file is
    replaced only when the new one is complete, and keeps its permissions.

    Args:
        events: An iterable of `(cues, outcomes)` pairs or `Event` objects, the result of `read`, or a DataFrame.
        path: The output file, or "-" for standard output. The suffix .gz, .bz2, .xz or .zst selects a compression,
            and .jsonl, alone or before one of these, selects JSON Lines.
        as_json: Whether to write JSON Lines regardless of the suffix.
        **settings: Model settings. `ngrams`, `word_cues`, `case` and `duplicates` affect the output.

    Returns:
        The number of events written.

    Raises:
        InvalidInputError: An event or setting is invalid, or the file cannot be written. Also raised for an event
            that pyndl's format cannot represent: one with values, a sequence, or a label that contains an
            underscore, a tab or a line break.
    """
    from xopen import xopen

    resolved_settings = model_settings.from_message_with_defaults(model_settings.to_message(settings))
    as_json = as_json or ".jsonl" in Path(path).suffixes
    packed_events = _deduplicate_events(pack_events(events), include_cues=resolved_settings.duplicates == "once")
    chunks = iter_encoded_chunks(packed_events, resolved_settings)
    if path == "-":
        return _write_chunks(chunks, sys.stdout.buffer, as_json)
    with atomic_write_path(path) as temporary_path, xopen(temporary_path, "wb", threads=0) as file:
        return _write_chunks(chunks, file, as_json)


def iter_encoded_chunks(events: Iterator[PackedEvent], settings: Settings) -> Iterator[list[PackedEvent]]:
    """Yield `events` in chunks, with each text replaced by the cues that a model with `settings` extracts from it."""
    from lexome_protos.text_encoding import extract_cues  # imports numpy, which is slow to load

    while chunk := list(islice(events, _EVENTS_PER_CHUNK)):
        texts = [event[TEXT] for event in chunk]
        if any(texts):
            cues_by_event = extract_cues(texts, settings, distinct=settings.duplicates == "once")
            chunk = [
                (cues[:-1].encode(), cues.count("\0"), None, *event[OUTCOME_LABELS:TEXT], "", *event[BASE_LENGTH:])
                if event[TEXT]
                else event
                for event, cues in zip(chunk, cues_by_event, strict=True)
            ]
        yield chunk


def _write_chunks(chunks: Iterable[list[PackedEvent]], file: IO[bytes], as_json: bool) -> int:
    """Write any header and then the events, and return the number of events."""
    if not as_json:
        file.write(b"cues\toutcomes\n")
    event_count = 0
    for chunk in chunks:
        file.write(b"".join(map(_format_json_line, chunk)) if as_json else _format_pyndl_lines(chunk, event_count))
        event_count += len(chunk)
    return event_count


def _deduplicate_events(events: Iterator[PackedEvent], include_cues: bool) -> Iterator[PackedEvent]:
    """Remove repeated outcomes from each event, and repeated cues if `include_cues`. Labels with values are unique."""
    for event in events:
        cue_count = event[CUE_COUNT]
        may_repeat_cues = include_cues and cue_count > 1 and not event[CUE_VALUES]
        if may_repeat_cues and len({*event[CUE_LABELS].split(b"\0")}) < cue_count:
            event = (*_deduplicate_labels(event[CUE_LABELS]), *event[OUTCOME_LABELS:])
        if event[OUTCOME_COUNT] > 1 and not event[OUTCOME_VALUES]:
            event = (*event[:OUTCOME_LABELS], *_deduplicate_labels(event[OUTCOME_LABELS]), *event[TEXT:])
        yield event


def _deduplicate_labels(joined_labels: bytes) -> PackedLabels:
    labels = dict.fromkeys(joined_labels.split(b"\0"))
    return b"\0".join(labels), len(labels), None


def _format_json_line(event: PackedEvent) -> bytes:
    fields = dict(zip(_JSON_KEYS, [*unpack_event(event), *event[BASE_LENGTH:]], strict=False))
    return json.dumps(fields, ensure_ascii=False).encode() + b"\n"


def _format_pyndl_lines(events: list[PackedEvent], event_offset: int) -> bytes:
    """Format `events`, which follow `event_offset` others. Raise InvalidInputError for the first unsupported one."""
    lines = b"".join([b"%b\t%b\n" % (event[CUE_LABELS], event[OUTCOME_LABELS]) for event in events])
    values = {
        value
        for event in events
        if event[CUE_VALUES] or event[OUTCOME_VALUES]
        for value in (event[CUE_VALUES] or []) + (event[OUTCOME_VALUES] or [])
    }
    has_sequences = max(map(len, events)) > BASE_LENGTH
    # Each line has one tab and one line feed of its own, so any further reserved character is inside a label.
    reserved_character_count = len(lines) - len(lines.translate(None, b"_\t\n\r"))
    if values <= {1} and not has_sequences and reserved_character_count == 2 * len(events):
        return lines.replace(b"\0", b"_")
    # Formatting each event separately raises at the first unsupported one. If none raises, it is the last.
    for index, event in enumerate(events[:-1]):
        _format_pyndl_lines([event], event_offset + index)
    raise InvalidInputError(
        f"event {event_offset + len(events)}: pyndl's format supports no values or sequences, and no labels with an "
        "underscore, tab or line break; write JSON Lines"
    )
