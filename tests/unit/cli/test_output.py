"""Labels in CSV output are never evaluated as spreadsheet formulas."""

import csv
import io

import pandas
import pytest
import xarray
from structlog.testing import capture_logs

from lexome.cli.output import print_csv, print_dataframe, print_matrix

FORMULAS = ["=1+1", "+A1", "-1+1", "@SUM(A1)", "\uff1d1+1"]
IGNORED_PREFIXES = ["", " ", "\n", "\r\n", "\t", " \n ", "\xa0", "\u3000", "\ufeff", "\u200b", "\x01"]


@pytest.fixture(autouse=True)
def silent_server():
    """Keep the log of the in-process server out of the captured standard output."""
    with capture_logs():
        yield


def parse_output(capsys):
    return list(csv.reader(io.StringIO(capsys.readouterr().out, newline="")))


@pytest.mark.parametrize("prefix", IGNORED_PREFIXES, ids=ascii)
def test_formula_is_escaped_in_every_cell_and_header(capsys, prefix):
    for formula in FORMULAS:
        label = prefix + formula
        escaped = f"'{label}"
        print_csv([[label, [label, "b"]]])
        assert parse_output(capsys) == [[escaped, f"{escaped} b"]]
        for dtype in object, "string", "category":
            print_dataframe(pandas.DataFrame({label: [label]}, dtype=dtype), "csv")
            assert parse_output(capsys) == [[escaped], [escaped]]
        print_matrix(xarray.DataArray([[-0.5]], [("outcomes", [label]), ("cues", [label])]), "csv")
        assert parse_output(capsys) == [["outcomes", escaped], [escaped, "-0.5"]]


def test_numbers_and_ordinary_text_are_not_escaped(capsys):
    labels = ["-1", "+2.5", "-1,5", " -3e-4", "a=b", " dog", "'tis", "'-1"]
    print_csv([labels])
    assert parse_output(capsys) == [labels]


def test_escaped_labels_are_restored_on_import(client, tmp_path, capsys):
    cues = ["=a", " =b", "'=c", "'d", "-1", "'-1"]
    outcomes = [" @A", "\n=1+1", "''+B"]
    model = client.create("escaped-labels", dtype="float64")
    model.learn([(cues, outcomes)])
    print_matrix(model.weights(), "csv")
    path = tmp_path / "weights.csv"
    path.write_text(capsys.readouterr().out)
    imported = client.import_model(f"{model.name}-imported", path)
    assert imported.weights().equals(model.weights())
