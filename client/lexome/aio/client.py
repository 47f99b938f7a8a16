"""The asyncio client of a server."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Self

import lexome
from lexome import wire_format
from lexome.aio.cancellable_connection import CancellableConnection
from lexome.aio.dispatcher import Dispatcher
from lexome.aio.method_wrappers import AsyncProxy, copy_docstring, wrap_sync_method
from lexome.aio.model import AnyEvents, Model
from lexome.comparing import Comparison
from lexome.io.event_packing import pack_events
from lexome.operations.candidate_specs import CandidateSpecs
from lexome.operations.comparison import DEFAULT_KINDS, DEFAULT_POINT_COUNT, compare_candidates
from lexome.operations.model_management import FilePath
from lexome.packing import EventLike
from lexome_protos.results import Estimate
from lexome_protos.rules import DEFAULT_RULE, ThresholdRule

if TYPE_CHECKING:
    import xarray


class Client(AsyncProxy):
    """The asyncio counterpart of `lexome.Client`, created by `lexome.aio.open` or `lexome.aio.connect`.

    The tasks of one event loop may share it. It is an asynchronous context manager that awaits `close` on exit.
    Cancelling a task also cancels its call on the server.
    """

    def __init__(self, sync_client: lexome.Client) -> None:
        super().__init__(Dispatcher(sync_client._connection), None, lexome.Client)
        self._sync_client = sync_client

    models = wrap_sync_method("query", lexome.Client.models)

    @copy_docstring(lexome.Client.healthy)
    async def healthy(self) -> bool:
        def check_health(connection: CancellableConnection) -> bool:
            return connection.check_health(on_start=connection.register_call)

        return await self._dispatcher.run_in_thread("query", None, check_health)

    @copy_docstring(lexome.Client.create)
    async def create(self, name: str, **settings: Any) -> Model:
        await self._call_sync_method("change", lexome.Client.create, name, **settings)
        return Model(self._dispatcher, name)

    @copy_docstring(lexome.Client.model)
    async def model(self, name: str) -> Model:
        await self._call_sync_method("query", lexome.Client.model, name)
        return Model(self._dispatcher, name)

    @copy_docstring(lexome.Client.import_model)
    async def import_model(
        self, name: str, path: "FilePath | xarray.DataArray", *, encoding: str = "utf-8", **settings: Any
    ) -> Model:
        await self._call_sync_method("stream", lexome.Client.import_model, name, path, encoding=encoding, **settings)
        return Model(self._dispatcher, name)

    @copy_docstring(lexome.Client.delete)
    async def delete(self, name: str) -> None:
        await Model(self._dispatcher, name).delete()

    @copy_docstring(lexome.Client.estimate)
    async def estimate(self, events: AnyEvents, *, progress: bool | None = None, **settings: Any) -> Estimate:
        def estimate_cost(connection: CancellableConnection, sync_events: Iterable[EventLike]) -> Estimate:
            cancellable_events = _iter_cancellable_events(connection, sync_events)
            return lexome.Client(connection).estimate(cancellable_events, progress=progress, **settings)

        return await self._dispatcher.run_in_thread("stream", None, estimate_cost, events)

    @copy_docstring(lexome.Client.compare)
    async def compare(
        self,
        events: AnyEvents,
        kinds: CandidateSpecs = DEFAULT_KINDS,
        *,
        rule: ThresholdRule = DEFAULT_RULE,
        points: int = DEFAULT_POINT_COUNT,
        progress: bool | None = None,
        **settings: Any,
    ) -> Comparison:
        def run_comparison(connection: CancellableConnection, sync_events: Iterable[EventLike]) -> Comparison:
            return compare_candidates(
                connection,
                _iter_cancellable_events(connection, sync_events),
                kinds,
                shared_settings=settings,
                rule=rule,
                point_count=points,
                progress=progress,
                # A cancelled creation could complete after its deletion, and a cancelled connection cannot delete.
                management_connection=self._dispatcher.connection,
            )

        return await self._dispatcher.run_in_thread("stream", None, run_comparison, events)

    @copy_docstring(lexome.Client.close)
    async def close(self) -> None:
        await self._dispatcher.close(self._sync_client.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _iter_cancellable_events(connection: CancellableConnection, events: Iterable[EventLike]) -> Iterator[EventLike]:
    """Check for cancellation at each event, for a call that reads all its events without an RPC to cancel."""
    return connection.iter_until_cancelled(map(wire_format.unpack_event, pack_events(events)))
