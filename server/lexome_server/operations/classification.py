"""Classification of inputs, and lookup of the expected-rank tables that it may need."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from lexome_protos.errors import InvalidInputError
from lexome_protos.rules import ExpectedRank, ScoreType, ThresholdRule
from lexome_server.concurrency.cancellation import disable_cancellation
from lexome_server.inference.expected_ranks import ExpectedRankTable
from lexome_server.inference.scoring import ScoredBatch, SequenceScorer, get_query_scorer, score_inputs
from lexome_server.inference.thresholds import count_accepted_outcomes
from lexome_server.model.labeled_batch import LabeledRows, SequenceIds
from lexome_server.model.model_state import ModelState
from lexome_server.numerics import ranking
from lexome_server.numerics.sparse_batch import Floats, Indices
from lexome_server.operations import long_read
from lexome_server.registry.model_registry import ModelRegistry
from lexome_server.runtime.loaded_model import LoadedModel, ReadInterruptedError

Result = TypeVar("Result")

_MAX_FAST_INPUT_COUNT = 8  # a query with more inputs is a slow reader
_MAX_CONCURRENT_SAMPLE_COUNT = 1000  # of an expected-rank table that is built under the read lock


@dataclass(kw_only=True)
class ClassificationBatch:
    """The results for some inputs, as in ClassifyManyResponse. It refers to no lock and no model.

    Attributes:
        outcome_counts: The number of accepted outcomes of each input.
        outcomes: The accepted outcomes of all inputs, concatenated, with the highest score of each input first.
        scores: The score of each of `outcomes`.
        unknown_counts: The number of unknown cues of each input.
        unknown_cues: The unknown cues of all inputs, concatenated.
        cue_counts: The number of known cues of each input.
        table_revisions: For an ExpectedRank rule, the revision of each input's table, or 0 if it has no known cue.
    """

    outcome_counts: Indices
    outcomes: list[str]
    scores: Floats
    unknown_counts: Indices
    unknown_cues: list[str]
    cue_counts: Indices
    table_revisions: list[int]
    events_seen: int
    revision: int


class _ScoredChunk(NamedTuple):
    """The part of a classification that requires an unchanging state."""

    scored: ScoredBatch
    accepted_counts: Indices
    tables: dict[int, ExpectedRankTable]  # by cue count
    events_seen: int
    revision: int


def classify_inputs(
    registry: ModelRegistry,
    model: LoadedModel,
    inputs: LabeledRows,
    start: int,
    score_type: ScoreType,
    rule: ThresholdRule,
    sequences: tuple[SequenceScorer, SequenceIds] | None = None,
) -> ClassificationBatch:
    """Classify one chunk of `inputs`, from the index `start`, at one revision. The model determines the chunk's size.

    `sequences` is the call's contexts, which this advances, and the sequence of each input. Without it, each input is
    scored from the initial context.
    """
    model.scheduler.record_query()
    cache = model.expected_rank_cache

    def score_chunk(state: ModelState) -> _ScoredChunk:
        scorer = get_query_scorer(state, score_type)
        stop = start + scorer.state.get_score_chunk_size()
        chunk = inputs.slice_rows(start, stop)
        if sequences is None:
            scored = score_inputs(scorer, chunk)
            accepted_counts, tables = count_accepted_outcomes(scored, cache, rule)
        else:
            # Scoring advances the contexts and cannot be repeated, so the interruptible table builds come first.
            if isinstance(rule, ExpectedRank) and len(scorer.state.outcomes):
                known_cues, _ = scorer.state.cues.split_known_unknown(chunk)
                for cue_count in set(known_cues.get_row_lengths().tolist()) - {0}:
                    cache.get_or_build(scorer, cue_count, rule)
            sequence_scorer, sequence_ids = sequences
            with disable_cancellation():
                scored = score_inputs(scorer, chunk, (sequence_scorer, sequence_ids.slice_events(start, stop)))
                accepted_counts, tables = count_accepted_outcomes(scored, cache, rule)
        return _ScoredChunk(scored, accepted_counts, tables, scorer.state.events_seen, state.revision)

    return _build_results(inputs, _run_query(registry, model, score_chunk, len(inputs), rule))


def get_expected_ranks(
    registry: ModelRegistry, model: LoadedModel, cue_count: int, score_type: ScoreType, rule: ExpectedRank
) -> ExpectedRankTable:
    """Return the table for inputs of `cue_count` cues, and build it first unless it is cached.

    Raises:
        InvalidInputError: `cue_count` is 0, or exceeds the model's number of cues.
    """

    def get_table(state: ModelState) -> ExpectedRankTable:
        scorer = get_query_scorer(state, score_type)
        max_cue_count = len(scorer.state.cues)
        if not 1 <= cue_count <= max_cue_count:
            raise InvalidInputError(
                f"cue_count must be from 1 to the model's {max_cue_count:,} cues, got {cue_count:,}"
            )
        return model.expected_rank_cache.get_or_build(scorer, cue_count, rule)

    return _run_query(registry, model, get_table, 1, rule)


def _run_query(
    registry: ModelRegistry,
    model: LoadedModel,
    read: Callable[[ModelState], Result],
    input_count: int,
    rule: ThresholdRule,
) -> Result:
    """Run `read` under the read lock, or as a long read if it may have to build large expected-rank tables."""
    if not isinstance(rule, ExpectedRank):
        with model.read_state(is_slow=input_count > _MAX_FAST_INPUT_COUNT) as state:
            return read(state)
    # A larger table can take seconds, and a writer that waited for it would block all other slow readers.
    if rule.samples <= _MAX_CONCURRENT_SAMPLE_COUNT:
        with suppress(ReadInterruptedError):
            return model.read_concurrently(read, lambda delay_seconds: delay_seconds > long_read.MAX_PAUSE_SECONDS)
    return long_read.run_long_read(registry, model.name, read)


def _build_results(inputs: LabeledRows, chunk: _ScoredChunk) -> ClassificationBatch:
    """Select and label the accepted outcomes. This needs no lock, because vocabularies only grow."""
    scored = chunk.scored
    outcome_ids, scores = ranking.select_top_k(scored.scores, scored.outcome_counts, chunk.accepted_counts)
    cue_counts = scored.known_cues.get_row_lengths()
    tables = chunk.tables
    return ClassificationBatch(
        outcome_counts=chunk.accepted_counts,
        outcomes=scored.scorer.state.outcomes.get_labels(outcome_ids),
        scores=scores,
        unknown_counts=scored.all_cues.get_row_lengths() - cue_counts,
        unknown_cues=inputs.get_labels(scored.unknown_cues.get_column_indices()) if scored.unknown_cues else [],
        cue_counts=cue_counts,
        table_revisions=[tables[count].revision if count else 0 for count in cue_counts.tolist()] if tables else [],
        events_seen=chunk.events_seen,
        revision=chunk.revision,
    )
