"""Seidenberg and McClelland's (1989) encodings: 400 units for letter triples, and 460 Wickelfeatures for phonemes."""

from functools import cache
from itertools import product
from string import ascii_lowercase

import numpy as np

# Rumelhart and McClelland's four feature dimensions.
_MANNERS = ["interrupted", "continuous", "vowel"]
_MANNER_SUBTYPES = ["a", "b"]
_TONGUE_POSITIONS = ["front", "middle", "back"]
_LENGTHS = ["long", "short"]  # voiced or unvoiced, for a consonant
_DIMENSIONS = [_MANNERS, _MANNER_SUBTYPES, _TONGUE_POSITIONS, _LENGTHS]
_FEATURE_VALUES = [value for dimension in _DIMENSIONS for value in dimension]

# The columns are the product of _TONGUE_POSITIONS and _LENGTHS. The phonemes of one class have the same features.
_PHONEME_CHART = {
    ("interrupted", "a"): ["b", "p", "d", "t", "g", "k"],
    ("interrupted", "b"): ["m", "", "n", "", "N", ""],
    ("continuous", "a"): ["vD", "fT", "z", "s", "Zj", "SC"],
    ("continuous", "b"): ["wl", "", "r", "", "y", "h"],
    ("vowel", "a"): ["E", "i", "O", "^", "U", "u"],
    ("vowel", "b"): ["A", "e", "I", "a@", "WY", "o"],
}
_FEATURES_BY_CLASS = {
    phoneme_class: (*row_features, *column_features)
    for row_features, row in _PHONEME_CHART.items()
    for phoneme_class, column_features in zip(row, product(_TONGUE_POSITIONS, _LENGTHS), strict=True)
    if phoneme_class
}
# "#" is the word boundary, which has the last class index.
_CLASS_INDICES = {
    phoneme: index for index, phoneme_class in enumerate([*_FEATURES_BY_CLASS, "#"]) for phoneme in phoneme_class
}
_CLASS_FEATURES = [*_FEATURES_BY_CLASS.values(), ("#",)]

# A unit combines a feature of a phoneme with one feature of each neighbour. The neighbours' features are of the same
# dimension, unless one neighbour is the word boundary.
_FEATURE_TRIPLES = [
    *(triple for dimension in _DIMENSIONS for triple in product(dimension, _FEATURE_VALUES, dimension)),
    *product("#", _FEATURE_VALUES, _FEATURE_VALUES),
    *product(_FEATURE_VALUES, _FEATURE_VALUES, "#"),
]
OUTPUT_UNITS = [" ".join(triple) for triple in _FEATURE_TRIPLES]
# Shape (3, classes, units): whether a class has the unit's left, center and right feature.
_FEATURE_MATCHES = np.array(
    [
        [[triple[position] in features for triple in _FEATURE_TRIPLES] for features in _CLASS_FEATURES]
        for position in range(3)
    ]
)


def _get_class_indices(pronunciation):
    return np.array([_CLASS_INDICES[phoneme] for phoneme in f"#{pronunciation}#"])


def _compute_unit_masks(class_indices):
    """Map `class_indices` with shape (words, phonemes + 2) to the active units, with shape (words, units)."""
    left_matches = _FEATURE_MATCHES[0, class_indices[:, :-2]]
    center_matches = _FEATURE_MATCHES[1, class_indices[:, 1:-1]]
    right_matches = _FEATURE_MATCHES[2, class_indices[:, 2:]]
    return (left_matches & center_matches & right_matches).any(axis=1)


def compute_target(pronunciation):
    """Return a boolean array that marks the active units among OUTPUT_UNITS."""
    return _compute_unit_masks(_get_class_indices(pronunciation)[None])[0]


def encode_pronunciation(pronunciation):
    """Return the names of the active units."""
    return [OUTPUT_UNITS[index] for index in np.flatnonzero(compute_target(pronunciation))]


def compute_error(output, pronunciation):
    """Return the summed squared error of `output`, which the paper uses as a proxy for naming latency."""
    return np.square(output - compute_target(pronunciation)).sum()


def is_correct(output, pronunciation):
    """Return whether `output` is closer to `pronunciation` than to every string that differs from it in one phoneme."""
    class_indices = _get_class_indices(pronunciation)
    class_count = len(_FEATURES_BY_CLASS)
    alternatives = []
    for position in range(1, len(class_indices) - 1):
        substitutions = np.tile(class_indices, (class_count, 1))
        substitutions[:, position] = range(class_count)
        alternatives.append(np.delete(substitutions, class_indices[position], axis=0))
    alternative_errors = np.square(output - _compute_unit_masks(np.vstack(alternatives))).sum(axis=1)
    return compute_error(output, pronunciation) < alternative_errors.min()


def create_spelling_encoder(rng):
    """Return a function that maps a spelling to its active units.

    Each of 400 units has ten random first, middle and last letters, and is activated by any triple of those.
    """
    alphabets = [f"#{ascii_lowercase}", ascii_lowercase, f"#{ascii_lowercase}"]
    units = [[set(rng.choice(list(alphabet), 10, replace=False)) for alphabet in alphabets] for _ in range(400)]

    @cache
    def find_active_units(first_letter, middle_letter, last_letter):
        return {
            index
            for index, (first_letters, middle_letters, last_letters) in enumerate(units)
            if first_letter in first_letters and middle_letter in middle_letters and last_letter in last_letters
        }

    def encode_spelling(spelling):
        padded_spelling = f"#{spelling}#"
        unit_sets = map(find_active_units, padded_spelling, padded_spelling[1:], padded_spelling[2:])
        return [f"letters {index}" for index in sorted(set().union(*unit_sets))]

    return encode_spelling
