"""The names that learners expose in checkpoints and metrics. The expected values are those of release 0.1.0."""

from contextlib import nullcontext

import numpy as np
import pytest

from lexome_protos.settings import Settings
from lexome_server.learners.batch import Hyperparameters
from lexome_server.learners.ndl.sharding import phases
from lexome_server.learners.ndl.sharding.backend import TRAFFIC_METRICS, PhaseTraffic
from lexome_server.learners.ndl.sharding.local_backend import LocalBackend
from lexome_server.learners.spec import LearnerEnvironment
from lexome_server.model.learner_registry import get_learner_spec
from ndl_comparison import to_event_batch


def test_phase_metric_labels():
    labels = {name: phase.metric_label for name, phase in vars(phases).items() if isinstance(phase, phases.Phase)}
    assert labels == {
        "RESERVE_CAPACITY": "reserve",
        "PUBLISH_PANELS": "publish",
        "PREFAULT_PAGES": "touch",
        "COMPUTE_PEAK_SCORES": "peaks",
        "COMPUTE_DRY_RUN_SCORES": "dry_run",
        "STAGE_ACTIVATIONS": "stage_activations",
        "STAGE_RESIDUALS": "stage_residuals",
        "UPDATE_MATRIX": "commit",
        "UPDATE_V": "commit_v",
        "COMPUTE_PREQUENTIAL_ACTIVATIONS": "foresee_activations",
        "COMPUTE_PREQUENTIAL_PREDICTIONS": "foresee_predictions",
        "COMPUTE_ACTIVATIONS": "activate",
        "COMPUTE_PREDICTIONS": "predict",
        "COMPUTE_OVERLAPS_FROM_G": "overlap_fold",
        "BEGIN_LOW_RANK_UPDATE": "begin_fold",
        "EXPORT_ACTIVATIONS": "give_a",
        "IMPORT_ACTIVATIONS": "take_a",
        "ACCUMULATE_CUE_OVERLAPS": "weigh_panel",
        "EXPORT_CUE_OVERLAPS": "give_g",
        "IMPORT_CUE_OVERLAPS": "take_g",
        "APPLY_LOW_RANK_UPDATE": "fold_panel",
        "FINISH_LOW_RANK_UPDATE": "finish_fold",
        "BEGIN_V_PANEL": "begin_v",
        "EXPORT_WEIGHTS": "give_w",
        "IMPORT_WEIGHTS": "take_w",
        "FINISH_V_PANEL": "finish_v",
        "READ_PENDING_ROWS": "give_rows",
        "READ_BLOCK": "give_block",
        "WRITE_BLOCK": "take_block",
    }


def test_shard_metric_names():
    traffic = PhaseTraffic(call_count=1, elapsed_seconds=2, compute_seconds=3, server_bytes=4, direct_bytes=5)
    assert {metric.name: metric.get_value(traffic) for metric in TRAFFIC_METRICS} == {
        "lexome_shard_calls": 1,
        "lexome_shard_seconds": 2,
        "lexome_shard_working_seconds": 3,
        "lexome_shard_server_bytes": 4,
        "lexome_shard_direct_bytes": 5,
    }


LAZY_DECAY_SHAPES = {"drift": (2,), "clock": (1,), "idle": (2,)}


@pytest.mark.parametrize(
    ("setting_values", "expected_matrix_names", "expected_array_shapes"),
    [
        ({}, ["W", "D"], {}),
        ({"d_rule": "kalman"}, ["W", "D", "L"], {}),
        ({"kind": "hebb"}, ["W"], {}),
        ({"kind": "competitive", "clusters": 5}, [], {"cue_weights": (2, 5), "units": (3, 5)}),
        ({"kind": "delta"}, [], LAZY_DECAY_SHAPES | {"cue_weights": (2, 4), "layer_0_weights": (1, 4)}),
        (
            {"kind": "srn", "hidden": (5,), "momentum": 0.5},
            [],
            LAZY_DECAY_SHAPES
            | {"cue_weights": (2, 5), "layer_0_weights": (6, 5), "layer_1_weights": (6, 3)}
            | {"cue_velocities": (2, 5), "layer_0_velocities": (6, 5), "layer_1_velocities": (6, 3)},
        ),
    ],
)
def test_stored_matrix_and_array_names(setting_values, expected_matrix_names, expected_array_shapes):
    settings = Settings(dtype="float64").with_changes(setting_values, creating=True)
    spec = get_learner_spec(settings)
    learner = spec.create_learner(settings, LearnerEnvironment(nullcontext, LocalBackend(), lambda size_bytes: True))
    learner.load_matrices(0, len(spec.get_fixed_outcomes(settings)), ["W"], largest_target=0, blocks=[])
    learner.load_state_arrays({})
    hyperparameters = Hyperparameters(eta=0.1, eta_d=settings.eta_d, momentum=settings.momentum)
    learner.commit_batch(learner.stage_batch(to_event_batch(np.ones((1, 2)), np.ones((1, 3)), 0.1), hyperparameters))
    assert learner.get_matrix_names() == expected_matrix_names
    assert spec.find_matrix_set(expected_matrix_names) is not None
    assert {name: array.shape for name, array in learner.get_state_arrays().items()} == expected_array_shapes
