"""Reading and writing the HDF5 checkpoint format that docs/storage.md specifies."""

import copy
import errno
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np
from numpy.typing import NDArray

from lexome_protos.errors import DamagedError, LexomeError
from lexome_server.concurrency.progress import report_progress
from lexome_server.learners.kinds import MATRIX_SPECS
from lexome_server.learners.spec import WEIGHT_MATRIX
from lexome_server.numerics.chunking import split_row_ranges
from lexome_server.storage.checkpoint_contents import BlockReader, CheckpointContents, CheckpointMetadata, WeightBlock
from lexome_server.storage.corruption import FailedCheckError, is_corruption
from lexome_server.storage.deferred_error_file import DeferredErrorFile
from lexome_server.storage.sequence_names import migrate_sequence_keys
from lexome_server.storage.trailer_checksum import verify_trailer_checksum, write_trailer_checksum

FORMAT_VERSION = 2
_READABLE_FORMAT_VERSIONS = (1, FORMAT_VERSION)  # format 1 has sequence names in plaintext

FORMAT_ATTRIBUTE = "lexome_format"
_CREATED_ATTRIBUTE = "lexome_created"
_METADATA_ATTRIBUTE = "lexome_facts"
_DIGEST_ATTRIBUTE = "lexome_digest"

# xarray and pyndl require a single variable at the root, so all datasets except the weights are in a group.
MATRIX_PATHS = {name: name if matrix == WEIGHT_MATRIX else f"state/{name}" for name, matrix in MATRIX_SPECS.items()}
ARRAYS_GROUP = "state/arrays"
COUNTS_GROUP = "state/counts"
SOLVED_GROUP = "solved"  # has the same layout as the root
_CUE_FREQUENCIES_PATH = "state/cue_frequencies"
_COUNT_PATHS = [
    f"{COUNTS_GROUP}/{columns}/{array}" for columns in ("cues", "outcomes") for array in ("data", "indices", "indptr")
]

_MAX_CACHED_MATRIX_BYTES = 2**28


def write_checkpoint(path: Path, *sections: tuple[CheckpointContents, BlockReader]) -> None:
    """Write a checkpoint file, without syncing it.

    Args:
        path: The file to create or overwrite.
        sections: The model's section, optionally followed by the section of its solved scores.

    Raises:
        LexomeError: A matrix or an array has a non-finite value.
    """
    excluded_byte_ranges = []
    with DeferredErrorFile(path) as raw_file, h5py.File(raw_file, "w") as file:
        for group_name, (contents, read_block) in zip(["/", SOLVED_GROUP], sections, strict=False):
            datasets = _write_section(file.require_group(group_name), raw_file, contents, read_block)
            excluded_byte_ranges += [(dataset.id.get_offset(), dataset.nbytes) for dataset in datasets if dataset.size]
        file.attrs[FORMAT_ATTRIBUTE] = FORMAT_VERSION
        file.attrs[_CREATED_ATTRIBUTE] = datetime.now(UTC).isoformat(timespec="milliseconds")
    write_trailer_checksum(path, excluded_byte_ranges)


def _write_section(
    group: h5py.Group, raw_file: DeferredErrorFile, contents: CheckpointContents, read_block: BlockReader
) -> list[h5py.Dataset]:
    """Write one section, and return its large datasets, which the trailer checksum excludes."""
    metadata_text = contents.metadata.serialize()
    digest = contents.start_digest(metadata_text)

    def read_and_hash_block(matrix_name: str, rows: range) -> WeightBlock:
        block = read_block(matrix_name, rows, contents.get_matrix_shape(matrix_name)[1])
        _check_finite(matrix_name, block)
        digest.update(block.data)
        return block

    large_datasets = [
        group.create_dataset(path, data=array) for path, array in zip(_COUNT_PATHS, contents.counts, strict=False)
    ]
    for matrix_name in contents.matrices:
        shape = contents.get_matrix_shape(matrix_name)
        dataset = group.create_dataset(MATRIX_PATHS[matrix_name], shape, contents.metadata.settings.dtype)
        for rows, block in _prefetch_blocks(partial(read_and_hash_block, matrix_name), split_row_ranges(*shape)):
            dataset[rows.start : rows.stop] = block
            raw_file.raise_if_failed()
            if dataset.nbytes > _MAX_CACHED_MATRIX_BYTES:
                _evict_from_page_cache(raw_file.fileno(), raw_file.tell())
        large_datasets.append(dataset)
    for name, array in contents.arrays.items():
        _check_finite(name, array)
        group[f"{ARRAYS_GROUP}/{name}"] = array
    _write_labels(group, contents)
    group.attrs[_METADATA_ATTRIBUTE] = metadata_text
    group.attrs[_DIGEST_ATTRIBUTE] = digest.hexdigest()
    return large_datasets


def _write_labels(group: h5py.Group, contents: CheckpointContents) -> None:
    """Write the labels and the cue frequencies, and annotate the weights as xarray and pyndl expect."""
    has_weights = WEIGHT_MATRIX.name in contents.matrices
    for axis, (name, labels) in enumerate([("outcomes", contents.outcomes), ("cues", contents.cues)]):
        scale = group.create_dataset(name, data=np.array(labels, object), dtype=h5py.string_dtype())
        scale.make_scale(name)
        if has_weights:
            group[WEIGHT_MATRIX.name].dims[axis].attach_scale(scale)
    group[_CUE_FREQUENCIES_PATH] = contents.cue_frequencies
    if has_weights:
        group[WEIGHT_MATRIX.name].attrs["number_events"] = str(contents.metadata.events_seen)


def _check_finite(name: str, array: NDArray[Any]) -> None:
    if not np.isfinite(array).all():
        raise LexomeError(f"{name} has non-finite values")


class CheckpointFile:
    """An open checkpoint. A failed checksum or format check raises DamagedError, and a failed read OSError.

    Attributes:
        metadata: The section's metadata, with sequence names hashed.
        digest: The stored digest of the section. `iter_blocks` and `verify_checksums` verify it.
        created: The time of writing, in ISO 8601.
        has_plaintext_names: Whether the file is in format 1 and contains sequence names.
    """

    def __init__(self, path: Path, display_name: str | None = None, verify_trailer: bool = True) -> None:
        """Open `path`. Without `verify_trailer`, a malformed file can crash the process in the HDF5 library."""
        self.path = path
        self._display_name = display_name or f"{path.parent.name}/{path.name}"
        self._is_structure_verified = verify_trailer
        with self._translate_errors(), ExitStack() as resources:
            if verify_trailer:
                verify_trailer_checksum(path)
            self._file = resources.enter_context(h5py.File(path, "r", locking=False))
            self._format_version = int(self._file.attrs[FORMAT_ATTRIBUTE])
            if self._format_version not in _READABLE_FORMAT_VERSIONS:
                # This is not corruption: recovery must not fall back from this file, or rename it.
                raise LexomeError(
                    f"{self._display_name} has format {self._format_version}, "
                    f"and this Lexome reads formats up to {FORMAT_VERSION}"
                )
            self.created: str = self._file.attrs[_CREATED_ATTRIBUTE]
            self._select_section(self._file)
            resources.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def open_solved_section(self) -> Self | None:
        """Return a view of the section with the solved scores, or None. It is valid until this file is closed."""
        with self._translate_errors():
            if self._group is not self._file or SOLVED_GROUP not in self._file:
                return None
            section = copy.copy(self)
            section._select_section(self._file[SOLVED_GROUP])
        return section

    def read_contents(self, with_counts: bool = True) -> CheckpointContents:
        lazy_contents = self._read_lazy_contents()
        with self._translate_errors():
            arrays = {name: dataset[()] for name, dataset in lazy_contents.arrays.items()}
        return replace(lazy_contents, counts=self.read_counts() if with_counts else [], arrays=arrays)

    def read_counts(self) -> list[NDArray[Any]]:
        """Return the CSR arrays of CᵀC and CᵀT, or an empty list if the model does not keep counts."""
        with self._translate_errors():
            return [self._group[path][:] for path in _COUNT_PATHS if path in self._group]

    def count_entries(self) -> list[int]:
        """Return the number of stored entries of CᵀC and of CᵀT, without reading them."""
        return [len(self._group[path]) for path in _COUNT_PATHS if path.endswith("/data") and path in self._group]

    def read_weights(self, outcome_range: range) -> WeightBlock:
        """Return rows of W, shape (len(outcome_range), cue_count). Call `verify_checksums` first."""
        return self._read_block(WEIGHT_MATRIX.name, outcome_range)

    def write_copy(self, path: Path) -> None:
        """Write all sections to `path` in the current format. Call `verify_checksums` first."""
        sections = [section for section in (self, self.open_solved_section()) if section is not None]
        write_checkpoint(path, *[(section.read_contents(), section._read_block) for section in sections])

    def iter_blocks(self, contents: CheckpointContents) -> Iterator[tuple[str, range, WeightBlock]]:
        """Yield the matrix name, the row range and the elements of each block, and finally verify the digest."""
        with self._translate_errors():
            digest = contents.start_digest(self._metadata_text)
            dtype = self.metadata.settings.dtype
            for matrix_name in contents.matrices:
                dataset = self._group[MATRIX_PATHS[matrix_name]]
                shape = contents.get_matrix_shape(matrix_name)
                if (dataset.shape, dataset.dtype) != (shape, dtype):
                    raise FailedCheckError(
                        f"{matrix_name} must be {dtype} of shape {shape}, got {dataset.dtype} of shape {dataset.shape}"
                    )
                for rows, block in _prefetch_blocks(partial(_read_rows, dataset), split_row_ranges(*shape)):
                    digest.update(block.data)
                    yield matrix_name, rows, block
            if digest.hexdigest() != self.digest:
                raise FailedCheckError("its contents do not match their digest")

    def verify_checksums(self) -> None:
        """Verify the digests of all sections. Only the labels and the current blocks are held in memory."""
        for _ in self.iter_blocks(self._read_lazy_contents()):
            pass
        solved_section = self.open_solved_section()
        if solved_section:
            solved_section.verify_checksums()

    def build_corruption_error(self, cause: Exception) -> DamagedError:
        return DamagedError(f"{self._display_name} is damaged: {cause}")

    def _select_section(self, group: h5py.Group) -> None:
        self._group = group
        self._metadata_text: str = group.attrs[_METADATA_ATTRIBUTE]
        self.digest: str = group.attrs[_DIGEST_ATTRIBUTE]
        try:
            self.metadata = CheckpointMetadata.deserialize(self._metadata_text)
        except (KeyError, ValueError, TypeError) as error:
            raise FailedCheckError(f"its metadata is malformed: {error}") from error
        self.has_plaintext_names = False
        if self._format_version == 1 and self.metadata.sequences:
            if not all(isinstance(key, str) for key in self.metadata.sequences):
                raise FailedCheckError("its sequence names are not strings")
            keys = migrate_sequence_keys(self.metadata.sequences)
            self.has_plaintext_names = keys != self.metadata.sequences
            self.metadata = replace(self.metadata, sequences=keys)

    def _read_lazy_contents(self) -> CheckpointContents:
        """Return the contents with HDF5 datasets in place of the arrays in `counts` and `arrays`."""
        group = self._group
        with self._translate_errors():
            # `get` and `items` would report a failed read as a missing object.
            array_names = list(group[ARRAYS_GROUP]) if ARRAYS_GROUP in group else []
            return CheckpointContents(
                metadata=self.metadata,
                cues=group["cues"].asstr()[:].tolist(),
                outcomes=group["outcomes"].asstr()[:].tolist(),
                cue_frequencies=group[_CUE_FREQUENCIES_PATH][:],
                matrices=[name for name, path in MATRIX_PATHS.items() if path in group],
                counts=[group[path] for path in _COUNT_PATHS if path in group],
                arrays={name: group[ARRAYS_GROUP][name] for name in array_names},
            )

    def _read_block(self, matrix_name: str, rows: range, _column_count: int = 0) -> WeightBlock:
        with self._translate_errors():
            return _read_rows(self._group[MATRIX_PATHS[matrix_name]], rows)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
            if isinstance(error, OSError) and error.errno is not None:
                raise
            if is_corruption(error) or not self._is_structure_verified:
                raise self.build_corruption_error(error) from error
            # The trailer checksum matched, so HDF5 failed on a read for which h5py reports no errno.
            raise OSError(errno.EIO, f"cannot read {self._display_name}: {error}") from error


def _prefetch_blocks(
    read_block: Callable[[range], WeightBlock], row_ranges: list[range]
) -> Iterator[tuple[range, WeightBlock]]:
    """Yield each range with its block. A thread reads the next block while the caller processes the current one."""
    with ThreadPoolExecutor(1) as pool:
        prefetched_blocks: list[Future[WeightBlock]] = []
        for index, rows in enumerate(row_ranges):
            # The first block is read in this thread, so that a small matrix starts no other.
            block = prefetched_blocks.pop().result() if prefetched_blocks else read_block(rows)
            if index + 1 < len(row_ranges):
                prefetched_blocks.append(pool.submit(read_block, row_ranges[index + 1]))
            yield rows, block
            report_progress()


def _read_rows(dataset: h5py.Dataset, rows: range) -> WeightBlock:
    block: WeightBlock = dataset[rows.start : rows.stop]
    if dataset.nbytes > _MAX_CACHED_MATRIX_BYTES:
        dataset_offset = dataset.id.get_offset()
        if dataset_offset:
            _evict_from_page_cache(dataset.file.id.get_vfd_handle(), dataset_offset + rows.stop * block.strides[0])
    return block


def _evict_from_page_cache(descriptor: int, end_offset: int) -> None:
    """Start writeback of the bytes before `end_offset`, and drop their clean pages.

    Reusing these pages is much faster than filling all free memory with the file.
    """
    if sys.platform == "linux":
        os.posix_fadvise(descriptor, 0, end_offset, os.POSIX_FADV_DONTNEED)
