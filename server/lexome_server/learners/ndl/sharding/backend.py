"""The interface between the ndl learner and the hardware that stores its matrices."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from lexome_server.learners.base import WriteLockFactory
from lexome_server.learners.ndl.sharding.phases import Phase, ShardCall
from lexome_server.learners.ndl.tuning import Tuning

Result = TypeVar("Result")


class ShardExecutor(Protocol):
    """Runs phases on the shards of one learner. Shards are indexed from 0 in the order of their first use."""

    def assign_panels(self, panel_count: int, size_bytes: int) -> tuple[int, ...]:
        """Return the shard index of each panel, and create shards as needed. An existing panel never moves.

        `size_bytes` is the total memory of the `panel_count` panels.
        """

    def execute_call(self, shard_indices: range, call: ShardCall[Result], is_query: bool) -> list[Result]:
        """Run `call` on the shards concurrently, and return their results in order.

        A query may arrive while a call from the writer thread is running.
        """

    def all_gather(
        self, shard_indices: range, import_phase: Phase[[list[Result]], None], export_call: ShardCall[Result]
    ) -> None:
        """Run `export_call` on the shards, and then `import_phase` on each with the list of all results.

        This default routes the results through the calling process. A distributed executor may send them directly.
        """
        exported_results = self.execute_call(shard_indices, export_call, is_query=False)
        self.execute_call(shard_indices, ShardCall(import_phase, (exported_results,), {}), is_query=False)

    def release_shards(self) -> None:
        """Free the shards' memory. The executor is unusable afterwards."""


@dataclass
class PhaseTraffic:
    """The cumulative cost of one phase on remote shards. `TRAFFIC_METRICS` has the meaning of each field."""

    call_count: int = 0
    elapsed_seconds: float = 0
    compute_seconds: float = 0
    server_bytes: int = 0
    direct_bytes: int = 0


class TrafficMetric(NamedTuple):
    """A Prometheus counter with the label `phase`. Its name is public."""

    name: str
    description: str
    get_value: Callable[[PhaseTraffic], float]


TRAFFIC_METRICS = (
    TrafficMetric("lexome_shard_calls", "Rounds of calls to the shards.", lambda traffic: traffic.call_count),
    TrafficMetric("lexome_shard_seconds", "Total duration of the rounds.", lambda traffic: traffic.elapsed_seconds),
    TrafficMetric(
        "lexome_shard_working_seconds",
        "Compute time of the slowest shard in each round.",
        lambda traffic: traffic.compute_seconds,
    ),
    TrafficMetric(
        "lexome_shard_server_bytes",
        "Bytes sent between the server and the shards.",
        lambda traffic: traffic.server_bytes,
    ),
    TrafficMetric(
        "lexome_shard_direct_bytes", "Bytes sent from one shard to another.", lambda traffic: traffic.direct_bytes
    ),
)


class RecoveryStage(IntEnum):
    """The order of recovery listeners: ascending on recovery, and descending on failure.

    Models can be reloaded only under the new memory budget, and the server is healthy only while they are loaded.
    """

    MEMORY_BUDGET = 1
    MODELS = 2
    HEALTH = 3


class RecoveryListener(NamedTuple):
    stage: RecoveryStage
    on_failure: Callable[[], None]  # called when the shards of all learners are lost
    on_recovery: Callable[[], None]  # called when new, empty shards are available


class Backend(Protocol):
    """Where a server's ndl learners store their matrices: in the process, on a GPU, or on a cluster."""

    tuning: Tuning
    traffic: dict[str, PhaseTraffic]  # by `Phase.metric_label`; empty unless the shards are remote

    @property
    def memory_bytes(self) -> int | None:
        """The memory for all learners, or None if they use the host's memory."""

    def create_executor(self, dtype: np.dtype[Any], write_lock: WriteLockFactory) -> ShardExecutor:
        """Return the executor for a new learner."""

    def add_recovery_listener(self, listener: RecoveryListener) -> None:
        """Register callbacks for the loss and the restart of the shards."""

    def close(self) -> None:
        """Release the backend's resources, after all learners have been released."""
