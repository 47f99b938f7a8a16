"""Batches of decoded events, whose labels are not yet mapped to a model's ids."""

from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from lexome_protos.errors import AbortedError
from lexome_protos.settings import Settings
from lexome_server.model.label_hashing import (
    CONSECUTIVE_OFFSETS,
    HASH_SEED,
    ByteArray,
    assign_label_ids,
    create_hash_table,
    to_byte_array,
)
from lexome_server.numerics.sparse_batch import CompactIndices, Indices, SparseBatch

_LABEL_OVERHEAD_BYTES = 80  # a string object without its characters, its list entry and its offset
_BULK_DECODING_SPEEDUP = 8  # per label, of decoding a whole table over decoding single labels

# Returns the values of a model's Settings that determine how events are decoded.
get_encoding_key = attrgetter("ngrams", "word_cues", "case", "duplicates", "auto", "units")


@dataclass(frozen=True)
class LabelTable:
    """A batch's distinct labels, in the layout of `label_hashing.py`. They are decoded to strings only on demand."""

    data: ByteArray
    offsets: Indices  # shape (label_count + 1,)

    @classmethod
    def from_bytes(cls, encoded_labels: bytes, label_count: int) -> tuple["LabelTable", CompactIndices]:
        """Deduplicate `label_count` NUL-terminated labels. Return the table, and each label's index in it."""
        data = np.empty(len(encoded_labels), np.uint8)
        offsets = np.zeros(label_count + 1, np.int64)
        table = create_hash_table(label_count)
        label_indices = assign_label_ids(
            to_byte_array(encoded_labels), CONSECUTIVE_OFFSETS, label_count, HASH_SEED, table, data, offsets, 0
        )
        distinct_count = label_indices.max(initial=-1) + 1
        offsets = offsets[: distinct_count + 1].copy()
        return cls(data[: offsets[-1]].copy(), offsets), label_indices.astype(np.uint32)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def get_labels(self, ids: Indices) -> list[str]:
        if _BULK_DECODING_SPEEDUP * len(ids) > len(self):
            return list(map(self.strings.__getitem__, ids.tolist()))
        buffer = self.data.data
        byte_ranges = zip(self.offsets[ids].tolist(), self.offsets[ids + 1].tolist(), strict=True)
        return [str(buffer[start : end - 1], "utf-8") for start, end in byte_ranges]

    @cached_property
    def strings(self) -> list[str]:
        return self.data.tobytes().decode().split("\0")[:-1]


@dataclass(frozen=True, slots=True)
class LabeledRows:
    """The cues or the outcomes of a batch: sparse rows whose column ids are indices in `labels`."""

    labels: LabelTable
    rows: SparseBatch

    def __len__(self) -> int:
        return len(self.rows)

    def slice_rows(self, start: int, stop: int) -> "LabeledRows":
        return LabeledRows(self.labels, self.rows.slice_rows(start, stop))

    def filter_labels(self, allowed_labels: frozenset[str]) -> "LabeledRows":
        """Return only the entries whose label is in `allowed_labels`. An empty set allows all labels."""
        if not allowed_labels:
            return self
        allowed_mask = np.array([label in allowed_labels for label in self.get_labels(self.rows.column_ids)], bool)
        return LabeledRows(self.labels, self.rows.filter_entries(allowed_mask[self.rows.local_indices]))

    def get_labels(self, ids: Indices) -> list[str]:
        return self.labels.get_labels(ids)


@dataclass(frozen=True, slots=True)
class SequenceIds:
    """Each event's sequence, and whether the event resets it. The name "" denotes the call's default sequence."""

    names: list[str]
    name_indices: Indices  # shape (event_count,); indices in `names`
    reset_mask: NDArray[np.bool]  # shape (event_count,)

    @classmethod
    def create_default(cls, event_count: int) -> "SequenceIds":
        return cls([""], np.zeros(event_count, np.int64), np.zeros(event_count, bool))

    def slice_events(self, start: int, stop: int) -> "SequenceIds":
        return SequenceIds(self.names, self.name_indices[start:stop], self.reset_mask[start:stop])


@dataclass(frozen=True, slots=True)
class LabeledBatch:
    cues: LabeledRows
    outcomes: LabeledRows
    sequences: SequenceIds
    encoding_key: tuple[object, ...]  # of the settings that the events were decoded with

    def __len__(self) -> int:
        return len(self.cues)

    def slice_events(self, start: int, stop: int) -> "LabeledBatch":
        return LabeledBatch(
            self.cues.slice_rows(start, stop),
            self.outcomes.slice_rows(start, stop),
            self.sequences.slice_events(start, stop),
            self.encoding_key,
        )

    def estimate_bytes(self) -> int:
        """Return the memory that the batch uses once its labels have been decoded to strings."""
        return sum(
            labeled_rows.rows.local_indices.nbytes
            + labeled_rows.rows.values.nbytes
            + 3 * (labeled_rows.rows.indptr.nbytes + labeled_rows.labels.data.nbytes)
            + _LABEL_OVERHEAD_BYTES * len(labeled_rows.labels)
            for labeled_rows in (self.cues, self.outcomes)
        )


def check_encoding_key(encoding_key: tuple[object, ...], settings: Settings) -> None:
    """Raise AbortedError unless `encoding_key` is that of `settings`."""
    if get_encoding_key(settings) != encoding_key:
        raise AbortedError("the model was replaced during the call, by one that encodes events differently")
