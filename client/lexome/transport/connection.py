"""The connection to a server: error translation, retries while the server restarts, and idempotency keys."""

import os
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any, Protocol, TypeVar

import grpc

from lexome.transport.timed_stub import TimedStub
from lexome.transport.watchdog import Watchdog
from lexome_protos.authorization import build_authorization_header
from lexome_protos.errors import (
    TRAILER_ATTRIBUTES,
    DeadlineExceededError,
    InvalidInputError,
    LexomeError,
    UnavailableError,
    get_error_class,
)
from lexome_protos.limits import MAX_RESPONSE_BYTES
from lexome_protos.v1 import lexome_pb2 as pb
from lexome_protos.v1.lexome_pb2_grpc import LexomeStub

Result = TypeVar("Result")

DEFAULT_RECONNECT_TIMEOUT_SECONDS = 120.0  # a stopping server saves first, which takes 30 s for a large model
DEFAULT_TIMEOUT_SECONDS = 60.0  # without progress

_MAX_TIMEOUT_SECONDS = 365 * 86400.0  # represents no timeout, because larger gRPC deadlines overflow
_HEALTH_TIMEOUT_SECONDS = 10.0
_RETRY_INTERVAL_SECONDS = 0.1
_UNAVAILABLE_CODES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
_CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),  # http_proxy would apply even to 127.0.0.1
    ("grpc.max_receive_message_length", MAX_RESPONSE_BYTES),
    ("grpc.use_local_subchannel_pool", 1),  # otherwise a new client inherits an earlier client's backoff
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.keepalive_time_ms", 60_000),  # detects an unreachable host
    ("grpc.http2.max_pings_without_data", 0),
]


class _RequestWithId(Protocol):
    @property
    def id(self) -> pb.RequestId: ...


class Connection:
    """Runs RPCs on one server, and raises their failures as LexomeError. Thread-safe.

    It has no channel until `open_channel` is called.

    Args:
        reconnect_timeout: Seconds to retry after losing the connection to a server that has responded before.
        timeout: Seconds that a call may run without progress, or None for no limit.
    """

    def __init__(self, reconnect_timeout: float, timeout: float | None = DEFAULT_TIMEOUT_SECONDS) -> None:
        self.timeout = _validate_timeout(timeout)
        self.address = ""
        self.is_closed = False
        self._reconnect_timeout = reconnect_timeout
        self._watchdog = Watchdog(self.timeout)
        self._has_connected = False
        self._channels: list[grpc.Channel] = []
        # If a forked process used its parent's ids, the server would discard its requests as duplicates.
        self._free_request_ids_by_pid: defaultdict[int, list[pb.RequestId]] = defaultdict(list)

    def open_channel(self, address: str, token: str | None, credentials: grpc.ChannelCredentials | None = None) -> None:
        """Send later calls to `address`. Earlier channels stay open, because other threads may still use them."""
        metadata = None if token is None else (build_authorization_header(token),)
        if credentials is None:
            channel = grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        else:
            channel = grpc.secure_channel(address, credentials, _CHANNEL_OPTIONS)
        self._channels.append(channel)
        self._stub: Any = TimedStub(channel, address, metadata, self._watchdog)
        self.address = address

    def close(self) -> None:
        self.is_closed = True
        self._watchdog.close()
        for channel in self._channels:
            channel.close()

    def call_once(self, rpc: Callable[[LexomeStub], Result]) -> Result:
        """Return `rpc(stub)`, and raise a gRPC error as the corresponding LexomeError. There is no retry."""
        if self.is_closed:
            raise UnavailableError("the client is closed")
        try:
            result = rpc(self._stub)
        except grpc.RpcError as error:
            if error.code() in _UNAVAILABLE_CODES:
                raise UnavailableError(f"the server at {self.address} is unavailable: {error.details()}") from None
            self._has_connected = True
            raise _to_lexome_error(error) from None
        self._has_connected = True
        return result

    def call_with_retry(
        self, rpc: Callable[[LexomeStub], Result], get_progress_marker: Callable[[], object] = lambda: None
    ) -> Result:
        """Run the idempotent `rpc`, and retry on UnavailableError for up to `reconnect_timeout` seconds.

        The timeout restarts whenever `get_progress_marker()` returns a new value. A connection that has never
        received a response does not retry.
        """
        deadline = None
        last_progress_marker = None
        while True:
            try:
                return self.call_once(rpc)
            except UnavailableError:
                if self.is_closed or not self._has_connected:
                    raise
                progress_marker = get_progress_marker()
                if deadline is None or progress_marker != last_progress_marker:
                    deadline = time.monotonic() + self._reconnect_timeout
                    last_progress_marker = progress_marker
                if time.monotonic() >= deadline:
                    raise
            time.sleep(_RETRY_INTERVAL_SECONDS)
            self.prepare_retry()

    def call_idempotent(self, request: _RequestWithId, rpc: Callable[[LexomeStub], Result]) -> Result:
        """Store an idempotency key in `request.id`, and then run `rpc`, which sends `request`, with retries."""
        with self.acquire_request_id() as request_id:
            request.id.CopyFrom(request_id)
            return self.call_with_retry(rpc)

    def prepare_retry(self) -> None:
        """Run before each retry. A channel reconnects automatically, so only a changing address needs an override."""

    def check_health(self, on_start: Callable[[Any], object] = lambda call: None) -> bool:
        """Return whether the server reports SERVING. `on_start` receives the gRPC call, so that it can cancel it."""
        from grpc_health.v1 import health_pb2, health_pb2_grpc

        timeout = min(self.timeout, _HEALTH_TIMEOUT_SECONDS)

        def request_status(_: LexomeStub) -> Any:
            health_stub = health_pb2_grpc.HealthStub(self._channels[-1])
            call = health_stub.Check.future(health_pb2.HealthCheckRequest(), timeout=timeout)
            on_start(call)
            try:
                return call.result().status
            except grpc.FutureCancelledError:
                raise UnavailableError("the client is closed") from None
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.DEADLINE_EXCEEDED:
                    raise
                raise DeadlineExceededError(
                    f"the server at {self.address} did not respond to a health check within {timeout:g} s"
                ) from None

        return bool(self.call_once(request_status) == health_pb2.HealthCheckResponse.SERVING)

    @contextmanager
    def acquire_request_id(self) -> Iterator[pb.RequestId]:
        """Yield the idempotency key of one request. Producers are reused, to keep a model's producer table small."""
        free_request_ids = self._free_request_ids_by_pid[os.getpid()]
        try:
            previous_id = free_request_ids.pop()
        except IndexError:
            previous_id = create_producer_id()
        request_id = pb.RequestId(producer=previous_id.producer, number=previous_id.number + 1)
        try:
            yield request_id
        finally:
            free_request_ids.append(request_id)


def create_producer_id() -> pb.RequestId:
    """Return the initial request id of a new, unique producer."""
    return pb.RequestId(producer=uuid.uuid4().hex)


def _to_lexome_error(error: grpc.RpcError) -> LexomeError:
    attributes = {
        TRAILER_ATTRIBUTES[trailer.key]: int(trailer.value)
        for trailer in error.trailing_metadata() or ()
        if trailer.key in TRAILER_ATTRIBUTES
    }
    return get_error_class(error.code())(error.details(), **attributes)


def _validate_timeout(timeout: object) -> float:
    if timeout is None:
        return _MAX_TIMEOUT_SECONDS
    if isinstance(timeout, bool) or not isinstance(timeout, Real) or not float(timeout) > 0:
        raise InvalidInputError(f"timeout must be a number of seconds above 0, or None, got {timeout!r:.80}")
    return min(float(timeout), _MAX_TIMEOUT_SECONDS)
