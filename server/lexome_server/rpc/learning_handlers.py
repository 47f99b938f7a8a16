"""The handlers of the methods that learn or solve, and of those that prepare for learning."""

from collections.abc import Generator, Iterator
from contextlib import closing, nullcontext

from grpc import ServicerContext

from lexome_protos import settings
from lexome_protos.errors import InvalidInputError, LexomeError
from lexome_protos.results import Solution
from lexome_protos.v1 import lexome_pb2 as pb
from lexome_server.analysis.observers import Observer
from lexome_server.learners.ndl.cost_model import StreamTotals
from lexome_server.model.labeled_batch import LabeledBatch
from lexome_server.model.model_state import ModelState
from lexome_server.model.producer_table import IdempotencyKey
from lexome_server.operations.cost_estimation import estimate_learning_cost
from lexome_server.operations.learn_session import LearnSession
from lexome_server.operations.solve_job import run_solve_job
from lexome_server.registry.model_registry import ModelRegistry
from lexome_server.rpc.analysis_handlers import hold_working_memory
from lexome_server.rpc.batch_reading import decode_stream, decode_upload, get_encoding_settings
from lexome_server.rpc.request_memory import CALL_MEMORY, UNRESERVED_BYTES, Stage
from lexome_server.rpc.request_parsing import (
    create_observer,
    parse_request_id,
    parse_solver_options,
    peek_first_request,
)
from lexome_server.rpc.response_encoding import ModelVersion, ResultPart, build_receipt, iter_reports, to_message
from lexome_server.runtime.loaded_model import LoadedModel
from lexome_server.solver.input_builder import INPUT_BUFFER_BYTES
from lexome_server.storage.spool import Spool

_MAX_ESTIMATE_POINT_COUNT = 10_000
_MAX_ESTIMATE_LABEL_COUNT = 10**8


def learn_stream(
    registry: ModelRegistry, requests: Iterator[pb.LearnRequest], context: ServicerContext
) -> Iterator[pb.Receipt]:
    """Yield receipts while the events are learned, and then the last one again while deferred work finishes."""
    header, requests = peek_first_request(requests)
    return _iter_receipts(registry, header, requests, context)


def learn_batch(registry: ModelRegistry, request: pb.LearnRequest, context: ServicerContext) -> pb.Receipt:
    """Return the last receipt. An error carries the number of events that were learned before it."""
    last_receipt = pb.Receipt()
    try:
        for receipt in _iter_receipts(registry, request, iter([request]), context):
            last_receipt = receipt
    except LexomeError as error:
        error.learned = last_receipt.learned
        raise
    last_receipt.ClearField("finishing")
    return last_receipt


def _iter_receipts(
    registry: ModelRegistry, header: pb.LearnRequest, requests: Iterator[pb.LearnRequest], context: ServicerContext
) -> Iterator[pb.Receipt]:
    if (header.sequence or header.source.name) and not header.id.producer:
        raise InvalidInputError("sequence and source require an id with a producer")
    encoding = get_encoding_settings(registry, header.model)
    idempotency_key = parse_request_id(header.id, header.source)
    session = LearnSession(registry, header.model, idempotency_key, header.sequence, Observer())
    context.add_callback(session.cancel)
    last_receipt = pb.Receipt()
    for batch in decode_stream(requests, encoding, header.sequence):
        for receipt in session.learn_batch(batch):
            last_receipt = build_receipt(receipt)
            yield last_receipt
        del batch
    for finished_fraction in session.finish_stream():
        last_receipt.finishing = finished_fraction
        yield last_receipt


def find_resume_point(registry: ModelRegistry, request: pb.ResumeRequest) -> pb.ResumePoint:
    """Return where the learning of the request's source stopped, or an empty message if the source is unknown."""

    def find_in_model(model: LoadedModel) -> pb.ResumePoint:
        source = request.source
        with model.read_state() as state:
            resume_point = state.producers.find_resume_point(source.name, source.fingerprint, state.lineage)
        if resume_point is None:
            return pb.ResumePoint()
        producer, progress = resume_point
        return pb.ResumePoint(id=pb.RequestId(producer=producer, number=progress.number), sequence=progress.learned)

    return registry.call_with_model(request.model, find_in_model)


def estimate_cost(registry: ModelRegistry, request: pb.EstimateRequest) -> pb.Estimate:
    if not 1 <= len(request.points) <= _MAX_ESTIMATE_POINT_COUNT:
        raise InvalidInputError(
            f"points must have 1 to {_MAX_ESTIMATE_POINT_COUNT:,} elements, got {len(request.points):,}"
        )
    label_count = max(max(point.cues, point.outcomes) for point in request.points)
    if label_count > _MAX_ESTIMATE_LABEL_COUNT:
        raise InvalidInputError(
            f"points: cues and outcomes must be at most {_MAX_ESTIMATE_LABEL_COUNT:,}, got {label_count:,}"
        )
    totals = [StreamTotals(point.events, point.occurrences, point.cues, point.outcomes) for point in request.points]
    model_settings = settings.from_message_with_defaults(request.settings)
    return to_message(pb.Estimate, estimate_learning_cost(registry, model_settings, totals))


def observe_stream(
    registry: ModelRegistry, requests: Iterator[pb.ObserveRequest], context: ServicerContext
) -> Iterator[pb.Report]:
    """Learn the events, on the model or on a temporary fork, and yield what the requested observer records."""
    header, requests = peek_first_request(requests)
    observer = create_observer(header, get_encoding_settings(registry, header.model))
    with registry.create_temporary_fork(header.model) if header.on_copy else nullcontext(header.model) as model_name:
        yield from _iter_observations(registry, model_name, observer, requests, context)


def _iter_observations(
    registry: ModelRegistry,
    model_name: str,
    observer: Observer,
    requests: Iterator[pb.ObserveRequest],
    context: ServicerContext,
) -> Iterator[pb.Report]:
    encoding = get_encoding_settings(registry, model_name)
    session = LearnSession(registry, model_name, IdempotencyKey(), 0, observer)
    context.add_callback(session.cancel)
    registry.call_with_model(model_name, lambda model: model.submit_to_writer(observer.start_stream).result())
    for batch in decode_stream(requests, encoding, 0):
        with hold_working_memory(registry, model_name, min(len(batch), observer.batch_size)):
            for start in range(0, len(batch) or 1, observer.batch_size):
                for receipt in session.learn_batch(batch.slice_events(start, start + observer.batch_size)):
                    yield from iter_reports(observer.pop_rows(receipt.learned))
                    yield pb.Report(done=receipt.learned, receipt=build_receipt(receipt))
        del batch

    def finish_observer(state: ModelState) -> list[ResultPart]:
        evaluations = observer.finish_stream(state, session.event_offset)
        return [observer.pop_rows(session.event_offset), *evaluations, ModelVersion(state.events_seen, state.revision)]

    for part in registry.call_with_model(model_name, lambda model: model.submit_to_writer(finish_observer).result()):
        yield from iter_reports(part)


def solve_model(
    registry: ModelRegistry, requests: Iterator[pb.SolveRequest], context: ServicerContext
) -> Iterator[pb.SolveResponse]:
    """Yield the solver's progress, and then its solution."""
    header, requests = peek_first_request(requests)
    batches = decode_upload(requests, get_encoding_settings(registry, header.model))
    options = parse_solver_options(header)
    with (
        closing(_iter_after_upload(registry, header.model, batches)) as spooled_batches,
        closing(run_solve_job(registry, header.model, spooled_batches, options)) as steps,
    ):
        for step in steps:
            CALL_MEMORY.get().release_stage(Stage.ANALYZE)  # the solver's own memory comes from the budget for models
            if not context.is_active():
                return
            if isinstance(step, Solution):
                yield pb.SolveResponse(share=1, solution=to_message(pb.Solution, step))
            else:
                stage_name, finished_fraction = step
                yield pb.SolveResponse(stage=stage_name, share=finished_fraction)


def _iter_after_upload(
    registry: ModelRegistry, model_name: str, batches: Iterator[LabeledBatch]
) -> Generator[LabeledBatch, None, None]:
    """Spool all `batches`, reserve the buffer of the solver's input builder, and then yield them.

    The buffer is thus not held while the call waits for its client, which may pause for any time.
    """
    disk = registry.disk
    total_bytes = 0
    max_batch_bytes = 0
    with disk.create_spooled_file(UNRESERVED_BYTES) as file:
        spool = Spool[LabeledBatch](disk, file, "spooling the events")
        for batch in batches:
            spool.add_item(batch)
            total_bytes += batch.estimate_bytes()
            max_batch_bytes = max(max_batch_bytes, batch.estimate_bytes())
            del batch
        CALL_MEMORY.get().reserve_stage(Stage.ANALYZE, min(total_bytes, INPUT_BUFFER_BYTES) + max_batch_bytes)
        progress_counter = registry.call_with_model(model_name, lambda model: model.progress_counter)
        for batch in spool:
            progress_counter.increment()
            yield batch
