"""Classification of one input, and of a stream of inputs in chunks whose size adapts to the speed of the source."""

import queue
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from copy import copy
from typing import Any, NamedTuple

import grpc

from lexome import results, wire_format
from lexome.operations.model_management import load_model
from lexome.packing import PAUSE, Input, Pause
from lexome.results import Classification
from lexome.transport.batch_uploader import MAX_BATCH_BYTES
from lexome.transport.connection import Connection
from lexome.wire_format import PackedEvent
from lexome_protos import rules
from lexome_protos.errors import DeadlineExceededError
from lexome_protos.rules import DEFAULT_RULE, ScoreType, ThresholdRule
from lexome_protos.v1 import lexome_pb2 as pb
from lexome_protos.v1.lexome_pb2_grpc import LexomeStub

_MAX_CHUNK_INPUT_COUNT = 1024
_LINGER_SECONDS = 0.02  # after which the next input completes a chunk


class _InputChunk(NamedTuple):
    inputs: list[PackedEvent]
    is_full: bool


def classify_input(
    connection: Connection, model_name: str, cues: Input, score_type: ScoreType, rule: ThresholdRule
) -> Classification:
    request = pb.ClassifyRequest(
        model=model_name,
        scores=rules.score_type_to_message(score_type),
        rule=None if rule is DEFAULT_RULE else rules.to_message(rule),  # an absent rule means the default
        **wire_format.build_input_fields(cues),
    )
    return results.parse_classification(connection.call_with_retry(lambda stub: stub.Classify(request)))


def classify_inputs(
    connection: Connection,
    model_name: str,
    inputs: Iterator[PackedEvent | Pause],
    score_type: ScoreType,
    rule: ThresholdRule,
    *,
    as_sequences: bool = False,
) -> Iterator[Classification]:
    """Validate the arguments, and return a lazy iterator over the classifications of `inputs`.

    With `as_sequences`, each input continues the context of the previous one in its sequence.
    """
    header = pb.ClassifyManyRequest(
        model=model_name,
        scores=rules.score_type_to_message(score_type),
        rule=rules.to_message(rule),
        as_sequences=as_sequences,
    )
    return _iter_classifications(connection, header, inputs)


def _iter_classifications(
    connection: Connection, header: pb.ClassifyManyRequest, inputs: Iterator[PackedEvent | Pause]
) -> Iterator[Classification]:
    load_model(connection, header.model)  # reports a missing model before the source can block
    with closing(_ClassifyStream(connection, header)) as stream:
        for chunk in _iter_chunks(inputs):
            stream.send_chunk(chunk.inputs)
            # If the source is fast, the server processes this chunk while the caller consumes the previous results.
            max_in_flight_count = 1 if chunk.is_full else 0
            while len(stream.in_flight_chunks) > max_in_flight_count:
                yield from results.iter_classifications(stream.receive_response())


class _ClassifyStream:
    """A ClassifyMany call, which is replaced if the server restarts.

    Attributes:
        in_flight_chunks: The inputs that have no result yet. A replacement call resends them.
    """

    def __init__(self, connection: Connection, header: pb.ClassifyManyRequest) -> None:
        self.in_flight_chunks: deque[list[PackedEvent]] = deque()
        self._connection = connection
        self._header = header
        self._requests: queue.SimpleQueue[pb.ClassifyManyRequest | None] = queue.SimpleQueue()
        self._call: Any = None

    def send_chunk(self, inputs: list[PackedEvent]) -> None:
        if inputs:
            self.in_flight_chunks.append(inputs)
            if self._call:
                self._requests.put(wire_format.fill_batch(pb.ClassifyManyRequest(), inputs))

    def receive_response(self) -> pb.ClassifyManyResponse:
        """Return the next response, which covers all or a prefix of the oldest chunk in flight."""
        if self._header.as_sequences:  # a new call would lose the sequences' contexts
            response = self._connection.call_once(self._read_next_response)
        else:
            response = self._connection.call_with_retry(self._read_next_response)
        result_count = len(response.cue_counts)
        self._header.inputs_before += result_count
        remaining_inputs = self.in_flight_chunks.popleft()[result_count:]
        if remaining_inputs:
            self.in_flight_chunks.appendleft(remaining_inputs)
        return response

    def close(self) -> None:
        if self._call:
            self._requests.put(None)
            self._call.cancel()
            self._call = None
            self._requests = queue.SimpleQueue()

    def _read_next_response(self, stub: LexomeStub) -> pb.ClassifyManyResponse:
        """Start a call if there is none, and wait for its next response."""
        if not self._call:
            self._call = stub.ClassifyMany(iter(self._requests.get, None))
            self._call.timer.is_response_due = lambda: True  # this thread waits only for inputs that it has sent
            for inputs in self.in_flight_chunks:
                self._requests.put(wire_format.fill_batch(copy(self._header), inputs))
        try:
            response: pb.ClassifyManyResponse = next(self._call)
        except (grpc.RpcError, DeadlineExceededError):
            self.close()
            raise
        return response


def _iter_chunks(inputs: Iterator[PackedEvent | Pause]) -> Iterator[_InputChunk]:
    """Group `inputs` by size, time and PAUSE. An exception of the source is raised after its earlier inputs."""
    chunk_inputs: list[PackedEvent] = []
    chunk_bytes = 0
    deadline = time.monotonic() + _LINGER_SECONDS
    try:
        for packed_input in inputs:
            if packed_input is not PAUSE:
                chunk_inputs.append(packed_input)
                chunk_bytes += wire_format.estimate_wire_size(packed_input)
            is_full = len(chunk_inputs) >= _MAX_CHUNK_INPUT_COUNT or chunk_bytes >= MAX_BATCH_BYTES
            if is_full or packed_input is PAUSE or time.monotonic() > deadline:
                yield _InputChunk(chunk_inputs, is_full)
                chunk_inputs = []
                chunk_bytes = 0
                deadline = time.monotonic() + _LINGER_SECONDS
    except Exception:
        yield _InputChunk(chunk_inputs, is_full=False)
        raise
    yield _InputChunk(chunk_inputs, is_full=False)
