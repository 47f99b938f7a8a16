"""Estimates of a model's memory, and the reservation of that memory before it is allocated."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Protocol

from lexome_protos.errors import ExhaustedError
from lexome_protos.settings import Settings
from lexome_server.model.vocabulary import estimate_label_bytes
from lexome_server.numerics.sparse_batch import SparseBatch

if TYPE_CHECKING:
    from lexome_server.model.model_state import EncodedEvents, ModelState

MODEL_OVERHEAD_BYTES = 2 * 2**20  # a loaded model's thread, event log and small tables
LOAD_TIMEOUT_SECONDS = 30  # how long loading waits for other models to release memory

_PRODUCER_BYTES_IN_OVERHEAD = 2**18
_SETTINGS_ENTRY_BYTES = 120  # a hash table entry and its value, excluding the label


class ReservationResizer(Protocol):
    def __call__(self, size_bytes: int, timeout_seconds: float = 0) -> None:
        """Resize a memory reservation to `size_bytes` in total. This may save and evict other models.

        Raises:
            ExhaustedError: The memory is not available within `timeout_seconds`.
        """


class MemoryAccountant:
    """Estimates the memory of one ModelState, and keeps its reservation at least that large.

    The `reserve_*` methods are for the writer thread. They raise ExhaustedError, and may save and evict other models.
    """

    def __init__(self, state: ModelState, settings: Settings, resize_reservation: ReservationResizer) -> None:
        self._state = state
        self._resize_reservation = resize_reservation
        self._settings_bytes = _estimate_settings_bytes(settings)  # cached, since it takes a pass over the labels

    def get_total_bytes(self) -> int:
        """Return an upper bound on the model's current memory."""
        return self._get_non_learner_bytes() + self._state.learner.estimate_memory_bytes()

    def record_settings(self, settings: Settings) -> None:
        """Account for `settings` in place of the previous ones."""
        self._settings_bytes = _estimate_settings_bytes(settings)

    def reserve_for_settings(self, settings: Settings) -> None:
        """Reserve the memory that the model needs once `settings` replace the current ones."""
        additional_bytes = _estimate_settings_bytes(settings) - self._settings_bytes
        if additional_bytes > 0:
            self.reserve_additional(additional_bytes)

    def reserve_additional(self, size_bytes: int, timeout_seconds: float = 0) -> None:
        """Reserve the model's current memory plus `size_bytes`."""
        self._resize_reservation(self.get_total_bytes() + size_bytes, timeout_seconds)

    def reserve_for_events(self, events: EncodedEvents, timeout_seconds: float = 0) -> None:
        """Reserve the memory that the model needs while and after it learns `events`."""
        state = self._state
        cue_count = len(state.cues) + len(events.new_cues)
        outcome_count = len(state.outcomes) + len(events.new_outcomes)
        size_bytes = (
            self._get_table_bytes()
            + self._get_cooccurrence_bytes(cue_count, outcome_count, (events.cues, events.outcomes))
            + estimate_label_bytes(events.new_cues + events.new_outcomes)
            + state.contexts.get_memory_bytes(len(events.contexts.keys) if events.contexts else 0)
            + state.learner.estimate_memory_bytes(cue_count, outcome_count, state.hyperparameters)
        )
        self._resize_reservation(size_bytes, timeout_seconds)

    def reserve_for_arrays(self, array_bytes: int, timeout_seconds: float = 0) -> None:
        """Reserve the model's current memory, with `array_bytes` in place of the learner's."""
        self._resize_reservation(self._get_non_learner_bytes() + array_bytes, timeout_seconds)

    def try_reserve_for_learner(self, learner_bytes: int) -> bool:
        """Call `reserve_for_arrays` without waiting, and return whether it succeeded."""
        try:
            self.reserve_for_arrays(learner_bytes)
        except ExhaustedError:
            return False
        return True

    def _get_non_learner_bytes(self) -> int:
        return self._get_table_bytes() + self._get_cooccurrence_bytes(len(self._state.cues), len(self._state.outcomes))

    def _get_table_bytes(self) -> int:
        """Return the bytes of everything except the learner and the co-occurrence counts."""
        state = self._state
        label_bytes = state.cues.memory_bytes + state.outcomes.memory_bytes + self._settings_bytes
        producer_bytes = max(0, state.producers.memory_bytes - _PRODUCER_BYTES_IN_OVERHEAD)
        solved_bytes = state.solved.get_memory_bytes() if state.solved else 0
        return MODEL_OVERHEAD_BYTES + label_bytes + producer_bytes + state.contexts.get_memory_bytes() + solved_bytes

    def _get_cooccurrence_bytes(
        self, cue_count: int, outcome_count: int, new_events: tuple[SparseBatch, SparseBatch] | None = None
    ) -> int:
        counts = self._state.counts
        return counts.estimate_memory_bytes(cue_count, outcome_count, new_events) if counts else 0


def _estimate_settings_bytes(settings: Settings) -> int:
    labels = [*settings.cue_alphas, *(settings.outcomes or ())]
    return sum(map(sys.getsizeof, labels)) + _SETTINGS_ENTRY_BYTES * len(labels)
