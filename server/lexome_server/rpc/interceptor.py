"""What every call passes through: authentication, admission, request memory, timing, and error translation."""

import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import Any

import grpc
from google.protobuf.descriptor_pb2 import MethodOptions

from lexome_protos.errors import InvalidInputError
from lexome_protos.v1 import lexome_pb2 as pb
from lexome_server.concurrency.caller_role import bind_read_only_caller
from lexome_server.concurrency.cancellation import bind_cancellation_check
from lexome_server.registry.model_registry import ModelRegistry
from lexome_server.rpc.admission import Admission, Call, CallCategory
from lexome_server.rpc.authentication import Authenticator
from lexome_server.rpc.error_translation import build_trailing_metadata, format_status_details, to_lexome_error
from lexome_server.rpc.metrics_exporter import MetricsExporter
from lexome_server.rpc.request_memory import CALL_MEMORY, CallMemory, RequestMemory
from lexome_server.rpc.request_reading import ReceiveLimiters, RequestReader, RequestType

SERVICE = pb.DESCRIPTOR.services_by_name["Lexome"]

_WRITING_METHODS = {
    method.name for method in SERVICE.methods if method.GetOptions().idempotency_level != MethodOptions.NO_SIDE_EFFECTS
}
_ANALYSIS_JOB_METHODS = {"Evaluate", "Measure", "ReadHidden", "Prune", "Correlate", "ReadMatrix"}
_CATEGORY_OVERRIDES = {  # for the methods whose category does not follow from their signature
    "LearnBatch": CallCategory.WRITE_STREAM,
    "ClassifyMany": CallCategory.QUERY_STREAM,
    "Explain": CallCategory.ANALYSIS,
    "GetExpectedRanks": CallCategory.ANALYSIS,
    "GetProgress": CallCategory.PROGRESS_CHECK,
}
_UNAUTHENTICATED_CATEGORIES = (CallCategory.HEALTH_CHECK, CallCategory.HEALTH_WATCH)


@dataclass(frozen=True)
class _Method:
    name: str
    category: CallCategory
    is_writing: bool
    has_request_stream: bool
    request_type: RequestType
    handler_function: Callable[[Any, grpc.ServicerContext], Any]


class RequestInterceptor(grpc.ServerInterceptor):
    """Wraps the handler of every method of every service."""

    def __init__(
        self, authenticator: Authenticator, admission: Admission, metrics: MetricsExporter, registry: ModelRegistry
    ) -> None:
        self._authenticator = authenticator
        self._admission = admission
        self._metrics = metrics
        self._disk = registry.disk
        self._request_memory = RequestMemory(registry.budget)
        # By category, by request streaming and by token: unary calls must not wait for idle streams' permits to expire.
        self._receive_limiters = {key: ReceiveLimiters() for key in product(CallCategory, (False, True), (False, True))}
        self._handlers_by_path: dict[str, Any] = {}

    def intercept_service(self, continuation: Callable[[Any], Any], details: grpc.HandlerCallDetails) -> Any:
        if details.method not in self._handlers_by_path:
            handler = continuation(details)
            if handler is None:
                return None
            self._handlers_by_path[details.method] = self._wrap_handler(details.method, handler)
        return self._handlers_by_path[details.method]

    def _wrap_handler(self, path: str, handler: Any) -> Any:
        """Return a handler that takes a stream of serialized requests, which is the same on the wire.

        Otherwise gRPC would receive a single request before any token is checked or any memory is reserved.
        """
        method = _describe_method(path, handler)

        def serve_unary(messages: Iterator[bytes], context: grpc.ServicerContext) -> Any:
            with self._track_call(method, context) as call:
                return self._invoke_handler(method, messages, call)

        def serve_streaming(messages: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[Any]:
            with self._track_call(method, context) as call:
                for response in self._invoke_handler(method, messages, call):
                    call.idle_since = time.monotonic()
                    yield response
                    call.idle_since = None

        if handler.response_streaming:
            return grpc.stream_stream_rpc_method_handler(serve_streaming, None, handler.response_serializer)
        return grpc.stream_unary_rpc_method_handler(serve_unary, None, handler.response_serializer)

    def _invoke_handler(self, method: _Method, messages: Iterator[bytes], call: Call) -> Any:
        """Call the method's own handler with its parsed request or requests, and return its result."""
        limiters = self._receive_limiters[method.category, method.has_request_stream, call.is_read_only]
        requests = RequestReader(
            messages, method.request_type, call, limiters=limiters, admission=self._admission, disk=self._disk
        )
        if method.has_request_stream:
            return method.handler_function(requests, call.context)
        request = next(requests, None)
        if request is None:
            raise InvalidInputError("the call had no request")
        return method.handler_function(request, call.context)

    @contextmanager
    def _track_call(self, method: _Method, context: grpc.ServicerContext) -> Iterator[Call]:
        """Authorize and admit a call, abort it on an exception, and finally release its resources and record it."""
        start_time = time.monotonic()
        status_code = grpc.StatusCode.CANCELLED
        call = Call(context, method.category)
        memory = CallMemory(self._request_memory, call, method.is_writing)
        CALL_MEMORY.set(memory)
        try:
            if method.category not in _UNAUTHENTICATED_CATEGORIES:
                call.is_read_only = self._authenticator.authorize_call(context, method.is_writing)
            self._admission.acquire_slot(call)
            with bind_cancellation_check(lambda: not context.is_active()), bind_read_only_caller(call.is_read_only):
                yield call
            status_code = grpc.StatusCode.OK
        except grpc.RpcError:  # the client cancelled the call
            raise
        except Exception as error:
            lexome_error = to_lexome_error(error, method.name)
            status_code = lexome_error.code
            context.set_trailing_metadata(build_trailing_metadata(lexome_error))
            # A reference cycle through the traceback would keep the request alive until the next collection.
            traceback.clear_frames(error.__traceback__)
            context.abort(status_code, format_status_details(lexome_error))
        finally:
            self._admission.release_slot(call)
            memory.release_all()
            self._metrics.record_call(method.name, status_code.name, time.monotonic() - start_time)


def _describe_method(path: str, handler: Any) -> _Method:
    """Return the description of the method at `path`, such as "/lexome.v1.Lexome/Learn"."""
    service_name, _, name = path.removeprefix("/").rpartition("/")
    is_writing = name in _WRITING_METHODS
    if service_name.startswith("grpc.health."):
        category = CallCategory.HEALTH_WATCH if handler.response_streaming else CallCategory.HEALTH_CHECK
    elif name in _CATEGORY_OVERRIDES:
        category = _CATEGORY_OVERRIDES[name]
    elif handler.request_streaming or handler.response_streaming:
        category = CallCategory.WRITE_STREAM if is_writing else CallCategory.ANALYSIS
    else:
        category = CallCategory.CHANGE if is_writing else CallCategory.QUERY
    return _Method(
        name=name,
        category=category,
        is_writing=is_writing,
        has_request_stream=handler.request_streaming,
        request_type=RequestType(
            descriptor=SERVICE.methods_by_name[name].input_type if service_name == SERVICE.full_name else None,
            parse=handler.request_deserializer,
            uses_spools=name in _ANALYSIS_JOB_METHODS,
        ),
        handler_function=handler.unary_unary or handler.unary_stream or handler.stream_unary or handler.stream_stream,
    )
