"""The health, reflection and metrics endpoints."""

import urllib.error
import urllib.request

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from prometheus_client.parser import text_string_to_metric_families

from lexome_server.rpc.authentication import AccessPolicy
from limited_server import READ_TOKEN, TOKEN
from oracle import parse_events
from processes import wait_until


def scrape_metrics(server, token=READ_TOKEN):
    """Return each sample's value, by its name and its label values."""
    request = urllib.request.Request(f"http://127.0.0.1:{server.metrics_port}/metrics")
    request.add_header("Authorization", f"Bearer {token}")
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        families = text_string_to_metric_families(response.read().decode())
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def scrape_accuracy(server):
    return scrape_metrics(server).get(("lexome_test_then_train_jaccard", "m"), 0)


def test_health_and_reflection_services_respond(channel):
    for service_name in "", "lexome.v1.Lexome":
        assert HealthStub(channel).Check(HealthCheckRequest(service=service_name)).status == HealthCheckResponse.SERVING
    descriptors = ProtoReflectionDescriptorDatabase(channel)
    assert "lexome.v1.Lexome" in descriptors.get_services()
    assert descriptors.FindFileContainingSymbol("lexome.v1.Lexome").package == "lexome.v1"


def test_health_is_not_serving_until_the_server_is_marked_ready(start_server):
    with start_server() as (server, client), grpc.insecure_channel(server.address) as channel:
        responses = HealthStub(channel).Watch(HealthCheckRequest())
        assert (client.healthy(), next(responses).status) == (False, HealthCheckResponse.NOT_SERVING)
        server.mark_ready()
        assert (client.healthy(), next(responses).status) == (True, HealthCheckResponse.SERVING)


def test_metrics_report_counts_and_a_drop_in_accuracy_after_concept_drift(start_server):
    with start_server(metrics="127.0.0.1:0", access_policy=AccessPolicy(TOKEN, READ_TOKEN)) as (server, client):
        model = client.create("m", eta=0.1)
        wait_until(lambda: model.learn(parse_events("a -> A", "b -> B") * 50) and scrape_accuracy(server) > 0.9)
        model.configure(eta=0, eta_d=0)
        wait_until(lambda: model.learn(parse_events("a -> B", "b -> A") * 50) and scrape_accuracy(server) < 0.5)
        event_count = model.classify(["a"]).events_seen
        metrics = scrape_metrics(server)
        assert metrics["lexome_events_learned_total", "m"] == metrics["lexome_events_seen", "m"] == event_count
        assert metrics["lexome_model_memory_bytes", "m"] == model.info().memory
        assert metrics["lexome_call_seconds_count", "OK", "Classify"] == 1
        assert metrics["lexome_checkpoint_age_seconds", "m"] > 0
        with pytest.raises(urllib.error.HTTPError, match="401"):
            scrape_metrics(server, "wrong")
