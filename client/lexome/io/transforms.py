"""Transformations between parsing and learning: replacement of rare outcomes, and shuffling."""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from lexome.io.spool import Spool, spool_items
from lexome.wire_format import OUTCOME_COUNT, OUTCOME_LABELS, OUTCOME_VALUES, TEXT, PackedEvent
from lexome_protos.errors import InvalidInputError

SourceRecord = tuple[PackedEvent, int, int, int]  # an event, its frequency, its line number, and its source's index

HAPAX = b"HAPAX"
_MAX_SHUFFLED_EVENTS = 10**9 - 1  # the limit of numpy's multivariate hypergeometric sampler
_SHUFFLE_BLOCK_SIZE = 2**20  # events


def find_frequent_outcomes(records: Iterable[SourceRecord], min_count: int) -> set[bytes]:
    """Return the outcomes that occur in at least `min_count` events."""
    event_counts: Counter[bytes] = Counter()
    for event, frequency, _, _ in records:
        outcomes = set(event[OUTCOME_LABELS].split(b"\0"))
        event_counts.update(outcomes if frequency == 1 else dict.fromkeys(outcomes, frequency))
    return {outcome for outcome, event_count in event_counts.items() if event_count >= min_count}


def replace_rare_outcomes(records: Iterable[SourceRecord], retained_outcomes: set[bytes]) -> Iterator[SourceRecord]:
    """Replace each event's outcomes outside `retained_outcomes` with one HAPAX, which has their maximum value."""
    for event, frequency, line_number, source_index in records:
        outcomes = event[OUTCOME_LABELS].split(b"\0") if event[OUTCOME_COUNT] else []
        if not retained_outcomes.issuperset(outcomes):
            values_by_label: dict[bytes, float] = {}
            for outcome, value in zip(outcomes, event[OUTCOME_VALUES] or [1.0] * len(outcomes), strict=True):
                label = outcome if outcome in retained_outcomes else HAPAX
                values_by_label[label] = max(value, values_by_label.get(label, value))
            values = list(values_by_label.values()) if event[OUTCOME_VALUES] else None
            event = (*event[:OUTCOME_LABELS], b"\0".join(values_by_label), len(values_by_label), values, *event[TEXT:])
        yield event, frequency, line_number, source_index


class RecordStore:
    """Spooled records, which can be iterated repeatedly. The heap holds only each record's offset and frequency."""

    def __init__(self, spool: Spool[SourceRecord], frequencies: "array[int]") -> None:
        self._spool = spool
        self._frequencies = frequencies

    def iter_in_order(self) -> Iterator[SourceRecord]:
        return self._spool.iter_items()

    def iter_shuffled(self, seed: int, epoch: int) -> Iterator[SourceRecord]:
        """Yield each record as often as its frequency, with the frequency 1, in a uniformly random order.

        Events are sampled without replacement in blocks, so memory does not grow with the frequencies.

        Raises:
            InvalidInputError: The frequencies sum to more than `_MAX_SHUFFLED_EVENTS`.
        """
        import numpy as np

        remaining_count = sum(self._frequencies)
        if remaining_count > _MAX_SHUFFLED_EVENTS:
            raise InvalidInputError(
                f"shuffle supports at most {_MAX_SHUFFLED_EVENTS:,} events, got {remaining_count:,}"
            )
        generator = np.random.default_rng([seed, epoch])
        remaining_frequencies = np.array(self._frequencies)
        record_count = len(remaining_frequencies)
        while remaining_count:
            block_size = min(remaining_count, max(_SHUFFLE_BLOCK_SIZE, record_count))
            if block_size == remaining_count:
                block_frequencies = remaining_frequencies
            else:
                block_frequencies = generator.multivariate_hypergeometric(remaining_frequencies, block_size)
            indices = generator.permutation(np.repeat(np.arange(record_count), block_frequencies))
            for event, _, line_number, source_index in self._spool.iter_items(indices.data):
                yield event, 1, line_number, source_index
            remaining_frequencies = remaining_frequencies - block_frequencies
            remaining_count -= block_size


@contextmanager
def spool_records(records: Iterable[SourceRecord]) -> Iterator[RecordStore]:
    """Write all `records` to a temporary file that exists until the block exits."""
    frequencies = array("q")

    def collect_frequencies() -> Iterator[SourceRecord]:
        for record in records:
            _, frequency, _, _ = record
            frequencies.append(frequency)
            yield record

    with spool_items(collect_frequencies()) as spool:
        yield RecordStore(spool, frequencies)
