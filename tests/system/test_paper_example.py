"""examples/paper.py, which reproduces the paper's tables and figures."""

import subprocess
import sys
from pathlib import Path

import pandas

import lexome
from lexome.datasets import working_example
from oracle import assert_close

SCRIPT_PATH = Path(__file__).parents[2] / "examples" / "paper.py"


def test_paper_script_runs_on_a_small_corpus(tmp_path):
    events = [(text, [outcome.lower() for outcome in outcomes]) for text, outcomes in working_example()]
    lexome.write(events, tmp_path / "events.tab")
    (tmp_path / "pairs.tsv").write_text("word1\tword2\tscore\nkick\tball\t9\nmary\tdie\t7\njohn\tmary\t1\nx\tdie\t2\n")
    (tmp_path / "text.txt").write_text("Mary died. John kicked the ball away!")
    (tmp_path / "times.csv").write_text("word,rt_young\nmary,500\nball,600\nann,700\n")
    output_directory = tmp_path / "output"
    output_directory.mkdir()
    command = [sys.executable, SCRIPT_PATH, "events.tab", "--out", output_directory, "--eta", "0.01"]
    command += ["--ratings", "pairs.tsv", "--decisions", "times.csv", "--held-out", "text.txt"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert sorted(path.stem[-1] for path in output_directory.glob("figure-*.png")) == ["1", "2", "3", "4"]
    table = pandas.read_csv(output_directory / "table-2.csv", index_col=[0, 1])
    assert_close(table.loc["working example", "jaccard"], [0.99676, 0.99676, 1], 1e-5)
