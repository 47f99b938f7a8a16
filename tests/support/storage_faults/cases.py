"""Enumerating and running the cases: an operation, a fault, and the index of the file operation at which it occurs."""

import errno
import random
import re
from dataclasses import dataclass
from fnmatch import fnmatch
from itertools import groupby

from storage_faults.durability import (
    STATE_CHANGING_CALLS,
    SimulatedFileSystem,
    compute_image_key,
    find_differences,
    write_image,
)
from storage_faults.operations import OPERATIONS, build_initial_images
from storage_faults.session import Session
from storage_faults.shim import CALLS_BY_ERRNO, Call
from storage_faults.verification import Verifier

# name: (errno, whether it persists until the operation ends)
ERROR_FAULTS = {
    errno.errorcode[error_number] + suffix: (error_number, bool(suffix))
    for error_number in CALLS_BY_ERRNO
    for suffix in ("", "-persistent")
}
# name: the probability that an unsynced change is retained
CRASH_FAULTS = {"power-loss": 0, "power-loss-partial": 0.5, "kill": 1}
FAULTS = [*ERROR_FAULTS, *CRASH_FAULTS]

_ACKNOWLEDGEMENT = "the acknowledgement"
_RANDOM_NAME = re.compile(r"[0-9a-f]{12,}|#[0-9]+")


@dataclass(frozen=True)
class Case:
    operation: str
    fault: str
    index: int
    seed: int = 0  # selects the unsynced changes that a partial power loss retains
    ignored_sync_pattern: str = ""  # in a crash, syncs of matching paths count as omitted: a test of the harness


class CaseRunner:
    def __init__(self, shim):
        self._shim = shim
        self._initial_images = build_initial_images(shim)
        self._traces = {}
        self._verdicts_by_image = {}
        self._retried_sequences = set()

    def list_calls(self, operation_name, fault):
        """Describe the call at each index. A crash has one more index than there are calls, after the last one."""
        records, start = self._get_trace(operation_name)
        calls = CALLS_BY_ERRNO[ERROR_FAULTS[fault][0]] if fault in ERROR_FAULTS else STATE_CHANGING_CALLS
        descriptions = [str(record) for record in records[start:] if record.call in calls]
        return descriptions if fault in ERROR_FAULTS else [*descriptions, _ACKNOWLEDGEMENT]

    def run_case(self, case):
        """Return a description of the call at which the fault occurred (None if it did not), and a Verdict."""
        return self._run_error_case(case) if case.fault in ERROR_FAULTS else self._run_crash_case(case)

    def _get_trace(self, operation_name):
        """Return the records of a run without faults, and the index of the first one after the preparation."""
        if operation_name not in self._traces:
            operation = OPERATIONS[operation_name]
            with self._open_session(operation) as session:
                operation.prepare(session)
                start = len(self._shim.read_trace())
                operation.run(session)
                self._traces[operation_name] = self._shim.read_trace(), start
            image = self._build_image(operation, self._shim.read_trace(), lambda: True)
            if paths := find_differences(image, self._shim.root):
                raise RuntimeError(f"{operation_name} changed {paths} with a call that the shim does not intercept")
        return self._traces[operation_name]

    def _open_session(self, operation):
        write_image(self._initial_images[operation.initial_image], self._shim.root)
        self._shim.clear_trace()
        return Session(self._shim.root, operation.disk_budget)

    def _build_image(self, operation, records, should_retain, ignored_sync_pattern=""):
        def is_ignored(record):
            return record.call == Call.SYNC and fnmatch(f"/{record.path}", ignored_sync_pattern)

        records = [record for record in records if not is_ignored(record)]
        return SimulatedFileSystem(self._initial_images[operation.initial_image], records).build_image(should_retain)

    def _run_crash_case(self, case):
        operation = OPERATIONS[case.operation]
        records, start = self._get_trace(case.operation)
        crash_points = [index for index in range(start, len(records)) if records[index].call in STATE_CHANGING_CALLS]
        is_acknowledged = case.index == len(crash_points)
        end = len(records) if is_acknowledged else crash_points[case.index]
        generator = random.Random(str(case))
        image = self._build_image(
            operation, records[:end], lambda: generator.random() < CRASH_FAULTS[case.fault], case.ignored_sync_pattern
        )
        call = _ACKNOWLEDGEMENT if is_acknowledged else str(records[end])
        return call, self._verify_image(case.operation, image, is_acknowledged)

    def _verify_image(self, operation_name, image, is_acknowledged):
        """Reopen `image` and retry the operation. Many faults leave equivalent images, which share one verdict."""
        key = operation_name, is_acknowledged, compute_image_key(image)
        if key not in self._verdicts_by_image:
            verifier = Verifier(OPERATIONS[operation_name], self._shim.root)
            with verifier.run_step("after reopening"):
                verifier.check_reopened(image, verifier.get_allowed_states(is_acknowledged), should_retry=True)
            self._verdicts_by_image[key] = verifier.verdict
        return self._verdicts_by_image[key]

    def _run_error_case(self, case):
        """Inject the error, and check the running server and a reopened one.

        The first case of each call sequence also retries on the running server, learns more, and loses power.
        """
        operation = OPERATIONS[case.operation]
        verifier = Verifier(operation, self._shim.root)
        final_states = None
        with self._open_session(operation) as session:
            operation.prepare(session)
            is_acknowledged = self._run_with_error(case, session, verifier)
            fault_records = self._shim.read_trace()
            sequence_key = case.operation, is_acknowledged, _summarize_calls(fault_records)
            with verifier.run_step("on the same server"):
                verifier.check_state(session, verifier.get_allowed_states(is_acknowledged))
                if sequence_key not in self._retried_sequences:
                    self._retried_sequences.add(sequence_key)
                    final_states = verifier.retry_and_learn(session, is_acknowledged)
                    final_records = self._shim.read_trace()
        with verifier.run_step("after stopping"):
            verifier.check_descriptors()
        if final_states is not None:
            with verifier.run_step("after a retry and a power loss"):
                image = self._build_image(operation, final_records, lambda: False)
                verifier.check_reopened(image, final_states, should_retry=False)
        # An acknowledged change must survive a power loss. A failed one leaves the most partial changes after a kill.
        image = self._build_image(operation, fault_records, lambda: not is_acknowledged)
        verifier.verdict.merge(self._verify_image(case.operation, image, is_acknowledged))
        return next((str(record) for record in fault_records if record.is_injected), None), verifier.verdict

    def _run_with_error(self, case, session, verifier):
        """Return whether the operation was acknowledged in spite of the error."""
        error_number, is_persistent = ERROR_FAULTS[case.fault]
        operation = OPERATIONS[case.operation]
        with verifier.run_step("during the fault"):
            try:
                with self._shim.inject_error(error_number, case.index, is_persistent):
                    result = operation.run(session)
            except Exception as error:
                verifier.check_error(error)
                return False
            if isinstance(result, dict):
                verifier.check_query_result(result)
        return True


def _summarize_calls(records):
    """Return the calls that changed a file or were failed, without random names and without immediate repeats.

    Failing the third or the fourth write of one file, with ENOSPC or with EIO, usually gives the same summary.
    """
    calls = (
        (_RANDOM_NAME.sub("", str(record)), record.is_injected)
        for record in records
        if record.is_injected or record.call in STATE_CHANGING_CALLS
    )
    return tuple(call for call, _ in groupby(calls))
