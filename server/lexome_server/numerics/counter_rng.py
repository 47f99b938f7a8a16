"""A counter-based random number generator: a value depends on its coordinates alone, and not on the order of calls."""

import numpy as np

from lexome_server.numerics.jit import kernel


@kernel
def sample_uniform(seed: np.uint64, matrix_index: int, row: int, column: int) -> float:
    """Return the value in [-1, 1) for one element of one matrix.

    The coordinates are hashed in turn by SplitMix64's mixing function.
    """
    state = np.uint64(seed)
    for coordinate in (0, matrix_index, row, column):
        state += np.uint64(coordinate + 1) * np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return float(state >> np.uint64(11)) * 2.0**-52 - 1
