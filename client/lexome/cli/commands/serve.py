"""The commands that run a server and check its health."""

from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

import lexome
from lexome.cli.commands.models import print_model_errors
from lexome.cli.options.connection import ConnectionOptions, MemoryOption, load_token, parse_size_option
from lexome.cli.options.groups import inject_options
from lexome.client import DEFAULT_ADDRESS, get_default_data_directory
from lexome.transport.embedded_server import find_public_server
from lexome_protos.errors import InvalidInputError, LexomeError, UnavailableError


def _declare_option(help_panel: str, flag: str, help_text: str, **keywords: Any) -> Any:
    """Return a typer option with an environment variable: `--tls-key`, for example, has LEXOME_TLS_KEY."""
    variable_name = "LEXOME_" + flag.removeprefix("--").replace("-", "_").upper()
    return typer.Option(flag, envvar=variable_name, help=help_text, rich_help_panel=help_panel, **keywords)


@dataclass
class _AccessOptions:
    token_path: Annotated[
        Path | None,
        _declare_option("Access", "--token-file", "A file with the read-write token, instead of LEXOME_TOKEN."),
    ] = None
    read_token_path: Annotated[
        Path | None,
        _declare_option(
            "Access", "--read-token-file", "A file with the read-only token, instead of LEXOME_READ_TOKEN."
        ),
    ] = None
    tls_certificate_path: Annotated[
        Path | None, _declare_option("Access", "--tls-cert", "A PEM file with the certificate chain.")
    ] = None
    tls_key_path: Annotated[
        Path | None, _declare_option("Access", "--tls-key", "A PEM file with the certificate's private key.")
    ] = None
    insecure: Annotated[
        bool, _declare_option("Access", "--insecure", "Without a token, admit every user on any address.")
    ] = False

    def get_tls_paths(self) -> tuple[Path, Path] | None:
        """Return the certificate and key files, or None for no TLS. Raise InvalidInputError if only one is set."""
        if self.tls_certificate_path and self.tls_key_path:
            return self.tls_certificate_path, self.tls_key_path
        if self.tls_certificate_path or self.tls_key_path:
            raise InvalidInputError("specify both --tls-cert and --tls-key")
        return None


@dataclass
class _BackendOptions:
    device_name: Annotated[
        str | None, _declare_option("Backend", "--device", "Store W and D on a PyTorch device: cuda, cuda:N or cpu.")
    ] = None
    ray_address: Annotated[
        str | None,
        _declare_option(
            "Backend", "--ray", "Store W and D on the Ray cluster at HOST:PORT or auto.", metavar="ADDRESS"
        ),
    ] = None
    shard_count: Annotated[
        int | None,
        _declare_option("Backend", "--shards", "The number of Ray actors. Default: one per node.", min=1, max=1024),
    ] = None


@dataclass
class _BudgetOptions:
    memory_bytes: MemoryOption = None
    disk_bytes: Annotated[
        int | None,
        _declare_option(
            "Budgets",
            "--disk-budget",
            "The disk space for automatic checkpoints. Default: half of the available space.",
            parser=parse_size_option,
            metavar="SIZE",
        ),
    ] = None
    checkpoint_interval_seconds: Annotated[
        float | None,
        _declare_option(
            "Budgets",
            "--checkpoint-every",
            "The seconds of learning between automatic checkpoints. Default: derived from their duration.",
            min=0,
        ),
    ] = None


@inject_options(access=_AccessOptions, backend_options=_BackendOptions, budgets=_BudgetOptions)
def run_server(
    access: _AccessOptions,
    backend_options: _BackendOptions,
    budgets: _BudgetOptions,
    data_directory: Annotated[
        Path | None, _declare_option("Location", "--data", "The data directory. Default: the user's data directory.")
    ] = None,
    listen_address: Annotated[
        str, _declare_option("Location", "--listen", "The gRPC address, as HOST:PORT or unix:PATH.")
    ] = DEFAULT_ADDRESS,
    metrics_address: Annotated[
        str | None, _declare_option("Location", "--metrics", "The address of the Prometheus endpoint, as HOST:PORT.")
    ] = None,
) -> None:
    """Run a server until it is stopped."""
    # The server's modules are slow to import, and no other command needs them.
    from lexome_server.application import process
    from lexome_server.application.server_config import ServerConfig
    from lexome_server.backends import factory
    from lexome_server.rpc.authentication import AccessPolicy
    from lexome_server.runtime.checkpoint_manager import CheckpointPolicy

    tls_paths = access.get_tls_paths()
    access_policy = AccessPolicy(
        token=load_token(access.token_path, "LEXOME_TOKEN", allow_empty=access.insecure),
        read_token=load_token(access.read_token_path, "LEXOME_READ_TOKEN", allow_empty=access.insecure),
        insecure=access.insecure,
    )
    try:
        backend = factory.create_backend(
            device_name=backend_options.device_name,
            ray_address=backend_options.ray_address,
            shard_count=backend_options.shard_count,
            memory_bytes=budgets.memory_bytes,
        )
        with closing(backend):
            config = ServerConfig(
                listen=listen_address or DEFAULT_ADDRESS,
                metrics=metrics_address,
                access_policy=access_policy,
                tls=tls_paths,
                memory=budgets.memory_bytes,
                checkpoint_policy=CheckpointPolicy(budgets.checkpoint_interval_seconds, budgets.disk_bytes),
                backend=backend,
            )
            process.run_server((data_directory or get_default_data_directory()).expanduser().absolute(), config)
    except OSError as error:
        raise UnavailableError(f"cannot run the server: {error}") from None


@inject_options(connection_options=ConnectionOptions)
def check_health(connection_options: ConnectionOptions) -> None:
    """Print whether a server is serving, and exit with status 1 if not. Model errors go to standard error."""
    is_healthy = False
    client = _connect_to_running_server(connection_options)
    if client is not None:
        with client:
            is_healthy = client.healthy()
            if is_healthy:
                with suppress(LexomeError):  # unlike the health check, listing models may need a token
                    print_model_errors(client.models())
    print("SERVING" if is_healthy else "NOT_SERVING")
    raise typer.Exit(0 if is_healthy else 1)


def _connect_to_running_server(options: ConnectionOptions) -> lexome.Client | None:
    """Return a client, or None if no `lexome serve` holds the data directory. No embedded server is started."""
    if options.server:
        return options.create_client()
    endpoint = find_public_server(options.data_directory or get_default_data_directory())
    if endpoint is None:
        return None
    return lexome.connect(endpoint.socket, endpoint.token, timeout=options.timeout_seconds, patience=0)
