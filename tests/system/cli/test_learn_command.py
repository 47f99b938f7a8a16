"""The commands `learn`, `events` and `demo`."""

import os
import pty
import subprocess

from oracle import assert_close, parse_events
from processes import LEXOME_COMMAND, run_command

HEADER_ONLY = "cues\toutcomes\n"


def test_embedded_server_learns_a_file_and_classifies(tmp_path):
    path = tmp_path / "events.tab"
    path.write_text("cues\toutcomes\n#hi_hi#\tHI\t5\n")
    flags = ["--model", "m", "--data", tmp_path / "data"]
    assert run_command("learn", path, path, "--eta", 0.1, *flags, LEXOME_SERVER="overridden").returncode == 0
    assert run_command("classify", "Hi!", "--scores", "activation", *flags).stdout == "HI  0.89263\n"


def test_learn_accepts_raw_text(run_lexome, tmp_path):
    path = tmp_path / "book.txt"
    path.write_text("Dogs bark. Cats purr.\n" * 50)
    assert run_lexome("learn", path, "--model", "book", "--eta", 0.05, "--lemmas", "en", "--json")["learned"] == 100
    assert run_lexome("classify", "dogs bark", "--model", "book", "--json")["outcomes"].keys() == {"dog", "bark"}


def test_events_converts_raw_text_and_does_not_overwrite_its_input(run_lexome, tmp_path):
    result = run_lexome("events", "-", "--ngrams", "none", "--word-cues", "--keep-case", stdin="Dogs bark.")
    assert result.stdout == "cues\toutcomes\ndogs_bark\tDogs_bark\n"
    path = tmp_path / "book.txt"
    path.write_text("Dogs bark.")
    assert "one of the inputs" in run_lexome("events", path, "-o", path, expect_failure=True).stderr


def test_invalid_line_error_suggests_flags_that_continue_the_run(run_lexome, tmp_path):
    path = tmp_path / "events.csv"
    path.write_text("Title\n\ncues,outcomes\na,A\nb\nc,C\n")
    for model_name in "line-skipped", "line-corrected":
        message = run_lexome("learn", path, "--model", model_name, expect_failure=True).stderr
        assert "events.csv, line 5" in message
        assert "before this: 1." in message
        assert "--skip-bad --resume" in message
        assert "--start 1" in message
    notices = run_lexome("learn", path, "--model", "line-skipped", "--skip-bad", "--resume").stderr
    assert "Skipped 1 invalid line" in notices
    assert "1 line(s) above the header" in notices
    path.write_text(path.read_text().replace("b\n", "b,B\n"))
    assert run_lexome("learn", path, "--model", "line-corrected", "--start", 1, "--json")["events_seen"] == 3


def test_learn_accepts_pyndl_parameters_and_standard_input(run_lexome):
    settings = ["--alpha", 0.5, "--betas", 0.4, 0.2, "--lambda", 2, "--dtype", "float64", "--cue-alpha", "==0.1"]
    for line in "a\tA\n", "a\tB\n":
        receipt = run_lexome("learn", "-", "--model", "cli", *settings, "--json", stdin=line)
    assert (receipt["learned"], receipt["events_seen"]) == (1, 2)
    assert_close(run_lexome("weights", "--model", "cli", "--json")["values"], [[0.36], [0.4]])
    assert run_lexome("info", "--model", "cli", "--json")["settings"]["cue_alphas"] == {"=": 0.1}
    result = run_lexome("learn", "-", "--model", "cli", "--alpha", 0.1, expect_failure=True)
    assert "alpha=0.5, not 0.1" in result.stderr


def test_invalid_line_error_reports_the_line_and_the_learned_count(run_lexome, create_model):
    result = run_lexome("learn", "-", "--model", create_model().name, stdin="a\tA\nno tab\n", expect_failure=True)
    assert "standard input, line 2" in result.stderr
    assert "learned before this: 1" in result.stderr


def test_file_without_events_is_reported_with_the_reason(run_lexome, create_model):
    def get_stderr(command, *flags, **keywords):
        return run_lexome(command, "-", "--model", create_model().name, *flags, stdin=HEADER_ONLY, **keywords).stderr

    assert "only a header" in get_stderr("learn")
    assert "only a header" in get_stderr("evaluate", expect_failure=True)
    assert "Found no events" not in get_stderr("learn", "--lemmas", "en", expect_failure=True)


def test_missing_file_creates_no_model(run_lexome, client):
    assert "no file typo.tab" in run_lexome("learn", "typo.tab", "--model", "typo", expect_failure=True).stderr
    assert "typo" not in client.models()


def test_learn_shows_a_progress_bar_on_a_terminal(server, create_model):
    model = create_model()
    controller_descriptor, terminal_descriptor = pty.openpty()
    command = [*LEXOME_COMMAND, "learn", "-", "--server", server.address, "--model", model.name]
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=terminal_descriptor, env=environment) as process:
        os.close(terminal_descriptor)
        process.stdin.write(b"a_long_line\tA\n" * 7)
        process.stdin.flush()
        terminal_output = b""
        while b"7 events" not in terminal_output:
            terminal_output += os.read(controller_descriptor, 4096)
    os.close(controller_descriptor)
    assert model.learn(parse_events()).events_seen == 7


def test_demo_reproduces_the_working_example():
    lines = run_command("demo").stdout.splitlines()
    assert [line.split()[1:3] for line in lines if line.startswith("jaccard")] == [["0.99676", "0.99676"]]
    accepted_sets = [set(line.split()[4:]) for line in lines if line[:1].isdigit()]
    assert any({"KICK", "BUCKET"} <= accepted and "DIE" not in accepted for accepted in accepted_sets[:3])
    *_, after_one_pass, after_ten_passes, after_restore = accepted_sets
    assert after_ten_passes == {"JOHN", "DIE", "PAST"}
    assert after_restore == after_one_pass
