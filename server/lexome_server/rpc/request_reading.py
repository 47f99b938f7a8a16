"""Receiving and parsing a call's requests, each after its memory is reserved."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from google.protobuf.descriptor import Descriptor

from lexome_protos.errors import InvalidInputError
from lexome_server.rpc.admission import Admission, Call
from lexome_server.rpc.receive_limiter import Permit, ReceiveLimiter
from lexome_server.rpc.request_memory import CALL_MEMORY, UNRESERVED_BYTES, Stage
from lexome_server.rpc.request_scanning import scan_request
from lexome_server.rpc.spilling import SpillFile, can_spill
from lexome_server.storage.filesystem import Disk

_MAX_UNSCANNED_BYTES = 16 * 2**10  # of a serialized request; parsed, it takes about UNRESERVED_BYTES at most
_RESERVED_SPOOL_BYTES = 8 * 2**20  # of each of an analysis's two spools, when they cannot move to disk


@dataclass(frozen=True)
class RequestType:
    """How to read one method's requests.

    Attributes:
        descriptor: None for the health and reflection services, which accept only small requests.
        parse: Converts a serialized request to a message.
        uses_spools: Whether the method runs an `AnalysisJob`.
    """

    descriptor: Descriptor | None
    parse: Callable[[bytes], Any]
    uses_spools: bool


@dataclass(frozen=True)
class ReceiveLimiters:
    """The limiters of one group of calls.

    A first request that cannot be spilled keeps its permit while it waits for the `Stage.ARGUMENTS` of other calls.
    Those calls need permits to finish, so their later requests have a limiter of their own.
    """

    first_request: ReceiveLimiter = field(default_factory=ReceiveLimiter)
    later_requests: ReceiveLimiter = field(default_factory=ReceiveLimiter)


class RequestReader(Iterator[Any]):
    """A call's parsed requests. Requesting one releases the memory of the previous one, which must be unreferenced.

    Args:
        messages: The serialized requests.
        request_type: How to parse them.
        call: The call, which must be the one of `CALL_MEMORY`.
        limiters: Where the permits to receive come from.
        admission: Receives the model name of the first request, and may reject the call.
        disk: Where large requests are spilled while they wait.
    """

    def __init__(
        self,
        messages: Iterator[bytes],
        request_type: RequestType,
        call: Call,
        *,
        limiters: ReceiveLimiters,
        admission: Admission,
        disk: Disk,
    ) -> None:
        self._messages = messages
        self._request_type = request_type
        self._call = call
        self._limiters = limiters
        self._admission = admission
        self._disk = disk
        self._memory = CALL_MEMORY.get()
        self._is_first = True
        self._needs_permit = True
        self._limiter = limiters.first_request
        self._permit: Permit | None = None

    def __next__(self) -> Any:
        self._memory.release_stage(Stage.PAYLOAD)
        try:
            data = self._receive_message()
            self._memory.request_bytes = len(data)
            if len(data) <= _MAX_UNSCANNED_BYTES:
                self._release_permit()
                request = self._request_type.parse(data)
                if self._is_first:
                    self._begin_call(getattr(request, "model", ""), 0, None)
            else:
                with closing(_RequestBuffer(data, self._disk)) as buffer:
                    del data
                    request = self._parse_large_request(buffer)
        finally:
            self._release_permit()
        self._is_first = False
        self._limiter = self._limiters.later_requests
        # A stream of small batches is expected to continue with small batches, and needs no permits for them.
        is_small = self._memory.request_bytes < UNRESERVED_BYTES
        self._needs_permit = not (is_small and hasattr(request, "batch") and request.HasField("batch"))
        return request

    def _receive_message(self) -> bytes:
        if self._needs_permit:
            self._permit = self._limiter.acquire()
        self._call.idle_since = time.monotonic()
        try:
            data = next(self._messages)
        finally:
            self._call.idle_since = None
        if self._permit is not None:
            self._permit.is_revocable = False
        return data

    def _release_permit(self) -> None:
        if self._permit is not None:
            self._limiter.release(self._permit)
            self._permit = None

    def _parse_large_request(self, buffer: "_RequestBuffer") -> Any:
        """Scan the request, reserve the memory that it takes once it is parsed, and parse it."""
        descriptor = self._request_type.descriptor
        memory = self._memory
        if descriptor is None:
            raise InvalidInputError(
                f"the request must have at most {_MAX_UNSCANNED_BYTES:,} bytes, got {memory.request_bytes:,}"
            )
        scan_stage = Stage.FIRST_SCAN if self._is_first else Stage.LATER_SCAN

        def spill_request() -> None:
            if buffer.try_spill():
                self._release_permit()
                memory.release_stage(scan_stage)

        memory.reserve_stage(scan_stage, 2 * memory.request_bytes, spill_request)
        self._release_permit()
        scan = scan_request(buffer.read_data(), descriptor)
        buffer.replace_data(scan.data)
        scan.data = b""
        if self._is_first:
            self._begin_call(scan.model_name, scan.argument_bytes, spill_request)
            memory.reserve_stage(Stage.PAYLOAD, scan.payload_bytes, spill_request)
        else:
            memory.reserve_stage(Stage.PAYLOAD, scan.payload_bytes + scan.argument_bytes, spill_request)
        memory.release_stage(scan_stage)
        return self._request_type.parse(buffer.read_data())

    def _begin_call(self, model_name: str, argument_bytes: int, before_wait: Callable[[], None] | None) -> None:
        """Assign the call to its model, and reserve the memory that it holds until it ends."""
        self._admission.assign_model(self._call, model_name)
        if self._request_type.uses_spools and not can_spill(self._disk, 2 * _RESERVED_SPOOL_BYTES):
            self._memory.spool_memory_bytes = _RESERVED_SPOOL_BYTES
            argument_bytes += 2 * _RESERVED_SPOOL_BYTES
        self._memory.reserve_stage(Stage.ARGUMENTS, argument_bytes, before_wait)


class _RequestBuffer:
    """A serialized request, in memory or in a temporary file."""

    def __init__(self, data: bytes, disk: Disk) -> None:
        self._data: bytes | bytearray = data
        self._file = SpillFile(disk)
        self._read_spilled_data: Callable[[], bytes] | None = None

    def try_spill(self) -> bool:
        """Move a large request to disk, and return whether what remains in memory needs no reservation."""
        if len(self._data) > UNRESERVED_BYTES:
            self._read_spilled_data = self._file.try_append(self._data)
            if self._read_spilled_data is None:
                return False
            self._data = b""
        return True

    def read_data(self) -> bytes:
        return bytes(self._data) if self._read_spilled_data is None else self._read_spilled_data()

    def replace_data(self, data: bytes | bytearray) -> None:
        """Discard the request, and keep `data` in memory instead."""
        self._file.close()
        self._read_spilled_data = None
        self._data = data

    def close(self) -> None:
        self.replace_data(b"")
