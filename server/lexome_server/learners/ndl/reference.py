"""The model as Sering, Milin and Baayen (2018) define it: dense, and one event at a time.

`learner.py` regroups the same arithmetic, and the tests compare it with this version. Vectors are columns here, as in
the paper, so W is outcomes × cues. The equation numbers are the paper's.
"""

import numpy as np

from lexome_server.learners.batch import Hyperparameters
from lexome_server.numerics.sparse_batch import Floats


class NdlReference:
    """The reference implementation. `cues` has the shape (cue_count,), or a column for each of several inputs."""

    def __init__(self, cue_count: int, outcome_count: int) -> None:
        self.W: Floats = np.zeros((outcome_count, cue_count))
        self.D: Floats = np.eye(outcome_count)

    def compute_activation(self, cues: Floats) -> Floats:
        return self.W @ cues  # eq. 2

    def compute_prediction(self, cues: Floats) -> Floats:
        return self.D @ self.compute_activation(cues)  # eq. 7

    def compute_scores(self, cues: Floats, score_type: str) -> Floats:
        return {"activation": self.compute_activation, "prediction": self.compute_prediction}[score_type](cues)

    def learn_event(
        self, cues: Floats, outcomes: Floats, alpha: Floats | float, hyperparameters: Hyperparameters
    ) -> None:
        """Update W and D for one event. `alpha` is one learning rate, or one for each cue."""
        beta = np.where(outcomes != 0, *hyperparameters.betas)
        target = hyperparameters.lambda_ * outcomes
        activation = self.compute_activation(cues)
        if hyperparameters.option != 1:  # eq. 10 has a frozen W
            self.W += np.outer(beta * (target - activation), alpha * cues)  # eq. 4
        if hyperparameters.option == 2:
            activation = self.compute_activation(cues)  # eq. 11; option 3, eq. 12, uses the earlier activation
        self.D += hyperparameters.eta_d * np.outer(target - self.D @ activation, activation)  # eq. 8

    def compute_solved_weights(self, cues: Floats, targets: Floats, cutoff: float) -> Floats:
        """Return D W for the least-squares D of eq. 14. `cues` and `targets` have a column for each event."""
        activations = self.W @ cues
        inverse_gram_matrix = np.linalg.pinv(activations @ activations.T, rtol=cutoff, hermitian=True)
        return targets @ activations.T @ inverse_gram_matrix @ self.W
