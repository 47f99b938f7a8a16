"""Hebbian associators extract prototypes, and tolerate noisy inputs and lost weights. A pattern is 100 units of ±1."""

import numpy as np
import pandas
from study import compute_outputs, compute_row_cosines, main

UNITS = [f"unit {index}" for index in range(100)]
CATEGORY_COUNT = 8
EXAMPLES_PER_CATEGORY = 10
EXAMPLE_FLIP_FRACTION = 0.2
CORRUPTED_FRACTIONS = [0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]
MAX_FLIP_FRACTION = 0.5  # beyond it, an input is closer to the inverted pattern
FLIP_FACTOR = -1
REMOVE_FACTOR = 0


def label_patterns(patterns):
    """Convert an array with shape (patterns, units) to a mapping from unit to value for each pattern."""
    return [dict(zip(UNITS, pattern, strict=True)) for pattern in patterns.tolist()]


def corrupt_rows(matrix, fraction, factor, rng):
    """Return a copy of `matrix` in which a random `fraction` of each row's elements is multiplied by `factor`."""
    is_corrupted = rng.random(matrix.shape).argsort() < round(fraction * matrix.shape[1])
    return np.where(is_corrupted, factor, 1) * matrix


def recall_patterns(model, patterns):
    return compute_outputs(model.classify_many, label_patterns(patterns), UNITS)


def compute_sign_accuracy(model, patterns, targets):
    """Return the fraction of the outputs for `patterns` that have the same sign as in `targets`."""
    return np.mean(recall_patterns(model, patterns) * targets > 0)


def measure_pattern_associator(study, prototypes, examples, responses, rng):
    """Yield (measure, corrupted fraction or None, value) for a network that maps `examples` to `responses`."""
    new_examples = corrupt_rows(prototypes, EXAMPLE_FLIP_FRACTION, FLIP_FACTOR, rng)
    with study.create_model(kind="hebb", eta=0.01) as model:
        model.learn(zip(label_patterns(examples), label_patterns(responses), strict=True))
        for name, patterns in ("prototype", prototypes), ("learned example", examples), ("new example", new_examples):
            yield name, None, np.mean(recall_patterns(model, patterns) * responses)
        weights = model.weights()
        for fraction in CORRUPTED_FRACTIONS:
            if fraction <= MAX_FLIP_FRACTION:
                noisy_inputs = corrupt_rows(prototypes, fraction, FLIP_FACTOR, rng)
                yield "associator: inputs flipped", fraction, compute_sign_accuracy(model, noisy_inputs, responses)
            lesioned_weights = weights.copy(data=corrupt_rows(weights.values, fraction, REMOVE_FACTOR, rng))
            with study.create_model(lesioned_weights, kind="hebb") as lesioned_model:
                yield "associator: weights cut", fraction, compute_sign_accuracy(lesioned_model, prototypes, responses)


def measure_auto_associator(study, prototypes, examples, rng):
    """Yield (measure, corrupted fraction or None, value) for a network that maps `examples` to themselves."""
    with study.create_model(kind="hebb", auto=True, eta=0.01) as model:
        model.learn((pattern, []) for pattern in label_patterns(examples))
        fixed_points = recall_patterns(model, examples)
        yield "settled example to its prototype", None, compute_row_cosines(fixed_points, prototypes).mean()
        yield "settled example to itself", None, compute_row_cosines(fixed_points, examples).mean()
        for fraction in CORRUPTED_FRACTIONS:
            factors = {"missing": REMOVE_FACTOR}
            if fraction <= MAX_FLIP_FRACTION:
                factors["flipped"] = FLIP_FACTOR
            for name, factor in factors.items():
                inputs = corrupt_rows(prototypes, fraction, factor, rng)
                yield f"auto-associator: inputs {name}", fraction, compute_sign_accuracy(model, inputs, prototypes)


def plot_results(study, extraction, robustness):
    with study.create_figure("associators", 2, (3.8, 2.8), width_ratios=[1, 1.6]) as (left, right):
        left.bar([name.replace(" ", "\n") for name in extraction.index[:3]], extraction["mean"].iloc[:3])
        left.set(ylabel="strength of the correct response")
        for name, curve in robustness.items():
            right.plot(curve.dropna(), marker="o", markersize=3, label=name)
        right.set(xlabel="fraction corrupted", ylabel="output units with the correct sign", ylim=(0.2, 1.02))
        right.legend(fontsize=8, loc="lower left")


def run_study(study):
    rows = []
    for seed in range(study.scale_count(10)):
        rng = np.random.default_rng(seed)
        patterns = rng.choice([-1.0, 1.0], (2, CATEGORY_COUNT, len(UNITS)))
        prototypes, responses = patterns.repeat(EXAMPLES_PER_CATEGORY, axis=1)
        # Both networks learn only these distorted examples, never a prototype.
        examples = corrupt_rows(prototypes, EXAMPLE_FLIP_FRACTION, FLIP_FACTOR, rng)
        rows += measure_pattern_associator(study, prototypes, examples, responses, rng)
        rows += measure_auto_associator(study, prototypes, examples, rng)
    results = pandas.DataFrame(rows, columns=["measure", "share", "value"])
    extraction = results[results["share"].isna()].groupby("measure", sort=False)["value"].agg(["mean", "std"])
    robustness = results.pivot_table("value", "share", "measure", sort=False)
    study.write_table("prototypes", extraction)
    study.write_table("noise-and-damage", robustness)
    plot_results(study, extraction, robustness)


if __name__ == "__main__":
    main(run_study, __doc__)
