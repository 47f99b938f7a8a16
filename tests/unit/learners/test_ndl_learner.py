"""The ndl learner, compared with the event-by-event reference implementation."""

from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import given, settings

from lexome_server.learners.batch import Hyperparameters
from lexome_server.learners.divergence import LearnerDivergenceError
from lexome_server.learners.ndl.learner import NdlLearner
from lexome_server.learners.ndl.reference import NdlReference
from lexome_server.learners.ndl.sharding.local_backend import LocalBackend
from lexome_server.learners.ndl.tuning import Tuning
from lexome_server.numerics import blas
from ndl_comparison import (
    SCORE_TYPES,
    STREAM_CONFIGS,
    TOLERANCE_BY_DTYPE,
    LearnerWithReference,
    VThresholdTuning,
    assert_stream_matches_reference,
    parametrize_v_threshold,
    run_due_maintenance_step,
    sample_rows,
    to_event_batch,
)

pytestmark = pytest.mark.backend

WITH_D = Hyperparameters(eta_d=0.05)


@pytest.mark.parametrize("dtype", TOLERANCE_BY_DTYPE)
@parametrize_v_threshold
def test_random_streams_match_reference(pytestconfig, create_backend, dtype, min_outcomes_for_v):
    # A phase on Ray takes milliseconds. test_backends.py runs more streams on several shards in this process.
    @settings(max_examples=6 if pytestconfig.option.backend == "ray" else 40)
    @given(STREAM_CONFIGS)
    def check_stream(config):
        assert_stream_matches_reference(create_backend, dtype, min_outcomes_for_v, config)

    check_stream()


@pytest.mark.parametrize("dtype", TOLERANCE_BY_DTYPE)
@pytest.mark.parametrize("cue_count", [300, 1500], ids=["with V", "without V"])
def test_default_tuning_matches_reference_on_several_threads(create_backend, dtype, cue_count):
    generator = np.random.default_rng(1)
    outcome_count = 2100
    pair = LearnerWithReference(dtype, cue_count, outcome_count, create_backend(Tuning()))
    cues = sample_rows(generator, 300, cue_count, max_entries=40, binary=True)
    targets = sample_rows(generator, 300, outcome_count, max_entries=30, binary=True)
    pair.learn_and_compare(cues, targets, 0.02, WITH_D)
    assert ("V" in pair.learner.get_matrix_names()) == (cue_count == 300)
    pair.assert_scores_match(cues[:50])
    pair.assert_matrices_match()


def train_without_v(backend, try_reserve_memory=lambda size_bytes: True):
    """Return a learner with too few outcomes for V to speed up bulk learning, and the cues that it learned."""
    generator = np.random.default_rng(2)
    pair = LearnerWithReference("float64", 100, 120, backend, try_reserve_memory)
    cues = sample_rows(generator, 200, 100, max_entries=9, binary=True)
    targets = sample_rows(generator, 200, 120, max_entries=5, binary=True)
    pair.learn_and_compare(cues, targets, 0.05, WITH_D)
    assert pair.learner.get_matrix_names() == ["W", "D"]
    return pair, cues


def test_queries_trigger_v_where_bulk_learning_does_not(create_backend):
    pair, cues = train_without_v(create_backend(Tuning(min_outcomes_for_v=0)))
    for event in range(20):
        pair.assert_scores_match(cues[event : event + 1])
        run_due_maintenance_step(pair.learner)
    assert pair.learner.get_matrix_names() == ["W", "D", "V"]


@pytest.mark.parametrize("has_memory", [False, True])
def test_memory_for_v_is_reserved_by_schedule_maintenance_and_not_by_getters(has_memory):
    requested_sizes = []

    def try_reserve_memory(size_bytes):
        requested_sizes.append(size_bytes)
        return has_memory

    pair, cues = train_without_v(LocalBackend(Tuning(min_outcomes_for_v=0)), try_reserve_memory)
    learner = pair.learner
    for event in range(20):
        pair.assert_scores_match(cues[event : event + 1])
    assert not learner.needs_maintenance
    assert requested_sizes == []
    learner.schedule_maintenance()
    assert requested_sizes == [learner.estimate_memory_bytes(matrix_names=["V"])]
    assert learner.needs_maintenance == has_memory


@pytest.mark.parametrize("outcome_count", [150, 700])
def test_long_batch_stays_dense_or_switches_to_low_rank_updates(create_backend, outcome_count):
    generator = np.random.default_rng(3)
    cue_count = 40
    pair = LearnerWithReference("float64", cue_count, outcome_count, create_backend(Tuning()))
    for used_outcome_count in 100, outcome_count:
        cues = sample_rows(generator, 1100, cue_count, max_entries=6)
        targets = sample_rows(generator, 1100, outcome_count, max_entries=4, used_width=used_outcome_count)
        pair.learn_and_compare(cues, targets, 0.05, WITH_D)
        assert bool(pair.learner.pending_event_count) == (used_outcome_count == 700)
    pair.assert_matrices_match()


def test_zero_eta_d_allocates_no_d(create_backend):
    pair = LearnerWithReference("float64", 2, 2, create_backend(Tuning()))
    pair.learn_and_compare(np.eye(2), np.eye(2), 0.1, Hyperparameters(eta_d=0.0))
    assert pair.learner.get_matrix_names() == ["W"]
    pair.assert_matrices_match()


@pytest.mark.parametrize("dtype", TOLERANCE_BY_DTYPE)
@pytest.mark.parametrize("betas", [(1.0, 1.0), (1.0, 0.5)])
@pytest.mark.parametrize(("alpha", "eta_d", "matrix_name"), [(0.9, 0.0, "W"), (0.9, 1e-4, "W"), (0.1, 3.0, "D")])
@pytest.mark.parametrize("min_outcomes_for_low_rank", [0, 256])
def test_rejected_event_is_first_on_which_reference_diverges(
    create_backend, dtype, betas, alpha, eta_d, matrix_name, min_outcomes_for_low_rank
):
    hyperparameters = Hyperparameters(betas=betas, eta_d=eta_d)
    cues = np.ones(3)
    targets = np.ones(2)
    reference = NdlReference(3, 2)
    expected_index = -1
    while np.abs([reference.compute_scores(cues, score_type) for score_type in SCORE_TYPES]).max() <= 10:
        reference.learn_event(cues, targets, alpha, hyperparameters)
        expected_index += 1
    backend = create_backend(Tuning(min_outcomes_for_low_rank=min_outcomes_for_low_rank))
    learner = NdlLearner(dtype, nullcontext, backend)
    events = to_event_batch(np.tile(cues, (256, 1)), np.tile(targets, (256, 1)), alpha)
    with pytest.raises(LearnerDivergenceError) as error:
        learner.stage_batch(events, hyperparameters)
    assert (error.value.event_index, error.value.subject) == (expected_index, matrix_name)
    assert not learner.compute_scores(events.cues, "prediction").any()


def test_failed_low_rank_update_is_never_resumed(monkeypatch):
    pair = LearnerWithReference("float64", 2, 200, LocalBackend(VThresholdTuning(panel_width=64, min_outcomes_for_v=0)))
    pair.learn_and_compare(np.eye(2), np.eye(200)[[0, 199]], 0.1, WITH_D)
    for _ in range(6):
        pair.learner.run_maintenance_step()
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(blas, "add_product", None)
        pair.learner.flush_pending_updates()
    pair.assert_scores_match(np.eye(2))
    assert pair.learner.needs_maintenance
    with pytest.raises(RuntimeError, match="earlier step"):
        pair.learner.flush_pending_updates()


def test_decaying_weights_reach_zero_without_denormals(create_backend):
    pair = LearnerWithReference("float32", 1, 2, create_backend(VThresholdTuning(min_outcomes_for_v=0)))
    pair.learn_and_compare(np.ones((1, 1)), np.array([[1.0, 0]]), 0.1, WITH_D)
    pair.learn_and_compare(np.ones((1500, 1)), np.tile([0, 1.0], (1500, 1)), 0.1, WITH_D)
    pair.learner.flush_pending_updates()
    assert pair.learner.read_block("W", np.arange(2), np.arange(1))[0, 0] == 0
    for matrix_name, input_count in ("V", 1), ("D", 2):
        magnitudes = np.abs(pair.learner.read_block(matrix_name, np.arange(2), np.arange(input_count)))
        assert ((magnitudes == 0) | (magnitudes >= np.finfo(np.float32).tiny)).all()
