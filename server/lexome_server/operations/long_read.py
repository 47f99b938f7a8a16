"""Reads of unbounded duration at one revision, such as an evaluation, that pause learning only for a bounded time.

A read starts on the model's writer, which costs nothing while the model is not changing. If it delays a change for
too long, it is interrupted and repeated on a read snapshot: a temporary fork that uses only free memory, and that is
evicted as soon as anything else needs that memory. Without a snapshot, a caller who may change the model continues
to pause learning, and a read-only caller is rejected.
"""

from collections.abc import Callable, Generator
from contextlib import ExitStack, suppress
from functools import partial
from typing import TypeVar

from rich.filesize import decimal

from lexome_protos.errors import ExhaustedError
from lexome_server.concurrency.caller_role import is_read_only_caller
from lexome_server.concurrency.cancellation import hold_lock
from lexome_server.concurrency.generators import run_to_completion
from lexome_server.concurrency.progress import PROGRESS_INTERVAL_SECONDS
from lexome_server.model.model_state import ModelState
from lexome_server.registry.memory_budget import MemoryBudget
from lexome_server.registry.model_registry import ModelRegistry
from lexome_server.runtime.checkpoint_manager import ASSUMED_SAVE_BYTES_PER_SECOND
from lexome_server.runtime.lifecycle import ModelUnloadedError
from lexome_server.runtime.loaded_model import LoadedModel, ReadInterruptedError
from lexome_server.runtime.writer_thread import WriterJob

Result = TypeVar("Result")

MAX_PAUSE_SECONDS = 1.0
_SNAPSHOT_MEMORY_FACTOR = 2  # free memory for the snapshot, and as much again so that growth does not soon evict it


class _NoSnapshotError(Exception):
    """A read snapshot could not be created, or was evicted. The message is the cause."""


def run_long_read(registry: ModelRegistry, model_name: str, read: Callable[[ModelState], Result]) -> Result:
    """Return the result of `iter_long_read`."""
    return run_to_completion(iter_long_read(registry, model_name, read))


def iter_long_read(
    registry: ModelRegistry, model_name: str, read: Callable[[ModelState], Result]
) -> Generator[None, None, Result]:
    """Run `read` on one revision of a model, yield periodically until it is done, and return its result.

    `read` must call `raise_if_cancelled` between its chunks. It may be interrupted there and called again with
    another state. Closing the generator cancels it.

    Raises:
        ExhaustedError: The caller is read-only, the read delays a change, and there is no memory for a snapshot.
    """
    return registry.iter_with_model(model_name, partial(_read_model_or_snapshot, registry, read))


def _read_model_or_snapshot(
    registry: ModelRegistry, read: Callable[[ModelState], Result], model: LoadedModel
) -> Generator[None, None, Result]:
    is_read_only = is_read_only_caller()
    model_bytes = model.get_info().memory
    # Saving a snapshot pauses learning too, so a read may take that much longer before a snapshot is worthwhile.
    max_pause_seconds = MAX_PAUSE_SECONDS + model_bytes / ASSUMED_SAVE_BYTES_PER_SECOND

    def should_interrupt(delay_seconds: float) -> bool:
        is_overdue = delay_seconds > max_pause_seconds
        return is_overdue and (is_read_only or _has_snapshot_memory(registry.budget, model_bytes))

    with suppress(ReadInterruptedError):
        return (yield from _poll_job(model.submit_read(read, should_interrupt)))
    try:
        return (yield from _read_snapshot(registry, read, model, model_bytes))
    except _NoSnapshotError as error:
        model.lifecycle.raise_if_closed()  # a stop of the server closes the snapshot too
        if is_read_only:
            raise ExhaustedError(
                f"a read-only token may not pause the learning of model {model.name!r} for this long, and no snapshot "
                f"fits. Repeat the call while the model is not learning, or with the full token. Cause: {error}"
            ) from None
    return (yield from _poll_job(model.submit_read(read, _never_interrupt)))


def _read_snapshot(
    registry: ModelRegistry, read: Callable[[ModelState], Result], model: LoadedModel, model_bytes: int
) -> Generator[None, None, Result]:
    """Run `read` on a new snapshot of `model`, which has one at a time. Raises _NoSnapshotError."""
    with hold_lock(model.snapshot_lock, f"another read of model {model.name!r}"), ExitStack() as resources:
        if not _has_snapshot_memory(registry.budget, model_bytes):
            raise _NoSnapshotError(
                f"the model takes {decimal(model_bytes)}, and less than {_SNAPSHOT_MEMORY_FACTOR} times that is free "
                f"in the server's memory budget of {decimal(registry.budget.total_bytes)}"
            )
        try:
            try:
                name = resources.enter_context(registry.create_temporary_fork(model.name, is_read_snapshot=True))
                snapshot = resources.enter_context(registry.acquire_model(name))
            except ExhaustedError as error:
                raise _NoSnapshotError(str(error)) from None
            return (yield from _poll_job(snapshot.submit_read(read, _never_interrupt)))
        except ModelUnloadedError:
            raise _NoSnapshotError("the snapshot was evicted, because a model needed its memory") from None


def _has_snapshot_memory(budget: MemoryBudget, model_bytes: int) -> bool:
    return _SNAPSHOT_MEMORY_FACTOR * model_bytes <= budget.get_bytes_for_read_snapshots()


def _never_interrupt(delay_seconds: float) -> bool:
    return False


def _poll_job(job: WriterJob[Result]) -> Generator[None, None, Result]:
    """Yield periodically until `job` is done, and return its result. Closing the generator abandons the job."""
    try:
        while not job.poll(PROGRESS_INTERVAL_SECONDS):
            yield
    except GeneratorExit:
        job.abandon()
        raise
    return job.result()
