"""Sampling cues without replacement."""

import numpy as np

from lexome_server.numerics.weighted_sampling import sample_cues


def test_sampled_cues_are_distinct_for_very_skewed_frequencies():
    inputs = sample_cues(np.array([10**12, 1, 1, 10**9, 1]), 5, 20, np.random.default_rng(0))
    assert (np.sort(inputs.get_column_indices().reshape(20, 5)) == np.arange(5)).all()
