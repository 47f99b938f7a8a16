"""Selecting the highest scores of each row."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lexome_server.numerics import ranking


@given(seed=st.integers(0, 999), outcome_count=st.integers(1, 300), level_count=st.sampled_from([2, 10, 10**6]))
def test_select_top_k_equals_stable_sort(seed, outcome_count, level_count):
    generator = np.random.default_rng(seed)
    scores = generator.integers(0, level_count, (3, 320)).astype(float)
    counts = generator.integers(0, outcome_count + 1, 3)
    expected = [np.argsort(-row[:outcome_count], kind="stable")[:k] for row, k in zip(scores, counts, strict=True)]
    indices, _ = ranking.select_top_k(scores, np.full(3, outcome_count), counts)
    assert indices.tolist() == np.concatenate(expected).tolist()
