"""Fixtures that provide real servers and clients, on the backend that `--backend` selects."""

import itertools
from contextlib import closing, contextmanager

import grpc
import pytest
from hypothesis import settings as hypothesis_settings

import lexome
from lexome_protos.v1.lexome_pb2_grpc import LexomeStub
from lexome_server.application.server import Server
from lexome_server.application.server_config import ServerConfig
from lexome_server.backends import factory
from lexome_server.learners.ndl.sharding.local_backend import LocalBackend
from lexome_server.learners.ndl.tuning import Tuning
from ray_nodes import NOT_ISOLATED_REASON, LocalRayNodes, is_network_isolated

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")

# With this tuning, even a small model has several panels and uses low-rank updates.
NARROW_PANEL_TUNING = Tuning(panel_width=64, min_outcomes_for_low_rank=0, max_commit_size=256, max_deferred_entries=0)

_model_numbers = itertools.count()


def pytest_addoption(parser):
    parser.addoption(
        "--backend", choices=["local", "torch", "cuda", "ray"], default="local", help="the backend under test"
    )


def pytest_collection_modifyitems(config, items):
    if config.option.backend == "ray" and not is_network_isolated():
        for item in items:
            item.add_marker(pytest.mark.skip(NOT_ISOLATED_REASON))


@pytest.fixture(scope="session")
def create_backend(pytestconfig):
    """A function that creates the backend under test, with an optional `Tuning`.

    Except for the local backend, the tuning defaults to NARROW_PANEL_TUNING.
    """
    backend_name = pytestconfig.option.backend
    if backend_name == "local":
        yield LocalBackend
    elif backend_name == "ray":
        from lexome_server.backends.ray.backend import RayBackend
        from lexome_server.backends.ray.cluster import RayCluster

        with LocalRayNodes() as nodes, closing(RayCluster(nodes.address, shard_count=3)) as cluster:
            yield lambda tuning=NARROW_PANEL_TUNING: RayBackend(cluster, tuning)
    else:

        def create_torch_backend(tuning=NARROW_PANEL_TUNING):
            backend = factory.create_backend("cpu" if backend_name == "torch" else backend_name)
            backend.tuning = tuning
            return backend

        yield create_torch_backend


@pytest.fixture(scope="session")
def server(tmp_path_factory, create_backend):
    """An in-process server on loopback that all tests share."""
    with Server(tmp_path_factory.mktemp("data"), ServerConfig("127.0.0.1:0", backend=create_backend())) as server:
        server.mark_ready()
        yield server


@pytest.fixture(scope="session")
def client(server):
    with lexome.connect(server.address) as client:
        yield client


@pytest.fixture(scope="session")
def channel(server):
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield channel


@pytest.fixture(scope="session")
def stub(channel):
    return LexomeStub(channel)


@pytest.fixture(scope="session")
def create_model(client):
    """A function that creates a model on the shared server, by default in float64 with eta and eta_d at 0.1."""

    def create_model(**settings):
        defaults = {"eta_d": 0.1, "dtype": "float64"}
        if "alpha" not in settings:
            defaults["eta"] = 0.1
        return client.create(f"model-{next(_model_numbers)}", **defaults | settings)

    return create_model


@pytest.fixture
def start_server(tmp_path, create_backend):
    """A context manager that runs a separate in-process server, and yields it and a client.

    It takes a data directory, which defaults to the same one throughout a test, and fields of `ServerConfig`.
    """

    @contextmanager
    def start_server(data_directory=tmp_path / "data", **config_fields):
        default_fields = {"listen": "127.0.0.1:0", "backend": create_backend()}
        config = ServerConfig(**default_fields | config_fields)
        with Server(data_directory, config) as server, lexome.open(data_directory, patience=0) as client:
            yield server, client

    return start_server
