"""Importing a Lexome checkpoint."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py

from lexome_protos.settings import from_message_with_defaults, to_message
from lexome_server.importing.import_source import ImportSource
from lexome_server.learners.spec import WEIGHT_MATRIX, Capability
from lexome_server.model.learner_registry import has_capability
from lexome_server.storage.checkpoint_contents import CheckpointContents
from lexome_server.storage.checkpoint_file import MATRIX_PATHS, SOLVED_GROUP, CheckpointFile


def read_native_checkpoint(
    path: Path, datasets: dict[str, h5py.Dataset], setting_changes: dict[str, Any]
) -> list[ImportSource]:
    """Verify the digests, and return the model's section, followed by that of its solved scores if it has any.

    Args:
        path: The checkpoint file.
        datasets: Its datasets by path, from a handle that stays open while the result is used.
        setting_changes: The settings that override the stored ones.
    """
    with CheckpointFile(path, "the checkpoint", verify_trailer=False) as file:
        file.verify_checksums()
        contents = _sanitize_metadata(file.read_contents(), setting_changes)
        sources = [ImportSource(contents, {name: datasets[MATRIX_PATHS[name]] for name in contents.matrices})]
        solved_section = file.open_solved_section()
        if solved_section:
            solved_contents = _sanitize_metadata(solved_section.read_contents(), {})
            _check_solved_contents(solved_contents)
            weights = datasets[f"{SOLVED_GROUP}/{MATRIX_PATHS[WEIGHT_MATRIX.name]}"]
            sources.append(ImportSource(solved_contents, {WEIGHT_MATRIX.name: weights}))
    return sources


def _sanitize_metadata(contents: CheckpointContents, setting_changes: dict[str, Any]) -> CheckpointContents:
    """Validate and change the settings, and clear the fields that identify the exported model's history."""
    # The round trip through the protobuf message checks the type of each value.
    message = to_message(contents.metadata.settings.get_applicable_values())
    settings = from_message_with_defaults(message).with_changes(setting_changes)
    metadata = replace(contents.metadata, settings=settings, revision=0, lineage="", producers={})
    return replace(contents, metadata=metadata)


def _check_solved_contents(contents: CheckpointContents) -> None:
    supports_solving = has_capability(contents.metadata.settings, Capability.DECISION_MATRIX)
    if contents.matrices != [WEIGHT_MATRIX.name] or contents.counts or not supports_solving:
        raise ValueError("its solved scores must consist only of weights, of a kind that can be solved")
