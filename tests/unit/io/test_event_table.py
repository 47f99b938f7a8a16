"""Event tables in the dialects of pyndl, Excel, R and pandas."""

import bz2
import gzip
import lzma
import operator

import pytest

import lexome
from event_samples import SAMPLE_EVENTS, SAMPLE_TABLE
from oracle import assert_close, parse_events

CSV_TABLE = SAMPLE_TABLE.replace("\t", ",")
# "|" is a placeholder for the separator.
R_TABLE = '"Frequency"|"Outcomes"|"Cues"\n"1"|1|"A"|"a_b"\n"2"|1e+00|"007_null"|"NA_bär"\n"3"|1|NA|"c"\n'

TABLE_VARIANTS = {
    "uncompressed": SAMPLE_TABLE,
    "gzip": gzip.compress(SAMPLE_TABLE.encode(), mtime=0),
    "bzip2": bz2.compress(SAMPLE_TABLE.encode()),
    "xz": lzma.compress(SAMPLE_TABLE.encode()),
    "byte-order mark": "\ufeff" + SAMPLE_TABLE,
    "CRLF": SAMPLE_TABLE.replace("\n", "\r\n"),
    "CR": SAMPLE_TABLE.replace("\n", "\r"),
    "blank lines": SAMPLE_TABLE.replace("\n", "\n\n"),
    "trailing tabs": SAMPLE_TABLE.replace("\n", "\t\t\n"),
    "capitalized header": SAMPLE_TABLE.replace("cues\toutcomes", "Cues\tOutcomes"),
    "empty labels": SAMPLE_TABLE.replace("a_b", "_a__b_"),
    "repeated header": SAMPLE_TABLE.replace("c\t\n", "cues\toutcomes\nc\t\n"),
    "no header": SAMPLE_TABLE.removeprefix("cues\toutcomes\n"),
    "no final line feed": SAMPLE_TABLE.removesuffix("\n"),
    "reordered columns": "Outcomes\tFrequency\tCues\nA\t1\ta_b\n007_null\t1\tNA_bär\nX\t0\tx\n\t1\tc\n",
    "commas": CSV_TABLE,
    "decomposed accent": SAMPLE_TABLE.replace("ä", "a\u0308"),
    "space after commas": CSV_TABLE.replace(",", ", "),
    "trailing spaces": SAMPLE_TABLE.replace("\t", " \t").replace("\n", " \n"),
    "Excel semicolons": "\ufeffsep=;\r\n" + SAMPLE_TABLE.replace("\t", ";").replace("\n", ";;\r\n;;;\r\n"),
    "title with column names": "Cues and outcomes, second version\n\n" + CSV_TABLE,
    "title row": "Events\t\n" + SAMPLE_TABLE,
    "code block": "```csv\n" + CSV_TABLE + "```\n",
    "pandas index": ",cues,outcomes\n0,a_b,A\n1,NA_bär,007_null\n2,c,\n",
    "row numbers": "Cues\tOutcomes\n1\ta_b\tA\n2\tNA_bär\t007_null\n3\tc\t\n",
    "quoted cells": 'cues\toutcomes\n"a_b"\t"A"\n"NA_bär"\t"007_null"\n"c"\t""\n',
    **{f"write.table {separator!r}": R_TABLE.replace("|", separator) for separator in " \t,"},
    "quoted cells without header": '"a_b"\t"A"\t1\n"NA_bär"\t"007_null"\t1\n"c"\t""\t1\n',
    "row names": "Cues\tOutcomes\nx\ta_b\tA\ny\tNA_bär\t007_null\nz\tc\t\n",
    **{f"write.csv {separator!r}": f'""|{R_TABLE}'.replace("|", separator) for separator in ",;"},
}


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
@pytest.mark.parametrize("file_name", ["events.tab", "events.txt"])
def test_table_variants_yield_the_same_events(write_file, create_model, variant, file_name):
    source = lexome.read(write_file(TABLE_VARIANTS[variant], file_name))
    assert list(source) == SAMPLE_EVENTS
    assert operator.length_hint(source) == 3
    file_model = create_model()
    file_model.learn(source)
    list_model = create_model()
    list_model.learn(SAMPLE_EVENTS)
    assert file_model.weights().equals(list_model.weights())


@pytest.mark.parametrize("header", ["", "cues\toutcomes\n", "Cues\tOutcomes\tFrequency\n"])
@pytest.mark.parametrize("frequency", ["3", "3.0", "3e+00"])
def test_frequency_repeats_event(write_file, create_model, header, frequency):
    model = create_model()
    model.learn(lexome.read(write_file(f"{header}a\tA\t{frequency}\n")))
    assert_close(model.weights(), [[0.271]])


@pytest.mark.parametrize(
    ("invalid_line", "message"),
    [
        (b"a_b A\n", "there is no tab"),
        (b"a\tA\t1.5\n", "the frequency '1.5' is not an integer"),
        (b"a\tA\t-1\n", "the frequency"),
        (b"a\tA\tnan\n", "the frequency"),
        (b"a\tA\t1\tmore\n", "the row's 4 columns"),
        (b"b\xe4r\tA\n", "the text is not valid utf-8; specify the file's encoding"),
        (b"a\0\tA\n", "the text contains NUL"),
        (b"a\tA\t1.000\n", "the frequency '1.000' may have a thousands separator"),
        (b"Total\t\t3\n", "the row resembles a row of totals"),
    ],
)
def test_invalid_line_is_reported_and_earlier_events_are_learned(write_file, create_model, invalid_line, message):
    model = create_model()
    path = write_file(SAMPLE_TABLE.encode() + invalid_line + b"z\tZ\n")
    with pytest.raises(lexome.InvalidInputError, match=f"events.tab, line 5: {message}") as error_info:
        model.learn(lexome.read(path))
    assert error_info.value.learned == model.info().events_seen == 3
    receipt = model.learn(lexome.read(path, skip_bad=True), resume=True)
    assert (receipt.resumed, receipt.events_seen, receipt.skipped) == (3, 4, 1)


def test_pyndl_labels_keep_quotation_marks_and_spaces(write_file):
    path = write_file('cues\toutcomes\n"he_#"h_y"#_ey"\t"hey"\n')
    assert list(lexome.read(path)) == parse_events('"he #"h y"# ey" -> "hey"')
    path = write_file('cues\toutcomes\n"#""h_a,b"\tA\n')  # as Excel saves it
    assert list(lexome.read(path)) == parse_events('#"h a,b -> A')
    path = write_file("cues\toutcomes\n a _a b_ b \tA\n")
    assert list(lexome.read(path)) == [([" a ", "a b", " b "], ["A"])]
    path = write_file(" ab_ab \thot dog\n")
    assert list(lexome.read(path, format="pyndl")) == [([" ab", "ab "], ["hot dog"])]


def test_r_row_names_and_backslash_escapes(write_file):
    source = lexome.read(write_file('"Cues"\t"Outcomes"\n"x"\t"a_b"\t1\n"y"\t"b"\t2\n'))
    assert list(source) == parse_events("a b -> 1", "b -> 2")
    source = lexome.read(write_file('"Sentence" "Lexomes" "n"\n"1" "\\"Hi\\" NA" "A" 3\n"2" "x\\" "B" 1\n'))
    assert list(source) == [('"Hi" NA', ["A"]), ("x\\", ["B"])]
    assert "Ignored the column(s) n in" in source.notes()[0]


def test_table_of_sentences_and_lexomes(write_file):
    contents = '\tSentence\tLexomes in the message\tF\n1\tMary died\tMARY DIE_PAST\t2\n2\t"Yes, Ann"\tYES, ANN\t1\n'
    expected = [("Mary died", ["MARY", "DIE", "PAST"])] * 2 + [("Yes, Ann", ["YES", "ANN"])]
    assert list(lexome.read(write_file(contents))) == expected


@pytest.mark.parametrize(
    ("contents", "file_name", "message"),
    [
        ("Cues Outcomes Frequency\na_b A 2\nb_c  1\n", "a.txt", "line 3"),
        ("Cues\tMeaning\nab\tA\n", "a.tab", "needs a header"),
        ("cues,outcomes\n\"['a', 'b']\",A\n", "a.csv", "a Python list, as saved by pandas"),
        ("text,labels\nMary,['A']\n", "a.csv", "a Python list, as saved by pandas"),
        ("cues,outcomes,f\na,A,3\n,,3\n", "a.csv", "line 3: the row resembles a row of totals"),
        ("input,target\ndog,DOG\n", "a.csv", "needs a header"),
        ("cues\tfrequency\na\t3\n", "a.tab", "needs a header"),
        ("cues,outcomes,Cues\n", "a.csv", "2 columns named cues"),
        ("a\tA\ncues\toutcomes\nb\tB\n", "a.tab", "lines above it resemble rows"),
        ("cues\toutcomes\n1\t7\t2\n2\t7\t3\n", "a.tab", "row names or frequencies"),
        ('"cues"\t"outcomes"\n"a"\t"A"\t"3"\n', "a.tab", "row names or frequencies"),
        ("cues,outcomes,frequency\na,A,\n", "a.csv", "line 2: the frequency '' is not"),
        ('cues,outcomes\na,A\n"b,B\nc,C\n', "a.csv", "line 3: invalid quoting"),
    ],
)
def test_invalid_table_is_rejected_with_cause(write_file, contents, file_name, message):
    with pytest.raises(lexome.InvalidInputError, match=message):
        list(lexome.read(write_file(contents, file_name)))
