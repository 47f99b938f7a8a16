"""Conversion between a ModelState and the contents of a checkpoint file."""

from pathlib import Path

import numpy as np

from lexome_protos.settings import Settings
from lexome_server.model.cooccurrence_counts import CooccurrenceCounts
from lexome_server.model.learner_registry import get_learner_spec
from lexome_server.model.memory_accounting import LOAD_TIMEOUT_SECONDS
from lexome_server.model.model_state import ModelCounters, ModelState
from lexome_server.model.producer_table import ProducerTable
from lexome_server.runtime.maintenance_scheduler import flush_pending_updates
from lexome_server.storage import checkpoint_file
from lexome_server.storage.checkpoint_contents import BlockReader, CheckpointContents, CheckpointMetadata
from lexome_server.storage.checkpoint_file import CheckpointFile


def write_empty_checkpoint(settings: Settings, path: Path) -> None:
    """Write the checkpoint of a model that has learned nothing."""
    contents = CheckpointContents(
        metadata=CheckpointMetadata(settings),
        cues=[],
        outcomes=get_learner_spec(settings).get_fixed_outcomes(settings),
        cue_frequencies=np.zeros(0, np.int64),
        matrices=["W"],
    )
    checkpoint_file.write_checkpoint(path, (contents, lambda *_: np.zeros((0, 0))))


def build_checkpoint_sections(state: ModelState) -> list[tuple[CheckpointContents, BlockReader]]:
    """Complete all deferred work, and return the sections for `write_checkpoint`: the model and its solved scores.

    The sections refer to the state's arrays, so call this on the writer thread and write them before the next change.
    """
    flush_pending_updates(state)
    sequence_keys, context_arrays = state.contexts.get_state_arrays()
    metadata = CheckpointMetadata(
        settings=state.settings,
        events_seen=state.events_seen,
        revision=state.revision,
        overshoots=state.overshoots,
        largest_outcome_set=state.largest_outcome_set,
        largest_target=state.learner.largest_target,
        lineage=state.lineage,
        producers=state.producers.to_json(),
        sequences=sequence_keys,
    )
    contents = CheckpointContents(
        metadata=metadata,
        cues=state.cues.labels,
        outcomes=state.outcomes.labels,
        cue_frequencies=state.cue_frequencies,
        matrices=state.learner.get_matrix_names(),
        counts=state.counts.to_arrays(len(state.cues), len(state.outcomes)) if state.counts else [],
        arrays=state.learner.get_state_arrays() | context_arrays,
    )
    solved_sections = build_checkpoint_sections(state.solved) if state.solved else []
    return [(contents, state.read_outcome_block), *solved_sections]


def load_checkpoint(state: ModelState, file: CheckpointFile) -> None:
    """Fill `state`, which is empty and has the file's settings, from `file`. This verifies the file's digest.

    Raises:
        DamagedError: The file is corrupt, or its arrays are invalid for its kind of model.
        ExhaustedError: The model does not fit in memory.
    """
    metadata = file.metadata
    counters = ModelCounters(
        events_seen=metadata.events_seen,
        revision=metadata.revision,
        overshoots=metadata.overshoots,
        largest_outcome_set=metadata.largest_outcome_set,
    )
    state.load_counters(counters)
    state.start_lineage(metadata.lineage, ProducerTable(metadata.producers))
    contents = file.read_contents()
    state.load_labels(contents.cues, contents.outcomes, contents.cue_frequencies)
    try:
        _load_arrays(state, file, contents)
    except ValueError as error:
        raise file.build_corruption_error(error) from error
    if contents.counts:
        state.load_counts(CooccurrenceCounts.from_arrays(contents.counts, len(state.cues), len(state.outcomes)))
    solved_section = file.open_solved_section()
    if solved_section:
        state.replace_solved(read_solved_state(state, solved_section))


def read_solved_state(state: ModelState, file: CheckpointFile) -> ModelState:
    """Load `file` as an argument for `state.replace_solved`. It raises as `load_checkpoint` does."""
    solved_state = state.create_solved_state(file.metadata.settings)
    load_checkpoint(solved_state, file)
    return solved_state


def _load_arrays(state: ModelState, file: CheckpointFile, contents: CheckpointContents) -> None:
    """Load the contexts, and reserve memory for the learner and load it. Raises ValueError for invalid arrays."""
    cue_count = len(state.cues)
    outcome_count = len(state.outcomes)
    learner_arrays = state.contexts.load_state_arrays(file.metadata.sequences, contents.arrays)
    # The file's arrays and the model's copies of them are in memory at the same time.
    learner_bytes = max(
        state.learner.estimate_memory_bytes(cue_count, outcome_count, matrix_names=contents.matrices),
        2 * sum(array.nbytes for array in learner_arrays.values()),
    )
    count_bytes = 2 * sum(array.nbytes for array in contents.counts)
    state.memory_accountant.reserve_for_arrays(learner_bytes + count_bytes, LOAD_TIMEOUT_SECONDS)
    state.learner.load_matrices(
        cue_count, outcome_count, contents.matrices, file.metadata.largest_target, file.iter_blocks(contents)
    )
    state.learner.load_state_arrays(learner_arrays)
