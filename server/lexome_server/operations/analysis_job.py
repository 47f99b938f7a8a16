"""Running an analysis on uploaded events, at one revision of a model.

The events and the results are spooled, so that a slow client never blocks the model's writer.
"""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from functools import partial
from typing import Generic, TypeVar

import numpy as np

from lexome_server.analysis.result_chunks import MatrixHeader
from lexome_server.analysis.spooled_events import SpooledEvents
from lexome_server.model.model_state import ModelState
from lexome_server.operations.long_read import iter_long_read
from lexome_server.registry.model_registry import ModelRegistry
from lexome_server.storage.spool import Spool

Part = TypeVar("Part")

Analysis = Callable[[ModelState, SpooledEvents], Iterable[Part]]


class AnalysisJob(Generic[Part]):
    """One analysis. Add the batches to `events`, exhaust `iter_progress`, read `results`, and call `close`.

    Args:
        registry: The server's models.
        model_name: The model to analyze.
        spool_memory_bytes: The size above which each of the two spools moves from memory to disk.

    Attributes:
        events: The analysis's input.
        results: The parts that the analysis yielded.
    """

    def __init__(self, registry: ModelRegistry, model_name: str, spool_memory_bytes: int) -> None:
        disk = registry.disk
        self._registry = registry
        self._model_name = model_name
        self._event_file = disk.create_spooled_file(spool_memory_bytes)
        self.events = SpooledEvents(Spool(disk, self._event_file, "spooling the events"))
        self.results = Spool[Part](disk, disk.create_spooled_file(spool_memory_bytes), "spooling the results")

    def close(self) -> None:
        """Delete both spools."""
        with self._event_file:
            self.results.file.close()

    def iter_progress(self, analysis: Analysis[Part]) -> Generator[int, None, None]:
        """Run `analysis` as a long read, and yield the number of processed events whenever it has changed.

        Closing the iterator cancels the analysis.

        Raises:
            AbortedError: The model was recreated with another text encoding after the events were decoded.
            ExhaustedError: The results do not fit on the disk, or `iter_long_read` rejects the read.
        """
        reported_count = None
        read = partial(self._spool_results, analysis)
        with closing(iter_long_read(self._registry, self._model_name, read)) as polls:
            for _ in polls:
                if self.events.processed_count != reported_count:  # every report resets the client's timeout
                    reported_count = self.events.processed_count
                    yield reported_count

    def _spool_results(self, analysis: Analysis[Part], state: ModelState) -> None:
        """Run `analysis`. An interrupted run is repeated, so this first discards any earlier results."""
        self.results.file.seek(0)
        self.results.file.truncate()
        self.events.check_encoding(state.settings)
        for part in analysis(state, self.events):
            if isinstance(part, MatrixHeader):
                self.results.require_free_space(len(part.rows) * len(part.columns) * np.dtype(part.dtype).itemsize)
            self.events.report_progress_or_cancel()
            self.results.add_item(part)
