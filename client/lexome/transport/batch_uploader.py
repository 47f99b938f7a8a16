"""Batching of events for a request stream, from a source of any speed.

The caller's thread reads the source, because some sources are bound to a thread. gRPC's thread sends all queued events
whenever the server can accept a batch. A slow source's events are therefore sent immediately, and a fast source's in
large batches. Batches are kept until they are acknowledged, and a retry starts by resending them.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any

from lexome import wire_format
from lexome.wire_format import PackedEvent

MAX_BATCH_BYTES = 4 * 2**20
_MAX_BATCH_EVENT_COUNT = 4096
_MAX_UNACKNOWLEDGED_BATCH_COUNT = 2  # the server processes one while the next is already queued
_LINGER_SECONDS = 0.002  # for which an incomplete batch waits for more events


@dataclass(frozen=True)
class UploadBatch:
    """The events of one request.

    Attributes:
        event_offset: The number of earlier events in the stream.
        events: The events, which may be empty.
        is_last: Whether the source ended after these events without an error.
    """

    event_offset: int
    events: list[PackedEvent]
    is_last: bool


class BatchUploader:
    """The queue between a source of events and the attempts of one streaming RPC.

    Args:
        uses_acknowledgements: Whether the server acknowledges batches. Otherwise only gRPC's flow control limits the
            upload, and it cannot be retried.
        event_offset: The number of events that an earlier run has already uploaded.

    Attributes:
        sent_count: The offset of the first event that is not yet in a batch.
    """

    def __init__(self, *, uses_acknowledgements: bool, event_offset: int = 0) -> None:
        self.sent_count = event_offset
        self._uses_acknowledgements = uses_acknowledgements
        self._queued_events: deque[PackedEvent] = deque()
        # Two totals with one writer each, so that queueing an event needs no lock.
        self._enqueued_bytes = 0
        self._dequeued_bytes = 0
        self._unacknowledged_batches: deque[UploadBatch] = deque()
        self._condition = threading.Condition()
        self._is_source_exhausted = False
        self._is_flush_requested = False
        self._is_closed = False
        self._attempt_number = 0
        self._call: Any = None
        self._rpc_error: BaseException | None = None
        self._source_error: Exception | None = None

    def upload_events(self, events: Iterable[PackedEvent], run_rpc: Callable[[], None]) -> None:
        """Read `events` on this thread, while `run_rpc` calls `iter_responses` on another, until both have finished.

        An exception from either is raised here. If the source raises one, its earlier events are sent first.
        """
        rpc_thread = threading.Thread(target=self._run_rpc_thread, args=(run_rpc,), name="lexome-upload", daemon=True)
        rpc_thread.start()
        try:
            self._read_source(events)
            rpc_thread.join()
        finally:
            with self._condition:
                self._is_closed = True
                self._condition.notify_all()
                if self._call is not None:
                    self._call.cancel()
        # With acknowledgements, the server's error concerns an earlier event than the source's. Without them, it is
        # only the result of an incomplete upload.
        errors = [self._rpc_error, self._source_error]
        for error in errors if self._uses_acknowledgements else reversed(errors):
            if error is not None:
                raise error

    def wait_for_batch(self) -> None:
        """Block until there is a batch to send or resend. Raise CancelledError if the upload is closed."""
        with self._condition:
            self._condition.wait_for(lambda: self._is_closed or self._unacknowledged_batches or self._can_send())
            if self._is_closed:
                raise CancelledError

    def iter_responses(self, start_call: Callable[[Iterator[UploadBatch]], Any]) -> Iterator[Any]:
        """Make one attempt: wait for a batch, pass the batches to `start_call`, and yield that call's responses."""
        with self._condition:
            self.wait_for_batch()
            call = start_call(self._iter_batches(self._attempt_number, list(self._unacknowledged_batches)))
            call.timer.is_response_due = lambda: bool(self._unacknowledged_batches)
            self._call = call
        try:
            yield from call
        finally:
            with self._condition:
                self._attempt_number += 1
                self._condition.notify_all()

    def flush_events(self) -> None:
        """Block until all events read so far are acknowledged. Only the source's thread may call this."""
        with self._condition:
            self._is_flush_requested = True
            self._condition.notify_all()
            self._condition.wait_for(
                lambda: self._is_closed or not (self._queued_events or self._unacknowledged_batches)
            )
            self._is_flush_requested = False
            if self._is_closed:
                raise CancelledError  # `upload_events` raises the cause

    def acknowledge_events(self, event_count: int) -> None:
        """Release the batches that lie within the first `event_count` events of the stream."""
        with self._condition:
            batches = self._unacknowledged_batches
            while batches and batches[0].event_offset + len(batches[0].events) <= event_count:
                batches.popleft()
            self._condition.notify_all()

    def _iter_batches(self, attempt_number: int, batches_to_resend: list[UploadBatch]) -> Iterator[UploadBatch]:
        """Yield the batches of one attempt. There is at least one, so that the server always responds."""

        def has_attempt_ended() -> bool:
            return self._is_closed or attempt_number != self._attempt_number

        def is_batch_due() -> bool:
            return has_attempt_ended() or self._is_source_exhausted or self._is_flush_requested or self._is_queue_full()

        has_sent_batch = bool(batches_to_resend)
        while batches_to_resend:
            yield batches_to_resend.pop(0)
        is_source_exhausted = False
        while not is_source_exhausted:
            with self._condition:
                self._condition.wait_for(lambda: has_attempt_ended() or self._can_send())
                self._condition.wait_for(is_batch_due, _LINGER_SECONDS)
                if has_attempt_ended():
                    return
                is_source_exhausted = self._is_source_exhausted
                batch = self._dequeue_batch()
            if batch.events or not has_sent_batch or not self._uses_acknowledgements:
                has_sent_batch = True
                yield batch

    def _dequeue_batch(self) -> UploadBatch:
        """Move all queued events to a new batch. The caller holds the lock."""
        self._dequeued_bytes = self._enqueued_bytes
        events = [self._queued_events.popleft() for _ in range(len(self._queued_events))]
        batch = UploadBatch(self.sent_count, events, is_last=self._is_source_exhausted and self._source_error is None)
        self.sent_count += len(events)
        if self._uses_acknowledgements and events:
            self._unacknowledged_batches.append(batch)
        self._condition.notify_all()
        return batch

    def _read_source(self, events: Iterable[PackedEvent]) -> None:
        queued_events = self._queued_events
        estimate_wire_size = wire_format.estimate_wire_size
        try:
            for event in events:
                queued_events.append(event)
                self._enqueued_bytes += estimate_wire_size(event)
                if len(queued_events) == 1 or self._is_queue_full():
                    with self._condition:
                        self._condition.notify_all()
                        self._condition.wait_for(lambda: self._is_closed or not self._is_queue_full())
                if self._is_closed:
                    break
        except Exception as error:
            self._source_error = error
        with self._condition:
            self._is_source_exhausted = True
            self._condition.notify_all()

    def _run_rpc_thread(self, run_rpc: Callable[[], None]) -> None:
        try:
            run_rpc()
        except BaseException as error:
            self._rpc_error = error
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()

    def _can_send(self) -> bool:
        has_batch = bool(self._queued_events) or self._is_source_exhausted
        return has_batch and len(self._unacknowledged_batches) < _MAX_UNACKNOWLEDGED_BATCH_COUNT

    def _is_queue_full(self) -> bool:
        event_count = len(self._queued_events)
        return event_count >= _MAX_BATCH_EVENT_COUNT or (
            event_count > 0 and self._enqueued_bytes - self._dequeued_bytes >= MAX_BATCH_BYTES
        )
