"""The backend with a single shard in the server's process."""

from typing import Any, TypeVar

import numpy as np

from lexome_server.learners.base import WriteLockFactory
from lexome_server.learners.ndl.sharding.backend import Backend, PhaseTraffic, RecoveryListener, ShardExecutor
from lexome_server.learners.ndl.sharding.cpu_device import CpuDevice
from lexome_server.learners.ndl.sharding.device import Device
from lexome_server.learners.ndl.sharding.phases import ShardCall
from lexome_server.learners.ndl.sharding.shard import Shard
from lexome_server.learners.ndl.tuning import Tuning

Result = TypeVar("Result")


class LocalBackend(Backend):
    """Stores each learner's matrices on one device, by default the CPU."""

    def __init__(
        self, tuning: Tuning | None = None, device: Device[Any, Any] | None = None, memory_bytes: int | None = None
    ) -> None:
        """`memory_bytes` is the capacity of `device`, if it has its own memory."""
        self.tuning = tuning or Tuning()
        self.traffic: dict[str, PhaseTraffic] = {}
        self._device: Device[Any, Any] = device or CpuDevice()
        self._memory_bytes = memory_bytes

    @property
    def memory_bytes(self) -> int | None:
        return self._memory_bytes

    def create_executor(self, dtype: np.dtype[Any], write_lock: WriteLockFactory) -> ShardExecutor:
        return LocalShardExecutor(Shard(0, dtype, self.tuning, self._device, write_lock))

    def add_recovery_listener(self, listener: RecoveryListener) -> None:
        """Ignore `listener`: a local shard cannot fail apart from the process."""

    def close(self) -> None:
        """Do nothing: the learners own all memory."""


class LocalShardExecutor(ShardExecutor):
    """Runs each phase on the calling thread."""

    def __init__(self, shard: Shard) -> None:
        self._shards = [shard]

    def assign_panels(self, panel_count: int, size_bytes: int) -> tuple[int, ...]:
        return (0,) * panel_count

    def execute_call(self, shard_indices: range, call: ShardCall[Result], is_query: bool) -> list[Result]:
        return [call.run_on(self._shards[shard_index]) for shard_index in shard_indices]

    def release_shards(self) -> None:
        self._shards.clear()
