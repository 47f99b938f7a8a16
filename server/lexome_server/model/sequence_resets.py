"""The kernel that determines where a recurrent model's context is reset."""

import numpy as np
from numpy.typing import NDArray

from lexome_server.numerics.jit import kernel
from lexome_server.numerics.sparse_batch import Indices


@kernel
def advance_sequences(
    sequence_indices: Indices, requested_resets: NDArray[np.bool], steps_since_reset: Indices, window: int
) -> NDArray[np.bool]:
    """Advance `steps_since_reset` in place over a batch, and return which events start from the initial context.

    Args:
        sequence_indices: Shape (event_count,). Each event's index in `steps_since_reset`.
        requested_resets: Shape (event_count,). Whether the event has the flag `reset`.
        steps_since_reset: Shape (sequence_count,). 0 for a sequence that has no context yet.
        window: The number of events after which a context is reset, or 0 for no limit.
    """
    reset_mask = np.empty(len(sequence_indices), np.bool_)
    for event_index, sequence_index in enumerate(sequence_indices):
        step_count = steps_since_reset[sequence_index]
        reset_mask[event_index] = requested_resets[event_index] or step_count == 0 or 0 < window <= step_count
        steps_since_reset[sequence_index] = 1 if reset_mask[event_index] else step_count + 1
    return reset_mask
