"""The checks that an untrusted HDF5 file must pass. Each raises ValueError."""

import math
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from lexome_protos.limits import MAX_LABEL_BYTES
from lexome_server.learners.spec import Capability
from lexome_server.model.learner_registry import get_learner_spec, has_capability
from lexome_server.storage.checkpoint_contents import CheckpointContents
from lexome_server.storage.checkpoint_file import COUNTS_GROUP

_MAX_ABSOLUTE_WEIGHT = 1e18  # so that no activation overflows float32
_MAX_OBJECT_COUNT = 64
_MAX_LABEL_COUNT = 10_000_000
_COUNTER_LIMIT = 2**62  # so that further learning does not overflow int64
_ALLOWED_FILTERS = {h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_FLETCHER32}
_CSR_DTYPE_KINDS = ["f", "i", "i"]  # of `data`, `indices` and `indptr`


def collect_datasets(group: h5py.Group, path_prefix: str, visited_paths: set[str]) -> dict[str, h5py.Dataset]:
    """Return all datasets under `group` by path. Reject links, external storage, and too many objects or a cycle."""
    datasets: dict[str, h5py.Dataset] = {}
    for name in group:
        path = path_prefix + name
        visited_paths.add(path)
        if len(visited_paths) > _MAX_OBJECT_COUNT:
            raise ValueError(f"it has more than {_MAX_OBJECT_COUNT} objects")
        if not isinstance(group.get(name, getlink=True), h5py.HardLink):
            raise ValueError(f"{path} is a link")
        member = group[name]
        if isinstance(member, h5py.Group):
            datasets |= collect_datasets(member, f"{path}/", visited_paths)
        elif isinstance(member, h5py.Dataset):
            if member.is_virtual or member.external:
                raise ValueError(f"{path} is stored in another file")
            datasets[path] = member
    return datasets


def check_dataset_storage(path: str, dataset: h5py.Dataset) -> None:
    """Check a dataset's filters and declared size, without reading its elements."""
    properties = dataset.id.get_create_plist()
    if {properties.get_filter(index)[0] for index in range(properties.get_nfilters())} - _ALLOWED_FILTERS:
        raise ValueError(f"{path} uses a compression filter other than gzip")
    if dataset.ndim != 2 and dataset.size > _MAX_LABEL_COUNT and not path.startswith(COUNTS_GROUP):
        raise ValueError(f"{path} has more than {_MAX_LABEL_COUNT:,} items")
    if dataset.chunks:
        axis_lengths = zip(dataset.shape, dataset.chunks, strict=True)
        chunk_count = math.prod(-(-length // chunk_length) for length, chunk_length in axis_lengths)
        is_complete = dataset.id.get_num_chunks() >= chunk_count
    else:
        is_complete = not dataset.size or dataset.id.get_storage_size() > 0
    if not is_complete:
        raise ValueError(f"{path} declares more data than the file contains")


def check_value_range(name: str, array: NDArray[Any]) -> None:
    is_numeric = array.dtype.kind in "fiu"
    if not (is_numeric and ((array >= -_MAX_ABSOLUTE_WEIGHT) & (array <= _MAX_ABSOLUTE_WEIGHT)).all()):
        raise ValueError(f"{name:.80} has values that are not numbers within ±{_MAX_ABSOLUTE_WEIGHT:g}")


def check_contents(contents: CheckpointContents) -> None:
    """Check the invariants that the kernels, which have no bounds checks, depend on.

    The learner checks the shapes of its state arrays when it loads them. Settings that are invalid for the model's size
    raise InvalidInputError.
    """
    settings = contents.metadata.settings
    _check_labels("cues", contents.cues)
    _check_labels("outcomes", contents.outcomes)
    if get_learner_spec(settings).find_matrix_set(contents.matrices) is None:
        raise ValueError(f"its matrices {contents.matrices} are not valid for this {settings.kind} model")
    _check_metadata(contents)
    _check_cue_frequencies(contents.cue_frequencies, len(contents.cues))
    for name, array in contents.arrays.items():
        check_value_range(name, array)
    if has_capability(settings, Capability.AUTO_ASSOCIATION) and contents.cues != contents.outcomes:
        raise ValueError("an auto-associator's outcomes must be its cues, in the same order")
    settings.check_model_size(len(contents.cues), len(contents.outcomes))
    if settings.outcomes and not set(contents.outcomes) <= set(settings.outcomes):
        raise ValueError("it has outcomes that are not in the setting `outcomes`")
    if contents.counts or (settings.keep_counts and contents.cues):
        _check_cooccurrence_counts(contents)


def _check_labels(noun: str, labels: list[str]) -> None:
    if len(set(labels)) < len(labels) or not all(0 < len(label.encode()) <= MAX_LABEL_BYTES for label in labels):
        raise ValueError(f"its {noun} must be distinct, and have 1 to {MAX_LABEL_BYTES:,} bytes each")
    if any("\0" in label for label in labels):
        raise ValueError(f"one of its {noun} contains a NUL character")


def _check_metadata(contents: CheckpointContents) -> None:
    metadata = contents.metadata
    if type(metadata.sequences) is not list:
        raise ValueError(f"its sequences must be a list, got {metadata.sequences!r:.80}")
    for name, value, max_value in (
        ("events_seen", metadata.events_seen, _COUNTER_LIMIT - 1),
        ("overshoots", metadata.overshoots, _COUNTER_LIMIT - 1),
        ("largest_outcome_set", metadata.largest_outcome_set, len(contents.outcomes)),
    ):
        if type(value) is not int or not 0 <= value <= max_value:
            raise ValueError(f"its {name} must be an integer from 0 to {max_value:,}, got {value!r:.80}")
    if not 0 <= metadata.largest_target < math.inf:
        raise ValueError(f"its largest_target must be finite and non-negative, got {metadata.largest_target!r:.80}")


def _check_cue_frequencies(frequencies: NDArray[Any], cue_count: int) -> None:
    if frequencies.shape != (cue_count,) or frequencies.dtype != np.int64:
        raise ValueError(
            f"its cue_frequencies must be int64 of shape ({cue_count},), "
            f"got {frequencies.dtype} of shape {frequencies.shape}"
        )
    if frequencies.min(initial=1) < 1 or frequencies.sum(dtype=float) >= _COUNTER_LIMIT:
        raise ValueError(f"its cue_frequencies must be positive, with a sum below {_COUNTER_LIMIT:,}")


def _check_cooccurrence_counts(contents: CheckpointContents) -> None:
    from scipy.sparse import csr_array  # slow to import, and few files have counts

    if not contents.metadata.settings.keep_counts:
        raise ValueError("it has co-occurrence counts, but keep_counts is false")
    if [array.dtype.kind for array in contents.counts] != 2 * _CSR_DTYPE_KINDS:
        raise ValueError("its co-occurrence counts must be two CSR matrices")
    for (data, indices, indptr), column_labels in (
        (contents.counts[:3], contents.cues),
        (contents.counts[3:], contents.outcomes),
    ):
        csr_array((data, indices, indptr), (len(contents.cues), len(column_labels))).check_format()
        if (np.diff(indptr) < 0).any():
            raise ValueError("the indptr of its co-occurrence counts must be non-decreasing")
        if data.dtype != np.float64 or not (np.abs(data) <= _MAX_ABSOLUTE_WEIGHT**2).all():
            raise ValueError(f"its co-occurrence counts must be float64 values within ±{_MAX_ABSOLUTE_WEIGHT**2:g}")
