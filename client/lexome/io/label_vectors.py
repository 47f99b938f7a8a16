"""`lexome.with_vectors`: replacement of labels by their vectors, as in pyndl's Widrow-Hoff learning."""

from collections.abc import Iterable, Iterator
from typing import Any

from lexome.io.event_packing import is_reiterable, pack_events
from lexome.packing import EventLike, is_dataframe
from lexome.wire_format import CUE_LABELS, OUTCOME_LABELS, TEXT, PackedEvent, PackedEventSource, PackedLabels
from lexome_protos.errors import InvalidInputError


def with_vectors(
    events: Iterable[EventLike], *, cue_vectors: Any = None, outcome_vectors: Any = None, duplicates: str = "once"
) -> Iterable[EventLike]:
    """Replace each event's cues, outcomes, or both with the sum of their vectors.

    Each vector is multiplied by its label's value. The vectors' column names become the labels that a model learns.

    Args:
        events: An iterable of `(cues, outcomes)` pairs or `Event` objects, the result of `read`, or a DataFrame.
        cue_vectors: A DataFrame or DataArray of shape (cue_count, dimension_count), indexed by cue label. A DataArray
            whose last dimension is named "cues" is transposed. None leaves the cues unchanged.
        outcome_vectors: The same for outcomes, with the dimension name "outcomes".
        duplicates: "once" adds the vector of a label that is repeated in an event once, and "count" each time.

    Returns:
        A lazy iterable of events, which can be iterated repeatedly if `events` can.

    Raises:
        InvalidInputError: `duplicates` is invalid, or the vectors are not a table with unique row and column labels.
            During iteration: a label has no vector, or an event has text although `cue_vectors` is specified.
    """
    if duplicates not in ("once", "count"):
        raise InvalidInputError(f"duplicates must be 'once' or 'count', got {duplicates!r}")
    deduplicate = duplicates == "once"
    return _VectorEvents(
        events,
        cue_table=None if cue_vectors is None else _VectorTable(cue_vectors, "cue", deduplicate),
        outcome_table=None if outcome_vectors is None else _VectorTable(outcome_vectors, "outcome", deduplicate),
    )


class _VectorTable:
    """One vector per label. `label_type` is "cue" or "outcome"."""

    def __init__(self, vectors: Any, label_type: str, deduplicate: bool) -> None:
        if getattr(vectors, "dims", (None,))[-1] == f"{label_type}s":
            vectors = vectors.T
        frame = vectors.to_pandas() if hasattr(vectors, "dims") and vectors.ndim == 2 else vectors
        if not is_dataframe(frame) or not frame.index.is_unique or not frame.columns.is_unique:
            raise InvalidInputError(
                f"{label_type}_vectors must be a DataFrame or DataArray with one row for each {label_type}"
            )
        self._row_indices = {str(label).encode(): row_index for row_index, label in enumerate(frame.index)}
        self._matrix = frame.to_numpy(float)
        self._dimension_labels = "\0".join(map(str, frame.columns)).encode()
        self._label_type = label_type
        self._deduplicate = deduplicate

    def sum_vectors(self, packed_labels: PackedLabels, event_number: int) -> PackedLabels:
        """Return the dimensions as labels, with the weighted sum of the vectors of `packed_labels` as their values."""
        joined_labels, label_count, values = packed_labels
        labels = joined_labels.split(b"\0") if label_count else []
        weights = values or [1.0] * label_count
        if self._deduplicate:
            weights_by_label = dict(zip(labels, weights, strict=True))
            labels = list(weights_by_label)
            weights = list(weights_by_label.values())
        try:
            row_indices = [self._row_indices[label] for label in labels]
        except KeyError as error:
            raise InvalidInputError(
                f"event {event_number}: the {self._label_type} {error.args[0].decode()!r} has no vector",
                event=event_number,
            ) from None
        vector_sum = weights @ self._matrix[row_indices]
        return self._dimension_labels, len(vector_sum), vector_sum.tolist()


class _VectorEvents(PackedEventSource):
    def __init__(
        self, events: Iterable[EventLike], cue_table: _VectorTable | None, outcome_table: _VectorTable | None
    ) -> None:
        self._events = events
        self._cue_table = cue_table
        self._outcome_table = outcome_table
        self.is_reiterable = is_reiterable(events)

    def iter_packed(self) -> Iterator[PackedEvent]:
        for event_number, event in enumerate(pack_events(self._events), 1):
            cues = event[CUE_LABELS:OUTCOME_LABELS]
            outcomes = event[OUTCOME_LABELS:TEXT]
            if self._cue_table is not None:
                if event[TEXT]:
                    raise InvalidInputError(
                        f"event {event_number}: cue_vectors requires cues, got text", event=event_number
                    )
                cues = self._cue_table.sum_vectors(cues, event_number)
            if self._outcome_table is not None:
                outcomes = self._outcome_table.sum_vectors(outcomes, event_number)
            yield (*cues, *outcomes, *event[TEXT:])
