"""The accuracy gauge, counters and model statuses, as an operator sees them."""

import http.client
from contextlib import closing

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import lexome
from lexome_server.learners.ndl.deferred_events import DeferredEventBuffer
from lexome_server.learners.ndl.sharding.local_backend import LocalBackend
from lexome_server.runtime import model_metrics
from lexome_server.storage import checkpoint_file
from processes import run_command

METRICS_ADDRESS = "127.0.0.1:0"


def scrape_metrics(server):
    """Return the samples, keyed by their name and their label values in the order of the label names."""
    with closing(http.client.HTTPConnection("127.0.0.1", server.metrics_port)) as connection:
        connection.request("GET", "/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def generate_events(event_count):
    """Return events with a predictive cue and a noise cue. More outcomes than cues make the learner defer them."""
    generator = np.random.default_rng(0)
    return [
        ({f"cue{topic}": 1, f"noise{noise}": 0.5}, [f"topic{topic}", f"rare{rare}"])
        for topic, noise, rare in generator.integers([20, 10, 300], size=(event_count, 3)).tolist()
    ]


@pytest.fixture
def unlimited_sampling(monkeypatch):
    """Make the choice of samples independent of the host's speed."""
    monkeypatch.setattr(model_metrics, "_TIME_FRACTION", 1e9)


@pytest.mark.parametrize("settings", [{"eta_d": 0}, {"eta_d": 0.05}, {"kind": "srn", "hidden": [4]}])
def test_accuracy_gauge_equals_test_then_train_accuracy_of_the_sample(start_server, unlimited_sampling, settings):
    events = generate_events(120)
    with start_server(metrics=METRICS_ADDRESS) as (server, client):
        client.create("m", eta=0.3, dtype="float64", **settings).learn(events)
        reference = client.create("reference", eta=0.3, dtype="float64", **settings)
        rows = reference.evaluate(events, learn=True, rule=lexome.Cutoff(), per_event=True).rows
        expected_jaccard = rows["jaccard"][-64:].mean()
        assert scrape_metrics(server)["lexome_test_then_train_jaccard", "m"] == pytest.approx(expected_jaccard)


@pytest.mark.parametrize("time_fraction", [1e-9, 1e9])
def test_sampling_keeps_learning_deferred_and_tracks_a_bulk_run(start_server, monkeypatch, time_fraction):
    monkeypatch.setattr(model_metrics, "_TIME_FRACTION", time_fraction)
    monkeypatch.setattr(model_metrics, "_MAX_CREDIT_SECONDS", 0)
    deferred_event_counts = []

    def record_deferred_batch(buffer, staged_batch, append_batch=DeferredEventBuffer.append_batch):
        deferred_event_counts.append(staged_batch.event_count)
        append_batch(buffer, staged_batch)

    monkeypatch.setattr(DeferredEventBuffer, "append_batch", record_deferred_batch)
    events = generate_events(6000)
    with start_server(metrics=METRICS_ADDRESS, backend=LocalBackend()) as (server, client):
        model = client.create("m", eta=0.05, eta_d=0, dtype="float64")
        model.learn(events)
        assert sum(deferred_event_counts) == len(events)
        reference = client.create("reference", eta=0.05, eta_d=0, dtype="float64")
        expected_jaccard = reference.evaluate(events, learn=True, rule=lexome.Cutoff()).jaccard
        jaccard = scrape_metrics(server)["lexome_test_then_train_jaccard", "m"]
        assert jaccard == pytest.approx(expected_jaccard, abs=0.04)
        np.testing.assert_allclose(model.weights(), reference.weights(), atol=1e-12)


def test_counters_start_at_zero(start_server):
    with start_server(metrics=METRICS_ADDRESS) as (server, client):
        client.create("m")
        metrics = scrape_metrics(server)
    assert metrics["lexome_events_learned_total", "m"] == 0
    assert metrics["lexome_call_seconds_count", "OK", "Classify"] == 0
    for operation in "load", "save", "learn":
        assert metrics["lexome_model_failures_total", "m", operation] == 0
    assert (metrics["lexome_models", "loaded"], metrics["lexome_models", "damaged"]) == (1, 0)


def test_damaged_model_is_reported_while_the_server_keeps_serving(start_server, tmp_path):
    with start_server() as (_, client):
        client.create("damaged")
        client.create("intact")
    for path in (tmp_path / "data/models/damaged").glob("history-*/*.h5"):
        path.unlink()
        path.write_bytes(b"not a checkpoint")
    with start_server(metrics=METRICS_ADDRESS) as (server, _):
        server.registry.load_all(lambda: False)
        server.mark_ready()
        metrics = scrape_metrics(server)
        health = run_command("health", "--server", server.address)
        names = run_command("models", "--server", server.address)
        statuses = run_command("models", "--status", "--server", server.address)
    assert metrics["lexome_models", "damaged"] == metrics["lexome_model_error", "damaged", "damaged"] == 1
    assert metrics["lexome_model_failures_total", "damaged", "load"] == 1
    assert (health.returncode, health.stdout) == (0, "SERVING\n")
    assert names.stdout.split() == ["damaged", "intact"]
    for result in health, names:
        assert result.stderr.startswith("model 'damaged' is damaged: ")
        assert "intact" not in result.stderr
    rows = [line.split()[:2] for line in statuses.stdout.splitlines()]
    assert rows == [["damaged", "damaged"], ["intact", "loaded"]]


def test_failed_save_and_memory_limit_are_reported(start_server, monkeypatch):
    def fail_write(*_):
        raise OSError("the disk failed")

    with start_server(metrics=METRICS_ADDRESS, memory=20 * 10**6) as (server, client):
        with pytest.raises(lexome.ExhaustedError):
            client.create("large", eta=1e-5).learn([(map(str, range(5000)), map(str, range(5000)))])
        model = client.create("unsaved")
        model.learn(generate_events(1))
        with monkeypatch.context() as patch, pytest.raises(lexome.LexomeError):
            patch.setattr(checkpoint_file, "write_checkpoint", fail_write)
            model.checkpoint("x")
        metrics = scrape_metrics(server)
        model.checkpoint("x")
        assert ("lexome_model_error", "unsaved", "failed") not in scrape_metrics(server)
    assert metrics["lexome_model_error", "large", "exhausted"] == 1
    assert metrics["lexome_model_failures_total", "large", "learn"] == 1
    assert metrics["lexome_model_error", "unsaved", "failed"] == 1
    assert metrics["lexome_model_failures_total", "unsaved", "save"] == 1
