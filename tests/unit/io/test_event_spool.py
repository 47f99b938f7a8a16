"""Spooling of items and events to a temporary file."""

import operator

import pytest

from lexome import Event
from lexome.io.event_packing import pack_events
from lexome.io.spool import spool_events, spool_items


def test_items_are_read_in_any_order():
    with spool_items([b"first", (2, None), ["third"]]) as spool:
        assert list(spool.iter_items([2, 0, 2])) == [["third"], b"first", ["third"]]
        assert list(spool.iter_items()) == [b"first", (2, None), ["third"]]


@pytest.mark.parametrize(("event_count", "expected_progress"), [(0, []), (1025, [1024, 1025])])
def test_spooled_events_are_reiterable(event_count, expected_progress):
    original_events = [Event({"a": 0.5}, [str(index)], "sequence") for index in range(event_count)]
    progress = []
    with spool_events(pack_events(iter(original_events)), progress.append) as spooled_events:
        assert list(spooled_events) == list(spooled_events) == original_events
        assert operator.length_hint(spooled_events) == event_count
    assert progress == expected_progress
