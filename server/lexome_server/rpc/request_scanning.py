"""Checking a serialized request's list lengths and estimating its memory, before protobuf expands it.

A list element of 2 bytes on the wire takes up to 130 once parsed. The scan follows the message's descriptor, so it
covers every repeated field, and it stops at the first element over a limit.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cache

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError

from lexome_protos.errors import InvalidInputError
from lexome_protos.limits import MAX_BATCH_EVENT_COUNT, MAX_LABELS_PER_EVENT, MAX_LIST_LENGTH
from lexome_protos.v1 import lexome_pb2 as pb

PAYLOAD_FIELDS = ("batch", "piece")  # differ in each request of a stream; the other fields are its arguments

_VARINT = 0
_FIXED_64 = 1
_LENGTH_DELIMITED = 2
_FIXED_BYTES = {1: 8, 3: 0, 4: 0, 5: 4}  # by wire type
_UNKNOWN_FIELD_TAG = 15 << 3 | _LENGTH_DELIMITED  # of Batch and Event
_PADDING_HEADER_BYTES = 5
_DELIMITED_TYPES = (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES, FieldDescriptor.TYPE_MESSAGE)

_LIST_LIMITS = {
    "Batch.events": MAX_BATCH_EVENT_COUNT,
    "PackedEvents.texts": MAX_BATCH_EVENT_COUNT,
    "PackedEvents.sequences": MAX_BATCH_EVENT_COUNT,
    "PackedEvents.resets": MAX_BATCH_EVENT_COUNT,
    "Event.cues": MAX_LABELS_PER_EVENT["cue"],
    "Event.outcomes": MAX_LABELS_PER_EVENT["outcome"],
    "ClassifyRequest.cues": MAX_LABELS_PER_EVENT["cue"],
    "ExplainRequest.cues": MAX_LABELS_PER_EVENT["cue"],
}
_EVENT_LABEL_LIMITS = {  # by tag
    pb.Event.CUES_FIELD_NUMBER << 3 | _LENGTH_DELIMITED: MAX_LABELS_PER_EVENT["cue"],
    pb.Event.OUTCOMES_FIELD_NUMBER << 3 | _LENGTH_DELIMITED: MAX_LABELS_PER_EVENT["outcome"],
}
_EVENT_VALUE_LIMITS = {  # by tag, for values that are not packed
    pb.Event.CUE_VALUES_FIELD_NUMBER << 3 | _FIXED_64: MAX_LABELS_PER_EVENT["cue"],
    pb.Event.OUTCOME_VALUES_FIELD_NUMBER << 3 | _FIXED_64: MAX_LABELS_PER_EVENT["outcome"],
}
_MAX_MODEL_NAME_BYTES = 256  # longer than any valid name
_MAX_SINGULAR_FIELDS = 100_000  # occurrences, with unknown fields; the wire format allows any number

# Bytes of memory at the peak.
_COPIES_PER_BYTE = 4  # gRPC's buffer, the serialized and the parsed message, and the value in Python
_BYTES_PER_EVENT_BYTE = 24  # for one-byte labels
_BYTES_PER_PAYLOAD_ELEMENT = 200
_BYTES_PER_ARGUMENT_ELEMENT = 600  # a cue's alpha is also validated, logged as JSON, and returned


@dataclass
class RequestScan:
    """The result of `scan_request`.

    Attributes:
        data: The serialized request to parse.
        model_name: The value of its field `model`.
        argument_bytes: The memory that its fields outside of `PAYLOAD_FIELDS` take once they are parsed.
        payload_bytes: The memory that its `PAYLOAD_FIELDS` take once they are parsed.
    """

    data: bytes | bytearray
    model_name: str = ""
    argument_bytes: int = 0
    payload_bytes: int = 0


def scan_request(data: bytes, descriptor: Descriptor) -> RequestScan:
    """Check the lists of a serialized message of type `descriptor`.

    An event with too many labels must not invalidate the events before it. It is truncated after the first label over
    the limit, along with the later events, and batch decoding then rejects it.

    Raises:
        InvalidInputError: Any other list is over its limit.
        DecodeError: The message is malformed.
    """
    scanner = _Scanner(data)
    scanner.scan_message(descriptor, 0, len(data), "")
    return scanner.result


class _Scanner:
    def __init__(self, data: bytes) -> None:
        self.result = RequestScan(data)
        self._data = data
        self._element_counts: Counter[str] = Counter()  # by path, since protobuf merges repeats of a singular message
        self._singular_count = 0

    def scan_message(self, descriptor: Descriptor, offset: int, end: int, prefix: str) -> None:
        """Scan the message in the bytes from `offset` to `end`. Its fields' paths begin with `prefix`."""
        fields = _index_fields(descriptor, prefix)
        while offset < end:
            field_offset = offset
            tag, start, offset = _read_field(self._data, offset, end)
            field, path, limit = fields.get(tag >> 3, (None, "", 0))
            is_delimited = tag & 7 == _LENGTH_DELIMITED
            if field is None or not limit:
                self._count_singular_field()
                if field is not None and field.message_type is not None and is_delimited:
                    self.scan_message(field.message_type, start, offset, f"{path}.")
                elif path == "model":
                    name_end = min(offset, start + _MAX_MODEL_NAME_BYTES)
                    self.result.model_name = self._data[start:name_end].decode(errors="replace")
            elif is_delimited and field.type in _DELIMITED_TYPES:
                is_event = field.message_type is pb.Event.DESCRIPTOR
                if is_event and self._truncate_oversized_event(start, offset):
                    self._blank_range(offset, end)
                    end = offset
                offset, skipped_count = _skip_short_fields(self._data, tag, offset, end, limit)
                self._count_elements(path, limit, 1 + skipped_count)
                if is_event:
                    self._add_memory(path, _BYTES_PER_EVENT_BYTE * (offset - field_offset))
            else:
                self._count_elements(path, limit, _count_packed_elements(field, offset - start) if is_delimited else 1)
            if not prefix:
                self._add_memory(path, _COPIES_PER_BYTE * (offset - start))

    def _count_singular_field(self) -> None:
        self._singular_count += 1
        if self._singular_count > _MAX_SINGULAR_FIELDS:
            raise InvalidInputError(f"the request has more than {_MAX_SINGULAR_FIELDS:,} fields outside of lists")

    def _count_elements(self, path: str, limit: int, element_count: int) -> None:
        self._element_counts[path] += element_count
        if self._element_counts[path] > limit:
            raise InvalidInputError(f"{path} has more than the limit of {limit:,} elements")
        if path.startswith(PAYLOAD_FIELDS):
            self.result.payload_bytes += _BYTES_PER_PAYLOAD_ELEMENT * element_count
        else:
            self.result.argument_bytes += _BYTES_PER_ARGUMENT_ELEMENT * element_count

    def _add_memory(self, path: str, byte_count: int) -> None:
        if path.startswith(PAYLOAD_FIELDS):
            self.result.payload_bytes += byte_count
        else:
            self.result.argument_bytes += byte_count

    def _truncate_oversized_event(self, start: int, end: int) -> bool:
        """If a list of the event is over its limit, blank what follows the first excess element and return True."""
        if end - start <= 2 * MAX_LABELS_PER_EVENT["outcome"]:
            return False
        # Counting the tags' bytes gives upper bounds, far faster than the loop below. A padded tag has the high bit.
        if all(
            self._data.count(tag, start, end) + self._data.count(tag | 0x80, start, end) <= limit
            for tag, limit in _EVENT_LABEL_LIMITS.items()
        ):
            return False
        remaining_counts = _EVENT_LABEL_LIMITS | _EVENT_VALUE_LIMITS
        offset = start
        while offset < end:
            tag, _, offset = _read_field(self._data, offset, end)
            if tag not in remaining_counts:
                self._count_singular_field()
                continue
            offset, skipped_count = _skip_short_fields(self._data, tag, offset, end, remaining_counts[tag])
            remaining_counts[tag] -= 1 + skipped_count
            if remaining_counts[tag] < 0:
                self._blank_range(offset, end)
                return True
        return False

    def _blank_range(self, start: int, end: int) -> None:
        """Turn whole fields into one unknown field, which is not expanded and keeps the enclosing lengths valid."""
        length = end - start - _PADDING_HEADER_BYTES
        if length >= 0:
            data = self.result.data if isinstance(self.result.data, bytearray) else bytearray(self._data)
            varint = [length & 0x7F | 0x80, length >> 7 & 0x7F | 0x80, length >> 14 & 0x7F | 0x80, length >> 21]
            data[start : start + _PADDING_HEADER_BYTES] = [_UNKNOWN_FIELD_TAG, *varint]
            self.result.data = data


@cache
def _index_fields(descriptor: Descriptor, prefix: str) -> dict[int, tuple[FieldDescriptor, str, int]]:
    """Return each field with its path and its limit, which is 0 for a singular field, by field number."""
    return {
        field.number: (field, prefix + field.name, _get_list_limit(field) if field.is_repeated else 0)
        for field in descriptor.fields
    }


def _get_list_limit(field: FieldDescriptor) -> int:
    return _LIST_LIMITS.get(field.full_name.removeprefix(f"{pb.DESCRIPTOR.package}."), MAX_LIST_LENGTH)


def _count_packed_elements(field: FieldDescriptor, byte_count: int) -> int:
    """Return an upper bound on the numbers in one packed occurrence of a repeated field."""
    return max(1, byte_count // 8 if field.type == field.TYPE_DOUBLE else byte_count)


def _skip_short_fields(data: bytes, tag: int, offset: int, end: int, max_count: int) -> tuple[int, int]:
    """Skip up to `max_count` consecutive fields with `tag` and less than 16 KiB each, many times faster than a scan.

    Returns:
        The offset after the skipped fields, and their number. Only length-delimited fields are skipped.
    """
    if tag >= 0x80 or tag & 7 != _LENGTH_DELIMITED:
        return offset, 0
    last_offset = end - 3
    for skipped_count in range(max_count):
        if offset > last_offset or data[offset] != tag:
            return offset, skipped_count
        length = data[offset + 1]
        if length < 0x80:
            next_offset = offset + 2 + length
        elif data[offset + 2] < 0x80:
            next_offset = offset + 3 + (length & 0x7F) + (data[offset + 2] << 7)
        else:
            return offset, skipped_count
        if next_offset > end:
            return offset, skipped_count
        offset = next_offset
    return offset, max_count


def _read_field(data: bytes, offset: int, end: int) -> tuple[int, int, int]:
    """Return the tag of the field at `offset`, and the start and end of its value."""
    tag, start = _read_varint(data, offset, end)
    wire_type = tag & 7
    if wire_type == _LENGTH_DELIMITED:
        length, start = _read_varint(data, start, end)
    elif wire_type == _VARINT:
        length = _read_varint(data, start, end)[1] - start
    elif wire_type in _FIXED_BYTES:
        length = _FIXED_BYTES[wire_type]
    else:
        raise DecodeError(f"the field at byte {offset} has the invalid wire type {wire_type}")
    if start + length > end:
        raise DecodeError(f"the field at byte {offset} is truncated")
    return tag, start, start + length


def _read_varint(data: bytes, offset: int, end: int) -> tuple[int, int]:
    """Return the value at `offset`, and the offset after it."""
    if offset < end and data[offset] < 0x80:
        return data[offset], offset + 1
    value = 0
    for index, byte in enumerate(data[offset : min(end, offset + 10)]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, offset + index + 1
    raise DecodeError(f"the varint at byte {offset} is truncated")
