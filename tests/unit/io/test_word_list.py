"""Word lists and small tables, read with `lexome.read_table`."""

import gzip

import pytest

import lexome

EXPECTED_ROWS = [{"word": "Bär", "rt": "512"}, {"word": "NA", "rt": ""}, {"word": "007", "rt": "-3"}]


@pytest.mark.parametrize(
    "contents",
    [
        "word,rt\nBär,512\nNA,\n007,-3",
        "\ufeffword;rt;;\r\nBär;512;;\r\n;;;\r\nNA;;;\r\n007;-3;;\r\n",
        "word\trt\rBär\t512\rNA\r007\t-3\r",
        "The word list, second version\n\nword, rt\n Bär , 512\nNA,\nword,rt\n007,-3\n",
        '"","word","rt"\n"1","Bär",512\n"2","NA",\n"3","007",-3\n',
        '"word" "rt"\n"1" "Bär" 512\n"2" "NA" ""\n"3" "007" -3\n',
        '"word","rt"\n"Bär",512\n"NA",NA\n"007",-3\n',
        'word rt\nBär 512\nNA ""\n007 -3\n',
        "sep=;\nword;rt\nBär;512\nNA;\n007;-3\n",
    ],
)
def test_table_variants_yield_the_same_rows(write_file, contents):
    path = write_file(gzip.compress(contents.encode()), "table.gz")
    assert lexome.read_table(path).to_dict("records") == EXPECTED_ROWS


@pytest.mark.parametrize(
    "contents",
    [
        "dog\nhot dog\n",
        "Word\r\n\r\ndog\r\nhot dog",
        '"dog"\n"hot dog"\n',
        "dog;;\nhot dog;;\n",
        '"word"\n"1" "dog"\n"2" "hot dog"\n',
        '"x"\n"1" "dog"\n"2" "hot dog"\n',
        '"","x"\n"1","dog"\n"2","hot dog"\n',
    ],
)
def test_header_of_single_column_is_optional(write_file, contents):
    assert lexome.read_table(write_file(contents, "list")).values.tolist() == [["dog"], ["hot dog"]]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"item,rt\ndog,5\n", "line 1: the row has several columns, but no header names word"),
        (b"word,rt\ndog,5\ncat,5,5\n", "line 3: the row has 3 columns"),
        (b'word,rt\n"dog,5\ncat,5\n', "invalid quoting"),
        (b"item,rt\ndog,500\nword,520\nbird,530\n", "no header"),
        (b"word,rt,rt\n", "rt twice"),
        ("word\nBär\n".encode("cp1252"), "specify the file's encoding"),
        ("word\ndog\n".encode("utf-16-le"), "specify its encoding"),
    ],
)
def test_invalid_table_is_rejected_with_cause(write_file, contents, message):
    with pytest.raises(lexome.InvalidInputError, match=message):
        lexome.read_table(write_file(contents, "table"))


def test_explicit_encoding(write_file):
    path = write_file("word\nBär\n".encode("utf-16"), "table")
    assert lexome.read_table(path, encoding="utf-16").values.tolist() == [["Bär"]]
