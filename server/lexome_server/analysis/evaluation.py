"""The paper's metrics (eq. 15 to 18) and intruder statistics, computed for each event and then averaged."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lexome_protos.results import DECILES, DEFAULT_EVALUATION_SCORE_TYPES, Evaluation
from lexome_protos.rules import DEFAULT_RULE, ScoreType, ThresholdRule
from lexome_server.analysis.result_chunks import TableChunk
from lexome_server.analysis.spooled_events import SpooledEvents
from lexome_server.inference.expected_ranks import ExpectedRankCache
from lexome_server.inference.scoring import ScoredBatch, Scorer, SequenceScorer, get_query_scorer, score_inputs
from lexome_server.inference.thresholds import count_accepted_outcomes
from lexome_server.model.labeled_batch import LabeledBatch
from lexome_server.model.model_state import ModelState
from lexome_server.numerics import ranking
from lexome_server.numerics.sparse_batch import Floats, Indices, SparseBatch

_MAX_COMMONEST_INTRUDER_COUNT = 20


@dataclass(frozen=True)
class EvaluationOptions:
    """The contents of the message `Test`.

    Attributes:
        score_types: The score types to evaluate.
        rule: The rule that decides which outcomes are accepted.
        precision_at: The k of each precision at k.
        per_event: Whether to produce a row for each event.
        named_intruders: How many of each event's highest-scoring intruders to identify by label.
    """

    score_types: Sequence[ScoreType] = DEFAULT_EVALUATION_SCORE_TYPES
    rule: ThresholdRule = DEFAULT_RULE
    precision_at: Sequence[int] = (1, 3, 5)
    per_event: bool = False
    named_intruders: int = 10


class _EventCounts(NamedTuple):
    """Numbers of outcomes. Each field has an element for each event."""

    true: Indices
    known_true: Indices  # true outcomes that the model knows
    accepted: Indices
    hits: Indices  # true and accepted
    intruders: Indices  # not true, and scored at least as high as a known true outcome


def evaluate_events(
    state: ModelState, events: SpooledEvents, options: EvaluationOptions
) -> Iterator[TableChunk | Evaluation]:
    """Run `evaluate_scorers` for `options.score_types`."""
    scorers = [get_query_scorer(state, score_type) for score_type in options.score_types]
    return evaluate_scorers(state, events, scorers, options)


def evaluate_scorers(
    state: ModelState, events: SpooledEvents, scorers: list[Scorer], options: EvaluationOptions
) -> Iterator[TableChunk | Evaluation]:
    """Yield the per-event rows if `options` requests them, and then an Evaluation for each of `scorers`.

    Raises:
        InvalidInputError: There are no events.
    """
    events.begin_passes()
    accumulators = [MetricAccumulator(options) for _ in scorers]
    for batch in events.iter_chunks(*(scorer.state for scorer in scorers)):
        for scorer, accumulator in zip(scorers, accumulators, strict=True):
            rows = accumulator.add_batch(state, scorer, batch)
            if rows:
                yield rows
    for scorer, accumulator in zip(scorers, accumulators, strict=True):
        yield accumulator.build_evaluation(scorer, state.revision)


class MetricAccumulator:
    """Accumulates the metrics of one score type over consecutive batches of events."""

    def __init__(self, options: EvaluationOptions) -> None:
        self._options = options
        # The age of the tables in the model's own cache depends on earlier queries, and results must not.
        self._table_cache = ExpectedRankCache()
        self._sequence_scorer = SequenceScorer()
        self._event_count = 0
        self._out_of_vocabulary_count = 0
        self._squared_error_sum = 0.0
        self._metric_sums: defaultdict[str, float] = defaultdict(float)
        # Events by (intruder count, known true outcome count). A histogram gives exact quantiles in little memory.
        self._intruder_histogram: Counter[tuple[int, int]] = Counter()
        self._event_counts_by_intruder: Counter[str] = Counter()

    def add_batch(self, state: ModelState, scorer: Scorer, batch: LabeledBatch) -> TableChunk | None:
        """Score `batch`, and add it as `add_scores` does. Outcomes that `state` excludes from learning are ignored."""
        vocabulary = scorer.state.outcomes
        targets = vocabulary.encode_labels(batch.outcomes.filter_labels(state.allowed_outcomes))
        scored = score_inputs(scorer, batch.cues, (self._sequence_scorer, batch.sequences))
        return self.add_scores(scored, targets, vocabulary.labels)

    def add_scores(self, scored: ScoredBatch, targets: SparseBatch, outcome_labels: list[str]) -> TableChunk | None:
        """Add scored events.

        Args:
            scored: The events' scores. Those of the true outcomes are overwritten.
            targets: The events' outcomes. An unknown one has the id -1, or an id beyond the event's outcome count.
            outcome_labels: The labels by outcome id. They are needed only to name intruders.

        Returns:
            A row for each event if the options request that, and otherwise None.
        """
        outcome_ids = targets.get_column_indices()
        is_true = targets.values > 0
        is_known = (outcome_ids >= 0) & (outcome_ids < scored.outcome_counts[targets.get_row_indices()])
        known_targets = targets.filter_entries(is_true & is_known)
        squared_errors = scored.compute_squared_errors(targets)
        counts, metrics = self._compute_metrics(scored, known_targets, targets.sum_by_row(is_true))
        named_counts = np.minimum(counts.intruders, self._options.named_intruders)
        intruder_ids = _select_top_intruders(scored, known_targets, named_counts)
        intruder_labels = [outcome_labels[outcome_id] for outcome_id in intruder_ids.tolist()]

        event_offset = self._event_count
        self._event_count += len(targets)
        self._squared_error_sum += float(squared_errors.sum())
        self._event_counts_by_intruder.update(intruder_labels)
        self._add_metrics(counts, metrics)
        if not self._options.per_event:
            return None
        intruder_counts = np.where(counts.known_true > 0, counts.intruders, np.nan)
        label_spans = pairwise([0, *named_counts.cumsum().tolist()])
        return {
            "event": np.arange(event_offset, self._event_count) + 1,
            "scores": [scored.scorer.score_type] * len(targets),
            "true": counts.true,
            "accepted": counts.accepted,
            "hits": counts.hits,
            "out_of_vocabulary": counts.true - counts.known_true,
            **metrics,
            "intruders": intruder_counts,
            "intruder_ratio": intruder_counts / np.maximum(counts.known_true, 1),
            "worst_rank": intruder_counts + counts.known_true,
            "rms_error": np.sqrt(squared_errors),
            "named_intruders": tuple(intruder_labels[start:stop] for start, stop in label_spans),
        }

    def build_evaluation(self, scorer: Scorer, revision: int) -> Evaluation:
        """Return the summary of the events added so far. `revision` is the model's, also for solved scores."""
        divisor = max(1, self._event_count)
        histogram = self._intruder_histogram
        count_pairs = np.repeat(list(histogram), list(histogram.values()), axis=0) if histogram else [(np.nan, 1)]
        intruder_counts, known_true_counts = np.transpose(count_pairs)
        intruder_ratios = intruder_counts / known_true_counts
        intruder_deciles = _compute_deciles(intruder_counts)
        sorted_intruders = sorted(self._event_counts_by_intruder.items(), key=lambda item: (-item[1], item[0]))
        return Evaluation(
            scores=scorer.score_type,
            events=self._event_count,
            hamming=self._metric_sums["hamming"] / divisor,
            jaccard=self._metric_sums["jaccard"] / divisor,
            precision=self._metric_sums["precision"] / divisor,
            recall=self._metric_sums["recall"] / divisor,
            precision_at={k: self._metric_sums[f"precision_at_{k}"] / divisor for k in self._options.precision_at},
            intruders=float(intruder_counts.mean()),
            median_intruders=intruder_deciles[0.5],
            intruder_ratio=float(intruder_ratios.mean()),
            worst_rank=float((intruder_counts + known_true_counts).mean()),
            intruder_deciles=intruder_deciles,
            ratio_deciles=_compute_deciles(intruder_ratios),
            commonest_intruders=dict(sorted_intruders[:_MAX_COMMONEST_INTRUDER_COUNT]),
            out_of_vocabulary=self._out_of_vocabulary_count,
            rms_error=(self._squared_error_sum / divisor) ** 0.5,
            events_seen=scorer.state.events_seen,
            revision=revision,
        )

    def _compute_metrics(
        self, scored: ScoredBatch, known_targets: SparseBatch, true_counts: Indices
    ) -> tuple[_EventCounts, dict[str, Floats]]:
        """Return each event's counts, and its metrics by column name."""
        accepted_counts, _ = count_accepted_outcomes(scored, self._table_cache, self._options.rule)
        _, intruder_counts_by_target, ranks = ranking.rank_true_outcomes(
            scored.scores, scored.outcome_counts, known_targets.indptr, known_targets.get_column_indices()
        )
        event_indices = known_targets.get_row_indices()
        intruder_counts = np.zeros(len(known_targets), np.int64)
        np.maximum.at(intruder_counts, event_indices, intruder_counts_by_target)
        hit_counts = known_targets.sum_by_row(ranks <= accepted_counts[event_indices])
        counts = _EventCounts(
            true=true_counts,
            known_true=known_targets.get_row_lengths(),
            accepted=accepted_counts,
            hits=hit_counts,
            intruders=intruder_counts,
        )
        union_sizes = accepted_counts + true_counts - hit_counts
        label_counts = scored.outcome_counts + true_counts - counts.known_true  # the model's and the unknown true ones
        metrics = {
            "hamming": (union_sizes - hit_counts) / np.maximum(label_counts, 1),
            "jaccard": _divide_or_default(hit_counts, union_sizes, default=1),
            "precision": _divide_or_default(hit_counts, accepted_counts, default=true_counts == 0),
            "recall": _divide_or_default(hit_counts, true_counts, default=1),
        }
        for k in self._options.precision_at:
            metrics[f"precision_at_{k}"] = known_targets.sum_by_row(ranks <= k) / k
        return counts, metrics

    def _add_metrics(self, counts: _EventCounts, metrics: dict[str, Floats]) -> None:
        for name, values in metrics.items():
            self._metric_sums[name] += float(values.sum())
        self._out_of_vocabulary_count += int((counts.true - counts.known_true).sum())
        has_known_true = counts.known_true > 0
        self._intruder_histogram.update(
            zip(counts.intruders[has_known_true].tolist(), counts.known_true[has_known_true].tolist(), strict=True)
        )


def _select_top_intruders(scored: ScoredBatch, known_targets: SparseBatch, counts: Indices) -> Indices:
    """Return the ids of the best `counts[i]` untrue outcomes of each event i, concatenated. Overwrites true scores."""
    scored.scores[known_targets.get_row_indices(), known_targets.get_column_indices()] = -np.inf
    outcome_ids, _ = ranking.select_top_k(scored.scores, scored.outcome_counts, counts)
    return outcome_ids


def _divide_or_default(numerators: Indices, denominators: Indices, default: Indices | int) -> Floats:
    return np.where(denominators > 0, numerators / np.maximum(denominators, 1), default)


def _compute_deciles(values: Floats) -> dict[float, float]:
    return dict(zip(DECILES, np.quantile(values, DECILES).tolist(), strict=True))
