"""The direct update of a small D. D's rule is W's rule with an event's activations as its cues.

A small D stays in the cache, so a pass over it for each event costs less than pending rows and low-rank updates.
"""

from dataclasses import replace

import numpy as np

from lexome_server.learners.batch import EventBatch, Hyperparameters
from lexome_server.learners.ndl.staged_batch import NdlStagedBatch
from lexome_server.numerics.sparse_batch import Floats, SparseBatch


def build_decision_batch(batch: NdlStagedBatch, activations: Floats) -> NdlStagedBatch:
    """Return the batch that updates D for `batch`, from `activations` of shape (event_count, outcome_count)."""
    return _build_dense_batch(activations, batch.events.outcomes, batch.hyperparameters)


def build_probe_batch(batch: NdlStagedBatch, activations: Floats, probes: Floats) -> NdlStagedBatch:
    """Return a decision batch in which each event is preceded by a probe: an input whose learning rate is 0.

    Args:
        batch: The batch that updates W.
        activations: The inputs of the decision batch, with as many elements as `probes`.
        probes: Shape (event_count, outcome_count). They become the even rows of the result.
    """
    outcomes = batch.events.outcomes
    inputs = np.stack([probes, activations.reshape(probes.shape)], axis=1).reshape(2 * batch.event_count, -1)
    interleaved_outcomes = replace(outcomes, indptr=outcomes.indptr.repeat(2)[:-1])
    probe_batch = _build_dense_batch(inputs, interleaved_outcomes, batch.hyperparameters)
    probe_batch.scaled_cue_values.reshape(inputs.shape)[::2] = 0
    return probe_batch


def _build_dense_batch(inputs: Floats, outcomes: SparseBatch, hyperparameters: Hyperparameters) -> NdlStagedBatch:
    event_count, width = inputs.shape
    cues = SparseBatch(
        indptr=np.arange(0, inputs.size + 1, width),
        local_indices=np.tile(np.arange(width, dtype=np.uint32), event_count),
        values=inputs.ravel(),
        column_ids=np.arange(width),
    )
    events = EventBatch(cues, outcomes, alphas=np.full(width, hyperparameters.eta_d, float))
    return NdlStagedBatch(events, Hyperparameters(lambda_=hyperparameters.lambda_), inputs.dtype)
