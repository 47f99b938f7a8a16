"""The in-place matrix product."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lexome_server.numerics import blas

SIZES = st.sampled_from([1, 2, 7, 300])


@given(row_count=SIZES, inner_size=SIZES, column_count=SIZES, seed=st.integers(0, 99))
def test_add_product_accepts_strided_views_of_any_shape(row_count, inner_size, column_count, seed):
    generator = np.random.default_rng(seed)
    out = generator.random((row_count, column_count + 3))[:, :column_count]
    left = generator.random((row_count, inner_size + 1))[:, :inner_size]
    right = generator.random((inner_size, column_count + 2))[:, 2:]
    expected = out + left @ right
    blas.add_product(out, left, right)
    np.testing.assert_allclose(out, expected, rtol=1e-12)
