"""The compiled loops of the Rescorla-Wagner rule. They follow the conventions of `numerics/matrix_kernels.py`."""

import numpy as np

from lexome_server.numerics.jit import kernel
from lexome_server.numerics.matrix_kernels import allocate_scratch, gather_vectors, scatter_vectors
from lexome_server.numerics.simd import VECTOR_WIDTH, add_scaled, flush_to_zero, load_vector, store_vector, zero_vector
from lexome_server.numerics.sparse_batch import CompactIndices, CsrArrays, Floats, Indices, SparseBatchArrays


@kernel
def apply_delta_rule(
    matrix: Floats,
    column_start: int,
    column_stop: int,
    first_outcome: int,
    cues: SparseBatchArrays,
    scaled_cue_values: Floats,
    targets: CsrArrays,
    target_terms: Floats,
    beta1: float,
    beta2: float,
    basis: Floats,
    self_update_factors: Floats,
    scores_out: Floats,
) -> None:
    """Update the columns `column_start:column_stop` of M = W X for a batch, event by event.

    W's error is e = s − beta2 a. The target term s is sparse: beta1 target − (beta1 − beta2) a for present outcomes,
    and 0 for the others. So for any fixed X, with the scaled cue values u = alpha ∘ c,

        y = c M        f = s X − beta2 y        M += uᵀ f

    Args:
        matrix: M, of shape (cue_count, width).
        column_start: The first column.
        column_stop: The end of the column range.
        first_outcome: The outcome in column 0, if M is W.
        cues: The rows c.
        scaled_cue_values: u for each entry of `cues`.
        targets: The rows lambda t. With a basis, their column indices are rows of the basis.
        target_terms: s for each entry of `targets`. If M is W, the terms of the outcomes in the column range are
            written. With a basis they are read, so W must be processed first.
        beta1: The factor on the learning rate for present outcomes.
        beta2: The factor on the learning rate for absent outcomes.
        basis: X, of shape (outcome_count, width), or an empty matrix for the identity.
        self_update_factors: Shape (event_count,). 0 selects an event's scores before its own update, and c · u selects
            those after it.
        scores_out: An empty matrix to update M. Otherwise the call is a dry run, which leaves M unchanged and writes
            y + self_update_factors[i] f to row i.
    """
    cue_indptr, local_indices, cue_values, cue_ids = cues
    target_indptr, outcome_indices, target_values = targets
    cue_rows = allocate_scratch(matrix, len(cue_ids))
    lanes = allocate_scratch(matrix, 1)  # for access to a single lane of a vector
    for column in range(column_start, column_stop, VECTOR_WIDTH):
        gather_vectors(matrix, cue_ids, column, cue_rows)
        for event in range(len(cue_indptr) - 1):
            cue_entries = range(np.uint64(cue_indptr[event]), np.uint64(cue_indptr[event + 1]))
            target_entries = range(np.uint64(target_indptr[event]), np.uint64(target_indptr[event + 1]))
            scores = zero_vector(matrix)
            for entry in cue_entries:
                scores = add_scaled(scores, cue_values[entry], load_vector(cue_rows, local_indices[entry], 0))
            errors = add_scaled(zero_vector(matrix), -beta2, scores)
            if len(basis):
                for entry in target_entries:
                    errors = add_scaled(errors, target_terms[entry], load_vector(basis, outcome_indices[entry], column))
            else:
                for entry in target_entries:
                    lane = np.uint64(outcome_indices[entry] - first_outcome - column)
                    if lane < np.uint64(VECTOR_WIDTH) and target_values[entry] != 0:
                        store_vector(lanes, 0, 0, scores)
                        target_terms[entry] = beta1 * target_values[entry] - (beta1 - beta2) * lanes[0, lane]
                        store_vector(lanes, 0, 0, errors)
                        lanes[0, lane] += target_terms[entry]
                        errors = load_vector(lanes, 0, 0)
            for entry in cue_entries:
                row = local_indices[entry]
                weights = add_scaled(load_vector(cue_rows, row, 0), scaled_cue_values[entry], errors)
                store_vector(cue_rows, row, 0, weights)
            if len(scores_out):
                event_scores = add_scaled(scores, self_update_factors[event], errors)
                store_vector(scores_out, event, column, flush_to_zero(event_scores))
        if not len(scores_out):
            scatter_vectors(cue_rows, matrix, cue_ids, column)


@kernel
def run_reverse_pass(
    inputs: Floats,
    cues: SparseBatchArrays,
    rates: Floats,
    targets: SparseBatchArrays,
    scores: Floats,
    input_scratch: Floats,
    score_scratch: Floats,
) -> None:
    """Propagate VECTOR_WIDTH inputs x backward through a batch. `deferred_events.py` has the derivation.

        y = x · (rates ∘ c)        x −= y c        scores += y targets

    Args:
        inputs: The columns x, of shape (cue_count, VECTOR_WIDTH), updated in place.
        cues: The rows c, with the latest event first.
        rates: alpha × beta for each of `cues.column_ids`.
        targets: The rows lambda t, in the same order as `cues`.
        scores: Shape (outcome_count, VECTOR_WIDTH), updated in place.
        input_scratch: A buffer with the shape of `inputs`.
        score_scratch: Zeros with the shape of `scores`, before and after the call. It accumulates the batch's terms,
            which rounding would lose if they were added to the total one at a time.
    """
    cue_indptr, local_cue_indices, cue_values, cue_ids = cues
    target_indptr, local_outcome_indices, target_values, outcome_ids = targets
    gather_vectors(inputs, cue_ids, 0, input_scratch)
    for event in range(len(cue_indptr) - 1):
        cue_entries = range(np.uint64(cue_indptr[event]), np.uint64(cue_indptr[event + 1]))
        overlaps = zero_vector(inputs)
        for entry in cue_entries:
            row = local_cue_indices[entry]
            overlaps = add_scaled(overlaps, rates[row] * cue_values[entry], load_vector(input_scratch, row, 0))
        overlaps = flush_to_zero(overlaps)
        for entry in cue_entries:
            row = local_cue_indices[entry]
            updated_inputs = add_scaled(load_vector(input_scratch, row, 0), -cue_values[entry], overlaps)
            store_vector(input_scratch, row, 0, updated_inputs)
        for entry in range(np.uint64(target_indptr[event]), np.uint64(target_indptr[event + 1])):
            row = local_outcome_indices[entry]
            batch_sums = add_scaled(load_vector(score_scratch, row, 0), target_values[entry], overlaps)
            store_vector(score_scratch, row, 0, batch_sums)
    scatter_vectors(input_scratch, inputs, cue_ids, 0)
    for local_index, outcome in enumerate(outcome_ids):
        totals = add_scaled(load_vector(scores, outcome, 0), 1, load_vector(score_scratch, local_index, 0))
        store_vector(scores, outcome, 0, flush_to_zero(totals))
        store_vector(score_scratch, local_index, 0, zero_vector(score_scratch))


@kernel
def scale_cue_values(
    indptr: Indices, local_indices: CompactIndices, values: Floats, alphas: Floats, scaled_values_out: Floats
) -> Floats:
    """Write u = alpha ∘ c for each entry of a `SparseBatch`, and return each event's effective rate c · u."""
    effective_rates = np.empty(len(indptr) - 1)
    for event in range(len(effective_rates)):
        effective_rate = 0.0
        for entry in range(np.uint64(indptr[event]), np.uint64(indptr[event + 1])):
            scaled_value = alphas[local_indices[entry]] * values[entry]
            scaled_values_out[entry] = scaled_value
            effective_rate += scaled_value * values[entry]
        effective_rates[event] = effective_rate
    return effective_rates
