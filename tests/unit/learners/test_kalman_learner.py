"""The Kalman learner, compared with the event-by-event filter and with ridge regression."""

import tracemalloc
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lexome_server.learners.batch import Hyperparameters
from lexome_server.learners.divergence import LearnerDivergenceError
from lexome_server.learners.kalman.learner import KalmanLearner
from lexome_server.learners.kalman.reference import KalmanReference
from lexome_server.learners.ndl.sharding.local_backend import LocalBackend
from ndl_comparison import SCORE_TYPES, TOLERANCE_BY_DTYPE, sample_rows, to_event_batch, to_sparse_batch
from oracle import assert_close

WITH_D = Hyperparameters(eta_d=0.5)
WITHOUT_D = Hyperparameters(eta_d=0.0)
KALMAN_HYPERPARAMETERS = st.builds(
    Hyperparameters,
    betas=st.sampled_from([(1.0, 1.0), (0.9, 0.4), (1.0, 0.0)]),
    lambda_=st.sampled_from([1.0, 1.7]),
    eta_d=st.sampled_from([0.0, 0.001, 0.3, 5.0]),
    option=st.sampled_from([1, 2, 2, 3, 3]),
)


@pytest.fixture(scope="module", params=[0, 128], ids=["block updates", "sequential updates while small"])
def create_learner(request):
    return lambda dtype: KalmanLearner(dtype, nullcontext, LocalBackend(), min_outcomes_for_blocks=request.param)


def create_default_learner(dtype):
    return KalmanLearner(dtype, nullcontext, LocalBackend())


def train_learner(learner, cues, targets, alphas, hyperparameters, max_batch_size=10**6):
    """Learn dense rows, and return each event's prequential activation and prediction, as a list of pairs."""
    prequential_scores = []
    start = 0
    while start < len(cues):
        queued_count = min(max_batch_size, len(cues) - start)
        stop = start + learner.get_max_batch_size(queued_count, hyperparameters, has_recent_queries=False)
        batch = learner.stage_batch(to_event_batch(cues[start:stop], targets[start:stop], alphas), hyperparameters)
        scores = [learner.compute_prequential_scores(batch, name)[:, : targets.shape[1]] for name in SCORE_TYPES]
        prequential_scores += zip(*scores, strict=True)
        learner.commit_batch(batch)
        start = stop
    return prequential_scores


def stack_activations(prequential_scores):
    return np.array([activation for activation, _ in prequential_scores])


def read_matrix(learner, matrix_name, outcome_count, input_count=None):
    return learner.read_block(matrix_name, np.arange(outcome_count), np.arange(input_count or outcome_count))


def count_used_columns(rows):
    return np.nonzero(rows)[1].max(initial=0) + 1


def solve_ridge_regression(activations, targets, event_weights):
    """Return the D that minimizes ‖D − I‖² + Σ weight ‖t − D a‖², by an orthogonal method in float64."""
    scales = np.sqrt(np.broadcast_to(event_weights, len(activations)))[:, None]
    identity = np.eye(activations.shape[1])
    return np.linalg.lstsq(np.vstack([scales * activations, identity]), np.vstack([scales * targets, identity]))[0].T


@pytest.mark.parametrize("dtype", TOLERANCE_BY_DTYPE)
@settings(max_examples=20)
@given(
    seed=st.integers(0, 2**32),
    schedule=st.lists(KALMAN_HYPERPARAMETERS, min_size=1, max_size=4),
    outcome_count=st.sampled_from([1, 3, 64, 65, 140]),
    max_batch_size=st.sampled_from([1, 5, 45]),
    binary=st.booleans(),
)
def test_random_streams_match_reference_filter(
    create_learner, dtype, seed, schedule, outcome_count, max_batch_size, binary
):
    generator = np.random.default_rng(seed)
    cue_count = 37
    batch_count = 12
    tolerance = TOLERANCE_BY_DTYPE[dtype]
    learner = create_learner(dtype)
    reference = KalmanReference(cue_count, outcome_count)
    known_cue_count = 1
    known_outcome_count = 1
    for batch_index in range(batch_count):
        hyperparameters = schedule[batch_index * len(schedule) // batch_count]
        alphas = 0.1 if binary else generator.uniform(0.01, 0.15, cue_count)
        event_count = generator.integers(1, max_batch_size + 1)
        vocabulary_fraction = min(1, (batch_index + 1) / (batch_count - 2))
        used_cue_count = max(1, int(cue_count * vocabulary_fraction))
        used_outcome_count = max(1, int(outcome_count * vocabulary_fraction))
        cues = sample_rows(generator, event_count, cue_count, 7, used_width=used_cue_count, binary=binary)
        targets = sample_rows(generator, event_count, outcome_count, 5, used_width=used_outcome_count, binary=binary)
        for event, (activation, prediction) in enumerate(
            train_learner(learner, cues, targets, alphas, hyperparameters)
        ):
            assert_close(activation, reference.compute_activation(cues[event])[: len(activation)], tolerance)
            assert_close(prediction, reference.compute_prediction(cues[event])[: len(prediction)], tolerance)
            reference.learn_event(cues[event], targets[event], alphas, hyperparameters)
        if generator.integers(2):
            learner.run_maintenance_step()
        known_cue_count = max(known_cue_count, count_used_columns(cues))
        known_outcome_count = max(known_outcome_count, count_used_columns(targets))
        outcomes = slice(known_outcome_count)
        queries = sample_rows(generator, 4, cue_count, 7, used_width=known_cue_count, binary=binary)
        for score_type in SCORE_TYPES:
            scores = learner.compute_scores(to_sparse_batch(queries), score_type)
            assert_close(scores[:, outcomes], reference.compute_scores(queries.T, score_type).T[:, outcomes], tolerance)
    weights = read_matrix(learner, "W", known_outcome_count, known_cue_count)
    assert_close(weights, reference.W[outcomes, :known_cue_count], tolerance)
    assert_close(read_matrix(learner, "D", known_outcome_count), reference.D[outcomes, outcomes], tolerance)
    covariance_sqrt = read_matrix(learner, "L", known_outcome_count)
    assert_close(covariance_sqrt.T @ covariance_sqrt, reference.P[outcomes, outcomes], tolerance)


@pytest.mark.parametrize("max_batch_size", [1, 7, 128])
@pytest.mark.parametrize("eta_d_values", [(0.01, 0.01), (2.0, 0.0), (0.1, 30.0), (1e6, 1e6)])
def test_d_is_ridge_regression_weighted_by_eta_d(create_learner, eta_d_values, max_batch_size):
    generator = np.random.default_rng(0)
    learner = create_learner("float64")
    cues = sample_rows(generator, 300, 40, max_entries=8)
    targets = sample_rows(generator, 300, 21, max_entries=4)
    scores = []
    for eta_d, events in zip(eta_d_values, [slice(170), slice(170, None)], strict=True):
        hyperparameters = Hyperparameters(eta_d=eta_d, option=3)
        scores += train_learner(learner, cues[events], targets[events], 0.1, hyperparameters, max_batch_size)
    expected = solve_ridge_regression(stack_activations(scores), targets, np.repeat(eta_d_values, [170, 130]))
    assert_close(read_matrix(learner, "D", 21), expected)


def test_large_d_is_ridge_regression_on_several_threads():
    generator = np.random.default_rng(1)
    learner = create_default_learner("float32")
    cues = sample_rows(generator, 300, 90, max_entries=20, binary=True)
    targets = sample_rows(generator, 300, 1030, max_entries=30, binary=True)
    targets[0, -1] = 1
    activations = stack_activations(train_learner(learner, cues, targets, 0.02, replace(WITH_D, option=3)))
    expected = solve_ridge_regression(activations, targets, 0.5)
    assert_close(read_matrix(learner, "D", 1030), expected, TOLERANCE_BY_DTYPE["float32"])


@pytest.mark.parametrize("eta_d", [0.001, 1.0, 1e4])
def test_float32_matches_ridge_regression_on_long_ill_conditioned_stream(create_learner, eta_d):
    """There are more outcomes than cues, so the activations stay close to a subspace."""
    generator = np.random.default_rng(2)
    learner = create_learner("float32")
    cues = (generator.random((60_000, 12)) < 0.3).astype(float)
    targets = (cues @ generator.normal(size=(12, 30)) + generator.normal(size=(60_000, 30)) > 1).astype(float)
    train_learner(learner, cues[:2000], targets[:2000], 0.02, WITHOUT_D)
    scores = train_learner(learner, cues, targets, 0.0005, Hyperparameters(eta_d=eta_d, option=3))
    activations = stack_activations(scores)
    expected = activations[-500:] @ solve_ridge_regression(activations, targets, eta_d).T
    assert_close(activations[-500:] @ read_matrix(learner, "D", 30).T, expected, TOLERANCE_BY_DTYPE["float32"])


@pytest.mark.parametrize("dtype", TOLERANCE_BY_DTYPE)
def test_maximum_eta_d_fits_one_repeated_event(create_learner, dtype):
    learner = create_learner(dtype)
    cues = np.ones((500, 1))
    targets = np.tile([1.0, 0.5], (500, 1))
    train_learner(learner, cues[:3], targets[:3], 0.1, WITHOUT_D)
    train_learner(learner, cues, targets, 0.1, Hyperparameters(eta_d=1e9, option=1))
    predictions = learner.compute_scores(to_sparse_batch(cues[:1]), "prediction")
    assert_close(predictions[:, :2], targets[:1], TOLERANCE_BY_DTYPE[dtype])
    assert np.linalg.norm(read_matrix(learner, "L", 2), 2) <= 1 + TOLERANCE_BY_DTYPE[dtype]


def test_uncommitted_batch_changes_neither_scores_nor_later_learning(create_learner):
    generator = np.random.default_rng(3)
    cues = sample_rows(generator, 90, 20, max_entries=6, binary=True)
    targets = sample_rows(generator, 90, 200, max_entries=3, used_width=9, binary=True)
    learner = create_learner("float64")
    control_learner = create_learner("float64")
    for trained_learner in learner, control_learner:
        train_learner(trained_learner, cues[:50], targets[:50], 0.1, WITH_D)
    expected_scores = learner.compute_scores(to_sparse_batch(cues), "prediction")[:, :9]
    uncommitted_targets = sample_rows(generator, 90, 200, max_entries=3, binary=True)
    learner.stage_batch(to_event_batch(cues, uncommitted_targets, 0.1), WITH_D)
    assert_close(learner.compute_scores(to_sparse_batch(cues), "prediction")[:, :9], expected_scores, 1e-14)
    for trained_learner in learner, control_learner:
        train_learner(trained_learner, cues[50:70], targets[50:70], 0.1, WITHOUT_D)
        train_learner(trained_learner, cues[70:], targets[70:], 0.1, WITH_D)
    assert_close(read_matrix(learner, "D", 9), read_matrix(control_learner, "D", 9), 1e-14)


@pytest.mark.parametrize("dtype", TOLERANCE_BY_DTYPE)
def test_loaded_copy_continues_bitwise_like_original(create_learner, dtype):
    generator = np.random.default_rng(4)
    original = create_learner(dtype)
    copy = create_learner(dtype)
    cues = sample_rows(generator, 400, 20, max_entries=6, binary=True)
    targets = sample_rows(generator, 400, 70, max_entries=5, binary=True)
    targets[0, -1] = 1
    train_learner(original, cues[:200], targets[:200], 0.1, WITH_D)
    assert original.pending_event_count
    blocks = [
        (name, outcomes, original.read_block(name, np.array(outcomes), np.arange(20 if name == "W" else 70)))
        for name in original.get_matrix_names()
        for outcomes in (range(33), range(33, 70))
    ]
    copy.load_matrices(20, 70, original.get_matrix_names(), original.largest_target, blocks)
    for learner in original, copy:
        train_learner(learner, cues[200:], targets[200:], 0.1, WITH_D)
    assert copy.largest_target == 1
    np.testing.assert_array_equal(read_matrix(copy, "D", 70), read_matrix(original, "D", 70))


def test_d_that_starts_late_has_all_outcomes_of_w_as_inputs():
    learner = create_default_learner("float64")
    reference = KalmanReference(1, 2)
    for targets, hyperparameters in ([1.0, 1.0], WITHOUT_D), ([1.0, 0.0], WITH_D):
        train_learner(learner, np.ones((1, 1)), np.array([targets]), 0.1, hyperparameters)
        reference.learn_event(np.ones(1), np.array(targets), 0.1, hyperparameters)
    assert_close(read_matrix(learner, "D", 2), reference.D)


def test_zero_eta_d_allocates_no_d_or_covariance():
    learner = create_default_learner("float32")
    train_learner(learner, np.eye(2), np.eye(2), 0.1, WITHOUT_D)
    assert learner.get_matrix_names() == ["W"]
    assert_close(read_matrix(learner, "D", 2), np.eye(2))
    assert learner.estimate_memory_bytes(2, 5000) < 5000**2
    assert learner.estimate_memory_bytes(2, 5000, WITH_D) > 2 * 4 * 5000**2


def test_memory_estimate_covers_workspace_of_block_update():
    generator = np.random.default_rng(5)
    learner = create_default_learner("float32")
    cues = sample_rows(generator, 256, 20, max_entries=6, binary=True)
    targets = sample_rows(generator, 256, 500, max_entries=9, binary=True)
    targets[0, -1] = 1
    hyperparameters = Hyperparameters(eta_d=1e6)
    train_learner(learner, cues[:128], targets[:128], 0.1, hyperparameters)
    events = to_event_batch(cues[128:], targets[128:], 0.1)
    tracemalloc.start()  # it does not trace D and L, which are memory maps
    learner.compute_prequential_scores(learner.stage_batch(events, hyperparameters), "prediction")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes + 2 * 4 * 500**2 < learner.estimate_memory_bytes()


def test_diverging_w_is_rejected(create_learner):
    learner = create_learner("float32")
    with pytest.raises(LearnerDivergenceError) as error:
        learner.stage_batch(to_event_batch(np.ones((20, 3)), np.ones((20, 1)), 0.9), WITH_D)
    assert (error.value.event_index, error.value.subject) == (4, "W")  # the errors are 1.7, 1.7², …


def test_overflow_in_d_is_rejected(create_learner):
    learner = create_learner("float32")
    blocks = [(matrix_name, range(1), np.full((1, 1), 1e15, "float32")) for matrix_name in ("W", "D")]
    learner.load_matrices(cue_count=1, outcome_count=1, matrix_names=["W", "D"], largest_target=1, blocks=blocks)
    with pytest.raises(LearnerDivergenceError) as error:
        learner.stage_batch(to_event_batch(np.array([[0.0], [0], [1e9], [1]]), np.ones((4, 1)), 0.0), WITH_D)
    assert (error.value.event_index, error.value.subject) == (2, "D")
