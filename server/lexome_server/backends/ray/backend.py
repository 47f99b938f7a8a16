"""Panels in Ray actors. The server has the labels, the log and the small linear systems, but never an entire matrix."""

import itertools
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from lexome_protos.errors import UnavailableError
from lexome_server.backends.ray.cluster import RayCluster
from lexome_server.backends.ray.serialization import MAX_INLINE_BYTES, SerializedPayload
from lexome_server.backends.ray.shard_actor import QUERY_GROUP, WRITER_GROUP, ShardReply
from lexome_server.learners.base import WriteLockFactory
from lexome_server.learners.ndl.sharding.backend import Backend, PhaseTraffic, RecoveryListener, ShardExecutor
from lexome_server.learners.ndl.sharding.phases import Phase, ShardCall
from lexome_server.learners.ndl.tuning import Tuning
from lexome_server.numerics.simd import VECTOR_WIDTH

Result = TypeVar("Result")

# All shards wait for the one with the most panels, so narrow panels are worth their slower products. Deferred events
# would be processed by the server instead of the shards.
RAY_TUNING = Tuning(panel_width=31 * VECTOR_WIDTH, max_deferred_entries=0, min_outcomes_for_low_rank=0)
_SHARD_LOST_MESSAGE = "a shard was lost, and all shards are restarting from the checkpoints and logs"
_CALL_TIMEOUT_SECONDS = 300  # a shard that takes longer for one call counts as lost
_learner_ids = itertools.count()


class RayBackend(Backend):
    """Distributes each learner's panels over the actors of `cluster`."""

    def __init__(self, cluster: RayCluster, tuning: Tuning = RAY_TUNING) -> None:
        self.cluster = cluster
        self.tuning = replace(tuning, shard_count=cluster.shard_count)
        self.traffic: dict[str, PhaseTraffic] = {}

    @property
    def memory_bytes(self) -> int:
        return self.cluster.actor_group.memory_bytes

    def create_executor(self, dtype: np.dtype[Any], write_lock: WriteLockFactory) -> ShardExecutor:
        return _RayShardExecutor(self, dtype)

    def add_recovery_listener(self, listener: RecoveryListener) -> None:
        self.cluster.add_recovery_listener(listener)

    def close(self) -> None:
        self.cluster.close()


class _RayShardExecutor(ShardExecutor):
    """Bound to one actor group, so that a learner that has lost a panel raises UnavailableError from then on."""

    def __init__(self, backend: RayBackend, dtype: np.dtype[Any]) -> None:
        self._backend = backend
        self._dtype = dtype
        self._actor_group = backend.cluster.actor_group
        self._learner_id = next(_learner_ids)
        self._actor_indices: list[int] = []  # by shard index
        self._panel_owners: tuple[int, ...] = ()

    def assign_panels(self, panel_count: int, size_bytes: int) -> tuple[int, ...]:
        """Assign each new panel to the actor with the fewest panels of this learner, and then the least memory used."""
        group = self._actor_group
        panel_counts = Counter(self._actor_indices[shard_index] for shard_index in self._panel_owners)
        while len(self._panel_owners) < panel_count:
            actor_index = min(
                range(len(group.actors)), key=lambda index: (panel_counts[index], group.get_used_bytes(index))
            )
            if actor_index not in self._actor_indices:
                self._create_shard(actor_index)
            self._panel_owners += (self._actor_indices.index(actor_index),)
            panel_counts[actor_index] += 1
        group.used_bytes_by_learner[self._learner_id] = {
            actor_index: size_bytes * count / panel_count for actor_index, count in panel_counts.items()
        }
        return self._panel_owners[:panel_count]

    def _create_shard(self, actor_index: int) -> None:
        actor = self._actor_group.actors[actor_index]
        shard_index = len(self._actor_indices)
        with self._translate_ray_errors():
            future = actor.create_shard.remote(self._learner_id, shard_index, self._dtype, self._backend.tuning)
            ray.get(future, timeout=_CALL_TIMEOUT_SECONDS)
        self._actor_indices.append(actor_index)

    def execute_call(self, shard_indices: range, call: ShardCall[Result], is_query: bool) -> list[Result]:
        return self._run_round(shard_indices, call, is_query, export_payload=None)

    def all_gather(
        self, shard_indices: range, import_phase: Phase[[list[Result]], None], export_call: ShardCall[Result]
    ) -> None:
        export_payload = SerializedPayload.from_value(export_call)
        self._run_round(shard_indices, ShardCall(import_phase, (), {}), is_query=False, export_payload=export_payload)

    def _run_round(
        self, shard_indices: range, call: ShardCall[Result], is_query: bool, export_payload: SerializedPayload | None
    ) -> list[Result]:
        """Run `call` on the shards, and record the traffic.

        `export_payload` is a call that runs first. Its results go directly from each shard to all shards, as the last
        argument of `call`.
        """
        start_time = time.perf_counter()
        payload = SerializedPayload.from_value(call)
        concurrency_group = QUERY_GROUP if is_query else WRITER_GROUP
        with self._translate_ray_errors():
            actors = [self._actor_group.actors[self._actor_indices[shard_index]] for shard_index in shard_indices]
            methods = [actor.execute_call.options(concurrency_group=concurrency_group) for actor in actors]
            export_futures = []
            if export_payload:
                export_futures = [method.remote(self._learner_id, export_payload, is_query) for method in methods]
            is_shared = payload.size_bytes > MAX_INLINE_BYTES and len(methods) > 1
            payload_argument = ray.put(payload) if is_shared else payload
            replies = _wait_for_replies(
                [method.remote(self._learner_id, payload_argument, is_query, *export_futures) for method in methods]
            )
        results = [reply.result.deserialize_copy() for reply in replies]
        traffic = self._backend.traffic.setdefault(call.phase.metric_label, PhaseTraffic())
        traffic.call_count += 1
        traffic.elapsed_seconds += time.perf_counter() - start_time
        traffic.compute_seconds += max((reply.compute_seconds for reply in replies), default=0)
        traffic.server_bytes += sum(payload.size_bytes + reply.result.size_bytes for reply in replies)
        traffic.direct_bytes += (len(replies) - 1) * replies[0].imported_bytes if export_payload else 0
        return results

    def release_shards(self) -> None:
        group = self._actor_group
        group.used_bytes_by_learner.pop(self._learner_id, None)
        with suppress(UnavailableError), self._translate_ray_errors():
            futures = [group.actors[index].delete_shard.remote(self._learner_id) for index in self._actor_indices]
            ray.get(futures, timeout=_CALL_TIMEOUT_SECONDS)

    @contextmanager
    def _translate_ray_errors(self) -> Iterator[None]:
        """Raise UnavailableError if the actor group has failed, and mark it as failed on any error of Ray."""
        if self._actor_group.failed.is_set():
            raise UnavailableError(_SHARD_LOST_MESSAGE)
        try:
            yield
        except RayError as error:
            self._actor_group.failed.set()
            raise UnavailableError(_SHARD_LOST_MESSAGE) from error


def _wait_for_replies(futures: list[Any]) -> list[ShardReply]:
    """Return the replies. If a phase raised an exception, wait for the other shards, and then raise it."""
    try:
        replies: list[ShardReply] = ray.get(futures, timeout=_CALL_TIMEOUT_SECONDS)
    except RayTaskError as error:
        # No later phase may overtake this one.
        _, unfinished_futures = ray.wait(futures, num_returns=len(futures), timeout=_CALL_TIMEOUT_SECONDS)
        if unfinished_futures:
            raise GetTimeoutError(f"a shard did not respond within {_CALL_TIMEOUT_SECONDS} s") from error
        raise error.cause from error
    return replies
