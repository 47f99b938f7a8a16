"""Escaping of CSV cells that a spreadsheet would evaluate as formulas."""

import re

# Spreadsheets may skip whitespace, control characters and zero-width characters at the start of a cell, and East Asian
# editions accept the full-width forms of "=", "+", "-" and "@". Text that looks escaped is escaped again, so that
# `unescape_formula` is an exact inverse.
_IGNORED_PREFIX = r"[\s\x00-\x1f\x7f-\x9f\u200b-\u200f\u2060\ufeff]*+"
_FORMULA_START = re.compile(rf"'*+(?:[\t\r\n]|{_IGNORED_PREFIX}[-+=@\uff0d\uff0b\uff1d\uff20])")
_NUMBER = re.compile(r"'*+ *+[-+]?[0-9]*[.,]?[0-9]+([eE][-+]?[0-9]+)?")


def escape_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it. Signed numbers are left unchanged."""
    return f"'{text}" if _needs_escaping(text) else text


def unescape_formula(text: str) -> str:
    """Remove the apostrophe that `escape_formula` added to `text`, if any."""
    return text[1:] if text.startswith("'") and _needs_escaping(text) else text


def _needs_escaping(text: str) -> bool:
    return _FORMULA_START.match(text) is not None and _NUMBER.fullmatch(text) is None
