"""Just-in-time compilation of kernels with numba, and their on-disk cache.

The cache is keyed by a hash of the modules that define kernels. A constant or a NamedTuple that a kernel uses must
therefore be defined in such a module too.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])

# One kernel passes this to another in place of 0, since numba compiles a separate version for a literal argument.
ZERO = cast(int, np.int64(0))


def _hash_kernel_sources() -> str:
    """Return a digest of all modules of the package that define kernels or intrinsics, including this one."""
    sources = (path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("[a-z]*.py")))
    kernel_sources = (source for source in sources if b"@kernel" in source or b"@intrinsic" in source)
    return hashlib.sha256(b"".join(kernel_sources)).hexdigest()


_SOURCE_HASH = _hash_kernel_sources()[:12]


@cache
def _delete_stale_cache_files(cache_directory: Path) -> None:
    """Delete the files of other source versions. A running server of such a version recompiles what it lacks."""
    for path in cache_directory.glob("*.nb[ci]"):
        if _SOURCE_HASH not in path.name:
            with suppress(OSError):
                path.unlink()


def kernel(function: Function) -> Function:
    """Decorate a serial function to be compiled, to run without the GIL, and to be cached on disk if possible.

    Use `parallel_map` for threads: numba's parallel mode can abort the process when two threads enter it.
    """
    dispatcher = numba.njit(nogil=True, error_model="numpy")(function)
    # numba detects changes only in the kernel's own file, so after an upgrade it would run stale code of callees in
    # other files. It names cache files after the function, so the hash in the name gives each version its own files.
    qualified_name = function.__qualname__
    function.__qualname__ = f"{qualified_name}.{_SOURCE_HASH}"
    # Without a writable cache directory, every process compiles again. The temporary directory is not a safe
    # fallback: the cache consists of pickles, so anyone who can write there could run code in the server.
    with suppress(RuntimeError):
        dispatcher.enable_caching()
        _delete_stale_cache_files(Path(dispatcher.stats.cache_path))
    function.__qualname__ = qualified_name
    return cast(Function, dispatcher)
