"""Distinguishing file corruption from other errors.

Only a failed checksum or format check proves corruption. DamagedError lets recovery fall back from a file and rename
it, so an operating-system error, a lock conflict or a failed allocation must never be reported as one.
"""

import re
import sqlite3

# SQLITE_ERROR is a missing table or an unknown file format, since the statements themselves are constant.
_SQLITE_FORMAT_ERROR_CODES = {sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR}
_HDF5_ERRNO_PATTERN = re.compile(r"errno = ([0-9]{1,3}), error message")


class FailedCheckError(ValueError):
    """Bytes that were read without error fail a checksum or format check."""


def is_corruption(error: BaseException) -> bool:
    if isinstance(error, sqlite3.Error):
        return get_sqlite_error_code(error) in _SQLITE_FORMAT_ERROR_CODES
    return isinstance(error, FailedCheckError)


def describe_access_error(error: BaseException) -> str:
    """Return a message for `error` that does not claim corruption, since SQLite reports EIO as "malformed"."""
    return "a database page could not be read" if is_corruption(error) else str(error)


def get_errno(error: BaseException) -> int | None:
    """Return the errno of the failed system call behind `error`. h5py often has it only in a KeyError's message."""
    if isinstance(error, OSError) and error.errno:
        return error.errno
    match = _HDF5_ERRNO_PATTERN.search(str(error))
    return int(match[1]) if match else None


def get_sqlite_error_code(error: sqlite3.Error) -> int:
    """Return the primary result code, or 0 for an error that the `sqlite3` module raised itself."""
    extended_code: int = getattr(error, "sqlite_errorcode", 0)
    return extended_code & 0xFF
