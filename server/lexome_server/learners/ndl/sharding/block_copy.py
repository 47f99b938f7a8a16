"""Copying between panels and blocks. A block has the paper's orientation, outcomes × inputs, and a panel the other."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lexome_server.learners.ndl.sharding.device import DeviceArray
from lexome_server.learners.ndl.sharding.panel import Panel
from lexome_server.numerics.sparse_batch import Indices


class _BlockSegment(NamedTuple):
    """Consecutive rows of a block whose outcomes are all in one panel."""

    panel: Panel
    rows: slice


def copy_block(
    panels: list[Panel],
    matrix_name: str,
    outcome_indices: Indices,
    input_indices: Indices,
    block: DeviceArray,
    into_panels: bool,
) -> None:
    """Copy a submatrix from `panels` to `block`, or the reverse if `into_panels` is true.

    `block` has the shape (len(outcome_indices), at least len(input_indices)). All outcomes must be in `panels`.
    """
    device = panels[0].device

    def copy_segment(segment: _BlockSegment) -> None:
        matrix = segment.panel.get_matrix(matrix_name).data
        columns = outcome_indices[segment.rows] - segment.panel.first_outcome
        device.copy_transposed(matrix, input_indices, columns, block[segment.rows], into_panels)

    segments = _split_into_segments(panels, outcome_indices)
    device.parallel_map(copy_segment, segments, 4 * len(outcome_indices) * len(input_indices))


def add_pending_updates(
    panels: list[Panel], pending_activations: DeviceArray, outcome_indices: Indices, block: DeviceArray
) -> None:
    """Add Aᵀ R to a `block` of D0, which makes it a block of D.

    `pending_activations` has the columns of A for the block's inputs: shape (pending_count, input_count).
    """
    for panel, rows in _split_into_segments(panels, outcome_indices):
        unapplied_rows = slice(panel.applied_count, len(pending_activations))
        residuals = panel.r.data[unapplied_rows, outcome_indices[rows] - panel.first_outcome]
        block[rows] += residuals.T @ pending_activations[unapplied_rows]


def _split_into_segments(panels: list[Panel], outcome_indices: Indices) -> list[_BlockSegment]:
    """Split a block's rows wherever the panel changes, and at the device's limit for one transposition."""
    panel_indices = np.searchsorted([panel.first_outcome for panel in panels], outcome_indices, side="right") - 1
    is_new_panel = np.diff(panel_indices, prepend=-1) != 0
    is_at_limit = np.arange(len(outcome_indices)) % panels[0].device.max_transpose_outcomes == 0
    boundaries = [*np.flatnonzero(is_new_panel | is_at_limit).tolist(), len(outcome_indices)]
    return [_BlockSegment(panels[panel_indices[start]], slice(start, stop)) for start, stop in pairwise(boundaries)]
