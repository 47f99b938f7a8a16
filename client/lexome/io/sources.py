"""Line-by-line reading of a file or standard input, and the statistics of the lines that yield no event."""

import codecs
import io
import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from lexome.wire_format import PackedEvent
from lexome_protos.errors import InvalidInputError, NotFoundError

Record = tuple[PackedEvent, int, int]  # an event, its frequency, and the number of its first line or of its row

BYTE_ORDER_MARK = "\ufeff"

_SAMPLE_LINE_COUNT = 200
_CHUNK_LENGTH = 2**16  # characters
_MAX_CHUNKS_PER_PEEKED_LINE = 64
_MAX_INVALID_LINE_EXAMPLES = 3
_COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
_UTF16_BYTE_ORDER_MARKS = ("\udcff\udcfe", "\udcfe\udcff")  # as the error handler "surrogateescape" decodes them
_UNSUPPORTED_FORMATS_BY_SIGNATURE: dict[str | tuple[str, ...], str] = {
    "PK\3\4": "a workbook or a zip archive; save it as CSV or plain text",
    "%PDF": "a PDF; save it as plain text",
    "RDX3\n": "in the RData format; save it with write.csv",
    ("CDF\1", "CDF\2"): "netCDF-3; save it as netCDF-4",
}


class InvalidLineError(InvalidInputError):
    """A line or row is invalid, and the option `skip_bad` would skip it."""


class Source:
    """One argument of `lexome.read`, with the statistics of the latest pass over it.

    Attributes:
        line_noun: What messages call a line of this source.
        name: What messages call this source.
        size_bytes: The size of a regular file, and otherwise 0.
        uses_sequence_columns: Whether columns named `sequence` and `reset` are interpreted.
        event_count: The sum of the frequencies of the records read.
        is_exhausted: Whether the pass reached the end of the source.
        ignored_line_counts: The number of valid lines without an event, by a phrase that describes them.
        empty_reason: The explanation to report if the pass ends without an event.
        warnings: Further messages for the user.
    """

    line_noun = "line"

    def __init__(self, name: str, skip_invalid_lines: bool) -> None:
        self.name = name
        self.is_reiterable = True
        self.size_bytes = 0
        self.uses_sequence_columns = True
        self._skip_invalid_lines = skip_invalid_lines
        self.reset_statistics()

    def reset_statistics(self) -> None:
        self.event_count = 0
        self.is_exhausted = False
        self.invalid_line_count = 0
        self.ignored_line_counts: Counter[str] = Counter()
        self.empty_reason = "it has no lines with text"
        self.warnings: list[str] = []
        self._invalid_line_examples: list[str] = []

    def get_bytes_read(self) -> int:
        """Return how many of `size_bytes` the latest pass has read."""
        return self.size_bytes

    def report_invalid_line(self, line_number: int, reason: object, line_count: int = 1) -> None:
        """Count `line_count` invalid lines from `line_number` on, or raise InvalidLineError unless they are skipped."""
        description = f"{self.line_noun} {line_number}: {reason}"
        if not self._skip_invalid_lines:
            raise InvalidLineError(f"{self.name}, {description}") from None
        self.invalid_line_count += line_count
        self.empty_reason = "all of its lines are invalid"
        if len(self._invalid_line_examples) < _MAX_INVALID_LINE_EXAMPLES:
            self._invalid_line_examples.append(description)

    def iter_notes(self) -> Iterator[str]:
        """Yield this source's messages for `EventSource.notes`."""
        yield from self.warnings
        for description, line_count in self.ignored_line_counts.items():
            yield f"Ignored {line_count:,} {self.line_noun}(s) {description} in {self.name}."
        if self.invalid_line_count:
            examples = "; ".join(self._invalid_line_examples)
            yield f"Skipped {self.invalid_line_count:,} invalid {self.line_noun}(s) in {self.name}, such as {examples}."
        if self.is_exhausted and not self.event_count:
            yield f"Found no events in {self.name}: {self.empty_reason}."


class FileSource(Source):
    """A possibly compressed text file, or standard input if `path` is "-".

    Raises:
        NotFoundError: `path` does not exist.
        InvalidInputError: `path` is a directory, or `encoding` is unknown.
    """

    def __init__(self, path: str | os.PathLike[str], encoding: str, skip_invalid_lines: bool = False) -> None:
        self.path = None if path == "-" else Path(path).expanduser()
        super().__init__("standard input" if self.path is None else str(path), skip_invalid_lines)
        if self.path is not None and not self.path.exists():
            raise NotFoundError(f"there is no file {self.name}")
        if self.path is not None and self.path.is_dir():
            raise InvalidInputError(f"{self.name} is a directory")
        try:
            b"".decode(codecs.lookup(encoding).name)
        except (LookupError, TypeError):
            raise InvalidInputError(f"unknown encoding {encoding!r}") from None
        self.encoding = encoding
        self.is_reiterable = self.path is not None and self.path.is_file()
        self.size_bytes = self.path.stat().st_size if self.path and self.is_reiterable else 0
        self._raw_file: BinaryIO | None = None

    @property
    def format_suffix(self) -> str:
        """The last suffix of the file name that does not denote a compression, in lower case; or ""."""
        suffixes = [suffix.lower() for suffix in self.path.suffixes] if self.path else []
        return next((suffix for suffix in reversed(suffixes) if suffix not in _COMPRESSION_SUFFIXES), "")

    def get_bytes_read(self) -> int:
        try:
            return self._raw_file.tell() if self._raw_file and self.size_bytes else self.size_bytes
        except ValueError:  # the file is closed
            return self.size_bytes

    @contextmanager
    def open_lines(self) -> Iterator["LineReader"]:
        """Open, decompress and decode the file. Raise InvalidInputError if it is unreadable or not a text file."""
        from xopen import xopen

        with ExitStack() as stack:
            try:
                self._raw_file = sys.stdin.buffer if self.path is None else stack.enter_context(self.path.open("rb"))
                decompressed_file = stack.enter_context(xopen(self._raw_file, "rb", threads=0))
                # Undecodable bytes become surrogates, so that the parser can report the line that contains them.
                text_file = io.TextIOWrapper(decompressed_file, self.encoding, "surrogateescape")
            except Exception as error:
                raise self.wrap_read_error(error) from None
            yield LineReader(self, text_file)

    def wrap_read_error(self, error: Exception) -> InvalidInputError:
        """Convert an error from opening, decompressing or decoding the file.

        Each compression library has its own exception types, so callers catch `Exception`. Their `try` blocks must
        contain only the I/O call, or a defect in a parser would be reported as an unreadable file.
        """
        return InvalidInputError(f"cannot read {self.name}: {error}")

    def find_decoding_error(self, text: str) -> str | None:
        """Return an error message if `text` was evidently decoded with the wrong encoding, and otherwise None."""
        if "\0" in text:
            return "the text contains NUL, which suggests UTF-16; specify the file's encoding"
        try:
            text.encode()
        except UnicodeEncodeError:
            return f"the text is not valid {self.encoding}; specify the file's encoding, such as cp1252 or utf-16"
        return None


class LineReader:
    """The lines of an open file, with lookahead for format detection.

    Lookahead reads only the lines requested, so it does not block on a pipe unnecessarily. It must be finished before
    `iter_lines` or `iter_chunks` is consumed.

    Raises:
        InvalidInputError: The first line shows that the file is binary or in undeclared UTF-16.
    """

    def __init__(self, source: FileSource, text_file: io.TextIOWrapper) -> None:
        self.source = source
        self._text_file = text_file
        self._buffered_lines: list[str] = []
        self._is_last_line_partial = False
        first_line = self.peek_line(0)
        if first_line is not None:
            self._buffered_lines[0] = first_line.removeprefix(BYTE_ORDER_MARK)
            self._reject_binary_file(first_line)

    def peek_line(self, index: int) -> str | None:
        """Return the line at `index` without consuming it, or None after the last line.

        To bound memory, a very long line is truncated, and lookahead ends with it.
        """
        while len(self._buffered_lines) <= index and not self._is_last_line_partial:
            line = self._read_line(_MAX_CHUNKS_PER_PEEKED_LINE * _CHUNK_LENGTH)
            if not line:
                break
            self._buffered_lines.append(line)
            self._is_last_line_partial = not line.endswith("\n")
        return self._buffered_lines[index] if index < len(self._buffered_lines) else None

    def sample_lines(self, start_index: int = 0, wait_for_pipe: bool = False) -> list[str]:
        """Peek at `_SAMPLE_LINE_COUNT` lines from `start_index`, and return those that are not blank or code fences.

        Reading a pipe can block, so its sample ends with the first line that is not a comment unless `wait_for_pipe`.
        """
        sample: list[str] = []
        may_read_ahead = wait_for_pipe or self.source.is_reiterable
        for index in range(start_index, start_index + _SAMPLE_LINE_COUNT):
            line = self.peek_line(index)
            if line is None:
                break
            if line.strip() and not is_code_fence(line):
                sample.append(line)
                if not may_read_ahead and not line.startswith(("# ", "#\n")):
                    break
        return sample

    def iter_lines(self, start_index: int = 0) -> Iterator[str]:
        """Consume the file, and yield its complete lines from `start_index` on."""
        if self._is_last_line_partial:
            self._buffered_lines[-1] += self._read_line()
        return chain(self._buffered_lines[start_index:], self._iter_remaining_lines())

    def iter_chunks(self) -> Iterator[str]:
        """Consume the file, and yield its lines in chunks of bounded length. Only a line's last chunk ends in LF."""
        for line in self._buffered_lines:
            for offset in range(0, len(line), _CHUNK_LENGTH):
                yield line[offset : offset + _CHUNK_LENGTH]
        while chunk := self._read_line(_CHUNK_LENGTH):
            yield chunk

    def _read_line(self, max_length: int = -1) -> str:
        try:
            return self._text_file.readline(max_length)
        except Exception as error:
            raise self.source.wrap_read_error(error) from None

    def _iter_remaining_lines(self) -> Iterator[str]:
        try:
            yield from self._text_file
        except Exception as error:
            raise self.source.wrap_read_error(error) from None

    def _reject_binary_file(self, first_line: str) -> None:
        for signature, description in _UNSUPPORTED_FORMATS_BY_SIGNATURE.items():
            if first_line.startswith(signature):
                raise InvalidInputError(f"{self.source.name} is {description}")
        if "\0" in first_line or first_line.startswith(_UTF16_BYTE_ORDER_MARKS):
            raise InvalidInputError(f"{self.source.name} is a binary file or UTF-16; specify its encoding")


def is_code_fence(line: str) -> bool:
    """Return whether `line` delimits a Markdown code block, as around a table copied from a web page."""
    return line.startswith("```")
