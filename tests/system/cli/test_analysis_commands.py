"""The analysis and plot commands, on the working example."""

import io
import json
import os
import pty
import subprocess

import numpy as np
import pandas
import pytest
from matplotlib.image import imread
from typer.testing import CliRunner

import lexome
from lexome.cli import app
from lexome.datasets import working_example
from lexome_protos import text_encoding
from oracle import Oracle, assert_close
from processes import LEXOME_COMMAND, start_server_process


def extract_trigrams(text):
    [joined_cues] = text_encoding.extract_cues([text], lexome.Settings(), distinct=True)
    return joined_cues.split("\0")[:-1]


EVENTS = [(extract_trigrams(text), [outcome.lower() for outcome in outcomes]) for text, outcomes in working_example()]


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    event_lines = [f"{'_'.join(cues)}\t{'_'.join(outcomes)}\n" for cues, outcomes in EVENTS]
    (directory / "events.tab").write_text("".join(event_lines))
    (directory / "words.csv").write_text("who;Word;rt\nA;mary;-1,5\nB;mary;2\nA;mary;3\nA;=ball;4\n")
    (directory / "pairs.tsv").write_text("word1\tword2\tscore\nkick\tball\t9\nmary\tdie\t7\njohn\tmary\t1\nx\tdie\t2\n")
    return directory


@pytest.fixture(scope="module")
def server_address(input_directory):
    """The address of a server process. An in-process server would write its log to the captured output."""
    with start_server_process(input_directory / "data") as (_, address):
        yield address


@pytest.fixture(scope="module")
def run_cli(server_address, input_directory):
    """A function that runs a command line, by default on the trained and solved model "study".

    In the command line, `@NAME` is a file in `input_directory`, and `+` is a space within an argument. The function
    returns the parsed output of `--csv` or `--json` unless `parse_output` is false, and otherwise the runner's result.
    """

    def run_command(command_line, model="study", parse_output=True):
        arguments = [
            str(input_directory / word[1:]) if word.startswith("@") else word.replace("+", " ")
            for word in command_line.split()
        ]
        environment = {"LEXOME_SERVER": server_address, "LEXOME_MODEL": model}
        result = CliRunner().invoke(app, arguments, env=environment, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        if parse_output and "--csv" in arguments:
            return pandas.read_csv(io.StringIO(result.stdout))
        if parse_output and "--json" in arguments:
            return json.loads(result.stdout, parse_constant=pytest.fail)
        return result

    run_command("learn @events.tab --option 1 --eta 0.01 --eta-d 0.02 --dtype float64")
    run_command("solve @events.tab")
    return run_command


def test_learn_with_option_1_runs_both_passes(run_cli, server_address):
    oracle = Oracle(EVENTS, 0.01, 0).learn(EVENTS)
    oracle.rule = Oracle([], eta_d=0.02, option=1).rule
    with lexome.connect(server_address) as client:
        oracle.learn(EVENTS).assert_matches(client.model("study"))
    assert run_cli("learn @events.tab --option 1 --eta-d 0.02 --resume --json")["resumed"] == 771
    run_cli("learn @events.tab", model="interleaved")
    with pytest.raises(lexome.InvalidInputError, match="option=2, not 1"):
        run_cli("learn @events.tab --option 1", model="interleaved")


def test_evaluate_prints_csv_json_and_a_table(run_cli):
    command_line = "evaluate @events.tab --scores activation --scores solved"
    csv_table = run_cli(f"{command_line} --csv").set_index("scores")
    json_result = run_cli(f"{command_line} --json")
    assert csv_table.loc["solved", "jaccard"] == json_result["solved"]["jaccard"] == 1
    assert csv_table.loc["activation", "precision_at_5"] == pytest.approx(
        json_result["activation"]["precision_at"]["5"]
    )
    assert "median_intruders" in run_cli(command_line).stdout
    assert len(run_cli(f"{command_line} --per-event --csv")) == 2 * 771
    assert run_cli("evaluate @words.csv --words --per-event --json")["rows"][3]["intruders"] is None


def test_measures_preserves_the_input_columns(run_cli):
    rows = run_cli("measures @words.csv --csv")
    assert rows[["Word", "rt"]].values.tolist() == [["mary", "-1,5"], ["mary", "2"], ["mary", "3"], ["'=ball", "4"]]
    assert rows["activation"].isna().tolist() == [False, False, False, True]
    assert "such as =ball" in run_cli("measures @words.csv").stderr
    trials = run_cli("measures @words.csv --learn --by who --json")
    first_of_a, first_of_b, second_of_a, _ = (trial["prediction"] for trial in trials)
    assert first_of_a == first_of_b == pytest.approx(rows["prediction"][0])
    assert second_of_a > first_of_a


def test_equilibrium_from_counts_is_limited_to_the_selected_outcomes(run_cli, input_directory):
    (input_directory / "outcomes.txt").write_text("die\nkick\n")
    for _ in range(2):
        run_cli("learn @events.tab --only-outcomes @outcomes.txt --keep-counts", model="subset")
    assert run_cli("solve --equilibrium --json", model="subset")["rank"] == 10
    assert sorted(run_cli("weights --solved --json", model="subset")["outcomes"]) == ["die", "kick"]
    assert "2 set" in run_cli("info", model="subset").stdout


def test_semantic_space_commands_are_consistent(run_cli):
    pairs = run_cli("similarity @events.tab --pairs @pairs.tsv --csv")
    assert pairs["score"].tolist() == [9, 7, 1, 2]
    assert np.isnan(pairs["correlation"][3])
    outcome_flags = "--outcome mary --outcome die"
    vectors = run_cli(f"vectors @events.tab {outcome_flags} --csv").set_index("outcomes")
    assert_close(np.corrcoef(vectors)[0, 1], pairs["correlation"][1])
    assert_close(run_cli(f"correlations @events.tab {outcome_flags} --json")["values"], np.corrcoef(vectors))
    assert run_cli("neighbours @events.tab --outcome mary -k 1 --json")[0]["neighbour"] == "die"
    assert run_cli("vectors @events.tab --dimensions 3 --csv").shape == (21, 4)


def test_prune_reports_the_remaining_weights_and_the_accuracy(run_cli):
    assert len(run_cli("prune --keep 50 --csv")) == run_cli("prune --keep 50 --json")["kept"] > 30
    assert "jaccard 0.99" in run_cli("prune @events.tab --threshold 0.05").stderr


def test_explain_prints_the_same_contributions_as_csv_and_json(run_cli):
    command_line = "explain John+kicked+the+bucket --outcome die"
    explanation = run_cli(f"{command_line} --json")
    expected_sum = explanation["added"] + sum(source["added"] for source in explanation["sources"])
    assert_close(run_cli(f"{command_line} --csv")["added"].sum(), expected_sum)
    assert "source" in run_cli("explain Mary+died").stdout


def test_missing_matrix_element_is_null_in_json_and_empty_in_csv(run_cli, input_directory):
    (input_directory / "constant.tab").write_text("#ma\tmary\n" * 3)
    command_line = "correlations @constant.tab --outcome mary"
    assert run_cli(f"{command_line} --json")["values"] == [[None]]
    assert run_cli(f"{command_line} --csv", parse_output=False).stdout == "outcomes,mary\nmary,\n"


def test_plot_commands_write_figures(run_cli, input_directory):
    command_line = "watch @events.tab --eta 0.01 --input Mary+died --cue #ma --outcome die --every 200 --csv"
    curves = run_cli(command_line, model="watched")
    assert len(curves) == 5 * 3
    curves.to_csv(input_directory / "curves.csv")
    figure_path = input_directory / "plot.png"
    for subcommand in (
        "curves @curves.csv",
        "intruders @events.tab",
        "ranks Mary+died",
        "similarity @events.tab --pairs @pairs.tsv --rating score",
    ):
        run_cli(f"plot {subcommand} -o @plot.png")
        assert imread(figure_path).std() > 0.01
        figure_path.unlink()


@pytest.mark.usefixtures("run_cli")
def test_classify_prompts_on_a_terminal(server_address):
    controller_descriptor, terminal_descriptor = pty.openpty()
    command = [*LEXOME_COMMAND, "classify", "--model", "study", "--server", server_address]
    os.write(controller_descriptor, b"?\nMary died\n?never\n?die\n\x04")
    result = subprocess.run(command, stdin=terminal_descriptor, capture_output=True, text=True, timeout=60)
    os.close(controller_descriptor)
    os.close(terminal_descriptor)
    assert result.returncode == 0
    assert result.stdout.count("study> ") == 5
    assert "mary" in result.stdout
    assert "added" in result.stdout
    assert "no outcome 'never'" in result.stderr
