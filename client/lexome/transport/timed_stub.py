"""The service's stub, with the token and the timeout applied to every call."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn, Self

import grpc

from lexome.transport.watchdog import CallTimer, ModelNames, Watchdog
from lexome_protos.errors import DeadlineExceededError, UnavailableError
from lexome_protos.v1 import lexome_pb2 as pb
from lexome_protos.v1.lexome_pb2_grpc import LexomeStub

Metadata = tuple[tuple[str, str], ...] | None

_METHODS = pb.DESCRIPTOR.services_by_name["Lexome"].methods
# These are frequent and idempotent. A blocking call with a deadline is faster than a cancellable one, for which
# gRPC starts a thread.
_BLOCKING_METHODS = frozenset({"Classify", "LearnBatch", "GetModel", "FindModel", "ListModels", "FindResumePoint"})


class TimedStub:
    """A LexomeStub whose methods raise DeadlineExceededError when the timeout elapses without progress."""

    def __init__(self, channel: grpc.Channel, address: str, metadata: Metadata, watchdog: Watchdog) -> None:
        self._stub = LexomeStub(channel)
        self._address = address
        self._metadata = metadata
        self._watchdog = watchdog
        for method in _METHODS:
            invoke = self._call_blocking if method.name in _BLOCKING_METHODS else self.call_cancellable
            setattr(self, method.name, partial(invoke, method.name))

    def _request_progress(self, model_names: ModelNames) -> Any:
        request = pb.ProgressRequest(models=model_names)
        return self._stub.GetProgress.future(request, timeout=self._watchdog.timeout, metadata=self._metadata)

    def call_cancellable(
        self,
        method_name: str,
        request: Any,
        on_start: Callable[[Any], object] = lambda call: None,
        wait_start_time: float | None = None,
    ) -> Any:
        """Make a call that the watchdog cancels if it times out.

        Args:
            method_name: The RPC's name.
            request: The request, or an iterator of requests.
            on_start: Receives the gRPC call, to cancel it from another thread.
            wait_start_time: The `time.monotonic()` of an earlier attempt's last progress.

        Returns:
            The response, or a ResponseStream if the RPC streams its responses.

        Raises:
            DeadlineExceededError: A call with a single response made no progress for the timeout.
        """
        method = getattr(self._stub, method_name)
        timer = CallTimer(self._request_progress)
        timer.wait_start_time = wait_start_time
        if isinstance(request, Iterator):
            request = _track_requests(request, timer)
        else:
            timer.model_names = _get_model_names(request)
        is_streaming = isinstance(method, grpc.UnaryStreamMultiCallable | grpc.StreamStreamMultiCallable)
        timer.call = (method if is_streaming else method.future)(request, metadata=self._metadata)
        on_start(timer.call)
        if is_streaming:
            return ResponseStream(timer, partial(self._wait_for_response, method_name, timer, timer.call.__next__))
        return self._wait_for_response(method_name, timer, timer.call.result)

    def _wait_for_response(self, method_name: str, timer: CallTimer, receive_response: Callable[[], Any]) -> Any:
        """Wait for one response. The timer runs only meanwhile, so a slow consumer's time does not count."""
        self._watchdog.add_timer(timer)
        try:
            return receive_response()
        except (grpc.RpcError, grpc.FutureCancelledError) as error:
            if timer.has_expired:
                self._raise_timeout(method_name)
            if isinstance(error, grpc.FutureCancelledError):
                raise UnavailableError("the client is closed") from None
            raise
        except KeyboardInterrupt:
            timer.call.cancel()
            raise
        finally:
            self._watchdog.remove_timer(timer)

    def _call_blocking(self, method_name: str, request: Any) -> Any:
        """Call with a gRPC deadline. If it expires while the server makes progress, repeat the call without one."""
        timer = CallTimer(self._request_progress)
        timer.model_names = _get_model_names(request)
        start_time = time.monotonic()
        timer.wait_start_time = start_time
        timeout = self._watchdog.timeout
        self._watchdog.add_timer(timer)
        try:
            return getattr(self._stub, method_name)(request, timeout, self._metadata)
        except grpc.RpcError as error:
            # The server's own timer for the deadline may fire first, which can arrive as a cancellation.
            is_expired = error.code() == grpc.StatusCode.CANCELLED and time.monotonic() - start_time >= timeout
            if error.code() != grpc.StatusCode.DEADLINE_EXCEEDED and not is_expired:
                raise
        finally:
            self._watchdog.remove_timer(timer)
        if not timer.has_server_progress:
            self._raise_timeout(method_name)
        return self.call_cancellable(method_name, request, wait_start_time=timer.wait_start_time)

    def _raise_timeout(self, method_name: str) -> NoReturn:
        raise DeadlineExceededError(
            f"{method_name} made no progress on the server at {self._address} for {self._watchdog.timeout:g} s. "
            "To wait longer, increase `timeout` (--timeout)"
        ) from None


class ResponseStream:
    """The responses of a streaming call, each of which counts as progress."""

    def __init__(self, timer: CallTimer, receive_response: Callable[[], Any]) -> None:
        self.timer = timer
        self._receive_response = receive_response

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        self.timer.wait_start_time = None
        return self._receive_response()

    def cancel(self) -> None:
        self.timer.call.cancel()


def _track_requests(requests: Iterator[Any], timer: CallTimer) -> Iterator[Any]:
    """Yield `requests`, and pause `timer` while each is produced. gRPC reads one after it has sent the previous one."""
    timer.is_reading_source = True
    for request in requests:
        timer.model_names = timer.model_names or _get_model_names(request)
        timer.is_reading_source = False
        yield request
        timer.is_reading_source = True
        if not timer.is_response_due():
            timer.wait_start_time = None
    timer.is_reading_source = False


def _get_model_names(request: Any) -> ModelNames:
    """Return the models whose progress on the server counts as progress of `request`."""
    if type(request) is pb.ForkRequest:
        return request.model, request.name
    return (getattr(request, "model", ""),)
