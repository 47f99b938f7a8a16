"""The errors that the server raises and the client raises again, with the gRPC status code of each."""

from typing import Any, ClassVar

from grpc import StatusCode

# Maps a key of a failed call's trailing metadata to the integer attribute of the error that it carries.
TRAILER_ATTRIBUTES = {
    "lexome-learned": "learned",
    "lexome-event": "event",
}


class LexomeError(Exception):
    """The base class of every error that Lexome raises. An instance of this class itself is an internal error.

    Attributes:
        code: The gRPC status code of the error class.
        event: The number of the event or input that caused the error, counted from 1 in its call. It is 0 if no single
            event caused the error.
        learned: After a call that learns, the number of its events that were acknowledged and remain learned.
        rows: After a call that reports while it learns, the DataFrame for the learned events. Otherwise None.
    """

    code: ClassVar[StatusCode] = StatusCode.INTERNAL

    def __init__(self, *args: object, event: int = 0, learned: int = 0) -> None:
        super().__init__(*args)
        self.event = event
        self.learned = learned
        self.rows: Any = None


class InvalidInputError(LexomeError):
    """An argument, setting, event or input file is invalid, or the model's kind does not support the operation."""

    code = StatusCode.INVALID_ARGUMENT


class NotFoundError(LexomeError):
    """A model, checkpoint or label does not exist, or the model has no solved scores."""

    code = StatusCode.NOT_FOUND


class AlreadyExistsError(LexomeError):
    """A model with the requested name already exists."""

    code = StatusCode.ALREADY_EXISTS


class DivergenceError(LexomeError):
    """An event was refused because learning it would make the weights diverge. The message suggests a stable rate."""

    code = StatusCode.FAILED_PRECONDITION


class AbortedError(LexomeError):
    """The model was restored or deleted during the call."""

    code = StatusCode.ABORTED


class ExhaustedError(LexomeError):
    """The disk or the memory budget is full, a message is too large, or there are too many calls or models."""

    code = StatusCode.RESOURCE_EXHAUSTED


class DamagedError(LexomeError):
    """A checkpoint or event log is missing or corrupt."""

    code = StatusCode.DATA_LOSS


class UnauthenticatedError(LexomeError):
    """The token is missing or wrong, or a server without a token belongs to another operating-system user."""

    code = StatusCode.UNAUTHENTICATED


class PermissionDeniedError(LexomeError):
    """The call changes a model, but the token is read-only."""

    code = StatusCode.PERMISSION_DENIED


class UnavailableError(LexomeError):
    """The server cannot be reached or started, or is stopping."""

    code = StatusCode.UNAVAILABLE


class DeadlineExceededError(LexomeError):
    """The call neither finished nor made progress within its timeout."""

    code = StatusCode.DEADLINE_EXCEEDED


# Built at import time, so that a subclass that a user defines later is never raised for a server's error.
_ERROR_CLASSES_BY_CODE = {error_class.code: error_class for error_class in LexomeError.__subclasses__()}


def get_error_class(code: StatusCode) -> type[LexomeError]:
    """Return the error class for a status code, or LexomeError if the code has none."""
    return _ERROR_CLASSES_BY_CODE.get(code, LexomeError)
