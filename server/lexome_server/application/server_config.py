"""The configuration of a server."""

from dataclasses import dataclass, field
from pathlib import Path

from lexome_server.learners.ndl.sharding.backend import Backend
from lexome_server.learners.ndl.sharding.local_backend import LocalBackend
from lexome_server.rpc.authentication import AccessPolicy
from lexome_server.runtime.checkpoint_manager import CheckpointPolicy


@dataclass(frozen=True)
class ServerConfig:
    """Everything that configures a server, except for its data directory.

    Attributes:
        listen: The public address, as HOST:PORT or unix:PATH. With None, the server is an embedded one, which
            listens only on its private socket.
        metrics: The HOST:PORT of the Prometheus endpoint, or None for no endpoint.
        access_policy: Who may call the server.
        tls: The PEM files of the certificate chain and of its private key, or None for no TLS.
        memory: The memory budget for models in bytes, or None for the default.
        checkpoint_policy: When models are saved automatically.
        backend: Where the weights are stored and updated.
    """

    listen: str | None = None
    metrics: str | None = None
    access_policy: AccessPolicy = field(default_factory=AccessPolicy)
    tls: tuple[Path, Path] | None = None
    memory: int | None = None
    checkpoint_policy: CheckpointPolicy = field(default_factory=CheckpointPolicy)
    backend: Backend = field(default_factory=LocalBackend)
