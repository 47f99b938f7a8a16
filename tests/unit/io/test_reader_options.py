"""The reader options: their validation, and their external names in keywords, flags and the setting `reading`."""

import pytest
import typer
from typer.testing import CliRunner

import lexome
from event_samples import SAMPLE_TABLE
from lexome.cli import app

DEFAULT_KEYWORDS = {
    "format": None,
    "encoding": "utf-8",
    "skip_bad": False,
    "start": 0,
    "epochs": 1,
    "shuffle": None,
    "min_count": 1,
    "ignore_sequences": False,
    "unit": "sentence",
    "lemmas": None,
    "keep_case": False,
    "split_at": "and,or",
    "window": 3,
    "before": 2,
    "after": 2,
    "context": "document",
}


@pytest.fixture
def text_path(write_file):
    return write_file("The dog barks.\n", "book.txt")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("format", "xml"),
        ("epochs", 0),
        ("shuffle", True),
        ("encoding", "rot13"),
        ("seed", 1),
        ("window", 2),
        ("lemmas", "en"),
    ],
)
def test_invalid_option_is_rejected_by_name(write_file, name, value):
    with pytest.raises(lexome.InvalidInputError, match=name):
        list(lexome.read(write_file(SAMPLE_TABLE), **{name: value}))


def test_keywords_and_defaults_are_stable(text_path):
    with pytest.raises(lexome.InvalidInputError, match=f" {', '.join(DEFAULT_KEYWORDS)}$"):
        lexome.read(text_path, unknown=1)
    # The fingerprint covers each option that differs from its default.
    expected = lexome.read(text_path).build_source_message()
    assert lexome.read(text_path, **DEFAULT_KEYWORDS).build_source_message() == expected


def test_flags_are_stable():
    parameters = typer.main.get_command(app).commands["events"].params
    flags = {flag for parameter in parameters for flag in parameter.opts}
    assert flags >= {f"--{keyword.replace('_', '-')}" for keyword in DEFAULT_KEYWORDS}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--epochs 2 --skip-bad --format text", ""),
        (
            "--min-count 2 --context line --window 5 --unit window --keep-case",
            '{"unit": "window", "keep_case": true, "window": 5, "context": "line", "min_count": 2}',
        ),
        (
            "--after 4 --before 1 --split-at für --lemmas de --unit neighbours",
            '{"unit": "neighbours", "lemmas": "de", "split_at": "für", "before": 1, "after": 4}',
        ),
    ],
    ids=["not stored", "window", "neighbours"],
)
def test_stored_json_is_stable(server, create_model, text_path, flags, expected):
    model = create_model()
    arguments = ["learn", str(text_path), "--model", model.name, "--server", server.address, *flags.split()]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    assert model.info().settings.reading == expected
