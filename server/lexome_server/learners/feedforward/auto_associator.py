"""The auto-associator: Hebb's rule with each pattern as its own target, so W = eta Σ cᵀ c.

Its activation is one pass through W. For its prediction the units settle: all of them simultaneously take the sign of
their net input, until none changes. W is symmetric and has no negative eigenvalue, so the iteration ends in a fixed
point and never in a cycle. If no net input is negative, as with patterns of 0 and 1, signs would activate every unit.
In that case a unit is active if its net input exceeds half of the largest one.
"""

import numpy as np

from lexome_server.learners.base import LearnerScoreType
from lexome_server.learners.batch import SequenceBatch
from lexome_server.learners.feedforward.learner import FeedforwardLearner
from lexome_server.learners.feedforward.trainer import FeedforwardStagedBatch
from lexome_server.numerics.sparse_batch import Floats, SparseBatch

_MAX_ITERATIONS = 50
_MAX_CHUNK_ELEMENTS = 2**22  # of the states that are iterated together
_RELATIVE_TOLERANCE = 1e-5  # times the largest net input: the rounding error where weights should cancel


class AutoAssociator(FeedforwardLearner):
    """A Hebbian learner whose outcomes are its cues, and whose prediction is a fixed point."""

    def compute_scores(
        self, inputs: SparseBatch, score_type: LearnerScoreType, sequences: SequenceBatch | None = None
    ) -> Floats:
        scores = super().compute_scores(inputs, score_type)
        if score_type == "prediction":
            chunk_size = max(1, _MAX_CHUNK_ELEMENTS // scores.shape[1])
            for start in range(0, len(scores), chunk_size):
                self._iterate_to_fixed_point(scores[start : start + chunk_size, : self.cue_count])
        return scores

    def compute_prequential_scores(self, batch: FeedforwardStagedBatch, score_type: LearnerScoreType) -> Floats:
        scores = super().compute_prequential_scores(batch, score_type)
        if score_type == "prediction":
            scores = scores.copy()
            self._iterate_to_fixed_point(scores[:, : self.cue_count])
        return scores

    def get_max_prequential_batch_size(self, score_type: LearnerScoreType) -> int | None:
        """Return 1 for predictions, because the iteration reads all of W and not only the staged rows."""
        return 1 if score_type == "prediction" else None

    def _iterate_to_fixed_point(self, states: Floats) -> None:
        """Replace the net inputs in `states`, of shape (input_count, cue_count), with the final unit states."""
        states[:] = _apply_threshold(states)
        unconverged_rows = np.arange(len(states))
        for _ in range(_MAX_ITERATIONS):
            old_states = states[unconverged_rows]
            rows, units = np.nonzero(old_states)
            indptr = np.searchsorted(rows, np.arange(len(old_states) + 1))
            inputs = SparseBatch.from_csr(indptr, units.astype(np.uint32), old_states[rows, units].astype(np.float64))
            new_states = _apply_threshold(super().compute_scores(inputs, "activation")[:, : self.cue_count])
            states[unconverged_rows] = new_states
            unconverged_rows = unconverged_rows[(new_states != old_states).any(axis=1)]
            if not len(unconverged_rows):
                return


def _apply_threshold(net_inputs: Floats) -> Floats:
    """Return the unit states, each −1, 0 or 1, for `net_inputs` of shape (input_count, cue_count)."""
    max_magnitudes = np.abs(net_inputs).max(axis=1, keepdims=True, initial=0)
    has_negative_input = (net_inputs < -_RELATIVE_TOLERANCE * max_magnitudes).any(axis=1, keepdims=True)
    thresholds = max_magnitudes * np.where(has_negative_input, _RELATIVE_TOLERANCE, 0.5 + _RELATIVE_TOLERANCE)
    states: Floats = np.sign(net_inputs) * (np.abs(net_inputs) > thresholds)
    return states + 0  # turns -0.0 into 0.0
