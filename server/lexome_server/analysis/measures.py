"""The measures that studies of reading use as predictors: scores, ranks, diversity and priors.

An outcome's prior is the norm of its weights. All functions here must be called on the writer thread.
"""

import sys
from collections.abc import Iterator, Sequence

import numpy as np

from lexome_protos.rules import ScoreType
from lexome_server.analysis.result_chunks import TableChunk
from lexome_server.analysis.spooled_events import SpooledEvents
from lexome_server.inference.scoring import (
    ScoredBatch,
    SequenceScorer,
    get_query_scorer,
    get_scorer,
    score_inputs,
    score_prequentially,
)
from lexome_server.learners.spec import WEIGHT_MATRIX, Capability
from lexome_server.model.labeled_batch import LabeledBatch
from lexome_server.model.learner_registry import has_capability
from lexome_server.model.model_state import ModelState, StagedChange
from lexome_server.model.vocabulary import Vocabulary
from lexome_server.numerics import ranking
from lexome_server.numerics.chunking import split_row_ranges
from lexome_server.numerics.sparse_batch import Floats, Indices

_PriorCache = dict[int, tuple[float, float]]  # the 1-norm and 2-norm by outcome id, for one state of W

_MAX_TRIALS_PER_STEP = 32  # the cost of a step's priors is quadratic in this


def compute_measures(
    state: ModelState, events: SpooledEvents, score_types: Sequence[ScoreType]
) -> Iterator[TableChunk]:
    """Yield the measures of `events` without learning them, with a row for each outcome of each event."""
    if events.event_count:
        events.begin_passes()
    prior_cache: _PriorCache = {}
    scorers = [get_query_scorer(state, score_type) for score_type in score_types]
    sequence_scorers = [SequenceScorer() for _ in scorers]
    for batch in events.iter_chunks(*(scorer.state for scorer in scorers)):
        table = _MeasureTable(batch, events.processed_count)
        for scorer, sequence_scorer in zip(scorers, sequence_scorers, strict=True):
            scored = score_inputs(scorer, batch.cues, (sequence_scorer, batch.sequences))
            table.add_scores(scored, scorer.state.outcomes.find_ids(table.outcome_labels))
        if has_capability(state.settings, Capability.SINGLE_LAYER):
            table.add_priors(_compute_priors(state, state.outcomes.find_ids(table.outcome_labels), prior_cache))
        yield table.columns


def get_max_trial_count(state: ModelState) -> int:
    """Return the largest batch that `measure_trials` supports. Priors need the weights between its events."""
    if not has_capability(state.settings, Capability.SINGLE_LAYER):
        return sys.maxsize
    return _MAX_TRIALS_PER_STEP if has_capability(state.settings, Capability.WEIGHT_DELTAS) else 1


def measure_trials(
    state: ModelState, batch: LabeledBatch, staged: StagedChange, score_types: Sequence[ScoreType], event_offset: int
) -> TableChunk:
    """Return the measures of each staged event, with the weights just before its own update.

    Args:
        state: The model, before `staged` is committed.
        batch: The events with their labels. There are at most `get_max_trial_count(state)`.
        staged: The staged update for `batch`.
        score_types: The score types to measure.
        event_offset: The number of earlier events in the stream.
    """
    table = _MeasureTable(batch, event_offset)
    activations = score_prequentially(state, staged, "activation")
    new_outcome_indices = Vocabulary(staged.new_outcomes).find_ids(table.outcome_labels)
    outcome_ids = np.where(
        new_outcome_indices < 0,
        state.outcomes.find_ids(table.outcome_labels),
        len(state.outcomes) + new_outcome_indices,
    )
    outcome_ids[outcome_ids >= activations.outcome_counts[table.event_indices]] = -1  # unknown before that event
    for score_type in score_types:
        if score_type == "solved":
            scorer = get_scorer(state, score_type)
            table.add_scores(score_inputs(scorer, batch.cues), scorer.state.outcomes.find_ids(table.outcome_labels))
        elif score_type == "activation":
            table.add_scores(activations, outcome_ids)
        else:
            table.add_scores(score_prequentially(state, staged, score_type), outcome_ids)
    if has_capability(state.settings, Capability.SINGLE_LAYER):
        table.add_priors(_compute_trial_priors(state, staged, activations.scores, outcome_ids, table.event_indices))
    return table.columns


class _MeasureTable:
    """A table with a row for each outcome of each event, or one row for an event without outcomes.

    Attributes:
        event_indices: The index of each row's event in the batch.
        outcome_labels: Each row's outcome, or "".
        columns: The columns that have been added.
    """

    def __init__(self, batch: LabeledBatch, event_offset: int) -> None:
        targets = batch.outcomes.rows
        target_counts = targets.get_row_lengths()
        self.event_indices = np.repeat(np.arange(len(batch)), np.maximum(target_counts, 1))
        labels = np.full(len(self.event_indices), "", object)
        labels[target_counts[self.event_indices] > 0] = batch.outcomes.get_labels(targets.get_column_indices())
        self.outcome_labels: list[str] = labels.tolist()
        self.columns: TableChunk = {"event": event_offset + 1 + self.event_indices, "outcome": self.outcome_labels}

    def add_scores(self, scored: ScoredBatch, outcome_ids: Indices) -> None:
        """Add the columns of one score type. `outcome_ids` has each row's column in `scored.scores`, or -1."""
        known_cue_counts = scored.known_cues.get_row_lengths()
        unknown_cue_counts = scored.all_cues.get_row_lengths() - known_cue_counts
        self.columns.setdefault("cue_count", known_cue_counts[self.event_indices])
        self.columns.setdefault("unknown_cues", unknown_cue_counts[self.event_indices])

        is_known = outcome_ids >= 0
        known_ids = outcome_ids[is_known]
        known_event_indices = self.event_indices[is_known]
        indptr = np.searchsorted(known_event_indices, np.arange(len(scored.scores) + 1))
        ranks, intruder_counts, _ = ranking.rank_true_outcomes(scored.scores, scored.outcome_counts, indptr, known_ids)
        values = np.full((3, len(outcome_ids)), np.nan)
        values[:, is_known] = [scored.scores[known_event_indices, known_ids], ranks, intruder_counts]
        prefix = scored.scorer.score_type
        self.columns.update(zip([prefix, f"{prefix}_rank", f"{prefix}_intruders"], values, strict=True))

        l1_norms, l2_norms = ranking.compute_row_norms(scored.scores, scored.outcome_counts)
        self.columns[f"{prefix}_diversity_l1"] = l1_norms[self.event_indices]
        self.columns[f"{prefix}_diversity_l2"] = l2_norms[self.event_indices]

    def add_priors(self, priors: Floats) -> None:
        """Add the result of `_compute_priors` for the rows' outcomes."""
        self.columns["prior_l1"] = priors[0]
        self.columns["prior_l2"] = priors[1]


def _compute_priors(state: ModelState, outcome_ids: Indices, cache: _PriorCache) -> Floats:
    """Return the 1-norms and 2-norms of the outcomes' weights, of shape (2, len(outcome_ids)), and extend `cache`.

    They are NaN for the id -1, and 0 for an outcome that is only staged.
    """
    cue_count = len(state.cues)
    uncached_ids = np.array(sorted(set(outcome_ids.tolist()) - {-1} - cache.keys()), np.int64)
    cache.update(dict.fromkeys(uncached_ids.tolist(), (0.0, 0.0)))
    committed_ids = uncached_ids[uncached_ids < len(state.outcomes)]
    for block in split_row_ranges(len(committed_ids), cue_count):
        block_ids = committed_ids[block.start : block.stop]
        norms = _compute_norms(state.learner.read_block(WEIGHT_MATRIX.name, block_ids, np.arange(cue_count)))
        cache.update(zip(block_ids.tolist(), zip(*norms.tolist(), strict=True), strict=True))
    return np.array([cache.get(outcome_id, (np.nan, np.nan)) for outcome_id in outcome_ids.tolist()]).T


def _compute_trial_priors(
    state: ModelState, staged: StagedChange, activations: Floats, outcome_ids: Indices, event_indices: Indices
) -> Floats:
    """Return the priors of each `outcome_ids[i]` after the first `event_indices[i]` staged events."""
    priors = _compute_priors(state, outcome_ids, {})
    cue_ids = staged.events.cues.column_ids
    changed_rows = np.flatnonzero((outcome_ids >= 0) & (event_indices > 0))
    for block in split_row_ranges(len(changed_rows), len(cue_ids)):
        rows = changed_rows[block.start : block.stop]
        weight_deltas = state.learner.compute_weight_deltas(
            staged.events, state.hyperparameters, activations, outcome_ids[rows], event_indices[rows]
        )
        weights = _read_weights(state, outcome_ids[rows], cue_ids)
        priors[:, rows] = _update_priors(priors[:, rows], weights, weight_deltas)
    return priors


def _read_weights(state: ModelState, outcome_ids: Indices, cue_ids: Indices) -> Floats:
    """Return a block of W, with zeros for the labels that are only staged."""
    row_mask = outcome_ids < len(state.outcomes)
    column_mask = cue_ids < len(state.cues)
    weights = np.zeros((len(outcome_ids), len(cue_ids)))
    if row_mask.any() and column_mask.any():
        weights[np.ix_(row_mask, column_mask)] = state.learner.read_block(
            WEIGHT_MATRIX.name, outcome_ids[row_mask], cue_ids[column_mask]
        )
    return weights


def _update_priors(priors: Floats, weights: Floats, weight_deltas: Floats) -> Floats:
    """Return `priors` after adding `weight_deltas` to `weights`, which are some columns of the outcomes' rows."""
    norm_orders = np.array([[1], [2]])
    unchanged_sums = (priors**norm_orders - _compute_norms(weights) ** norm_orders).clip(min=0)
    changed_sums = _compute_norms(weights + weight_deltas) ** norm_orders
    updated_priors: Floats = (unchanged_sums + changed_sums) ** (1 / norm_orders)
    return updated_priors


def _compute_norms(weights: Floats) -> Floats:
    """Return the 1-norms and 2-norms of the rows, of shape (2, len(weights))."""
    return np.array(ranking.compute_row_norms(np.ascontiguousarray(weights), np.full(len(weights), weights.shape[1])))
