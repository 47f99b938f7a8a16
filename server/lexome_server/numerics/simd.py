"""SIMD intrinsics for numba kernels. A vector is 64 adjacent elements of a matrix row, held in registers.

If a kernel loops over arrays instead, its accumulators go through memory, because the compiler cannot prove that they
do not alias the matrix. LLVM splits a vector into the registers that the processor has.

Matrix rows must be contiguous. No index is bounds-checked. Each function below runs at compile time: it receives
numba types, and returns a signature and a code generator.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, register_model

VECTOR_WIDTH = 64
CACHE_LINE_BYTES = 64

intrinsic: Callable[[Callable[..., Any]], Any] = extending.intrinsic

_INT32 = ir.IntType(32)


def round_up_to_vector_width(column_count: int) -> int:
    return -(-column_count // VECTOR_WIDTH) * VECTOR_WIDTH


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(name=f"Vector({dtype})")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector_type: _VectorType) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, VECTOR_WIDTH))


def _emit_pointer(context: Any, builder: Any, matrix_type: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Emit a pointer to the vector that starts at `matrix[row, column]`."""
    array = context.make_array(matrix_type)(context, builder, matrix)
    row_stride = builder.extract_value(array.strides, 0)
    pointer = builder.gep(cgutils.pointer_add(builder, array.data, builder.mul(row, row_stride)), [column])
    return builder.bitcast(pointer, context.get_value_type(_VectorType(matrix_type.dtype)).as_pointer())


def _emit_broadcast(builder: Any, scalar: Any) -> Any:
    """Emit a vector that has `scalar` in every lane."""
    zeros = ir.VectorType(scalar.type, VECTOR_WIDTH)(None)
    first_lane = builder.insert_element(zeros, scalar, _INT32(0))
    return builder.shuffle_vector(first_lane, zeros, ir.VectorType(_INT32, VECTOR_WIDTH)(None))


def _emit_slice(builder: Any, vector: Any, lanes: range) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, len(lanes))(list(lanes)))


@intrinsic
def zero_vector(_: Any, matrix: Any) -> Any:
    """Return a vector of zeros with the dtype of `matrix`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.get_value_type(signature.return_type)(None)

    return _VectorType(matrix.dtype)(matrix), generate_code


@intrinsic
def load_vector(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Return `matrix[row, column : column + VECTOR_WIDTH]`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_emit_pointer(context, builder, matrix, *arguments), align=4)

    return _VectorType(matrix.dtype)(matrix, types.intp, types.intp), generate_code


@intrinsic
def store_vector(_: Any, matrix: Any, row: Any, column: Any, vector: Any) -> Any:
    """Assign `vector` to `matrix[row, column : column + VECTOR_WIDTH]`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[3], _emit_pointer(context, builder, matrix, *arguments[:3]), align=4)

    return types.void(matrix, types.intp, types.intp, vector), generate_code


@intrinsic
def prefetch_vector(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Start loading the vector at `matrix[row, column]` into the cache. An invalid address has no effect."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _emit_pointer(context, builder, matrix, *arguments)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        for offset in range(0, VECTOR_WIDTH * matrix.dtype.bitwidth // 8, CACHE_LINE_BYTES):
            cache_line = cgutils.pointer_add(builder, pointer, offset, cgutils.voidptr_t)
            # The constants select a read, the highest locality, and the data cache.
            builder.call(function, [cache_line, _INT32(0), _INT32(3), _INT32(1)])

    return types.void(matrix, types.intp, types.intp), generate_code


@intrinsic
def scale_vector(_: Any, factor: Any, vector: Any) -> Any:
    """Return `factor * vector`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fmul(_emit_broadcast(builder, arguments[0]), arguments[1])

    return vector(vector.dtype, vector), generate_code


@intrinsic
def add_scaled(_: Any, total: Any, factor: Any, vector: Any) -> Any:
    """Return `total + factor * vector`, as a fused multiply-add if the processor has one."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        product = builder.fmul(_emit_broadcast(builder, arguments[1]), arguments[2], flags=["contract"])
        return builder.fadd(arguments[0], product, flags=["contract"])

    return total(total, total.dtype, vector), generate_code


@intrinsic
def dot_product(_: Any, left: Any, right: Any) -> Any:
    """Return the sum of `left * right`, by a pairwise reduction whose order is fixed."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        terms = builder.fmul(*arguments, flags=["contract"])
        while terms.type.count > 1:
            half_count = terms.type.count // 2
            low_half = _emit_slice(builder, terms, range(half_count))
            high_half = _emit_slice(builder, terms, range(half_count, 2 * half_count))
            terms = builder.fadd(low_half, high_half, flags=["contract"])
        return builder.extract_element(terms, _INT32(0))

    return left.dtype(left, right), generate_code


@intrinsic
def flush_to_zero(_: Any, vector: Any) -> Any:
    """Return `vector` with 0 in place of every element whose square would be denormal.

    A decaying weight would otherwise stay at a denormal value, which slows some processors severely.
    """
    min_magnitude = 2.0 ** (-63 if vector.dtype.bitwidth == 32 else -511)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        [elements] = arguments
        element_type = elements.type.element
        is_below = builder.fcmp_ordered("<", elements, _emit_broadcast(builder, element_type(min_magnitude)))
        is_above = builder.fcmp_ordered(">", elements, _emit_broadcast(builder, element_type(-min_magnitude)))
        return builder.select(builder.and_(is_below, is_above), elements.type(None), elements)

    return vector(vector), generate_code
