"""Expected-rank tables, which hold the mean score of random inputs at each rank, and their cache."""

import threading
from dataclasses import dataclass
from weakref import WeakSet

import numpy as np

from lexome_protos.errors import InvalidInputError
from lexome_protos.limits import MAX_SAMPLED_CUE_COUNT
from lexome_protos.rules import ExpectedRank
from lexome_server.concurrency.cancellation import hold_lock, raise_if_cancelled
from lexome_server.concurrency.parallel import THREAD_COUNT
from lexome_server.concurrency.progress import report_progress
from lexome_server.inference.scoring import Scorer
from lexome_server.learners.spec import Capability
from lexome_server.model.learner_registry import has_capability
from lexome_server.model.model_state import ModelState
from lexome_server.numerics import ranking
from lexome_server.numerics.sparse_batch import Floats
from lexome_server.numerics.weighted_sampling import sample_cues

_MAX_CACHED_TABLE_COUNT = 4096  # in one cache
_MAX_CACHED_RANK_COUNT = 4_000_000  # over all tables; a table for the literal rule has a rank for every outcome
_MAX_NEW_EVENT_FRACTION = 0.02  # of the events that the model had learned when a table was built
_MAX_CUES_PER_CHUNK = 2**17  # bounds the memory, and the time between two checks for cancellation

_TableKey = tuple[str, str, int, ExpectedRank]  # score type, lineage, cue count, rule

_caches_with_shared_limit: "WeakSet[ExpectedRankCache]" = WeakSet()
_cache_update_lock = threading.Lock()
_chunk_semaphore = threading.BoundedSemaphore(THREAD_COUNT + 2)  # a chunk's scores take up to 100 MB


@dataclass(frozen=True)
class ExpectedRankTable:
    """The mean and standard error of the score at each rank, best first, and the model version that they are from."""

    mean: Floats
    standard_error: Floats
    events_seen: int
    revision: int


class ExpectedRankCache:
    """Builds tables on demand, and reuses each until the model has changed too much. Thread-safe."""

    def __init__(self, shares_limit: bool = False) -> None:
        """With `shares_limit`, the limit on cached ranks applies to the sum over all such caches, one per model."""
        self._tables: dict[_TableKey, ExpectedRankTable] = {}
        self._rank_count = 0
        self._limit_group = _caches_with_shared_limit if shares_limit else WeakSet()
        with _cache_update_lock:
            self._limit_group.add(self)

    def get_or_build(self, scorer: Scorer, cue_count: int, rule: ExpectedRank) -> ExpectedRankTable:
        """Return a current table for inputs with `cue_count` cues. A build reports progress after each chunk.

        Raises:
            InvalidInputError: The table would need more than MAX_SAMPLED_CUE_COUNT sampled cues.
            CallCancelledError: The call was cancelled during the build.
        """
        # Only solved scores change lineage within a loaded model. Its snapshots have their own, and share its tables.
        lineage = scorer.state.lineage if scorer.score_type == "solved" else ""
        key = (scorer.score_type, lineage, cue_count, rule)
        table = self._tables.get(key)
        if table is None or not _is_table_current(table, scorer.state):
            table = _build_table(scorer, cue_count, rule)
            self._store_table(key, table)
        return table

    def _store_table(self, key: _TableKey, table: ExpectedRankTable) -> None:
        """Cache `table`, and evict tables to meet the limits, possibly from other caches that share the rank limit."""
        with _cache_update_lock:
            self._evict_table(key)
            self._tables[key] = table
            self._rank_count += len(table.mean)
            if len(self._tables) > _MAX_CACHED_TABLE_COUNT:
                self._evict_oldest_table()
            while sum(cache._rank_count for cache in self._limit_group) > _MAX_CACHED_RANK_COUNT:
                max(self._limit_group, key=lambda cache: cache._rank_count)._evict_oldest_table()

    def _evict_oldest_table(self) -> None:
        """Evict the table that was stored first, regardless of when it was last used."""
        self._evict_table(next(iter(self._tables)))

    def _evict_table(self, key: _TableKey) -> None:
        if key in self._tables:
            self._rank_count -= len(self._tables.pop(key).mean)


def _is_table_current(table: ExpectedRankTable, state: ModelState) -> bool:
    """Return whether the events since the build are few, relative both to all events and to 1 / learning rate.

    The first bound matters early in learning. The second is the number of events over which the weights forget.
    """
    settings = state.settings
    new_event_count = state.events_seen - table.events_seen
    if not new_event_count:
        return True
    decision_rate = settings.eta_d if has_capability(settings, Capability.DECISION_LEARNING_RATE) else 0
    learning_rate = max(settings.rate * max(settings.betas), decision_rate)
    return 0 < new_event_count <= _MAX_NEW_EVENT_FRACTION * table.events_seen and new_event_count * learning_rate <= 1


def _build_table(scorer: Scorer, cue_count: int, rule: ExpectedRank) -> ExpectedRankTable:
    """Score `rule.samples` random inputs of `cue_count` cues each, and average their sorted scores by rank."""
    if rule.samples * cue_count > MAX_SAMPLED_CUE_COUNT:
        raise InvalidInputError(
            f"rule: samples × cues must be at most {MAX_SAMPLED_CUE_COUNT:,}, got {rule.samples:,} × {cue_count:,}"
        )
    state = scorer.state
    outcome_count = len(state.outcomes)
    depth = outcome_count if rule.literal else min(outcome_count, max(1, state.largest_outcome_set))
    cue_frequencies = np.ones_like(state.cue_frequencies) if rule.uniform else state.cue_frequencies
    generator = np.random.default_rng([rule.seed, cue_count])
    score_sums = np.zeros(depth)
    squared_score_sums = np.zeros(depth)
    chunk_size = min(state.get_score_chunk_size(), max(1, _MAX_CUES_PER_CHUNK // cue_count))
    for start in range(0, rule.samples, chunk_size):
        raise_if_cancelled()
        sample_count = min(chunk_size, rule.samples - start)
        with hold_lock(_chunk_semaphore, "other expected-rank tables"):
            inputs = sample_cues(cue_frequencies, cue_count, sample_count, generator)
            sorted_scores = ranking.get_top_k_scores(
                scorer.compute_scores(inputs, None), np.full(sample_count, outcome_count), depth
            ).astype(np.float64)
            score_sums += sorted_scores.sum(axis=0)
            squared_score_sums += np.square(sorted_scores).sum(axis=0)
            del sorted_scores  # under the literal rule it is as large as the scores
        report_progress()
    mean = score_sums / rule.samples
    variance = np.maximum(squared_score_sums - score_sums * mean, 0) / (rule.samples - 1)
    return ExpectedRankTable(
        mean=mean,
        standard_error=np.sqrt(variance / rule.samples),
        events_seen=state.events_seen,
        revision=state.revision,
    )
