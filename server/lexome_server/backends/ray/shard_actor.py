"""The Ray actor, which stores one shard of each of any number of learners."""

import threading
import time
from contextlib import nullcontext
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np

from lexome_server.backends.ray.serialization import SerializedPayload
from lexome_server.concurrency.parallel import lower_thread_priority
from lexome_server.concurrency.read_write_lock import ReadWriteLock
from lexome_server.learners.ndl.sharding.cpu_device import CpuDevice
from lexome_server.learners.ndl.sharding.phases import ShardCall
from lexome_server.learners.ndl.sharding.shard import Shard
from lexome_server.learners.ndl.tuning import Tuning

WRITER_GROUP = "writers"
QUERY_GROUP = "queries"
LIVENESS_GROUP = "liveness"
# The threads of each group. Queries have their own, so that they never queue behind the writers' maintenance.
CONCURRENCY_GROUPS = {WRITER_GROUP: 32, QUERY_GROUP: 32, LIVENESS_GROUP: 1}


class ShardReply(NamedTuple):
    result: SerializedPayload
    compute_seconds: float
    imported_bytes: int  # the total size of the exports that the call received


class ShardActor:
    def __init__(self) -> None:
        self._shards_by_learner: dict[int, tuple[Shard, ReadWriteLock]] = {}

    def get_version(self) -> str:
        return version("lexome")

    def block_until_exit(self) -> None:
        """Never return, so that the caller's future fails as soon as this process exits."""
        threading.Event().wait()

    def create_shard(self, learner_id: int, shard_index: int, dtype: np.dtype[Any], tuning: Tuning) -> None:
        # The server's lock excludes readers from changes to the scores. This one excludes them from reallocations.
        lock = ReadWriteLock()
        self._shards_by_learner[learner_id] = (Shard(shard_index, dtype, tuning, CpuDevice(), lock.write_lock), lock)

    def delete_shard(self, learner_id: int) -> None:
        self._shards_by_learner.pop(learner_id, None)

    def execute_call(
        self, learner_id: int, payload: SerializedPayload, is_query: bool, *exports: ShardReply
    ) -> ShardReply:
        """Run the `ShardCall` in `payload`. The list of the results of any `exports` is appended to its arguments."""
        shard, lock = self._shards_by_learner[learner_id]
        call: ShardCall[Any] = payload.deserialize_copy()
        if exports:
            call.args += ([export.result.deserialize_view() for export in exports],)
        if not is_query:
            lower_thread_priority()
        with lock.read_lock() if is_query else nullcontext():
            start_time = time.perf_counter()
            result = call.run_on(shard)
            compute_seconds = time.perf_counter() - start_time
        imported_bytes = sum(export.result.size_bytes for export in exports)
        return ShardReply(SerializedPayload.from_value(result), compute_seconds, imported_bytes)
