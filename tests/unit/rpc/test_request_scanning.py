"""List limits on serialized requests."""

import pytest
from google.protobuf.message import DecodeError

from lexome_protos.errors import InvalidInputError
from lexome_protos.v1 import lexome_pb2 as pb
from lexome_server.rpc import request_scanning
from lexome_server.rpc.interceptor import SERVICE
from lexome_server.rpc.request_scanning import scan_request


def encode_varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + encode_varint(value >> 7)


def encode_field(number, data):
    return encode_varint(number << 3 | 2) + encode_varint(len(data)) + data


def iter_list_paths(descriptor):
    for field in descriptor.fields:
        if field.is_repeated:
            yield [field]
        elif field.message_type is not None:
            yield from ([field, *path] for path in iter_list_paths(field.message_type))


def encode_list(path, element_count):
    *parents, field = path
    if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE):
        data = encode_field(field.number, b"") * element_count
    else:
        data = encode_field(field.number, bytes(element_count * (8 if field.type == field.TYPE_DOUBLE else 1)))
    for parent in reversed(parents):
        data = encode_field(parent.number, data)
    return data


def test_every_list_of_every_request_has_a_limit_that_holds_across_merged_messages(monkeypatch):
    monkeypatch.setattr(request_scanning, "MAX_LIST_LENGTH", 10)
    monkeypatch.setattr(request_scanning, "_LIST_LIMITS", {})
    monkeypatch.setattr(request_scanning, "_index_fields", request_scanning._index_fields.__wrapped__)
    cases = [(method.input_type, path) for method in SERVICE.methods for path in iter_list_paths(method.input_type)]
    assert len(cases) > 50
    for descriptor, path in cases:
        scan = scan_request(encode_list(path, 10), descriptor)
        assert scan.argument_bytes + scan.payload_bytes >= 10 * 100
        name = ".".join(field.name for field in path)
        for data in encode_list(path, 11), encode_list(path, 6) * 2:
            with pytest.raises(InvalidInputError, match=f"^{name} has more than the limit of 10 elements"):
                scan_request(data, descriptor)


def test_an_event_over_a_limit_is_truncated_with_the_events_after_it():
    valid_event = pb.Event(cues=["a"])
    events = [valid_event, {"outcomes": [""] * 50_000}, valid_event, valid_event]
    request = pb.EvaluateRequest(model="m", batch={"events": events}, last=True)
    scan = scan_request(request.SerializeToString(), request.DESCRIPTOR)
    parsed = pb.EvaluateRequest.FromString(bytes(scan.data))
    assert (scan.model_name, parsed.last, parsed.batch.events[0]) == ("m", True, valid_event)
    assert [len(event.outcomes) for event in parsed.batch.events] == [0, 10_001]


def scan_event(event_data):
    batch_data = encode_field(pb.Batch.EVENTS_FIELD_NUMBER, event_data)
    return scan_request(encode_field(pb.LearnRequest.BATCH_FIELD_NUMBER, batch_data), pb.LearnRequest.DESCRIPTOR)


def test_labels_with_padded_tags_count_against_the_limit():
    padded_tag = bytes([pb.Event.OUTCOMES_FIELD_NUMBER << 3 | 2 | 0x80, 0])
    scan = scan_event((padded_tag + encode_varint(0)) * 50_000)
    assert len(pb.LearnRequest.FromString(bytes(scan.data)).batch.events[0].outcomes) == 10_001


@pytest.mark.parametrize("text_length", [0, 127, 128, 16_383, 16_384])
def test_list_elements_of_any_length_are_counted(text_length):
    def count_element_bytes(text_count):
        request = pb.LearnRequest(batch={"packed": {"texts": ["x" * text_length] * text_count}})
        scan = scan_request(request.SerializeToString(), request.DESCRIPTOR)
        return scan.payload_bytes - request_scanning._COPIES_PER_BYTE * request.batch.ByteSize()

    assert count_element_bytes(7) == 7 * count_element_bytes(1) > 0


def test_excessive_repeats_of_an_events_singular_field_are_rejected():
    texts = encode_field(pb.Event.TEXT_FIELD_NUMBER, b"") * 7_800_000
    with pytest.raises(InvalidInputError, match="100,000 fields"):
        scan_event(texts + encode_field(pb.Event.CUES_FIELD_NUMBER, b"a") * 100_001)


def test_excessive_repeats_of_a_singular_field_are_rejected():
    with pytest.raises(InvalidInputError, match="100,000 fields"):
        scan_request(encode_field(1, b"") * 8_000_000, pb.ModelRequest.DESCRIPTOR)


@pytest.mark.parametrize("data", [b"\x0a", b"\x0a\x05a", b"\x0f", b"\x08" + b"\xff" * 20, b"\x12\x02\x0a\x05hello"])
def test_a_malformed_request_is_rejected(data):
    with pytest.raises(DecodeError):
        scan_request(data, pb.LearnRequest.DESCRIPTOR)
