"""Detection of a file's format from its name and first lines."""

import os
import threading

import pytest

import lexome


@pytest.mark.parametrize(
    ("contents", "file_name", "message"),
    [
        ("Mary died\tMARY DIE\n", "a.tsv", "cannot detect the format.*tabs, and spaces"),
        ("A:\tyes\nB:\tno\n", "a.txt", "cannot detect the format"),
        ("Text and labels\nthe dog barks\nthe cat purrs\n", "a.txt", "may be a table's header or raw text"),
        ("1\tIn the beginning\n2\tAnd then\n", "a.txt", "cannot detect the format"),
        ("a_b A\nb_c B\n", "a.txt", "underscores, but no tabs"),
        ("input,target\ndog,DOG\n", "a.txt", "its lines have columns"),
        (b"PK\3\4\x14\0", "a.xlsx", "workbook"),
    ],
)
def test_ambiguous_or_unsupported_format_is_rejected_with_cause(write_file, contents, file_name, message):
    with pytest.raises(lexome.InvalidInputError, match=message):
        list(lexome.read(write_file(contents, file_name)))


@pytest.mark.parametrize(
    ("text", "event_count"),
    [
        ("Cues, outcomes, and learning\n\nIn this paper, we look at cues. They matter, a lot.\n\nSo, go on.\n", 4),
        ("Some words.\n\n| Text | Label |\n|---|---|\n\nMore words.\n", 3),
        ("Chapter\n\tHello.\n\tYes.\n\tNo.\n", 3),
        ("我爱猫,猫爱我。\n你好,世界。\n", 2),
        ("Hello there.\nthe cat sat.\nthe dog ran.\nit rained.\n", 4),
    ],
)
def test_text_that_resembles_a_table_is_read_as_text(write_file, text, event_count):
    assert [type(cues) for cues, _ in lexome.read(write_file(text, "book.txt"))] == [str] * event_count


@pytest.mark.parametrize(
    ("first_lines", "options"),
    [
        ("a\tA\n", {}),
        ("cues,outcomes\na,A\n", {}),
        ('{"cues": ["a"], "outcomes": ["A"]}\n', {}),
        ("1 2:1\n", {}),
        ("# by a program\n#\n1 2:1\n", {}),
        ("Mary died\n", {"format": "text", "unit": "line"}),
    ],
)
def test_first_event_of_a_pipe_is_yielded_without_further_input(tmp_path, first_lines, options):
    path = tmp_path / "pipe"
    os.mkfifo(path)
    descriptor = os.open(path, os.O_RDWR)
    os.write(descriptor, first_lines.encode())
    received_events = []

    def read_first_event():
        received_events.append(next(iter(lexome.read(path, **options))))

    reader_thread = threading.Thread(target=read_first_event, daemon=True)
    reader_thread.start()
    reader_thread.join(10)
    [(_, outcomes)] = received_events
    assert len(outcomes) <= 2
    os.close(descriptor)
