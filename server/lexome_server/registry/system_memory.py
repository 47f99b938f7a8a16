"""How much memory the host and its control groups allow the server."""

from pathlib import Path

import psutil

from lexome_server.concurrency.cgroups import read_memory_limits

_BASE_PROCESS_BYTES = 300 * 10**6  # the server without any model
_MODEL_FRACTION = 0.85  # the remainder is for requests in progress


def get_memory_limit(root: Path = Path("/")) -> int:
    """Return the host's memory in bytes, or the lowest control group limit if that is less."""
    return min([psutil.virtual_memory().total, *read_memory_limits(root)])


def compute_default_budget(root: Path = Path("/")) -> int:
    """Return the default of `--memory` in bytes."""
    memory_limit = get_memory_limit(root)
    return max(int(_MODEL_FRACTION * memory_limit) - _BASE_PROCESS_BYTES, memory_limit // 8)
