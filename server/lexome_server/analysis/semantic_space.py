"""The semantic space, in which an outcome's vector consists of its scores for a set of events."""

from collections.abc import Iterator

import numpy as np

from lexome_protos.rules import ScoreType
from lexome_server.analysis.result_chunks import MatrixChunk, MatrixHeader, TableChunk
from lexome_server.analysis.spooled_events import SpooledEvents
from lexome_server.inference.scoring import SequenceScorer, get_query_scorer, score_inputs
from lexome_server.model.model_state import ModelState
from lexome_server.numerics import correlation, ranking
from lexome_server.numerics.sparse_batch import Floats, Indices

_MAX_CORRELATIONS_PER_PASS = 2**24


class SemanticSpace:
    """Queries on the outcomes' vectors. The vectors are not stored: each query scores the events again, in chunks.

    A list of outcomes that is None selects all outcomes. An unknown outcome raises NotFoundError, except in
    `correlate_pairs`. A correlation with a constant vector is NaN.
    """

    def __init__(self, state: ModelState, events: SpooledEvents, score_type: ScoreType) -> None:
        self._scorer = get_query_scorer(state, score_type)
        self._outcomes = self._scorer.state.outcomes
        self._events = events
        self._events_seen = self._scorer.state.events_seen
        self._revision = state.revision

    def correlate_pairs(self, first: list[str], second: list[str]) -> Iterator[TableChunk]:
        """Yield the correlation of each `first[i]` with `second[i]`, which is NaN if either outcome is unknown."""
        self._events.begin_passes()
        first_ids = self._outcomes.find_ids(first)
        second_ids = self._outcomes.find_ids(second)
        is_known = (first_ids >= 0) & (second_ids >= 0)
        correlations = np.full(len(first), np.nan)
        correlations[is_known] = correlation.correlate_pairs(
            lambda: self._iter_scores(None), first_ids[is_known], second_ids[is_known]
        )
        yield {"correlation": correlations}

    def find_neighbours(self, outcomes: list[str] | None, k: int) -> Iterator[TableChunk]:
        """Yield, for each of `outcomes`, up to `k` other outcomes in descending order of correlation."""
        _, outcome_ids = self._outcomes.select_labels(outcomes, "outcome")
        for block_ids, block in self._iter_correlation_blocks(outcome_ids, column_ids=None):
            block[np.arange(len(block_ids)), block_ids] = np.nan  # an outcome is not its own neighbour
            is_undefined = np.isnan(block)
            neighbour_counts = np.minimum(k, (~is_undefined).sum(axis=1))
            block[is_undefined] = -np.inf
            neighbour_ids, correlations = ranking.select_top_k(
                block, np.full(len(block_ids), block.shape[1]), neighbour_counts
            )
            group_starts = np.repeat(neighbour_counts.cumsum() - neighbour_counts, neighbour_counts)
            yield {
                "outcome": self._outcomes.get_labels(np.repeat(block_ids, neighbour_counts)),
                "rank": np.arange(len(correlations)) - group_starts + 1,
                "neighbour": self._outcomes.get_labels(neighbour_ids),
                "correlation": correlations,
            }

    def compute_correlation_matrix(
        self, rows: list[str] | None, columns: list[str] | None
    ) -> Iterator[MatrixHeader | MatrixChunk]:
        """Yield the matrix of correlations between the outcomes `rows` and the outcomes `columns`."""
        row_labels, row_ids = self._outcomes.select_labels(rows, "outcome")
        column_labels, column_ids = self._outcomes.select_labels(columns, "outcome")
        distinct_ids, inverse_indices = np.unique(np.concatenate([row_ids, column_ids]), return_inverse=True)
        row_indices, column_indices = np.split(inverse_indices, [len(row_ids)])
        yield self._build_header(row_labels, column_labels, "float64")
        for _, block in self._iter_correlation_blocks(row_indices, distinct_ids):
            yield MatrixChunk(block.take(column_indices, axis=1))

    def compute_vectors(self, outcomes: list[str] | None, dimensions: int) -> Iterator[MatrixHeader | MatrixChunk]:
        """Yield a matrix with a column for each of `outcomes`.

        Its rows are the first `dimensions` principal components, or the events if `dimensions` is 0.
        """
        labels, outcome_ids = self._outcomes.select_labels(outcomes, "outcome")
        dtype = self._scorer.state.settings.dtype
        self._events.begin_passes(correlation.count_component_passes(len(outcome_ids)) if dimensions else 1)
        row_labels = [str(index + 1) for index in range(dimensions or self._events.event_count)]
        yield self._build_header(row_labels, labels, dtype)
        if not dimensions:
            for scores in self._iter_scores(outcome_ids):
                yield MatrixChunk(scores.astype(dtype, copy=False))
        elif labels:
            yield MatrixChunk(
                correlation.compute_components(lambda: self._iter_scores(outcome_ids), len(labels), dimensions, dtype)
            )

    def _build_header(self, rows: list[str], columns: list[str], dtype: str) -> MatrixHeader:
        return MatrixHeader(rows, columns, dtype, events_seen=self._events_seen, revision=self._revision)

    def _iter_correlation_blocks(
        self, row_indices: Indices, column_ids: Indices | None
    ) -> Iterator[tuple[Indices, Floats]]:
        """Correlate some outcomes with a superset of them, in one pass over the events for each block.

        Args:
            row_indices: The outcomes of the rows, as indices into `column_ids`.
            column_ids: The outcomes of the columns. None selects all.

        Yields:
            A slice of `row_indices`, and its correlations of shape (len(slice), column_count).
        """
        column_count = len(self._outcomes) if column_ids is None else len(column_ids)
        block_size = max(1, _MAX_CORRELATIONS_PER_PASS // max(1, column_count))
        blocks = [row_indices[start : start + block_size] for start in range(0, len(row_indices), block_size)]
        self._events.begin_passes(len(blocks))
        for block in blocks:
            yield block, correlation.correlate_with_all(lambda: self._iter_scores(column_ids), column_count, block)

    def _iter_scores(self, outcome_ids: Indices | None) -> Iterator[Floats]:
        """Yield the scores of one pass over the events, in chunks of shape (event_count, len(outcome_ids))."""
        sequence_scorer = SequenceScorer()
        for batch in self._events.iter_chunks(self._scorer.state):
            scores = score_inputs(self._scorer, batch.cues, (sequence_scorer, batch.sequences)).scores
            yield scores[:, : len(self._outcomes)] if outcome_ids is None else scores.take(outcome_ids, axis=1)
