"""Events in JSON Lines."""

import pytest

import lexome
from event_samples import SAMPLE_EVENTS

SAMPLE_JSON_LINES = """\
{"cues": ["a", "b"], "outcomes": "A"}
{"Outcomes": ["007", "null"], "Cues": ["NA", "bär"], "id": 2}

{"cues": ["c"], "outcomes": null, "text": null, "frequency": 1.0}
"""


def test_keys_are_matched_like_table_columns(write_file):
    assert list(lexome.read(write_file(SAMPLE_JSON_LINES, "a.txt"))) == SAMPLE_EVENTS


def test_labels_and_values_are_preserved(write_file):
    lines = [
        '{"text": "New York", "labels": ["new_york", 7], "frequency": 2}',
        '{"cues": {"loud": 0.5}, "outcomes": {"A": 2}}',
    ]
    expected = [("New York", ["new_york", "7"])] * 2 + [({"loud": 0.5}, {"A": 2})]
    assert list(lexome.read(write_file("\n".join(lines), "a.jsonl"))) == expected


@pytest.mark.parametrize(
    ("contents", "file_name", "message"),
    [
        ('[\n{"cues": ["a"],\n', "a.txt", "line 1: expected one complete JSON object"),
        ('{"cues": "a_b", "outcomes": []}', "a", "cues must be a list"),
        ('{"words": ["a"], "outcomes": []}', "a", "needs the keys"),
        ('{"text": 5, "outcomes": []}', "a", "must be a string"),
    ],
)
def test_invalid_line_is_rejected_with_cause(write_file, contents, file_name, message):
    with pytest.raises(lexome.InvalidInputError, match=message):
        list(lexome.read(write_file(contents, file_name)))
