"""The divergence check for an overshooting update of W or D. `learners/divergence.py` states the criterion."""

import numpy as np

from lexome_server.learners.divergence import MAX_SCORE_TO_TARGET_RATIO, LearnerDivergenceError, compute_stable_rate
from lexome_server.learners.ndl.staged_batch import NdlStagedBatch
from lexome_server.numerics.sparse_batch import Floats, Indices


def check_w_update(batch: NdlStagedBatch, event: int, peak_score: float, largest_target: float) -> None:
    """Raise LearnerDivergenceError if `peak_score`, the event's largest activation after its update, is too large.

    `largest_target` is the largest target before `batch`.
    """
    if not _is_within_limit(batch, event, peak_score, largest_target):
        raise LearnerDivergenceError(event, "W", peak_score, stable_eta=_suggest_eta(batch, event))


def check_d_update(
    batch: NdlStagedBatch, event: int, peak_score: float, largest_target: float, squared_activation_norm: float
) -> None:
    """Raise LearnerDivergenceError if `peak_score`, the event's largest prediction after its update, is too large."""
    if not _is_within_limit(batch, event, peak_score, largest_target):
        # As W learns, the activations grow toward the targets.
        squared_target_norm = _compute_max_squared_norm(batch.target_event_indices, batch.targets.values)
        stable_eta_d = compute_stable_rate(max(squared_activation_norm, squared_target_norm))
        raise LearnerDivergenceError(
            event, "D", peak_score, stable_eta=_suggest_eta(batch, event), stable_eta_d=stable_eta_d
        )


def _is_within_limit(batch: NdlStagedBatch, event: int, peak_score: float, largest_target: float) -> bool:
    targets_so_far = batch.targets.values[: batch.targets.indptr[event + 1]]
    return bool(peak_score <= MAX_SCORE_TO_TARGET_RATIO * np.abs(targets_so_far).max(initial=largest_target))


def _suggest_eta(batch: NdlStagedBatch, event: int) -> float | None:
    """Return a stable learning rate for W, or None if W's rate is not the cause."""
    # An effective rate above 1 moves W past its targets, and so can also make the activations too large for D.
    beta = max(batch.hyperparameters.betas)
    if batch.effective_rates[event] * beta > 1:
        cues = batch.events.cues
        return compute_stable_rate(beta * _compute_max_squared_norm(cues.get_row_indices(), cues.values))
    return None


def _compute_max_squared_norm(row_indices: Indices, values: Floats) -> float:
    return float(np.bincount(row_indices, np.square(values, dtype=np.float64)).max(initial=0))
