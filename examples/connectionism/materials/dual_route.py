"""A small dual-route reader: lexical lookup, and grapheme-phoneme rules learned from the same words.

A rule's key is (slot, grapheme) for a general rule, or (slot, grapheme, "before" or "after", letter) for a rule that
depends on a neighbouring letter.
"""

import math
import re
from collections import Counter, defaultdict
from itertools import accumulate, pairwise, product

from materials.lexicon import SYLLABLE_PATTERN
from materials.slots import GRAPHEMES

_SLOTS_PATTERN = re.compile("(y(?=[aeiou])|[^aeiouy]*(?:(?<=[qg])u(?=[aeiouy]))?)([aeiouy]+w?(?:gh)?)(.*)")
# Each pattern matches the longest grapheme first.
_GRAPHEME_PATTERNS = {
    slot: re.compile("|".join([*sorted(GRAPHEMES[slot].split(), key=len, reverse=True), "."]))
    for slot in ("onset", "coda")
}
_ALIGNMENT_ITERATION_COUNT = 4
# A context rule must cover this many words, so that it does not merely encode one lexical entry.
_MIN_RULE_WORD_COUNT = 5
_MIN_RULE_FRACTION = 2 / 3  # of the words with the rule's context


class DualRouteReader:
    def __init__(self, spellings, pronunciations):
        words = list(zip(spellings, pronunciations, strict=True))
        self.lexicon = dict(words)
        counts_by_key = defaultdict(Counter)
        for _ in range(_ALIGNMENT_ITERATION_COUNT):
            counts_by_key = _count_alignments(words, counts_by_key)
        self.rules = {key: counts.most_common(1)[0][0] for key, counts in counts_by_key.items() if len(key) == 2}
        for key, counts in counts_by_key.items():
            [(phonemes, word_count)] = counts.most_common(1)
            is_reliable = word_count >= max(_MIN_RULE_WORD_COUNT, _MIN_RULE_FRACTION * counts.total())
            if is_reliable and phonemes != self.rules[key[:2]]:
                self.rules[key] = phonemes

    def apply_rules(self, spelling):
        """Return the pronunciation of `spelling` by the rules alone."""
        return "".join(self._find_phonemes(keys) for slot_keys in _build_rule_keys(spelling) for keys in slot_keys)

    def read_word(self, spelling):
        """Return the pronunciation from the lexicon, or by the rules if the lexicon lacks `spelling`."""
        return self.lexicon.get(spelling) or self.apply_rules(spelling)

    def _find_phonemes(self, keys):
        slot, grapheme = keys[-1]
        # A grapheme that no training word has is read as its longest known prefix.
        prefix_keys = [(slot, grapheme[:length]) for length in range(len(grapheme) - 1, 0, -1)]
        return next((self.rules[key] for key in keys + prefix_keys if key in self.rules), "")


def _count_alignments(words, previous_counts):
    """Align each (spelling, pronunciation) by `previous_counts`, and return new counts of phonemes by rule key."""
    counts_by_key = defaultdict(Counter)
    for spelling, pronunciation in words:
        for keys, phonemes in _align_word(spelling, pronunciation, previous_counts):
            for key in keys:
                counts_by_key[key][phonemes] += 1
    return counts_by_key


def _build_rule_keys(spelling):
    """Return, for each slot and each grapheme in it, the keys of the rules that may apply, the most general last."""
    onset, vowel, coda = _SLOTS_PATTERN.fullmatch(spelling).groups()
    graphemes_by_slot = {
        "onset": _GRAPHEME_PATTERNS["onset"].findall(onset),
        "vowel": [vowel],
        "coda": _GRAPHEME_PATTERNS["coda"].findall(coda),
    }
    has_silent_e = len(vowel) == 1 and graphemes_by_slot["coda"][1:] == ["e"]  # as in "mate"
    padded_spelling = f"#{spelling}#"
    offset = 1
    keys_by_slot = []
    for slot, graphemes in graphemes_by_slot.items():
        slot_keys = []
        for grapheme in graphemes:
            previous_letter = padded_spelling[offset - 1]
            offset += len(grapheme)
            next_letter = padded_spelling[offset]
            key = (slot, f"{grapheme}_e" if slot == "vowel" and has_silent_e else grapheme)
            slot_keys.append([(*key, "before", next_letter), (*key, "after", previous_letter), key])
        keys_by_slot.append(slot_keys)
    return keys_by_slot


def _compute_likelihood(alignment, counts_by_key):
    """Return the unnormalized likelihood of a list of (rule keys, phonemes)."""
    factors = []
    for keys, phonemes in alignment:
        # The prior is that a grapheme has one phoneme, except for a final e, which has none.
        expected_length = 0 if keys[-1] == ("coda", "e") else 1
        pseudocount = 1 if len(phonemes) == expected_length else 0.1
        factors.append(counts_by_key[keys[-1]][phonemes] + pseudocount)
    return math.prod(factors)


def _align_word(spelling, pronunciation, counts_by_key):
    """Yield (rule keys, phonemes) for each grapheme, in the most likely assignment of 0 to 2 phonemes to each."""
    onset, vowel, coda = SYLLABLE_PATTERN.fullmatch(pronunciation).groups()
    if onset.endswith("y") and not spelling.startswith("y"):  # as in "mule"
        onset = onset[:-1]
        vowel = f"y{vowel}"
    for slot_keys, phonemes in zip(_build_rule_keys(spelling), (onset, vowel, coda), strict=True):
        alignments = []
        for lengths in product(range(3), repeat=len(slot_keys)):
            if sum(lengths) == len(phonemes):
                segments = [phonemes[start:end] for start, end in pairwise(accumulate(lengths, initial=0))]
                alignments.append(list(zip(slot_keys, segments, strict=True)))
        yield from max(alignments, key=lambda alignment: _compute_likelihood(alignment, counts_by_key), default=[])
