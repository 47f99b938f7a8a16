"""Helpers that run commands and servers as subprocesses, and wait for conditions."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager

from lexome_protos import server_discovery

LEXOME_COMMAND = [sys.executable, "-m", "lexome"]

_COMMAND_TIMEOUT_SECONDS = 120


def run_command(*arguments, stdin="", **environment_variables):
    """Run `lexome` without the inherited LEXOME_* variables, and return the CompletedProcess with text output."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LEXOME_")}
    return subprocess.run(
        [*LEXOME_COMMAND, *map(str, arguments)],
        input=stdin,
        env=environment | environment_variables,
        capture_output=True,
        text=True,
        timeout=_COMMAND_TIMEOUT_SECONDS,
    )


def read_endpoint(data_directory):
    """Return the endpoint of the server that holds `data_directory`, or None if no server is listening."""
    with server_discovery.open_server_lock(data_directory) as lock:
        is_unlocked = lock.acquire(shared=True, wait=False)
        return None if is_unlocked else server_discovery.ServerEndpoint.read(lock)


def wait_until(condition, timeout_seconds=90, poll_interval_seconds=0.01):
    """Poll `condition` and return its first truthy result. Raise TimeoutError after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while time.monotonic() < deadline:
        if result := condition():
            return result
        time.sleep(poll_interval_seconds)
    raise TimeoutError(f"{condition!r} was still false after {timeout_seconds} s")


def wait_for_endpoint(data_directory):
    """Wait until a server has created `data_directory` and is listening, and return its endpoint."""
    return wait_until(lambda: data_directory.exists() and read_endpoint(data_directory))


@contextmanager
def start_server_process(data_directory, *options, listen="127.0.0.1:0", **popen_arguments):
    """Run `lexome serve` with `options` while the block runs, and yield the process and its address."""
    command = [*LEXOME_COMMAND, "serve", "--data", data_directory, "--listen", listen, *options]
    with subprocess.Popen(command, **popen_arguments) as process:
        try:
            yield process, wait_for_endpoint(data_directory).address
        finally:
            process.terminate()
