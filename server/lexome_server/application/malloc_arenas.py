"""A limit on glibc's malloc arenas, each of which retains freed request buffers."""

import ctypes
import platform

# From malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8

_MAX_ARENA_COUNT = 2
_MMAP_THRESHOLD_BYTES = 32 * 2**20  # this and the next are the maxima of glibc's own dynamic adjustment
_TRIM_THRESHOLD_BYTES = 64 * 2**20


def limit_malloc_arenas() -> None:
    """Make the process's threads share a few arenas. Call it before the server starts its threads.

    By default there are up to eight for each core, and each retains its own freed memory. Calls run on many
    threads, so resident memory would grow with the number of cores even though few calls are active at once.

    The thresholds keep the shared arenas from returning memory to the kernel after each batch, which slows bulk
    learning.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_ARENA_MAX, _MAX_ARENA_COUNT)
        libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)
