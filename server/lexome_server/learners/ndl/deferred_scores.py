"""The prequential scores of a small batch without D, from its scores under the W before the batch.

With equal betas, event j adds G[i, j] (t_j − a_j) to the activation of a later event i, where
G[i, j] = beta c_i · (alpha ∘ c_j). With L the strictly lower triangle of G, and B the scores before the batch:

    A = B + L (T − A),    so    A = M B + (I − M) T    with M = (I + L)⁻¹
"""

import numpy as np

from lexome_server.learners.ndl.staged_batch import NdlStagedBatch
from lexome_server.numerics.sparse_batch import Floats
from lexome_server.numerics.sparse_ops import CsrMatrix


def compute_prequential_activations(batch: NdlStagedBatch, initial_scores: Floats) -> Floats:
    """Return each event's activations just before its own update.

    Args:
        batch: The staged batch. Its betas must be equal.
        initial_scores: Shape (event_count, outcome_count), under the W before the batch.

    Returns:
        An array with the shape and the dtype of `initial_scores`.
    """
    cues = batch.events.cues
    cue_shape = (batch.event_count, len(cues.column_ids))
    inputs = CsrMatrix((cues.values, cues.local_indices, cues.indptr), cue_shape)
    scaled_values = batch.hyperparameters.betas[0] * batch.scaled_cue_values
    scaled_inputs = CsrMatrix((scaled_values, cues.local_indices, cues.indptr), cue_shape)
    identity = np.eye(batch.event_count)
    gram_matrix = CsrMatrix(inputs @ scaled_inputs.T).toarray()
    mixing_matrix = np.linalg.inv(identity + np.tril(gram_matrix, -1)).astype(initial_scores.dtype)
    target_indptr, outcome_indices, target_values = batch.targets
    targets = CsrMatrix((target_values, outcome_indices, target_indptr), initial_scores.shape)
    scores: Floats = mixing_matrix @ initial_scores
    scores += np.asarray((identity - mixing_matrix).astype(scores.dtype) @ targets)
    return scores
