"""The commands that query a model or print its matrices."""

import csv
import io
import json
import os
import subprocess
import sys

import pytest

from oracle import assert_close
from processes import LEXOME_COMMAND


@pytest.fixture
def trained_model(create_model):
    model = create_model()
    model.learn([("hi", ["HI"]), ("ho", ["HO"])] * 9)
    return model


def test_classify_applies_each_threshold_rule(run_lexome, trained_model):
    model_flags = ["--model", trained_model.name]
    for rule_name, accepted_count in [("cutoff", 1), ("gap", 1), ("expected-rank", 1), ("top", 2)]:
        result = run_lexome("classify", "hi x", "--rule", rule_name, "--json", *model_flags)
        assert list(result["outcomes"]) == ["HI", "HO"][:accepted_count]
    assert (result["unknown_cues"], result["events_seen"]) == (["i#x", "#x#"], 18)
    conflict = run_lexome("classify", "hi", "--rule", "gap", "--top", 2, *model_flags, expect_failure=True)
    assert "different rules" in conflict.stderr


def test_classify_prints_one_line_per_input_line(run_lexome, trained_model):
    lines = run_lexome("classify", "-", "--model", trained_model.name, stdin="hi\n\nho").stdout.splitlines()
    assert [line[:2] for line in lines] == ["HI", "", "HO"]


def test_evaluate_expected_ranks_and_decision_print_json(run_lexome, trained_model):
    flags = ["--json", "--model", trained_model.name]
    assert run_lexome("evaluate", "-", "--top", 2, *flags, stdin="#hi\tHI\n")["precision"] == 0.5
    assert run_lexome("expected-ranks", 2, *flags)["mean"] == trained_model.expected_ranks(2).mean
    assert_close(run_lexome("decision", "--outcome", "HO", *flags)["values"], trained_model.decision(outcomes=["HO"]))


def test_classify_flushes_each_result_before_it_reads_more_input(server, trained_model):
    command = [*LEXOME_COMMAND, "classify", "-", "--json", "--server", server.address, "--model", trained_model.name]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        for word in "hi", "ho":
            os.write(process.stdin.fileno(), f"{word}\n".encode())
            assert list(json.loads(process.stdout.readline())["outcomes"]) == [word.upper()]
        _, stderr = process.communicate(b"x" * 200_000)
        assert b"input 3" in stderr


def test_carriage_return_in_a_label_is_quoted_in_csv(client, server):
    label = "a\r=1+1"
    client.create("carriage-return").learn([([label], ["A"])])
    for arguments in ["weights"], ["prune", "--keep", "1", "--csv"]:
        command = [*LEXOME_COMMAND, *arguments, "--model", "carriage-return", "--server", server.address]
        output = subprocess.run(command, capture_output=True, check=True).stdout.decode()
        rows = list(csv.reader(io.StringIO(output, newline="")))
        assert len(rows) == 2
        assert label in rows[0] + rows[1]


def test_labels_are_not_interpreted_as_formulas_markup_or_escape_codes(run_lexome, create_model):
    model = create_model(eta=0.5)
    model.learn([(["@a"], ["=1+1", "[red]\x1b[2J"])])
    assert run_lexome("weights", "--model", model.name).stdout.splitlines()[:2] == ["outcomes,'@a", "'=1+1,0.5"]
    assert "[red]\\x1b[2J" in run_lexome("classify", "--cue", "@a", "--model", model.name).stdout


def test_client_does_not_import_numerical_or_server_packages(server, create_model):
    script = (
        "import sys, lexome.cli; lexome.connect(sys.argv[1]).model(sys.argv[2]).classify('hi');"
        "print([name for name in ('numpy', 'numba', 'xarray', 'lexome_server') if name in sys.modules])"
    )
    command = [sys.executable, "-c", script, server.address, create_model().name]
    assert subprocess.check_output(command, text=True) == "[]\n"
