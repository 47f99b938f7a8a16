"""One layer learns AND and OR but not XOR. With a hidden layer, backpropagation also learns XOR."""

import random

import numpy as np
import pandas
from study import compute_outputs, main

INPUTS = [{"x": x, "y": y} for x in (0, 1) for y in (0, 1)]
TRUTH_TABLES = {"AND": [0, 0, 0, 1], "OR": [0, 1, 1, 1], "XOR": [0, 1, 1, 0]}
LEARNING_SETTINGS = {"loss": "squared", "eta": 0.5, "momentum": 0.9}
CONDITIONS = [("AND", 0), ("OR", 0), ("XOR", 0), ("XOR", 2), ("XOR", 4)]  # (function, hidden unit count)
EPOCH_COUNT = 1500
EPOCHS_PER_POINT = 10  # of a learning curve


def generate_events(function_name, rng):
    """Return EPOCH_COUNT epochs of a function's four patterns, each epoch in a new random order."""
    patterns = [(cues, {"true": target}) for cues, target in zip(INPUTS, TRUTH_TABLES[function_name], strict=True)]
    return [event for _ in range(EPOCH_COUNT) for event in rng.sample(patterns, len(patterns))]


def get_layer_settings(hidden_count, seed):
    if hidden_count:
        return {"kind": "backprop", "hidden": hidden_count, "seed": seed, "spread": 1}
    return {"kind": "delta"}


def plot_results(study, curves_by_network, hidden_states):
    """Plot the median learning curves, and XOR's `hidden_states` with shape (4 inputs, 2 hidden units)."""
    with study.create_figure("xor", 2, (4.2, 2.8)) as (left, right):
        for name, curves in curves_by_network.items():
            left.plot(EPOCHS_PER_POINT * np.arange(1, len(curves[0]) + 1), np.median(curves, axis=0), label=name)
        left.set(xlabel="epochs", ylabel="RMS error, median of the runs", xscale="log", ylim=(0, None))
        left.xaxis.set_major_formatter("{x:,.0f}")
        left.figure.legend(loc="outside left center", fontsize=8)
        for cues, target, state in zip(INPUTS, TRUTH_TABLES["XOR"], hidden_states, strict=True):
            right.scatter(*state, color=f"C{target}", marker="s" if target else "o")
            right.annotate(f"{cues['x']}{cues['y']}", state, (6, 9 * cues["x"] - 7), textcoords="offset points")
        right.set(xlabel="hidden unit 1", ylabel="hidden unit 2", xlim=(-0.1, 1.15), ylim=(-0.1, 1.1))


def run_study(study):
    rows = []
    curves_by_network = {}
    hidden_states = None
    for function_name, hidden_count in CONDITIONS:
        name = f"{function_name}, {hidden_count or 'no'} hidden units"
        for seed in range(study.scale_count(20)):
            events = generate_events(function_name, random.Random(seed))
            with study.create_model(**get_layer_settings(hidden_count, seed), **LEARNING_SETTINGS) as model:
                event_errors = model.evaluate(events, learn=True, per_event=True).rows["rms_error"].to_numpy()
                residuals = compute_outputs(model.classify_many, INPUTS, ["true"])[:, 0] - TRUTH_TABLES[function_name]
                is_solved = np.abs(residuals).max() < 0.5
                if hidden_count == 2 and (hidden_states is None or is_solved):
                    hidden_states = model.hidden(INPUTS).values
            rows.append({"network": name, "solved": is_solved, "rms_error": np.sqrt(np.mean(residuals**2))})
            errors_by_point = event_errors.reshape(-1, EPOCHS_PER_POINT * len(INPUTS))
            curves_by_network.setdefault(name, []).append(np.sqrt(np.mean(errors_by_point**2, axis=1)))
    results = pandas.DataFrame(rows).groupby("network", sort=False)
    summary = results.agg(runs=("solved", "size"), solved=("solved", "sum"), rms=("rms_error", "median"))
    study.write_table("xor", summary)
    plot_results(study, curves_by_network, hidden_states)


if __name__ == "__main__":
    main(run_study, __doc__)
