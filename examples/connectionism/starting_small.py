"""Elman (1993): does learning improve if it starts with simple sentences, or with a short memory window?"""

import random
from itertools import product

import pandas
from relative_clauses import FULL_COMPLEX_FRACTION, NETWORK_SETTINGS, EvaluationSet, generate_events
from study import main

# Each regime has five phases of (fraction of complex sentences, memory window). A window of 0 is unlimited.
TRAINING_REGIMES = {
    "starting big": [(FULL_COMPLEX_FRACTION, 0)] * 5,
    "staged input": [(fraction, 0) for fraction in (0, 0.25, 0.5, FULL_COMPLEX_FRACTION, FULL_COMPLEX_FRACTION)],
    "growing memory": [(FULL_COMPLEX_FRACTION, window) for window in (3, 4, 5, 6, 0)],
}
# The language is hard to learn from very small initial weights, so the regime is more likely to matter there.
INITIAL_WEIGHT_SPREADS = [1, 0.001]
PLOTTED_METRICS = {"cosine": "cosine with the true probabilities", "one clause": "agreement across one clause"}


def train_in_phases(study, evaluation_set, phases, spread, seed):
    """Train a new network, and yield its metrics after each of `phases`."""
    rng = random.Random(seed)
    with study.create_model(**NETWORK_SETTINGS | {"spread": spread, "seed": seed}) as model:
        for phase_number, (complex_fraction, window) in enumerate(phases, 1):
            model.configure(window=window)
            model.learn(generate_events(study, complex_fraction, rng))
            model.configure(window=0)  # all regimes are evaluated with an unlimited window
            yield {"phase": phase_number, **evaluation_set.compute_metrics(model)}


def plot_learning_curves(study, results):
    panel_specs = list(product(INITIAL_WEIGHT_SPREADS, PLOTTED_METRICS))
    with study.create_figure("starting-small", len(panel_specs), (2.4, 2.9)) as panels:
        for panel, (spread, metric) in zip(panels, panel_specs, strict=True):
            regime_groups = results[results["spread"] == spread].groupby("regime", sort=False)
            for index, (regime, regime_rows) in enumerate(regime_groups):
                curves = regime_rows.pivot(index="phase", columns="seed", values=metric)
                panel.plot(curves, color=f"C{index}", linewidth=0.6, alpha=0.5)
                panel.plot(curves.mean(axis=1), color=f"C{index}", linewidth=2, label=regime)
            panel.set(title=f"weights from ±{spread}", xlabel="after phase", ylabel=PLOTTED_METRICS[metric])
            panel.set(xticks=curves.index)
        panels[0].figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)


def run_study(study):
    evaluation_set = EvaluationSet(study)
    results = pandas.DataFrame(
        {"spread": spread, "regime": regime, "seed": seed, **metrics}
        for spread, regime, seed in product(INITIAL_WEIGHT_SPREADS, TRAINING_REGIMES, range(study.scale_count(5)))
        for metrics in train_in_phases(study, evaluation_set, TRAINING_REGIMES[regime], spread, seed)
    )
    results["one clause"] = results[["subject relative", "object relative"]].mean(axis=1)
    results["two clauses"] = results[["two subject relatives", "two object relatives"]].mean(axis=1)
    final_results = results[results["phase"] == results["phase"].max()].groupby(["spread", "regime"], sort=False)
    summary = final_results[["cosine", "one clause", "two clauses"]].agg(["mean", "min", "max"])
    study.write_table("starting-small", summary)
    plot_learning_curves(study, results)


if __name__ == "__main__":
    main(run_study, __doc__)
