"""Preparation of checkpoint files that enter or leave the data directory's models."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from lexome_server.importing import sandbox
from lexome_server.registry.memory_budget import MemoryBudget
from lexome_server.storage.checkpoint_file import CheckpointFile
from lexome_server.storage.filesystem import Disk

Result = TypeVar("Result")

_IMPORT_MEMORY_TIMEOUT_SECONDS = 120


def write_imported_checkpoint(
    disk: Disk,
    budget: MemoryBudget,
    receive_file: Callable[[Path], None],
    setting_changes: dict[str, Any],
    output_path: Path,
) -> None:
    """Convert the untrusted file that `receive_file` writes into a checkpoint, in a sandboxed process."""
    with disk.create_temp_path() as upload_path:
        receive_file(upload_path)
        limits = sandbox.ImportLimits(budget.total_bytes, disk.get_free_bytes())
        sandbox.convert_file(upload_path, output_path, setting_changes, limits, partial(_reserve_import_memory, budget))


def call_with_current_format(disk: Disk, model_name: str, function: Callable[[Path], Result], path: Path) -> Result:
    """Call `function` with the snapshot at `path`, or with a converted copy if it has unhashed sequence names."""
    with CheckpointFile(path) as file, disk.create_temp_path() as copy_path:
        if not file.has_plaintext_names:
            return function(path)
        disk.require_free_space(path.stat().st_size, f"converting model {model_name!r} to the current format")
        file.write_copy(copy_path)
        return function(copy_path)


def _reserve_import_memory(budget: MemoryBudget, buffer_bytes: int) -> AbstractContextManager[None]:
    # The interpreter's share is capped, so that a small budget still admits an import while models are in use.
    size_bytes = buffer_bytes + min(sandbox.INTERPRETER_BYTES, budget.total_bytes // 4)
    return budget.reserve_memory(min(size_bytes, budget.total_bytes), "the import", _IMPORT_MEMORY_TIMEOUT_SECONDS)
