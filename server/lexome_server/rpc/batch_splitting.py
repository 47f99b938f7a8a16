"""Splitting a request's batch into parts that take a bounded amount of memory to decode.

16 MiB hold 8 million labels, and 2 million characters of text become up to 20 million n-grams.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from lexome_protos.settings import Settings
from lexome_protos.v1 import lexome_pb2 as pb
from lexome_server.numerics.sparse_batch import Indices
from lexome_server.rpc.batch_decoding import FlatLabels, check_batch_limits, unpack_events

MAX_PART_LABELS = 2**19  # a part may exceed this by one event
DECODING_BYTES_PER_LABEL = 160
_LABELS_PER_EVENT = 4  # the memory of an event's own bookkeeping, in labels


def get_labels_per_character(encoding: Settings) -> int:
    """Return how many labels one character of text counts as. A trigram is one, and longer n-grams are more."""
    return -(-(sum(encoding.ngrams) + len(encoding.ngrams)) // 4) + encoding.word_cues


def count_labels(message: pb.Batch, encoding: Settings) -> Indices:
    """Return about how many labels each event has once its text is expanded, with shape (events,).

    Raises:
        InvalidInputError: The batch as a whole is malformed or over a limit.
    """
    check_batch_limits(message)
    text_factor = get_labels_per_character(encoding)
    if message.events:
        counts = [len(event.cues) + len(event.outcomes) + text_factor * len(event.text) for event in message.events]
        return np.array(counts, np.int64) + _LABELS_PER_EVENT
    cues, outcomes = unpack_events(message.packed)
    label_counts: Indices = cues.counts.astype(np.int64) + outcomes.counts + _LABELS_PER_EVENT
    if message.packed.texts:
        label_counts += text_factor * np.fromiter(map(len, message.packed.texts), np.int64)
    return label_counts


def split_batch(message: pb.Batch, encoding: Settings, request_bytes: int) -> Iterable[tuple[pb.Batch, int]]:
    """Return at least one part, each with its approximate number of labels. Raises as `count_labels` does.

    Args:
        message: The batch.
        encoding: The model's settings.
        request_bytes: The serialized size of the batch's request. The labels of a small one are not counted.
    """
    max_label_count = request_bytes * get_labels_per_character(encoding)
    if max_label_count <= MAX_PART_LABELS // 2:
        return [(message, max_label_count)]
    return _iter_counted_parts(message, encoding)


def _iter_counted_parts(message: pb.Batch, encoding: Settings) -> Iterator[tuple[pb.Batch, int]]:
    label_counts = count_labels(message, encoding)
    if label_counts.sum() <= MAX_PART_LABELS:
        yield message, int(label_counts.sum())
        return
    part_indices = (label_counts.cumsum() - label_counts) // MAX_PART_LABELS
    boundaries = [0, *(np.flatnonzero(np.diff(part_indices)) + 1).tolist(), len(label_counts)]
    spans = list(pairwise(boundaries))
    parts: Iterator[pb.Batch]
    if message.events:
        parts = (pb.Batch(events=message.events[start:stop]) for start, stop in spans)
    else:
        parts = _split_packed(message.packed, spans)
    for part, (start, stop) in zip(parts, spans, strict=True):
        yield part, int(label_counts[start:stop].sum())


def _split_packed(message: pb.PackedEvents, spans: list[tuple[int, int]]) -> Iterator[pb.Batch]:
    """Yield the events of each (start, stop) in `spans`, which must be consecutive from 0."""
    cues, outcomes = unpack_events(message)
    cue_parts = _split_labels(cues, spans)
    outcome_parts = _split_labels(outcomes, spans)
    for start, stop in spans:
        packed = pb.PackedEvents(
            cues=next(cue_parts),
            outcomes=next(outcome_parts),
            texts=message.texts[start:stop],
            sequences=message.sequences[start:stop],
            resets=message.resets[start:stop],
        )
        yield pb.Batch(packed=packed)


def _split_labels(labels: FlatLabels, spans: list[tuple[int, int]]) -> Iterator[pb.PackedLabels]:
    byte_offset = 0
    label_offset = 0
    for start, stop in spans:
        counts = labels.counts[start:stop]
        label_count = int(counts.sum())
        byte_end = labels.skip_labels(byte_offset, label_count)
        values = b"" if labels.values is None else labels.values[label_offset : label_offset + label_count].tobytes()
        yield pb.PackedLabels(labels=labels.labels[byte_offset:byte_end], counts=counts.tobytes(), values=values)
        byte_offset = byte_end
        label_offset += label_count
