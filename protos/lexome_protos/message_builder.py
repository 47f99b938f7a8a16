"""Construction of protobuf messages from a user's arguments, with errors that name the invalid argument."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from google.protobuf.message import Message

from lexome_protos.errors import InvalidInputError

MessageT = TypeVar("MessageT", bound=Message)


def build_message(
    message_type: type[MessageT], encoders: Mapping[str, Callable[[Any], Any]] | None = None, /, **field_values: Any
) -> MessageT:
    """Build a message, one field at a time.

    Args:
        message_type: The class of the message.
        encoders: By field name, functions that convert a value to the form that protobuf accepts.
        **field_values: The value of each field. None leaves the field absent.

    Raises:
        InvalidInputError: A value has the wrong type or is out of range for its field.
    """
    message = message_type()
    for name, value in field_values.items():
        encode = encoders.get(name) if encoders and value is not None else None
        try:
            message.MergeFrom(message_type(**{name: encode(value) if encode else value}))
        except (TypeError, ValueError) as error:
            raise InvalidInputError(f"{name} cannot be {value!r:.80}: {error}") from None
    return message
