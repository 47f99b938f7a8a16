"""Converting the exceptions of a handler to gRPC statuses."""

import errno

import structlog
from google.protobuf.message import DecodeError

from lexome_protos.errors import TRAILER_ATTRIBUTES, ExhaustedError, InvalidInputError, LexomeError

_MAX_DETAILS_LENGTH = 600  # characters; above 8 KB on the wire, gRPC replaces the status code

log = structlog.get_logger()


def to_lexome_error(error: Exception, method_name: str) -> LexomeError:
    """Return the error to report to the client. An unexpected `error` is also logged, with `method_name`."""
    match error:
        case LexomeError():
            return error
        case DecodeError():
            return InvalidInputError(f"the request is malformed: {error}")
        case MemoryError() | OSError(errno=errno.ENOMEM):
            return ExhaustedError("the server is out of memory")
        case OSError(errno=errno.ENOSPC | errno.EDQUOT | errno.EFBIG):
            return ExhaustedError(f"the server's disk is full: {error.strerror}")
        case OSError(errno=errno.EMFILE):
            return ExhaustedError("the server is out of file descriptors; raise its limit with `ulimit -n`")
        case OSError(errno=errno.ENFILE):
            return ExhaustedError("the server's operating system is out of file descriptors")
    log.error("a call failed", method=method_name, exc_info=error)
    if isinstance(error, OSError) and error.errno == errno.EIO:
        return LexomeError(f"the server's disk reported an I/O error: {error.strerror}")
    return LexomeError(f"the server failed: {error!r}")


def build_trailing_metadata(error: LexomeError) -> tuple[tuple[str, str], ...]:
    """Return the nonzero counts of `error`, such as the number of a rejected event, as gRPC metadata."""
    counts = {key: getattr(error, attribute) for key, attribute in TRAILER_ATTRIBUTES.items()}
    return tuple((key, str(count)) for key, count in counts.items() if count)


def format_status_details(error: LexomeError) -> str:
    """Return the message of `error`, truncated and valid as UTF-8."""
    return str(error)[:_MAX_DETAILS_LENGTH].encode(errors="replace").decode()
