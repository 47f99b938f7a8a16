"""The failure of actors and nodes, and changes of the shard count. Do not combine this module with `--backend ray`."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np
import pytest

import lexome
from lexome_server.application.server import Server
from lexome_server.application.server_config import ServerConfig
from lexome_server.learners.ndl.sharding.backend import RecoveryListener, RecoveryStage
from lexome_server.learners.ndl.tuning import Tuning
from oracle import Oracle, assert_close, generate_random_events
from processes import run_command, start_server_process, wait_until
from ray_nodes import NOT_ISOLATED_REASON, LocalRayNodes, is_network_isolated

pytest.importorskip("ray")

from lexome_server.backends.ray.backend import RayBackend
from lexome_server.backends.ray.cluster import RayCluster, Resources, plan_shard_resources

TUNING = Tuning(panel_width=64, max_update_rank=48, max_interleaved_batch_size=8, min_outcomes_for_v=0)
EVENTS = generate_random_events(np.random.default_rng(5), 900, 30, 400)
QUERY_CUES = ["c0", "c3", "c17"]


@pytest.fixture(scope="module")
def nodes():
    if not is_network_isolated():
        pytest.skip(NOT_ISOLATED_REASON)
    with LocalRayNodes() as nodes:
        yield nodes


@contextmanager
def start_sharded_server(nodes, data_directory, shard_count):
    with (
        closing(RayBackend(RayCluster(nodes.address, shard_count), TUNING)) as backend,
        Server(data_directory, ServerConfig("127.0.0.1:0", backend=backend)) as server,
        lexome.connect(server.address) as client,
    ):
        yield server, client


def create_model(client):
    return client.create("m", eta=0.1, eta_d=0.05, dtype="float64")


def assert_model_matches_oracle(model, events):
    Oracle(events, 0.1, 0.05).learn(events).assert_matches(model)


def count_actors_by_node(nodes):
    return [len(processes) for processes in nodes.find_actor_processes()]


@pytest.mark.parametrize(
    ("node_resources", "shard_count", "expected"),
    [
        ([(60, 16), (60, 16)], 2, (60, 16)),
        ([(90, 12), (30, 8)], 4, (30, 4)),
        ([(90, 12), (20, 1)], 3, (30, 4)),  # the small node would limit all shards
        ([(60, 1)], 3, (20, 0.333)),
    ],
)
def test_shard_resources_maximize_memory(node_resources, shard_count, expected):
    assert plan_shard_resources([Resources(*node) for node in node_resources], shard_count) == Resources(*expected)


def test_panels_and_models_are_balanced_over_nodes(nodes, tmp_path):
    with start_sharded_server(nodes, tmp_path, shard_count=None) as (server, client):
        group = server.registry.backend.cluster.actor_group
        assert count_actors_by_node(nodes) == [1, 1]
        for name in "abcd":
            client.create(name).learn(EVENTS[:5])
        assert group.get_used_bytes(0) == group.get_used_bytes(1) > 0
        for name in "abcd":
            client.delete(name)
        create_model(client).learn([([f"c{index}"], [f"O{index}"]) for index in range(6 * 64)])
        assert group.get_used_bytes(0) == group.get_used_bytes(1) > 0
        assert len(group.used_bytes_by_learner) == 1


def test_recovery_listeners_run_in_order_of_stage(nodes):
    calls = []

    def create_listener(stage):
        return RecoveryListener(
            stage, lambda: calls.append(f"{stage.name} failure"), lambda: calls.append(f"{stage.name} recovery")
        )

    with closing(RayBackend(RayCluster(nodes.address, shard_count=1))) as backend:
        for stage in RecoveryStage.MODELS, RecoveryStage.HEALTH, RecoveryStage.MEMORY_BUDGET:
            backend.add_recovery_listener(create_listener(stage))
        backend.cluster.actor_group.kill_actors()
        wait_until(lambda: len(calls) == 6)
    assert calls[:3] == ["HEALTH failure", "MODELS failure", "MEMORY_BUDGET failure"]
    assert calls[3:] == ["MEMORY_BUDGET recovery", "MODELS recovery", "HEALTH recovery"]


def assert_results_match_oracle(results):
    """Assert that each classification is exactly the oracle's after the events that the result reports."""
    assert [result.revision for result in results] == sorted(result.revision for result in results)
    oracle = Oracle(EVENTS, 0.1, 0.05)
    learned_count = 0
    for result in results:
        oracle.learn(EVENTS[learned_count : result.events_seen])
        learned_count = result.events_seen
        assert set(result.outcomes) == {label for _, outcomes in EVENTS[:learned_count] for label in outcomes}
        expected_scores = oracle.scores(QUERY_CUES)
        assert_close(list(result.outcomes.values()), [expected_scores[label] for label in result.outcomes])


@pytest.mark.parametrize("failure", ["actor", "node"])
def test_failure_during_stream_loses_no_event_and_returns_no_partial_result(nodes, tmp_path, failure):
    results = []
    error_messages = []
    learning_finished = threading.Event()

    def iter_events():
        for index, event in enumerate(EVENTS):
            if index == 150:
                model.checkpoint("early")
            if index % 7 == 0:
                model.info()
            if index in (300, 600) and failure == "actor":
                threading.Timer(0.01, nodes.find_actor_processes()[index // 600][0].kill).start()
            if index == 450 and failure == "node":
                threading.Timer(0.01, nodes.kill_last_node).start()
            yield event

    def query_repeatedly():
        with lexome.connect(server.address, patience=0) as client_without_retries:
            queried_model = client_without_retries.model("m")
            while not learning_finished.wait(0.01):
                try:
                    results.append(queried_model.classify(QUERY_CUES, rule=lexome.Top(1000)))
                except lexome.UnavailableError as error:
                    error_messages.append(str(error))

    with start_sharded_server(nodes, tmp_path, shard_count=2) as (server, client), ThreadPoolExecutor() as pool:
        model = create_model(client)
        query_future = pool.submit(query_repeatedly)
        try:
            assert model.learn(iter_events()).events_seen == len(EVENTS)
        finally:
            learning_finished.set()
        query_future.result()
        assert_model_matches_oracle(model, EVENTS)
    if failure == "node":
        nodes.add_node()

    assert error_messages
    assert all("a shard was lost" in message for message in error_messages)
    assert_results_match_oracle(results)


def test_shards_restart_automatically_once_cluster_has_enough_memory(nodes, tmp_path):
    with start_sharded_server(nodes, tmp_path, shard_count=2) as (server, client):
        model = create_model(client)
        cluster = server.registry.backend.cluster
        model.learn(EVENTS[:300])
        server.mark_ready()
        first_group = cluster.actor_group
        loader = server.registry.loaders["m"]
        first_group.used_bytes_by_learner[-1] = {0: 3.6e9}  # more than the budget that one node's 4 GB provide
        nodes.kill_last_node()
        wait_until(lambda: loader.model is None)
        with (
            lexome.connect(server.address, patience=2) as other_client,
            pytest.raises(lexome.UnavailableError, match="lost"),
        ):
            other_client.model("m").classify(QUERY_CUES)
        assert cluster.actor_group is first_group
        assert not client.healthy()
        nodes.add_node()
        wait_until(client.healthy)
        assert loader.model
        assert count_actors_by_node(nodes) == [1, 1]
        assert_model_matches_oracle(model, EVENTS[:300])


def test_checkpoint_loads_with_any_shard_count(nodes, tmp_path):
    @contextmanager
    def start_server(shard_count):
        if shard_count:
            with start_sharded_server(nodes, tmp_path, shard_count) as (_, client):
                yield client
        else:
            with lexome.open(tmp_path) as client:
                yield client

    for run_index, shard_count in enumerate([2, 3, None, 1]):
        start = 200 * run_index
        with start_server(shard_count) as client:
            model = client.model("m") if run_index else create_model(client)
            if run_index:
                assert model.restore("last").events_seen == start
            model.learn(EVENTS[start : start + 200])
            assert_model_matches_oracle(model, EVENTS[: start + 200])
            model.checkpoint("last")
            model.learn(EVENTS[:1])


def test_serve_command_with_ray(nodes, tmp_path):
    with start_server_process(tmp_path, "--ray", nodes.address, "--shards", "2") as (process, address):
        with lexome.connect(address) as client:
            model = create_model(client)
            model.learn(EVENTS[:50])
            assert_model_matches_oracle(model, EVENTS[:50])
        assert count_actors_by_node(nodes) == [1, 1]
    assert process.returncode == 0
    wait_until(lambda: not any(nodes.find_actor_processes()))
    for address, expected_message in ("local", "must be a running cluster's"), ("127.0.0.1:6399", "Connection refused"):
        result = run_command("serve", "--data", tmp_path, "--ray", address)
        assert result.returncode == 1
        assert expected_message in result.stderr
