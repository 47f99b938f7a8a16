"""The entry points `open` and `connect` of the asyncio client."""

import asyncio
import threading
from collections.abc import Callable, Generator
from functools import partial, wraps
from typing import Any, ParamSpec

import lexome
from lexome.aio.client import Client
from lexome.aio.thread_future import ThreadFuture

Parameters = ParamSpec("Parameters")


class ClientContextManager:
    """The result of `lexome.aio.open` and `lexome.aio.connect`, which creates the `Client` when it is used.

    `async with` yields the client and closes it on exit. `await` returns the client, which the caller must close.
    """

    def __init__(self, create_sync_client: Callable[[], lexome.Client]) -> None:
        self._create_sync_client = create_sync_client

    def __await__(self) -> Generator[Any, None, Client]:
        return self._create_client().__await__()

    async def __aenter__(self) -> Client:
        self._client = await self._create_client()
        return self._client

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()

    async def _create_client(self) -> Client:
        sync_clients: list[lexome.Client] = []
        creation_finished = threading.Event()

        def create_sync_client() -> None:
            try:
                sync_clients.append(self._create_sync_client())
            finally:
                creation_finished.set()

        def close_after_creation() -> None:
            creation_finished.wait()
            for sync_client in sync_clients:
                sync_client.close()

        try:
            await ThreadFuture(create_sync_client).wait_for_result()
        except asyncio.CancelledError:
            ThreadFuture(close_after_creation)  # a server's start cannot be interrupted, and its client would leak
            raise
        return Client(sync_clients[0])


def _wrap_client_factory(factory: Callable[Parameters, lexome.Client]) -> Callable[Parameters, ClientContextManager]:
    """Return a function with the parameters and docstring of `factory` that creates an asyncio client."""

    @wraps(factory, assigned=["__name__", "__qualname__", "__doc__"])
    def create_context_manager(*args: Parameters.args, **kwargs: Parameters.kwargs) -> ClientContextManager:
        return ClientContextManager(partial(factory, *args, **kwargs))

    return create_context_manager


connect = _wrap_client_factory(lexome.connect)
open = _wrap_client_factory(lexome.open)
