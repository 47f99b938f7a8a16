"""Decomposing an outcome's score into contributions. The scores are linear, so these sum to the score exactly."""

import numpy as np

from lexome_protos.errors import InvalidInputError
from lexome_protos.results import Explanation
from lexome_server.analysis.result_chunks import TableChunk
from lexome_server.concurrency.cancellation import raise_if_cancelled
from lexome_server.inference.scoring import get_scorer, score_inputs
from lexome_server.learners.base import LearnerScoreType
from lexome_server.learners.spec import DECISION_MATRIX, Capability
from lexome_server.model.labeled_batch import LabeledRows
from lexome_server.model.learner_registry import has_capability, require_capability
from lexome_server.model.model_state import ModelState
from lexome_server.numerics.sparse_batch import Floats, SparseBatch


def explain_score(
    state: ModelState, input_row: LabeledRows, outcome: str, max_source_count: int
) -> Explanation[TableChunk]:
    """Explain one outcome's scores for one input. Call this on the writer thread.

    Args:
        state: The model.
        input_row: The input's cues, as a single row.
        outcome: The outcome's label. "" selects the outcome with the highest prediction.
        max_source_count: The maximum number of rows in `sources`.

    Raises:
        InvalidInputError: The model's scores are not linear, or `outcome` is "" and all scores are undefined.
        NotFoundError: The model does not know `outcome`.
    """
    require_capability(state.settings, Capability.LINEAR_SCORES, "an explanation")
    outcome_count = len(state.outcomes)
    scored = score_inputs(get_scorer(state, "activation"), input_row)
    activations = scored.scores[0, :outcome_count].astype(np.float64)
    predictions = score_inputs(get_scorer(state, "prediction"), input_row).scores[0, :outcome_count]
    if outcome:
        _, outcome_ids = state.outcomes.select_labels([outcome], "outcome")
        outcome_id = int(outcome_ids[0])
    elif outcome_count and len(scored.known_cues.local_indices):
        outcome_id = int(predictions.argmax())
    else:
        raise InvalidInputError("there is nothing to explain: the model knows no outcome, or none of the input's cues")
    activation = float(activations[outcome_id])
    prediction = float(predictions[outcome_id])
    return Explanation(
        outcome=state.outcomes.labels[outcome_id],
        activation=activation,
        prediction=prediction,
        added=prediction - activation,
        cues=_build_cue_table(state, scored.known_cues, outcome_id),
        sources=_build_source_table(state, activations, outcome_id, max_source_count),
        unknown_cues=input_row.get_labels(scored.unknown_cues.get_column_indices()) if scored.unknown_cues else [],
        events_seen=state.events_seen,
        revision=state.revision,
    )


def _build_cue_table(state: ModelState, cues: SparseBatch, outcome_id: int) -> TableChunk:
    """Return each cue's contribution to the outcome's scores, in descending order of the absolute prediction."""
    single_cue_inputs = SparseBatch(
        np.arange(len(cues.local_indices) + 1), cues.local_indices, cues.values, cues.column_ids
    )
    activations = _score_outcome(state, single_cue_inputs, "activation", outcome_id)
    predictions = _score_outcome(state, single_cue_inputs, "prediction", outcome_id)
    order = np.argsort(-np.abs(predictions), kind="stable")
    return {
        "cue": state.cues.get_labels(cues.get_column_indices()[order]),
        "value": cues.values[order],
        "activation": activations[order],
        "prediction": predictions[order],
        "added": (predictions - activations)[order],
    }


def _score_outcome(state: ModelState, inputs: SparseBatch, score_type: LearnerScoreType, outcome_id: int) -> Floats:
    """Return one outcome's score for each of `inputs`, in float64."""
    scores = np.empty(len(inputs))
    for start, stop in state.split_into_chunks(len(inputs)):
        raise_if_cancelled()
        scores[start:stop] = state.learner.compute_scores(inputs.slice_rows(start, stop), score_type)[:, outcome_id]
    return scores


def _build_source_table(state: ModelState, activations: Floats, outcome_id: int, max_source_count: int) -> TableChunk:
    """Return the outcomes whose activations change the outcome's prediction the most, through D - I."""
    weights = np.zeros(len(activations))
    if has_capability(state.settings, Capability.DECISION_MATRIX):
        weights += state.learner.read_block(DECISION_MATRIX.name, np.array([outcome_id]), np.arange(len(weights)))[0]
        weights[outcome_id] -= 1
    contributions = weights * activations
    source_count = min(max_source_count, int(np.count_nonzero(contributions)))
    source_ids = np.argsort(-np.abs(contributions), kind="stable")[:source_count]
    return {
        "source": state.outcomes.get_labels(source_ids),
        "activation": activations[source_ids],
        "weight": weights[source_ids],
        "added": contributions[source_ids],
    }
