"""Conversion of a weight matrix in a text table or a DataArray to the netCDF-4 file that the server imports."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from lexome.io.formats import delimited
from lexome.io.formats.delimited import DelimitedTable, Row
from lexome.io.formula_escaping import unescape_formula
from lexome.io.sources import FileSource, LineReader
from lexome_protos.errors import InvalidInputError

_ELEMENTS_PER_BLOCK = 2**20
_HDF5_CHUNK_LENGTH = 256  # along each axis


@contextmanager
def prepare_import_file(weights: Any, encoding: str) -> Iterator[Path]:
    """Yield the path of an HDF5 file with `weights`: the file itself if it is HDF5, and otherwise a temporary one.

    Args:
        weights: A DataArray with the dimensions outcomes and cues, or the path of an HDF5 file or a text table.
        encoding: The text encoding of a table.

    Raises:
        NotFoundError: The file does not exist.
        InvalidInputError: `weights` has another type, or is not a labeled numeric matrix.
    """
    is_data_array = hasattr(weights, "dims")
    if not is_data_array and not isinstance(weights, str | os.PathLike):
        raise InvalidInputError(f"path must be a path or an xarray.DataArray, got {weights!r:.80}")
    source = None if is_data_array else FileSource(weights, encoding)
    if source and source.path and source.is_reiterable and h5py.is_hdf5(source.path):
        yield source.path
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_path = Path(temporary_directory, "weights.nc")
        with h5py.File(output_path, "w") as output_file:
            if source is None:
                _convert_data_array(weights, output_file)
            else:
                with source.open_lines() as lines:
                    _convert_table(lines, output_file)
        yield output_path


def _convert_data_array(array: Any, output_file: h5py.File) -> None:
    if array.ndim != 2 or array.dtype.kind not in "fiu":
        raise InvalidInputError(
            f"the weights must be numbers with the dimensions outcomes and cues, got {array.dtype} with {array.dims}"
        )
    dataset = output_file.create_dataset("weights", data=array.values)
    dataset.attrs.update({str(name): value for name, value in array.attrs.items() if isinstance(value, str)})
    labels_by_dimension = {str(dimension): list(map(str, array[dimension].values)) for dimension in array.dims}
    _attach_labels(dataset, labels_by_dimension)


def _convert_table(lines: LineReader, output_file: h5py.File) -> None:
    """Convert a table with one row per cue, as in R, or one per outcome if its first column is named "outcomes"."""
    source = lines.source
    # HDF5 with a corrupt signature is not recognized by h5py, and arrives here.
    is_binary = any("\0" in line or "\x1a" in line for line in lines.sample_lines())
    table = None if is_binary else _detect_table(lines)
    rows = table.iter_rows() if table else iter([])
    first_row = next(rows, None)
    if table is None or first_row is None:
        raise InvalidInputError(f"cannot import {source.name}: it is neither HDF5, netCDF-4, nor a table of weights")
    _, first_cells = first_row
    has_corner_cell = len(table.column_names) >= len(first_cells)
    corner_name = table.column_names[0].lower() if has_corner_cell else ""
    column_labels = table.column_names[1:] if has_corner_cell else table.column_names
    if corner_name not in ("", "cues", "cue", "outcomes") and delimited.is_number(first_cells[0]):
        raise InvalidInputError(f"cannot import {source.name}: its rows have no labels; save it with row names")
    dataset, row_labels = _write_rows(table, chain([first_row], rows), len(column_labels), output_file)
    if decoding_error := source.find_decoding_error("".join(row_labels + column_labels)):
        raise InvalidInputError(f"cannot import {source.name}: {decoding_error}")
    if corner_name == "outcomes":  # the layout of `lexome weights`, which escapes formulas
        outcomes = list(map(unescape_formula, row_labels))
        cues = list(map(unescape_formula, column_labels))
        _attach_labels(dataset, {"outcomes": outcomes, "cues": cues})
    else:
        _attach_labels(dataset, {"cues": row_labels, "outcomes": column_labels})


def _detect_table(lines: LineReader) -> DelimitedTable | None:
    """Detect the separator from the header and the first row. The header may lack the corner cell, as in R."""
    header_line = lines.peek_line(0) or ""
    first_row_line = lines.peek_line(1) or ""
    for separator in "\t;, ":  # the semicolon precedes the comma, which is then a decimal separator
        names = delimited.split_line(header_line, separator)
        cells = delimited.split_line(first_row_line, separator)
        if len(cells) > 1 and delimited.is_number(cells[-1].replace("NA", "0")) and len(cells) - len(names) in (0, 1):
            return DelimitedTable(lines, names, separator, is_quoted=header_line.startswith('"'), first_row_index=1)
    return None


def _write_rows(
    table: DelimitedTable, rows: Iterator[Row], column_count: int, output_file: h5py.File
) -> tuple[h5py.Dataset, list[str]]:
    """Stream `rows` into a new dataset of shape (row_count, column_count). Return it and the row labels."""
    dataset = output_file.create_dataset(
        "weights", (0, column_count), "f8", maxshape=(None, None), chunks=(_HDF5_CHUNK_LENGTH, _HDF5_CHUNK_LENGTH)
    )
    rows_per_block = max(1, _ELEMENTS_PER_BLOCK // column_count // _HDF5_CHUNK_LENGTH) * _HDF5_CHUNK_LENGTH
    row_labels: list[str] = []
    while block := list(islice(rows, rows_per_block)):
        dataset.resize(len(row_labels) + len(block), axis=0)
        dataset[len(row_labels) :] = [_parse_weights(table, row, column_count) for row in block]
        row_labels += [cells[0] for _, cells in block]
    return dataset, row_labels


def _parse_weights(table: DelimitedTable, row: Row, column_count: int) -> NDArray[np.float64]:
    """Convert the cells after the row's label to an array of shape (column_count,)."""
    line_number, cells = row
    weight_cells = cells[1:]
    try:
        if len(weight_cells) != column_count:
            raise ValueError(f"the row has {len(weight_cells):,} weights, but the header has {column_count:,} labels")
        if table.separator == ";":
            weight_cells = [cell.replace(",", ".") for cell in weight_cells]
        return np.array(weight_cells, float)
    except ValueError as error:
        raise InvalidInputError(f"{table.lines.source.name}, line {line_number}: {error}") from None


def _attach_labels(dataset: h5py.Dataset, labels_by_dimension: dict[str, list[str]]) -> None:
    """Store each axis's labels as an HDF5 dimension scale, which is netCDF-4's form of a coordinate."""
    for axis, (dimension, labels) in enumerate(labels_by_dimension.items()):
        if any("\0" in label for label in labels):
            raise InvalidInputError(f"a label of the dimension {dimension} contains NUL")
        scale = dataset.file.create_dataset(dimension, data=np.array(labels, object), dtype=h5py.string_dtype())
        scale.make_scale(dimension)
        dataset.dims[axis].attach_scale(scale)
