"""The invariants that must hold after a fault."""

import gc
import os
import re
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

import lexome
from storage_faults.durability import write_image
from storage_faults.session import Session
from storage_faults.snapshots import DAMAGED, EXPORT_KEY, get_event_count, is_match, observe_export, observe_models

_MODEL_NAMES = {"main", "new"}
_MISLEADING_ERRORS = (lexome.DamagedError, lexome.NotFoundError, lexome.AlreadyExistsError, lexome.InvalidInputError)
_CORRUPTION_CLAIM = re.compile("damaged|corrupt|malformed")


@dataclass
class Verdict:
    failures: list = field(default_factory=list)
    lost_event_count: int = 0
    doubled_event_count: int = 0

    def merge(self, other):
        """Add the verdict of another check of the same case, without counting an event twice."""
        self.failures += other.failures
        self.lost_event_count = max(self.lost_event_count, other.lost_event_count)
        self.doubled_event_count = max(self.doubled_event_count, other.doubled_event_count)


class Verifier:
    """Checks one case of `operation`, and collects each violation in `verdict`."""

    def __init__(self, operation, root):
        self.verdict = Verdict()
        self.final_state = operation.apply_changes(operation.changes)
        self._operation = operation
        self._is_deletion = None in operation.changes.values()
        self._root = root
        self._step_name = ""
        self._initial_open_files = _list_open_files(root)  # leaked by earlier cases

    @contextmanager
    def run_step(self, name):
        """Name the failures inside the context, and count an exception as one."""
        self._step_name = name
        try:
            yield
        except Exception as error:
            self._add_failure(f"raised {error!r}")

    def get_allowed_states(self, is_acknowledged):
        operation = self._operation
        other_changes = () if is_acknowledged else ({}, *operation.partial_changes)
        return [self.final_state, *map(operation.apply_changes, other_changes)]

    def check_error(self, error):
        """The client must get a Lexome error that reports neither corruption nor an invalid request."""
        if isinstance(error, OSError) and not self._operation.is_client_call:
            return
        is_client_side = isinstance(error, lexome.InvalidInputError) and EXPORT_KEY in str(error)
        if not isinstance(error, lexome.LexomeError):
            self._add_failure(f"not a Lexome error: {error!r}")
        elif (isinstance(error, _MISLEADING_ERRORS) and not is_client_side) or _CORRUPTION_CLAIM.search(str(error)):
            self._add_failure(f"misleading error: {error!r}")

    def check_query_result(self, observed):
        """A query that succeeds during a fault must be correct."""
        self._report_mismatches(observed, [self._operation.apply_changes({EXPORT_KEY: None})])

    def check_state(self, session, allowed_states, should_restore=False):
        """The server's models, checkpoints and export must equal one of `allowed_states`."""
        observed = observe_models(session.get_client(), should_restore)
        if session.export_path.exists():
            observed[EXPORT_KEY] = observe_export(session.export_path.read_bytes())
        if self._report_mismatches(observed, allowed_states):
            self._count_events(observed, allowed_states)
        preserved = self._operation.preserved
        if preserved and not any(is_match(preserved, observation) for observation in observed.values()):
            self._add_failure(f"the replaced state cannot be restored: {observed}")
        for path in session.data_directory.rglob("damaged-*"):
            if not fnmatch(path.name, f"damaged-*{self._operation.damaged_pattern or '/'}"):
                self._add_failure(f"a valid file was renamed {path.name}")

    def retry_operation(self, session):
        """Repeat the operation with the same request id. A deletion has none, so it may find nothing to delete."""
        with suppress(*([lexome.NotFoundError] if self._is_deletion else [])):
            self._operation.run(session)

    def retry_and_learn(self, session, is_acknowledged):
        """Retry the operation, learn one more event per model, and return the states allowed after a power loss."""
        self.retry_operation(session)
        state = dict(self.final_state)
        for name in state.keys() & _MODEL_NAMES:
            session.get_client().model(name).learn(state[name].get_next_events(1))
            state[name] = state[name].add_events(1)
        # The NotFoundError of a retried deletion is not an acknowledgement.
        return [state, self._operation.initial_state | state] if self._is_deletion and not is_acknowledged else [state]

    def check_reopened(self, image, allowed_states, should_retry):
        """Start a server on `image`, check its state before and after a retry, and restore each checkpoint."""
        write_image(image, self._root)
        with Session(self._root, self._operation.disk_budget) as session:
            self.check_state(session, allowed_states, should_restore=not should_retry)
            if should_retry:
                self.retry_operation(session)
                self.check_state(session, [self.final_state], should_restore=True)

    def check_descriptors(self):
        """A stopped server must have closed all of its files."""
        if _list_open_files(self._root) - self._initial_open_files:
            gc.collect()  # an exception's traceback may be the last reference to a file
            if leaked_files := _list_open_files(self._root) - self._initial_open_files:
                self._add_failure(f"descriptors leaked: {sorted(Path(path).name for _, path in leaked_files)}")

    def _report_mismatches(self, observed, allowed_states):
        mismatches = min((self._find_mismatches(state, observed) for state in allowed_states), key=len)
        for mismatch in mismatches:
            self._add_failure(mismatch)
        return bool(mismatches)

    def _find_mismatches(self, expected, observed):
        mismatches = []
        for key in sorted(expected.keys() | observed.keys()):
            is_named = key in self._operation.initial_state or key in self._operation.changes
            # The server chooses the name of the checkpoint that keeps a replaced state.
            snapshot = expected.get(key) if is_named or "/" not in key else self._operation.preserved
            if not is_match(snapshot, observed.get(key)):
                description = snapshot if snapshot in (None, DAMAGED) else f"{snapshot.event_count} events"
                mismatches.append(f"{key}: expected {description}, observed {observed.get(key)}")
        return mismatches

    def _count_events(self, observed, allowed_states):
        """A model that is missing or cannot be loaded has lost all of its events."""
        lost_count = 0
        doubled_count = 0
        for name in _MODEL_NAMES:
            actual_count = get_event_count(observed, name)
            allowed_counts = [get_event_count(state, name) for state in allowed_states]
            initial_count = get_event_count(self._operation.initial_state, name)
            lost_count += max(0, min(allowed_counts) - actual_count)
            doubled_count += max(0, actual_count - max(initial_count, *allowed_counts))
        self.verdict.merge(Verdict([], lost_count, doubled_count))

    def _add_failure(self, message):
        self.verdict.failures.append(f"{self._step_name}: {message}".replace(f"{self._root}/", ""))


def _list_open_files(root):
    """Return the descriptor and the path of each file under `root` that this process has open."""
    open_files = set()
    for entry in os.scandir("/proc/self/fd"):
        with suppress(FileNotFoundError):  # closed meanwhile
            open_files.add((entry.name, os.readlink(entry)))  # noqa: PTH115
    return {(descriptor, path) for descriptor, path in open_files if path.startswith(str(root))}
