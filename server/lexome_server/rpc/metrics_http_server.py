"""The HTTP server from which Prometheus scrapes the metrics."""

import socket
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from lexome_protos.errors import LexomeError, UnavailableError
from lexome_server.rpc.authentication import Authenticator, split_address

_ENDPOINTS_KEY = "lexome.endpoints"  # in the WSGI environment: the client's and the server's endpoint
_SOCKET_TIMEOUT_SECONDS = 10
_SHUTDOWN_POLL_INTERVAL_SECONDS = 0.1


@contextmanager
def serve_metrics(application: WSGIApplication, address: str, authenticator: Authenticator) -> Iterator[int]:
    """Serve `application` to authenticated clients while the block runs, and yield the bound port.

    Raises:
        UnavailableError: `address`, which has the form HOST:PORT, cannot be bound.
    """

    def handle_request(environment: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        try:
            authenticator.authorize_scrape(environment.get("HTTP_AUTHORIZATION", ""), *environment[_ENDPOINTS_KEY])
        except LexomeError as error:
            start_response("401 Unauthorized", [("WWW-Authenticate", "Bearer")])
            return [str(error).encode()]
        return application(environment, start_response)

    host, port = split_address(address)

    class ThreadingServer(ThreadingMixIn, WSGIServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        daemon_threads = True

    try:
        server = ThreadingServer((host, port), _RequestHandler)
    except OSError as error:
        raise UnavailableError(f"cannot listen on {address} for metrics: {error.strerror}") from None
    with server:
        server.set_app(handle_request)
        threading.Thread(target=server.serve_forever, args=(_SHUTDOWN_POLL_INTERVAL_SECONDS,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


class _RequestHandler(WSGIRequestHandler):
    timeout = _SOCKET_TIMEOUT_SECONDS

    def get_environ(self) -> dict[str, Any]:
        return super().get_environ() | {_ENDPOINTS_KEY: (self.client_address[:2], self.connection.getsockname()[:2])}

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, because a request line could contain a token."""
