"""Blocking functions that run on a thread and are awaited by an event loop.

There is no thread pool, so no call waits for another call's thread, and no thread outlives its call.
"""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

Result = TypeVar("Result")


def resolve_future_threadsafe(future: "asyncio.Future[None]") -> None:
    """Complete `future` from any thread. This has no effect if it is already done or its loop is closed."""

    def resolve_future() -> None:
        if not future.done():
            future.set_result(None)

    with suppress(RuntimeError):
        future.get_loop().call_soon_threadsafe(resolve_future)


class ThreadFuture(Generic[Result]):
    """Starts `function` on a new thread.

    Attributes:
        finished: Completes when `function` has returned or raised.
        error: The exception that `function` raised, if any.
    """

    _result: Result

    def __init__(self, function: Callable[[], Result]) -> None:
        self.error: BaseException | None = None
        self.finished: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        threading.Thread(target=self._run_function, args=(function,), name="lexome-aio", daemon=True).start()

    async def wait_for_result(self) -> Result:
        """Return the function's result or raise its exception. Cancelling the wait does not cancel `finished`."""
        await asyncio.shield(self.finished)
        if self.error is not None:
            raise self.error
        return self._result

    def _run_function(self, function: Callable[[], Result]) -> None:
        try:
            self._result = function()
        except BaseException as error:
            self.error = error
        resolve_future_threadsafe(self.finished)
