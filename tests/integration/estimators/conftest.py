import gc

import pytest
from structlog.testing import capture_logs

from lexome_server.application.server import Server
from lexome_server.application.server_config import ServerConfig
from processes import wait_until


@pytest.fixture(scope="module")
def estimator_server(tmp_path_factory):
    """A separate server, because garbage collection would delete models from the shared one during other tests."""
    with capture_logs(), Server(tmp_path_factory.mktemp("data"), ServerConfig("127.0.0.1:0")) as server:
        yield server
        # A deletion after the server has stopped would wait for the reconnect timeout.
        gc.collect()
        wait_until(lambda: not server.registry.data_directory.list_model_names())
