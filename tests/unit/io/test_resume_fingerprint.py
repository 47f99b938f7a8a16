"""Golden values of the resume fingerprint. Checkpoints store it, so a change makes saved runs impossible to resume."""

from types import SimpleNamespace

import pytest
import xxhash

import lexome

WINDOW_OPTIONS = {"context": "line", "window": 5, "unit": "window", "keep_case": True}
NEIGHBOUR_OPTIONS = {
    "context": "sentence",
    "after": 4,
    "before": 1,
    "split_at": "but",
    "keep_case": True,
    "lemmas": "de",
    "unit": "neighbours",
    "ignore_sequences": True,
    "min_count": 2,
    "shuffle": 7,
    "epochs": 3,
    "start": 5,
    "encoding": "cp1252",
    "format": "text",
}


@pytest.fixture
def text_path(write_file):
    return write_file("The dog barks.\n", "first.txt")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "5576f2ef0693a7506f855c6a204a7cc4"),
        ({"skip_bad": True, "epochs": 1}, "5576f2ef0693a7506f855c6a204a7cc4"),
        ({"shuffle": 0}, "97082982164b4c64d906449795cef73d"),
        ({"lemmas": "en"}, "a1f7ddf9f42bc620c4ee54a1f18a3fcb"),
        ({"split_at": "und,für,l'"}, "be4f1e3524ff0b25e43f39d26ec2cda8"),
        (WINDOW_OPTIONS, "dc062dd517fd58190c0b1cf3e9590b62"),
        (NEIGHBOUR_OPTIONS, "6883a3b4955668d250ab1f4f1e3e9bd6"),
    ],
)
def test_fingerprint_of_options_is_stable(text_path, monkeypatch, options, expected):
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: [SimpleNamespace(version=f"{name}-1.0")])
    assert lexome.read(text_path, **options).build_source_message().fingerprint == expected


def test_fingerprint_covers_all_files_and_name_only_the_first(text_path):
    second_path = text_path.with_name("second.txt")
    second_path.write_bytes(b"The cat purrs.\n")
    message = lexome.read(text_path, second_path).build_source_message()
    assert message.fingerprint == "cd60967a5d971b99dc46c47ebfaf96f1"
    assert message.name == xxhash.xxh3_128_hexdigest(bytes(text_path.resolve()))
