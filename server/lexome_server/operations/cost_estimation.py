"""An estimate of the memory, disk space and time that learning a stream of events will take."""

import numpy as np

from lexome_protos.results import Estimate
from lexome_protos.settings import Settings
from lexome_server.learners.ndl.cost_model import StreamTotals, estimate_learning_time
from lexome_server.learners.spec import Capability
from lexome_server.model.learner_registry import require_capability
from lexome_server.model.memory_accounting import MODEL_OVERHEAD_BYTES
from lexome_server.registry.model_registry import ModelRegistry
from lexome_server.runtime.checkpoint_manager import LARGE_LOG_BYTES

_LABEL_MEMORY_BYTES = 160  # a label takes a third of this in a file
_LOG_BYTES_PER_CUE_OCCURRENCE = 5
_MAX_SNAPSHOT_COUNT = 3  # the latest, its fallback, and one being written
_SNAPSHOT_TIME_FACTOR = 1.07  # for the time that automatic snapshots add


def estimate_learning_cost(registry: ModelRegistry, settings: Settings, points: list[StreamTotals]) -> Estimate:
    """Estimate the cost for a new model with `settings` on this server.

    Args:
        registry: Provides the backend, the memory budget and the disk.
        settings: The model's settings.
        points: Cumulative totals at increasing positions in the stream. The last one covers the whole stream.

    Raises:
        InvalidInputError: There is no cost model for this kind of model.
    """
    require_capability(settings, Capability.COST_ESTIMATE, "an estimate")
    totals = points[-1]
    cue_count = totals.cue_count
    outcome_count = totals.outcome_count
    tuning = registry.backend.tuning
    with_d = settings.eta_d > 0
    element_bytes = np.dtype(settings.dtype).itemsize
    learning = estimate_learning_time(points, settings.dtype, with_d, tuning)
    label_bytes = _LABEL_MEMORY_BYTES * (cue_count + outcome_count)
    element_count = tuning.count_elements(cue_count, outcome_count, with_d, learning.builds_v)
    saved_element_count = outcome_count * (cue_count * (1 + learning.builds_v) + outcome_count * with_d)
    checkpoint_bytes = label_bytes // 3 + element_bytes * saved_element_count
    # The log reaches back to the oldest snapshot.
    log_bytes = min(_LOG_BYTES_PER_CUE_OCCURRENCE * totals.cue_occurrence_count, _MAX_SNAPSHOT_COUNT * LARGE_LOG_BYTES)
    return Estimate(
        events=totals.event_count,
        cue_count=cue_count,
        outcome_count=outcome_count,
        memory=MODEL_OVERHEAD_BYTES + label_bytes + element_bytes * element_count,
        memory_budget=registry.budget.total_bytes,
        checkpoint_size=checkpoint_bytes,
        disk=_MAX_SNAPSHOT_COUNT * checkpoint_bytes + log_bytes,
        disk_free=registry.disk.get_free_bytes(),
        seconds=learning.seconds * _SNAPSHOT_TIME_FACTOR,
    )
