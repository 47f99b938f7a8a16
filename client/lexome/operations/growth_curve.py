"""The growth of a stream's vocabulary, from which the server estimates the cost of learning it."""

from collections.abc import Iterable
from itertools import chain

from lexome.io.event_packing import pack_events
from lexome.io.event_writer import iter_encoded_chunks
from lexome.packing import EventLike
from lexome.progress import show_event_progress
from lexome.wire_format import CUE_COUNT, CUE_LABELS, OUTCOME_LABELS
from lexome_protos.settings import Settings
from lexome_protos.v1 import lexome_pb2 as pb

_POINT_SPACING_DIVISOR = 50  # consecutive points are 2% apart


def compute_growth_curve(
    events: Iterable[EventLike], settings: Settings, progress: bool | None
) -> list[pb.EstimateRequest.Point]:
    """Return the numbers of distinct cues and outcomes at geometrically spaced event counts, and at the end.

    `settings` determine how text is encoded and which outcomes are learned.
    """
    cues: set[bytes] = set()
    outcomes: set[bytes] = set()
    allowed_outcomes = {label.encode() for label in settings.outcomes or ()}
    points = []
    event_count = 0
    cue_occurrence_count = 0
    next_point_event_count = 1

    def build_point() -> pb.EstimateRequest.Point:
        # An event without labels adds the empty string.
        return pb.EstimateRequest.Point(
            events=event_count,
            occurrences=cue_occurrence_count,
            cues=len(cues) - (b"" in cues),
            outcomes=len(outcomes) - (b"" in outcomes),
        )

    encoded_events = chain.from_iterable(iter_encoded_chunks(pack_events(events), settings))
    with show_event_progress("Counting", events, progress) as report_progress:
        for event in encoded_events:
            event_count += 1
            cues.update(event[CUE_LABELS].split(b"\0"))
            event_outcomes = event[OUTCOME_LABELS].split(b"\0")
            outcomes.update(allowed_outcomes.intersection(event_outcomes) if allowed_outcomes else event_outcomes)
            cue_occurrence_count += event[CUE_COUNT]
            if event_count == next_point_event_count:
                points.append(build_point())
                next_point_event_count += 1 + event_count // _POINT_SPACING_DIVISOR
                report_progress(event_count)
    return [*points, build_point()]
