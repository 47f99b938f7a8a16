"""Parsers for a setting's value as text: after its command-line flag, or after `NAME=` in a candidate spec."""

from collections.abc import Iterable
from contextlib import suppress

from lexome_protos.errors import InvalidInputError

_BOOLEANS_BY_TEXT = {"true": True, "yes": True, "false": False, "no": False}


def parse_literals(text: str) -> object:
    """Return the number, boolean or string in `text`, or a list of them if it has commas."""
    values = [_parse_literal(part) for part in text.split(",")]
    return values if len(values) > 1 else values[0]


def _parse_literal(text: str) -> object:
    for number_type in int, float:
        with suppress(ValueError):
            return number_type(text)
    return _BOOLEANS_BY_TEXT.get(text.lower(), text)


def parse_labels(text: str) -> list[str]:
    """Return the comma-separated labels in `text`. They stay strings even if they look like numbers."""
    return text.split(",")


def parse_ngram_sizes(flag: str, text: str) -> tuple[int, ...]:
    return tuple(sorted(set(_parse_sizes(flag, text, examples="2,3, or none"))))


def parse_layer_sizes(flag: str, text: str) -> tuple[int, ...]:
    return _parse_sizes(flag, text, examples="100 or 10,70,10")


def _parse_sizes(flag: str, text: str, examples: str) -> tuple[int, ...]:
    parts = [part for part in text.split(",") if part != "none"]
    if not all(part.strip().isdecimal() for part in parts):
        raise InvalidInputError(f"{flag} must be sizes such as {examples}, got {text!r}")
    return tuple(map(int, parts))


def parse_cue_alphas(flag: str, assignments: Iterable[str]) -> dict[str, float]:
    """Return the rates in strings of the form CUE=NUMBER. A cue may itself contain "="."""
    alphas_by_cue = {}
    for assignment in assignments:
        cue, separator, alpha_text = assignment.rpartition("=")
        try:
            alphas_by_cue[cue] = float(alpha_text if separator else "")
        except ValueError:
            raise InvalidInputError(f"{flag} must have the form CUE=NUMBER, got {assignment!r}") from None
    return alphas_by_cue
