"""A server's actors on a Ray cluster: their resources, and the restart of all of them after one has failed."""

import logging
import math
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

import ray
import structlog
from ray.exceptions import GetTimeoutError, RayError
from rich.filesize import decimal

from lexome_protos.errors import InvalidInputError, UnavailableError
from lexome_server.backends.ray.shard_actor import CONCURRENCY_GROUPS, LIVENESS_GROUP, ShardActor
from lexome_server.learners.ndl.sharding.backend import RecoveryListener

log = structlog.get_logger()

_PANEL_MEMORY_FRACTION = 0.85  # of an actor's memory; the rest is for its interpreter and for messages
_CONNECT_TIMEOUT_SECONDS = 10
_START_TIMEOUT_SECONDS = 60
_POLL_INTERVAL_SECONDS = 0.5
_RESTART_INTERVAL_SECONDS = 1


@dataclass(frozen=True)
class Resources:
    """The resources of a node or of a shard."""

    memory_bytes: int
    cpu_count: float


def plan_shard_resources(nodes: list[Resources], shard_count: int) -> Resources:
    """Return the most memory that each of `shard_count` shards can have on `nodes`, and the CPUs that go with it.

    The shards run in lockstep, so all of them get the same resources.
    """
    shard_counts = [0] * len(nodes)
    for _ in range(shard_count):
        node_index = max(range(len(nodes)), key=lambda index: nodes[index].memory_bytes / (shard_counts[index] + 1))
        shard_counts[node_index] += 1
    used_nodes = [(node, count) for node, count in zip(nodes, shard_counts, strict=True) if count]
    memory_bytes = min(node.memory_bytes // count for node, count in used_nodes)
    cpu_count = min(node.cpu_count / count for node, count in used_nodes)
    # Ray accepts a fractional CPU count only below 1.
    return Resources(memory_bytes, int(cpu_count) or math.floor(1000 * cpu_count) / 1000)


@dataclass
class ActorGroup:
    """Actors that start and fail together. Replaying the log requires every panel, so one cannot recover alone."""

    actors: list[Any]
    memory_bytes: int  # for panels, over all actors
    used_bytes_by_learner: dict[int, dict[int, float]] = field(default_factory=dict)  # and then by actor index
    failed: threading.Event = field(default_factory=threading.Event)

    def get_used_bytes(self, actor_index: int) -> float:
        return sum(used_bytes.get(actor_index, 0) for used_bytes in list(self.used_bytes_by_learner.values()))

    def kill_actors(self) -> None:
        self.failed.set()
        for actor in self.actors:
            ray.kill(actor)


class RayCluster:
    """The connection to a running Ray cluster, with a thread that replaces `actor_group` when it fails."""

    def __init__(self, address: str, shard_count: int | None = None, memory_bytes: int | None = None) -> None:
        """Connect, and start the actors.

        Args:
            address: HOST:PORT of the cluster's head, or "auto".
            shard_count: The number of actors. The default is one for each node.
            memory_bytes: The memory for panels over all actors. The default uses all memory of the nodes.

        Raises:
            InvalidInputError: `address` is malformed.
            UnavailableError: The cluster is unreachable, or cannot run the actors.
        """
        _connect_to_cluster(address)
        self._listeners: list[RecoveryListener] = []
        self._requested_memory_bytes = memory_bytes
        self._closed = threading.Event()
        try:
            self.shard_count = shard_count or max(1, len(_get_node_resources()))
            self.actor_group = self._start_actors(required_bytes=0)
        except BaseException:
            ray.shutdown()
            raise
        self._supervisor = threading.Thread(target=self._supervise_actors, name="lexome-shards", daemon=True)
        self._supervisor.start()

    def add_recovery_listener(self, listener: RecoveryListener) -> None:
        self._listeners = sorted([*self._listeners, listener], key=lambda listener: listener.stage)

    def close(self) -> None:
        self._closed.set()
        self._supervisor.join()
        ray.shutdown()

    def _start_actors(self, required_bytes: float) -> ActorGroup:
        """Start a group with at least `required_bytes` for panels. Raise UnavailableError if that is not possible."""
        nodes = _get_node_resources()
        if not nodes:
            raise UnavailableError("the Ray cluster has no node with both CPUs and memory")
        resources = plan_shard_resources(nodes, self.shard_count)
        requested_bytes = (self._requested_memory_bytes or math.inf) / self.shard_count / _PANEL_MEMORY_FRACTION
        actor_bytes = int(min(resources.memory_bytes, requested_bytes))
        panel_bytes = int(_PANEL_MEMORY_FRACTION * actor_bytes) * self.shard_count
        if panel_bytes < required_bytes:
            raise UnavailableError(
                f"the models require {decimal(int(required_bytes))}, but the remaining nodes provide "
                f"{decimal(panel_bytes)}"
            )
        actor_class = ray.remote(concurrency_groups=CONCURRENCY_GROUPS, max_concurrency=1)(ShardActor).options(
            memory=actor_bytes,
            num_cpus=resources.cpu_count,
            scheduling_strategy="SPREAD",
            runtime_env={"env_vars": {"NUMBA_NUM_THREADS": str(max(1, int(resources.cpu_count)))}},
        )
        group = ActorGroup([actor_class.remote() for _ in range(self.shard_count)], panel_bytes)
        try:
            server_version = version("lexome")
            other_versions = set(self._wait_for_versions(group)) - {server_version}
            if other_versions:
                raise UnavailableError(f"a node has Lexome {min(other_versions)}, but this server has {server_version}")
        except BaseException:
            group.kill_actors()
            raise
        return group

    def _wait_for_versions(self, group: ActorGroup) -> list[str]:
        """Wait until all actors have started, and return their versions of Lexome."""
        futures = [actor.get_version.remote() for actor in group.actors]
        for _ in range(int(_START_TIMEOUT_SECONDS / _POLL_INTERVAL_SECONDS)):
            try:
                versions: list[str] = ray.get(futures, timeout=_POLL_INTERVAL_SECONDS)
                return versions
            except GetTimeoutError:
                if self._closed.is_set():
                    break
            except RayError as error:
                cause = str(error).strip().rpartition("\n")[2]
                raise UnavailableError(f"a shard failed to start; is Lexome installed on every node? {cause}") from None
        raise UnavailableError(
            f"Ray did not schedule {self.shard_count} shards within {_START_TIMEOUT_SECONDS} s: "
            "are other jobs using its CPUs or memory?"
        )

    def _supervise_actors(self) -> None:
        required_bytes = 0.0
        recovery_thread: threading.Thread | None = None
        while self._wait_for_failure(self.actor_group):
            log.error("a shard was lost; restarting all shards")
            group = self.actor_group
            used_bytes = min(group.memory_bytes, sum(map(group.get_used_bytes, range(self.shard_count))))
            # The models that an interrupted recovery has not yet reloaded count too.
            is_recovering = recovery_thread is not None and recovery_thread.is_alive()
            required_bytes = max(used_bytes, required_bytes if is_recovering else 0)
            group.kill_actors()
            if recovery_thread:
                recovery_thread.join()
            self._restart_actors(required_bytes)
            # Recovery has its own thread, because another shard may fail while the logs are replayed.
            recovery_thread = threading.Thread(target=self._notify_recovered, daemon=True)
            recovery_thread.start()

    def _wait_for_failure(self, group: ActorGroup) -> bool:
        """Block until `group` fails, and return True, or until the cluster is closed, and return False."""
        with suppress(RayError):
            futures = [
                actor.block_until_exit.options(concurrency_group=LIVENESS_GROUP).remote() for actor in group.actors
            ]
            while not (self._closed.is_set() or group.failed.is_set()):
                finished_futures, _ = ray.wait(futures, timeout=_POLL_INTERVAL_SECONDS)
                if finished_futures:
                    break
        return not self._closed.is_set()

    def _restart_actors(self, required_bytes: float) -> None:
        """Notify the listeners of the failure, and retry until a new group has started or the cluster is closed."""
        last_logged_problem = ""
        remaining_listeners = list(self._listeners)
        while not self._closed.is_set():
            try:
                while remaining_listeners:
                    remaining_listeners.pop().on_failure()
                self.actor_group = self._start_actors(required_bytes)
                log.info("shards started", memory=self.actor_group.memory_bytes)
                return
            except Exception as error:  # no other thread would ever restart the actors
                if str(error) != last_logged_problem:
                    last_logged_problem = str(error)
                    log.error("waiting for the cluster", problem=last_logged_problem)
                self._closed.wait(_RESTART_INTERVAL_SECONDS)

    def _notify_recovered(self) -> None:
        for listener in self._listeners:
            if not self.actor_group.failed.is_set():
                listener.on_recovery()


def _connect_to_cluster(address: str) -> None:
    host, _, port = address.rpartition(":")
    # For the address "local", Ray would start a new cluster that is open to the network.
    if address != "auto" and ("/" in host or not port.isdecimal()):
        raise InvalidInputError(f"--ray must be a running cluster's HOST:PORT, or auto, got {address!r}")
    try:
        if host:  # Ray itself would retry for many minutes
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_SECONDS).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, OverflowError, RuntimeError, ValueError, RayError) as error:
        raise UnavailableError(f"cannot connect to the Ray cluster at {address}: {error}") from None


def _get_node_resources() -> list[Resources]:
    """Return the resources of each live node that has both CPUs and memory."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [Resources(int(node["memory"]), node["CPU"]) for node in nodes if node.get("CPU") and node.get("memory")]
