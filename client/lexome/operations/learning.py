"""The RPCs that learn events: LearnBatch, the retryable stream Learn, and Observe, which also reports scores."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from itertools import islice
from operator import length_hint

from lexome import wire_format
from lexome.io.event_packing import pack_events
from lexome.io.event_source import EventSource
from lexome.operations.event_streaming import iter_batch_requests, locate_rejected_event
from lexome.operations.model_management import load_model
from lexome.operations.partial_results import add_learned_count_note
from lexome.packing import EventLike
from lexome.progress import show_event_progress
from lexome.report_assembly import ReportAccumulator
from lexome.transport.batch_uploader import MAX_BATCH_BYTES, BatchUploader, UploadBatch
from lexome.transport.connection import Connection, create_producer_id
from lexome.wire_format import PackedEvent
from lexome_protos.errors import InvalidInputError, LexomeError
from lexome_protos.results import Receipt
from lexome_protos.v1 import lexome_pb2 as pb
from lexome_protos.v1.lexome_pb2_grpc import LexomeStub

_MAX_UNARY_EVENT_COUNT = 128  # up to which one request is faster than starting the threads of a stream

# By model name, the uploads whose source the current thread is reading.
_active_uploads: ContextVar[dict[str, BatchUploader] | None] = ContextVar("active_uploads", default=None)


def learn_events(
    connection: Connection, model_name: str, events: Iterable[EventLike], *, resume: bool, progress: bool | None
) -> Receipt:
    """Learn `events` exactly once, in one request if they are a short list. See `Model.learn`."""
    packed_events = pack_events(events)
    if type(events) in (list, tuple) and length_hint(events) <= _MAX_UNARY_EVENT_COUNT and not (resume or progress):
        batch, packed_events = _prefetch_events(packed_events)
        if batch and sum(map(wire_format.estimate_wire_size, batch)) <= MAX_BATCH_BYTES:
            request = wire_format.fill_batch(pb.LearnRequest(model=model_name), batch)
            return _parse_receipt(connection.call_idempotent(request, lambda stub: stub.LearnBatch(request)))
    return _learn_from_stream(connection, model_name, events, packed_events, resume=resume, progress=progress)


def _prefetch_events(events: Iterator[PackedEvent]) -> tuple[list[PackedEvent], Iterator[PackedEvent]]:
    """Read all `events`. They cannot be packed a second time, because their labels may be iterators.

    Returns:
        The events, or an empty list if one is invalid; and an iterator that repeats `events`, including any error.
    """
    prefetched_events: list[PackedEvent] = []
    try:
        prefetched_events += events
    except Exception as error:
        return [], _iter_then_raise(prefetched_events, error)
    return prefetched_events, iter(prefetched_events)


def _iter_then_raise(events: list[PackedEvent], error: Exception) -> Iterator[PackedEvent]:
    yield from events
    raise error


def _learn_from_stream(
    connection: Connection,
    model_name: str,
    events: Iterable[EventLike],
    packed_events: Iterator[PackedEvent],
    *,
    resume: bool,
    progress: bool | None,
) -> Receipt:
    """Send `packed_events`, the packed form of `events`, to the Learn RPC, and retry after a lost connection."""
    source = _identify_source(connection, model_name, events)
    resume_point = _find_resume_point(connection, model_name, source) if resume else pb.ResumePoint()
    resumed_count = resume_point.sequence
    uploader = BatchUploader(uses_acknowledgements=True, event_offset=resumed_count)
    last_receipt = pb.Receipt(learned=resumed_count)

    def build_request(batch: UploadBatch) -> pb.LearnRequest:
        request = pb.LearnRequest(model=model_name, id=request_id, sequence=batch.event_offset, source=source)
        return wire_format.fill_batch(request, batch.events)

    def run_attempt(stub: LexomeStub) -> None:
        nonlocal last_receipt
        for receipt in uploader.iter_responses(lambda batches: stub.Learn(map(build_request, batches))):
            last_receipt = receipt
            uploader.acknowledge_events(receipt.learned)
            report_progress(receipt.learned, receipt.finishing if receipt.HasField("finishing") else None)

    def wait_for_progress_marker() -> object:
        uploader.wait_for_batch()  # the time for which the source is blocked must not count as reconnection time
        return last_receipt.learned, uploader.sent_count

    with (
        locate_rejected_event(events),
        _track_active_upload(model_name, uploader, lambda: last_receipt.learned),
        _acquire_stream_id(connection, source, resume_point) as request_id,
        show_event_progress("Learning", events, progress) as report_progress,
    ):
        uploader.upload_events(
            islice(packed_events, resumed_count, None),
            lambda: connection.call_with_retry(run_attempt, wait_for_progress_marker),
        )
    skipped_count = events.skipped if isinstance(events, EventSource) else 0
    return _parse_receipt(last_receipt, resumed_count=resumed_count, skipped_count=skipped_count)


def _identify_source(connection: Connection, model_name: str, events: Iterable[EventLike]) -> pb.Source | None:
    """Return the name and fingerprint by which the server finds an earlier run, or None if `events` are not files."""
    source = events.build_source_message() if isinstance(events, EventSource) else None
    if source is not None and load_model(connection, model_name).settings.option == 1:
        # The second of two passes over the same files must not resume from the end of the first.
        return pb.Source(name=f"{source.name}/frozen", fingerprint=f"{source.fingerprint}/frozen")
    return source


def _find_resume_point(connection: Connection, model_name: str, source: pb.Source | None) -> pb.ResumePoint:
    if source is None:
        raise InvalidInputError("only regular files can be resumed; pass them to `lexome.read`")
    request = pb.ResumeRequest(model=model_name, source=source)
    return connection.call_with_retry(lambda stub: stub.FindResumePoint(request))


def _acquire_stream_id(
    connection: Connection, source: pb.Source | None, resume_point: pb.ResumePoint
) -> AbstractContextManager[pb.RequestId]:
    """A run over files has a dedicated producer, because the server stores the resume point with the producer."""
    if source is None:
        return connection.acquire_request_id()
    return nullcontext(resume_point.id if resume_point.id.producer else create_producer_id())


def _parse_receipt(message: pb.Receipt, *, resumed_count: int = 0, skipped_count: int = 0) -> Receipt:
    return Receipt(
        learned=message.learned,
        without_cues=message.without_cues,
        overshoots=message.overshoots,
        events_seen=message.events_seen,
        revision=message.revision,
        rms_error=message.rms_error if message.HasField("rms_error") else None,
        resumed=resumed_count,
        skipped=skipped_count,
    )


def observe_learning(
    connection: Connection,
    header: pb.ObserveRequest,
    events: Iterable[EventLike],
    reports: ReportAccumulator,
    *,
    progress: bool | None,
) -> None:
    """Learn `events` through the Observe RPC, whose first request is `header`, and add its responses to `reports`.

    There is no retry, because a lost report cannot be recomputed from a model that has continued to learn.
    """
    uploader = BatchUploader(uses_acknowledgements=True)
    packed_events = pack_events(events)

    def iter_requests(batches: Iterator[UploadBatch]) -> Iterator[pb.ObserveRequest]:
        return (request for _, request in iter_batch_requests(header, batches))

    def run_rpc(stub: LexomeStub) -> None:
        for report in uploader.iter_responses(lambda batches: stub.Observe(iter_requests(batches))):
            reports.add_report(report)
            if report.HasField("receipt"):
                uploader.acknowledge_events(report.receipt.learned)
                report_progress(report.receipt.learned)

    load_model(connection, header.model)  # waits for a restarting server, because the stream cannot be retried
    with (
        locate_rejected_event(events),
        _track_active_upload(header.model, uploader, lambda: reports.learned_count),
        show_event_progress("Learning", events, progress) as report_progress,
    ):
        uploader.upload_events(packed_events, lambda: connection.call_once(run_rpc))


@contextmanager
def _track_active_upload(
    model_name: str, uploader: BatchUploader, get_learned_count: Callable[[], int]
) -> Iterator[None]:
    """Register `uploader` for `flush_active_upload`, and record the number of learned events on an error."""
    reset_token = _active_uploads.set({**(_active_uploads.get() or {}), model_name: uploader})
    try:
        yield
    except LexomeError as error:
        error.learned = get_learned_count()
        raise
    except KeyboardInterrupt as interrupt:
        add_learned_count_note(interrupt, get_learned_count())
        raise
    finally:
        _active_uploads.reset(reset_token)


def flush_active_upload(model_name: str) -> None:
    """If this thread is reading a source for the model to learn, block until the events read so far are learned."""
    uploads = _active_uploads.get()
    if uploads and model_name in uploads:
        uploads[model_name].flush_events()
