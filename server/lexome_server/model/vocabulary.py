"""The mapping between a model's labels and their ids."""

import sys
from collections.abc import Iterable, Sequence

import numpy as np

from lexome_protos.errors import NotFoundError
from lexome_server.model.label_hashing import (
    CONSECUTIVE_OFFSETS,
    HASH_SEED,
    LOOKUP_ONLY,
    ByteArray,
    assign_label_ids,
    create_hash_table,
    to_byte_array,
)
from lexome_server.model.labeled_batch import LabeledRows
from lexome_server.numerics.sparse_batch import Indices, SparseBatch

_INDEX_BYTES_PER_LABEL = 40
_MAX_REPORTED_LABEL_COUNT = 5
_MAX_REPORTED_LABEL_LENGTH = 80


def estimate_label_bytes(labels: list[str]) -> int:
    """Return the approximate memory of `labels` in a Vocabulary, which stores them as strings and as bytes."""
    return 2 * sum(map(sys.getsizeof, labels)) + _INDEX_BYTES_PER_LABEL * len(labels)


class Vocabulary:
    """Assigns consecutive ids to labels, in the order in which they are added."""

    def __init__(self, labels: Iterable[str] = ()) -> None:
        self.labels: list[str] = []
        self.memory_bytes = 0
        self._table = create_hash_table(0)
        self._data = np.zeros(0, np.uint8)
        self._offsets = np.zeros(1, np.int64)
        self.extend(list(labels))

    def __len__(self) -> int:
        return len(self.labels)

    def extend(self, labels: list[str]) -> None:
        """Append `labels`, which must be distinct and not in the vocabulary."""
        if not labels:
            return
        new_data = _join_labels(labels)
        next_id = len(self)
        total_count = len(self) + len(labels)
        used_bytes = self._offsets[next_id]
        if used_bytes + len(new_data) > len(self._data) or total_count >= len(self._offsets):
            # Double the capacity, and insert all labels again.
            new_data = np.concatenate([self._data[:used_bytes], new_data])
            next_id = 0
            self._data = np.empty(2 * len(new_data), np.uint8)
            self._offsets = np.zeros(2 * total_count + 1, np.int64)
            self._table = create_hash_table(2 * total_count)
        self._assign_ids(new_data, CONSECUTIVE_OFFSETS, total_count - next_id, next_id)
        self.labels += labels
        self.memory_bytes += estimate_label_bytes(labels)

    def find_ids(self, labels: Sequence[str]) -> Indices:
        """Return each label's id, or -1 if it is unknown."""
        data = _join_labels(["" if "\0" in label else label for label in labels])
        return self._assign_ids(data, CONSECUTIVE_OFFSETS, len(labels), LOOKUP_ONLY)

    def select_labels(self, labels: list[str] | None, noun: str) -> tuple[list[str], Indices]:
        """Return `labels` and their ids. None selects all labels.

        Raises:
            NotFoundError: A label is unknown. The message calls it a `noun`, such as "cue".
        """
        if labels is None:
            return list(self.labels), np.arange(len(self))
        ids = self.find_ids(labels)
        unknown_indices = np.flatnonzero(ids < 0)
        if len(unknown_indices):
            reported_indices = unknown_indices[:_MAX_REPORTED_LABEL_COUNT]
            label_list = ", ".join(repr(labels[index][:_MAX_REPORTED_LABEL_LENGTH]) for index in reported_indices)
            omitted_count = len(unknown_indices) - len(reported_indices)
            suffix = f" and {omitted_count:,} more" if omitted_count else ""
            raise NotFoundError(f"the model has no {noun} {label_list}{suffix}")
        return labels, ids

    def get_labels(self, ids: Indices) -> list[str]:
        return [self.labels[label_id] for label_id in ids.tolist()]

    def encode_labels(self, labeled_rows: LabeledRows) -> SparseBatch:
        """Return the rows with this vocabulary's ids as column ids, and -1 for an unknown label."""
        offsets = labeled_rows.labels.offsets[labeled_rows.rows.column_ids]
        ids = self._assign_ids(labeled_rows.labels.data, offsets, len(offsets), LOOKUP_ONLY)
        return labeled_rows.rows.with_column_ids(ids)

    def encode_with_new_labels(self, labeled_rows: LabeledRows) -> tuple[SparseBatch, list[str]]:
        """Return the rows with the ids that they have after `extend(new_labels)`, and `new_labels`.

        The vocabulary is not modified.
        """
        rows = self.encode_labels(labeled_rows)
        unknown_mask = rows.column_ids < 0
        new_labels = labeled_rows.get_labels(labeled_rows.rows.column_ids[unknown_mask])
        if new_labels:
            rows.column_ids[unknown_mask] = np.arange(len(self), len(self) + len(new_labels))
        return rows, new_labels

    def split_known_unknown(self, labeled_rows: LabeledRows) -> tuple[SparseBatch, SparseBatch | None]:
        """Return the entries with known labels, and those with unknown labels or None if there are none.

        The former have this vocabulary's ids, and the latter keep their indices in `labeled_rows.labels`.
        """
        rows = self.encode_labels(labeled_rows)
        if rows.column_ids.min(initial=0) >= 0:
            return rows, None
        known_mask = rows.get_column_indices() >= 0
        return rows.filter_entries(known_mask), labeled_rows.rows.filter_entries(~known_mask)

    def _assign_ids(self, data: ByteArray, offsets: Indices, label_count: int, next_id: int) -> Indices:
        return assign_label_ids(data, offsets, label_count, HASH_SEED, self._table, self._data, self._offsets, next_id)


def _join_labels(labels: list[str]) -> ByteArray:
    return to_byte_array("\0".join([*labels, ""]).encode())
