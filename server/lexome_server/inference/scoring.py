"""Scoring inputs with one score type, together with the state that produced the scores."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lexome_protos.errors import AbortedError, InvalidInputError, NotFoundError
from lexome_protos.rules import ScoreType
from lexome_server.learners.base import LearnerScoreType
from lexome_server.learners.batch import SequenceBatch
from lexome_server.learners.spec import Capability
from lexome_server.model.labeled_batch import LabeledRows, SequenceIds
from lexome_server.model.learner_registry import has_capability, require_capability
from lexome_server.model.model_state import ModelState, StagedChange
from lexome_server.model.sequence_contexts import DefaultSequenceKey, SequenceContexts
from lexome_server.numerics.sparse_batch import Floats, Indices, SparseBatch


@dataclass(frozen=True, slots=True)
class Scorer:
    """A function from inputs to scores.

    Attributes:
        score_type: The name of the scores in results: a `ScoreType`, "pruned" or "hidden".
        state: The state whose labels index the inputs and the scores. For solved scores it is `ModelState.solved`.
        compute_scores: Returns an array of shape (input_count, width), as `Learner.compute_scores` does.
    """

    score_type: str
    state: ModelState
    compute_scores: Callable[[SparseBatch, SequenceBatch | None], Floats]


class SequenceScorer:
    """Scores sequences without learning. It has its own contexts, which start reset and persist across calls."""

    def __init__(self) -> None:
        self._contexts: SequenceContexts | None = None

    def compute_scores(self, scorer: Scorer, inputs: SparseBatch, sequence_ids: SequenceIds) -> Floats:
        """Score `inputs` as the next events of their sequences, and advance the contexts.

        Raises:
            AbortedError: The model's context layer differs from that of the previous call.
        """
        state = scorer.state
        if not self._contexts:
            self._contexts = SequenceContexts(state.contexts.unit_count, state.contexts.dtype)
        contexts = self._contexts
        if contexts.unit_count != state.contexts.unit_count or contexts.dtype != state.contexts.dtype:
            raise AbortedError("the model was deleted and created again during the call")
        staged_contexts = contexts.stage_contexts(sequence_ids, state.settings.window, DefaultSequenceKey())
        scores = scorer.compute_scores(inputs, staged_contexts.sequences if staged_contexts else None)
        contexts.commit_contexts(staged_contexts)
        return scores


@dataclass(frozen=True, slots=True)
class ScoredBatch:
    """The scores of some inputs.

    Attributes:
        scorer: The scorer that produced them.
        scores: Shape (input_count, width). Only `scores[i, : outcome_counts[i]]` is valid.
        outcome_counts: For each input, the number of outcomes that the model knew when it was scored.
        all_cues: The inputs with all their cues. Only the values and row lengths are meaningful.
        known_cues: The cues that the model knew, by cue id.
        unknown_cues: The other cues, indexed by the inputs' label table. None if there are none, or for staged events.
    """

    scorer: Scorer
    scores: Floats
    outcome_counts: Indices
    all_cues: SparseBatch
    known_cues: SparseBatch
    unknown_cues: SparseBatch | None = None

    def find_empty_inputs(self) -> NDArray[np.bool]:
        """Return a mask of the inputs whose scores are meaningless: no cue is known, and the model has no biases."""
        has_biases = has_capability(self.scorer.state.settings, Capability.BIASES)
        return np.asarray(self.known_cues.get_row_lengths() + has_biases == 0)

    def compute_squared_errors(self, targets: SparseBatch) -> Floats:
        """Return each input's squared error against `targets`, which are not yet scaled by lambda."""
        return _compute_squared_errors(self.scorer.state, self.all_cues, self.scores, self.outcome_counts, targets)


def get_scorer(state: ModelState, score_type: ScoreType) -> Scorer:
    """Return the scorer for `score_type`.

    Raises:
        InvalidInputError: `score_type` is "solved", and the model's kind cannot be solved.
        NotFoundError: `score_type` is "solved", and the model has not been solved.
    """
    if score_type != "solved":
        return Scorer(
            score_type, state, lambda inputs, sequences: state.learner.compute_scores(inputs, score_type, sequences)
        )
    require_capability(state.settings, Capability.DECISION_MATRIX, "solved scores")
    if state.solved is None:
        raise NotFoundError("the model has no solved scores; call `solve` first")
    return replace(get_scorer(state.solved, "activation"), score_type=score_type)


def get_query_scorer(state: ModelState, score_type: ScoreType) -> Scorer:
    """Return the scorer for a call that does not learn.

    Raises:
        NotFoundError: As for `get_scorer`, or the model has only solved scores, so that any others would all be 0.
    """
    if score_type != "solved" and state.solved and not state.events_seen and not len(state.cues):
        raise NotFoundError(
            'the model has learned no events, and has only solved scores: specify scores="solved" (--scores solved), '
            "or for weights solved=True (--solved)"
        )
    return get_scorer(state, score_type)


def score_inputs(
    scorer: Scorer, inputs: LabeledRows, sequences: tuple[SequenceScorer, SequenceIds] | None = None
) -> ScoredBatch:
    """Score `inputs`, ignoring their unknown cues.

    Args:
        scorer: The source of the scores.
        inputs: The cues of each input.
        sequences: The scorer that holds the contexts, and each input's sequence. None scores each input in isolation.

    Raises:
        InvalidInputError: A score overflows.
    """
    known_cues, unknown_cues = scorer.state.cues.split_known_unknown(inputs)
    outcome_counts = np.full(len(inputs), len(scorer.state.outcomes))
    if sequences is None:
        scores = scorer.compute_scores(known_cues, None)
    else:
        sequence_scorer, sequence_ids = sequences
        scores = sequence_scorer.compute_scores(scorer, known_cues, sequence_ids)
    _check_finite(scores)
    return ScoredBatch(
        scorer, scores, outcome_counts, all_cues=inputs.rows, known_cues=known_cues, unknown_cues=unknown_cues
    )


def score_prequentially(state: ModelState, staged: StagedChange, score_type: LearnerScoreType) -> ScoredBatch:
    """Score each staged event with the weights just before its own update.

    Raises:
        InvalidInputError: A score overflows.
    """
    cues = staged.events.cues
    scores = state.learner.compute_prequential_scores(staged.learner_batch, score_type)
    _check_finite(scores)
    return ScoredBatch(
        scorer=get_scorer(state, score_type),
        scores=scores.copy(),  # the learner owns the array, and evaluation overwrites scores
        outcome_counts=_count_known_outcomes(state, staged),
        all_cues=cues,
        known_cues=cues.filter_entries(~cues.find_first_occurrences(len(state.cues))),
    )


def compute_squared_error(state: ModelState, staged: StagedChange) -> float | None:
    """Return the sum of the staged events' prequential squared errors, or None if the learner reports no error."""
    score_type = state.learner.reported_score_type
    if score_type is None:
        return None
    scores = state.learner.compute_prequential_scores(staged.learner_batch, score_type)
    outcome_counts = _count_known_outcomes(state, staged)
    events = staged.events
    return float(_compute_squared_errors(state, events.cues, scores, outcome_counts, events.outcomes).sum())


def _compute_squared_errors(
    state: ModelState, inputs: SparseBatch, scores: Floats, outcome_counts: Indices, targets: SparseBatch
) -> Floats:
    scaled_targets = replace(targets, values=state.settings.lambda_ * targets.values)
    return state.learner.compute_squared_errors(inputs, scores, outcome_counts, scaled_targets)


def _count_known_outcomes(state: ModelState, staged: StagedChange) -> Indices:
    """Return the number of outcomes that the model knows just before each staged event."""
    outcomes = staged.events.outcomes
    initial_count = len(state.outcomes)
    if not staged.new_outcomes:
        return np.full(len(outcomes), initial_count)
    added_counts = outcomes.sum_by_row(outcomes.find_first_occurrences(initial_count))
    known_counts: Indices = initial_count + added_counts.cumsum() - added_counts
    return known_counts


def _check_finite(scores: Floats) -> None:
    if not np.isfinite(scores).all():
        raise InvalidInputError(f"the scores overflow {scores.dtype}; scale the cue values down")
