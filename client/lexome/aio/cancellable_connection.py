"""A view of a shared connection, through which one asyncio call can be cancelled without affecting the others."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar, cast

from lexome.transport.connection import Connection
from lexome.transport.timed_stub import TimedStub
from lexome_protos.errors import UnavailableError
from lexome_protos.v1.lexome_pb2_grpc import LexomeStub

Result = TypeVar("Result")
Item = TypeVar("Item")


class CancellableConnection(Connection):
    """Sends RPCs through `shared_connection`. After `cancel`, it counts as closed, so no RPC is retried."""

    def __init__(self, shared_connection: Connection) -> None:
        # Connection.__init__ is omitted, so that `__getattr__` supplies the shared connection's state.
        self._shared_connection = shared_connection
        self._is_cancelled = False
        self._cancel_callbacks: list[Callable[[], object]] = []
        self._grpc_calls: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._shared_connection, name)

    def cancel(self) -> None:
        """Cancel the RPCs in progress, reject later ones, and run the cancel callbacks."""
        self.is_closed = True
        self._is_cancelled = True
        for call in self._grpc_calls:
            call.cancel()
        for callback in self._cancel_callbacks:
            callback()

    def add_cancel_callback(self, callback: Callable[[], object]) -> None:
        """Run `callback` on cancellation, or now if that has already occurred. It may run more than once."""
        self._cancel_callbacks.append(callback)
        if self._is_cancelled:
            callback()

    def raise_if_cancelled(self) -> None:
        if self._is_cancelled:
            raise UnavailableError("the client is closed")  # a cancelled task receives CancelledError instead

    def iter_until_cancelled(self, items: Iterable[Item]) -> Iterator[Item]:
        for item in items:
            self.raise_if_cancelled()
            yield item

    def register_call(self, call: Any) -> None:
        """Make `cancel` cancel the gRPC `call`."""
        self._grpc_calls = [call, *(earlier_call for earlier_call in self._grpc_calls if not earlier_call.done())]
        if self._is_cancelled:
            call.cancel()

    def call_once(self, rpc: Callable[[LexomeStub], Result]) -> Result:
        self.raise_if_cancelled()
        return self._shared_connection.call_once(
            lambda stub: rpc(cast(LexomeStub, _CancellableStub(cast(TimedStub, stub), self)))
        )

    def prepare_retry(self) -> None:
        self._shared_connection.prepare_retry()


class _CancellableStub:
    """A LexomeStub whose calls are all registered with `connection`."""

    def __init__(self, stub: TimedStub, connection: CancellableConnection) -> None:
        self._stub = stub
        self._connection = connection

    def __getattr__(self, method_name: str) -> Callable[[Any], Any]:
        self._connection.raise_if_cancelled()
        return partial(self._stub.call_cancellable, method_name, on_start=self._connection.register_call)
