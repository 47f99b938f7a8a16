"""Opening, decompressing and decoding of files. I/O errors are distinct from parser defects."""

import bz2
import csv
import gzip
import lzma
import subprocess
import sys

import pytest

import lexome
from event_samples import SAMPLE_EVENTS, SAMPLE_TABLE

SAMPLE_LINES = {"pyndl": "a{}\tA\n", "jsonl": '{{"cues": ["a{}"], "outcomes": []}}\n', "text": "Word {}.\n"}


def test_missing_file_and_directory_are_rejected(tmp_path):
    with pytest.raises(lexome.NotFoundError, match=r"nothing\.tab"):
        lexome.read(tmp_path / "nothing.tab")
    with pytest.raises(lexome.InvalidInputError, match="directory"):
        list(lexome.read(tmp_path))


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252", "mac-roman"])
def test_encoding_other_than_utf8_must_be_specified(write_file, encoding):
    path = write_file(SAMPLE_TABLE.encode(encoding))
    assert list(lexome.read(path, encoding=encoding)) == SAMPLE_EVENTS
    with pytest.raises(lexome.InvalidInputError, match="encoding"):
        list(lexome.read(path))


def test_archive_truncated_within_lookahead_is_a_read_error(write_file):
    with pytest.raises(lexome.InvalidInputError, match="cannot read"):
        list(lexome.read(write_file(gzip.compress(SAMPLE_TABLE.encode() * 99)[:-12])))


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress], ids=["gz", "bz2", "xz"])
@pytest.mark.parametrize("format_name", SAMPLE_LINES)
def test_truncated_or_corrupt_archive_is_a_read_error(tmp_path, compress, format_name):
    archive = compress("".join(map(SAMPLE_LINES[format_name].format, range(3000))).encode())
    path = tmp_path / "events"
    for contents in archive[:-12], archive[:12] + b"\xff" * 20 + archive[32:]:
        path.write_bytes(contents)
        with pytest.raises(lexome.InvalidInputError, match=r"cannot read .*events"):
            list(lexome.read(path, format=format_name))


def test_truncated_utf16_is_a_read_error(tmp_path):
    path = tmp_path / "events.tab"
    path.write_bytes(("a\tA\n" * 3000).encode("utf-16")[:-1])
    with pytest.raises(lexome.InvalidInputError, match=r"cannot read .*truncated data"):
        list(lexome.read(path, encoding="utf-16"))


@pytest.mark.parametrize("error_type", [KeyError, OSError])
@pytest.mark.parametrize("read_file", [lambda path: list(lexome.read(path)), lexome.read_table], ids=["read", "table"])
def test_parser_defect_is_not_reported_as_a_read_error(tmp_path, monkeypatch, read_file, error_type):
    def raise_error(*arguments):
        raise error_type("defect")

    path = tmp_path / "events.csv"
    path.write_text("cues,outcomes\na,A\n")
    monkeypatch.setattr("lexome.io.formats.delimited.split_line", raise_error)
    with pytest.raises(error_type, match="defect"):
        read_file(path)


def test_import_does_not_change_csv_field_size_limit():
    program = "import csv; limit = csv.field_size_limit(); import lexome.cli; assert csv.field_size_limit() == limit"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_long_cell_is_read_without_changing_csv_field_size_limit(tmp_path):
    limit = csv.field_size_limit()
    text = "a" * (limit + 1)
    path = tmp_path / "events.csv"
    path.write_text(f'text,labels\n"{text}",A\n"{text}",B\n')
    events = iter(lexome.read(path))
    assert next(events) == (text, ["A"])
    assert csv.field_size_limit() == limit
    assert list(events) == [(text, ["B"])]
    assert lexome.read_table(path)["text"].tolist() == [text, text]
