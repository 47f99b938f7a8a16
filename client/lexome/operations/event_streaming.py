"""The parts that RPCs with a stream of events share, and the RPCs that respond only after the complete upload."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from operator import length_hint
from typing import Any

from lexome import results, wire_format
from lexome.io.event_packing import pack_events
from lexome.io.event_source import EventSource
from lexome.operations.model_management import load_model
from lexome.packing import EventLike
from lexome.progress import show_event_progress, show_progress_bar
from lexome.report_assembly import ReportAccumulator
from lexome.transport.batch_uploader import BatchUploader, UploadBatch
from lexome.transport.connection import Connection
from lexome_protos.errors import LexomeError
from lexome_protos.results import Solution
from lexome_protos.v1 import lexome_pb2 as pb
from lexome_protos.v1.lexome_pb2_grpc import LexomeStub


def run_analysis(
    connection: Connection,
    rpc_name: str,
    header: Any,
    events: Iterable[EventLike],
    *,
    title: str,
    progress: bool | None,
) -> ReportAccumulator:
    """Upload `events` to a read-only analysis, and collect its reports.

    Args:
        connection: The connection to the server.
        rpc_name: The RPC, such as "Evaluate".
        header: The first request, without events.
        events: The events to analyse.
        title: The title of the progress bar.
        progress: Whether to show the progress bar, or None to decide automatically.
    """
    reports = ReportAccumulator()

    def handle_report(report: pb.Report) -> None:
        reports.add_report(report)
        if report.done:
            report_progress(report.done)

    with show_event_progress(title, events, progress) as report_progress:
        _upload_all_events(connection, rpc_name, header, events, on_response=handle_report)
    return reports


def run_solver(
    connection: Connection, header: pb.SolveRequest, events: Iterable[EventLike], *, progress: bool | None
) -> Solution:
    """Upload `events` to the Solve RPC, whose first request is `header`, and wait for the solution."""
    solutions: list[Solution] = []

    def handle_response(response: pb.SolveResponse) -> None:
        update_bar("Solving", response.share, 1, response.stage)
        if response.HasField("solution"):
            solutions.append(results.from_message(Solution, response.solution))

    def show_sent_count(sent_count: int) -> None:
        total = 0 if isinstance(events, Iterator) else length_hint(events)
        update_bar("Sending", sent_count, total, f"{sent_count:,} events")

    with show_progress_bar(progress) as update_bar:
        _upload_all_events(connection, "Solve", header, events, on_response=handle_response, on_send=show_sent_count)
    return solutions[0]


def _upload_all_events(
    connection: Connection,
    rpc_name: str,
    header: Any,
    events: Iterable[EventLike],
    *,
    on_response: Callable[[Any], None],
    on_send: Callable[[int], None] = lambda sent_count: None,
) -> None:
    """Run an RPC without acknowledgements. `on_send` receives the number of sent events before each request."""
    uploader = BatchUploader(uses_acknowledgements=False)
    packed_events = pack_events(events)

    def iter_requests(batches: Iterator[UploadBatch]) -> Iterator[Any]:
        for batch, request in iter_batch_requests(header, batches):
            request.last = batch.is_last
            on_send(batch.event_offset)
            yield request

    def run_rpc(stub: LexomeStub) -> None:
        for response in uploader.iter_responses(lambda batches: getattr(stub, rpc_name)(iter_requests(batches))):
            on_response(response)

    load_model(connection, header.model)  # waits for a restarting server, because the stream cannot be retried
    with locate_rejected_event(events):
        uploader.upload_events(packed_events, lambda: connection.call_once(run_rpc))


def iter_batch_requests(header: Any, batches: Iterator[UploadBatch]) -> Iterator[tuple[UploadBatch, Any]]:
    """Yield each batch with its request. The first request is `header`, and later ones contain only events."""
    request = header
    for batch in batches:
        yield batch, wire_format.fill_batch(request, batch.events)
        request = type(header)()


@contextmanager
def locate_rejected_event(events: Iterable[EventLike]) -> Iterator[None]:
    """Prefix the message of an error with the file and line of its event, which the server identifies by number."""
    try:
        yield
    except LexomeError as error:
        if isinstance(events, EventSource) and error.event:
            with suppress(LexomeError):
                location = events.locate_event(error.event)
                if location:
                    error.args = (f"{location}: {error}",)
        raise
