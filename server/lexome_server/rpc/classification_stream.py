"""ClassifyMany. Inputs and responses are prefetched, so that a client that stops reading holds no request memory."""

from collections.abc import Generator, Iterator
from functools import partial

from lexome_protos.rules import ExpectedRank, Top
from lexome_protos.v1 import lexome_pb2 as pb
from lexome_server.inference.scoring import SequenceScorer
from lexome_server.model.labeled_batch import LabeledBatch, check_encoding_key
from lexome_server.operations.classification import ClassificationBatch, classify_inputs
from lexome_server.registry.model_registry import ModelRegistry
from lexome_server.rpc.batch_reading import decode_parts, get_encoding_settings
from lexome_server.rpc.request_memory import CALL_MEMORY, UNRESERVED_BYTES, Stage
from lexome_server.rpc.request_parsing import parse_query_options
from lexome_server.rpc.response_encoding import iter_classify_many_responses
from lexome_server.rpc.spilling import ItemHandle, create_item_handle, prefetch_items
from lexome_server.runtime.loaded_model import LoadedModel

_BYTES_PER_SCORE = 24  # the scores, an intermediate copy, and their ranking
_BYTES_PER_ACCEPTED_OUTCOME = 64
_RESPONSE_BYTES_PER_INPUT_BYTE = 3  # unknown cues are returned


class ClassificationStream:
    """One call of ClassifyMany, whose first request without its batch is `header`."""

    def __init__(self, registry: ModelRegistry, header: pb.ClassifyManyRequest) -> None:
        self._registry = registry
        self._disk = registry.disk
        self._model_name = header.model
        self._score_type, self._rule = parse_query_options(header)
        self._sequence_scorer = SequenceScorer() if header.as_sequences else None
        self._input_offset = header.inputs_before
        self._encoding = get_encoding_settings(registry, header.model)
        self._memory = CALL_MEMORY.get()

    def iter_responses(self, requests: Iterator[pb.ClassifyManyRequest]) -> Iterator[pb.ClassifyManyResponse]:
        """Yield the responses to the inputs of `requests`, up to the first invalid input, whose error is raised."""
        for request in requests:
            parts = prefetch_items(self._decode_inputs(request.batch), self._disk)
            del request
            for part in parts:
                start = 0
                while start < part.row_count:
                    for response in prefetch_items(self._classify_chunk(part, start), self._disk):
                        start += response.row_count
                        yield response.load()
                del part

    def _decode_inputs(self, message: pb.Batch) -> Generator[ItemHandle[LabeledBatch], None, None]:
        """Yield the parts of `message`, and then release the memory of its request."""
        try:
            for batch in decode_parts(message, self._encoding, self._input_offset, "input"):
                self._input_offset += len(batch)
                yield create_item_handle(batch, batch.estimate_bytes(), len(batch))
                del batch
        finally:
            self._memory.release_stage(Stage.PAYLOAD)

    def _classify_chunk(
        self, part: ItemHandle[LabeledBatch], start: int
    ) -> Generator[ItemHandle[pb.ClassifyManyResponse], None, None]:
        """Yield the responses to one chunk of the inputs of `part`, which begins at index `start`."""
        estimate_bytes = partial(self._estimate_score_bytes, part.row_count - start)
        score_bytes = self._registry.call_with_model(self._model_name, estimate_bytes)
        stage = Stage.RANK if isinstance(self._rule, ExpectedRank) else Stage.CLASSIFY
        with self._memory.hold_stage(stage, score_bytes + _RESPONSE_BYTES_PER_INPUT_BYTE * part.byte_count):
            results = self._registry.call_with_model(self._model_name, partial(self._classify_inputs, part, start))
            for response in iter_classify_many_responses(results):
                # That is a response's approximate maximum; its exact size would take a serialization.
                yield create_item_handle(response, UNRESERVED_BYTES, len(response.cue_counts))

    def _classify_inputs(self, part: ItemHandle[LabeledBatch], start: int, model: LoadedModel) -> ClassificationBatch:
        batch = part.load()
        check_encoding_key(batch.encoding_key, model.encoding_settings)
        sequences = None if self._sequence_scorer is None else (self._sequence_scorer, batch.sequences)
        return classify_inputs(self._registry, model, batch.cues, start, self._score_type, self._rule, sequences)

    def _estimate_score_bytes(self, input_count: int, model: LoadedModel) -> int:
        """Return the memory for scoring and ranking one chunk of at most `input_count` inputs."""
        state = (model.state.solved if self._score_type == "solved" else None) or model.state
        outcome_count = len(state.outcomes)
        accepted_count = min(self._rule.k, outcome_count) if isinstance(self._rule, Top) else outcome_count
        bytes_per_input = _BYTES_PER_SCORE * outcome_count + _BYTES_PER_ACCEPTED_OUTCOME * accepted_count
        return min(input_count, state.get_score_chunk_size()) * bytes_per_input
