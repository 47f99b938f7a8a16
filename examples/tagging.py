"""Measure precision at 1, 3 and 5 on a multi-label tagging task, such as Bibtex.

python examples/tagging.py TRAIN TEST

The script evaluates the default settings, and then the equilibrium with a ridge penalty on IDF-weighted cues. It
selects the ridge and the IDF power by cross-validation on the training events only.
"""

import argparse
import math
import random
import tempfile
from collections import Counter
from itertools import product

import pandas

import lexome

EPOCH_COUNT = 10
FOLD_COUNT = 5
IDF_POWERS = [0, 0.5, 1]
RIDGES = [0.5, 1, 2]


def apply_idf_weights(events, training_events, idf_power):
    """Yield `events` with cue values of IDF ** `idf_power`, normalized to unit length.

    The inverse document frequencies (IDF) come from `training_events`. Cues that do not occur there are dropped.
    """
    cue_counts = Counter(cue for cues, _ in training_events for cue in cues)
    weights = {cue: math.log((1 + len(training_events)) / count) ** idf_power for cue, count in cue_counts.items()}
    for cues, outcomes in events:
        known_cues = [cue for cue in cues if cue in weights]
        norm = math.hypot(*map(weights.get, known_cues))
        yield {cue: weights[cue] / norm for cue in known_cues}, outcomes


def evaluate_equilibrium(model, training_events, test_events, idf_power, ridge):
    """Solve the equilibrium of `training_events`, and return its evaluation on `test_events`."""
    model.solve(apply_idf_weights(training_events, training_events, idf_power), equilibrium=True, ridge=ridge)
    return model.evaluate(apply_idf_weights(test_events, training_events, idf_power), scores="solved")


def cross_validate(model, events, idf_power, ridge):
    """Print the cross-validated precision at 1, and return the number of events whose top outcome is correct."""
    hit_count = 0
    for fold_index in range(FOLD_COUNT):
        training_events = [event for index, event in enumerate(events) if index % FOLD_COUNT != fold_index]
        evaluation = evaluate_equilibrium(model, training_events, events[fold_index::FOLD_COUNT], idf_power, ridge)
        hit_count += evaluation.precision_at[1] * evaluation.events
    percentage = 100 * hit_count / len(events)
    print(f"idf power {idf_power}, ridge {ridge}: P@1 {percentage:.2f} in cross-validation", flush=True)
    return hit_count


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("test")
    arguments = parser.parse_args()
    training_events = list(lexome.read(arguments.train))
    test_events = list(lexome.read(arguments.test))
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as data_directory, lexome.open(data_directory) as client:
        model = client.create("online")
        for _ in range(EPOCH_COUNT):
            rng.shuffle(training_events)
            model.learn(training_events)
        model.solve(training_events)
        evaluations = dict(model.evaluate(test_events, scores=["activation", "prediction", "solved"]))

        model = client.create("equilibrium")
        candidates = product(IDF_POWERS, RIDGES)
        idf_power, ridge = max(candidates, key=lambda candidate: cross_validate(model, training_events, *candidate))
        name = f"equilibrium, idf power {idf_power}, ridge {ridge}"
        evaluations[name] = evaluate_equilibrium(model, training_events, test_events, idf_power, ridge)
    precisions = {name: evaluation.precision_at for name, evaluation in evaluations.items()}
    table = pandas.DataFrame.from_dict(precisions, "index")
    print((100 * table).add_prefix("P@").round(2).to_string())


if __name__ == "__main__":
    main()
