"""The command `lexome compare`."""

import io
import json
import signal
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas
import pytest
from matplotlib.image import imread
from typer.testing import CliRunner

import lexome
from lexome.cli import app
from lexome.operations.comparison import METRICS
from oracle import assert_close, generate_random_events
from processes import LEXOME_COMMAND, run_command, start_server_process, wait_until

EVENTS = generate_random_events(np.random.default_rng(0), 205, 12, 6)
EVENT_TEXT = "".join(f"{'_'.join(cues)}\t{'_'.join(outcomes)}\n" for cues, outcomes in EVENTS)
DIVERGING_CANDIDATE = "delta units=linear eta=3"
CHART_TOP_ROW = 12


class CompareEnvironment(NamedTuple):
    event_path: Path
    data_directory: Path
    address: str
    client: lexome.Client


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """An event file, and a server in a separate process, so that its log is not part of the command's output."""
    directory = tmp_path_factory.mktemp("compare")
    (directory / "events.tab").write_text(EVENT_TEXT)
    with start_server_process(directory / "data") as (_, address), lexome.connect(address) as client:
        yield CompareEnvironment(directory / "events.tab", directory / "data", address, client)


def run_compare(environment, *arguments):
    """Run the command in this process, and check that it deletes its models."""
    command = ["compare", environment.event_path, "--server", environment.address, *arguments]
    result = CliRunner().invoke(app, list(map(str, command)))
    wait_until(lambda: not environment.client.models())
    return result


def test_json_and_csv_output_equal_the_python_result(environment):
    kinds = ["delta", DIVERGING_CANDIDATE]
    expected = environment.client.compare(EVENTS, kinds, rule=lexome.Top(1), points=7, dtype="float64")
    options = ["--kind", "delta", "--kind", DIVERGING_CANDIDATE, "--top", 1, "--points", 7, "--dtype", "float64"]
    result = run_compare(environment, *options, "--json")
    assert result.exit_code == 0
    assert result.stderr.startswith(f"{DIVERGING_CANDIDATE} stopped: event ")
    json_output = json.loads(result.stdout, parse_constant=pytest.fail)
    assert [row["failure"] is None for row in json_output["table"]] == [True, False]
    for name, flags in ("table", []), ("curves", ["--curves"]):
        csv_table = pandas.read_csv(io.StringIO(run_compare(environment, *options, "--csv", *flags).stdout))
        for table in csv_table, pandas.DataFrame(json_output[name]):
            assert_close(table[["events", *METRICS]], getattr(expected, name)[["events", *METRICS]])


def test_terminal_chart_draws_each_point_at_its_scaled_height(environment, tmp_path):
    result = run_compare(environment, "--kind", "ndl eta=0.1", "--metric", "jaccard", "-o", tmp_path / "curves.png")
    title, *chart_lines, _, axis, _, header, row = result.stdout.splitlines()
    values = environment.client.compare(EVENTS, "ndl eta=0.1").curves["jaccard"]
    heights_by_column = {
        column: CHART_TOP_ROW - line_index
        for line_index, line in enumerate(chart_lines)
        for column, character in enumerate(line)
        if character == "a"
    }
    expected_heights = (CHART_TOP_ROW * (values - values.min()) / np.ptp(values)).round().tolist()
    assert [heights_by_column[column] for column in sorted(heights_by_column)] == expected_heights
    assert (title, axis.split()) == ("jaccard", ["0", "205", "events"])
    assert header.split() == ["kind", "events", "jaccard", "final_jaccard", "seconds"]
    assert row.split()[:4] == ["a", "ndl", "eta=0.1", "205"]
    assert imread(tmp_path / "curves.png").std() > 0


def test_command_fails_if_every_candidate_fails_or_a_metric_is_unknown(environment):
    assert str(run_compare(environment, "--kind", DIVERGING_CANDIDATE).exception) == "no kind learned all the events"
    assert "metrics must be among" in str(run_compare(environment, "--metric", "speed").exception)


def test_every_default_candidate_learns_all_events_from_a_pipe(environment):
    result = run_command("compare", "-", "--server", environment.address, "--csv", stdin=EVENT_TEXT)
    table = pandas.read_csv(io.StringIO(result.stdout))
    assert table[["kind", "events"]].values.tolist() == [[kind, 205] for kind in ("ndl", "delta", "backprop", "srn")]


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
def test_signal_during_learning_deletes_all_models(environment, stop_signal):
    slow_options = ["--epochs", "500", "--kind", "backprop hidden=1000,1000", "--kind", "ndl"]
    command = [*LEXOME_COMMAND, "compare", environment.event_path, "--server", environment.address, *slow_options]
    models_directory = environment.data_directory / "models"
    with subprocess.Popen(command) as process:
        wait_until(lambda: len(list(models_directory.iterdir())) == 3)  # two candidates, and the fork that learns
        process.send_signal(stop_signal)
        assert process.wait(60) == 128 + stop_signal
    wait_until(lambda: not environment.client.models() and not list(models_directory.iterdir()))
