"""Reading aloud: Seidenberg and McClelland (1989), Plaut et al. (1996), a dual-route reader, and Lexome's W and D."""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import numpy as np
import pandas
from materials import lexicon, slots, wickel
from materials.dual_route import DualRouteReader
from study import compute_outputs, main

# Maps each word list's file name to the columns that it needs in addition to orth and phon.
WORD_LIST_COLUMNS = {
    "plaut_train.tsv": ["frequency"],
    "glushko_nonwords.tsv": ["type"],
    "mccann_besner_nonwords.tsv": [],
    "taraban_mcclelland.tsv": ["frequency_band", "regularity"],
}


class NetworkSpec(NamedTuple):
    name: str
    settings: dict
    encode_spelling: Callable
    phonology: ModuleType  # `slots` or `wickel`
    epoch_count: int = 300


def iter_network_specs():
    settings = {"kind": "backprop", "hidden": 200, "loss": "squared", "eta": 0.05, "momentum": 0.9, "spread": 0.5}
    encode_triples = wickel.create_spelling_encoder(np.random.default_rng(0))
    yield NetworkSpec("Seidenberg and McClelland", settings, encode_triples, wickel, epoch_count=250)
    settings = {"kind": "backprop", "hidden": 100, "loss": "cross-entropy", "eta": 0.1, "momentum": 0, "spread": 0.1}
    yield NetworkSpec("Plaut et al.", settings, slots.encode_spelling, slots)
    # A spelling that stays a str is text, which the model encodes as letter trigrams.
    for cue_type, encode_spelling in ("graphemes", slots.encode_spelling), ("letter trigrams", str):
        yield NetworkSpec(f"W, {cue_type}", {"eta": 0.01, "eta_d": 0}, encode_spelling, slots)
        yield NetworkSpec(f"W and D, {cue_type}", {"eta": 0.01, "eta_d": 0.001}, encode_spelling, slots)
        settings = {"eta": 0.01, "eta_d": 1, "d_rule": "kalman"}
        yield NetworkSpec(f"W and Kalman D, {cue_type}", settings, encode_spelling, slots)


def train_network(study, model, spec, words):
    events = [
        (spec.encode_spelling(word.orth), spec.phonology.encode_pronunciation(word.phon)) for word in words.itertuples()
    ]
    if spec.phonology is wickel:  # that network also reproduces the spelling
        events = [(letter_units, letter_units + sound_units) for letter_units, sound_units in events]
    word_indices = lexicon.sample_word_indices(words, study.scale_count(spec.epoch_count), np.random.default_rng(0))
    model.learn(events[index] for index in word_indices)


def score_words(model, spec, words, score_output):
    """Return `score_output(output, pronunciation)` for the model's output for each row of `words`."""
    inputs = map(spec.encode_spelling, words["orth"])
    outputs = compute_outputs(model.classify_many, inputs, spec.phonology.OUTPUT_UNITS)
    return list(map(score_output, outputs, words["phon"]))


def evaluate_dual_route(training_words, test_sets):
    """Return the accuracy on each test set, for the whole reader and for its rules alone."""
    reader = DualRouteReader(training_words["orth"], training_words["phon"])
    routes = {"dual route": reader.read_word, f"its {len(reader.rules)} rules alone": reader.apply_rules}
    return {
        route_name: {
            test_name: lexicon.compute_accuracy(words, words["orth"].map(read_word) == words["phon"])
            for test_name, words in test_sets.items()
        }
        for route_name, read_word in routes.items()
    }


def plot_errors(study, error_statistics, network_names):
    with study.create_figure("reading-aloud", len(network_names), (2.4, 2.9)) as panels:
        for panel, name in zip(panels, network_names, strict=True):
            for regularity, rows in error_statistics[name].groupby("regularity"):
                bands = rows.index.get_level_values("frequency_band")
                panel.errorbar(bands, rows["mean"], rows["sem"], marker="o", markersize=4, capsize=2, label=regularity)
            panel.set(title=name, xlabel="frequency", xmargin=0.3, ylim=(0, None))
        panels[0].set(ylabel="squared error, ± 1 s.e.")
        panels[0].figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)


def run_study(study, word_list_directory):
    training_words, glushko, mccann, taraban = (
        lexicon.read_word_list(word_list_directory / file_name, *columns)
        for file_name, columns in WORD_LIST_COLUMNS.items()
    )
    test_sets = {"words": training_words, "exceptions": taraban[taraban["regularity"] == "exception"]}
    test_sets |= {f"{nonword_type} nonwords": words for nonword_type, words in glushko.groupby("type")}
    test_sets["McCann and Besner"] = mccann

    accuracies = {}
    errors = {}
    for spec in iter_network_specs():
        with study.create_model(**spec.settings) as model:
            train_network(study, model, spec, training_words)
            accuracies[spec.name] = {
                test_name: lexicon.compute_accuracy(words, score_words(model, spec, words, spec.phonology.is_correct))
                for test_name, words in test_sets.items()
            }
            if "kind" in spec.settings or spec.name.startswith("W and D"):
                errors[spec.name] = score_words(model, spec, taraban, spec.phonology.compute_error)
    accuracies |= evaluate_dual_route(training_words, test_sets)

    study.write_table("reading-accuracy", pandas.DataFrame.from_dict(accuracies, "index"))
    network_names = list(errors)
    word_groups = taraban.assign(**errors).groupby(["regularity", "frequency_band"])
    error_statistics = word_groups[network_names].agg(["mean", "sem"])
    study.write_table("reading-errors", error_statistics)
    plot_errors(study, error_statistics, network_names)


if __name__ == "__main__":
    main(run_study, __doc__, word_list_directory=f"the directory that contains {', '.join(WORD_LIST_COLUMNS)}")
