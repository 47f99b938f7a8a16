"""A competitive network finds clusters without supervision, and subdivides them if it has more units than clusters."""

import numpy as np
import pandas
from study import main

import lexome

CLUSTER_CENTERS = np.array([(1.0, 1.0), (1.2, 3.0), (3.0, 0.8), (3.2, 2.7)])
CLUSTER_STANDARD_DEVIATION = 0.3
NETWORK_SETTINGS = {
    "4 units, no conscience": {"clusters": 4, "conscience": False},
    "4 units": {"clusters": 4},
    "8 units": {"clusters": 8},
}


def sample_points(point_count, rng):
    """Return the cluster index of each point, and the points as cues."""
    cluster_indices = rng.integers(len(CLUSTER_CENTERS), size=point_count)
    coordinates = rng.normal(CLUSTER_CENTERS[cluster_indices], CLUSTER_STANDARD_DEVIATION)
    return cluster_indices, [{"x": x, "y": y} for x, y in coordinates.tolist()]


def plot_clusters(study, first_runs):
    """Plot each network's test points, colored by the winning unit, and its units' weights."""
    with study.create_figure("clusters", len(first_runs), (2.6, 2.6), sharex=True, sharey=True) as panels:
        for panel, (name, (coordinates, winners, weights)) in zip(panels, first_runs.items(), strict=True):
            unit_indices, _ = pandas.factorize(np.array(winners))
            panel.scatter(*coordinates.T, s=5, c=[f"C{index}" for index in unit_indices], lw=0)
            panel.scatter(*weights.values.T, marker="+", color="black", s=70)
            panel.set(title=name)


def run_study(study):
    rows = []
    first_runs = {}
    for name, settings in NETWORK_SETTINGS.items():
        for seed in range(study.scale_count(20)):
            rng = np.random.default_rng(seed)
            _, training_points = sample_points(3000, rng)
            true_clusters, test_points = sample_points(600, rng)
            with study.create_model(kind="competitive", eta=0.02, seed=seed, **settings) as model:
                model.learn((point, []) for point in training_points)
                results = model.classify_many(test_points, rule=lexome.Top(1))
                winners = [next(iter(result.outcomes)) for result in results]
                weights = model.weights(cues=["x", "y"])
            coordinates = pandas.DataFrame(test_points).to_numpy()
            purity = pandas.crosstab(np.array(winners), true_clusters).max(axis=1).sum() / len(test_points)
            distance = np.sqrt(np.square(coordinates - weights.loc[winners].values).sum(axis=1).mean())
            rows.append({"network": name, "purity": purity, "units used": len(set(winners)), "RMS distance": distance})
            first_runs.setdefault(name, (coordinates, winners, weights))
    study.write_table("clusters", pandas.DataFrame(rows).groupby("network", sort=False).mean())
    plot_clusters(study, first_runs)


if __name__ == "__main__":
    main(run_study, __doc__)
