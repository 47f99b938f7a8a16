"""The events of an analysis. They are spooled completely first, so that a slow upload never blocks the writer."""

from collections.abc import Iterable, Iterator

from lexome_protos.errors import InvalidInputError
from lexome_protos.settings import Settings
from lexome_server.concurrency.cancellation import raise_if_cancelled
from lexome_server.concurrency.progress import report_progress
from lexome_server.learners.kinds import MATRIX_SPECS
from lexome_server.model.labeled_batch import LabeledBatch, check_encoding_key
from lexome_server.model.model_state import ModelState
from lexome_server.storage.spool import Spool

# A chunk is the unit of progress and of cancellation, so its cost is bounded.
_MAX_PRODUCTS_PER_CHUNK = 2**32
_MIN_CHUNK_EVENTS = 256  # shorter matrix products are slower


class SpooledEvents:
    """Uploaded events, which an analysis can read any number of times.

    Attributes:
        event_count: The number of events.
        max_batch_bytes: The estimated memory of the largest batch, which is loaded as a whole.
    """

    def __init__(self, spool: Spool[LabeledBatch]) -> None:
        self.event_count = 0
        self.max_batch_bytes = 0
        self._spool = spool
        self._pass_count = 1
        self._read_count = 0  # events, summed over all passes
        self._encoding_key: tuple[object, ...] | None = None

    @property
    def processed_count(self) -> int:
        """The analysis's progress, scaled to the range from 0 to `event_count`."""
        return self._read_count // self._pass_count

    def add_batches(self, batches: Iterable[LabeledBatch]) -> None:
        for batch in batches:
            self._spool.add_item(batch)
            self.event_count += len(batch)
            self.max_batch_bytes = max(self.max_batch_bytes, batch.estimate_bytes())
            self._encoding_key = batch.encoding_key
            del batch  # free its memory while waiting for the next one

    def check_encoding(self, settings: Settings) -> None:
        """Raise AbortedError unless the events were decoded for a model with `settings`."""
        if self._encoding_key is not None:
            check_encoding_key(self._encoding_key, settings)

    def begin_passes(self, pass_count: int = 1) -> None:
        """Reset the progress for an analysis that reads the events `pass_count` times.

        Raises:
            InvalidInputError: There are no events.
        """
        if not self.event_count:
            raise InvalidInputError("there are no events")
        self._pass_count = max(1, pass_count)
        self._read_count = 0

    def iter_chunks(self, *states: ModelState) -> Iterator[LabeledBatch]:
        """Yield one pass over the events, in chunks that each of `states` can score in bounded time and memory."""
        chunk_size = _get_chunk_size(max(states, key=lambda state: len(state.outcomes)))
        for batch in self._spool:
            for start in range(0, len(batch), chunk_size):
                stop = min(start + chunk_size, len(batch))
                self.report_progress_or_cancel()
                yield batch.slice_events(start, stop)
                self._read_count += stop - start

    def report_progress_or_cancel(self) -> None:
        """Count a step of progress, and raise CallCancelledError if the call was cancelled. Call this between steps."""
        report_progress()
        raise_if_cancelled()


def _get_chunk_size(state: ModelState) -> int:
    """Return the events per chunk. With an outcomes × outcomes matrix, each event costs a product per element."""
    chunk_size = state.get_score_chunk_size()
    if any(MATRIX_SPECS[name].column_labels == "outcomes" for name in state.learner.get_matrix_names()):
        size_by_cost = _MAX_PRODUCTS_PER_CHUNK // max(1, len(state.outcomes)) ** 2
        return min(chunk_size, max(_MIN_CHUNK_EVENTS, size_by_cost))
    return chunk_size
