"""The progress of each producer's latest request, so that a retried change is applied exactly once."""

import sys
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, NamedTuple

from lexome_protos.errors import AbortedError, InvalidInputError
from lexome_protos.limits import MAX_PRODUCER_COUNT

_ENTRY_OVERHEAD_BYTES = 400  # the table's node, the tuple and its numbers


@dataclass(frozen=True, slots=True)
class IdempotencyKey:
    """The fields of RequestId and Source in lexome.proto. A request with an empty `producer` is not recorded."""

    producer: str = ""
    number: int = 0
    source: str = ""
    fingerprint: str = ""


class ProducerProgress(NamedTuple):
    """The key of a producer's latest request, and the totals of its receipt so far."""

    number: int
    lineage: str  # the model's lineage when the request was applied
    source: str = ""
    fingerprint: str = ""
    learned: int = 0
    without_cues: int = 0
    overshoots: int = 0
    squared_error: float | None = None  # summed over the events, if the learner reports it

    def to_json(self) -> list[Any]:
        """Return the list that checkpoints and the event log store. Its order is part of the storage format."""
        return [
            self.number,
            self.lineage,
            self.source,
            self.fingerprint,
            self.learned,
            self.without_cues,
            self.overshoots,
            self.squared_error,
        ]

    @classmethod
    def from_json(cls, values: list[Any]) -> "ProducerProgress":
        return cls(
            number=values[0],
            lineage=values[1],
            source=values[2],
            fingerprint=values[3],
            learned=values[4],
            without_cues=values[5],
            overshoots=values[6],
            squared_error=values[7] if len(values) > 7 else None,  # optional in format 1
        )


class ProducerTable:
    """An LRU table of ProducerProgress by producer id."""

    def __init__(self, stored_entries: dict[str, list[Any]]) -> None:
        """Create a table from the result of `to_json`."""
        # Entries with a source have a table of their own, so that other requests cannot evict a resume point.
        self._resumable_entries: OrderedDict[str, ProducerProgress] = OrderedDict()
        self._other_entries: OrderedDict[str, ProducerProgress] = OrderedDict()
        self.memory_bytes = 0
        for producer, values in stored_entries.items():
            self.record_progress(producer, ProducerProgress.from_json(values))

    def to_json(self) -> dict[str, list[Any]]:
        tables = (self._other_entries, self._resumable_entries)
        return {producer: progress.to_json() for table in tables for producer, progress in table.items()}

    def record_progress(self, producer: str, progress: ProducerProgress) -> None:
        """Replace the entry of `producer`, and evict the oldest one if necessary. An empty id is ignored."""
        if not producer:
            return
        for table in (self._other_entries, self._resumable_entries):
            if producer in table:
                self.memory_bytes -= _estimate_entry_bytes(producer, table.pop(producer))
        table = self._resumable_entries if progress.source else self._other_entries
        table[producer] = progress
        self.memory_bytes += _estimate_entry_bytes(producer, progress)
        if len(table) > MAX_PRODUCER_COUNT:
            self.memory_bytes -= _estimate_entry_bytes(*table.popitem(last=False))

    def get_progress(self, key: IdempotencyKey) -> ProducerProgress | None:
        """Return the progress of the request `key`, or None if it is new.

        Raises:
            AbortedError: The producer has already sent a request with a higher number.
        """
        progress = self._other_entries.get(key.producer) or self._resumable_entries.get(key.producer)
        if progress is None or progress.number < key.number:
            return None
        if progress.number > key.number:
            raise AbortedError(f"id: request number {key.number} is stale: its producer has sent {progress.number}")
        return progress

    def find_resume_point(self, source: str, fingerprint: str, lineage: str) -> tuple[str, ProducerProgress] | None:
        """Return the producer and progress of the latest request with this `source` or `fingerprint`, if any.

        Raises:
            InvalidInputError: That request had the same source and a different fingerprint.
            AbortedError: That request was applied in a different `lineage`.
        """
        for producer, progress in reversed(self._resumable_entries.items()):
            if progress.source == source or progress.fingerprint == fingerprint:
                if progress.fingerprint != fingerprint:
                    raise InvalidInputError(
                        f"cannot resume: the input has changed since {progress.learned:,} of its events were learned"
                    )
                if progress.lineage != lineage:
                    raise AbortedError("cannot resume: the model was restored after it learned from this input")
                return producer, progress
        return None


def _estimate_entry_bytes(producer: str, progress: ProducerProgress) -> int:
    strings = (producer, progress.source, progress.fingerprint, progress.lineage)
    return _ENTRY_OVERHEAD_BYTES + sum(map(sys.getsizeof, strings))
