"""The high-water mark in `log.mark`: the last revision that was written to the event log.

SQLite treats a corrupt end of its write-ahead log as an incomplete transaction, and silently drops it. A log that ends
before the mark is corrupt, and the completeness of a log without a mark cannot be verified.

The mark is overwritten in place, within one sector, after each commit. A power loss can thus leave it too low, which
is harmless for an intact log, but never too high or empty. So commits need not sync it.
"""

import re
from pathlib import Path


def get_mark_path(log_path: Path) -> Path:
    return log_path.with_suffix(".mark")


def encode_mark(revision: int) -> bytes:
    return b"%020d\n" % revision * 2  # two copies, so that corruption of one cannot lower the value


def read_mark(log_path: Path) -> int | None:
    """Return the highest readable copy of the mark, or None if there is none."""
    try:
        content = get_mark_path(log_path).read_bytes()
    except FileNotFoundError:
        return None
    return max(map(int, re.findall(rb"(?m)^[0-9]{20}$", content)), default=None)
