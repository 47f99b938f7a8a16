"""What a checkpoint contains, independent of its HDF5 layout, and the digest over it."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import h5py
import numpy as np
import xxhash
from numpy.typing import NDArray

from lexome_protos.settings import Settings
from lexome_server.concurrency.progress import report_progress
from lexome_server.learners.kinds import MATRIX_SPECS
from lexome_server.numerics.chunking import SMALL_BLOCK_ELEMENTS

WeightBlock = NDArray[np.floating[Any]]
# Takes a matrix name, a range of rows (outcomes) and the column count. Returns shape (len(rows), column_count).
BlockReader = Callable[[str, range, int], WeightBlock]

_LABEL_OVERHEAD_BYTES = 50
_METADATA_ENTRY_BYTES = 150  # of a producer or a sequence key

# The JSON key of each field of CheckpointMetadata. The keys and their order are part of the storage format.
_JSON_KEYS_BY_FIELD = {
    "settings": "settings",
    "events_seen": "events_seen",
    "revision": "revision",
    "overshoots": "overshoots",
    "largest_outcome_set": "largest_outcome_set",
    "largest_target": "largest_target",
    "lineage": "lineage",
    "producers": "producers",
    "sequences": "sequences",
}
_FIELDS_BY_JSON_KEY = {key: field_name for field_name, key in _JSON_KEYS_BY_FIELD.items()}


@dataclass(frozen=True)
class CheckpointMetadata:
    """A model's state apart from its labels and arrays."""

    settings: Settings
    events_seen: int = 0
    revision: int = 0
    overshoots: int = 0
    largest_outcome_set: int = 0  # the maximum number of outcomes in one event
    largest_target: float = 0.0  # the reference value of the divergence check
    lineage: str = ""  # changes with a restore, and differs between models that had the same name
    producers: dict[str, list[Any]] = field(default_factory=dict)  # the result of `ProducerTable.to_json`
    sequences: list[str] = field(default_factory=list)  # the hashed key of each row of the array `contexts`

    def serialize(self) -> str:
        values = {key: getattr(self, field_name) for field_name, key in _JSON_KEYS_BY_FIELD.items()}
        return json.dumps(values | {"settings": self.settings.to_json()})

    @classmethod
    def deserialize(cls, text: str) -> Self:
        """Parse the result of `serialize`. Raises KeyError, TypeError or ValueError for malformed `text`."""
        stored_values = json.loads(text)
        stored_values["settings"] = Settings.from_json(dict(stored_values["settings"]))
        return cls(**{_FIELDS_BY_JSON_KEY[key]: value for key, value in stored_values.items()})


@dataclass(frozen=True)
class CheckpointContents:
    """One section of a checkpoint, without the elements of its matrices, which are transferred in blocks."""

    metadata: CheckpointMetadata
    cues: list[str]
    outcomes: list[str]
    cue_frequencies: NDArray[np.int64]  # shape (cue_count,)
    matrices: list[str]  # names, in the order of MATRIX_SPECS
    counts: list[NDArray[Any]] = field(default_factory=list)  # the CSR arrays of CᵀC and CᵀT, with `keep_counts`
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)  # the learner's other state, and the contexts

    def get_matrix_shape(self, matrix_name: str) -> tuple[int, int]:
        return MATRIX_SPECS[matrix_name].get_shape(len(self.cues), len(self.outcomes))

    @property
    def size_bytes(self) -> int:
        """The approximate size of the section in a file."""
        shapes = map(self.get_matrix_shape, self.matrices)
        element_count = sum(row_count * column_count for row_count, column_count in shapes)
        matrix_bytes = element_count * np.dtype(self.metadata.settings.dtype).itemsize
        label_bytes = sum(len(label) + _LABEL_OVERHEAD_BYTES for label in (*self.cues, *self.outcomes))
        array_bytes = sum(array.nbytes for array in (*self.counts, *self.arrays.values()))
        metadata_bytes = _METADATA_ENTRY_BYTES * (len(self.metadata.producers) + len(self.metadata.sequences))
        return matrix_bytes + label_bytes + array_bytes + metadata_bytes

    def start_digest(self, metadata_text: str) -> xxhash.xxh3_128:
        """Return a hash of the contents and the serialized metadata. The caller adds the matrices' elements."""
        digest = xxhash.xxh3_128(json.dumps([metadata_text, self.cues, self.outcomes, self.matrices]).encode())
        for array in (self.cue_frequencies, *self.counts):
            _hash_array(digest, array)
        for name, array in sorted(self.arrays.items()):
            digest.update(f"{name} {array.dtype.str} {array.shape}".encode())
            _hash_array(digest, array)
        return digest


def _hash_array(digest: xxhash.xxh3_128, array: NDArray[Any] | h5py.Dataset) -> None:
    """Hash the elements in row-major order, in blocks, so that a dataset is never loaded entirely."""
    if not array.shape:
        digest.update(np.ascontiguousarray(array[()]).data)
    elif array.size:
        rows_per_block = max(1, SMALL_BLOCK_ELEMENTS * len(array) // array.size)
        for start in range(0, len(array), rows_per_block):
            digest.update(np.ascontiguousarray(array[start : start + rows_per_block]).data)
            report_progress()
