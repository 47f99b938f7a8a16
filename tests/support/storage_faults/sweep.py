"""Running cases in a worker process that has the shim preloaded."""

import faulthandler
import gc
import json
import os
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path

import structlog

from storage_faults.cases import FAULTS, Case, CaseRunner
from storage_faults.operations import OPERATIONS
from storage_faults.shim import Shim, build_shim

_CASE_TIMEOUT_SECONDS = 600  # the first case may compile kernels
_SLOWEST_OPERATIONS = {"import", "restore", "restore_damaged_model", "solve"}
_CURRENT_CASE_FILE = "current-case"  # names the case if the worker crashes


@dataclass(frozen=True)
class Selection:
    operations: list = field(default_factory=lambda: list(OPERATIONS))
    faults: list = field(default_factory=FAULTS.copy)
    indices: list | None = None  # None selects all; -1 is the last, which for a crash follows the acknowledgement
    sample_size: int | None = None  # cases for each operation; None selects all
    seed: int = 0
    call_pattern: str = "*"  # selects calls such as "SYNC data/models"; `indices` then counts only those
    ignored_sync_pattern: str = ""  # see Case


@dataclass(frozen=True)
class CaseResult:
    operation: str
    fault: str
    index: int
    call: str | None  # None if this run made too few calls to reach `index`
    failures: list
    lost_event_count: int
    doubled_event_count: int

    def __str__(self):
        heading = f"--operations {self.operation} --faults {self.fault} --indices {self.index} (at {self.call})"
        return "\n    ".join([heading, *self.failures])


def run_sweep(*selections):
    """Yield the index of a Selection and a CaseResult for each selected case. This needs Linux and a C compiler."""
    with tempfile.TemporaryDirectory(prefix="lexome-faults-", dir="/dev/shm") as work_directory:
        variables = build_shim(Path(work_directory).resolve())
        case_path = Path(work_directory, _CURRENT_CASE_FILE)
        case_path.write_text("its setup")
        search_path = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        variables["PYTHONPATH"] = os.pathsep.join(search_path)
        command = [sys.executable, "-m", __name__, json.dumps([asdict(selection) for selection in selections])]
        with subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True) as worker:
            for line in worker.stdout:
                selection_index, values = json.loads(line)
                yield selection_index, CaseResult(**values)
        if worker.returncode:
            raise RuntimeError(f"the worker exited with status {worker.returncode} in {case_path.read_text()}")


def run_parallel_sweep(selection, job_count):
    """Yield each operation's name and CaseResults as it completes, with a worker process for each operation.

    The cases of one operation stay in one worker, because they share the verdicts of equivalent images.
    """

    def run_operation(operation_name):
        return operation_name, [result for _, result in run_sweep(replace(selection, operations=[operation_name]))]

    # Starting the slowest first keeps all jobs busy until the end.
    operation_names = sorted(selection.operations, key=lambda name: name not in _SLOWEST_OPERATIONS)
    pool = ThreadPoolExecutor(job_count)
    try:
        for future in as_completed([pool.submit(run_operation, name) for name in operation_names]):
            yield future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _select_cases(runner, selection, operation_name):
    cases = []
    for fault in selection.faults:
        calls = runner.list_calls(operation_name, fault)
        indices = [index for index, call in enumerate(calls) if fnmatch(call, selection.call_pattern)]
        if selection.indices is not None:
            indices = [indices[position] for position in selection.indices if -len(indices) <= position < len(indices)]
        cases += [
            Case(operation_name, fault, index, selection.seed, selection.ignored_sync_pattern) for index in indices
        ]
    if selection.sample_size is None:
        return cases
    return random.Random(f"{selection.seed} {operation_name}").sample(cases, min(selection.sample_size, len(cases)))


def _run_worker(selections):
    structlog.configure(processors=[lambda *_: ""], logger_factory=structlog.ReturnLoggerFactory())
    os.setpriority = lambda *_: None  # on a busy machine, writer threads with a low priority would starve
    faulthandler.enable()
    shim = Shim()
    runner = CaseRunner(shim)
    gc.freeze()  # full collections would traverse all of numba
    for selection_index, selection in enumerate(selections):
        for operation_name in selection.operations:
            for case in _select_cases(runner, selection, operation_name):
                shim.root.with_name(_CURRENT_CASE_FILE).write_text(str(case))
                faulthandler.dump_traceback_later(_CASE_TIMEOUT_SECONDS, exit=True)
                call, verdict = runner.run_case(case)
                result = CaseResult(case.operation, case.fault, case.index, call, **asdict(verdict))
                print(json.dumps([selection_index, asdict(result)]), flush=True)


if __name__ == "__main__":
    _run_worker([Selection(**values) for values in json.loads(sys.argv[1])])
