"""A solve: a least-squares fit to a checkpoint of the model, whose result becomes the model's next revision."""

from collections.abc import Generator, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from lexome_protos.errors import AbortedError, InvalidInputError, NotFoundError
from lexome_protos.results import Solution
from lexome_server.learners.spec import Capability
from lexome_server.model.cooccurrence_counts import ENTRY_BYTES
from lexome_server.model.labeled_batch import LabeledBatch
from lexome_server.model.learner_registry import require_capability
from lexome_server.model.vocabulary import estimate_label_bytes
from lexome_server.operations.solver_process import SolveProgress, run_in_subprocess
from lexome_server.registry.model_registry import ModelRegistry
from lexome_server.runtime.loaded_model import LoadedModel
from lexome_server.solver import worker
from lexome_server.solver.input_builder import SolverInputBuilder, SolverOptions
from lexome_server.solver.least_squares import LeastSquaresProblem
from lexome_server.storage.checkpoint_contents import CheckpointContents
from lexome_server.storage.checkpoint_file import CheckpointFile
from lexome_server.storage.filesystem import Disk, link_or_copy
from lexome_server.storage.spool import Spool

_SUBPROCESS_BYTES = 200 * 10**6  # the solver's interpreter and libraries
_SOLVE_DESCRIPTION = "solving, together with the model,"
_MEMORY_TIMEOUT_SECONDS = 30
# Within these limits a problem is solved sooner than a process starts, and holds the GIL only for milliseconds.
_MAX_IN_PROCESS_EIGENPROBLEM_SIZE = 256
_MAX_IN_PROCESS_OPERATION_COUNT = 2 * 10**8


def run_solve_job(
    registry: ModelRegistry, model_name: str, batches: Iterable[LabeledBatch], options: SolverOptions
) -> Generator[SolveProgress | Solution, None, None]:
    """Fit the model's solved scores to `batches` or to its counts. Yield progress, and finally the Solution.

    The model continues to learn and to answer queries meanwhile. Closing the generator cancels the solve.

    Raises:
        InvalidInputError: The model cannot be solved with `options`.
        ExhaustedError: The solve or its result does not fit in memory or on disk.
        AbortedError: The model was restored or deleted during the solve.
    """
    disk = registry.disk
    registry.call_with_model(model_name, partial(_check_request, registry, options))
    with (
        disk.create_temp_path() as checkpoint_path,
        disk.create_temp_path() as events_path,
        disk.create_temp_path() as output_path,
    ):
        lineage = registry.call_with_model(model_name, lambda model: model.state.lineage)
        registry.call_with_checkpoint(model_name, lambda path: link_or_copy(path, checkpoint_path))
        builder = _build_input(disk, checkpoint_path, events_path, batches, options)
        problem = builder.build_problem()
        output_contents = builder.build_checkpoint_contents()
        model_bytes = registry.call_with_model(model_name, LoadedModel.get_info).memory
        _check_result_size(registry, model_bytes, problem, output_contents)
        task = worker.SolverTask(
            problem,
            checkpoint_path,
            None if options.from_counts else events_path,
            builder.chunk_count,
            output_path,
            output_contents,
        )
        rank, cutoff = yield from _run_task(registry, model_name, model_bytes, builder, task)
        yield SolveProgress("Loading", 1)
        revision = registry.call_with_model(
            model_name, lambda model: model.install_solved_weights(output_path, lineage)
        )
    yield Solution(
        events=builder.event_count,
        rank=rank,
        cutoff=cutoff,
        events_seen=output_contents.metadata.events_seen,
        revision=revision,
    )


def _check_request(registry: ModelRegistry, options: SolverOptions, model: LoadedModel) -> None:
    """Raise those errors of `run_solve_job` that are certain before the events are uploaded."""
    info = model.get_info()
    require_capability(info.settings, Capability.DECISION_MATRIX, "solved scores")
    if options.from_counts and not info.settings.keep_counts:
        raise InvalidInputError(f"specify the events to fit: model {model.name!r} was not created with keep_counts")
    if not (info.cue_count and info.outcome_count):
        if options.from_counts or not options.equilibrium:
            raise InvalidInputError("W is empty: learn some events first, or solve for the equilibrium of some events")
        return
    input_count = None if options.equilibrium else info.outcome_count
    problem = LeastSquaresProblem(info.cue_count, input_count, info.outcome_count, info.settings.dtype, None, 0)
    registry.budget.require_total_bytes(info.memory + problem.estimate_memory_bytes(0), _SOLVE_DESCRIPTION)


def _build_input(
    disk: Disk, checkpoint_path: Path, events_path: Path, batches: Iterable[LabeledBatch], options: SolverOptions
) -> SolverInputBuilder:
    """Encode `batches` with the checkpoint's labels, and spool them to `events_path`."""
    with CheckpointFile(checkpoint_path) as checkpoint, events_path.open("wb") as events_file:
        contents = checkpoint.read_contents(with_counts=False)
        builder = SolverInputBuilder(contents, options, Spool(disk, events_file, "holding the events"))
        for batch in batches:
            builder.add_batch(batch)
        builder.finish_input(checkpoint.count_entries())
    return builder


def _check_result_size(
    registry: ModelRegistry, model_bytes: int, problem: LeastSquaresProblem, contents: CheckpointContents
) -> None:
    """Raise ExhaustedError unless the solved scores fit in memory with the model, and on disk."""
    tuning = registry.backend.tuning
    element_count = tuning.count_elements(problem.cue_count, problem.outcome_count, with_d=False, with_v=False)
    label_bytes = estimate_label_bytes(contents.cues + contents.outcomes)
    solved_bytes = np.dtype(problem.dtype).itemsize * element_count + label_bytes
    registry.budget.require_total_bytes(model_bytes + solved_bytes, "the model with its solved scores")
    registry.disk.require_free_space(contents.size_bytes, "the solved scores")


def _run_task(
    registry: ModelRegistry, model_name: str, model_bytes: int, builder: SolverInputBuilder, task: worker.SolverTask
) -> Generator[SolveProgress, None, tuple[int, float]]:
    """Reserve memory, run `task` on this thread or in a subprocess, and return the rank and the cutoff."""
    problem = task.problem
    operation_count = builder.pair_count + problem.cue_count * problem.eigenproblem_size * problem.outcome_count
    is_small = (
        problem.eigenproblem_size <= _MAX_IN_PROCESS_EIGENPROBLEM_SIZE
        and operation_count <= _MAX_IN_PROCESS_OPERATION_COUNT
    )
    task_bytes = (
        problem.estimate_memory_bytes(builder.max_count_entries)
        + 3 * ENTRY_BYTES * builder.max_chunk_entries
        + (0 if is_small else _SUBPROCESS_BYTES)
    )
    registry.budget.require_total_bytes(model_bytes + task_bytes, _SOLVE_DESCRIPTION)
    # The model is pinned, so that the reservation does not evict it and it can serve queries during the solve.
    with (
        registry.acquire_model(model_name) as model,
        registry.budget.reserve_memory(task_bytes, "solving", _MEMORY_TIMEOUT_SECONDS),
    ):
        if is_small:
            return worker.run_task(task, lambda *_: None)
        result = yield from run_in_subprocess(task, should_continue=lambda: model.lifecycle.is_writable)
    if result is not None:
        return result
    with suppress(NotFoundError), registry.acquire_model(model_name, is_retry=True):
        pass  # raises UnavailableError if the model was closed because the server is stopping
    raise AbortedError(f"model {model_name!r} was restored or deleted while it was being solved")
