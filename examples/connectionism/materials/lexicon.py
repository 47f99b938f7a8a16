"""Word lists for reading aloud: tables with the columns orth (spelling) and phon (one character per phoneme)."""

import re
from pathlib import Path

import numpy as np
import pandas

VOWELS = "aeiou@^AEIOUWY"  # as in pot, bed, hit, dog, good, cat, cup, make, keep, bike, hope, boot, now, boy
CONSONANTS = "pbtdkgmnNfvTDszSZCjlrwyh"  # N as in ring, T thin, D this, S ship, Z beige, C chin
# Both patterns capture the onset, the vowel and the coda.
SYLLABLE_PATTERN = re.compile(f"([{CONSONANTS}]*)([{VOWELS}])([{CONSONANTS}]*)")
SPELLING_PATTERN = re.compile("(y(?=[aeiou])|[b-df-hj-np-tv-xz]*)([aeiouy]+w?)([a-z]*)")


def read_word_list(path, *extra_columns):
    """Read a tab-separated table of monosyllables.

    Raises:
        SystemExit: `path` is not a file, lacks orth, phon or one of `extra_columns`, or has an invalid word.
    """
    if not Path(path).is_file():
        raise SystemExit(f"{path} is not a file")
    words = pandas.read_csv(path, sep="\t", keep_default_na=False)  # "null" and "nan" are words
    missing_columns = {"orth", "phon", *extra_columns} - set(words)
    if missing_columns:
        raise SystemExit(f"{path} lacks the columns {', '.join(sorted(missing_columns))}")
    for spelling, pronunciation in zip(words["orth"], words["phon"], strict=True):
        if not SPELLING_PATTERN.fullmatch(spelling) or not SYLLABLE_PATTERN.fullmatch(pronunciation):
            raise SystemExit(
                f"{path}: expected a monosyllable of the letters a to z and the phonemes /{VOWELS}{CONSONANTS}/, "
                f"got {spelling} /{pronunciation}/"
            )
    return words


def sample_word_indices(words, epoch_count, rng):
    """Yield row indices of `words` in training order. A word's probability per epoch is log(frequency + 2) / 12."""
    probabilities = np.log(words["frequency"].to_numpy(float) + 2) / 12
    for _ in range(epoch_count):
        yield from rng.permutation(np.flatnonzero(rng.random(len(words)) < probabilities)).tolist()


def compute_accuracy(words, correct_flags):
    """Return the fraction of spellings that are read correctly. Any pronunciation of a homograph is correct."""
    return pandas.Series(correct_flags, words.index).groupby(words["orth"]).any().mean()
