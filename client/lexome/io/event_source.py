"""`lexome.read`, and the event source that it returns."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice, repeat
from typing import Any

from lexome.io import format_detection, resume_fingerprint, transforms
from lexome.io.columns import IGNORE_SEQUENCES_HINT
from lexome.io.formats.dataframe import DataFrameSource, MatrixSource
from lexome.io.options import ReaderOptions
from lexome.io.sources import FileSource
from lexome.io.transforms import SourceRecord
from lexome.packing import is_dataframe
from lexome.wire_format import BASE_LENGTH, PackedEvent, PackedEventSource
from lexome_protos.errors import InvalidInputError
from lexome_protos.v1 import lexome_pb2 as pb


def read(
    *sources: Any, cues: Iterable[str] | None = None, outcomes: Iterable[str] | None = None, **options: Any
) -> "EventSource":
    """Create a lazy source of events from files, DataFrames, or a pair of matrices.

    Args:
        *sources: Paths and DataFrames, which are read in order; the path "-" is standard input. Alternatively, two
            dense or sparse matrices of shape (event_count, cue_count) and (event_count, outcome_count).
        cues: The labels of the first matrix's columns. Default: "0", "1", and so on.
        outcomes: The labels of the second matrix's columns, with the same default.
        **options: The keywords below. Those from `unit` on apply only to raw text.

    Keyword Args:
        format: "table", "pyndl", "jsonl", "libsvm" or "text". Default: detected from the name and the first lines.
        encoding: The text encoding of the files. Default: "utf-8".
        skip_bad: Whether to skip and count invalid lines. Default: False, so that the first one is an error.
        start: The number of events to skip at the start. Default: 0.
        epochs: The number of passes over all sources. Default: 1.
        shuffle: A random seed with which the events of each pass are shuffled. Default: None, for no shuffling.
        min_count: Outcomes that occur in fewer events are replaced with "HAPAX". Default: 1.
        ignore_sequences: Whether to ignore the columns `sequence` and `reset`. Default: False.
        unit: The text that forms one event: "sentence" (the default), "line", "window" or "neighbours".
        lemmas: A language code, such as "en", to use lemmas as outcomes. It requires the extra `lemmas`.
        keep_case: Whether outcomes and neighbours keep their case. Default: False, for lower case.
        split_at: The words before which a sentence is split after more than 8 words. Default: "and,or".
        window: The number of words in a window, for `unit="window"`. Default: 3.
        before: The number of neighbours before a word, for `unit="neighbours"`. Default: 2.
        after: The number of neighbours after a word, for `unit="neighbours"`. Default: 2.
        context: The segment whose boundaries windows and neighbours do not cross: "document" (the default), "line"
            or "sentence".

    Returns:
        An iterable of events, which any method with an `events` parameter accepts. Files are parsed during iteration,
        so an invalid line raises `InvalidInputError` then.

    Raises:
        NotFoundError: A file does not exist.
        InvalidInputError: An option is invalid, a source has an unsupported type or is a directory, a DataFrame lacks
            the required columns, or the matrices' shapes or labels do not match.
    """
    reader_options = ReaderOptions.from_keywords(options)
    if len(sources) == 1 and isinstance(sources[0], tuple):
        sources = sources[0]
    if len(sources) == 2 and all(hasattr(source, "dtype") and hasattr(source, "ndim") for source in sources):
        cue_matrix, outcome_matrix = sources
        return EventSource([MatrixSource(cue_matrix, outcome_matrix, cues, outcomes)], reader_options)
    if cues is not None or outcomes is not None:
        raise InvalidInputError("cues and outcomes are column labels, and require two matrices as the sources")
    if not sources or not all(isinstance(source, str | os.PathLike) or is_dataframe(source) for source in sources):
        raise InvalidInputError(
            f"sources must be paths or DataFrames, each as a separate argument, or two matrices; got {sources!r:.80}"
        )
    return EventSource([_create_source(source, reader_options) for source in sources], reader_options)


def _create_source(source: Any, options: ReaderOptions) -> FileSource | DataFrameSource:
    if is_dataframe(source):
        return DataFrameSource(source, options.skip_invalid_lines)
    return FileSource(source, options.encoding, options.skip_invalid_lines)


class EventSource(PackedEventSource):
    """The events of files, DataFrames or matrices, as `read` returns them.

    Each iteration reads the sources from their start; standard input and pipes can be iterated only once. It yields
    `(cues, outcomes)` pairs, and an `Event` for each row with a sequence name or a reset. Iteration raises
    `InvalidInputError` if a file is unreadable, its format is ambiguous, or a line is invalid and `skip_bad` is not
    set. The message names the file and any line.
    """

    def __init__(self, sources: Iterable[FileSource | DataFrameSource | MatrixSource], options: ReaderOptions) -> None:
        self._sources = list(sources)
        self._options = options
        self._text_options = options
        self._retained_outcomes: set[bytes] | None = None
        self._started_source_count = 0  # in the latest pass
        self._events_per_pass = 0  # 0 until a pass is complete
        self.is_reiterable = all(source.is_reiterable for source in self._sources)

    @property
    def skipped(self) -> int:
        """The number of invalid lines or rows that the latest pass skipped because of `skip_bad`."""
        return sum(source.invalid_line_count for source in self._sources)

    def notes(self) -> list[str]:
        """Describe the input that the latest pass did not convert to events.

        Returns:
            One message for each kind of ignored line or column, for the invalid lines of each source, for each source
            without events, and for the option `start`. The list is empty if there is nothing to report.
        """
        notes = [note for source in self._sources for note in source.iter_notes()]
        skipped_event_count = min(self._options.start_offset, self._events_per_pass * self._options.epoch_count)
        if skipped_event_count:
            notes.append(f"Skipped the first {skipped_event_count:,} events.")
        return notes

    def override_options(self, text_options: ReaderOptions, retained_outcomes: Iterable[str] | None) -> None:
        """Apply a model's stored reader options to later iterations.

        Args:
            text_options: The options for sources in the format `text`. Their `min_count` applies to all sources.
            retained_outcomes: If not None and `min_count` is 1, all other outcomes are replaced with HAPAX.
        """
        self._text_options = text_options
        self._options = replace(self._options, min_count=text_options.min_count)
        self._retained_outcomes = None if retained_outcomes is None else set(map(str.encode, retained_outcomes))

    def iter_packed(self) -> Iterator[PackedEvent]:
        events = self._expand_frequencies()
        start_offset = self._options.start_offset
        return islice(events, start_offset, None) if start_offset else events

    def locate_event(self, event_number: int) -> str | None:
        """Find the origin of an event by reading the sources again up to it.

        Args:
            event_number: The event's position in an iteration, counted from 1.

        Returns:
            A description such as "events.tab, line 4", or None if there are fewer events or a source is a pipe.
        """
        if not self.is_reiterable:
            return None
        remaining_count = event_number + self._options.start_offset
        for _, frequency, line_number, source_index in self._iter_all_passes():
            remaining_count -= frequency
            if remaining_count <= 0:
                source = self._sources[source_index]
                return f"{source.name}, {source.line_noun} {line_number}"
        return None

    def build_source_message(self) -> pb.Source | None:
        """Identify the files and the options for `resume=True`. This reads all files completely.

        Returns:
            The name and fingerprint to send to the server, or None unless every source is a regular file.

        Raises:
            InvalidInputError: A file cannot be read.
        """
        paths = []
        for source in self._sources:
            if not isinstance(source, FileSource) or source.path is None or not source.is_reiterable:
                return None
            paths.append(source.path)
        return resume_fingerprint.build_source_message(paths, self._text_options)

    def __length_hint__(self) -> int:
        """Return the number of events, extrapolated from the bytes read until a pass is complete; 0 if unknown."""
        events_per_pass = self._events_per_pass or self._estimate_events_per_pass()
        return max(0, events_per_pass * self._options.epoch_count - self._options.start_offset)

    def _estimate_events_per_pass(self) -> int:
        started_sources = self._sources[: self._started_source_count]
        event_count = sum(source.event_count for source in started_sources)
        bytes_read = sum(source.get_bytes_read() for source in started_sources)
        total_bytes = sum(source.size_bytes for source in self._sources)
        return event_count * total_bytes // bytes_read if bytes_read else 0

    def _expand_frequencies(self) -> Iterator[PackedEvent]:
        for event, frequency, _, _ in self._iter_all_passes():
            if frequency == 1:
                yield event
            else:
                yield from repeat(event, frequency)

    def _iter_all_passes(self) -> Iterator[SourceRecord]:
        """Yield the records of all epochs, shuffled and with rare outcomes replaced if the options require it."""
        options = self._options
        needs_several_passes = options.epoch_count > 1 or options.min_count > 1
        with ExitStack() as stack:
            store = None
            if options.shuffle_seed is not None or (needs_several_passes and not self.is_reiterable):
                store = stack.enter_context(transforms.spool_records(self._iter_one_pass()))
            iter_in_order = self._iter_one_pass if store is None else store.iter_in_order
            retained_outcomes = self._retained_outcomes
            if options.min_count > 1:
                retained_outcomes = transforms.find_frequent_outcomes(iter_in_order(), options.min_count)
            for epoch in range(options.epoch_count):
                if store is not None and options.shuffle_seed is not None:
                    records = store.iter_shuffled(options.shuffle_seed, epoch)
                else:
                    records = iter_in_order()
                if retained_outcomes is not None:
                    records = transforms.replace_rare_outcomes(records, retained_outcomes)
                yield from records
                if not self._events_per_pass:
                    return

    def _iter_one_pass(self) -> Iterator[SourceRecord]:
        """Parse each source once, update its statistics, and yield its records with a frequency above 0."""
        for source in self._sources:
            source.reset_statistics()
        for source_index, source in enumerate(self._sources):
            self._started_source_count = source_index + 1
            source.uses_sequence_columns = not self._options.ignore_sequences
            if isinstance(source, FileSource):
                records = format_detection.read_records(source, self._options, self._text_options)
            else:
                records = source.read_records()
            for event, frequency, line_number in records:
                if len(event) > BASE_LENGTH and self._options.shuffle_seed is not None:
                    raise InvalidInputError(
                        f"{source.name} has sequences, whose events shuffle would reorder; {IGNORE_SEQUENCES_HINT}"
                    )
                if frequency:
                    source.event_count += frequency
                    yield event, frequency, line_number, source_index
                else:
                    source.ignored_line_counts["with the frequency 0"] += 1
                    source.empty_reason = "every frequency is 0"
            source.is_exhausted = True
        self._events_per_pass = sum(source.event_count for source in self._sources)
