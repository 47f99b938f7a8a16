"""A batch of events, converted to the arguments of the kernels."""

from typing import Any

import numpy as np

from lexome_server.learners.batch import EventBatch, Hyperparameters
from lexome_server.learners.divergence import MAX_STABLE_EFFECTIVE_RATE
from lexome_server.learners.ndl import kernels
from lexome_server.numerics.sparse_batch import CsrArrays, Floats


class NdlStagedBatch:
    """The arrays that staging and committing a batch share. `kernels.apply_delta_rule` defines the terms.

    Attributes:
        cues: The rows c, in the learner's dtype.
        scaled_cue_values: alpha ∘ c for each entry of `cues`. All are 0 if W is frozen.
        effective_rates: c · (alpha ∘ c) for each event.
        targets: The rows lambda t, in the learner's dtype.
        target_event_indices: The event of each entry of `targets`.
        target_terms: The target term of each entry of `targets`. A pass over W computes them.
        overshoot_mask: Whether each event's update of W or D overshoots.
        self_update_factors: The kernel's argument for the scores before (False) and after (True) each event's update.
        decision_batch: The batch that updates D, if D is small enough to be updated directly.
    """

    def __init__(self, events: EventBatch, hyperparameters: Hyperparameters, dtype: np.dtype[Any]) -> None:
        cues = events.cues
        outcomes = events.outcomes
        self.events = events
        self.hyperparameters = hyperparameters
        self.event_count = len(cues)
        self.cue_entry_count = len(cues.local_indices)
        self.is_w_frozen = hyperparameters.option == 1
        self.cues = cues.to_arrays(dtype)
        self.scaled_cue_values = np.empty(self.cue_entry_count, dtype)
        alphas = np.zeros_like(events.alphas) if self.is_w_frozen else events.alphas
        self.effective_rates = kernels.scale_cue_values(
            cues.indptr, cues.local_indices, cues.values, alphas, self.scaled_cue_values
        )
        target_values = (hyperparameters.lambda_ * outcomes.values).astype(dtype)
        self.targets = CsrArrays(outcomes.indptr, outcomes.get_column_indices(), target_values)
        self.target_event_indices = outcomes.get_row_indices()
        self.target_terms: Floats = np.zeros(len(target_values), dtype)
        self.overshoot_mask = self.effective_rates * max(hyperparameters.betas) > MAX_STABLE_EFFECTIVE_RATE
        self.self_update_factors = {False: np.zeros(self.event_count, dtype), True: self.effective_rates.astype(dtype)}
        self.empty_matrix = np.empty((0, 0), dtype)
        self.decision_batch: NdlStagedBatch | None = None

    @property
    def overshoot_count(self) -> int:
        return int(np.count_nonzero(self.overshoot_mask))

    def build_dense_target(self, event: int, width: int) -> Floats:
        """Return lambda t of the event with the index `event`, of shape (width,)."""
        entries = slice(*self.targets.indptr[event : event + 2])
        target = np.zeros(width)
        target[self.targets.column_indices[entries]] = self.targets.values[entries]
        return target
