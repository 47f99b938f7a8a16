"""Elman (1991): a simple recurrent network retains a subject's grammatical number across a relative clause."""

import random

import numpy as np
import pandas
from materials.elman import WORD_CLASSES, WORDS
from relative_clauses import FULL_COMPLEX_FRACTION, NETWORK_SETTINGS, EvaluationSet, generate_events, predict_words
from study import main

# It precedes the plotted sentence, because the network was never trained from an initial context.
CONTEXT_SENTENCE = ["John", "walks", "."]
PLOTTED_SENTENCE = ["boys", "who", "Mary", "chases", "feed", "cats", "."]
WORD_CLASSES_BY_GROUP = {
    "singular noun": ["NAME", "N1"],
    "plural noun": ["N2"],
    "singular verb, needs an object": ["TRANSITIVE1"],
    "singular verb, may have one": ["OPTIONAL1"],
    "singular verb, has none": ["INTRANSITIVE1"],
    "plural verb, needs an object": ["TRANSITIVE2"],
    "plural verb, may have one": ["OPTIONAL2"],
    "plural verb, has none": ["INTRANSITIVE2"],
    "who": ["WHO"],
    "full stop": ["END"],
}
GROUP_COLORS = ["C0", "C0", "C1", "C1", "C1", "C2", "C2", "C2", "0.5", "0.5"]


def plot_predictions(study, mean_outputs):
    """Plot each word group's summed output. `mean_outputs` has a row of WORDS for each word that is presented."""
    group_masks = [
        np.isin(WORDS, " ".join(map(WORD_CLASSES.get, class_names)).split())
        for class_names in WORD_CLASSES_BY_GROUP.values()
    ]
    groups = list(WORD_CLASSES_BY_GROUP)
    with study.create_figure("agreement", len(mean_outputs), (1.55, 2.6), sharex=True, sharey=True) as panels:
        for index, (panel, outputs) in enumerate(zip(panels, mean_outputs, strict=True)):
            panel.barh(groups, group_masks @ outputs, color=GROUP_COLORS)
            prefix = "… " if index else ""
            panel.set(title=prefix + PLOTTED_SENTENCE[index], xticks=[0, 0.5], ylim=(len(groups) - 0.4, -0.6))
        panels[0].figure.supxlabel("next-word prediction: summed output, mean of the runs", fontsize=9)


def run_study(study):
    evaluation_set = EvaluationSet(study)
    rows = []
    outputs_by_seed = []
    for seed in range(study.scale_count(5)):
        rng = random.Random(seed)
        with study.create_model(**NETWORK_SETTINGS, seed=seed) as model:
            for complex_fraction in 0, 0.25, 0.5, FULL_COMPLEX_FRACTION:
                model.learn(generate_events(study, complex_fraction, rng))
            rows.append(evaluation_set.compute_metrics(model))
            outputs = predict_words(model, [CONTEXT_SENTENCE, PLOTTED_SENTENCE])
            outputs_by_seed.append(outputs[len(CONTEXT_SENTENCE) + 1 :])
    study.write_table("agreement", pandas.DataFrame(rows).agg(["mean", "min", "max"]).T)
    plot_predictions(study, np.mean(outputs_by_seed, axis=0))


if __name__ == "__main__":
    main(run_study, __doc__)
