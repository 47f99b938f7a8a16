"""The child process of `sandbox.py`, which validates an untrusted file under resource limits and writes a checkpoint.

It reads its arguments as JSON from stdin. On failure, it prints one JSON value and exits with an `ExitStatus`.
"""

import errno
import json
import os
import resource
import sys
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import h5py
from rich.filesize import decimal

from lexome_protos.errors import ExhaustedError, LexomeError
from lexome_protos.settings import from_message, to_message
from lexome_server.importing import validation
from lexome_server.importing.native_format import read_native_checkpoint
from lexome_server.importing.pyndl_format import read_pyndl_weights
from lexome_server.storage.checkpoint_file import ARRAYS_GROUP, COUNTS_GROUP, FORMAT_ATTRIBUTE, write_checkpoint
from lexome_server.storage.corruption import get_errno

MIN_BYTES_PER_SECOND = 10**7  # the time limits grow with the data at this rate

_BASE_ADDRESS_SPACE_BYTES = 3 * 2**30
_BASE_CPU_SECONDS = 10
_MAX_BLOCK_BYTES = 2**27
_BLOCK_COPY_COUNT = 6  # two blocks are in progress, each as read, selected and converted
_ARRAY_COPY_COUNT = 3
_BYTES_PER_LABEL = 200


class ExitStatus(IntEnum):
    INVALID_FILE = 2  # the output is a message
    LIMIT_EXCEEDED = 3  # the output is a message
    OS_ERROR = 4  # the output is an errno
    BUFFER_TOO_SMALL = 5  # the output is the required size in bytes


class _BufferTooSmallError(Exception):
    """The conversion requires more memory than the parent has reserved. The argument is the size in bytes."""


class ConversionRequest(NamedTuple):
    source_path: str
    target_path: str
    setting_changes: dict[str, Any]
    max_memory_bytes: int  # for the imported model's matrices
    max_disk_bytes: int  # for the target file
    buffer_bytes: int  # the memory that the parent has reserved for this process, apart from the interpreter


def _convert_file(request: ConversionRequest) -> None:
    source_path = Path(request.source_path)
    if not h5py.h5f.is_hdf5(os.fsencode(source_path)):  # `h5py.is_hdf5` returns False for a failed `stat` too
        raise LexomeError("it is not an HDF5 or netCDF-4 file")
    setting_changes = from_message(to_message(request.setting_changes))  # restores the tuples that JSON lacks
    with h5py.File(source_path, "r", locking=False) as file:
        datasets = validation.collect_datasets(file, "", set())
        _check_sizes_and_raise_limits(datasets, request)
        if FORMAT_ATTRIBUTE in file.attrs:
            sources = read_native_checkpoint(source_path, datasets, setting_changes)
        else:
            sources = [read_pyndl_weights(datasets, setting_changes)]
        for source in sources:
            validation.check_contents(source.contents)
        target_bytes = sum(source.contents.size_bytes for source in sources)
        if target_bytes > request.max_disk_bytes:
            raise ExhaustedError(
                f"it requires {decimal(target_bytes)}, and the server's disk has {decimal(request.max_disk_bytes)} free"
            )
        write_checkpoint(Path(request.target_path), *[(source.contents, source.read_block) for source in sources])


def _check_sizes_and_raise_limits(datasets: dict[str, h5py.Dataset], request: ConversionRequest) -> None:
    """Check the declared sizes against `request`, and raise this process's CPU and memory limits accordingly."""
    count_bytes = _sum_group_bytes(datasets, COUNTS_GROUP)
    matrix_bytes = count_bytes + sum(dataset.nbytes for dataset in datasets.values() if dataset.ndim == 2)
    if matrix_bytes > request.max_memory_bytes:
        raise ExhaustedError(
            f"its matrices require {decimal(matrix_bytes)}, "
            f"and the server's memory budget is {decimal(request.max_memory_bytes)}"
        )
    for path, dataset in datasets.items():
        validation.check_dataset_storage(path, dataset)
    _set_soft_limit(resource.RLIMIT_CPU, _BASE_CPU_SECONDS + matrix_bytes // MIN_BYTES_PER_SECOND)
    array_bytes = _ARRAY_COPY_COUNT * (count_bytes + min(_sum_group_bytes(datasets, ARRAYS_GROUP), matrix_bytes))
    label_count = sum(dataset.size for dataset in datasets.values() if dataset.dtype.kind in "OS")
    block_bytes = _BLOCK_COPY_COUNT * min(matrix_bytes, _MAX_BLOCK_BYTES)
    required_bytes = array_bytes + _BYTES_PER_LABEL * label_count + block_bytes
    if required_bytes > request.buffer_bytes:
        raise _BufferTooSmallError(int(required_bytes))
    _limit_address_space(_BASE_ADDRESS_SPACE_BYTES + array_bytes)


def _sum_group_bytes(datasets: dict[str, h5py.Dataset], group_path: str) -> int:
    return sum(dataset.nbytes for path, dataset in datasets.items() if path.startswith(group_path))


def _set_soft_limit(resource_id: int, limit: int) -> None:
    _, hard_limit = resource.getrlimit(resource_id)
    soft_limit = limit if hard_limit == resource.RLIM_INFINITY else min(limit, hard_limit)
    resource.setrlimit(resource_id, (soft_limit, hard_limit))


def _limit_address_space(size_bytes: int) -> None:
    if sys.platform == "linux":
        _set_soft_limit(resource.RLIMIT_AS, size_bytes)


def _main() -> None:
    _set_soft_limit(resource.RLIMIT_CORE, 0)
    _set_soft_limit(resource.RLIMIT_CPU, _BASE_CPU_SECONDS)
    _limit_address_space(_BASE_ADDRESS_SPACE_BYTES)
    try:
        _convert_file(ConversionRequest(*json.load(sys.stdin)))
    except _BufferTooSmallError as error:
        print(error)
        sys.exit(ExitStatus.BUFFER_TOO_SMALL)
    except Exception as error:
        # HDF5 reports EINVAL for an invalid offset in a malformed file.
        error_number = get_errno(error)
        if error_number not in (None, 0, errno.EINVAL):
            print(error_number)
            sys.exit(ExitStatus.OS_ERROR)
        print(json.dumps(str(error) or repr(error)))
        sys.exit(ExitStatus.LIMIT_EXCEEDED if isinstance(error, ExhaustedError) else ExitStatus.INVALID_FILE)


if __name__ == "__main__":
    _main()
