"""Ranks, top-k selection and norms of the rows of a score matrix.

In every function, `scores` has the shape (row_count, width), and `valid_counts` has the shape (row_count,). Only
`scores[i, : valid_counts[i]]` is valid; the other columns are padding.
"""

import heapq

import numpy as np

from lexome_server.numerics.jit import kernel
from lexome_server.numerics.simd import VECTOR_WIDTH
from lexome_server.numerics.sparse_batch import Floats, Indices

_MIN_WIDTH_TO_K_RATIO_FOR_HEAP = 16  # with a larger k, a full sort is faster


@kernel
def _count_at_least(values: Floats, minimum: float) -> int:
    count = 0
    for index in range(len(values)):
        count += values[index] >= minimum
    return count


@kernel
def count_above(scores: Floats, valid_counts: Indices, cutoff: float) -> Indices:
    """Return the number of valid scores in each row that exceed `cutoff`."""
    counts = np.empty(len(scores), np.int64)
    for row_index in range(len(scores)):
        row = scores[row_index]
        count = 0
        for column in range(valid_counts[row_index]):
            count += row[column] > cutoff
        counts[row_index] = count
    return counts


@kernel
def select_top_k(scores: Floats, valid_counts: Indices, k_by_row: Indices) -> tuple[Indices, Floats]:
    """Select the `k_by_row[i]` highest scores of each row i, in descending order. Ties go to the lower column.

    Returns:
        The columns and their scores, both concatenated over the rows: shape (k_by_row.sum(),).
    """
    top_columns = np.empty(k_by_row.sum(), np.int64)
    top_scores = np.empty(len(top_columns), scores.dtype)
    output_stop = 0
    for row_index, k in enumerate(k_by_row):
        if k == 0:
            continue
        row = scores[row_index, : valid_counts[row_index]]
        heap = [(row[column], -column) for column in range(k)]
        heapq.heapify(heap)
        heap_minimum = heap[0][0]
        for start in range(k, len(row), VECTOR_WIDTH):
            stop = min(start + VECTOR_WIDTH, len(row))
            if _count_at_least(row[start:stop], heap_minimum):  # vectorized, and usually 0
                for column in range(start, stop):
                    if row[column] > heap_minimum:
                        heapq.heapreplace(heap, (row[column], -column))
                        heap_minimum = heap[0][0]
        output_stop += k
        for output_index in range(output_stop - 1, output_stop - k - 1, -1):
            score, negated_column = heapq.heappop(heap)
            top_scores[output_index] = score
            top_columns[output_index] = -negated_column
    return top_columns, top_scores


def get_top_k_scores(scores: Floats, valid_counts: Indices, k: int) -> Floats:
    """Return the `k` highest scores of each row in descending order, padded with zeros: shape (row_count, k)."""
    top_scores = np.zeros((len(scores), k), scores.dtype)
    max_valid_count = valid_counts.max(initial=0)
    if k > max_valid_count // _MIN_WIDTH_TO_K_RATIO_FOR_HEAP and (valid_counts == max_valid_count).all():
        top_scores[:, :max_valid_count] = np.sort(scores[:, :max_valid_count], axis=1)[:, ::-1][:, :k]
    else:
        _, selected_scores = select_top_k(scores, valid_counts, np.minimum(valid_counts, k))
        top_scores[np.arange(k) < valid_counts[:, None]] = selected_scores
    return top_scores


@kernel
def rank_true_outcomes(
    scores: Floats, valid_counts: Indices, indptr: Indices, true_columns: Indices
) -> tuple[Indices, Indices, Indices]:
    """Rank the true outcomes `true_columns[indptr[i] : indptr[i + 1]]` among the scores of each row i.

    Returns:
        Three arrays with the shape of `true_columns`. The ranks count from 1, and include all tied outcomes. The
        intruder counts are the outcomes that a rank includes and that are not true. The tie-broken ranks are the
        ranks with ties between true outcomes resolved in input order.
    """
    ranks, intruder_counts, tie_broken_ranks = np.empty((3, len(true_columns)), np.int64)
    for row_index in range(len(scores)):
        row = scores[row_index, : valid_counts[row_index]]
        true_scores = row[true_columns[indptr[row_index] : indptr[row_index + 1]]]
        for offset, score in enumerate(true_scores):
            entry = indptr[row_index] + offset
            ranks[entry] = _count_at_least(row, score)
            intruder_counts[entry] = ranks[entry] - _count_at_least(true_scores, score)
            tie_broken_ranks[entry] = ranks[entry] - np.count_nonzero(true_scores[offset + 1 :] == score)
    return ranks, intruder_counts, tie_broken_ranks


@kernel
def compute_row_norms(scores: Floats, valid_counts: Indices) -> tuple[Floats, Floats]:
    """Return the 1-norm and the 2-norm of each row, in float64."""
    l1_norms = np.zeros(len(scores))
    squared_norms = np.zeros(len(scores))
    for row_index in range(len(scores)):
        # One accumulator for each SIMD lane, since the compiler may not reorder a floating-point sum.
        lane_sums = np.zeros((2, VECTOR_WIDTH))
        for start in range(0, valid_counts[row_index], VECTOR_WIDTH):
            vector = scores[row_index, start : min(start + VECTOR_WIDTH, valid_counts[row_index])]
            for lane in range(len(vector)):
                lane_sums[0, lane] += abs(np.float64(vector[lane]))
                lane_sums[1, lane] += np.float64(vector[lane]) ** 2
        l1_norms[row_index] = lane_sums[0].sum()
        squared_norms[row_index] = lane_sums[1].sum()
    return l1_norms, np.sqrt(squared_norms)


@kernel
def compute_squared_errors(
    scores: Floats, valid_counts: Indices, indptr: Indices, target_columns: Indices, target_values: Floats
) -> Floats:
    """Return the sum of (target − score)² for each row.

    The targets are a CSR matrix. A target outside the valid columns is compared with the score 0.
    """
    squared_errors = np.zeros(len(scores))
    errors = np.empty(scores.shape[1] + VECTOR_WIDTH)
    lane_sums = np.empty(VECTOR_WIDTH)
    for row_index in range(len(scores)):
        row = scores[row_index]
        valid_count = valid_counts[row_index]
        for column in range(np.uint64(valid_count)):
            errors[column] = row[column]
        errors[valid_count : valid_count + VECTOR_WIDTH] = 0
        for entry in range(indptr[row_index], indptr[row_index + 1]):
            if 0 <= target_columns[entry] < valid_count:
                errors[target_columns[entry]] -= target_values[entry]
            else:
                squared_errors[row_index] += target_values[entry] ** 2
        lane_sums[:] = 0
        for start in range(0, valid_count, VECTOR_WIDTH):
            for lane in range(VECTOR_WIDTH):
                lane_sums[lane] += errors[np.uint64(start + lane)] ** 2
        squared_errors[row_index] += lane_sums.sum()
    return squared_errors
