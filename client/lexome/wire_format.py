"""Packed events: the client's compact form of an event, and its conversion to and from Python values and requests.

An event is packed as soon as its source yields it, because the source may reuse its lists. A packed event is a
built-in tuple, which is faster to create than a NamedTuple and which `marshal` can serialize.
"""

import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, compress
from numbers import Integral
from operator import itemgetter
from typing import Any, Final, Protocol, TypeVar, cast, overload

from lexome.packing import PAUSE, Event, EventLike, Input, Pause, is_dataframe, is_mapping, iterate_argument
from lexome_protos.errors import InvalidInputError
from lexome_protos.limits import MAX_ID_LENGTH
from lexome_protos.v1 import lexome_pb2 as pb

# The UTF-8 labels separated by NUL, the label count, and the labels' values (None if none were specified).
PackedLabels = tuple[bytes, int, list[float] | None]
PackedEvent = tuple[bytes, int, list[float] | None, bytes, int, list[float] | None, str, *tuple[Any, ...]]

# Indices into a PackedEvent. The cues and the outcomes are each the three items of a PackedLabels.
CUE_LABELS: Final = 0
CUE_COUNT: Final = 1
CUE_VALUES: Final = 2
OUTCOME_LABELS: Final = 3
OUTCOME_COUNT: Final = 4
OUTCOME_VALUES: Final = 5
TEXT: Final = 6
# An event with a sequence name or a reset has two further items from this index: the name and the reset flag.
BASE_LENGTH: Final = 7

NO_LABELS: PackedLabels = (b"", 0, None)

# Booleans are compared as strings, which also covers numpy's and pandas' scalar types.
_BOOLEAN_STRINGS = {"False", "True", "0", "1", "0.0", "1.0"}


class _RequestWithBatch(Protocol):
    @property
    def batch(self) -> pb.Batch: ...


Request = TypeVar("Request", bound=_RequestWithBatch)


class EventValidationError(Exception):
    """An event is invalid. The caller converts this to an `InvalidInputError` with the event's number or line."""


class PackedEventSource(ABC):
    """An iterable of events that can also yield them packed, so that their labels never become Python strings.

    Attributes:
        is_reiterable: Whether the events can be iterated more than once.
    """

    is_reiterable = True

    @abstractmethod
    def iter_packed(self) -> Iterator[PackedEvent]:
        """Start a new iteration over the events in packed form."""

    def __iter__(self) -> Iterator[Any]:
        return map(unpack_event, self.iter_packed())


def pack_labels(labels: Any, parameter_name: str) -> PackedLabels:
    """Pack an iterable of strings, or a mapping from strings to numbers.

    Raises:
        EventValidationError: `labels` has another type, or a label contains NUL or is not valid Unicode. The message
            names `parameter_name`.
    """
    values = None
    try:
        if type(labels) is not list:
            if isinstance(labels, str):
                raise EventValidationError(
                    f"{parameter_name} must be a list of labels, such as [{labels[:80]!r}], got a string"
                )
            if is_mapping(labels):
                labels = dict(labels)
                values = [float(value) for value in labels.values()]
            elif hasattr(labels, "to_numpy"):  # such as a coordinate of `Model.weights()`
                labels = labels.to_numpy().tolist()
            # A set's order differs between processes, and would determine the order of the model's labels.
            labels = sorted(labels) if isinstance(labels, set | frozenset) else list(labels)
        joined_labels = "\0".join(labels).encode()
    except (TypeError, ValueError, OverflowError) as error:
        raise EventValidationError(f"{parameter_name} must be strings, or map strings to numbers: {error}") from None
    if labels and joined_labels.count(0) >= len(labels):
        invalid_label = next(label for label in labels if "\0" in label)
        raise EventValidationError(f"{parameter_name}: {invalid_label[:80]!r} contains NUL")
    return joined_labels, len(labels), values


def pack_event(cues: Any, outcomes: PackedLabels) -> PackedEvent:
    """Pack `cues`, which are text or labels, together with `outcomes`. Raise EventValidationError if invalid."""
    if not isinstance(cues, str):
        return (*pack_labels(cues, "cues"), *outcomes, "")
    try:
        cues.encode()
    except UnicodeEncodeError as error:
        raise EventValidationError(f"text: {error}") from None
    return (*NO_LABELS, *outcomes, cues)


def attach_sequence(event: PackedEvent, sequence: Any, reset: Any) -> PackedEvent:
    """Return `event` with the sequence name `sequence` (a string, an integer or None) and the flag `reset`.

    Raises:
        EventValidationError: `sequence` is not a valid name, or `reset` is not a boolean, 0 or 1.
    """
    name = "" if sequence is None else sequence
    if isinstance(name, Integral):
        name = str(name)
    if not isinstance(name, str) or len(name) > MAX_ID_LENGTH or not (name.isascii() or name.isprintable()):
        raise EventValidationError(
            f"sequence must be a printable name of at most {MAX_ID_LENGTH} characters, got {sequence!r:.80}"
        )
    if isinstance(reset, str) or str(reset) not in _BOOLEAN_STRINGS:
        raise EventValidationError(f"reset must be true or false, got {reset!r:.80}")
    return (*event[:BASE_LENGTH], name, bool(reset)) if name or reset else event


def pack_event_pairs(events: Iterator[Any]) -> Iterator[PackedEvent]:
    """Pack each `(cues, outcomes)` pair or `Event`. Raise InvalidInputError with the number of an invalid one."""
    for event_number, event in enumerate(events, 1):
        try:
            try:
                # A string or dict of length 2 would unpack, so None takes its position and raises TypeError.
                cues, outcomes = event if not isinstance(event, (str, dict)) else None  # type: ignore[misc]
            except (TypeError, ValueError):
                raise EventValidationError(f"it must be a pair (cues, outcomes), got {event!r:.80}") from None
            packed_event = pack_event(cues, pack_labels(outcomes, "outcomes"))
            if isinstance(event, Event):
                packed_event = attach_sequence(packed_event, event.sequence, event.reset)
        except EventValidationError as error:
            raise InvalidInputError(f"event {event_number}: {error}", event=event_number) from None
        yield packed_event


@overload
def pack_inputs(inputs: Iterable[Input]) -> Iterator[PackedEvent]: ...
@overload
def pack_inputs(inputs: Iterable[Input | Pause]) -> Iterator[PackedEvent | Pause]: ...
def pack_inputs(inputs: Iterable[Input | Pause]) -> Iterator[PackedEvent | Pause]:
    """Pack each input as an event without outcomes, and forward each `PAUSE`.

    Raises:
        InvalidInputError: Immediately if `inputs` is not iterable, and during iteration if an input is invalid.
    """
    return _iter_packed_inputs(iterate_argument(inputs, "inputs", "texts or lists of cues"))


def _iter_packed_inputs(inputs: Iterator[Any]) -> Iterator[PackedEvent | Pause]:
    input_number = 0
    for cues in inputs:
        if cues is PAUSE:
            yield PAUSE
            continue
        input_number += 1
        try:
            packed_event = pack_event(cues, NO_LABELS)
        except EventValidationError as error:
            raise InvalidInputError(f"input {input_number}: {error}", event=input_number) from None
        yield packed_event


def coerce_to_events(items: Any) -> Iterable[EventLike]:
    """Convert inputs to events without outcomes, and leave events unchanged. A pair of cue labels is an input."""

    def coerce_item(item: Any) -> Any:
        is_event_pair = isinstance(item, tuple | list) and len(item) == 2 and not isinstance(item[1], str)
        return item if is_event_pair or isinstance(item, Event) else (item, ())

    if isinstance(items, PackedEventSource) or is_dataframe(items):
        return cast(Iterable[EventLike], items)
    return map(coerce_item, iterate_argument(items, "inputs", "texts, lists of cues, or events"))


def unpack_event(event: PackedEvent) -> EventLike:
    """Return a `(cues, outcomes)` pair, or an `Event` if `event` has a sequence name or a reset."""
    cues = event[TEXT] or _unpack_labels(event[CUE_LABELS], event[CUE_COUNT], event[CUE_VALUES])
    outcomes = _unpack_labels(event[OUTCOME_LABELS], event[OUTCOME_COUNT], event[OUTCOME_VALUES])
    return Event(cues, outcomes, *event[BASE_LENGTH:]) if len(event) > BASE_LENGTH else (cues, outcomes)


def _unpack_labels(joined_labels: bytes, label_count: int, values: list[float] | None) -> list[str] | dict[str, float]:
    labels = joined_labels.decode().split("\0") if label_count else []
    return dict(zip(labels, values, strict=True)) if values else labels


def validate_labels(labels: Iterable[str], parameter_name: str) -> list[str]:
    """Return `labels` as a list; a string is one label. Raise InvalidInputError for an invalid label."""
    try:
        joined_labels, label_count, _ = pack_labels([labels] if isinstance(labels, str) else labels, parameter_name)
    except EventValidationError as error:
        raise InvalidInputError(str(error)) from None
    return joined_labels.decode().split("\0") if label_count else []


def build_labels_message(labels: Iterable[str] | None, parameter_name: str) -> pb.Labels | None:
    return None if labels is None else pb.Labels(labels=validate_labels(labels, parameter_name))


def build_input_fields(cues: Input) -> dict[str, Any]:
    """Return the request fields `text`, `cues` and `cue_values` for one input. Raise InvalidInputError if invalid."""
    try:
        event = pack_event(cues, NO_LABELS)
    except EventValidationError as error:
        raise InvalidInputError(str(error)) from None
    labels = event[CUE_LABELS].decode().split("\0") if event[CUE_COUNT] else ()
    return {"text": event[TEXT], "cues": labels, "cue_values": event[CUE_VALUES]}


def estimate_wire_size(event: PackedEvent) -> int:
    """Return an upper bound on the bytes that the labels, values and text of `event` add to a batch.

    Every label is counted with an 8-byte value, because one event with values adds values to its whole batch. A
    character of text is counted as 4 bytes, its maximum in UTF-8.
    """
    label_bytes = len(event[CUE_LABELS]) + len(event[OUTCOME_LABELS])
    return label_bytes + 4 * len(event[TEXT]) + 8 * (event[CUE_COUNT] + event[OUTCOME_COUNT])


def fill_batch(request: Request, events: Sequence[PackedEvent]) -> Request:
    """Store `events` in `request.batch` and return `request`.

    The batch is filled in place, because protobuf copies a message that is passed to another's constructor.
    """
    message = request.batch.packed
    columns: list[list[Any]] = [list(map(itemgetter(index), events)) for index in range(BASE_LENGTH)]
    for labels_message, start in (message.cues, CUE_LABELS), (message.outcomes, OUTCOME_LABELS):
        labels, counts, values = columns[start : start + len(NO_LABELS)]
        labels_message.labels = b"\0".join(chain(compress(labels, counts), [b""]))
        labels_message.counts = struct.pack(f"<{len(counts)}I", *counts)
        if any(values):
            value_lists = (event_values or [1.0] * count for event_values, count in zip(values, counts, strict=True))
            labels_message.values = struct.pack(f"<{sum(counts)}d", *chain.from_iterable(value_lists))
    if any(columns[TEXT]):
        message.texts.extend(columns[TEXT])
    if max(map(len, events), default=0) > BASE_LENGTH:
        names, resets = zip(*(event[BASE_LENGTH:] or ("", False) for event in events), strict=True)
        message.sequences.extend(names if any(names) else ())
        message.resets.extend(resets)
    return request
