"""Events in LIBSVM's multi-label format."""

import pytest

import lexome


@pytest.mark.parametrize("first_line", ["", "4 9 8\r\n", "# made by a program\n"])
def test_features_become_cues_and_labels_become_outcomes(write_file, first_line):
    source = lexome.read(write_file(f"{first_line}3,7 1:0.5 8:1 # remark\n 2:1\n1, 2 0:1\n5\n", "a.txt"))
    assert list(source) == [({"1": 0.5, "8": 1}, ["3", "7"]), (["2"], []), (["0"], ["1", "2"]), ([], ["5"])]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("3 5 2\n1 2:1\n", "ends after 1 of the 3 events"),
        ("1 2:1\n1 3:1\n1 2:x\n", "line 3"),
        ("1 2:1 2:1\n", "twice"),
    ],
)
def test_invalid_file_is_rejected_with_cause(write_file, contents, message):
    with pytest.raises(lexome.InvalidInputError, match=message):
        list(lexome.read(write_file(contents, "a.txt")))
