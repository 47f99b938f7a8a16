"""The handlers of the methods that score inputs."""

from collections.abc import Iterator
from functools import partial

from lexome_protos import rules
from lexome_protos.v1 import lexome_pb2 as pb
from lexome_server.analysis.explanation import explain_score
from lexome_server.analysis.working_memory import estimate_working_bytes
from lexome_server.operations import classification
from lexome_server.operations.long_read import run_long_read
from lexome_server.registry.model_registry import ModelRegistry
from lexome_server.rpc.batch_reading import decode_single_input
from lexome_server.rpc.classification_stream import ClassificationStream
from lexome_server.rpc.request_memory import CALL_MEMORY, Stage
from lexome_server.rpc.request_parsing import parse_query_options, peek_first_request
from lexome_server.rpc.response_encoding import build_classification, build_table, to_message
from lexome_server.runtime.loaded_model import LoadedModel

_DEFAULT_SOURCE_COUNT = 10


def classify_input(registry: ModelRegistry, request: pb.ClassifyRequest) -> pb.Classification:
    def classify_with_model(model: LoadedModel) -> pb.Classification:
        input_row = decode_single_input(request, model.encoding_settings)
        score_type, rule = parse_query_options(request)
        return build_classification(classification.classify_inputs(registry, model, input_row, 0, score_type, rule))

    return registry.call_with_model(request.model, classify_with_model)


def classify_stream(
    registry: ModelRegistry, requests: Iterator[pb.ClassifyManyRequest]
) -> Iterator[pb.ClassifyManyResponse]:
    header, requests = peek_first_request(requests)
    return ClassificationStream(registry, header).iter_responses(requests)


def explain_input(registry: ModelRegistry, request: pb.ExplainRequest) -> pb.Explanation:
    def explain_with_model(model: LoadedModel) -> pb.Explanation:
        input_row = decode_single_input(request, model.encoding_settings)
        source_count = request.sources if request.HasField("sources") else _DEFAULT_SOURCE_COUNT
        read = partial(explain_score, input_row=input_row, outcome=request.outcome, max_source_count=source_count)
        with CALL_MEMORY.get().hold_stage(Stage.ANALYZE, estimate_working_bytes(model.state, len(input_row.labels))):
            explanation = run_long_read(registry, model.name, read)
        return to_message(
            pb.Explanation, explanation, cues=build_table(explanation.cues), sources=build_table(explanation.sources)
        )

    return registry.call_with_model(request.model, explain_with_model)


def get_expected_ranks(registry: ModelRegistry, request: pb.ExpectedRanksRequest) -> pb.ExpectedRanks:
    get_table = partial(
        classification.get_expected_ranks,
        registry,
        cue_count=request.cue_count,
        score_type=rules.score_type_from_message(request.scores),
        rule=rules.expected_rank_from_message(request.rule),
    )
    return to_message(pb.ExpectedRanks, registry.call_with_model(request.model, get_table))
