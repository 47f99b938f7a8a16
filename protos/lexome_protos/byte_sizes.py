"""Parsing of sizes in bytes, with decimal or binary units."""

import math
import re
from numbers import Real

from lexome_protos.errors import InvalidInputError

_SIZE_PATTERN = re.compile(r"(?P<number>\d+(?:\.\d+)?) *(?:(?P<prefix>[kmgt])(?P<binary>i?))?b?")


def parse_byte_size(value: str | float, parameter_name: str) -> int:
    """Return the bytes in `value`, which is a number or text such as "500MB" or "16GiB".

    Raises:
        InvalidInputError: `value` is not a size, or is less than one byte. The message names `parameter_name`.
    """
    byte_count = 0.0
    if isinstance(value, str):
        match = _SIZE_PATTERN.fullmatch(value.strip().lower())
        if match:
            base = 1024 if match["binary"] else 1000
            byte_count = float(match["number"]) * base ** " kmgt".index(match["prefix"] or " ")
    elif isinstance(value, Real) and not isinstance(value, bool):
        byte_count = float(value)
    if not 1 <= byte_count < math.inf:
        raise InvalidInputError(
            f"{parameter_name} must be a positive number of bytes or a size such as 500MB or 16GiB, got {value!r:.80}"
        )
    return int(byte_count)
