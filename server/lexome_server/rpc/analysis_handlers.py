"""The handlers of the methods that run an `AnalysisJob`, and stream its progress and results."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing
from functools import partial
from typing import Any

from lexome_protos import rules
from lexome_protos.errors import InvalidInputError
from lexome_protos.limits import MAX_RANK_COUNT
from lexome_protos.v1 import lexome_pb2 as pb
from lexome_server.analysis import weight_export
from lexome_server.analysis.evaluation import evaluate_events
from lexome_server.analysis.measures import compute_measures
from lexome_server.analysis.pruning import prune_weights
from lexome_server.analysis.result_chunks import MatrixChunk, MatrixHeader
from lexome_server.analysis.semantic_space import SemanticSpace
from lexome_server.analysis.spooled_events import SpooledEvents
from lexome_server.analysis.working_memory import estimate_working_bytes
from lexome_server.model.model_state import ModelState
from lexome_server.operations.analysis_job import Analysis, AnalysisJob
from lexome_server.registry.model_registry import ModelRegistry
from lexome_server.rpc.batch_reading import decode_upload, get_encoding_settings
from lexome_server.rpc.request_memory import CALL_MEMORY, Stage
from lexome_server.rpc.request_parsing import (
    check_range,
    parse_evaluation_options,
    parse_optional_labels,
    parse_pruning_limit,
    parse_score_types,
    peek_first_request,
)
from lexome_server.rpc.response_encoding import (
    ModelVersion,
    ResultPart,
    iter_matrix_pieces,
    iter_reports,
    split_result_part,
)

_MATRIX_NAMES = {
    pb.ReadMatrixRequest.W: "W",
    pb.ReadMatrixRequest.D: "D",
    pb.ReadMatrixRequest.SOLVED_WEIGHTS: "solved",
}


def evaluate_model(registry: ModelRegistry, requests: Iterator[pb.EvaluateRequest]) -> Iterator[pb.Report]:
    header, requests = peek_first_request(requests)
    analysis = partial(evaluate_events, options=parse_evaluation_options(header.test))
    return _iter_job_reports(registry, header.model, requests, analysis, scans_weights=False)


def measure_events(registry: ModelRegistry, requests: Iterator[pb.MeasureRequest]) -> Iterator[pb.Report]:
    header, requests = peek_first_request(requests)
    analysis = partial(compute_measures, score_types=parse_score_types(header.measures.scores))
    return _iter_job_reports(registry, header.model, requests, analysis, scans_weights=False)


def read_hidden_layer(registry: ModelRegistry, requests: Iterator[pb.HiddenRequest]) -> Iterator[pb.Report]:
    header, requests = peek_first_request(requests)
    analysis = partial(weight_export.compute_hidden_activations, layer=_parse_layer(header))
    return _iter_job_reports(registry, header.model, requests, analysis, scans_weights=False)


def prune_model(registry: ModelRegistry, requests: Iterator[pb.PruneRequest]) -> Iterator[pb.Report]:
    header, requests = peek_first_request(requests)
    threshold, keep_count = parse_pruning_limit(header)
    analysis = partial(prune_weights, threshold=threshold, keep=keep_count, rule=rules.from_message(header.rule))
    return _iter_job_reports(registry, header.model, requests, analysis, scans_weights=True)


def correlate_outcomes(registry: ModelRegistry, requests: Iterator[pb.CorrelateRequest]) -> Iterator[pb.Report]:
    header, requests = peek_first_request(requests)
    score_type = rules.score_type_from_message(header.scores)
    query = _parse_space_query(header)

    def query_space(state: ModelState, events: SpooledEvents) -> Iterable[ResultPart]:
        return query(SemanticSpace(state, events, score_type))

    return _iter_job_reports(registry, header.model, requests, query_space, scans_weights=True)


def read_matrix(registry: ModelRegistry, request: pb.ReadMatrixRequest) -> Iterator[pb.MatrixPiece]:
    if request.matrix not in _MATRIX_NAMES:
        raise InvalidInputError(f"matrix must be W, D or SOLVED_WEIGHTS, got {request.matrix}")
    matrix_name = _MATRIX_NAMES[request.matrix]
    layer = _parse_layer(request)
    row_labels = parse_optional_labels(request, "rows")
    column_labels = parse_optional_labels(request, "columns")

    def copy_matrix(state: ModelState, _: SpooledEvents) -> Iterable[ResultPart]:
        return weight_export.copy_matrix(state, matrix_name, layer, row_labels, column_labels)

    for output in _iter_job_output(registry, request.model, None, copy_matrix, scans_weights=True):
        if isinstance(output, MatrixHeader | MatrixChunk):
            yield from iter_matrix_pieces(output)


def hold_working_memory(
    registry: ModelRegistry, model_name: str, row_count: int | None, input_bytes: int = 0
) -> AbstractContextManager[None]:
    """Reserve `input_bytes` plus `estimate_working_bytes` for `row_count`, for the duration of a `with` block."""
    working_bytes = registry.call_with_model(model_name, lambda model: estimate_working_bytes(model.state, row_count))
    return CALL_MEMORY.get().hold_stage(Stage.ANALYZE, working_bytes + input_bytes)


def _iter_job_reports(
    registry: ModelRegistry,
    model_name: str,
    requests: Iterator[Any],
    analysis: Analysis[ResultPart],
    *,
    scans_weights: bool,
) -> Iterator[pb.Report]:
    """Yield the output of `_iter_job_output` as messages."""
    for output in _iter_job_output(registry, model_name, requests, analysis, scans_weights=scans_weights):
        if isinstance(output, int):
            yield pb.Report(done=output)
        else:
            yield from iter_reports(output)


def _iter_job_output(
    registry: ModelRegistry,
    model_name: str,
    requests: Iterator[Any] | None,
    analysis: Analysis[ResultPart],
    *,
    scans_weights: bool,
) -> Iterator[int | ResultPart]:
    """Run a job within the call's memory, and yield counts of processed events and then the results.

    Args:
        registry: The server's models.
        model_name: The model to analyze.
        requests: The upload with the events, or None if the analysis takes no events.
        analysis: Yields the results.
        scans_weights: Whether the working memory depends on the size of the model, rather than on the events.
    """
    with closing(AnalysisJob[ResultPart](registry, model_name, CALL_MEMORY.get().spool_memory_bytes)) as job:
        if requests is not None:
            job.events.add_batches(decode_upload(requests, get_encoding_settings(registry, model_name)))
        row_count = None if scans_weights else job.events.event_count
        with (
            hold_working_memory(registry, model_name, row_count, job.events.max_batch_bytes),
            closing(job.iter_progress(partial(_iter_result_parts, analysis))) as processed_counts,
        ):
            yield from processed_counts
        yield job.events.event_count
        yield from job.results


def _iter_result_parts(
    analysis: Analysis[ResultPart], state: ModelState, events: SpooledEvents
) -> Iterator[ResultPart]:
    """Yield the results of `analysis` in parts of about one response each, and then the model's version."""
    for part in analysis(state, events):
        yield from split_result_part(part)
    yield ModelVersion(state.events_seen, state.revision)


def _parse_layer(request: pb.ReadMatrixRequest | pb.HiddenRequest) -> int | None:
    return request.layer if request.HasField("layer") else None


def _parse_space_query(request: pb.CorrelateRequest) -> Callable[[SemanticSpace], Iterable[ResultPart]]:
    """Return a function that runs the request's `question` on a semantic space."""
    match request.WhichOneof("question"):
        case "pairs":
            first_labels = request.pairs.first[:]
            second_labels = request.pairs.second[:]
            if len(first_labels) != len(second_labels):
                raise InvalidInputError(
                    f"pairs: first and second must be equally long, got {len(first_labels):,} "
                    f"and {len(second_labels):,} labels"
                )
            return lambda space: space.correlate_pairs(first_labels, second_labels)
        case "neighbours":
            neighbour_count = check_range("k", request.neighbours.k, 1, MAX_RANK_COUNT)
            outcomes = parse_optional_labels(request.neighbours, "outcomes")
            return lambda space: space.find_neighbours(outcomes, neighbour_count)
        case "matrix":
            row_labels = parse_optional_labels(request.matrix, "rows")
            column_labels = parse_optional_labels(request.matrix, "columns")
            return lambda space: space.compute_correlation_matrix(row_labels, column_labels)
        case "vectors":
            dimension_count = check_range("dimensions", request.vectors.dimensions, 0, MAX_RANK_COUNT)
            outcomes = parse_optional_labels(request.vectors, "outcomes")
            return lambda space: space.compute_vectors(outcomes, dimension_count)
    raise InvalidInputError("specify one of pairs, neighbours, matrix and vectors")
