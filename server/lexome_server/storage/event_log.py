"""A model's event log: an SQLite table with a record for each revision.

The model's writer thread only queues records. A thread that is about to expose a revision to a client first calls
`sync_revision`, which writes all queued records in one transaction (group commit).
"""

import errno
import json
import os
import sqlite3
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import structlog
import xxhash
from numpy.typing import NDArray

from lexome_protos.errors import DamagedError, ExhaustedError, LexomeError
from lexome_server.concurrency.progress import report_progress
from lexome_server.storage import filesystem
from lexome_server.storage.corruption import (
    FailedCheckError,
    describe_access_error,
    get_sqlite_error_code,
    is_corruption,
)
from lexome_server.storage.high_water_mark import encode_mark, get_mark_path, read_mark

log = structlog.get_logger()

DatabaseError = sqlite3.Error  # raised by `EventLog.delete_records_before`

DESCRIPTORS_PER_LOG = 4  # the database, its write-ahead log and shared memory, and the mark; one more after a crash

_PAGE_BYTES = 16384
_PAGES_PER_TRIM_STEP = 128  # bounds the write-ahead log, which holds every page that a transaction changes
_MAX_PAGES_TO_MOVE = 1024
_CREATE_SCRIPT = f"""
    PRAGMA page_size = {_PAGE_BYTES};
    PRAGMA auto_vacuum = INCREMENTAL;
    CREATE TABLE entries (revision INTEGER PRIMARY KEY, facts BLOB, arrays BLOB, checksum BLOB);
"""
_INSERT_STATEMENT = "INSERT INTO entries VALUES (?, ?, ?, ?)"
_OPEN_SCRIPT = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    PRAGMA fullfsync = ON;
    PRAGMA secure_delete = OFF;
    PRAGMA wal_autocheckpoint = 256;
    PRAGMA journal_size_limit = 8388608;
    PRAGMA cache_size = -512;
"""


@dataclass(frozen=True, slots=True)
class LogRecord:
    """The change that produced `revision`. Integer arrays are read back in the smallest dtype that holds them."""

    revision: int
    metadata: dict[str, Any]
    arrays: list[NDArray[Any]] = field(default_factory=list)  # one-dimensional; floats or non-negative integers


class _Row(NamedTuple):
    """A row of the table `entries`."""

    revision: int
    header: bytes  # the column `facts`: JSON of the metadata, and of each array's dtype and length
    array_data: bytes  # the column `arrays`
    checksum: bytes


class EventLog:
    """A log that is open for writing. One thread appends, and any thread can sync."""

    def __init__(self, path: Path, revision: int) -> None:
        """Open a log whose next record follows `revision`."""
        self.durable_revision = revision
        self.bytes_written = 0
        self._queued_records: deque[LogRecord] = deque()
        self._write_lock = threading.Lock()
        self._error_message: str | None = None
        self._should_sync_mark = True
        self._path = path
        # A killed server may have written records without syncing them. They were replayed, and become visible.
        if filesystem.get_file_size(_get_wal_path(path)):
            filesystem.sync_path(_get_wal_path(path))
        uri = f"{path.absolute().as_uri()}?mode=rw"
        with _translate_sqlite_errors(path), _protect_wal(path), ExitStack() as resources:
            self._database = resources.enter_context(closing(sqlite3.connect(uri, uri=True, check_same_thread=False)))
            self._database.executescript(_OPEN_SCRIPT)
            # This matches no row. It creates the write-ahead log, and fails if SQLite fell back to read-only access.
            self._database.executescript("DELETE FROM entries WHERE revision < 0")
            self._mark_descriptor = os.open(get_mark_path(path), os.O_WRONLY)
            resources.callback(os.close, self._mark_descriptor)
            if read_mark(path) != revision:
                os.pwrite(self._mark_descriptor, encode_mark(revision), 0)
            self._resources = resources.pop_all()

    def append_record(self, record: LogRecord) -> None:
        """Queue `record`, without any I/O."""
        self._queued_records.append(record)

    def sync_revision(self, revision: int) -> None:
        """Block until `revision` is durable.

        Raises:
            ExhaustedError: This or an earlier write failed, or the log is closed. Nothing is written afterwards.
        """
        if revision <= self.durable_revision:
            return
        with self._write_lock:
            if revision > self.durable_revision and self._error_message is None:
                try:
                    record_count = len(self._queued_records)
                    self._write_rows([_encode_record(self._queued_records.popleft()) for _ in range(record_count)])
                except Exception as error:
                    self._error_message = f"the event log cannot be written: {describe_access_error(error)}"
            if revision > self.durable_revision:
                raise ExhaustedError(self._error_message)

    def _write_rows(self, rows: list[_Row]) -> None:
        with self._database:
            self._database.executemany(_INSERT_STATEMENT, rows)
        self.durable_revision = rows[-1].revision
        self.bytes_written += sum(len(row.header) + len(row.array_data) for row in rows)
        try:
            os.pwrite(self._mark_descriptor, encode_mark(self.durable_revision), 0)
            if self._should_sync_mark:
                os.fsync(self._mark_descriptor)
                self._should_sync_mark = False
        except OSError as error:  # the records are durable, and the next commit writes the mark again
            log.error("cannot write the log's high-water mark", path=str(self._path), problem=str(error))

    def sync_mark_on_next_write(self) -> None:
        """Call this for each new snapshot.

        Recovery replaces a corrupt log if the mark equals the latest snapshot's revision. A power loss must not
        leave the mark at that value once a later revision has been acknowledged.
        """
        self._should_sync_mark = True

    def get_disk_usage(self) -> int:
        """Return the size of the log's files in bytes, including free pages."""
        return filesystem.get_file_size(self._path) + filesystem.get_file_size(_get_wal_path(self._path))

    def delete_records_before(self, first_kept_revision: int, is_disk_low: bool) -> None:
        """Delete the older records, in transactions that each need only a few megabytes of disk.

        Free pages are reused. Returning them to the file system moves the pages in use, so it is done only if
        there are few of those, or if `is_disk_low`.
        """
        with self._write_lock:
            if is_disk_low:
                self._checkpoint_wal("TRUNCATE")
            while self._delete_oldest_records(first_kept_revision):
                self._checkpoint_wal("PASSIVE")
            free_page_count = self._read_pragma("freelist_count")
            if is_disk_low or self._read_pragma("page_count") - free_page_count < _MAX_PAGES_TO_MOVE:
                for remaining_page_count in range(free_page_count, 0, -_PAGES_PER_TRIM_STEP):
                    self._database.executescript(f"PRAGMA incremental_vacuum({_PAGES_PER_TRIM_STEP})")
                    if remaining_page_count > _PAGES_PER_TRIM_STEP:
                        self._checkpoint_wal("PASSIVE")
            if is_disk_low:
                self._checkpoint_wal("TRUNCATE")

    def _delete_oldest_records(self, first_kept_revision: int) -> bool:
        """Delete the records of one transaction, and return whether more may remain."""
        query = "SELECT revision, length(facts) + length(arrays) FROM entries WHERE revision < ? ORDER BY revision"
        end_revision = first_kept_revision
        changed_bytes = 0
        with closing(self._database.execute(query, [first_kept_revision])) as cursor:
            for revision, record_bytes in cursor:
                if changed_bytes >= _PAGES_PER_TRIM_STEP * _PAGE_BYTES:
                    end_revision = revision
                    break
                changed_bytes += min(record_bytes, _PAGE_BYTES)  # overflow pages are freed without being written
        with self._database:
            self._database.execute("DELETE FROM entries WHERE revision < ?", [end_revision])
        return end_revision < first_kept_revision

    def _checkpoint_wal(self, mode: str) -> None:
        self._database.execute(f"PRAGMA wal_checkpoint({mode})").fetchall()
        report_progress()

    def _read_pragma(self, name: str) -> int:
        return int(self._database.execute(f"PRAGMA {name}").fetchall()[0][0])

    def close(self) -> None:
        """Close the files, and discard the records that are still queued."""
        with self._write_lock:
            self._error_message = self._error_message or "the event log is closed"
            self._resources.close()


def create_log_file(path: Path, first_record: LogRecord) -> None:
    """Create a log with one record, and its mark, without syncing them: `Disk.commit_atomically` does that."""
    write_database(path, [first_record])
    get_mark_path(path).write_bytes(encode_mark(first_record.revision))


def write_database(path: Path, records: list[LogRecord]) -> None:
    """Write a new database file, without a mark and without syncing it."""
    with _translate_sqlite_errors(path), closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.executescript(f"PRAGMA synchronous = OFF; PRAGMA journal_mode = OFF; {_CREATE_SCRIPT}")
        database.executemany(_INSERT_STATEMENT, map(_encode_record, records))
        database.execute("PRAGMA journal_mode = WAL").fetchall()


def read_records(path: Path, first_revision: int) -> Iterator[LogRecord]:
    """Yield the records from `first_revision` on, without changing the log, which must not be open for writing.

    Raises:
        DamagedError: The log is missing, or fails a checksum or format check.
    """
    if not filesystem.path_exists(path):
        raise DamagedError(f"{path.parent.name}/{path.name} is missing")
    with _translate_sqlite_errors(path):
        try:
            yield from _iter_records(path, first_revision)
        except Exception as error:
            if not is_corruption(error):
                raise
            _confirm_corruption(path, first_revision)
            raise DamagedError(f"{path.parent.name}/{path.name} is damaged: {error}") from error


def _iter_records(path: Path, first_revision: int) -> Iterator[LogRecord]:
    with closing(_connect_read_only(path)) as database:
        database.text_factory = bytes  # a corrupt type tag must reach the checksum, not the UTF-8 decoder
        try:
            check_result = database.execute("PRAGMA quick_check(1)").fetchall()[0][0]
        except UnicodeDecodeError as error:  # SQLite's error message quotes the corrupt schema
            raise FailedCheckError("its schema is malformed") from error
        if check_result != b"ok":
            raise FailedCheckError(check_result.decode(errors="replace"))
        query = "SELECT revision, facts, arrays, checksum FROM entries WHERE revision >= ? ORDER BY revision"
        for row in database.execute(query, [first_revision]):
            yield _decode_record(*row)
            report_progress()


def _confirm_corruption(path: Path, first_revision: int) -> None:
    """Raise OSError unless the files are readable and fail a second time. SQLite reports EIO as SQLITE_CORRUPT."""
    for file_path in (path, _get_wal_path(path)):
        if filesystem.path_exists(file_path):
            deque(filesystem.iter_file_blocks(file_path), maxlen=0)
    try:
        deque(_iter_records(path, first_revision), maxlen=0)
    except Exception as error:
        if is_corruption(error):
            return
        raise
    raise OSError(errno.EIO, "the event log had a transient read error", str(path))


@contextmanager
def _translate_sqlite_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        message = f"the event log {path.parent.name}/{path.name} cannot be accessed: {describe_access_error(error)}"
        lacks_resources = get_sqlite_error_code(error) in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_CANTOPEN)
        if lacks_resources or getattr(error, "sqlite_errorname", "").startswith("SQLITE_IOERR_SHM"):
            raise ExhaustedError(f"{message}. The server may be out of disk space or file descriptors") from error
        raise LexomeError(message) from error


@contextmanager
def _protect_wal(path: Path) -> Iterator[None]:
    """Keep SQLite from deleting a non-empty write-ahead log when a writable connection closes inside the context.

    If that connection failed to initialize the shared-memory file, as on a full disk, closing it can delete the
    write-ahead log without copying its records to the database. Only the last connection deletes the log, and a
    read-only one never does, so this holds a read-only connection. SQLite closes its descriptor with the writable one.
    """
    with ExitStack() as resources:
        if filesystem.get_file_size(_get_wal_path(path)):
            database = resources.enter_context(closing(_connect_read_only(path)))
            database.execute("PRAGMA schema_version").fetchall()  # takes a shared lock, which is held until closing
        yield


def _connect_read_only(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)


def _get_wal_path(path: Path) -> Path:
    return path.with_name(f"{path.name}-wal")


def _encode_record(record: LogRecord) -> _Row:
    arrays = [
        array if array.dtype.kind == "f" else array.astype(np.min_scalar_type(array.max(initial=0)))
        for array in record.arrays
    ]
    header = json.dumps([record.metadata, [(array.dtype.str, len(array)) for array in arrays]]).encode()
    array_data = b"".join(array.tobytes() for array in arrays)
    return _Row(record.revision, header, array_data, _compute_checksum(record.revision, header, array_data))


def _decode_record(revision: Any, header: Any, array_data: Any, checksum: Any) -> LogRecord:
    """Verify and decode the columns of a _Row. In a corrupt database they can have any type."""
    has_valid_types = isinstance(revision, int) and isinstance(header, bytes) and isinstance(array_data, bytes)
    if not has_valid_types or checksum != _compute_checksum(revision, header, array_data):
        raise FailedCheckError(f"record {revision} does not match its checksum")
    metadata, array_layout = json.loads(header)
    arrays = []
    offset = 0
    for dtype, length in array_layout:
        arrays.append(np.frombuffer(array_data, dtype, length, offset))
        offset += arrays[-1].nbytes
    return LogRecord(revision, metadata, arrays)


def _compute_checksum(revision: int, header: bytes, array_data: bytes) -> bytes:
    return xxhash.xxh3_64_digest(array_data, seed=xxhash.xxh3_64_intdigest(header, seed=revision))
