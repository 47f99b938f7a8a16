"""Expected-rank tables: their values, their cache, and the timeout and cancellation of their builds."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import lexome
from lexome import ExpectedRank
from lexome_protos import rules
from lexome_protos.v1 import lexome_pb2 as pb
from lexome_server.inference import expected_ranks
from oracle import Oracle, assert_close, generate_random_events, parse_events
from processes import wait_until
from trained_models import train_query_model

pytestmark = pytest.mark.backend

PERIODIC_EVENTS = [([f"cue{index % 7}", f"cue{index % 5 + 7}"], [f"outcome{index % 3}"]) for index in range(30)]
CHUNK_DELAY_SECONDS = 0.05
CLIENT_TIMEOUT_SECONDS = 2


@pytest.fixture(scope="module")
def trained(create_model):
    return train_query_model(create_model)


@pytest.mark.parametrize("uniform", [False, True])
def test_table_is_mean_over_all_possible_inputs(create_model, uniform):
    events = parse_events("a -> A", "a -> A", "a b -> A B", "c -> C")
    oracle = Oracle(events).learn(events)
    model = create_model()
    model.learn(events)
    frequencies = {"a": 3, "b": 1, "c": 1}
    cue_pairs = list(itertools.permutations(frequencies, 2))
    pair_weights = [
        1 if uniform else frequencies[first] * frequencies[second] / (5 - frequencies[first])
        for first, second in cue_pairs
    ]
    sorted_scores = np.array([sorted(oracle.scores(pair).values(), reverse=True)[:2] for pair in cue_pairs])
    expected_mean = np.average(sorted_scores, axis=0, weights=pair_weights)
    expected_error = np.sqrt(np.average((sorted_scores - expected_mean) ** 2, axis=0, weights=pair_weights) / 20_000)
    table = model.expected_ranks(2, rule=ExpectedRank(samples=20_000, uniform=uniform))
    assert (np.abs(table.mean - expected_mean) < 4 * expected_error).all()
    np.testing.assert_allclose(table.standard_error, expected_error, rtol=0.05)


@pytest.mark.parametrize("literal", [False, True])
def test_accepted_outcomes_follow_from_table(trained, literal):
    model, oracle, events = trained
    rule = ExpectedRank(literal=literal)
    expected_depth = len(oracle.outcomes) if literal else max(len(outcomes) for _, outcomes in events)
    accepted_counts = set()
    for cues, _ in events[-40:]:
        table = model.expected_ranks(len(cues), rule=rule)
        assert len(table.mean) == expected_depth
        sorted_scores = sorted(oracle.scores(cues).items(), key=lambda item: -item[1])
        margins = np.array([score for _, score in sorted_scores[:expected_depth]]) - table.mean
        expected_count = (margins > 0).sum() if literal else np.r_[0, margins.cumsum()].argmax()
        result = model.classify([*cues, "unknown"], rule=rule)
        assert list(result.outcomes) == [label for label, _ in sorted_scores[:expected_count]]
        assert result.table_revision == table.revision
        accepted_counts.add(expected_count)
    assert len(accepted_counts) > 1


def test_accepted_outcomes_do_not_depend_on_scale_of_cue_values(trained):
    for cues, _ in trained.events[-10:]:
        results = [trained.model.classify(dict.fromkeys(cues, value), rule=ExpectedRank()) for value in (0.5, 1, 2)]
        assert results[0].outcomes.keys() == results[1].outcomes.keys() == results[2].outcomes.keys()


def test_only_possible_input_does_not_exceed_its_table_by_rounding(create_model):
    model = create_model(dtype="float32")
    model.learn(parse_events("a b c -> A B") * 7)
    assert model.classify(["c", "a", "b"], rule=ExpectedRank()).outcomes == {}


def test_tables_are_seeded_reused_and_rebuilt(create_model):
    events = generate_random_events(np.random.default_rng(6), 1000, 20, 20)
    model = create_model(eta=0.01, eta_d=0.01)
    identical_model = create_model(eta=0.01, eta_d=0.01)
    model.learn(events)
    identical_model.learn(events)
    table = model.expected_ranks(3)
    assert_close(identical_model.expected_ranks(3).mean, table.mean)
    assert model.expected_ranks(3, rule=ExpectedRank(seed=1)).mean != table.mean
    assert model.expected_ranks(3, scores="activation").mean != table.mean
    model.learn(events[:5])
    assert model.expected_ranks(3) == table
    model.learn(events[:100])
    assert model.expected_ranks(3).events_seen == 1105


def test_kalman_prior_variance_does_not_shorten_reuse_of_tables(create_model):
    model = create_model(d_rule="kalman", eta=0.01, eta_d=1)
    model.learn(PERIODIC_EVENTS * 20)
    revision = model.expected_ranks(2).revision
    model.learn(PERIODIC_EVENTS[:10])
    assert model.expected_ranks(2).revision == revision
    model.learn(PERIODIC_EVENTS[:10])
    assert model.expected_ranks(2).revision > revision


def test_tables_of_all_models_share_one_size_limit(create_model, monkeypatch):
    monkeypatch.setattr(expected_ranks, "_MAX_CACHED_RANK_COUNT", 7)
    for model in create_model(), create_model():
        model.learn(PERIODIC_EVENTS)
        for cue_count in 1, 2:
            assert len(model.expected_ranks(cue_count, rule=ExpectedRank(literal=True)).mean) == 3
    assert 0 < sum(cache._rank_count for cache in expected_ranks._caches_with_shared_limit) <= 7


class SlowTableBuilds:
    """Makes each sampled input a chunk of its own, which is delayed until `finish` is set."""

    def __init__(self, monkeypatch):
        self.finish = threading.Event()
        self.chunk_count = 0
        sample_cues = expected_ranks.sample_cues

        def sample_cues_slowly(*arguments):
            self.chunk_count += 1
            self.finish.wait(CHUNK_DELAY_SECONDS)
            return sample_cues(*arguments)

        monkeypatch.setattr(expected_ranks, "sample_cues", sample_cues_slowly)
        monkeypatch.setattr(expected_ranks, "_MAX_CUES_PER_CHUNK", 1)


@pytest.fixture
def small_model(create_model):
    """A model whose kernels are loaded, so that no test's timeout covers their compilation."""
    model = create_model()
    model.learn(PERIODIC_EVENTS)
    model.evaluate(PERIODIC_EVENTS, rule=ExpectedRank(samples=2))
    model.classify(["cue1"], rule=ExpectedRank(samples=2))
    return model


@pytest.fixture
def slow_builds(small_model, monkeypatch):
    builds = SlowTableBuilds(monkeypatch)
    yield builds
    builds.finish.set()


@pytest.mark.parametrize(
    "query",
    [
        lambda model: model.evaluate(PERIODIC_EVENTS[:1], rule=ExpectedRank(samples=1001)),
        lambda model: model.classify(["cue1"], rule=ExpectedRank(samples=1000)),
        lambda model: model.expected_ranks(1, rule=ExpectedRank(samples=1001)),
    ],
    ids=["evaluate", "classify under the read lock", "expected_ranks on the writer"],
)
def test_build_that_outlasts_client_timeout_completes(server, small_model, slow_builds, query):
    with lexome.connect(server.address, timeout=CLIENT_TIMEOUT_SECONDS) as client, ThreadPoolExecutor(1) as executor:
        future = executor.submit(query, client.model(small_model.name))
        wait_until(lambda: slow_builds.chunk_count)
        time.sleep(1.5 * CLIENT_TIMEOUT_SECONDS)
        assert not future.done()
        slow_builds.finish.set()
        assert future.result(60).events_seen == len(PERIODIC_EVENTS)


def build_classify_request(model, sample_count):
    return pb.ClassifyRequest(model=model.name, cues=["cue1"], rule=rules.to_message(ExpectedRank(sample_count)))


def assert_builds_stop_early(server, model, slow_builds):
    """Wait until no call uses `model`, which must happen before any table of 1,000 samples is complete."""
    wait_until(lambda: not server.registry.loaders[model.name].reservation.pin_count)
    assert 0 < slow_builds.chunk_count < 1000


def test_builds_stop_when_grpc_deadlines_pass(server, stub, small_model, slow_builds):
    requests = [build_classify_request(small_model, sample_count) for sample_count in range(1000, 1008)]
    calls = [stub.Classify.future(request, timeout=CLIENT_TIMEOUT_SECONDS) for request in requests]
    assert {call.code() for call in calls} == {grpc.StatusCode.DEADLINE_EXCEEDED}
    assert_builds_stop_early(server, small_model, slow_builds)


@pytest.mark.parametrize("sample_count", [1000, 1001], ids=["under the read lock", "on the writer"])
def test_build_stops_when_caller_cancels(server, stub, small_model, slow_builds, sample_count):
    call = stub.Classify.future(build_classify_request(small_model, sample_count))
    wait_until(lambda: slow_builds.chunk_count)
    call.cancel()
    assert_builds_stop_early(server, small_model, slow_builds)
