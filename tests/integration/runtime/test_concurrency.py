"""Concurrent learning, queries and checkpoints."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import xarray

import lexome
from lexome_server.learners.ndl.tuning import Tuning
from lexome_server.numerics import blas
from oracle import Oracle, assert_close, generate_random_events, parse_events

pytestmark = pytest.mark.backend

QUERY_CUES = ["c0", "c3", "c17"]


def assert_results_match_oracle(events, typed_results):
    """Check each (score type, classification) against the oracle after `classification.events_seen` events."""
    oracle = Oracle(events, 0.1, 0.05)
    learned_count = 0
    known_outcomes = set()
    for score_type, result in sorted(typed_results, key=lambda typed_result: typed_result[1].events_seen):
        new_events = events[learned_count : result.events_seen]
        oracle.learn(new_events)
        learned_count = result.events_seen
        known_outcomes.update(*(outcomes for _, outcomes in new_events))
        expected_scores = oracle.scores(QUERY_CUES, score_type)
        assert set(result.outcomes) == known_outcomes
        assert_close(list(result.outcomes.values()), [expected_scores[label] for label in result.outcomes])


@pytest.mark.parametrize("min_outcomes_for_v", [0, 10**6], ids=["with V", "without V"])
def test_every_query_matches_the_oracle_at_its_event_count(
    start_server, create_backend, monkeypatch, min_outcomes_for_v
):
    def add_product_slowly(*arguments, add_product=blas.add_product):
        add_product(*arguments)
        time.sleep(0.002)

    monkeypatch.setattr(blas, "add_product", add_product_slowly)  # so that many queries fall within low-rank updates
    generator = np.random.default_rng(7)
    events = generate_random_events(generator, 700, 30, 400)
    typed_results = []
    maintenance_flags = []
    finished = threading.Event()
    tuning = Tuning(
        panel_width=64, max_update_rank=48, max_interleaved_batch_size=8, min_outcomes_for_v=min_outcomes_for_v
    )
    with start_server(backend=create_backend(tuning)) as (server, client), ThreadPoolExecutor() as executor:
        model = client.create("busy", eta=0.1, eta_d=0.05, dtype="float64")
        learner = server.registry.loaders["busy"].model.state.learner

        def query_until_finished(score_type, input_count):
            results = []
            while not finished.is_set():
                maintenance_flags.append(learner.needs_maintenance)
                results += model.classify_many([QUERY_CUES] * input_count, scores=score_type, rule=lexome.Top(1000))
            revisions = [result.revision for result in results]
            assert revisions == sorted(revisions)
            typed_results.extend((score_type, result) for result in results)

        queries = [("prediction", 1), ("prediction", 10), ("activation", 1)]
        readers = [executor.submit(query_until_finished, *query) for query in queries]
        try:
            for indices in np.split(np.arange(700), np.sort(generator.integers(0, 700, 150))):
                receipt = model.learn([events[index] for index in indices])
                assert model.classify(QUERY_CUES).events_seen == receipt.events_seen
        finally:
            finished.set()
        for reader in readers:
            reader.result()
        assert ("V" in learner.get_matrix_names()) == (min_outcomes_for_v == 0)
    assert sum(maintenance_flags) > 10
    assert_results_match_oracle(events, typed_results)


def test_checkpoints_are_consistent_during_four_concurrent_streams(server, create_model):
    model = create_model(eta=0.01)
    barrier = threading.Barrier(5)

    def generate_events(stream_index):
        for event_index in range(250):
            if event_index in (50, 150):
                barrier.wait(30)
            time.sleep(0.0003)
            yield [f"c{stream_index}"], [f"O{stream_index}"]

    checkpoints = []
    with ThreadPoolExecutor(4) as executor:
        streams = [executor.submit(model.learn, generate_events(index)) for index in range(4)]
        for name in "x", "y":
            barrier.wait(30)
            checkpoints.append(model.checkpoint(name))
    assert [stream.result().learned for stream in streams] == [250] * 4
    assert_close(np.diag(model.weights()), [0.918941] * 4, 1e-6)
    for checkpoint in checkpoints:
        with xarray.open_dataarray(server.registry.data_directory.path / checkpoint.path) as weights:
            event_counts = np.log(1 - np.diag(weights)) / np.log(0.99)
        assert_close(event_counts, event_counts.round(), 1e-6)
        assert event_counts.round().sum() == checkpoint.events_seen > 0


def learn_across_change(model, change_model):
    """Call `change_model` between two events of one stream, once the first event is learned."""

    def generate_events():
        yield from parse_events("a -> A")
        while model.info().events_seen == 0:
            pass
        change_model()
        yield from parse_events("b -> B")

    model.learn(generate_events())


def test_restore_ends_open_streams(create_model):
    model = create_model()
    model.checkpoint("empty")
    with pytest.raises(lexome.AbortedError):
        learn_across_change(model, lambda: model.restore("empty"))
    assert model.info().events_seen == 0


def test_delete_ends_open_streams(client, create_model):
    model = create_model()
    with pytest.raises(lexome.NotFoundError):
        learn_across_change(model, lambda: client.delete(model.name))
    assert model.name not in client.models()
