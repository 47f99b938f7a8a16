"""Running a solver task in a child process, which holds no GIL of the server's and can be killed at any time."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import NamedTuple

import psutil

from lexome_protos.errors import DeadlineExceededError, LexomeError, UnavailableError
from lexome_server.concurrency.cancellation import MAX_WAIT_SECONDS, raise_if_cancelled
from lexome_server.concurrency.parallel import THREAD_COUNT
from lexome_server.concurrency.progress import PROGRESS_INTERVAL_SECONDS
from lexome_server.solver import worker


class SolveProgress(NamedTuple):
    stage: str
    fraction: float  # of all stages


def run_in_subprocess(
    task: worker.SolverTask, should_continue: Callable[[], bool]
) -> Generator[SolveProgress, None, tuple[int, float] | None]:
    """Yield progress, and return the rank and the cutoff, or None as soon as `should_continue` returns False.

    Closing the generator kills the process. Only the pipe comes from `multiprocessing`, whose own processes would
    import the server's main module again.

    Raises:
        UnavailableError: The process got SIGTERM or SIGINT.
        DeadlineExceededError: It made no progress for MAX_WAIT_SECONDS.
        LexomeError: It failed.
    """
    pipe, child_pipe = Pipe()
    with child_pipe:
        command = [sys.executable, "-P", "-m", worker.__name__]
        environment = os.environ | {"OPENBLAS_NUM_THREADS": str(THREAD_COUNT)}
        child = subprocess.Popen(command, stdin=child_pipe.fileno(), env=environment)
    # A large task blocks its sender until the child reads it.
    sender_thread = threading.Thread(target=_send_task, args=(pipe, task), daemon=True)
    try:
        sender_thread.start()
        return (yield from _receive_result(pipe, psutil.Process(child.pid), should_continue))
    except (EOFError, OSError):
        exit_status = child.wait(MAX_WAIT_SECONDS)
        if exit_status in (-signal.SIGTERM, -signal.SIGINT):  # sent to the server's whole process group
            raise UnavailableError(f"the solver was stopped by {signal.Signals(-exit_status).name}") from None
        raise LexomeError(f"solving failed: its process ended with status {exit_status}") from None
    finally:
        child.kill()
        child.wait(MAX_WAIT_SECONDS)
        if sender_thread.is_alive():
            sender_thread.join(MAX_WAIT_SECONDS)
        pipe.close()


def _send_task(pipe: Connection, task: worker.SolverTask) -> None:
    with suppress(OSError):  # the receiver reports a child that has ended
        pipe.send(task)


def _receive_result(
    pipe: Connection, child: psutil.Process, should_continue: Callable[[], bool]
) -> Generator[SolveProgress, None, tuple[int, float] | None]:
    """Yield whenever the child has advanced, and return as `run_in_subprocess` does.

    An eigendecomposition sends no message for minutes, so an increase of the child's CPU time counts as progress.
    """
    progress = SolveProgress("Starting", 0)
    cpu_times = None
    last_progress_time = time.monotonic()
    yield progress
    while should_continue():
        raise_if_cancelled()
        message = pipe.recv() if pipe.poll(PROGRESS_INTERVAL_SECONDS) else {}
        if "result" in message:
            rank, cutoff = message["result"]
            return rank, cutoff
        if "error" in message:
            raise LexomeError(f"solving failed: {message['error']}")
        previous_cpu_times = cpu_times
        with suppress(psutil.NoSuchProcess):  # the next read of the pipe reports that
            cpu_times = child.cpu_times()
        if message or cpu_times != previous_cpu_times:
            progress = SolveProgress(*message.get("progress", progress))
            last_progress_time = time.monotonic()
            yield progress
        elif time.monotonic() - last_progress_time > MAX_WAIT_SECONDS:
            raise DeadlineExceededError(f"the solver's process has made no progress for {MAX_WAIT_SECONDS:g} s")
    return None
