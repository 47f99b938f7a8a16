"""Applying the records of the event log to a state that has no readers yet."""

from contextlib import suppress

from lexome_protos.errors import DamagedError, ExhaustedError
from lexome_protos.settings import Settings
from lexome_server.learners.base import BatchTooLargeError
from lexome_server.model.memory_accounting import LOAD_TIMEOUT_SECONDS
from lexome_server.model.model_state import ModelState
from lexome_server.runtime import log_records
from lexome_server.runtime.log_records import RecordType
from lexome_server.runtime.maintenance_scheduler import materialize_weights, run_due_maintenance
from lexome_server.runtime.state_serialization import read_solved_state
from lexome_server.storage.checkpoint_file import CheckpointFile
from lexome_server.storage.event_log import LogRecord
from lexome_server.storage.filesystem import path_exists
from lexome_server.storage.history import History


def replay_record(state: ModelState, record: LogRecord, history: History) -> None:
    """Apply `record`, which belongs to `history`, and advance the state to its revision.

    Raises:
        DamagedError: The solution file that the record refers to is missing or corrupt.
        ExhaustedError: The resulting model does not fit in memory.
    """
    record_type = record.metadata[log_records.TYPE_KEY]
    if record_type == RecordType.CONFIGURE:
        state.replace_settings(Settings.from_json(record.metadata[log_records.SETTINGS_KEY]))
    elif record_type == RecordType.LEARN:
        _replay_events(state, record)
    elif record_type == RecordType.SOLVE:
        _replay_solution(state, record, history)
    producers = log_records.apply_to_producers(state.producers, record)
    if record_type == RecordType.START:
        state.start_lineage(record.metadata[log_records.LINEAGE_KEY], producers)
    state.advance_revision(record.revision)


def _replay_events(state: ModelState, record: LogRecord) -> None:
    events = log_records.decode_events(record, state.contexts)
    try:
        state.memory_accountant.reserve_for_events(events)
    except ExhaustedError:
        materialize_weights(state)
        state.memory_accountant.reserve_for_events(events, LOAD_TIMEOUT_SECONDS)
    state.add_labels(events.new_cues, events.new_outcomes)
    event_count = len(events.cues)
    start = 0
    while start < event_count:
        stop = start + state.learner.get_max_batch_size(
            event_count - start, state.hyperparameters, has_recent_queries=False
        )
        if stop > start:
            sequences = events.contexts.sequences.slice_events(start, stop) if events.contexts else None
            with suppress(BatchTooLargeError):
                cues = events.cues.slice_rows(start, stop)
                state.replay_events(cues, events.outcomes.slice_rows(start, stop), sequences)
                start = stop
        run_due_maintenance(state)
    state.finish_batch(events.contexts, record.metadata[log_records.OVERSHOOT_COUNT_KEY])
    state.merge_pending_counts()


def _replay_solution(state: ModelState, record: LogRecord, history: History) -> None:
    state.replace_solved(None)  # first, so that the two solutions are not in memory together
    path = history.get_solution_path(record.revision)
    if not path_exists(path):
        raise DamagedError(f"{history.path.name}/{path.name} is missing")
    with CheckpointFile(path) as file:
        if file.digest != record.metadata[log_records.SOLUTION_DIGEST_KEY]:
            raise DamagedError(f"{path.name} was overwritten with another checkpoint")
        state.replace_solved(read_solved_state(state, file))
