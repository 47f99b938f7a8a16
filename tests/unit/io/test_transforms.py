"""Epochs, shuffling, and the replacement of rare outcomes."""

import lexome
from lexome.io import transforms
from oracle import parse_events

TABLE_WITH_FREQUENCIES = "a\tA\t300\nb\tB\t100\nc\tC\n"
EVENT_COUNT = 401


def test_start_is_an_offset_into_all_epochs(write_file):
    path = write_file(TABLE_WITH_FREQUENCIES)
    ordered_events = list(lexome.read(path))
    assert list(lexome.read(path, epochs=2, start=399)) == (ordered_events * 2)[399:]


def test_shuffle_is_seeded_and_permutes_each_epoch(write_file, monkeypatch):
    monkeypatch.setattr(transforms, "_SHUFFLE_BLOCK_SIZE", 50)
    path = write_file(TABLE_WITH_FREQUENCIES)
    shuffled_events = list(lexome.read(path, epochs=2, shuffle=0))
    assert shuffled_events == list(lexome.read(path, epochs=2, shuffle=0))
    assert shuffled_events != list(lexome.read(path, epochs=2, shuffle=1))
    first_epoch = shuffled_events[:EVENT_COUNT]
    second_epoch = shuffled_events[EVENT_COUNT:]
    assert sorted(first_epoch) == sorted(second_epoch) == list(lexome.read(path))
    assert first_epoch != second_epoch
    assert 35 < first_epoch[:200].count((["b"], ["B"])) < 65


def test_rare_outcomes_become_hapax(write_file):
    source = lexome.read(write_file("a\tA_B_C\nb\tA_D_D\nc\tE\t2\n"), min_count=2, epochs=2)
    assert list(source) == parse_events("a -> A HAPAX", "b -> A HAPAX", "c -> E", "c -> E") * 2
