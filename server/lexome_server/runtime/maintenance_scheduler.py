"""The policy for a learner's deferred work. This is the only module that calls the methods of SupportsMaintenance.

Maintenance changes no score beyond rounding. Unless stated otherwise, everything here is for the writer thread, or
for a state that has no writer yet.
"""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from lexome_protos.errors import ExhaustedError
from lexome_server.concurrency.cancellation import raise_if_cancelled
from lexome_server.concurrency.progress import report_progress
from lexome_server.learners.base import BatchTooLargeError
from lexome_server.model.labeled_batch import LabeledBatch
from lexome_server.model.model_state import ModelState, StagedChange
from lexome_server.model.sequence_contexts import DefaultSequenceKey

DEFAULT_IDLE_TIMEOUT_SECONDS = 1.0

_RECENT_QUERY_SECONDS = 2  # how long after a query the commits are kept short
_CLIENT_ROUND_TRIP_SECONDS = 0.005  # from a receipt to the same client's next request
_PAUSE_FRACTION = 0.1  # of a step's duration: how long the next step yields to small batches
_MIN_IDLE_TIMEOUT_SECONDS = 0.5
_SINGLE_EVENT_IDLE_TIMEOUT_SECONDS = 4  # divided by the number of pending events


class MaintenanceScheduler:
    """Interleaves a loaded model's maintenance and automatic snapshots with its writer's jobs."""

    def __init__(
        self, measure_replay_cost: Callable[[], AbstractContextManager[None]], save_if_due: Callable[[ModelState], None]
    ) -> None:
        """Both arguments are methods of the model's CheckpointManager."""
        self._measure_replay_cost = measure_replay_cost
        self._save_if_due = save_if_due
        self._last_query_time = -math.inf
        self._has_completed_batch = False  # since the last call of `run_step`
        self._pause_end_time = 0.0

    def record_query(self) -> None:
        """Keep commits short for a while, since more queries are likely. Thread-safe."""
        self._last_query_time = time.monotonic()

    def record_completed_batch(self) -> None:
        """Record that a client is about to get its last receipt, and may send another batch immediately."""
        self._has_completed_batch = True

    def get_max_batch_size(self, state: ModelState, queued_count: int) -> int:
        """Return how many of `queued_count` events may be staged. 0 means that `run_step` must run first."""
        has_recent_queries = time.monotonic() - self._last_query_time < _RECENT_QUERY_SECONDS
        return state.learner.get_max_batch_size(queued_count, state.hyperparameters, has_recent_queries)

    def run_step(self, state: ModelState, is_idle: bool) -> float:
        """Run at most one step of maintenance, and save a snapshot if one is due.

        Args:
            state: The model's state.
            is_idle: Whether the writer has just waited for the previous result of this method without getting a job.

        Returns:
            The seconds for which the writer may wait for a job before it calls this method again.
        """
        learner = state.learner
        start_time = time.monotonic()
        has_completed_batch = self._has_completed_batch
        self._has_completed_batch = False
        if has_completed_batch and start_time < self._pause_end_time:
            # Otherwise a client that sends single events would learn only one of them for each long step.
            return _CLIENT_ROUND_TRIP_SECONDS
        with self._measure_replay_cost():
            state.merge_pending_counts()
        if is_idle:  # an aborted stream has not requested it
            learner.request_materialization()
        learner.schedule_maintenance()
        if learner.needs_maintenance or (is_idle and learner.pending_event_count):
            with self._measure_replay_cost():
                learner.run_maintenance_step()
            end_time = time.monotonic()
            pause_seconds = _PAUSE_FRACTION * (end_time - start_time)
            self._pause_end_time = end_time + pause_seconds if learner.needs_maintenance else 0
        if learner.needs_maintenance:
            return 0
        self._save_if_due(state)
        if not learner.pending_event_count:
            return DEFAULT_IDLE_TIMEOUT_SECONDS
        # Pending events slow queries down, but applying them takes a pass over all of D however few they are.
        return max(_MIN_IDLE_TIMEOUT_SECONDS, _SINGLE_EVENT_IDLE_TIMEOUT_SECONDS / learner.pending_event_count)


def request_materialization(state: ModelState) -> float:
    """Make the computation of W from deferred events due, and return its completed fraction. Thread-safe."""
    state.learner.request_materialization()
    return state.learner.get_materialization_progress()


def materialize_weights(state: ModelState) -> None:
    """Compute W from all deferred events, which frees their memory. It can be cancelled between steps."""
    state.learner.request_materialization()
    while state.learner.get_materialization_progress() < 1:
        raise_if_cancelled()
        state.learner.run_maintenance_step()
        report_progress()


def run_due_maintenance(state: ModelState) -> None:
    """Run all maintenance that cannot wait for an idle period."""
    state.learner.schedule_maintenance()
    while state.learner.needs_maintenance:
        state.learner.run_maintenance_step()


def flush_pending_updates(state: ModelState) -> None:
    """Complete all deferred work, so that the state can be saved."""
    state.learner.flush_pending_updates()


def stage_or_free_memory(
    state: ModelState, batch: LabeledBatch, default_sequence_key: DefaultSequenceKey
) -> StagedChange:
    """Call `state.stage_batch`. If memory is exhausted while deferred events hold some, schedule their release.

    Raises:
        BatchTooLargeError: In that case too, in place of ExhaustedError. The caller must retry after maintenance.
    """
    try:
        return state.stage_batch(batch, default_sequence_key)
    except ExhaustedError:
        if request_materialization(state) < 1:
            raise BatchTooLargeError from None
        raise
