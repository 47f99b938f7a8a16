"""Conversion of text to words and cues, and the model settings that control it."""

import unicodedata

import pytest
import regex
from hypothesis import given
from hypothesis import strategies as st

import lexome
from lexome_protos.text_encoding import extract_cues, tokenize_words


@given(st.text("aä\u0308 '’\u00ad\u200b_1\x1c\u2028", max_size=12))
def test_tokenize_words_matches_reference_pattern(text):
    normalized_text = regex.sub("[\u00ad]", "", unicodedata.normalize("NFC", text)).replace("’", "'")
    word_character = r"[\p{L}\p{M}\p{N}]"
    word_pattern = f"{word_character}+(?:'+{word_character}+)*"
    assert tokenize_words(text) == regex.findall(word_pattern, unicodedata.normalize("NFC", normalized_text))


def extract_reference_cues(text, settings, distinct):
    words = tokenize_words(text.lower())
    letters = f"#{'#'.join(words)}#".replace("'", "") if words else ""
    ngrams = [letters[start : start + size] for size in settings.ngrams for start in range(len(letters) - size + 1)]
    cues = [ngram for ngram in ngrams if ngram != "#"]
    if settings.word_cues:
        cues += [f"#{word}#" if settings.ngrams else word for word in words]
    return "".join(f"{cue}\0" for cue in (dict.fromkeys(cues) if distinct else cues))


@given(
    texts=st.lists(st.text("ab \n\0'Σ猫𠀀#", max_size=30), max_size=6),
    ngrams=st.lists(st.integers(1, 10), unique=True, max_size=3),
    word_cues=st.booleans(),
    distinct=st.booleans(),
)
def test_extract_cues_matches_reference_loop(texts, ngrams, word_cues, distinct):
    settings = lexome.Settings(ngrams=tuple(ngrams), word_cues=word_cues or not ngrams)
    expected = [extract_reference_cues(text, settings, distinct) for text in texts]
    assert extract_cues(texts, settings, distinct) == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "#it its ts# s#a #a#"),
        ({"ngrams": 2, "case": "keep"}, "#I It ts s# #a a#"),
        ({"ngrams": [4, 1]}, "i t s a #its its# ts#a s#a#"),
        ({"ngrams": [], "word_cues": True}, "it's a"),
        ({"ngrams": [5], "word_cues": True}, "#its# its#a ts#a# #it's# #a#"),
    ],
)
def test_model_stores_and_applies_cue_settings(client, create_model, settings, expected):
    expected_cues = expected.split()
    model = create_model(**settings)
    model.learn([("It’s a", ["A"]), ("?", ["B"])])
    assert model.weights().cues.values.tolist() == expected_cues
    assert model.fork(f"{model.name}-copy").classify("It's a").cue_count == len(expected_cues)
    assert client.estimate([("It's a", ["A"])], **settings).cue_count == len(expected_cues)
    with pytest.raises(lexome.InvalidInputError, match="fixed"):
        model.configure(ngrams=7)


@pytest.mark.parametrize(
    ("name", "value"), [("ngrams", []), ("ngrams", 0), ("ngrams", 11), ("ngrams", "3"), ("case", "upper")]
)
def test_invalid_cue_setting_is_rejected(create_model, name, value):
    with pytest.raises(lexome.InvalidInputError, match=name):
        create_model(**{name: value})
