"""Converting an untrusted HDF5 file to a checkpoint.

HDF5 follows links to other files, trusts any size that a file declares, and can crash on a malformed file. So only
`converter.py` opens the file, in a child process with limits on memory and time.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from lexome_protos.errors import ExhaustedError, InvalidInputError
from lexome_server.concurrency.cancellation import wait_until
from lexome_server.concurrency.progress import report_progress
from lexome_server.importing import converter
from lexome_server.importing.converter import MIN_BYTES_PER_SECOND, ConversionRequest, ExitStatus

INTERPRETER_BYTES = 100 * 10**6  # the child's resident memory before it reads the file

_BASE_TIMEOUT_SECONDS = 300  # of wall-clock time
_MAX_INITIAL_BUFFER_BYTES = 64 * 2**20
_INITIAL_BUFFER_TO_FILE_SIZE_RATIO = 10


class ImportLimits(NamedTuple):
    """The maximum size of the imported model."""

    memory_bytes: int
    disk_bytes: int


def convert_file(
    source_path: Path,
    target_path: Path,
    setting_changes: dict[str, Any],
    limits: ImportLimits,
    reserve_memory: Callable[[int], AbstractContextManager[None]],
) -> None:
    """Validate `source_path` in a child process, and write it to `target_path` with `setting_changes` applied.

    `reserve_memory(buffer_bytes)` is held while the child runs. Only the child may read the file's sizes, so it is
    run a second time if the first reservation is too small.

    Raises:
        InvalidInputError: The file fails a check.
        ExhaustedError: The model exceeds `limits`.
        OSError: The child failed to read or write a file.
    """
    timeout_seconds = _BASE_TIMEOUT_SECONDS + min(limits) / MIN_BYTES_PER_SECOND

    def run_with_buffer(buffer_bytes: int) -> tuple[int, Any]:
        request = ConversionRequest(
            source_path=str(source_path),
            target_path=str(target_path),
            setting_changes=setting_changes,
            max_memory_bytes=limits.memory_bytes,
            max_disk_bytes=limits.disk_bytes,
            buffer_bytes=buffer_bytes,
        )
        with reserve_memory(buffer_bytes):
            return _run_child(request, target_path.parent, timeout_seconds)

    estimated_bytes = _INITIAL_BUFFER_TO_FILE_SIZE_RATIO * source_path.stat().st_size
    exit_status, output = run_with_buffer(min(_MAX_INITIAL_BUFFER_BYTES, estimated_bytes))
    if exit_status == ExitStatus.BUFFER_TOO_SMALL:
        exit_status, output = run_with_buffer(output)
    if exit_status == ExitStatus.OS_ERROR:
        raise OSError(output, os.strerror(output))
    if exit_status != 0:
        error_type = ExhaustedError if exit_status == ExitStatus.LIMIT_EXCEEDED else InvalidInputError
        raise error_type(f"cannot import the file: {output or 'the HDF5 library crashed or hung on it'}")


def _run_child(request: ConversionRequest, temp_directory: Path, timeout_seconds: float) -> tuple[int, Any]:
    """Return the exit status and the decoded output. The child is killed on a timeout or a cancellation."""
    with tempfile.TemporaryFile("w+", dir=temp_directory) as input_file:
        json.dump(request, input_file)
        input_file.seek(0)
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", converter.__name__],
            stdin=input_file,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "HDF5_PLUGIN_PRELOAD": "::"},
        )
    output = b""
    cpu_seconds = 0.0

    def poll_child(wait_seconds: float) -> bool:
        nonlocal output, cpu_seconds
        with suppress(subprocess.TimeoutExpired):
            output = child.communicate(timeout=wait_seconds)[0]
            return True
        with suppress(psutil.Error):
            previous_cpu_seconds = cpu_seconds
            cpu_seconds = sum(psutil.Process(child.pid).cpu_times()[:2])
            if cpu_seconds > previous_cpu_seconds:
                report_progress()
        return False

    with child:
        try:
            wait_until(poll_child, "the import process", timeout_seconds)
        finally:
            child.kill()
    return child.returncode, json.loads(output) if output and child.returncode > 0 else None
