"""The divergence criterion that the error-correcting learners share.

An update overshoots if rate × ‖input‖² > 2, and learning cannot diverge without overshoots. An overshooting event is
still learned, unless one of its own scores after the update would exceed ten times the largest target so far.
"""

import math
from dataclasses import dataclass

MAX_STABLE_EFFECTIVE_RATE = 2  # of rate × ‖input‖²
MAX_SCORE_TO_TARGET_RATIO = 10


@dataclass
class LearnerDivergenceError(Exception):
    """An event would make the weights diverge. A `stable_*` field is set if that hyperparameter is too high."""

    event_index: int  # in the batch
    subject: str  # the name of the diverging weights in the error message
    peak_score: float
    stable_eta: float | None = None
    stable_eta_d: float | None = None
    stable_momentum: float | None = None


def compute_stable_rate(squared_norm: float) -> float:
    """Return 1 / squared_norm, rounded down to one significant digit, or 0 if that is not positive and finite."""
    if not 0 < squared_norm < math.inf:
        return 0
    power_of_ten = 10.0 ** math.floor(-math.log10(squared_norm))
    return float(f"{max(1, math.floor(1 / squared_norm / power_of_ten)) * power_of_ten:.0e}")
