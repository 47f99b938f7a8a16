"""The events of a call's requests, decoded part by part within the call's memory."""

from collections.abc import Iterator
from typing import Any

from lexome_protos.errors import InvalidInputError
from lexome_protos.limits import MAX_TEXT_LENGTH
from lexome_protos.settings import Settings
from lexome_protos.v1 import lexome_pb2 as pb
from lexome_server.model.labeled_batch import LabeledBatch, LabeledRows
from lexome_server.registry.model_registry import ModelRegistry
from lexome_server.rpc.batch_decoding import decode_batch, decode_input
from lexome_server.rpc.batch_splitting import DECODING_BYTES_PER_LABEL, get_labels_per_character, split_batch
from lexome_server.rpc.request_memory import CALL_MEMORY, UNRESERVED_BYTES, Stage

_LABEL_TEXT_COPIES = 4


def get_encoding_settings(registry: ModelRegistry, model_name: str) -> Settings:
    """Return the settings with which the model's events are decoded. It loads the model if necessary."""
    return registry.call_with_model(model_name, lambda model: model.encoding_settings)


def decode_parts(
    message: pb.Batch, encoding: Settings, event_offset: int, noun: str = "event"
) -> Iterator[LabeledBatch]:
    """Yield the events of one request in at least one part. Delete each part before requesting the next.

    Args:
        message: The batch of the call's latest request.
        encoding: The model's settings.
        event_offset: The number of events in the stream's earlier requests.
        noun: The word for an event in error messages.

    Raises:
        InvalidInputError: An event is invalid. The events before it are yielded first.
    """
    memory = CALL_MEMORY.get()
    for part, label_count in split_batch(message, encoding, memory.request_bytes):
        decoding_bytes = label_count * DECODING_BYTES_PER_LABEL + _LABEL_TEXT_COPIES * memory.request_bytes
        with memory.hold_stage(Stage.DECODE, decoding_bytes):
            batch, error = decode_batch(part, encoding, event_offset, noun)
            if decoding_bytes > UNRESERVED_BYTES:
                memory.shrink_stage(Stage.DECODE, batch.estimate_bytes())
            event_offset += len(batch)
            yield batch
            del batch
        if error is not None:
            raise error


def decode_stream(requests: Iterator[Any], encoding: Settings, event_offset: int) -> Iterator[LabeledBatch]:
    """Yield the parts of every request's batch, as `decode_parts` does."""
    for request in requests:
        for batch in decode_parts(request.batch, encoding, event_offset):
            event_offset += len(batch)
            yield batch
            del batch
        del request


def decode_upload(requests: Iterator[Any], encoding: Settings) -> Iterator[LabeledBatch]:
    """Like `decode_stream`, for requests that have the field `last`, which must end the stream."""
    return decode_stream(_iter_until_last(requests), encoding, 0)


def _iter_until_last(requests: Iterator[Any]) -> Iterator[Any]:
    for request in requests:
        is_last = request.last
        yield request
        del request
        if is_last:
            CALL_MEMORY.get().release_stage(Stage.PAYLOAD)
            return
    raise InvalidInputError("the stream ended before a request with `last` set")


def decode_single_input(request: pb.ClassifyRequest | pb.ExplainRequest, encoding: Settings) -> LabeledRows:
    """Decode the input of a unary call. Its memory stays reserved until the call ends."""
    label_count = min(len(request.text), MAX_TEXT_LENGTH) * get_labels_per_character(encoding) + len(request.cues)
    CALL_MEMORY.get().reserve_stage(Stage.INPUT, label_count * DECODING_BYTES_PER_LABEL)
    return decode_input(request, encoding)
