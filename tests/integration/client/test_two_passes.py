"""Resuming an interrupted two-pass run produces the same model as an uninterrupted run."""

import numpy as np
import pytest

import lexome
from lexome.operations import two_pass
from processes import run_command

EVENTS = [([f"cue{index % 7}", f"cue{index % 5 + 7}"], [f"outcome{index % 3}"]) for index in range(30)]


def interrupt_first_pass(model, event_file, monkeypatch, **options):
    """Start a two-pass run, and interrupt it between the first pass and the freezing of W."""
    learn_events = two_pass.learn_events

    def learn_and_interrupt(*arguments, **learn_options):
        learn_events(*arguments, **learn_options)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(two_pass, "learn_events", learn_and_interrupt)
        model.learn_in_two_passes(lexome.read(event_file), **options)


@pytest.fixture
def event_file(tmp_path):
    lexome.write(EVENTS, tmp_path / "events.tab")
    return tmp_path / "events.tab"


@pytest.mark.parametrize(
    ("settings", "options", "resume_flags"),
    [({"eta_d": 0.05}, {}, None), ({}, {"eta_d": 0.05}, ["--option", "1"]), ({"eta_d": 0.05}, {}, [])],
    ids=["Python", "command line", "command line without --option"],
)
def test_resume_after_a_restart_uses_the_stored_rate(
    start_server, event_file, monkeypatch, settings, options, resume_flags
):
    with start_server() as (_, client):
        interrupt_first_pass(client.create("resumed", eta=0.1, **settings), event_file, monkeypatch, **options)
    with start_server() as (server, client):
        expected_model = client.create("expected", eta=0.1, **settings)
        expected_model.learn_in_two_passes(lexome.read(event_file), **options)
        resumed_model = client.model("resumed")
        if resume_flags is None:
            resumed_model.learn_in_two_passes(lexome.read(event_file), resume=True)
        else:
            result = run_command(
                "learn", event_file, "--model", "resumed", "--resume", "--server", server.address, *resume_flags
            )
            assert result.returncode == 0, result.stderr
        final_settings = resumed_model.info().settings
        assert (final_settings.option, final_settings.eta_d, final_settings.second_pass_eta_d) == (1, 0.05, 0)
        assert resumed_model.info().events_seen == 2 * len(EVENTS)
        np.testing.assert_array_equal(resumed_model.decision(), expected_model.decision())


def test_configuring_eta_d_clears_the_stored_rate(create_model, event_file, monkeypatch):
    model = create_model(eta_d=0.05)
    interrupt_first_pass(model, event_file, monkeypatch)
    assert model.configure(eta=0.2).settings.second_pass_eta_d == 0.05
    assert model.configure(eta_d=0).settings.second_pass_eta_d == 0
