"""Conversion of text to words and cues. The server encodes all text inputs; clients only to write or count cues."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import regex
from numpy.typing import NDArray

from lexome_protos.settings import Settings

# Characters such as soft hyphens and joiners, except the zero-width space, which separates words.
_IGNORABLE_CHARACTER = regex.compile(r"(?!\u200b)\p{Default_Ignorable_Code_Point}")
_WORD_CHARACTER = regex.compile(r"[\p{L}\p{M}\p{N}]")
_APOSTROPHES = "'\u2018\u2019\u02bc"
_WORD_EDGE_APOSTROPHES = re.compile(r"'(?:(?<!\S')'*|'*(?!\S))")
_MAX_KEY_BITS = 63  # of a non-negative int64


class _TranslationTable(dict[int, str | None]):
    """A lazily filled table for `str.translate`, which is several times faster than matching words with a pattern.

    It keeps word characters, unifies apostrophes, deletes ignorable characters, and maps all others to a space.
    """

    def __missing__(self, code_point: int) -> str | None:
        character = chr(code_point)
        if character in _APOSTROPHES:
            self[code_point] = "'"
        elif _IGNORABLE_CHARACTER.match(character):
            self[code_point] = None
        else:
            self[code_point] = character if _WORD_CHARACTER.match(character) else " "
        return self[code_point]


_TRANSLATION_TABLE = _TranslationTable({ord("\n"): "\n"})  # `extract_cues` separates texts with line feeds


def tokenize_words(text: str) -> list[str]:
    """Return the runs of letters, marks and digits in `text`, in NFC, with any apostrophes inside them."""
    return _normalize_text(text).split()


def extract_cues(texts: Sequence[str], settings: Settings, distinct: bool = False) -> list[str]:
    """Encode each text as the letter n-grams of "#word#word#", without apostrophes, and optionally as its words.

    Each step processes all texts in one call, which is several times faster than a loop over them.

    Args:
        texts: The texts to encode.
        settings: The model's `ngrams`, `word_cues` and `case` are used.
        distinct: Whether to keep only the first occurrence of a cue in each text.

    Returns:
        One string per text, in which each cue is followed by a NUL. The n-grams come first, in the order of
        `settings.ngrams`.
    """
    joined_texts = "\n".join([text.replace("\n", " ") for text in texts])
    if settings.case == "lower":
        joined_texts = joined_texts.lower()
    normalized_texts = _normalize_text(joined_texts).split("\n") if texts else []
    word_lists = list(map(str.split, normalized_texts))
    letters = "".join([f"#{'#'.join(words)}#\0" if words else "\0" for words in word_lists]).replace("'", "")
    cues_by_type = [_extract_ngrams(letters, ngram_size, distinct) for ngram_size in settings.ngrams]
    if settings.word_cues:
        # Boundary markers distinguish the word "the" from the trigram in "other".
        format_cue = ("#{}#\0" if settings.ngrams else "{}\0").format
        word_cues = ["".join(map(format_cue, dict.fromkeys(words) if distinct else words)) for words in word_lists]
        cues_by_type.append(word_cues)
    cues_by_text = cues_by_type[0] if len(cues_by_type) == 1 else list(map("".join, zip(*cues_by_type, strict=True)))
    if distinct and settings.word_cues and settings.ngrams:  # a short word such as "#a#" is also an n-gram
        return ["\0".join(dict.fromkeys(cues.split("\0"))) for cues in cues_by_text]
    return cues_by_text


def _normalize_text(text: str) -> str:
    """Return `text` in NFC, with only its words, spaces and line feeds."""
    # The first composition merges a symbol with its combining mark, which would otherwise remain as a word. The second
    # merges letters and marks that an ignorable character separated.
    text = unicodedata.normalize("NFC", unicodedata.normalize("NFC", text).translate(_TRANSLATION_TABLE))
    return _WORD_EDGE_APOSTROPHES.sub("", text) if "'" in text else text


def _extract_ngrams(letters: str, ngram_size: int, distinct: bool) -> list[str]:
    """Return one string of NUL-terminated n-grams for each NUL-terminated text in `letters`."""
    code_points = np.frombuffer((letters + "\0" * ngram_size).encode("utf-32-le"), "<u4")
    nul_counts = np.concatenate([[0], np.cumsum(code_points == 0)])  # before each offset, so also its text's index
    is_within_text = nul_counts[ngram_size:] == nul_counts[:-ngram_size]
    start_offsets = np.flatnonzero(is_within_text & (code_points != ord("#")) if ngram_size == 1 else is_within_text)
    ngrams = np.zeros((len(start_offsets), ngram_size + 1), "<u4")  # the last column is the terminating NUL
    for column_index in range(ngram_size):
        ngrams[:, column_index] = code_points[column_index:].take(start_offsets)
    text_indices = nul_counts.take(start_offsets)
    if distinct and len(start_offsets):
        row_indices = _find_first_occurrences(text_indices, ngrams[:, :ngram_size])
        text_indices = text_indices.take(row_indices)
        ngrams = ngrams.take(row_indices, axis=0)
    text_count = nul_counts[-1] - ngram_size
    end_offsets = (ngram_size + 1) * np.bincount(text_indices, minlength=text_count).cumsum()
    joined_ngrams = ngrams.tobytes().decode("utf-32-le")
    return [joined_ngrams[start:end] for start, end in pairwise([0, *end_offsets.tolist()])]


def _find_first_occurrences(text_indices: NDArray[np.int64], ngrams: NDArray[np.uint32]) -> NDArray[np.intp]:
    """Find the first occurrence of each n-gram in each text.

    Args:
        text_indices: The text of each n-gram, of shape (ngram_count,).
        ngrams: Code points, of shape (ngram_count, ngram_size).

    Returns:
        The row indices of the first occurrences, in ascending order.
    """
    code_point_bits = int(ngrams.max()).bit_length()
    index_bits = len(text_indices).bit_length()
    keys = text_indices
    for column in ngrams.T:
        if int(keys.max()).bit_length() + code_point_bits + index_bits > _MAX_KEY_BITS:
            keys = np.unique(keys, return_inverse=True)[1]  # ranks need fewer bits
        keys = keys << code_point_bits | column
    # Sorting keys with the row index in their low bits is much faster than a stable argsort.
    sorted_keys = np.sort(keys << index_bits | np.arange(len(keys)))
    is_first_occurrence = np.diff(sorted_keys >> index_bits, prepend=-1) != 0
    return np.sort(sorted_keys[is_first_occurrence] & (2**index_bits - 1))
