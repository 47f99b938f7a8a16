"""Splitting a matrix into blocks of rows. This module imports no compiled code, so the import sandbox can use it."""

SMALL_BLOCK_ELEMENTS = 2**20
_MAX_BLOCK_ELEMENTS = 2**24
_TARGET_BLOCK_COUNT = 32
_CACHE_LINE_ELEMENTS = 16
_LARGE_ALIGNMENT_ROWS = 256


def split_row_ranges(row_count: int, column_count: int) -> list[range]:
    """Return consecutive row ranges whose blocks are small relative to the matrix. An empty matrix has none.

    The learners store matrices transposed, so the rows per block are rounded down to whole cache lines if possible.
    """
    if not column_count:
        return []
    block_row_count = max(row_count // _TARGET_BLOCK_COUNT, _CACHE_LINE_ELEMENTS, SMALL_BLOCK_ELEMENTS // column_count)
    block_row_count = max(1, min(block_row_count, _MAX_BLOCK_ELEMENTS // column_count))
    if block_row_count > _LARGE_ALIGNMENT_ROWS:
        block_row_count -= block_row_count % _LARGE_ALIGNMENT_ROWS
    elif block_row_count > _CACHE_LINE_ELEMENTS:
        block_row_count -= block_row_count % _CACHE_LINE_ELEMENTS
    return [range(start, min(start + block_row_count, row_count)) for start in range(0, row_count, block_row_count)]
