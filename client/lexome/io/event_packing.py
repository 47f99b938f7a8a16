"""Conversion of an `events` argument of the public API, of any accepted type, to packed events."""

import os
from collections.abc import Iterable, Iterator

from lexome.io.event_source import read
from lexome.packing import EventLike, is_dataframe, iterate_argument
from lexome.wire_format import PackedEvent, PackedEventSource, pack_event_pairs
from lexome_protos.errors import InvalidInputError


def pack_events(events: Iterable[EventLike]) -> Iterator[PackedEvent]:
    """Return a lazy iterator that packs `events`: an event source, a DataFrame, or an iterable of events.

    Raises:
        InvalidInputError: Immediately if `events` has another type, and during iteration if an event is invalid.
    """
    if is_dataframe(events):
        events = read(events)
    if isinstance(events, PackedEventSource):
        return events.iter_packed()
    if isinstance(events, str | os.PathLike):
        raise InvalidInputError(f"events must be an iterable; for a file, pass lexome.read({os.fspath(events)!r:.80})")
    return pack_event_pairs(iterate_argument(events, "events", "(cues, outcomes) pairs"))


def is_reiterable(events: Iterable[EventLike]) -> bool:
    """Return whether `events` can be iterated more than once."""
    return events.is_reiterable if isinstance(events, PackedEventSource) else not isinstance(events, Iterator)


def make_reiterable(events: Iterable[EventLike]) -> Iterable[EventLike]:
    """Return `events` if they can be iterated more than once, and otherwise read them into memory."""
    return events if is_reiterable(events) else _BufferedEvents(pack_events(events))


class _BufferedEvents(PackedEventSource):
    def __init__(self, events: Iterable[PackedEvent]) -> None:
        self._events = list(events)

    def iter_packed(self) -> Iterator[PackedEvent]:
        return iter(self._events)

    def __length_hint__(self) -> int:
        return len(self._events)
