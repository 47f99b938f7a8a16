"""A real server and client in this process, on a directory that the shim traces."""

from contextlib import nullcontext
from unittest import mock

import lexome
from lexome_protos.v1 import lexome_pb2 as pb
from lexome_server.application.server import Server
from lexome_server.application.server_config import ServerConfig
from lexome_server.runtime.checkpoint_manager import CheckpointPolicy
from storage_faults.snapshots import EXPORT_KEY


class Session:
    def __init__(self, root, disk_budget=None):
        self.data_directory = root / "data"
        self.export_path = root / EXPORT_KEY
        self.import_path = root.with_name("import.h5")  # not traced: it is the client's input
        self._config = ServerConfig("127.0.0.1:0", checkpoint_policy=CheckpointPolicy(disk_budget=disk_budget))
        self._server = None
        self._client = None

    def get_client(self):
        """Return the client, after starting the server unless it is running."""
        if self._server is None:
            self._server = Server(self.data_directory, self._config)
            self._server.mark_ready()
            self._client = lexome.connect(self._server.address, patience=0)
        return self._client

    def get_model(self):
        return lexome.Model(self.get_client()._connection, "main")  # `Client.model` would add file operations

    def fix_request_id(self):
        """Return a context in which the client sends one constant request id, as its own retries do."""
        request_id = pb.RequestId(producer="fault-injection", number=1)
        return mock.patch.object(self.get_client()._connection, "acquire_request_id", lambda: nullcontext(request_id))

    def stop_server(self):
        server = self._server
        self._server = None
        if server is not None:
            self._client.close()
            server.stop()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop_server()
