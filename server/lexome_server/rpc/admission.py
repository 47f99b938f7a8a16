"""Limits on the calls in progress, each of which holds a thread.

Each category of call has its own slots, so that none starves another. The calls on one model may take only a share
of a category's slots, and so may the calls with the read-only token. At a limit, a new call takes the slot of the
call that has waited longest for its client.
"""

import math
import threading
import time
from dataclasses import dataclass
from enum import StrEnum

import grpc
import structlog

from lexome_protos.errors import ExhaustedError


class CallCategory(StrEnum):
    """The values are public: they are the label `kind` of the metric `lexome_calls_in_progress`."""

    WRITE_STREAM = "streams"
    QUERY_STREAM = "query streams"
    ANALYSIS = "analyses"
    QUERY = "queries"
    CHANGE = "changes"
    PROGRESS_CHECK = "progress checks"
    HEALTH_CHECK = "health checks"
    HEALTH_WATCH = "health watches"


MAX_CONCURRENT_CALLS = {
    CallCategory.WRITE_STREAM: 640,
    CallCategory.QUERY_STREAM: 640,
    CallCategory.ANALYSIS: 640,
    CallCategory.QUERY: 320,
    CallCategory.CHANGE: 160,
    CallCategory.PROGRESS_CHECK: 64,
    CallCategory.HEALTH_CHECK: 32,
    CallCategory.HEALTH_WATCH: 64,
}
_MAX_SHARE = 0.8
_MIN_IDLE_SECONDS = 1  # before a call may lose its slot; a health check may lose it immediately
_MIN_STALL_SECONDS = 10  # before a call may lose memory that another call waits for

log = structlog.get_logger()


@dataclass(eq=False, slots=True)
class Call:
    """A call in progress.

    Attributes:
        context: The call's gRPC context.
        category: Whose slots the call counts against.
        is_read_only: Whether the call carries the read-only token.
        model_name: The model of the call's first request, or "" before that request.
        idle_since: The `time.monotonic()` since which the call waits for its client, or None while the server works.
        is_preempted: Whether `cancel_for_memory` has been called.
    """

    context: grpc.ServicerContext
    category: CallCategory
    is_read_only: bool = False
    model_name: str = ""
    idle_since: float | None = None
    is_preempted: bool = False

    def get_idle_seconds(self) -> float:
        """Return how long the call has been waiting for its client to send or to read."""
        idle_since = self.idle_since
        return 0 if idle_since is None else time.monotonic() - idle_since

    def is_stalled(self) -> bool:
        return self.get_idle_seconds() > _MIN_STALL_SECONDS

    def cancel_for_memory(self) -> None:
        """Cancel the call for its memory. gRPC sends no cause with a cancellation, so the cause is logged."""
        if not self.is_preempted:
            self.is_preempted = True
            log.info(
                "cancelled a call whose client was idle while another call waited for its request memory",
                model=self.model_name,
                category=self.category.value,
                idle_seconds=round(self.get_idle_seconds(), 1),
            )
            self.context.cancel()


class Admission:
    """The slots of one server.

    Attributes:
        calls: The calls in progress, by category.
    """

    def __init__(self) -> None:
        self.calls: dict[CallCategory, set[Call]] = {category: set() for category in CallCategory}
        self._lock = threading.Lock()

    def acquire_slot(self, call: Call) -> None:
        """Count `call` as in progress until `release_slot`.

        Raises:
            ExhaustedError: A limit is reached, and none of the calls that count against it is idle.
        """
        calls = self.calls[call.category]
        with self._lock:
            if call.is_read_only and len(calls) >= _get_share_limit(call):
                read_only_calls = {other for other in calls if other.is_read_only}
                self._enforce_limit(call, read_only_calls, _get_share_limit(call), " with the read-only token")
            self._enforce_limit(call, calls, MAX_CONCURRENT_CALLS[call.category], "")
            calls.add(call)

    def release_slot(self, call: Call) -> None:
        """Free the slot of `call`, if it has one."""
        with self._lock:
            self.calls[call.category].discard(call)

    def assign_model(self, call: Call, model_name: str) -> None:
        """Count `call` against the share of its model. Raises ExhaustedError as `acquire_slot` does."""
        calls = self.calls[call.category]
        with self._lock:
            if model_name and len(calls) > _get_share_limit(call):
                model_calls = {other for other in calls if other.model_name == model_name}
                self._enforce_limit(call, model_calls, _get_share_limit(call), f" for model {model_name[:80]!r}")
            call.model_name = model_name

    def _enforce_limit(self, call: Call, competing_calls: set[Call], limit: int, qualifier: str) -> None:
        """If `competing_calls` reach `limit`, cancel the longest idle one, or else reject `call`."""
        if len(competing_calls) < limit:
            return
        longest_idle_call = max(competing_calls, key=Call.get_idle_seconds)
        min_idle_seconds = 0 if call.category is CallCategory.HEALTH_CHECK else _MIN_IDLE_SECONDS
        if longest_idle_call.get_idle_seconds() <= min_idle_seconds:
            raise ExhaustedError(f"the server has {limit} {call.category} in progress{qualifier}, which is its limit")
        self.calls[call.category].remove(longest_idle_call)
        longest_idle_call.context.cancel()


def _get_share_limit(call: Call) -> int:
    return math.ceil(_MAX_SHARE * MAX_CONCURRENT_CALLS[call.category])
