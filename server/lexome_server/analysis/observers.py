"""Observers, which inspect a model between the events of a stream while it learns them."""

import sys
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lexome_protos.results import Evaluation
from lexome_protos.rules import ExpectedRank, Gap, ScoreType
from lexome_server.analysis.evaluation import EvaluationOptions, MetricAccumulator
from lexome_server.analysis.measures import get_max_trial_count, measure_trials
from lexome_server.analysis.result_chunks import MAX_ROWS_PER_CHUNK, TableChunk, concatenate_tables
from lexome_server.inference.scoring import get_scorer, score_inputs, score_prequentially
from lexome_server.inference.thresholds import MIN_GAP_SEARCH_DEPTH
from lexome_server.learners.spec import WEIGHT_MATRIX, Capability
from lexome_server.model.labeled_batch import LabeledBatch, LabeledRows
from lexome_server.model.learner_registry import require_capability
from lexome_server.model.model_state import ModelState, StagedChange
from lexome_server.numerics.sparse_batch import Floats


class Observer:
    """The base class, which observes nothing.

    A stream is learned in steps, each of which stages and commits some events. `learned_count` is the number of the
    stream's events that are committed. All methods except `pop_rows` must be called on the writer thread.

    Attributes:
        batch_size: The maximum number of events to learn between two calls of `pop_rows`.
    """

    batch_size = sys.maxsize

    def __init__(self) -> None:
        self._pending_rows: deque[tuple[int, TableChunk]] = deque()

    def start_stream(self, state: ModelState) -> None:
        """Called before the first event. Raises a LexomeError if the model does not support the observation."""

    def get_max_step_size(self, state: ModelState, batch: LabeledBatch, start: int, learned_count: int) -> int:
        """Return how many events of `batch`, from index `start`, the next step may learn."""
        return sys.maxsize

    def before_commit(self, state: ModelState, batch: LabeledBatch, staged: StagedChange, learned_count: int) -> None:
        """Called when `batch` is staged as `staged`."""

    def after_commit(self, state: ModelState, learned_count: int) -> None:
        """Called after each step."""

    def finish_stream(self, state: ModelState, learned_count: int) -> list[Evaluation]:
        """Called after the last event. Returns the evaluations of the whole stream, if any."""
        return []

    def pop_rows(self, learned_count: int) -> TableChunk:
        """Remove and return the rows that describe the stream's first `learned_count` events."""
        tables = []
        while self._pending_rows and self._pending_rows[0][0] <= learned_count:
            _, rows = self._pending_rows.popleft()
            tables.append(rows)
        return concatenate_tables(tables)

    def _append_rows(self, learned_count: int, rows: TableChunk | None) -> None:
        """Queue `rows`, which become valid once `learned_count` events are learned."""
        if rows:
            self._pending_rows.append((learned_count, rows))


class EvaluationObserver(Observer):
    """Evaluates each event just before it is learned: test-then-train."""

    batch_size = 4096

    def __init__(self, options: EvaluationOptions) -> None:
        super().__init__()
        self._options = options
        self._accumulators = {score_type: MetricAccumulator(options) for score_type in options.score_types}

    def start_stream(self, state: ModelState) -> None:
        for score_type in self._accumulators:
            get_scorer(state, score_type)  # raises if the model lacks these scores

    def get_max_step_size(self, state: ModelState, batch: LabeledBatch, start: int, learned_count: int) -> int:
        if isinstance(self._options.rule, ExpectedRank):  # its tables are built from the committed state
            return 1
        step_size = _get_max_prequential_step_size(state, batch, self._options.score_types)
        if isinstance(self._options.rule, Gap):
            # An event with more outcomes than the search depth increases it for the later events, so it ends the step.
            search_depth = max(MIN_GAP_SEARCH_DEPTH, state.largest_outcome_set)
            exceeds_depth = batch.outcomes.rows.get_row_lengths()[start : start + step_size] > search_depth
            if exceeds_depth.any():
                return int(exceeds_depth.argmax()) + 1
        return step_size

    def before_commit(self, state: ModelState, batch: LabeledBatch, staged: StagedChange, learned_count: int) -> None:
        outcome_labels = state.outcomes.labels + staged.new_outcomes if staged.new_outcomes else state.outcomes.labels
        for score_type, accumulator in self._accumulators.items():
            if score_type == "solved":
                rows = accumulator.add_batch(state, get_scorer(state, score_type), batch)
            else:
                scored = score_prequentially(state, staged, score_type)
                rows = accumulator.add_scores(scored, staged.events.outcomes, outcome_labels)
            self._append_rows(learned_count + len(batch), rows)

    def finish_stream(self, state: ModelState, learned_count: int) -> list[Evaluation]:
        return [
            accumulator.build_evaluation(get_scorer(state, score_type), state.revision)
            for score_type, accumulator in self._accumulators.items()
        ]


class MeasureObserver(Observer):
    """Computes the measures of each event just before it is learned."""

    batch_size = 1024

    def __init__(self, score_types: Sequence[ScoreType]) -> None:
        super().__init__()
        self._score_types = score_types

    def get_max_step_size(self, state: ModelState, batch: LabeledBatch, start: int, learned_count: int) -> int:
        return min(_get_max_prequential_step_size(state, batch, self._score_types), get_max_trial_count(state))

    def before_commit(self, state: ModelState, batch: LabeledBatch, staged: StagedChange, learned_count: int) -> None:
        rows = measure_trials(state, batch, staged, self._score_types, learned_count)
        self._append_rows(learned_count + len(batch), rows)


def _get_max_prequential_step_size(state: ModelState, batch: LabeledBatch, score_types: Sequence[ScoreType]) -> int:
    """Return the largest step for which the learner can compute `score_types`, and the scores fit in one chunk."""
    max_new_outcome_count = len(batch.outcomes.labels)
    step_size = min(state.get_score_chunk_size(max_new_outcome_count), (state.solved or state).get_score_chunk_size())
    for score_type in score_types:
        if score_type != "solved":
            step_size = min(step_size, state.learner.get_max_prequential_batch_size(score_type) or step_size)
    return step_size


@dataclass(frozen=True)
class LearningCurveOptions:
    """The contents of the message `Watch`.

    Attributes:
        inputs: The inputs whose scores are recorded.
        cues: The cues whose weights are recorded.
        outcomes: The outcomes for which both are recorded.
        score_types: The score types to record for `inputs`.
        interval: The number of events between two points.
    """

    inputs: LabeledRows
    cues: list[str]
    outcomes: list[str]
    score_types: Sequence[ScoreType]
    interval: int

    @property
    def curve_count(self) -> int:
        """The number of values that are recorded at each point."""
        return len(self.outcomes) * (len(self.inputs) * len(self.score_types) + len(self.cues))


class LearningCurveObserver(Observer):
    """Records scores and weights at the start of a stream, at regular intervals, and at its end."""

    def __init__(self, options: LearningCurveOptions) -> None:
        super().__init__()
        self.batch_size = options.interval * max(1, MAX_ROWS_PER_CHUNK // options.curve_count)
        self._options = options

    def start_stream(self, state: ModelState) -> None:
        if self._options.cues:
            require_capability(state.settings, Capability.SINGLE_LAYER, "the curves of cues' weights")
        self._record_point(state, learned_count=0)

    def get_max_step_size(self, state: ModelState, batch: LabeledBatch, start: int, learned_count: int) -> int:
        return self._options.interval - learned_count % self._options.interval

    def after_commit(self, state: ModelState, learned_count: int) -> None:
        if learned_count % self._options.interval == 0:
            self._record_point(state, learned_count)

    def finish_stream(self, state: ModelState, learned_count: int) -> list[Evaluation]:
        if learned_count % self._options.interval:
            self._record_point(state, learned_count)
        return []

    def _record_point(self, state: ModelState, learned_count: int) -> None:
        """Queue the current value of every curve. It is NaN while the model does not know the curve's labels."""
        for score_type in self._options.score_types:
            self._record_scores(state, learned_count, score_type)
        if self._options.cues:
            self._record_weights(state, learned_count)

    def _record_scores(self, state: ModelState, learned_count: int, score_type: ScoreType) -> None:
        scorer = get_scorer(state, score_type)
        outcome_ids = scorer.state.outcomes.find_ids(self._options.outcomes)
        is_known = outcome_ids >= 0
        for start, stop in scorer.state.split_into_chunks(len(self._options.inputs)):
            scored = score_inputs(scorer, self._options.inputs.slice_rows(start, stop))
            scores = np.full((stop - start, len(outcome_ids)), np.nan)
            scores[:, is_known] = scored.scores[:, outcome_ids[is_known]]
            scores[scored.find_empty_inputs()] = np.nan
            self._append_values(state, learned_count, score_type, scores, first_input_index=start)

    def _record_weights(self, state: ModelState, learned_count: int) -> None:
        cue_ids = state.cues.find_ids(self._options.cues)
        outcome_ids = state.outcomes.find_ids(self._options.outcomes)
        is_known_cue = cue_ids >= 0
        is_known_outcome = outcome_ids >= 0
        weights = np.full((len(cue_ids), len(outcome_ids)), np.nan)
        if is_known_cue.any() and is_known_outcome.any():
            block = state.learner.read_block(WEIGHT_MATRIX.name, outcome_ids[is_known_outcome], cue_ids[is_known_cue])
            weights[np.ix_(is_known_cue, is_known_outcome)] = block.T
        # In the column "input", the cues are numbered after the inputs.
        self._append_values(state, learned_count, "weight", weights, first_input_index=len(self._options.inputs))

    def _append_values(
        self, state: ModelState, learned_count: int, value_type: str, values: Floats, first_input_index: int
    ) -> None:
        """Queue a row for each element of `values`, which has shape (input_count, len(options.outcomes))."""
        input_count, outcome_count = values.shape
        rows: TableChunk = {
            "event": np.full(values.size, learned_count),
            "events_seen": np.full(values.size, state.events_seen),
            "input": np.repeat(first_input_index + np.arange(input_count), outcome_count),
            "outcome": self._options.outcomes * input_count,
            "scores": [value_type] * values.size,
            "value": values.ravel(),
        }
        self._append_rows(learned_count, rows)
