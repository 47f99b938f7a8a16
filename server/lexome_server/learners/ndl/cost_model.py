"""An estimate of the learning time, calibrated by a short benchmark of this machine."""

import functools
import timeit
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lexome_server.learners.batch import EventBatch, Hyperparameters
from lexome_server.learners.ndl.deferred_events import REVERSE_PASS_COST_FACTOR, is_reverse_pass_faster
from lexome_server.learners.ndl.learner import NdlLearner
from lexome_server.learners.ndl.sharding.local_backend import LocalBackend
from lexome_server.learners.ndl.tuning import Tuning
from lexome_server.numerics.blas import add_product
from lexome_server.numerics.weighted_sampling import sample_cues

# The time to read, send, decode and log an event, and each of its cues.
_OVERHEAD_SECONDS_PER_EVENT = 2e-6
_OVERHEAD_SECONDS_PER_CUE = 0.1e-6
_SHORT_BATCH_COST_FACTOR = 1.5
_CALIBRATION_REPEATS = 8


class StreamTotals(NamedTuple):
    """The cumulative counts at one point of an event stream."""

    event_count: int
    cue_occurrence_count: int
    cue_count: int
    outcome_count: int


class LearningEstimate(NamedTuple):
    seconds: float
    builds_v: bool


class _MachineSpeed(NamedTuple):
    seconds_per_weight: float  # to update one element of W for one cue occurrence
    seconds_per_flop: float  # in a matrix product


def estimate_learning_time(
    growth_curve: Sequence[StreamTotals], dtype: str, with_d: bool, tuning: Tuning
) -> LearningEstimate:
    """Estimate the time that a new model takes to learn a stream.

    Args:
        growth_curve: The totals at increasing points of the stream. The last one is for the entire stream.
        dtype: The dtype of the weights.
        with_d: Whether D is learned.
        tuning: The backend's tuning.
    """
    speed = _measure_machine_speed(dtype)
    final_totals = growth_curve[-1]
    defers_events = not with_d and is_reverse_pass_faster(final_totals.cue_count, final_totals.outcome_count)
    seconds = 0.0
    builds_v = False
    for previous, current in pairwise([StreamTotals(0, 0, 0, 0), *growth_curve]):
        event_count = current.event_count - previous.event_count
        occurrence_count = current.cue_occurrence_count - previous.cue_occurrence_count
        cue_count = (previous.cue_count + current.cue_count) / 2
        outcome_count = (previous.outcome_count + current.outcome_count) / 2
        builds_v = builds_v or (with_d and tuning.is_v_worthwhile(current.cue_count, current.outcome_count, 0))
        # With D, each of W and V has a dry run and an update, in short batches.
        pass_count = _SHORT_BATCH_COST_FACTOR * 2 * (1 + builds_v) if with_d else 1
        # Every deferred event costs as much as the last one. Once the buffer is full, the rest are learned forward.
        fits_in_buffer = current.cue_occurrence_count * REVERSE_PASS_COST_FACTOR < tuning.max_deferred_entries
        is_deferred = defers_events and fits_in_buffer
        column_count = REVERSE_PASS_COST_FACTOR * final_totals.cue_count if is_deferred else outcome_count
        flops_per_event = _count_decision_flops(cue_count, outcome_count, builds_v, tuning) if with_d else 0
        seconds_per_event = _OVERHEAD_SECONDS_PER_EVENT + flops_per_event * speed.seconds_per_flop
        seconds_per_cue = _OVERHEAD_SECONDS_PER_CUE + pass_count * column_count * speed.seconds_per_weight
        seconds += event_count * seconds_per_event + occurrence_count * seconds_per_cue
    return LearningEstimate(seconds, builds_v)


def _count_decision_flops(cue_count: float, outcome_count: float, with_v: bool, tuning: Tuning) -> float:
    """Return the floating-point operations of the matrix products that D costs for one event."""
    update_flops = 2 * outcome_count * outcome_count
    prediction_flops = 4 * outcome_count * cue_count if with_v else 2 * outcome_count * outcome_count
    overlap_flops = 6 * outcome_count * tuning.get_update_rank(int(outcome_count))
    return update_flops + prediction_flops + overlap_flops


@functools.cache
def _measure_machine_speed(dtype: str) -> _MachineSpeed:
    generator = np.random.default_rng(0)
    width = 2048
    zipf_frequencies = 10**6 // np.arange(20, 4000)
    cues = sample_cues(zipf_frequencies, cue_count=50, sample_count=2000, generator=generator)
    outcomes = sample_cues(np.ones(width, np.int64), cue_count=10, sample_count=2000, generator=generator)
    learner = NdlLearner(dtype, nullcontext, LocalBackend())
    batch = learner.stage_batch(EventBatch(cues, outcomes, np.full(len(cues.column_ids), 1e-3)), Hyperparameters())
    commit_seconds = _measure_min_seconds(lambda: learner.commit_batch(batch))

    out = np.zeros((width, width), dtype)
    right = np.ones((256, width), dtype)
    left = right.T.copy()
    product_seconds = _measure_min_seconds(lambda: add_product(out, left, right))
    return _MachineSpeed(
        seconds_per_weight=commit_seconds / (batch.cue_entry_count * width),
        seconds_per_flop=product_seconds / (2 * out.size * len(right)),
    )


def _measure_min_seconds(function: Callable[[], None]) -> float:
    return min(timeit.repeat(function, repeat=_CALIBRATION_REPEATS, number=1))
