"""The divergence check of a layered network.

Linear error-correcting output units overshoot as W does, and `learners/divergence.py` has that criterion. With momentum
they can also diverge although no single update overshoots. Logistic units and Hebb's rule cannot diverge, but they can
overflow.
"""

from typing import NamedTuple

import numpy as np

from lexome_server.learners.batch import Hyperparameters
from lexome_server.learners.divergence import (
    MAX_SCORE_TO_TARGET_RATIO,
    MAX_STABLE_EFFECTIVE_RATE,
    LearnerDivergenceError,
    compute_stable_rate,
)
from lexome_server.numerics.sparse_batch import Floats, SparseBatch

_MAX_UPDATE_NORM = 1e12  # so that no number of events takes a net input beyond the range of float32
_MAX_ERROR_TO_TARGET_RATIO = 1000
_SUBJECT = "the weights"


class SquaredNorms(NamedTuple):
    """Squared 2-norms, each of shape (event_count,)."""

    output_layer_inputs: Floats
    output_deltas: Floats
    gradients: Floats  # an upper bound for every layer


def check_updates(
    squared_norms: SquaredNorms,
    hyperparameters: Hyperparameters,
    *,
    has_linear_errors: bool,
    activations: Floats,
    targets: SparseBatch,
    largest_target: float,
) -> None:
    """Raise LearnerDivergenceError for the first event of a batch that would diverge or overflow.

    Args:
        squared_norms: The norms that training measured.
        hyperparameters: Those of the batch.
        has_linear_errors: Whether the output units are linear and error-correcting.
        activations: Shape (event_count, output_width), each before the event's own update.
        targets: The events' outcomes.
        largest_target: The largest absolute target before the batch.
    """
    momentum = hyperparameters.momentum
    with np.errstate(over="ignore", invalid="ignore"):
        peak_values = hyperparameters.eta * np.sqrt(squared_norms.gradients)
        effective_rates = hyperparameters.eta * squared_norms.output_layer_inputs
        rejected_mask = ~(peak_values <= _MAX_UPDATE_NORM * (1 - momentum))
        overshoot_mask = effective_rates > MAX_STABLE_EFFECTIVE_RATE
        if has_linear_errors and (momentum or overshoot_mask.any()):
            largest_targets = np.maximum.accumulate(np.r_[largest_target, np.abs(targets.values)])[targets.indptr[1:]]
            if momentum:
                max_errors = _MAX_ERROR_TO_TARGET_RATIO * np.maximum(largest_targets, 1)
                large_error_mask = squared_norms.output_deltas > max_errors**2
                peak_values[large_error_mask] = np.sqrt(squared_norms.output_deltas[large_error_mask])
                rejected_mask |= large_error_mask
            if overshoot_mask.any():
                peak_scores = _compute_peak_scores(activations, targets, effective_rates)
                large_score_mask = overshoot_mask & (peak_scores > MAX_SCORE_TO_TARGET_RATIO * largest_targets)
                peak_values[large_score_mask] = peak_scores[large_score_mask]
                rejected_mask |= large_score_mask
    if not rejected_mask.any():
        return
    event = int(rejected_mask.argmax())
    if has_linear_errors and momentum and effective_rates[event] <= 1:
        raise LearnerDivergenceError(event, _SUBJECT, peak_values[event], stable_momentum=0)
    if has_linear_errors and effective_rates[event] > 1:
        stable_eta = compute_stable_rate(squared_norms.output_layer_inputs[event])
    else:
        stable_eta = compute_stable_rate(np.sqrt(squared_norms.gradients[event]))
    raise LearnerDivergenceError(
        event, _SUBJECT, peak_values[event], stable_eta=stable_eta, stable_momentum=0 if momentum else None
    )


def _compute_peak_scores(activations: Floats, targets: SparseBatch, effective_rates: Floats) -> Floats:
    """Return each event's largest absolute activation after its own update, for linear output units."""
    updated_activations = (1 - effective_rates[:, None]) * activations
    target_events = targets.get_row_indices()
    updated_activations[target_events, targets.get_column_indices()] += effective_rates[target_events] * targets.values
    peak_scores: Floats = np.abs(updated_activations).max(axis=1)
    return peak_scores
