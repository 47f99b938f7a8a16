"""A matrix product that accumulates in place. numpy has none, and scipy's wrapper holds the GIL."""

import ctypes

import numpy as np
import scipy.linalg.cython_blas  # noqa: F401  (loads scipy's BLAS, so that the thread limit below applies to it)
from numba.extending import get_cython_function_address
from threadpoolctl import threadpool_limits

from lexome_server.concurrency.parallel import parallel_map, split_range
from lexome_server.numerics.sparse_batch import Floats

# With BLAS's own thread pool, a query's small product would wait for a large product of background maintenance.
threadpool_limits(1, user_api="blas")

# A matrix product performs about this many multiplications in the time that a simple loop processes one element.
MULTIPLICATIONS_PER_ELEMENT = 8

_GemmFunction = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 13)
_GEMM_BY_DTYPE = {
    np.dtype(dtype): (_GemmFunction(get_cython_function_address("scipy.linalg.cython_blas", name)), scalar_type(1))
    for dtype, name, scalar_type in [("float32", "sgemm", ctypes.c_float), ("float64", "dgemm", ctypes.c_double)]
}
# Large enough to amortize the packing of `right`, and far below the limit of BLAS's 32-bit indices.
_MAX_ROWS_PER_TASK = 32768
_MAX_SERIAL_ROWS = 256


def add_product(out: Floats, left: Floats, right: Floats) -> None:
    """Compute `out += left @ right` on all cores, without the GIL.

    The rows of all three arrays must be contiguous. The row stride is arbitrary.

    Args:
        out: Shape (m, n).
        left: Shape (m, k).
        right: Shape (k, n).

    Raises:
        ValueError: The shapes are incompatible.
    """
    if out.shape != (left.shape[0], right.shape[1]) or left.shape[1] != right.shape[0]:
        raise ValueError(f"incompatible shapes for out += left @ right: {out.shape}, {left.shape} and {right.shape}")
    if out.size and left.size:
        element_count = out.size * max(1, left.shape[1] // MULTIPLICATIONS_PER_ELEMENT)
        row_slices = split_range(len(out), _MAX_ROWS_PER_TASK) if len(out) > _MAX_SERIAL_ROWS else [slice(None)]
        parallel_map(lambda rows: _call_gemm(out[rows], left[rows], right), row_slices, element_count)


def _call_gemm(out: Floats, left: Floats, right: Floats) -> None:
    # BLAS is column-major, so it computes outᵀ += rightᵀ leftᵀ.
    gemm, one = _GEMM_BY_DTYPE[out.dtype]
    gemm(
        b"N",
        b"N",
        _to_int_pointer(out.shape[1]),
        _to_int_pointer(out.shape[0]),
        _to_int_pointer(left.shape[1]),
        ctypes.byref(one),
        right.ctypes.data,
        _to_int_pointer(_get_leading_dimension(right)),
        left.ctypes.data,
        _to_int_pointer(_get_leading_dimension(left)),
        ctypes.byref(one),
        out.ctypes.data,
        _to_int_pointer(_get_leading_dimension(out)),
    )


def _get_leading_dimension(matrix: Floats) -> int:
    # numpy gives a single row an arbitrary stride, and BLAS rejects a stride that is shorter than the row.
    return int(max(matrix.strides[0] // matrix.itemsize, matrix.shape[1]))


def _to_int_pointer(value: int) -> object:
    return ctypes.byref(ctypes.c_int(value))
