"""Model and checkpoint names, which are also file names."""

import re
import unicodedata
from collections.abc import Iterable

from lexome_protos.errors import InvalidInputError

_NAME_PATTERN = re.compile(r"[^\W_][\w.-]{0,63}")
_MAX_NAME_BYTES = 250


def is_valid_name(name: str) -> bool:
    return bool(_NAME_PATTERN.fullmatch(name)) and len(name.encode()) <= _MAX_NAME_BYTES


def validate_name(name: str, noun: str) -> str:
    """Return `name`, or raise InvalidInputError. `noun` is "model" or "checkpoint", for the message."""
    if not is_valid_name(name):
        raise InvalidInputError(
            f"{noun} name {name[:80]!r} must be 1 to 64 letters, digits, '_', '-' or '.', "
            "starting with a letter or digit"
        )
    return name


def decode_file_name(file_name: str) -> str:
    """Return the name that a directory entry was created with. HFS+ lists accented letters decomposed."""
    return file_name if is_valid_name(file_name) else unicodedata.normalize("NFC", file_name)


def check_name_conflict(name: str, other_names: Iterable[str], noun: str) -> None:
    """Raise InvalidInputError if some file system would map `name` and one of `other_names` to the same file.

    The check is the same on every file system, so that a data directory can be copied to any other.
    """
    key = _get_comparison_key(name)
    for other_name in other_names:
        if other_name != name and _get_comparison_key(other_name) == key:
            raise InvalidInputError(
                f"{noun} name {name!r} conflicts with {other_name!r}: names must differ in more than case, "
                "Unicode normalization and trailing dots"
            )


def _get_comparison_key(name: str) -> str:
    # APFS compares case-folded names, and NTFS upper-cased ones. exFAT and NTFS drop trailing dots.
    folded_name = unicodedata.normalize("NFD", name).upper().casefold()
    return unicodedata.normalize("NFD", folded_name).rstrip(".")
