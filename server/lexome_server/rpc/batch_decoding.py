"""Validating the events of a request, in list or packed form, and converting them to a `LabeledBatch`.

An invalid event does not invalidate the events before it, so decoding returns those together with the error.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise

import numpy as np
from numpy.typing import NDArray

from lexome_protos.errors import InvalidInputError
from lexome_protos.limits import (
    MAX_ABSOLUTE_VALUE,
    MAX_BATCH_EVENT_COUNT,
    MAX_BATCH_TEXT_LENGTH,
    MAX_ID_LENGTH,
    MAX_LABEL_BYTES,
    MAX_LABELS_PER_EVENT,
    MAX_TEXT_LENGTH,
)
from lexome_protos.settings import Settings
from lexome_protos.text_encoding import extract_cues
from lexome_protos.v1 import lexome_pb2 as pb
from lexome_server.learners.spec import Capability
from lexome_server.model.label_hashing import merge_repeats
from lexome_server.model.labeled_batch import LabeledBatch, LabeledRows, LabelTable, SequenceIds, get_encoding_key
from lexome_server.model.learner_registry import has_capability
from lexome_server.numerics.sparse_batch import CompactIndices, Floats, SparseBatch
from lexome_server.storage.sequence_names import hash_sequence_name

_SEARCH_BLOCK_BYTES = 2**20
_PACKED_COUNT_BYTES = 4
_PACKED_VALUE_BYTES = 8


@dataclass
class _InvalidEventError(Exception):
    event_index: int
    reason: str


@dataclass(frozen=True, slots=True)
class FlatLabels:
    """The cues or the outcomes of all events, laid out as in the message `PackedLabels`.

    Attributes:
        labels: All labels in UTF-8, each followed by a NUL.
        counts: The number of labels of each event.
        values: The value of each label, or None if all are 1.
    """

    labels: bytes
    counts: CompactIndices
    values: Floats | None

    def split_by_event(self) -> tuple[list[list[bytes]], list[list[float]]]:
        """Return each event's labels and its values. The lists of values are empty if `values` is None."""
        labels = self.labels.split(b"\0")
        values = [] if self.values is None else self.values.tolist()
        spans = list(pairwise(accumulate(self.counts.tolist(), initial=0)))
        return [labels[start:stop] for start, stop in spans], [values[start:stop] for start, stop in spans]

    def take_first_events(self, event_count: int) -> "FlatLabels":
        if event_count >= len(self.counts):
            return self
        label_count = int(self.counts[:event_count].sum())
        return FlatLabels(
            labels=self.labels[: self.skip_labels(0, label_count)],
            counts=self.counts[:event_count],
            values=None if self.values is None else self.values[:label_count],
        )

    def skip_labels(self, byte_offset: int, label_count: int) -> int:
        """Return the offset after the `label_count` labels that start at `byte_offset`."""
        data = np.frombuffer(self.labels, np.uint8)
        while label_count:
            terminators = np.flatnonzero(data[byte_offset : byte_offset + _SEARCH_BLOCK_BYTES] == 0)
            if len(terminators) >= label_count:
                return byte_offset + int(terminators[label_count - 1]) + 1
            label_count -= len(terminators)
            byte_offset += _SEARCH_BLOCK_BYTES
        return byte_offset

    def find_first_event(self, label_mask: NDArray[np.bool]) -> int:
        """Return the index of the event that contains the first label for which `label_mask` is true."""
        return int(np.searchsorted(self.counts.cumsum(), label_mask.argmax(), side="right"))


def check_batch_limits(message: pb.Batch) -> int:
    """Return the number of events. Raises InvalidInputError if the batch as a whole exceeds a limit."""
    if message.events and message.HasField("packed"):
        raise InvalidInputError("batch: specify events or packed, not both")
    event_count = len(message.events) + len(message.packed.cues.counts) // _PACKED_COUNT_BYTES
    if event_count > MAX_BATCH_EVENT_COUNT:
        raise InvalidInputError(f"batch: {event_count:,} events are more than the limit of {MAX_BATCH_EVENT_COUNT:,}")
    if sum(map(len, message.packed.texts)) + sum(len(event.text) for event in message.events) > MAX_BATCH_TEXT_LENGTH:
        raise InvalidInputError(f"batch: its texts have more than {MAX_BATCH_TEXT_LENGTH:,} characters")
    return event_count


def decode_batch(
    message: pb.Batch, settings: Settings, event_offset: int, item_name: str = "event"
) -> tuple[LabeledBatch, Exception | None]:
    """Decode the events of `message` up to the first invalid one.

    Args:
        message: The events.
        settings: The model's settings, which determine the cues of a text and the valid outcomes.
        event_offset: The number of earlier events in the stream, for the number in the error.
        item_name: What the error calls an event: "event" or "input".

    Returns:
        The valid events, and the InvalidInputError of the event after them, or None if all are valid.

    Raises:
        InvalidInputError: The batch as a whole is malformed or exceeds a limit.
    """
    event_count = check_batch_limits(message)
    error = None
    # Each check covers all events at once. So a later check can find an earlier invalid event on the next attempt.
    while True:
        try:
            return _decode_first_events(message, event_count, settings), error
        except _InvalidEventError as event_error:
            event_count = event_error.event_index
            event_number = event_offset + event_error.event_index + 1
            error = InvalidInputError(f"{item_name} {event_number}: {event_error.reason}", event=event_number)


def decode_input(request: pb.ClassifyRequest | pb.ExplainRequest, settings: Settings) -> LabeledRows:
    """Return the request's cues as a single row. Raises InvalidInputError if they are invalid."""
    try:
        return _index_cues(_flatten_inputs([request.text], [request.cues], [request.cue_values], settings), settings)
    except _InvalidEventError as error:
        raise InvalidInputError(error.reason) from None


def unpack_events(message: pb.PackedEvents) -> tuple[FlatLabels, FlatLabels]:
    """Return the cues and the outcomes. Raises InvalidInputError if the lengths of the fields disagree."""
    cues = _unpack_labels(message.cues, "cues")
    outcomes = _unpack_labels(message.outcomes, "outcomes")
    event_count = len(cues.counts)
    field_lengths = {
        "outcomes.counts": len(outcomes.counts),
        "texts": len(message.texts) or event_count,
        "sequences": len(message.sequences) or event_count,
        "resets": len(message.resets) or event_count,
    }
    for field_name, length in field_lengths.items():
        if length != event_count:
            raise InvalidInputError(
                f"packed.{field_name} has {length} events, but packed.cues.counts has {event_count}"
            )
    return cues, outcomes


def _unpack_labels(message: pb.PackedLabels, field_name: str) -> FlatLabels:
    # Each access of a bytes field copies it.
    label_bytes = message.labels
    count_bytes = message.counts
    value_bytes = message.values
    if len(count_bytes) % _PACKED_COUNT_BYTES:
        raise InvalidInputError(f"packed.{field_name}.counts must have {_PACKED_COUNT_BYTES} bytes for each event")
    counts = np.frombuffer(count_bytes, "<u4").copy()
    label_count = int(counts.sum())
    terminator_count = len(label_bytes) - np.count_nonzero(np.frombuffer(label_bytes, np.uint8))
    if terminator_count != label_count or label_bytes[-1:] not in (b"", b"\0"):
        raise InvalidInputError(f"packed.{field_name}.labels must be {label_count} labels, each followed by a NUL")
    if value_bytes and len(value_bytes) != _PACKED_VALUE_BYTES * label_count:
        raise InvalidInputError(
            f"packed.{field_name}.values must have {_PACKED_VALUE_BYTES} bytes for each of {label_count} labels"
        )
    return FlatLabels(label_bytes, counts, np.frombuffer(value_bytes, "<f8") if value_bytes else None)


def _decode_first_events(message: pb.Batch, event_count: int, settings: Settings) -> LabeledBatch:
    sequence_names: Sequence[str]
    resets: Sequence[bool]
    if message.events:
        events = message.events[:event_count]
        cues, outcomes = _flatten_event_list(events, settings)
        sequence_names = [event.sequence for event in events]
        resets = [event.reset for event in events]
    else:
        cues, outcomes = _flatten_packed_events(message.packed, event_count, settings)
        sequence_names = message.packed.sequences[:event_count]
        resets = message.packed.resets[:event_count]
    sequence_ids = _build_sequence_ids(sequence_names, resets, event_count)
    inputs = _index_cues(cues, settings)
    targets = inputs if has_capability(settings, Capability.AUTO_ASSOCIATION) else _index_outcomes(outcomes, settings)
    return LabeledBatch(inputs, targets, sequence_ids, get_encoding_key(settings))


def _build_sequence_ids(names: Sequence[str], resets: Sequence[bool], event_count: int) -> SequenceIds:
    """`names` and `resets` are empty, or have an element for each event."""
    sequence_ids = SequenceIds.create_default(event_count)
    if any(resets):
        sequence_ids.reset_mask[:] = resets
    if any(names):
        indices_by_name = {"": 0}
        sequence_ids.name_indices[:] = [indices_by_name.setdefault(name, len(indices_by_name)) for name in names]
        sequence_ids.names[:] = map(hash_sequence_name, indices_by_name)
        for name in indices_by_name:
            if len(name) > MAX_ID_LENGTH or "\0" in name:
                raise _InvalidEventError(
                    names.index(name), f"sequence: a name must have at most {MAX_ID_LENGTH} characters, and no NUL"
                )
    return sequence_ids


def _flatten_event_list(events: Sequence[pb.Event], settings: Settings) -> tuple[FlatLabels, FlatLabels]:
    cues = _flatten_inputs(
        texts=[event.text for event in events],
        cue_lists=[event.cues for event in events],
        value_lists=[event.cue_values for event in events],
        settings=settings,
    )
    outcomes = _flatten_labels(
        [event.outcomes for event in events], [event.outcome_values for event in events], "outcome"
    )
    return cues, outcomes


def _flatten_packed_events(
    message: pb.PackedEvents, event_count: int, settings: Settings
) -> tuple[FlatLabels, FlatLabels]:
    cues, outcomes = (labels.take_first_events(event_count) for labels in unpack_events(message))
    if message.texts:
        encoded_cue_lists, value_lists = cues.split_by_event()
        cue_lists = [
            [_decode_label(label, event_index, "cue") for label in labels]
            for event_index, labels in enumerate(encoded_cue_lists)
        ]
        cues = _flatten_inputs(message.texts[: len(cue_lists)], cue_lists, value_lists, settings)
    return cues, outcomes


def _flatten_inputs(
    texts: Sequence[str], cue_lists: Sequence[Sequence[str]], value_lists: Sequence[Sequence[float]], settings: Settings
) -> FlatLabels:
    """Return the cues of each event, which are those of its text if it has one."""
    if not any(texts):
        return _flatten_labels(cue_lists, value_lists, "cue")
    for event_index, (text, cues) in enumerate(zip(texts, cue_lists, strict=True)):
        if text and cues:
            raise _InvalidEventError(event_index, "specify text or cues, not both")
        if len(text) > MAX_TEXT_LENGTH:
            raise _InvalidEventError(
                event_index, f"text: {len(text):,} characters are more than the limit of {MAX_TEXT_LENGTH:,}"
            )
    joined_cues_by_text = extract_cues(texts, settings)  # each cue is followed by a NUL
    if any(cue_lists) or any(value_lists):
        merged_cue_lists = [
            cues or joined_cues.split("\0")[:-1]
            for cues, joined_cues in zip(cue_lists, joined_cues_by_text, strict=True)
        ]
        return _flatten_labels(merged_cue_lists, value_lists, "cue")
    counts = np.array([joined_cues.count("\0") for joined_cues in joined_cues_by_text], np.uint32)
    return FlatLabels("".join(joined_cues_by_text).encode(), counts, None)


def _flatten_labels(
    label_lists: Sequence[Sequence[str]], value_lists: Sequence[Sequence[float]], label_type: str
) -> FlatLabels:
    """`label_type` is "cue" or "outcome", here and below. An empty list of values means that all are 1."""
    counts = [len(labels) for labels in label_lists]
    label_bytes = "\0".join([*chain.from_iterable(label_lists), ""]).encode()
    if label_bytes.count(0) != sum(counts):
        event_index, label = next(
            (event_index, label) for event_index, labels in enumerate(label_lists) for label in labels if "\0" in label
        )
        raise _InvalidEventError(event_index, f"{label_type}s: {label[:80]!r} contains NUL")
    flat_values: list[float] = []
    if any(value_lists):
        for event_index, (count, values) in enumerate(zip(counts, value_lists, strict=True)):
            if values and len(values) != count:
                raise _InvalidEventError(
                    event_index, f"{label_type}_values has {len(values)} values for {count} {label_type}s"
                )
            flat_values += values or [1.0] * count
    return FlatLabels(label_bytes, np.array(counts, np.uint32), np.array(flat_values) if flat_values else None)


def _decode_label(label: bytes, event_index: int, label_type: str) -> str:
    try:
        return label.decode()
    except UnicodeDecodeError:
        raise _InvalidEventError(event_index, f"{label_type}s: {label[:80]!r} is not UTF-8") from None


def _index_cues(cues: FlatLabels, settings: Settings) -> LabeledRows:
    return _index_labels(cues, "cue", sum_repeats=settings.duplicates == "count")


def _index_outcomes(outcomes: FlatLabels, settings: Settings) -> LabeledRows:
    targets = _index_labels(outcomes, "outcome", sum_repeats=False)
    if outcomes.values is None or not has_capability(settings, Capability.UNIT_INTERVAL_TARGETS):
        return targets
    rows = targets.rows
    is_out_of_range = (rows.values < 0) | (rows.values > 1)
    if is_out_of_range.any():
        entry_index = int(is_out_of_range.argmax())
        label = targets.labels.strings[rows.local_indices[entry_index]]
        raise _InvalidEventError(
            int(rows.get_row_indices()[entry_index]),
            f"outcome_values: {label[:80]!r} has {rows.values[entry_index]:g}, but this {settings.kind} model's "
            'logistic units require a value from 0 to 1; a model with units="linear" accepts any value',
        )
    return targets


def _index_labels(flat_labels: FlatLabels, label_type: str, sum_repeats: bool) -> LabeledRows:
    """Validate the labels and values, and return them as sparse rows over a table of the distinct labels.

    With `sum_repeats`, the values of a label that an event repeats are summed. Otherwise they must be equal.
    """
    max_count = MAX_LABELS_PER_EVENT[label_type]
    has_too_many_labels = flat_labels.counts > max_count
    if has_too_many_labels.any():
        event_index = int(has_too_many_labels.argmax())
        # "At least", because request scanning may have truncated the event.
        raise _InvalidEventError(
            event_index, f"at least {flat_labels.counts[event_index]:,} {label_type}s, and the limit is {max_count:,}"
        )
    table, label_indices = LabelTable.from_bytes(flat_labels.labels, int(flat_labels.counts.sum()))
    _validate_labels(flat_labels, table, label_indices, label_type)
    values: Floats
    if flat_labels.values is None:
        values = np.ones(len(label_indices))
    else:
        values = flat_labels.values.copy()
        is_out_of_range = ~(np.abs(values) <= MAX_ABSOLUTE_VALUE)  # true for NaN too
        if is_out_of_range.any():
            entry_index = int(is_out_of_range.argmax())
            raise _InvalidEventError(
                flat_labels.find_first_event(is_out_of_range),
                f"{label_type}_values: {table.strings[label_indices[entry_index]][:80]!r} has {values[entry_index]}, "
                f"which is not a number within ±{MAX_ABSOLUTE_VALUE:g}",
            )
    indptr, label_indices, values, conflict_index = merge_repeats(
        flat_labels.counts, label_indices, values, len(table), sum_repeats
    )
    if conflict_index >= 0:
        label = table.strings[label_indices[conflict_index]]
        raise _InvalidEventError(
            int(np.searchsorted(indptr, conflict_index, side="right")) - 1,
            f"{label_type}_values: {label[:80]!r} is repeated with another value",
        )
    return LabeledRows(table, SparseBatch(indptr, label_indices, values, np.arange(len(table))))


def _validate_labels(
    flat_labels: FlatLabels, table: LabelTable, label_indices: CompactIndices, label_type: str
) -> None:
    """Check the encoding and length of the distinct labels in `table`, into which `label_indices` point."""
    table_bytes = table.data.tobytes()
    try:
        table_bytes.decode()
    except UnicodeDecodeError as error:
        label_index = table_bytes.count(0, 0, error.start)
        event_index = flat_labels.find_first_event(label_indices == label_index)
        _decode_label(table_bytes.split(b"\0")[label_index], event_index, label_type)  # raises
    byte_counts = table.offsets[1:] - table.offsets[:-1] - 1
    has_invalid_length = (byte_counts == 0) | (byte_counts > MAX_LABEL_BYTES)
    if has_invalid_length.any():
        label_index = int(has_invalid_length.argmax())
        label = table.strings[label_index]
        reason = f"{label[:40]!r}… has more than {MAX_LABEL_BYTES:,} bytes" if label else "a label is empty"
        raise _InvalidEventError(flat_labels.find_first_event(label_indices == label_index), f"{label_type}s: {reason}")
