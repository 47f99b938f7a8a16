"""The hidden state that a recurrent model stores for each sequence between its events."""

import secrets
from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash

from lexome_protos.errors import ExhaustedError
from lexome_protos.limits import MAX_CONTEXT_BYTES, MAX_DEFAULT_SEQUENCE_COUNT
from lexome_server.learners.base import ArraySpec, StateArrays, validate_state_arrays
from lexome_server.learners.batch import SequenceBatch
from lexome_server.model.labeled_batch import SequenceIds
from lexome_server.model.sequence_resets import advance_sequences
from lexome_server.numerics.sparse_batch import Floats, Indices

_DEFAULT_KEY_PREFIX = "\0"  # cannot occur in a sequence name
_CONTEXT_OVERHEAD_BYTES = 500

# The names of the arrays in a checkpoint.
_CONTEXTS_ARRAY = "contexts"
_STEP_COUNTS_ARRAY = "context_ages"

# Maps a key to the steps since the last reset and the context, least recently used first.
_ContextTable = OrderedDict[str, tuple[int, Floats]]


class DefaultSequenceKey(NamedTuple):
    """Identifies a call's default sequence, which consists of its events without a sequence name."""

    key: str = _DEFAULT_KEY_PREFIX
    is_new_call: bool = False  # the call has learned no event yet, so a context under `key` is an earlier call's

    @classmethod
    def from_producer(cls, producer: str) -> "DefaultSequenceKey":
        """Return the key for `producer`, which makes one call at a time, or a random key if it is empty.

        The producer id is hashed, because the key is stored in checkpoints that users share.
        """
        suffix = xxhash.xxh3_128_hexdigest(producer.encode()) if producer else secrets.token_hex(16)
        return cls(_DEFAULT_KEY_PREFIX + suffix)


@dataclass(frozen=True)
class StagedContexts:
    """A batch's sequences, with copies of their contexts that the learner updates."""

    keys: list[str]
    steps_since_reset: Indices  # shape (len(keys),), after the batch; 0 if the sequence has no context
    sequences: SequenceBatch


class SequenceContexts:
    """The contexts of a model's sequences. A model without recurrence has a `unit_count` of 0, and stores none."""

    def __init__(self, unit_count: int, dtype: str) -> None:
        self.unit_count = unit_count
        self.dtype = dtype
        # A named sequence can continue at any time, so it is never evicted. A default sequence ends with its call,
        # but the server cannot know whether a call will be retried, so those are evicted in LRU order.
        self._named_contexts: _ContextTable = OrderedDict()
        self._default_contexts: _ContextTable = OrderedDict()

    def stage_contexts(
        self, sequence_ids: SequenceIds, window: int, default_sequence: DefaultSequenceKey
    ) -> StagedContexts | None:
        """Return the contexts for a batch, or None without recurrence. Nothing changes until `commit_contexts`.

        Args:
            sequence_ids: Each event's sequence.
            window: The number of events after which a context is reset, or 0 for no limit.
            default_sequence: The sequence of the events without a sequence name.

        Raises:
            ExhaustedError: The named sequences' contexts would exceed MAX_CONTEXT_BYTES.
        """
        if not self.unit_count:
            return None
        name_indices, sequence_indices = np.unique(sequence_ids.name_indices, return_inverse=True)
        keys = [sequence_ids.names[index] or default_sequence.key for index in name_indices.tolist()]
        if default_sequence.is_new_call and default_sequence.key not in keys:
            keys.append(default_sequence.key)
        self._check_capacity(keys)
        steps_since_reset, contexts = self.get_contexts(keys)
        if default_sequence.is_new_call:
            steps_since_reset[keys.index(default_sequence.key)] = 0
        reset_mask = advance_sequences(sequence_indices, sequence_ids.reset_mask, steps_since_reset, window)
        return StagedContexts(keys, steps_since_reset, SequenceBatch(sequence_indices, reset_mask, contexts))

    def commit_contexts(self, staged_contexts: StagedContexts | None) -> None:
        """Store the contexts after the learner has processed their batch."""
        if staged_contexts:
            self._store(staged_contexts.keys, staged_contexts.steps_since_reset, staged_contexts.sequences.contexts)

    def get_contexts(self, keys: list[str]) -> tuple[Indices, Floats]:
        """Return the steps since the last reset, shape (len(keys),), and the contexts, shape (len(keys), unit_count).

        Both are 0 for an unknown key.
        """
        steps_since_reset = np.zeros(len(keys), np.int64)
        contexts = np.zeros((len(keys), self.unit_count), self.dtype)
        for index, key in enumerate(keys):
            entry = self._get_table(key).get(key)
            if entry:
                steps_since_reset[index], contexts[index] = entry
        return steps_since_reset, contexts

    def get_memory_bytes(self, context_count: int | None = None) -> int:
        """Return the memory of `context_count` contexts, or by default of the stored ones."""
        if context_count is None:
            context_count = len(self._named_contexts) + len(self._default_contexts)
        return context_count * (_CONTEXT_OVERHEAD_BYTES + self.unit_count * np.dtype(self.dtype).itemsize)

    def get_state_arrays(self) -> tuple[list[str], StateArrays]:
        """Return the keys and the arrays that a checkpoint stores."""
        keys = [*self._named_contexts, *self._default_contexts]
        if not keys:
            return keys, {}
        steps_since_reset, contexts = self.get_contexts(keys)
        return keys, {_CONTEXTS_ARRAY: contexts, _STEP_COUNTS_ARRAY: steps_since_reset}

    def load_state_arrays(self, keys: list[str], arrays: StateArrays) -> StateArrays:
        """Load the contexts from a checkpoint's `arrays`, and return the remaining arrays, which are the learner's.

        Raises:
            ValueError: The keys or the context arrays are invalid.
        """
        if not keys:
            return dict(arrays)
        specs = {
            _CONTEXTS_ARRAY: ArraySpec((len(keys), self.unit_count), self.dtype),
            _STEP_COUNTS_ARRAY: ArraySpec((len(keys),), np.int64),
        }
        validate_state_arrays({name: array for name, array in arrays.items() if name in specs}, specs)
        contexts = arrays[_CONTEXTS_ARRAY]
        steps_since_reset = arrays[_STEP_COUNTS_ARRAY]
        if not all(type(key) is str for key in keys):
            raise ValueError("its sequence keys must be strings")
        if steps_since_reset.min() <= 0:
            raise ValueError(f"array {_STEP_COUNTS_ARRAY!r} must be positive, got {steps_since_reset.min()}")
        if not ((contexts >= 0) & (contexts <= 1)).all():
            raise ValueError(f"array {_CONTEXTS_ARRAY!r} must be in [0, 1], got {contexts.min()} to {contexts.max()}")
        self._store(keys, steps_since_reset, contexts)
        return {name: array for name, array in arrays.items() if name not in specs}

    def _check_capacity(self, keys: list[str]) -> None:
        max_count = MAX_CONTEXT_BYTES // self.get_memory_bytes(1)
        available_count = max(0, max_count - len(self._named_contexts))
        if len(keys) <= available_count:
            return
        new_count = sum(not (key.startswith(_DEFAULT_KEY_PREFIX) or key in self._named_contexts) for key in keys)
        if new_count > available_count:
            raise ExhaustedError(
                f"the model can store the contexts of at most {max_count:,} named sequences. "
                "Reuse sequence names, and start each new sequence with `reset`"
            )

    def _store(self, keys: list[str], steps_since_reset: Indices, contexts: Floats) -> None:
        for key, step_count, context in zip(keys, steps_since_reset.tolist(), contexts, strict=True):
            table = self._get_table(key)
            table.pop(key, None)
            if step_count:
                table[key] = (step_count, context.copy())
            if len(self._default_contexts) > MAX_DEFAULT_SEQUENCE_COUNT:
                self._default_contexts.popitem(last=False)

    def _get_table(self, key: str) -> _ContextTable:
        return self._default_contexts if key.startswith(_DEFAULT_KEY_PREFIX) else self._named_contexts
