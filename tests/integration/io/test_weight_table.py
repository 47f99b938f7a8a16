"""Importing weight matrices from text files, as R and `lexome weights` write them."""

import pytest

import lexome
from oracle import assert_close


@pytest.mark.parametrize(
    "text",
    [
        '"","A","NA"\n"a",1,3e-01\n"=b",2,-4\n',
        '"";"A";"NA"\r\n"a";1;0,3\r\n"=b";2;-4\r\n',
        '"A" "NA"\n"a" 1 0.3\n"=b" 2 -4\n',
        "A\tNA\na\t1\t0.3\n=b\t2\t-4\n",
        "outcomes,a,'=b\nA,1,2\nNA,0.3,-4\n",
    ],
)
def test_each_dialect_is_imported_with_the_correct_orientation(client, tmp_path, text):
    path = tmp_path / "weights.csv"
    path.write_text(text)
    model = client.import_model(tmp_path.name[-40:], path, eta=0.5, eta_d=0)
    assert_close(model.weights(outcomes=["A", "NA"], cues=["a", "=b"]), [[1, 2], [0.3, -4]])
    model.learn([(["=b"], ["A"])])
    assert model.classify(["=b"]).outcomes == {"A": 1.5}


@pytest.mark.parametrize("text", ['"A"\n"#a" 0.1\n"1" 0.3\n', "A\n#a\t0.1\n1\t0.3\n"])
def test_matrix_with_one_outcome_is_imported(client, tmp_path, text):
    path = tmp_path / "weights.txt"
    path.write_text(text)
    model = client.import_model(f"one-outcome-{len(text)}", path)
    assert_close(model.weights(outcomes=["A"], cues=["#a", "1"]), [[0.1, 0.3]])


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ('"","A","B"\n"a",1,NA\n', "line 2"),
        ('"","A","B"\n"a",1,2\n"b",1\n', "line 3: the row has 1 weights"),
        ('"A","B"\n1,2\n', "no labels"),
        ('"","A"\n"a",1\n"a",2\n', "distinct"),
        ("some words\n", "neither HDF5"),
    ],
)
def test_invalid_matrix_is_rejected(client, tmp_path, text, expected_message):
    path = tmp_path / "weights.csv"
    path.write_text(text)
    with pytest.raises(lexome.InvalidInputError, match=expected_message):
        client.import_model("invalid-matrix", path)
