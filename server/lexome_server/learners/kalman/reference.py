"""The Kalman rule for D in its textbook form: with the full covariance, and one event at a time.

`learner.py` regroups the same arithmetic, and the tests compare it with this version. Vectors are columns.
"""

from dataclasses import replace

import numpy as np

from lexome_server.learners.batch import Hyperparameters
from lexome_server.learners.ndl.reference import NdlReference
from lexome_server.numerics.sparse_batch import Floats


class KalmanReference(NdlReference):
    def __init__(self, cue_count: int, outcome_count: int) -> None:
        super().__init__(cue_count, outcome_count)
        self.P: Floats = np.eye(outcome_count)  # the covariance in units of eta_d, which may change

    def learn_event(
        self, cues: Floats, outcomes: Floats, alpha: Floats | float, hyperparameters: Hyperparameters
    ) -> None:
        eta_d = hyperparameters.eta_d
        activation = self.compute_activation(cues)
        super().learn_event(cues, outcomes, alpha, replace(hyperparameters, eta_d=0))
        if hyperparameters.option == 2:
            activation = self.compute_activation(cues)
        gain = eta_d * self.P @ activation / (1 + eta_d * activation @ self.P @ activation)
        self.D += np.outer(hyperparameters.lambda_ * outcomes - self.D @ activation, gain)
        self.P -= np.outer(gain, activation @ self.P)
