"""A checksum of an HDF5 file's structure, in a trailer that HDF5 ignores.

The HDF5 library can crash or hang on a corrupt file, which would stop the whole server. So all bytes are verified
before the library reads them, except the elements of large datasets: it only copies those, and the digest covers them.
"""

import json
import os
from pathlib import Path
from typing import BinaryIO

import xxhash

from lexome_server.concurrency.progress import report_progress
from lexome_server.storage.corruption import FailedCheckError

ByteRange = tuple[int, int]  # an offset and a length

_TRAILER_BYTES = 512
_TRAILER_PREFIX = b'{"lexome'
_READ_CHUNK_BYTES = 2**20

# The trailer's JSON keys.
_EXCLUDED_RANGES_KEY = "lexome_cells"
_SIZE_KEY = "size"
_CHECKSUM_KEY = "seal"


def write_trailer_checksum(path: Path, excluded_ranges: list[ByteRange]) -> None:
    """Append a trailer with the checksum of all bytes outside `excluded_ranges`."""
    with path.open("r+b") as file:
        file.write(_compute_trailer(file, sorted(excluded_ranges), file.seek(0, os.SEEK_END)))


def has_trailer(path: Path) -> bool:
    with path.open("rb") as file:
        return _read_trailer(file).startswith(_TRAILER_PREFIX)


def verify_trailer_checksum(path: Path) -> None:
    """Raise FailedCheckError unless the file matches its trailer."""
    with path.open("rb") as file:
        trailer = _read_trailer(file)
        body_size = file.tell() - len(trailer)
        excluded_ranges = _parse_excluded_ranges(trailer, body_size)
        if excluded_ranges is None or trailer != _compute_trailer(file, excluded_ranges, body_size):
            raise FailedCheckError("its structure does not match its trailer checksum")


def _read_trailer(file: BinaryIO) -> bytes:
    file.seek(max(0, os.fstat(file.fileno()).st_size - _TRAILER_BYTES))
    return file.read()


def _parse_excluded_ranges(trailer: bytes, body_size: int) -> list[ByteRange] | None:
    """Return None if the trailer is malformed, or a range is outside the first `body_size` bytes."""
    if not trailer.startswith(_TRAILER_PREFIX):
        return None
    try:
        byte_ranges = [(int(offset), int(length)) for offset, length in json.loads(trailer)[_EXCLUDED_RANGES_KEY]]
    except (ValueError, TypeError, KeyError, OverflowError):
        return None
    return byte_ranges if all(0 <= offset <= offset + length <= body_size for offset, length in byte_ranges) else None


def _compute_trailer(file: BinaryIO, excluded_ranges: list[ByteRange], body_size: int) -> bytes:
    """Return the trailer for the first `body_size` bytes, and leave the file positioned at their end."""
    checksum = xxhash.xxh3_128()
    file.seek(0)
    for offset, length in [*excluded_ranges, (body_size, 0)]:
        while file.tell() < offset:
            chunk = file.read(min(offset - file.tell(), _READ_CHUNK_BYTES))
            if not chunk:
                break
            checksum.update(chunk)
            report_progress()
        file.seek(offset + length)
    fields = {_EXCLUDED_RANGES_KEY: excluded_ranges, _SIZE_KEY: body_size, _CHECKSUM_KEY: checksum.hexdigest()}
    return json.dumps(fields).encode().ljust(_TRAILER_BYTES)
