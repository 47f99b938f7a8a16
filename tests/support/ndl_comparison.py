"""Random dense events, and the comparison of an ndl learner with the reference implementation."""

from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import strategies as st

from lexome_server.learners.base import BatchTooLargeError
from lexome_server.learners.batch import EventBatch, Hyperparameters
from lexome_server.learners.ndl.deferred_learner import DeferredNdlLearner
from lexome_server.learners.ndl.reference import NdlReference
from lexome_server.learners.ndl.tuning import Tuning
from lexome_server.numerics.sparse_batch import SparseBatch

TOLERANCE_BY_DTYPE = {"float64": 1e-10, "float32": 1e-4}
SCORE_TYPES = ("activation", "prediction")


class VThresholdTuning(Tuning):
    """Builds V as soon as there are `min_outcomes_for_v` outcomes, whatever the number of cues."""

    def is_v_worthwhile(self, cue_count, outcome_count, flops_lost_without_v):
        return outcome_count >= self.min_outcomes_for_v


def to_sparse_batch(dense_rows):
    rows, columns = np.nonzero(dense_rows)
    indptr = np.searchsorted(rows, np.arange(len(dense_rows) + 1))
    return SparseBatch.from_csr(indptr, columns.astype(np.uint32), dense_rows[rows, columns])


def to_event_batch(cues, targets, alphas):
    """Convert dense `cues` and `targets`. `alphas` is one learning rate, or one for each column of `cues`."""
    sparse_cues = to_sparse_batch(cues)
    cue_alphas = np.broadcast_to(alphas, cues.shape[1])[sparse_cues.column_ids]
    return EventBatch(sparse_cues, to_sparse_batch(targets), cue_alphas)


def sample_rows(generator, row_count, width, max_entries, used_width=None, binary=False):
    """Return a (row_count, width) matrix with up to `max_entries` nonzeros per row, in the columns `:used_width`."""
    used_width = used_width or width
    rows = np.zeros((row_count, width))
    for row in rows:
        columns = generator.choice(used_width, min(used_width, generator.integers(max_entries + 1)), replace=False)
        row[columns] = 1 if binary else generator.uniform(-0.5, 1.2, len(columns))
    return rows


def run_due_maintenance_step(learner):
    """Run one step of maintenance if it is due, as the writer thread does between batches."""
    learner.schedule_maintenance()
    if learner.needs_maintenance:
        learner.run_maintenance_step()


class LearnerWithReference:
    """A learner and the reference implementation, which learn the same events."""

    def __init__(self, dtype, cue_count, outcome_count, backend, try_reserve_memory=lambda size_bytes: True):
        self.learner = DeferredNdlLearner(dtype, nullcontext, backend, try_reserve_memory)
        self.reference = NdlReference(cue_count, outcome_count)
        self.tolerance = TOLERANCE_BY_DTYPE[dtype]
        self.known_cue_count = 1
        self.known_outcome_count = 1

    def learn_and_compare(self, cues, targets, alphas, hyperparameters):
        """Learn the dense rows `cues` and `targets`, and compare the prequential scores of each event."""
        prequential_scores = self._train_learner(cues, targets, alphas, hyperparameters)
        for index, (event_cues, event_targets) in enumerate(zip(cues, targets, strict=True)):
            for score_type, rows in prequential_scores.items():
                width = min(len(rows[index]), len(event_targets))
                self._assert_close(rows[index][:width], self.reference.compute_scores(event_cues, score_type)[:width])
            self.reference.learn_event(event_cues, event_targets, alphas, hyperparameters)

    def _train_learner(self, cues, targets, alphas, hyperparameters):
        """Return the rows of prequential scores, by score type."""
        prequential_scores = {score_type: [] for score_type in SCORE_TYPES}
        start = 0
        while start < len(cues):
            stop = start + self.learner.get_max_batch_size(len(cues) - start, hyperparameters, has_recent_queries=False)
            if stop > start:
                events = to_event_batch(cues[start:stop], targets[start:stop], alphas)
                try:
                    batch = self.learner.stage_batch(events, hyperparameters)
                except BatchTooLargeError:
                    continue
                for score_type, rows in prequential_scores.items():
                    rows.extend(self.learner.compute_prequential_scores(batch, score_type))
                self.learner.commit_batch(batch)
                self.known_cue_count = max(self.known_cue_count, events.cues.get_column_count())
                self.known_outcome_count = max(self.known_outcome_count, events.outcomes.get_column_count())
                start = stop
            run_due_maintenance_step(self.learner)
        return prequential_scores

    def assert_scores_match(self, cues):
        outcomes = slice(self.known_outcome_count)
        for score_type in SCORE_TYPES:
            scores = self.learner.compute_scores(to_sparse_batch(cues), score_type)
            self._assert_close(scores[:, outcomes], self.reference.compute_scores(cues.T, score_type).T[:, outcomes])

    def assert_matrices_match(self):
        outcomes = np.arange(self.known_outcome_count)
        cues = np.arange(self.known_cue_count)
        self._assert_close(self.learner.read_block("W", outcomes, cues), self.reference.W[np.ix_(outcomes, cues)])
        self._assert_close(
            self.learner.read_block("D", outcomes, outcomes), self.reference.D[np.ix_(outcomes, outcomes)]
        )

    def _assert_close(self, actual, expected):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=self.tolerance)


class StreamConfig(NamedTuple):
    """A random event stream, and the tuning under which it is learned."""

    seed: int
    hyperparameter_schedule: list[Hyperparameters]  # each applies to an equal part of the stream
    outcome_count: int
    panel_width: int
    max_update_rank: int
    min_outcomes_for_low_rank: int
    max_batch_size: int
    has_real_values: bool


HYPERPARAMETERS = st.builds(
    Hyperparameters,
    betas=st.sampled_from([(1.0, 1.0), (0.9, 0.4), (0.3, 1.0), (1.0, 0.0)]),
    lambda_=st.sampled_from([1.0, 1.7]),
    eta_d=st.sampled_from([0.0, 0.01, 0.04]),
    option=st.sampled_from([1, 2, 2, 3, 3]),
)
STREAM_CONFIGS = st.builds(
    StreamConfig,
    seed=st.integers(0, 2**32),
    hyperparameter_schedule=st.lists(HYPERPARAMETERS, min_size=1, max_size=4),
    outcome_count=st.sampled_from([3, 64, 65, 200, 601]),
    panel_width=st.sampled_from([64, 192, 1984]),
    max_update_rank=st.sampled_from([1, 14, 140]),
    min_outcomes_for_low_rank=st.sampled_from([0, 128, 256]),
    max_batch_size=st.sampled_from([1, 5, 45]),
    has_real_values=st.booleans(),
)
parametrize_v_threshold = pytest.mark.parametrize(
    "min_outcomes_for_v", [0, 150, 10**6], ids=["with V", "V in mid-stream", "without V"]
)


def assert_stream_matches_reference(create_backend, dtype, min_outcomes_for_v, config):
    """Learn a stream whose vocabulary grows, with maintenance at random points, and compare after every batch."""
    generator = np.random.default_rng(config.seed)
    cue_count = 37
    batch_count = 24
    binary = not config.has_real_values
    tuning = VThresholdTuning(
        panel_width=config.panel_width,
        max_update_rank=config.max_update_rank,
        max_interleaved_batch_size=8,
        min_outcomes_for_v=min_outcomes_for_v,
        min_outcomes_for_low_rank=config.min_outcomes_for_low_rank,
    )
    pair = LearnerWithReference(dtype, cue_count, config.outcome_count, create_backend(tuning))

    def sample_queries(query_count):
        return sample_rows(generator, query_count, cue_count, 7, used_width=pair.known_cue_count, binary=binary)

    schedule = config.hyperparameter_schedule
    for batch_index in range(batch_count):
        alphas = np.full(cue_count, 0.1) if binary else generator.uniform(0.01, 0.15, cue_count)
        event_count = generator.integers(1, config.max_batch_size + 1)
        vocabulary_fraction = min(1, (batch_index + 1) / (batch_count - 4))
        used_cue_count = max(1, int(cue_count * vocabulary_fraction))
        used_outcome_count = max(1, int(config.outcome_count * vocabulary_fraction))
        cues = sample_rows(generator, event_count, cue_count, 7, used_width=used_cue_count, binary=binary)
        targets = sample_rows(generator, event_count, config.outcome_count, 5, used_outcome_count, binary=binary)
        pair.learn_and_compare(cues, targets, alphas, schedule[batch_index * len(schedule) // batch_count])
        for _ in range(generator.integers(3)):
            pair.learner.run_maintenance_step()
        pair.assert_scores_match(sample_queries(generator.integers(1, 12)))
        if batch_index % 8 == 0:
            pair.assert_matrices_match()
    pair.learner.flush_pending_updates()
    pair.assert_matrices_match()
    pair.assert_scores_match(sample_queries(5))
