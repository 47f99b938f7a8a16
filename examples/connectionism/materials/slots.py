"""Plaut, McClelland, Seidenberg and Patterson's (1996) encodings: 105 grapheme units and 61 phoneme units.

Each unit belongs to a slot: the onset, the vowel or the coda. Within a slot, English phonotactics determine the order.
"""

from materials.lexicon import SPELLING_PATTERN, SYLLABLE_PATTERN, VOWELS

GRAPHEMES = {
    "onset": "y s p t k q c b d g f v j z l m n r w h ch gh gn ph ps rh sh th ts wh",
    "vowel": "e i o u a y ai au aw ay ea ee ei eu ew ey ie oa oe oi oo ou ow oy ue ui uy",
    "coda": "h r l m n b d g c x f v j s z p t k q bb ch ck dd dg ff gg gh gn ks ll ng nn ph pp ps rr sh sl ss tch "
    "th ts tt zz u e es ed",
}
# Groups of mutually exclusive phonemes, in spoken order. The units ps, ks and ts mean that the stop precedes the s.
_PHONEME_GROUPS = {
    "onset": ["sSC", "zZjfvTDpbtdkgmnh", "lrwy"],
    "vowel": [VOWELS],
    "coda": ["r", "l", "mnN", "bgd", ("ps", "ks", "ts"), "sz", "fvpk", "t", "SZTDCj"],
}
OUTPUT_UNITS = [
    f"{slot} /{phoneme}/" for slot, groups in _PHONEME_GROUPS.items() for group in groups for phoneme in group
]


def encode_spelling(spelling):
    """Return the active grapheme units. A grapheme of several letters also activates the units of its letters."""
    letters_by_slot = dict(zip(GRAPHEMES, SPELLING_PATTERN.fullmatch(spelling).groups(), strict=True))
    return [
        f"{slot} {grapheme}"
        for slot, graphemes in GRAPHEMES.items()
        for grapheme in graphemes.split()
        if grapheme in letters_by_slot[slot]
    ]


def encode_pronunciation(pronunciation):
    """Return the active phoneme units."""
    phonemes_by_slot = dict(zip(_PHONEME_GROUPS, SYLLABLE_PATTERN.fullmatch(pronunciation).groups(), strict=True))
    return [
        f"{slot} /{phoneme}/"
        for slot, groups in _PHONEME_GROUPS.items()
        for group in groups
        for phoneme in group
        if phoneme in phonemes_by_slot[slot]
    ]


def decode_output(output):
    """Return the pronunciation for `output`, which has a score for each of OUTPUT_UNITS.

    It consists of the highest-scoring vowel, and of each group's highest-scoring consonant if that exceeds 0.5.
    """
    scores = dict(zip(OUTPUT_UNITS, output, strict=True))
    phonemes_by_slot = dict.fromkeys(_PHONEME_GROUPS, "")
    stop_before_s = None
    for slot, groups in _PHONEME_GROUPS.items():
        for group in groups:
            best_score, best_phoneme = max((scores[f"{slot} /{phoneme}/"], phoneme) for phoneme in group)
            if best_score > 0.5 and len(best_phoneme) == 2:
                stop_before_s = best_phoneme[0]
            elif best_score > 0.5 or slot == "vowel":
                phonemes_by_slot[slot] += best_phoneme
    if stop_before_s:
        phonemes_by_slot["coda"] = phonemes_by_slot["coda"].replace(f"s{stop_before_s}", f"{stop_before_s}s")
    return "".join(phonemes_by_slot.values())


def is_correct(output, pronunciation):
    return decode_output(output) == pronunciation


def compute_error(output, pronunciation):
    """Return the sum of squared differences between `output` and the encoding of `pronunciation`."""
    target_units = encode_pronunciation(pronunciation)
    return sum((score - (unit in target_units)) ** 2 for unit, score in zip(OUTPUT_UNITS, output, strict=True))
