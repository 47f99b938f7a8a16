"""The changes to W part of the way through a staged batch. The learner itself never stores those states."""

import numpy as np

from lexome_server.learners.batch import EventBatch, Hyperparameters
from lexome_server.numerics.sparse_batch import Floats, Indices
from lexome_server.numerics.sparse_ops import CsrMatrix


def compute_weight_deltas(
    events: EventBatch,
    hyperparameters: Hyperparameters,
    activations: Floats,
    outcome_indices: Indices,
    event_counts: Indices,
) -> Floats:
    """Return, for each k, what the first `event_counts[k]` events add to the weights of `outcome_indices[k]`.

    `activations` has the prequential activations of the events. They determine the errors, so the updates are a sum.

    Returns:
        Shape (len(outcome_indices), len(events.cues.column_ids)).
    """
    cues = events.cues
    outcomes = events.outcomes
    event_count = len(cues)
    width = int(outcomes.column_ids.max(initial=outcome_indices.max(initial=0))) + 1
    all_targets = CsrMatrix((outcomes.values, outcomes.get_column_indices(), outcomes.indptr), (event_count, width))
    targets = all_targets[:, outcome_indices].toarray()
    betas = np.where(targets != 0, *hyperparameters.betas)
    errors = betas * (hyperparameters.lambda_ * targets - activations[:, outcome_indices])
    errors[(np.arange(event_count)[:, None] >= event_counts) | (hyperparameters.option == 1)] = 0
    scaled_values = events.alphas[cues.local_indices] * cues.values
    scaled_cues = CsrMatrix((scaled_values, cues.local_indices, cues.indptr), (event_count, len(cues.column_ids)))
    weight_deltas: Floats = (scaled_cues.T @ errors).T
    return weight_deltas
