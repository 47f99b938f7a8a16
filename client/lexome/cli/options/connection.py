"""The options that select a server or a data directory, and the providers that connect to it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

import lexome
from lexome.cli.options.common import ModelNameOption
from lexome.cli.options.groups import inject_options
from lexome.transport.connection import DEFAULT_TIMEOUT_SECONDS
from lexome_protos.byte_sizes import parse_byte_size
from lexome_protos.errors import InvalidInputError


def parse_size_option(text: str) -> int:
    """Convert a size such as "16GB" to bytes. Raise a usage error if it is invalid."""
    try:
        return parse_byte_size(text, "SIZE")
    except InvalidInputError as error:
        raise typer.BadParameter(str(error)) from None


def load_token(token_path: Path | None, variable_name: str, allow_empty: bool = False) -> str | None:
    """Return the token in `token_path`, or else in the environment variable, or None if there is neither.

    No flag takes a token directly, because other users can read a command line.

    Raises:
        InvalidInputError: The file is unreadable or empty, or the variable is set but empty without `allow_empty`.
    """
    try:
        token = os.environ.get(variable_name) if token_path is None else token_path.read_text(errors="replace")
    except OSError as error:
        raise InvalidInputError(f"cannot read {token_path}: {error.strerror}") from None
    if token is None:
        return None
    if token.strip():
        return token.strip()
    if token_path is not None:
        raise InvalidInputError(f"{token_path} contains no token")
    if not allow_empty:
        raise InvalidInputError(f"{variable_name} is set but empty; set it to a token, or unset it")
    return None


def _declare_option(flag: str, help_text: str, **keywords: Any) -> Any:
    return typer.Option(flag, help=help_text, rich_help_panel="Connection", show_default=False, **keywords)


ServerOption = Annotated[
    str | None, _declare_option("--server", "The address of a server, as HOST:PORT. Default: LEXOME_SERVER.")
]
DataDirectoryOption = Annotated[
    Path | None, _declare_option("--data", "A data directory. Default: LEXOME_DATA, or the user's data directory.")
]
MemoryOption = Annotated[
    int | None,
    typer.Option(
        "--memory",
        envvar="LEXOME_MEMORY",
        parser=parse_size_option,
        metavar="SIZE",
        rich_help_panel="Budgets",
        help="The memory budget, such as 16GB, if this command starts a server. Default: most of the machine's memory.",
    ),
]


@dataclass
class ConnectionOptions:
    """The connection flags of a client command. Construction raises InvalidInputError if they conflict."""

    server: ServerOption = None
    data_directory: DataDirectoryOption = None
    token_path: Annotated[
        Path | None,
        _declare_option(
            "--token-file", "A file with the server's token, instead of LEXOME_TOKEN.", envvar="LEXOME_TOKEN_FILE"
        ),
    ] = None
    use_tls: Annotated[bool, _declare_option("--tls", "Use TLS.", envvar="LEXOME_TLS")] = False
    tls_ca_path: Annotated[
        Path | None,
        _declare_option("--tls-ca", "Use TLS, and trust the certificates in this PEM file.", envvar="LEXOME_TLS_CA"),
    ] = None
    # Not LEXOME_INSECURE, which would also disable authentication in a server that is started from the same shell.
    insecure: Annotated[
        bool,
        _declare_option(
            "--insecure",
            "Allow sending the token to another machine without TLS.",
            envvar="LEXOME_ALLOW_CLEARTEXT_TOKEN",
        ),
    ] = False
    timeout_seconds: Annotated[
        float,
        _declare_option(
            "--timeout",
            f"Fail after this many seconds without progress. Default: {DEFAULT_TIMEOUT_SECONDS:g}.",
            envvar="LEXOME_TIMEOUT",
            metavar="SECONDS",
        ),
    ] = DEFAULT_TIMEOUT_SECONDS
    memory_bytes: MemoryOption = None

    def __post_init__(self) -> None:
        if not self.server and not self.data_directory:  # either flag overrides both variables
            self.server = os.environ.get("LEXOME_SERVER")
            data_variable = os.environ.get("LEXOME_DATA")
            self.data_directory = Path(data_variable) if data_variable else None
        if self.server and self.data_directory:
            raise InvalidInputError("specify --server or --data (or LEXOME_SERVER or LEXOME_DATA), not both")

    def create_client(self) -> lexome.Client:
        """Connect to the server, or else open the data directory, which may start an embedded server."""
        if not self.server:
            return lexome.open(self.data_directory, memory=self.memory_bytes, timeout=self.timeout_seconds)
        return lexome.connect(
            self.server,
            load_token(self.token_path, "LEXOME_TOKEN", allow_empty=self.insecure),
            tls=self.tls_ca_path or self.use_tls,
            insecure=self.insecure,
            timeout=self.timeout_seconds,
        )


@inject_options(connection_options=ConnectionOptions)
def open_client(connection_options: ConnectionOptions) -> lexome.Client:
    return connection_options.create_client()


@inject_options(connection_options=ConnectionOptions)
@contextmanager
def open_model(connection_options: ConnectionOptions, model_name: ModelNameOption) -> Iterator[lexome.Model]:
    with connection_options.create_client() as client:
        yield client.model(model_name)
