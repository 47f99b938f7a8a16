"""Deferred events and the reverse pass, compared with the event-by-event reference implementation."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lexome
from lexome_server.learners.base import BatchTooLargeError
from lexome_server.learners.batch import Hyperparameters
from lexome_server.learners.ndl import kernels
from lexome_server.learners.ndl.sharding.local_backend import LocalBackend
from ndl_comparison import (
    HYPERPARAMETERS,
    TOLERANCE_BY_DTYPE,
    LearnerWithReference,
    VThresholdTuning,
    sample_rows,
    to_event_batch,
)
from oracle import Oracle, assert_close, generate_random_events
from processes import wait_until

CUE_COUNT = 150
WITHOUT_D = Hyperparameters(eta_d=0.0)


def learn_random_batch(pair, generator, outcome_count, hyperparameters, event_count):
    """Learn one batch without computing prequential scores, which would end the deferral."""
    cues = sample_rows(generator, event_count, CUE_COUNT, max_entries=7)
    targets = sample_rows(generator, event_count, outcome_count, max_entries=5)
    cues[0, -1] = 0.5
    targets[0, -1] = 0.5
    alphas = generator.uniform(0.01, 0.15, CUE_COUNT)
    events = to_event_batch(cues, targets, alphas)
    try:
        batch = pair.learner.stage_batch(events, hyperparameters)
    except BatchTooLargeError:
        pair.learner.flush_pending_updates()
        batch = pair.learner.stage_batch(events, hyperparameters)
    pair.learner.commit_batch(batch)
    pair.known_cue_count = CUE_COUNT
    pair.known_outcome_count = outcome_count
    for event_cues, event_targets in zip(cues, targets, strict=True):
        pair.reference.learn_event(event_cues, event_targets, alphas, hyperparameters)


def record_reverse_passes(monkeypatch):
    """Return a list that receives the sum of the inputs of each later call of the reverse pass kernel."""
    input_sums = []
    run_reverse_pass = kernels.run_reverse_pass

    def run_and_record(inputs, **other_arguments):
        input_sums.append(inputs.sum())
        run_reverse_pass(inputs, **other_arguments)

    monkeypatch.setattr(kernels, "run_reverse_pass", run_and_record)
    return input_sums


@pytest.mark.parametrize("dtype", TOLERANCE_BY_DTYPE)
@settings(max_examples=30)
@given(
    seed=st.integers(0, 2**32),
    outcome_count=st.sampled_from([3, 300]),
    max_deferred_entries=st.sampled_from([1500, 10**6]),
    has_queries=st.booleans(),
    final_hyperparameters=HYPERPARAMETERS,
)
def test_deferred_and_subsequent_batches_match_reference(
    dtype, seed, outcome_count, max_deferred_entries, has_queries, final_hyperparameters
):
    generator = np.random.default_rng(seed)
    tuning = VThresholdTuning(panel_width=128, min_outcomes_for_v=0, max_deferred_entries=max_deferred_entries)
    pair = LearnerWithReference(dtype, CUE_COUNT, outcome_count, LocalBackend(tuning))
    for beta, lambda_ in (1.0, 1.0), (0.4, 1.7), (0.0, 1.0), (1.0, 1.0):
        hyperparameters = Hyperparameters(betas=(beta, beta), lambda_=lambda_)
        learn_random_batch(pair, generator, outcome_count, hyperparameters, event_count=generator.integers(1, 60))
    for _ in range(2 if has_queries else 0):  # before the materialization, and during it
        pair.assert_scores_match(sample_rows(generator, generator.integers(1, 140), CUE_COUNT, max_entries=7))
        pair.learner.run_maintenance_step()
    learn_random_batch(pair, generator, outcome_count, final_hyperparameters, event_count=20)
    pair.assert_matrices_match()
    pair.assert_scores_match(sample_rows(generator, 5, CUE_COUNT, max_entries=7))


@pytest.mark.parametrize(
    ("outcome_count", "has_memory", "expects_reverse_pass"),
    [(300, True, True), (100, True, False), (300, False, False)],
)
def test_reverse_pass_runs_only_if_faster_and_within_memory(
    monkeypatch, outcome_count, has_memory, expects_reverse_pass
):
    reverse_passes = record_reverse_passes(monkeypatch)
    pair = LearnerWithReference("float64", CUE_COUNT, outcome_count, LocalBackend(), lambda size_bytes: has_memory)
    learn_random_batch(pair, np.random.default_rng(0), outcome_count, WITHOUT_D, event_count=50)
    assert not pair.learner.needs_maintenance
    pair.assert_matrices_match()
    assert bool(reverse_passes) == expects_reverse_pass
    pair.learner.request_materialization()
    assert pair.learner.get_materialization_progress() == 1
    assert not pair.learner.needs_maintenance


def test_reading_materialization_progress_does_not_request_materialization():
    pair = LearnerWithReference("float64", CUE_COUNT, 300, LocalBackend())
    learn_random_batch(pair, np.random.default_rng(0), 300, WITHOUT_D, event_count=50)
    assert pair.learner.get_materialization_progress() == 0
    assert not pair.learner.needs_maintenance
    pair.learner.request_materialization()
    assert pair.learner.needs_maintenance


@pytest.mark.parametrize("dtype", TOLERANCE_BY_DTYPE)
def test_reverse_pass_skips_batches_after_last_occurrence_of_cues(dtype):
    generator = np.random.default_rng(1)
    cue_count = 700
    outcome_count = 1100
    pair = LearnerWithReference(dtype, cue_count, outcome_count, LocalBackend())
    pair.known_cue_count = cue_count
    pair.known_outcome_count = outcome_count
    learner = pair.learner
    for used_cue_count in cue_count, 500, 600, 90, 10:
        cues = sample_rows(generator, 60, cue_count, max_entries=30, used_width=used_cue_count)
        targets = sample_rows(generator, 60, outcome_count, max_entries=5)
        cues[0, used_cue_count - 1] = 0.5
        targets[0, -1] = 0.5
        learner.commit_batch(learner.stage_batch(to_event_batch(cues, targets, 0.02), WITHOUT_D))
        for event_cues, event_targets in zip(cues, targets, strict=True):
            pair.reference.learn_event(event_cues, event_targets, 0.02, WITHOUT_D)
    progress_values = []
    learner.request_materialization()
    while learner.get_materialization_progress() < 1:
        progress_values.append(learner.get_materialization_progress())
        learner.run_maintenance_step()
    assert progress_values == sorted(progress_values)
    assert len(progress_values) > 1
    pair.assert_matrices_match()


@pytest.mark.parametrize("interruption", ["none", "classify", "configure", "fork", "restart"])
def test_server_defers_first_stream_without_d(start_server, monkeypatch, interruption):
    events = generate_random_events(np.random.default_rng(4), 900, 30, 400)
    reverse_passes = record_reverse_passes(monkeypatch)
    oracle = Oracle(events, 0.1, 0).learn(events[:600])

    def iter_events():
        yield from events[:600]
        if interruption == "classify":
            top_outcomes = model.classify(["c0", "c3"], rule=lexome.Top(5)).outcomes
            assert_close(list(top_outcomes.values()), sorted(oracle.scores(["c0", "c3"]).values(), reverse=True)[:5])
        elif interruption == "configure":
            model.configure(eta_d=0.1)
        elif interruption == "fork":
            Oracle(events[:600], 0.1, 0).learn(events[:600]).assert_matches(model.fork("copy"))
        yield from events[600:]

    with start_server(backend=LocalBackend()) as (server, client):
        model = client.create("m", eta=0.1, eta_d=0, dtype="float64")
        assert model.learn(iter_events()).learned == 900
        learner = server.registry.loaders["m"].model.state.learner
        assert reverse_passes
        assert learner.get_materialization_progress() == 1
        if interruption == "restart":
            server.registry.loaders["m"].unload(save=False)
        oracle.rule = Hyperparameters(eta_d=0.1 if interruption == "configure" else 0.0)
        oracle.learn(events[600:]).assert_matches(model)


@pytest.mark.parametrize("next_activity", ["evaluate", "idle"])
def test_aborted_stream_leaves_no_deferred_events_or_reservation(start_server, monkeypatch, next_activity):
    events = generate_random_events(np.random.default_rng(4), 900, 30, 400)
    with start_server(backend=LocalBackend()) as (server, client):
        model = client.create("m", eta=0.1, eta_d=0)
        with pytest.raises(lexome.InvalidInputError):
            model.learn([*events, ([""], [])])
        loader = server.registry.loaders["m"]
        input_sums = record_reverse_passes(monkeypatch)
        if next_activity == "evaluate":
            model.evaluate(events)
            assert max(input_sums, default=0) <= 30  # the passes were for the 30 single cues, not for the 900 inputs
        wait_until(lambda: loader.reservation.size_bytes == model.info().memory)
