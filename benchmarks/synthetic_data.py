"""Synthetic event streams with shapes that Lexome was not tuned for."""

import copy
from typing import NamedTuple

import numpy as np

from lexome import wire_format
from lexome.io.event_packing import pack_events


class LabelDistribution(NamedTuple):
    vocabulary_size: int | None  # None adds a new label with every event
    labels_per_event: int


class Workload(NamedTuple):
    event_count: int
    cues: LabelDistribution
    outcomes: LabelDistribution

    def with_event_count(self, event_count):
        return self._replace(event_count=event_count)


WORKLOADS = {
    "20 outcomes": Workload(20_000, LabelDistribution(500, 20), LabelDistribution(20, 2)),
    "200,000 cues, 200 outcomes": Workload(20_000, LabelDistribution(200_000, 50), LabelDistribution(200, 3)),
    "One-word events": Workload(20_000, LabelDistribution(3000, 6), LabelDistribution(1000, 1)),
    "1,000-cue events": Workload(1000, LabelDistribution(20_000, 1000), LabelDistribution(100, 5)),
    "A new cue with every event": Workload(20_000, LabelDistribution(None, 20), LabelDistribution(50, 2)),
    "A new outcome with every event": Workload(800, LabelDistribution(2000, 20), LabelDistribution(None, 2)),
}
_CHUNK_EVENT_COUNT = 100
_MAX_BATCH_EVENT_COUNT = 4096
_MAX_BATCH_CUE_COUNT = 200_000


def _sample_labels(event_indices, prefix, distribution, rng):
    """Return a list of distinct labels for each of `event_indices`. Low label ids are far more frequent."""
    vocabulary_sizes = distribution.vocabulary_size or event_indices[:, None] + 1
    label_ids = (vocabulary_sizes * rng.random((len(event_indices), distribution.labels_per_event)) ** 3).astype(int)
    if distribution.vocabulary_size is None:
        label_ids[:, 0] = event_indices
    return [[f"{prefix}{label_id}" for label_id in dict.fromkeys(row)] for row in label_ids.tolist()]


def generate_events(workload):
    """Yield the (cues, outcomes) of `workload`, in constant memory. The seed is fixed."""
    rng = np.random.default_rng(0)
    for start in range(0, workload.event_count, _CHUNK_EVENT_COUNT):
        event_indices = np.arange(start, min(start + _CHUNK_EVENT_COUNT, workload.event_count))
        cue_lists = _sample_labels(event_indices, "c", workload.cues, rng)
        outcome_lists = _sample_labels(event_indices, "O", workload.outcomes, rng)
        yield from zip(cue_lists, outcome_lists, strict=True)


def build_requests(template, events):
    """Return copies of the request `template` with `events` in batches, as a raw gRPC client would send them."""
    packed_events = list(pack_events(events))
    last_cues, _ = events[-1]
    batch_size = min(_MAX_BATCH_EVENT_COUNT, _MAX_BATCH_CUE_COUNT // len(last_cues))
    requests = [
        wire_format.fill_batch(copy.copy(template), packed_events[start : start + batch_size])
        for start in range(0, len(packed_events), batch_size)
    ]
    if hasattr(template, "last"):
        requests[-1].last = True
    return requests
