"""Weighted random sampling without replacement."""

import numpy as np

from lexome_server.numerics.jit import kernel
from lexome_server.numerics.sparse_batch import CompactIndices, Floats, Indices, SparseBatch


def sample_cues(frequencies: Indices, cue_count: int, sample_count: int, generator: np.random.Generator) -> SparseBatch:
    """Return `sample_count` random rows, each with `cue_count` distinct columns of value 1.

    Each column is drawn from the remaining ones with a probability proportional to its element of `frequencies`.
    """
    samples = _sample_without_replacement(frequencies, generator.random((sample_count, cue_count)))
    return SparseBatch.from_csr(np.arange(sample_count + 1) * cue_count, samples.ravel(), np.ones(samples.size))


@kernel
def _add_to_tree(fenwick_tree: Indices, index: int, increment: int) -> None:
    node = index + 1
    while node < len(fenwick_tree):
        fenwick_tree[node] += increment
        node += node & -node


@kernel
def _sample_without_replacement(frequencies: Indices, uniform_values: Floats) -> CompactIndices:
    """Map `uniform_values` in [0, 1) to indices of `frequencies` that are distinct within each row."""
    # A Fenwick tree finds and removes an index in logarithmic time, however skewed the frequencies are.
    tree_size = 1
    while tree_size < len(frequencies):
        tree_size *= 2
    fenwick_tree = np.zeros(tree_size + 1, np.int64)
    for index, frequency in enumerate(frequencies):
        _add_to_tree(fenwick_tree, index, frequency)
    samples = np.empty(uniform_values.shape, np.uint32)
    for row in range(len(uniform_values)):
        for column, uniform_value in enumerate(uniform_values[row]):
            remainder = min(int(uniform_value * fenwick_tree[tree_size]), fenwick_tree[tree_size] - 1)
            index = 0
            stride = tree_size // 2
            while stride:
                if fenwick_tree[index + stride] <= remainder:
                    index += stride
                    remainder -= fenwick_tree[index]
                stride //= 2
            samples[row, column] = index
            _add_to_tree(fenwick_tree, index, -frequencies[index])
        for sampled_index in samples[row]:
            _add_to_tree(fenwick_tree, int(np.int64(sampled_index)), frequencies[sampled_index])
    return samples
