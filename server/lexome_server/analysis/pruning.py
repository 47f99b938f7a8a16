"""Selecting the largest weights of W, and evaluating the accuracy that remains without the others."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lexome_protos.errors import InvalidInputError
from lexome_protos.limits import MAX_PRUNED_WEIGHT_COUNT
from lexome_protos.results import Evaluation
from lexome_protos.rules import ThresholdRule
from lexome_server.analysis.evaluation import EvaluationOptions, evaluate_scorers
from lexome_server.analysis.result_chunks import MAX_ROWS_PER_CHUNK, TableChunk
from lexome_server.analysis.spooled_events import SpooledEvents
from lexome_server.inference.scoring import Scorer, get_scorer
from lexome_server.learners.batch import SequenceBatch
from lexome_server.learners.spec import WEIGHT_MATRIX, Capability
from lexome_server.model.learner_registry import require_capability
from lexome_server.model.model_state import ModelState
from lexome_server.numerics.chunking import split_row_ranges
from lexome_server.numerics.sparse_batch import Floats, Indices, SparseBatch
from lexome_server.numerics.sparse_ops import CsrMatrix, stack_batches


@dataclass(frozen=True)
class PruningSummary:
    """The message `Pruning`: the final threshold, the number of weights above it, and the number of all weights."""

    threshold: float
    kept: int
    total: int


class _KeptWeights(NamedTuple):
    threshold: float
    outcome_ids: Indices
    cue_ids: Indices
    values: Floats


def prune_weights(
    state: ModelState, events: SpooledEvents, threshold: float, keep: int | None, rule: ThresholdRule
) -> Iterator[PruningSummary | TableChunk | Evaluation]:
    """Select the weights whose magnitude exceeds `threshold`, without changing the model.

    Args:
        state: The model.
        events: The events on which to evaluate. There may be none.
        threshold: The magnitude that a weight must exceed.
        keep: If not None, the threshold is increased until at most this many weights exceed it.
        rule: The threshold rule of the evaluation.

    Yields:
        The summary, the selected weights, and if there are events the evaluations "activation" and "pruned".

    Raises:
        InvalidInputError: The model's kind does not support this, or more than MAX_PRUNED_WEIGHT_COUNT weights remain.
    """
    require_capability(state.settings, Capability.SINGLE_LAYER, "pruned weights")
    if events.event_count:
        require_capability(state.settings, Capability.LINEAR_ACTIVATIONS, "the accuracy of pruned weights")
    kept = _select_largest_weights(state, events, threshold, keep)
    yield PruningSummary(threshold=kept.threshold, kept=len(kept.values), total=len(state.cues) * len(state.outcomes))
    for start in range(0, max(1, len(kept.values)), MAX_ROWS_PER_CHUNK):  # an empty table still has its columns
        rows = slice(start, start + MAX_ROWS_PER_CHUNK)
        table: TableChunk = {
            "outcome": state.outcomes.get_labels(kept.outcome_ids[rows]),
            "cue": state.cues.get_labels(kept.cue_ids[rows]),
            "weight": kept.values[rows],
        }
        yield table
    if events.event_count:
        scorers = [get_scorer(state, "activation"), _create_pruned_scorer(state, kept)]
        yield from evaluate_scorers(state, events, scorers, EvaluationOptions(rule=rule))


def _create_pruned_scorer(state: ModelState, kept: _KeptWeights) -> Scorer:
    cue_count = len(state.cues)
    weights = CsrMatrix((kept.values, (kept.cue_ids, kept.outcome_ids)), (cue_count, len(state.outcomes)))

    def compute_activations(inputs: SparseBatch, sequences: SequenceBatch | None) -> Floats:
        activations: Floats = (stack_batches([inputs], cue_count).astype(weights.dtype) @ weights).toarray()
        return activations

    return Scorer("pruned", state, compute_activations)


def _select_largest_weights(
    state: ModelState, events: SpooledEvents, threshold: float, keep: int | None
) -> _KeptWeights:
    """Scan W in blocks, and increase `threshold` whenever more than `keep` weights exceed it."""
    cue_count = len(state.cues)
    flat_indices = np.empty(0, np.int64)  # into the shape (outcome_count, cue_count)
    weights = np.empty(0, state.settings.dtype)
    for outcome_range in split_row_ranges(len(state.outcomes), cue_count):
        events.report_progress_or_cancel()
        block = state.read_outcome_block(WEIGHT_MATRIX.name, outcome_range, cue_count).ravel()
        magnitudes = np.abs(block)
        threshold = _increase_threshold(threshold, magnitudes, keep)  # or most of the first block would be copied
        block_indices = np.flatnonzero(magnitudes > threshold)
        flat_indices = np.concatenate([flat_indices, block_indices + outcome_range.start * cue_count])
        weights = np.concatenate([weights, block[block_indices]])
        if keep is not None and len(weights) > keep:
            magnitudes = np.abs(weights)
            threshold = _increase_threshold(threshold, magnitudes, keep)
            is_kept = magnitudes > threshold
            flat_indices = flat_indices[is_kept]
            weights = weights[is_kept]
        if len(weights) > MAX_PRUNED_WEIGHT_COUNT:
            raise InvalidInputError(
                f"threshold: more than {MAX_PRUNED_WEIGHT_COUNT:,} weights are above {threshold:g}; "
                "specify a higher threshold"
            )
    outcome_ids, cue_ids = np.divmod(flat_indices, max(1, cue_count))
    return _KeptWeights(threshold=threshold, outcome_ids=outcome_ids, cue_ids=cue_ids, values=weights)


def _increase_threshold(threshold: float, magnitudes: Floats, keep: int | None) -> float:
    """Return the smallest value from `threshold` up that at most `keep` of `magnitudes` exceed."""
    if keep is None:
        return threshold
    candidates = magnitudes[magnitudes > threshold]
    if len(candidates) <= keep:
        return threshold
    candidates.partition(-keep - 1)
    return float(candidates[-keep - 1])
