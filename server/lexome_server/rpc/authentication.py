"""Authentication and authorisation of gRPC calls and metrics scrapes, by token or by operating-system user."""

import hmac
import secrets
from dataclasses import dataclass, field
from functools import lru_cache
from urllib.parse import unquote

import grpc

from lexome_protos.addresses import is_loopback_host
from lexome_protos.authorization import build_authorization_header
from lexome_protos.errors import InvalidInputError, PermissionDeniedError, UnauthenticatedError
from lexome_server.rpc.socket_owner import Endpoint, create_socket_owner_lookup, normalize_endpoint

_MIN_TOKEN_LENGTH = 16
_MAX_PORT = 65535


@dataclass(frozen=True)
class AccessPolicy:
    """Which clients may use the server, and which of them may change models.

    Attributes:
        token: The read-write token, or None.
        read_token: The read-only token, or None.
        insecure: Whether a server without tokens admits every user, and may listen on any address.
        local_token: A read-write token for commands on the server's machine, which read it from the server lock file.
    """

    token: str | None = field(default=None, repr=False)
    read_token: str | None = field(default=None, repr=False)
    insecure: bool = False
    local_token: str = field(default_factory=secrets.token_urlsafe, repr=False)

    def __post_init__(self) -> None:
        for token in (self.token, self.read_token):
            if token is None:
                continue
            build_authorization_header(token)  # validates the characters
            if len(token) < _MIN_TOKEN_LENGTH:
                raise InvalidInputError(f"a token must have at least {_MIN_TOKEN_LENGTH} characters")
        if self.token and self.token == self.read_token:
            raise InvalidInputError("the read-only token must differ from the read-write token")

    @property
    def has_tokens(self) -> bool:
        return bool(self.token or self.read_token)

    @property
    def is_owner_only(self) -> bool:
        """Whether only the server's own user is admitted."""
        return not (self.has_tokens or self.insecure)

    def is_read_only(self, header: str) -> bool:
        """Return whether a request's Authorization `header` holds the read-only token."""
        return _matches_token(header, self.read_token)

    def check_token(self, header: str, is_writing: bool) -> None:
        """Check that a request's Authorization `header` permits it. Without tokens, any header does.

        Raises:
            UnauthenticatedError: The token is missing or wrong.
            PermissionDeniedError: `is_writing` is true and the token is read-only.
        """
        if not self.has_tokens or _matches_token(header, self.token) or _matches_token(header, self.local_token):
            return
        if not self.is_read_only(header):
            raise UnauthenticatedError("the token is wrong" if header else "this server requires a token")
        if is_writing:
            raise PermissionDeniedError("the token is read-only")

    def validate_listen_address(self, address: str) -> None:
        """Raise InvalidInputError if `address` is malformed, or would unintentionally admit other machines."""
        if address.startswith("unix:"):
            return
        host, _ = split_address(address)
        if self.is_owner_only and not is_loopback_host(host):
            raise InvalidInputError(
                f"anyone who can connect to {address} could use the server; "
                "set LEXOME_TOKEN, or specify --insecure to allow that"
            )


class Authenticator:
    """Admits a request by its token, or, on a server without tokens, by the user who owns the client's socket."""

    def __init__(self, access: AccessPolicy) -> None:
        self.access = access
        self._owner_lookup = create_socket_owner_lookup() if access.is_owner_only else None
        # gRPC does not report which address a client connected to, but there is only one for each IP version.
        self._grpc_endpoints_by_ip_version: dict[int, Endpoint] = {}

    def add_grpc_address(self, address: str) -> None:
        """Register a HOST:PORT to which gRPC is bound. For "localhost", it binds both loopback addresses."""
        host, port = split_address(address)
        for ip_address in ("127.0.0.1", "::1") if host.lower() == "localhost" else (host,):
            endpoint = normalize_endpoint(ip_address, port)
            self._grpc_endpoints_by_ip_version.setdefault(_get_ip_version(endpoint), endpoint)

    def authorize_call(self, context: grpc.ServicerContext, is_writing: bool) -> bool:
        """Check that a gRPC call is allowed, and return whether it carries the read-only token.

        Raises:
            UnauthenticatedError: The token is missing or wrong, or the client belongs to another user.
            PermissionDeniedError: `is_writing` is true and the token is read-only.
        """
        if self.access.has_tokens:
            header = str(dict(context.invocation_metadata()).get("authorization", ""))
            self.access.check_token(header, is_writing)
            return self.access.is_read_only(header)
        if self._owner_lookup is not None:
            client = _parse_peer(context.peer())
            if client is not None:
                self._require_own_socket(client, self._grpc_endpoints_by_ip_version.get(_get_ip_version(client)))
                # If the connection is closed, the socket that was found may belong to a later one on the same port.
                if not context.is_active():
                    raise UnauthenticatedError("the connection was closed before its user was identified")
        return False

    def authorize_scrape(self, header: str, client: Endpoint, server: Endpoint) -> None:
        """Raise UnauthenticatedError unless an HTTP request with this Authorization `header` may read the metrics."""
        self.access.check_token(header, is_writing=False)
        self._require_own_socket(normalize_endpoint(*client), normalize_endpoint(*server))

    def close(self) -> None:
        if self._owner_lookup is not None:
            self._owner_lookup.close()

    def _require_own_socket(self, client: Endpoint, server: Endpoint | None) -> None:
        """Raise UnauthenticatedError if only the server's user is admitted, and `client` is not that user's socket."""
        if self._owner_lookup is None:
            return
        if server is None or not self._owner_lookup.is_own_socket(client, server):
            raise UnauthenticatedError(
                "this server has no token, so it admits only the operating-system user who runs it; "
                "to admit others, start it with LEXOME_TOKEN or --insecure"
            )


@lru_cache(maxsize=1024)
def _parse_peer(peer: str) -> Endpoint | None:
    """Return the endpoint of a gRPC peer, or None for a unix socket, whose file mode the kernel has checked."""
    scheme, _, address = peer.partition(":")
    return None if scheme in ("unix", "unix-abstract") else split_address(unquote(address))


def _get_ip_version(endpoint: Endpoint) -> int:
    return 6 if ":" in endpoint[0] else 4


def _matches_token(header: str, token: str | None) -> bool:
    return token is not None and hmac.compare_digest(header.encode(), f"Bearer {token}".encode())


def split_address(address: str) -> tuple[str, int]:
    """Return the host, without brackets, and the port of HOST:PORT. Raises InvalidInputError for any other form."""
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > _MAX_PORT:
        raise InvalidInputError(f"an address to listen on must be HOST:PORT, got {address!r}")
    return host.strip("[]"), int(port)
