"""Kernels that assign ids to UTF-8 labels without creating Python strings.

Labels are concatenated in a byte array, each followed by a NUL, and an array of offsets gives the start of each. A
hash table with linear probing finds them: a bucket contains a label's id + 1, or 0 if it is empty. The table's size is
a power of two, and its load factor is at most 1/2.
"""

import secrets

import numpy as np
from numpy.typing import NDArray

from lexome_server.numerics.jit import kernel
from lexome_server.numerics.sparse_batch import CompactIndices, Floats, Indices

ByteArray = NDArray[np.uint8]

HASH_SEED = np.uint64(secrets.randbits(64))  # random, so that no fixed input collides on every server
CONSECUTIVE_OFFSETS = np.zeros(0, np.int64)  # for `input_offsets`: the labels are consecutive, from offset 0
LOOKUP_ONLY = -1  # for `next_id`: do not insert unknown labels

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_LABELS_PER_BLOCK = 128


def create_hash_table(label_capacity: int) -> CompactIndices:
    return np.zeros(2 << label_capacity.bit_length(), np.uint32)


def to_byte_array(data: bytes) -> ByteArray:
    """Return a writable copy, since numba compiles a separate version of a kernel for a read-only array."""
    return np.frombuffer(bytearray(data), np.uint8)


@kernel
def assign_label_ids(
    input_data: ByteArray,
    input_offsets: Indices,
    label_count: int,
    seed: np.uint64,
    table: CompactIndices,
    stored_data: ByteArray,
    stored_offsets: Indices,
    next_id: int,
) -> Indices:
    """Return the ids, shape (label_count,), of the labels at `input_offsets` in `input_data`.

    `table`, `stored_data` and `stored_offsets` contain the known labels. If `next_id` is LOOKUP_ONLY, an unknown label
    gets -1. Otherwise it gets the next id from `next_id` on, and is inserted; the arrays must have the capacity.
    """
    ids = np.empty(label_count, np.int64)
    label_starts, label_lengths, home_buckets = np.empty((3, _LABELS_PER_BLOCK), np.uint64)
    # All operands are unsigned, so that numba neither converts to float nor checks for negative indices.
    one = np.uint64(1)
    bucket_count = np.uint64(len(table))
    start = np.uint64(0)
    for block_start in range(0, label_count, _LABELS_PER_BLOCK):
        block_ids = ids[block_start : block_start + _LABELS_PER_BLOCK]
        for index in range(len(block_ids)):
            if len(input_offsets):
                start = np.uint64(input_offsets[block_start + index])
            end = start
            hash_value = seed
            while input_data[end]:
                hash_value = (hash_value ^ np.uint64(input_data[end])) * _HASH_MULTIPLIER
                end += one
            label_starts[index] = start
            label_lengths[index] = end + one - start
            home_buckets[index] = (hash_value >> np.uint64(32)) * bucket_count >> np.uint64(32)
            start = end + one
        # This loop only prefetches. It has no branches, so its cache misses overlap.
        for index in range(len(block_ids) if len(input_offsets) and len(stored_data) else 0):
            block_ids[index] = stored_data[stored_offsets[max(table[home_buckets[index]], np.uint32(1)) - np.uint32(1)]]
        for index in range(len(block_ids)):
            label_start = label_starts[index]
            length = label_lengths[index]
            bucket = home_buckets[index]
            while table[bucket]:
                stored_start = np.uint64(stored_offsets[table[bucket] - np.uint32(1)])
                offset = np.uint64(0)
                while offset < length and stored_data[stored_start + offset] == input_data[label_start + offset]:
                    offset += one
                if offset == length:
                    break
                bucket = (bucket + one) & (bucket_count - one)
            if next_id >= 0 and not table[bucket]:
                stored_start = np.uint64(stored_offsets[next_id])
                for byte_index in range(length):
                    stored_data[stored_start + byte_index] = input_data[label_start + byte_index]
                next_id += 1
                stored_offsets[next_id] = stored_start + length
                table[bucket] = next_id
            block_ids[index] = np.int64(table[bucket]) - 1
    return ids


@kernel
def merge_repeats(
    row_lengths: CompactIndices, label_indices: CompactIndices, values: Floats, label_count: int, should_sum: bool
) -> tuple[Indices, CompactIndices, Floats, int]:
    """Merge the entries of each event that have the same label, in place.

    Args:
        row_lengths: Shape (event_count,). The number of entries of each event.
        label_indices: Shape (entry_count,). Values in [0, label_count).
        values: Shape (entry_count,).
        label_count: The number of distinct labels in the batch.
        should_sum: Whether a merged entry has the sum of the values, or only the first.

    Returns:
        The CSR `indptr`, label indices and values, and the index of the first merged entry for which a different
        value was dropped, or -1.
    """
    indptr = np.zeros(len(row_lengths) + 1, np.int64)
    last_entry_by_label = np.full(label_count, -1, np.int64)
    read_offset = 0
    write_offset = 0
    conflicting_entry = -1
    for event_index, row_length in enumerate(row_lengths):
        row_start = write_offset
        for entry in range(read_offset, read_offset + row_length):
            label_index = label_indices[entry]
            previous_entry = last_entry_by_label[label_index]
            if previous_entry < row_start:
                last_entry_by_label[label_index] = write_offset
                label_indices[write_offset] = label_index
                values[write_offset] = values[entry]
                write_offset += 1
            elif should_sum:
                values[previous_entry] += values[entry]
            elif conflicting_entry < 0 and values[previous_entry] != values[entry]:
                conflicting_entry = previous_entry
        read_offset += row_length
        indptr[event_index + 1] = write_offset
    return indptr, label_indices[:write_offset], values[:write_offset], conflicting_entry
