"""Long work that runs in short steps, so that the writer thread can learn batches in between."""

from collections.abc import Callable, Iterator

from lexome_server.concurrency.progress import report_progress


class IncrementalTask:
    """Runs a generator one step at a time, and raises RuntimeError on every call after a step has failed."""

    def __init__(self) -> None:
        self._steps: Iterator[None] | None = None
        self._has_failed = False

    @property
    def is_active(self) -> bool:
        """Whether a run has started and has not completed. A failed run stays active."""
        return self._steps is not None

    def run_step(self, iter_steps: Callable[[], Iterator[None]]) -> None:
        """Run the next step of the active run, or the first step of a new run from `iter_steps()`.

        Raises:
            RuntimeError: An earlier step failed. It may be partly applied, so its owner must be discarded.
        """
        if self._has_failed:
            raise RuntimeError("maintenance cannot continue because an earlier step failed")
        if self._steps is None:
            self._steps = iter_steps()
        try:
            next(self._steps)
        except StopIteration:
            self._steps = None
        except BaseException:
            self._has_failed = True
            raise
        report_progress()

    def cancel(self) -> None:
        """Discard the active run, and with it the generator's references to memory."""
        self._steps = None
