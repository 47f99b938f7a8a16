"""The threshold rules, which decide how many of each input's highest-scoring outcomes are accepted."""

import numpy as np

from lexome_protos.rules import Cutoff, ExpectedRank, Gap, ThresholdRule, Top
from lexome_server.inference.expected_ranks import ExpectedRankCache, ExpectedRankTable
from lexome_server.inference.scoring import ScoredBatch
from lexome_server.numerics import ranking
from lexome_server.numerics.sparse_batch import Floats, Indices

MIN_GAP_SEARCH_DEPTH = 64  # ranks; the search is deeper if a learned event had more outcomes
_GAP_FLOOR_FRACTION = 0.05  # of lambda. Without a floor, the largest ratio is in the noise around 0.
_ROUNDING_ERROR_ULPS = 16


def count_accepted_outcomes(
    scored: ScoredBatch, table_cache: ExpectedRankCache, rule: ThresholdRule
) -> tuple[Indices, dict[int, ExpectedRankTable]]:
    """Apply `rule` to each input. Only `Top` accepts outcomes for an input without known cues or biases.

    Returns:
        The number of accepted outcomes of each input, and the expected-rank tables that were used, by cue count.
    """
    tables: dict[int, ExpectedRankTable] = {}
    match rule:
        case Top(k):
            return np.minimum(k, scored.outcome_counts), tables
        case _ if not scored.outcome_counts.any():
            accepted_counts = scored.outcome_counts
        case Cutoff(value):
            accepted_counts = ranking.count_above(scored.scores, scored.outcome_counts, value)
        case Gap():
            accepted_counts = _count_above_gap(scored)
        case ExpectedRank():
            for cue_count in set(scored.known_cues.get_row_lengths().tolist()) - {0}:
                tables[cue_count] = table_cache.get_or_build(scored.scorer, cue_count, rule)
            accepted_counts = _count_above_expected(scored, tables, rule.literal)
    return accepted_counts * ~scored.find_empty_inputs(), tables


def _count_above_gap(scored: ScoredBatch) -> Indices:
    """Return, for each input, the rank whose score has the largest ratio to the next score."""
    state = scored.scorer.state
    depth = min(int(scored.outcome_counts.max()), max(MIN_GAP_SEARCH_DEPTH, state.largest_outcome_set))
    sorted_scores = ranking.get_top_k_scores(scored.scores, scored.outcome_counts, depth + 1).astype(np.float64)
    upper_scores = sorted_scores[:, :-1]
    lower_scores = sorted_scores[:, 1:]
    ratios = upper_scores / np.maximum(lower_scores, _GAP_FLOOR_FRACTION * state.settings.lambda_)
    return _find_best_rank(np.where(upper_scores > lower_scores, ratios, 0))


def _count_above_expected(scored: ScoredBatch, tables: dict[int, ExpectedRankTable], is_literal: bool) -> Indices:
    """Compare each input's sorted scores with the table for its cue count.

    The literal rule counts the ranks whose score exceeds the table's. The default rule selects the rank at which the
    cumulative difference is largest.
    """
    inputs = scored.known_cues
    cue_counts = inputs.get_row_lengths()
    # The sampled cues of a table have the value 1, and scores are proportional to the values.
    value_sums = np.bincount(inputs.get_row_indices(), np.abs(inputs.values), len(inputs))
    depth = max((len(table.mean) for table in tables.values()), default=0)
    sorted_scores = ranking.get_top_k_scores(scored.scores, scored.outcome_counts, depth)
    # If only one input of some size is possible, its table is its own scores, which it must not exceed by rounding.
    relative_tolerance = _ROUNDING_ERROR_ULPS * np.finfo(scored.scores.dtype).eps
    accepted_counts = np.zeros(len(scored.scores), np.int64)
    for cue_count, table in tables.items():
        row_mask = cue_counts == cue_count
        expected_scores = (value_sums[row_mask] / cue_count)[:, None] * table.mean
        tolerances = relative_tolerance * np.abs(expected_scores)
        margins = sorted_scores[row_mask, : len(table.mean)] - expected_scores - tolerances
        accepted_counts[row_mask] = (margins > 0).sum(axis=1) if is_literal else _find_best_rank(margins.cumsum(axis=1))
    return accepted_counts


def _find_best_rank(objective: Floats) -> Indices:
    """Return each row's 1-based rank with the largest `objective`, or 0 if no element of the row is positive."""
    ranks: Indices = (objective.argmax(axis=1) + 1) * (objective.max(axis=1) > 0)
    return ranks
