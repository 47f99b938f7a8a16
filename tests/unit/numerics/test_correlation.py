"""The numerical accuracy of correlations that are accumulated over chunks."""

import numpy as np
import pytest

from lexome_server.numerics import correlation
from oracle import assert_close


def test_float32_resolves_small_variation_around_large_mean():
    scores = (1000 + np.random.default_rng(0).normal(size=(900, 4)).cumsum(axis=1)).astype(np.float32)
    scores[:, 3] = 0.1
    correlations = correlation.correlate_with_all(lambda: np.array_split(scores, 100), 4, np.arange(4))
    assert_close(correlations[:3, :3], np.corrcoef(scores[:, :3].T), 1e-5)
    assert np.isnan(correlations[3]).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_scores_that_differ_only_by_rounding_have_no_correlation(dtype):
    noise = np.finfo(dtype).eps * np.array([0, 1, -1, 2, 0])
    scores = np.stack([0.3 * (1 + noise), 0.3 * (1 + 100 * noise), noise], axis=1).astype(dtype)
    correlations = correlation.correlate_with_all(lambda: [scores[:2], scores[2:]], 3, np.array([2]))
    assert_close(correlations, [[np.nan, 1, 1]], 1e-3)
