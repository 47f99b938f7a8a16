"""The studies in examples/connectionism at a small scale, and their stimuli and encodings."""

import importlib
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pandas
import pytest
from matplotlib.image import imread

STUDIES_DIRECTORY = Path(__file__).parents[2] / "examples" / "connectionism"
# These map spellings to pronunciations.
ONSETS = {"b": "b", "m": "m", "sh": "S", "st": "st", "kn": "n", "pl": "pl"}
RIMES = {"at": "@t", "ate": "At", "int": "int", "ave": "Av", "eep": "Ep", "ox": "aks"}
SYLLABLES = {onset + rime: ONSETS[onset] + RIMES[rime] for onset in ONSETS for rime in RIMES}
NONWORDS = {spelling: SYLLABLES[spelling] for spelling in ("shint", "plave", "kneep", "stox")}
WORDS = {spelling: SYLLABLES[spelling] for spelling in SYLLABLES if spelling not in NONWORDS} | {"mave": "m@v"}


@pytest.fixture(scope="module")
def import_example():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(STUDIES_DIRECTORY)
        yield importlib.import_module


@pytest.fixture
def run_study(import_example, client, tmp_path):
    """A function that runs a study with `tmp_path` as its output directory, and checks that its figure is not blank."""

    def run_and_check_figure(name, scale, *paths):
        study = import_example("study").Study(client, tmp_path, scale)
        import_example(name).run_study(study, *paths)
        assert imread(tmp_path / f"{name.replace('_', '-')}.png").std() > 0

    return run_and_check_figure


def read_result_table(path):
    return pandas.read_csv(path, index_col=0)


def write_word_list(path, pronunciations, **columns):
    table = pandas.DataFrame({"orth": list(pronunciations), "phon": list(pronunciations.values()), **columns})
    table.to_csv(path, sep="\t", index=False)


def test_xor_is_solved_only_with_a_hidden_layer(run_study, tmp_path):
    run_study("xor", 0.05)
    solved_counts = read_result_table(tmp_path / "xor.csv")["solved"]
    assert solved_counts[["AND, no hidden units", "XOR, no hidden units", "XOR, 4 hidden units"]].tolist() == [1, 0, 1]


def test_associator_responds_most_strongly_to_the_untrained_prototype(run_study, tmp_path):
    run_study("associators", 0.1)
    strengths = read_result_table(tmp_path / "prototypes.csv")["mean"]
    assert strengths["prototype"] > strengths["learned example"] > strengths["new example"] > 0


def test_four_competitive_units_separate_four_clusters(run_study, tmp_path):
    run_study("clusters", 0.05)
    assert read_result_table(tmp_path / "clusters.csv").loc["4 units", "purity"] > 0.99


def test_prediction_error_is_highest_at_the_first_letter_of_a_word(run_study, tmp_path):
    run_study("word_boundaries", 0.1)
    assert read_result_table(tmp_path / "letter-errors.csv")["mean"].idxmax() == 1


def test_sentence_studies_write_their_tables(run_study, tmp_path):
    run_study("word_classes", 0.01)
    assert len(read_result_table(tmp_path / "word-classes.csv")) == 21
    run_study("agreement", 0.005)
    assert 0.3 < read_result_table(tmp_path / "agreement.csv").loc["cosine", "mean"] < 1
    run_study("starting_small", 0.002)
    assert len(pandas.read_csv(tmp_path / "starting-small.csv", header=[0, 1], index_col=[0, 1])) == 6


def test_reading_models_pronounce_a_small_lexicon(run_study, tmp_path):
    write_word_list(tmp_path / "plaut_train.tsv", WORDS, frequency=50_000)
    nonword_types = ["consistent", "inconsistent", "consistent", "consistent"]
    write_word_list(tmp_path / "glushko_nonwords.tsv", NONWORDS, type=nonword_types)
    write_word_list(tmp_path / "mccann_besner_nonwords.tsv", NONWORDS)
    write_word_list(
        tmp_path / "taraban_mcclelland.tsv",
        {"mave": "m@v", "bat": "b@t"},
        frequency_band="high",
        regularity=["exception", "regular"],
    )
    run_study("reading_aloud", 0.4, tmp_path)
    accuracies = read_result_table(tmp_path / "reading-accuracy.csv")
    assert accuracies.loc["Plaut et al.", "words"] > 0.95
    assert accuracies.loc["dual route"].tolist() == [1, 1, 1, 1, 1]
    assert accuracies.iloc[-1].tolist() == [31 / 32, 0, 1, 1, 1]  # the rules regularize the one exception


def test_reading_aloud_reports_a_missing_word_list(tmp_path):
    command = [sys.executable, STUDIES_DIRECTORY / "reading_aloud.py", tmp_path, "--out", tmp_path / "out"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.endswith("plaut_train.tsv is not a file\n")
    assert not list((tmp_path / "out").iterdir())


def test_encodings_have_the_published_sizes_and_round_trip(import_example):
    slots = import_example("materials.slots")
    wickel = import_example("materials.wickel")
    assert len(" ".join(slots.GRAPHEMES.values()).split()) == 105
    assert len(slots.OUTPUT_UNITS) == 61
    assert len(set(wickel.OUTPUT_UNITS)) == 460
    assert len(wickel.encode_pronunciation("kAm")) == 3 * 16
    assert slots.encode_spelling("phase") == ["onset p", "onset h", "onset ph", "vowel a", "coda s", "coda e"]
    similar_pronunciations = {"kl@sp": "kl@ps", "l@ps": "l@sp", "strENT": "strENk", "tekst": "test"}
    for pronunciation, similar_pronunciation in similar_pronunciations.items():
        for phonology in slots, wickel:
            output = np.isin(phonology.OUTPUT_UNITS, phonology.encode_pronunciation(pronunciation)).astype(float)
            assert phonology.is_correct(output, pronunciation)
            assert phonology.compute_error(output, pronunciation) == 0
            assert phonology.compute_error(output, similar_pronunciation) > 0
    assert not wickel.is_correct(wickel.compute_target("pint").astype(float), "pInt")


def test_grammar_probabilities_match_sampled_sentences(import_example):
    grammar = import_example("materials.elman").build_relative_clause_grammar(0.75)
    rng = random.Random(0)
    sentences = [grammar.sample_sentence(rng) for _ in range(4000)]
    assert np.mean(["who" in sentence for sentence in sentences]) == pytest.approx(0.75, abs=0.02)
    expected_counts = Counter()
    actual_counts = Counter()
    for sentence in sentences[:1000]:
        actual_counts.update(sentence)
        for probabilities in grammar.iter_word_probabilities(sentence):
            assert probabilities.total() == pytest.approx(1)
            expected_counts.update(probabilities)
    for word, count in actual_counts.items():
        assert abs(count - expected_counts[word]) < 4 * count**0.5
    *_, verb_probabilities = grammar.iter_word_probabilities(["boys", "who", "Mary", "chases", "feed"])
    assert verb_probabilities == pytest.approx(dict.fromkeys(["chase", "feed", "see", "hear", "walk", "live"], 1 / 6))
    with pytest.raises(ValueError, match="does not allow 'feeds'"):
        list(grammar.iter_word_probabilities(["boys", "who", "Mary", "chases", "feeds"]))
