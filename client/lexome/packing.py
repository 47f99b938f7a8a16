"""The Python types of events and inputs, and type checks for the arguments that carry them.

Users' pickles of `Event` refer to this module by name.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any, Final

from lexome_protos.errors import InvalidInputError

Labels = Iterable[str] | Mapping[str, float]
Input = str | Labels  # a string is text, which the model encodes as cues


@dataclass(frozen=True, slots=True)
class Event:
    """An event with its position in a sequence, for models of the kind `srn`. It unpacks as `(cues, outcomes)`.

    An event that needs neither `sequence` nor `reset` can be a tuple `(cues, outcomes)`. The fields are validated by
    the call that receives the event, which raises `InvalidInputError` for an invalid one.

    Args:
        cues: Text, an iterable of cue labels, or a mapping from cue labels to values.
        outcomes: An iterable of outcome labels, or a mapping from outcome labels to values.
        sequence: The name of the event's sequence. Events with the same name share a context, which learning keeps
            across calls. Events without a name form one sequence per call.
        reset: Whether to reset the sequence's context before this event.
    """

    cues: Input
    outcomes: Labels = ()
    sequence: str = ""
    reset: bool = False

    def __iter__(self) -> Iterator[Any]:
        return iter((self.cues, self.outcomes))


EventLike = tuple[Input, Labels] | Event


class Pause(Enum):
    """The type of `PAUSE`."""

    PAUSE = "pause"


PAUSE: Final = Pause.PAUSE
"""Yielded by an input iterator before it blocks, so that `classify_many` returns the results of all earlier inputs."""


def is_mapping(value: Any) -> bool:
    """Return whether `value` is a mapping or a numeric pandas Series."""
    is_numeric = getattr(getattr(value, "dtype", None), "kind", "") in ("f", "i", "u")
    return isinstance(value, Mapping) or (is_numeric and hasattr(value, "keys"))


def is_dataframe(value: object) -> bool:
    """Return whether `value` is a DataFrame, without importing pandas."""
    return hasattr(value, "itertuples")


def iterate_argument(argument: Any, parameter_name: str, item_description: str) -> Iterator[Any]:
    """Return an iterator over `argument`. `parameter_name` and `item_description` appear in the error message.

    Raises:
        InvalidInputError: `argument` is not iterable, or is a string, mapping or DataFrame, whose iterator would
            yield characters or keys.
    """
    if is_dataframe(argument):
        raise InvalidInputError(f"{parameter_name} cannot be a DataFrame; pass one of its columns")
    if isinstance(argument, str | bytes | Mapping) or not isinstance(argument, Iterable):
        raise InvalidInputError(f"{parameter_name} must be an iterable of {item_description}, got {argument!r:.80}")
    return iter(argument)
