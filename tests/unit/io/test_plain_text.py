"""Events from raw text."""

import textwrap
import unicodedata

import pytest

import lexome

PARAGRAPH = (
    "“No!” she said. Mr. J. Smith didn’t pay £3.50, e.g. for tea… Did I? So did I. The ponies were tethered and fed at "
    "a night camp on the ice and we slept or talked."
)
SENTENCES = [
    "No she said",
    "Mr J Smith didn't pay 3 50 e g for tea Did I",
    "So did I",
    "The ponies were tethered and fed at a night camp on the ice",
    "and we slept or talked",
]


@pytest.fixture
def read_events(write_file):
    """Return a function that writes text to a file and returns its events."""
    return lambda text, **options: list(lexome.read(write_file(text, "book.txt"), **options))


def get_texts(text_events):
    return [text for text, _ in text_events]


def get_outcomes(text_events):
    return [outcomes for _, outcomes in text_events]


@pytest.mark.parametrize("width", [20, 33, 70, 1000])
@pytest.mark.parametrize("line_ending", ["\n", "\r\n"])
def test_sentences_do_not_depend_on_line_wrapping(read_events, width, line_ending):
    text_events = read_events(f"CHAPTER ONE\n\n{textwrap.fill(PARAGRAPH, width)}\n".replace("\n", line_ending))
    assert get_texts(text_events) == ["CHAPTER ONE", *SENTENCES]
    assert text_events[3] == ("So did I", ["so", "did", "i"])


def test_line_break_ends_sentence_in_unpunctuated_text(read_events):
    assert get_texts(read_events("the dog barks\na cat\n")) == ["the dog barks", "a cat"]


def test_full_stop_ends_sentence_in_lower_case_text(read_events):
    assert get_texts(read_events("the dog barks. a cat\n")) == ["the dog barks", "a cat"]


def test_sentence_has_at_most_200_words(read_events):
    assert list(map(len, get_outcomes(read_events("word " * 450)))) == [200, 200, 50]


def test_unit_line_ignores_punctuation(read_events):
    assert get_texts(read_events(f"{PARAGRAPH}\nA cat\n", unit="line")) == [" ".join(SENTENCES), "A cat"]


def test_empty_split_at_keeps_long_sentence(read_events):
    assert len(read_events(PARAGRAPH, split_at="")) == 4


def test_chunk_boundary_does_not_split_word(read_events, monkeypatch):
    long_line = f"{PARAGRAPH} " * 30
    expected = read_events(long_line)
    monkeypatch.setattr("lexome.io.sources._CHUNK_LENGTH", 41)
    assert read_events(long_line) == expected


@pytest.mark.parametrize(
    ("text", "expected_outcomes"),
    [
        (unicodedata.normalize("NFD", "Bär! Öl."), [["bär"], ["öl"]]),
        ("मैं हिन्दी। वह", [["मैं", "हिन्दी"], ["वह"]]),
        ("Кот спит. Да", [["кот", "спит"], ["да"]]),
        ("我爱猫。猫です", [["我", "爱", "猫"], ["猫", "です"]]),
        ("مرحبا بك؟ نعم", [["مرحبا", "بك"], ["نعم"]]),
    ],
)
def test_sentences_and_words_in_each_script(read_events, create_model, text, expected_outcomes):
    text_events = read_events(text)
    assert get_outcomes(text_events) == expected_outcomes
    model = create_model()
    model.learn(text_events)
    assert model.classify(get_texts(text_events)[0], rule=lexome.Top(1)).outcomes.keys() <= set(expected_outcomes[0])


def test_outcomes_are_lemmas(read_events):
    assert read_events("Dogs were barking.", lemmas="en") == [("Dogs were barking", ["dog", "be", "bark"])]


def test_lemmas_keep_case(read_events):
    [outcomes] = get_outcomes(read_events("Die Hunde", lemmas="de", keep_case=True))
    assert outcomes[1] == "Hund"


def test_unsupported_lemma_language_is_rejected(read_events):
    with pytest.raises(lexome.InvalidInputError, match=r"supported language code.*got 'english'"):
        read_events("Dogs", lemmas="english")


def test_rare_words_become_hapax(read_events):
    assert get_outcomes(read_events("A dog. A cat.", min_count=2)) == [["a", "HAPAX"]] * 2
