"""Conversion of the synchronous client's methods to coroutines."""

from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from lexome.aio.dispatcher import CallCategory, Dispatcher
from lexome.transport.connection import Connection

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Method = TypeVar("Method", bound=Callable[..., Any])


class AsyncProxy:
    """The base of the asyncio classes. Each call creates a synchronous object on its own cancellable connection."""

    def __init__(
        self, dispatcher: Dispatcher, model_name: str | None, create_sync_object: Callable[[Connection], Any]
    ) -> None:
        self._dispatcher = dispatcher
        self._model_name = model_name
        self._create_sync_object = create_sync_object

    async def _call_sync_method(
        self, category: CallCategory, method: Callable[Concatenate[Any, ...], Result], /, *args: Any, **kwargs: Any
    ) -> Result:
        """Run the unbound `method` on a thread. It receives async iterables as iterators."""

        def call_method(connection: Connection, /, *sync_args: Any, **sync_kwargs: Any) -> Result:
            return method(self._create_sync_object(connection), *sync_args, **sync_kwargs)

        return await self._dispatcher.run_in_thread(category, self._model_name, call_method, *args, **kwargs)


def wrap_sync_method(
    category: CallCategory, method: Callable[Concatenate[Any, Parameters], Result]
) -> Callable[Concatenate[AsyncProxy, Parameters], Coroutine[Any, Any, Result]]:
    """Return a coroutine method with the parameters, result type and docstring of `method`."""

    @wraps(method)
    async def call_method(self: AsyncProxy, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return await self._call_sync_method(category, method, *args, **kwargs)

    return call_method


def copy_docstring(sync_method: Callable[..., Any]) -> Callable[[Method], Method]:
    """Copy the docstring of `sync_method` to a coroutine method whose parameter or result types differ from it."""

    def set_docstring(async_method: Method) -> Method:
        async_method.__doc__ = sync_method.__doc__
        return async_method

    return set_docstring
