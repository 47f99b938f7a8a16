"""Building, controlling and reading the trace of `shim.c`."""

import errno
import mmap
import os
import struct
import subprocess
from contextlib import contextmanager
from enum import IntEnum
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

Call = IntEnum("Call", "OPEN CREATE LIST STAT READ WRITE TRUNCATE SYNC RENAME LINK UNLINK MKDIR CHMOD", start=0)

CALLS_BY_ERRNO = {
    errno.ENOSPC: {Call.CREATE, Call.WRITE, Call.TRUNCATE, Call.SYNC, Call.RENAME, Call.LINK, Call.MKDIR},
    errno.EIO: set(Call),
    errno.EMFILE: {Call.OPEN, Call.CREATE, Call.LIST},
}

_CONTROL = struct.Struct("4q")
_RECORD = struct.Struct("7q")


class TraceRecord(NamedTuple):
    call: Call
    is_injected: bool
    is_successful: bool
    argument: int  # the flags of OPEN and CREATE, the offset of WRITE, the size of TRUNCATE
    path: str  # relative to the traced root
    target: str  # of RENAME and LINK
    data: bytes  # of WRITE

    def __str__(self):
        return f"{self.call.name} {self.path} {self.target}".strip()


def build_shim(work_directory):
    """Compile the shim, and return the environment variables that load it and trace `work_directory`/root."""
    library_path = work_directory / "shim.so"
    source_path = Path(__file__).with_name("shim.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-pthread", "-o", library_path, source_path, "-ldl"], check=True)
    (work_directory / "control").write_bytes(bytes(_CONTROL.size))
    (work_directory / "trace").touch()
    (work_directory / "root").mkdir()
    variables = {f"FAULT_{name.upper()}": str(work_directory / name) for name in ("control", "trace", "root")}
    return variables | {"LD_PRELOAD": str(library_path)}


@lru_cache(maxsize=1024)  # a trace repeats a few paths hundreds of times
def _decode_path(absolute_path, prefix_size):
    return os.fsdecode(os.path.normpath(absolute_path)[prefix_size:])


class Shim:
    """The shim that is loaded in this process."""

    def __init__(self):
        self.root = Path(os.environ["FAULT_ROOT"])
        self._trace_path = Path(os.environ["FAULT_TRACE"])
        with Path(os.environ["FAULT_CONTROL"]).open("r+b") as control_file:
            self._control = mmap.mmap(control_file.fileno(), _CONTROL.size)

    @contextmanager
    def inject_error(self, error_number, call_index, is_persistent):
        """Of the calls that can return `error_number`, fail the one at `call_index`, or all from there on."""
        call_mask = sum(1 << call for call in CALLS_BY_ERRNO[error_number])
        self._control[:] = _CONTROL.pack(call_mask, call_index, error_number, is_persistent)
        try:
            yield
        finally:
            self._control[:] = bytes(_CONTROL.size)

    def clear_trace(self):
        os.truncate(self._trace_path, 0)

    def read_trace(self):
        """Return the records since `clear_trace`, in the order in which their calls took effect."""
        trace = self._trace_path.read_bytes()
        prefix_size = len(os.fsencode(self.root)) + 1
        records = []
        offset = 0
        while offset < len(trace):
            call, is_injected, is_successful, argument, *sizes = _RECORD.unpack_from(trace, offset)
            offset += _RECORD.size
            fields = []
            for size in sizes:
                fields.append(trace[offset : offset + size])
                offset += size
            paths = [_decode_path(field, prefix_size) for field in fields[:2]]
            records.append(TraceRecord(Call(call), bool(is_injected), bool(is_successful), argument, *paths, fields[2]))
        return records
