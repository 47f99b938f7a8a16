"""Running a solve, which reads a checkpoint and spooled events, and writes a file of solved weights.

A large problem runs in a subprocess, for which this is the main module. LAPACK cannot be interrupted, holds the GIL
under scipy, and needs BLAS's own threads, which the server disables. A process can be killed, and frees all its memory.
"""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TypeVar

import numpy as np
import psutil
from scipy import sparse
from threadpoolctl import ThreadpoolController

from lexome_server.concurrency.parallel import THREAD_COUNT, lower_thread_priority
from lexome_server.model.cooccurrence_counts import CooccurrenceCounts
from lexome_server.numerics.chunking import split_row_ranges
from lexome_server.numerics.sparse_ops import CsrMatrix, pad_matrix
from lexome_server.solver.least_squares import STAGES, LeastSquaresFit, LeastSquaresProblem, ProductFactors
from lexome_server.storage.checkpoint_contents import CheckpointContents, WeightBlock
from lexome_server.storage.checkpoint_file import CheckpointFile, write_checkpoint
from lexome_server.storage.spool import iter_spooled_items

Item = TypeVar("Item")
# Receives the name of the current stage, and the completed fraction of the whole task.
ProgressCallback = Callable[[str, float], None]

_MIN_LOAD_SAMPLE_SECONDS = 0.25
_MIN_IDLE_CORE_FRACTION = 0.6  # a core that was available for less of the time gets no thread
# The fraction of the time that each stage takes for a problem of the paper's size.
_STAGE_FRACTIONS = dict(zip(STAGES, [0.12, 0.25, 0.13, 0.25, 0.25], strict=True))


@dataclass(frozen=True)
class SolverTask:
    """The input of `run_task`.

    Attributes:
        problem: The sizes and options.
        checkpoint_path: A checkpoint of the model, which provides W.
        events_path: A spool of matrix pairs (C, T). None selects the checkpoint's co-occurrence counts.
        chunk_count: The number of pairs in that spool.
        output_path: The file to write.
        output_contents: The metadata and labels of that file.
    """

    problem: LeastSquaresProblem
    checkpoint_path: Path
    events_path: Path | None
    chunk_count: int
    output_path: Path
    output_contents: CheckpointContents


class _StageProgress:
    """Converts the progress within a stage to the progress of the whole task."""

    def __init__(self, on_progress: ProgressCallback) -> None:
        self._on_progress = on_progress
        self._stage = STAGES[0]

    def begin_stage(self, stage: str) -> None:
        self._stage = stage
        self.report_fraction(0)

    def report_fraction(self, stage_fraction: float) -> None:
        completed_fraction = sum(_STAGE_FRACTIONS[stage] for stage in STAGES[: STAGES.index(self._stage)])
        self._on_progress(self._stage, completed_fraction + stage_fraction * _STAGE_FRACTIONS[self._stage])

    def track_items(self, items: Iterable[Item], item_count: int) -> Iterator[Item]:
        """Yield `items`, and report each as a step of the stage that is current when it is consumed."""
        for index, item in enumerate(items):
            self.report_fraction(index / item_count)
            yield item


def run_task(task: SolverTask, on_progress: ProgressCallback) -> tuple[int, float]:
    """Solve `task`, and write its output file. Returns the rank and the cutoff that was used."""
    problem = task.problem
    progress = _StageProgress(on_progress)
    with CheckpointFile(task.checkpoint_path) as checkpoint:
        outcome_ranges = split_row_ranges(problem.input_count or 0, problem.cue_count)
        fit = LeastSquaresFit(
            problem,
            weight_blocks=progress.track_items(map(checkpoint.read_weights, outcome_ranges), len(outcome_ranges)),
            factors=progress.track_items(_iter_product_factors(task, checkpoint), task.chunk_count),
            report_stage=progress.begin_stage,
        )

    def compute_weight_block(matrix_name: str, outcome_range: range, input_count: int) -> WeightBlock:
        progress.report_fraction(outcome_range.start / problem.outcome_count)
        lambda_ = task.output_contents.metadata.settings.lambda_
        with np.errstate(over="ignore"):  # `write_checkpoint` rejects weights that are not finite
            return (fit.compute_block(outcome_range) * lambda_).astype(problem.dtype)

    write_checkpoint(task.output_path, (task.output_contents, compute_weight_block))
    return fit.rank, fit.cutoff


def _iter_product_factors(task: SolverTask, checkpoint: CheckpointFile) -> Iterator[ProductFactors]:
    cue_count = task.problem.cue_count
    outcome_count = task.problem.outcome_count
    if task.events_path is None:
        counts = CooccurrenceCounts.from_arrays(checkpoint.read_counts(), cue_count, outcome_count)
        cue_cue_counts, cue_outcome_counts = counts.merge_pending(cue_count, outcome_count)
        yield CsrMatrix(sparse.eye_array(cue_count)), cue_cue_counts, cue_outcome_counts
        return
    with task.events_path.open("rb") as events_file:
        for cues, outcomes in iter_spooled_items(events_file):
            # A chunk has no columns for the labels that later chunks added.
            event_count = cues.shape[0]
            padded_cues = pad_matrix(cues, event_count, cue_count)
            yield padded_cues.T.tocsr(), padded_cues, pad_matrix(outcomes, event_count, outcome_count)


class _BlasThreadLimiter:
    """Limits BLAS to as many threads as there are cores that other processes do not use.

    BLAS's threads wait for each other by spinning, so a thread on a busy core makes it several times slower.
    """

    def __init__(self) -> None:
        self._blas_controller = ThreadpoolController().select(user_api="blas")
        self._sample_time = time.monotonic()
        self._sample_cpu_seconds = _get_available_cpu_seconds()

    def update_limit(self) -> None:
        current_time = time.monotonic()
        elapsed_seconds = current_time - self._sample_time
        if elapsed_seconds <= _MIN_LOAD_SAMPLE_SECONDS:
            return
        cpu_seconds = _get_available_cpu_seconds()
        available_cores = (cpu_seconds - self._sample_cpu_seconds) / elapsed_seconds
        thread_count = int(available_cores + 1 - _MIN_IDLE_CORE_FRACTION)
        self._blas_controller.limit(limits=min(THREAD_COUNT, max(1, thread_count)))
        self._sample_time = current_time
        self._sample_cpu_seconds = cpu_seconds


def _get_available_cpu_seconds() -> float:
    """Return the cumulative CPU time that no other process has used."""
    return psutil.cpu_times().idle + time.process_time()


def _run_subprocess() -> None:
    """Receive a task on standard input, which is a duplex pipe, and send progress and then the result or an error.

    If the server exits, the next progress message fails, which ends this process.
    """
    lower_thread_priority()
    pipe = Connection(sys.stdin.fileno())
    thread_limiter = _BlasThreadLimiter()

    def send_progress(stage: str, fraction: float) -> None:
        thread_limiter.update_limit()
        pipe.send({"progress": (stage, fraction)})

    try:
        pipe.send({"result": run_task(pipe.recv(), send_progress)})
    except Exception as error:
        with suppress(OSError):
            pipe.send({"error": str(error) or repr(error)})


if __name__ == "__main__":
    _run_subprocess()
