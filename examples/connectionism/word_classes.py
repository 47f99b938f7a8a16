"""Elman (1990): the hidden states of a network that predicts the next word cluster into nouns and verbs."""

import random
from itertools import pairwise

import numpy as np
import pandas
from materials.elman import NOUNS, SIMPLE_SENTENCE_GRAMMAR, VERBS
from scipy.cluster import hierarchy
from scipy.spatial import distance
from study import main

WORDS_BY_CLASS = {
    "verbs": set(" ".join(VERBS.values()).split()),
    "nouns": set(" ".join(NOUNS.values()).split()),
    "animates": set(" ".join(NOUNS[name] for name in ("human", "animal", "aggressor")).split()),
    "inanimates": set(" ".join(NOUNS[name] for name in ("thing", "fragile", "food")).split()),
} | {name: set(words.split()) for name, words in NOUNS.items()}


def compute_mean_states(model, words):
    """Return each distinct word's mean hidden state over the sequence `words`, with shape (words, hidden units)."""
    return pandas.DataFrame(model.hidden([[word] for word in words]).values).groupby(words).mean()


def measure_clustering(mean_states):
    """Yield (test, subject, value) rows.

    They state whether each word class is exactly one subtree of a dendrogram, and the fraction of words whose nearest
    neighbour has the same part of speech.
    """
    for method in "ward", "average":
        _, nodes = hierarchy.to_tree(hierarchy.linkage(mean_states, method), rd=True)
        subtrees = [set(mean_states.index[node.pre_order()]) for node in nodes]
        for class_name, words in WORDS_BY_CLASS.items():
            yield f"branch, {method} linkage", class_name, words in subtrees
    distances = distance.squareform(distance.pdist(mean_states))
    np.fill_diagonal(distances, np.inf)
    is_verb = mean_states.index.isin(WORDS_BY_CLASS["verbs"])
    yield "nearest neighbour", "same part of speech", np.mean(is_verb == is_verb[distances.argmin(axis=1)])


def plot_dendrogram(study, mean_states):
    linkage = hierarchy.linkage(mean_states, "ward")
    words = list(mean_states.index)
    with study.create_figure("word-classes", 1, (7.5, 2.9)) as panel:
        hierarchy.dendrogram(linkage, labels=words, ax=panel, leaf_rotation=90, link_color_func=lambda _: "0.4")
        for label in panel.get_xticklabels():
            memberships = [label.get_text() in WORDS_BY_CLASS[name] for name in ("verbs", "animates", "inanimates")]
            label.set(color=f"C{memberships.index(True)}", fontsize=9)
        panel.set(ylabel="distance")


def run_study(study):
    rows = []
    trained_states_by_seed = []
    for seed in range(study.scale_count(10)):
        words = SIMPLE_SENTENCE_GRAMMAR.sample_words(study.scale_count(10_000, minimum=300), random.Random(seed))
        events = list(pairwise([word] for word in words))
        with study.create_model(kind="srn", hidden=150, loss="squared", eta=0, spread=1, seed=seed) as model:
            model.learn(events)  # with eta=0, this adds the words and leaves the initial weights unchanged
            rows += [("untrained", *row) for row in measure_clustering(compute_mean_states(model, words))]
            model.configure(eta=0.1)
            model.learn(events * 6)
            trained_states = compute_mean_states(model, words)
        rows += [("trained", *row) for row in measure_clustering(trained_states)]
        trained_states_by_seed.append(trained_states)
    results = pandas.DataFrame(rows, columns=["network", "test", "of", "fraction"]).astype({"fraction": float})
    study.write_table("word-classes", results.pivot_table("fraction", ["test", "of"], "network", sort=False))
    plot_dendrogram(study, trained_states_by_seed[0])


if __name__ == "__main__":
    main(run_study, __doc__)
