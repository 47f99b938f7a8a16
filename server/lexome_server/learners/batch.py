"""The inputs of learning: a batch of events as arrays, and the hyperparameters."""

from dataclasses import dataclass

from lexome_server.numerics.sparse_batch import Floats, Indices, Mask, SparseBatch


@dataclass(frozen=True, slots=True)
class SequenceBatch:
    """The sequence of each event, for a recurrent learner. Processing the events updates `contexts` in place."""

    sequence_indices: Indices  # (event_count,): each event's row of `contexts`
    reset_mask: Mask  # (event_count,): whether the context is reset before the event
    contexts: Floats  # (sequence_count, context_size)

    def slice_events(self, start: int, stop: int) -> "SequenceBatch":
        """Return the events `start:stop`. The result shares `contexts` with this batch."""
        return SequenceBatch(self.sequence_indices[start:stop], self.reset_mask[start:stop], self.contexts)


@dataclass(frozen=True, slots=True)
class EventBatch:
    """Events to learn. `cues` and `outcomes` have a row for each event."""

    cues: SparseBatch
    outcomes: SparseBatch
    alphas: Floats  # the learning rate of each of `cues.column_ids`
    sequences: SequenceBatch | None = None  # if None, every event starts from the initial context


@dataclass(frozen=True, slots=True)
class Hyperparameters:
    """The settings of a learning rule that may change between batches."""

    betas: tuple[float, float] = (1.0, 1.0)  # the factors on the learning rate for present and for absent outcomes
    lambda_: float = 1.0  # the target of a present outcome
    eta_d: float = 0.0  # the learning rate of D
    option: int = 2  # D learns from a frozen W (1), or after (2) or before (3) each event's update of W
    eta: float = 0  # the learning rate of a learner that ignores `EventBatch.alphas`
    momentum: float = 0
    decay: float = 0
