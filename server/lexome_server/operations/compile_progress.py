"""Progress of just-in-time compilation, for which any call may wait on a new installation."""

from numba.core import event

from lexome_server.concurrency.progress import ProgressCounter

COMPILE_PROGRESS = ProgressCounter()


class _CompilerListener(event.Listener):  # type: ignore[misc]
    def on_start(self, _: event.Event) -> None:
        pass

    def on_end(self, _: event.Event) -> None:
        COMPILE_PROGRESS.increment()


event.register("numba:run_pass", _CompilerListener())
event.register("numba:compiler_lock", _CompilerListener())  # also held while a kernel is loaded from the cache
