"""Elman (1990): in text without spaces, a network's error in predicting the next letter peaks where a word begins."""

import random
from itertools import pairwise

import numpy as np
import pandas
from materials.elman import STORY_GRAMMAR
from study import main

PLOTTED_TEXT = "many years ago a boy and girl lived by the sea they played happily by the sea"


def build_events(words):
    """Return next-letter events. A letter is encoded as the five bits of its position in the alphabet."""
    letter_codes = ([f"bit {bit}" for bit in range(5) if ord(letter) >> bit & 1] for letter in "".join(words))
    return list(pairwise(letter_codes))


def compute_letter_errors(model, words):
    """Return a row for each letter except the first, with its position in its word and its prediction error."""
    letters = [(position, letter) for word in words for position, letter in enumerate(word, 1)]
    errors = model.evaluate(build_events(words), per_event=True).rows["rms_error"]
    return pandas.DataFrame(letters[1:], columns=["place", "letter"]).assign(error=errors)


def summarize_error_peaks(letters):
    """Return a table of how often local maxima of the error coincide with the first letters of words."""
    errors = letters["error"]
    is_peak = (errors > errors.shift(1)) & (errors >= errors.shift(-1))
    is_first_letter = letters["place"] == 1
    fractions = {
        "letters that begin a word": is_first_letter.mean(),
        "peaks that begin a word": is_first_letter[is_peak].mean(),
        "words that begin with a peak": is_peak[is_first_letter].mean(),
    }
    return pandas.Series(fractions, name="share").to_frame()


def plot_errors(study, letters, errors_by_position):
    first_letter_errors = letters["error"][letters["place"] == 1]
    with study.create_figure("word-boundaries", 2, (4.6, 2.5), width_ratios=[4, 1], sharey=True) as (left, right):
        left.plot(letters["error"], color="0.4", linewidth=1)
        left.plot(first_letter_errors, "o", color="C3", markersize=4, label="a word's first letter")
        left.set(xticks=np.arange(len(letters)), xticklabels=letters["letter"], xmargin=0.01, ylabel="error")
        left.figure.legend(loc="outside upper left")
        right.bar(errors_by_position.index, errors_by_position["mean"])
        right.set(xlabel="position in the word", xticks=errors_by_position.index)


def run_study(study):
    error_tables = []
    plotted_letters = None
    for seed in range(study.scale_count(10)):
        rng = random.Random(seed)
        training_words = STORY_GRAMMAR.sample_words(200, rng)
        test_words = STORY_GRAMMAR.sample_words(200, rng)
        with study.create_model(kind="srn", hidden=20, loss="squared", eta=0.1, momentum=0.9, seed=seed) as model:
            model.learn(build_events(training_words) * 10)
            error_tables.append(compute_letter_errors(model, test_words).assign(seed=seed))
            if plotted_letters is None:
                # Other sentences precede the text, because the network has rarely seen the initial context.
                letters = compute_letter_errors(model, test_words + PLOTTED_TEXT.split())
                plotted_letters = letters.tail(len(PLOTTED_TEXT.replace(" ", ""))).reset_index()
    test_letters = pandas.concat(error_tables, ignore_index=True)
    errors_by_position = test_letters.pivot_table("error", "place", "seed").agg(["mean", "std"], axis=1)
    study.write_table("letter-errors", errors_by_position)
    study.write_table("word-boundaries", summarize_error_peaks(test_letters))
    plot_errors(study, plotted_letters, errors_by_position)


if __name__ == "__main__":
    main(run_study, __doc__)
