"""Events from DataFrames and from pairs of matrices."""

import numpy as np
import pandas
import pytest
from scipy import sparse

import lexome
from event_samples import SAMPLE_EVENTS

STRING_FRAME = pandas.DataFrame({"Outcomes": ["A", "007_null", ""], "Cues": ["a_b", "NA_bär", "c"]})
CUE_MATRIX = sparse.coo_array([[0.5, 0, 2], [0, 0, 0]])
OUTCOME_MATRIX = np.array([[False, True], [True, True]])


def test_cells_may_be_strings_or_lists():
    list_frame = pandas.DataFrame(SAMPLE_EVENTS, columns=["cues", "outcomes"]).assign(frequency=np.array([1, 2, 0]))
    expected = [*SAMPLE_EVENTS, SAMPLE_EVENTS[0], SAMPLE_EVENTS[1], SAMPLE_EVENTS[1]]
    assert list(lexome.read(STRING_FRAME, list_frame)) == expected


def test_learn_accepts_dataframe(create_model):
    assert create_model().learn(STRING_FRAME).learned == 3


def test_missing_value_is_rejected():
    with pytest.raises(lexome.InvalidInputError, match=r"row 2.*keep_default_na"):
        list(lexome.read(STRING_FRAME.replace("NA_bär", np.nan)))


def test_matrix_rows_become_events():
    source = lexome.read(CUE_MATRIX, OUTCOME_MATRIX, outcomes=["A", "B"])
    assert list(source) == [({"0": 0.5, "2": 2}, ["B"]), ([], ["A", "B"])]


@pytest.mark.parametrize("invalid_labels", [{"cues": ["a", "a", "b"]}, {"outcomes": ["A"]}])
def test_matrix_needs_one_distinct_label_per_column(invalid_labels):
    with pytest.raises(lexome.InvalidInputError, match="different label for each"):
        lexome.read((CUE_MATRIX, OUTCOME_MATRIX), **invalid_labels)
