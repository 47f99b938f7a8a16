"""Data parallelism on a shared thread pool."""

import math
import operator
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from pathlib import Path
from typing import TypeVar

import numba
import numpy as np

from lexome_server.concurrency.cgroups import read_cpu_quotas

Item = TypeVar("Item")
Result = TypeVar("Result")
ArrayT = TypeVar("ArrayT")


def get_thread_count(root: Path = Path("/")) -> int:
    """Return NUMBA_NUM_THREADS if it is set, and otherwise the usable cores, limited by any control group's quota."""
    quotas = [] if "NUMBA_NUM_THREADS" in os.environ else read_cpu_quotas(root)
    return min([int(numba.config.NUMBA_NUM_THREADS), *map(math.ceil, quotas)])


THREAD_COUNT = get_thread_count()  # also bounds the solver's BLAS threads; the server's own BLAS has one
# A loop over this many array elements takes about 100 µs, which is the cost of waking a thread.
MIN_PARALLEL_ELEMENTS = 2_000_000
_BACKGROUND_NICENESS = min(19, os.nice(0) + 5)


def lower_thread_priority() -> None:
    """Lower the calling thread's scheduling priority, so that the threads that serve queries preempt it."""
    if sys.platform == "linux":  # on other systems, the priority applies to the whole process
        os.setpriority(os.PRIO_PROCESS, 0, _BACKGROUND_NICENESS)


_thread_pool = ThreadPoolExecutor(THREAD_COUNT, "lexome-compute", initializer=lower_thread_priority)


def parallel_map(function: Callable[[Item], Result], items: Sequence[Item], element_count: int) -> list[Result]:
    """Return `[function(item) for item in items]`, computed on several threads if the work is large enough.

    The calling thread takes part, and processes all items itself if the pool is busy. A query therefore never
    queues behind background maintenance.

    Args:
        function: Called once for each item, with numpy's overflow warnings suppressed.
        items: The independent units of work.
        element_count: The total work, as the number of array elements that a simple loop processes in the same time.
    """
    worker_count = min(THREAD_COUNT, len(items)) - 1
    if worker_count < 1 or element_count < MIN_PARALLEL_ELEMENTS:
        return _map_without_overflow_warnings(function, items)
    results: dict[int, Result] = {}
    remaining_items = enumerate(items)

    def process_item(indexed_item: tuple[int, Item]) -> None:
        index, item = indexed_item
        results[index] = function(item)

    process_remaining_items = partial(_map_without_overflow_warnings, process_item, remaining_items)
    futures = [_thread_pool.submit(process_remaining_items) for _ in range(worker_count)]
    try:
        process_remaining_items()
    finally:
        for future in futures:
            if not future.cancel():
                future.result()
    return [results[index] for index in range(len(items))]


# A dry run may overflow after an event that the divergence check then rejects.
@np.errstate(over="ignore", invalid="ignore")
def _map_without_overflow_warnings(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    return list(map(function, items))


def sum_arrays(arrays: Sequence[ArrayT]) -> ArrayT:
    """Return the elementwise sum of `arrays`, from left to right. A single array is returned without a copy."""
    return reduce(operator.add, arrays)


def split_range(length: int, max_slice_length: int) -> list[slice]:
    """Split `range(length)` into slices of nearly equal length, whose number is a multiple of `THREAD_COUNT`."""
    slice_count = THREAD_COUNT * -(-length // (THREAD_COUNT * max_slice_length))
    return [slice(length * index // slice_count, length * (index + 1) // slice_count) for index in range(slice_count)]
