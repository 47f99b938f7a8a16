"""A tile: the columns of a panel that one thread processes. `ndl/learner.py` has the equations."""

from itertools import pairwise

import numpy as np

from lexome_server.learners.ndl.sharding.device import Basis, DeviceArray, DeviceSparseMatrix
from lexome_server.learners.ndl.sharding.panel import Panel
from lexome_server.learners.ndl.staged_batch import NdlStagedBatch
from lexome_server.numerics.simd import VECTOR_WIDTH
from lexome_server.numerics.sparse_batch import Floats

_MIN_COLUMNS_PER_THREAD = 4 * VECTOR_WIDTH


class Tile:
    """The arithmetic on the columns `start:stop` of a panel.

    `out` and `shard_activations` have the columns of the shard's panels, concatenated, and a method uses only the
    tile's part of them. `activations` has all outcomes. `overlaps` has a column for each pending row.
    """

    def __init__(self, panel: Panel, start: int, stop: int) -> None:
        self.width = stop - start
        self._panel = panel
        self._device = panel.device
        self._columns = slice(start, stop)
        self._outcomes = slice(panel.first_outcome + start, panel.first_outcome + stop)
        self._shard_columns = slice(panel.column_offset + start, panel.column_offset + stop)

    # Queries

    def compute_activations(self, cues: DeviceSparseMatrix, out: DeviceArray) -> None:
        """Write C W to `out`."""
        self._device.multiply_sparse_dense(cues, self._panel.w.data, self._columns, out, self._panel.column_offset)

    def compute_partial_overlaps(self, shard_activations: DeviceArray, pending_rows: slice) -> DeviceArray:
        """Return this tile's term of activations × A[pending_rows]ᵀ."""
        return shard_activations[:, self._shard_columns] @ self._panel.a.data[pending_rows, self._columns].T

    def compute_predictions(
        self, cues: DeviceSparseMatrix, activations: DeviceArray, overlaps: DeviceArray, out: DeviceArray
    ) -> None:
        """Write C W D to `out`. `activations` is used only if the panel has no V."""
        panel = self._panel
        if panel.v is None:
            self._multiply_by_d(activations, out[:, self._shard_columns])
        else:
            self._device.multiply_sparse_dense(cues, panel.v.data, self._columns, out, panel.column_offset)
        self._add_pending_updates(overlaps, out[:, self._shard_columns])

    # Dry runs

    def compute_peak_scores(self, matrix_name: str, batch: NdlStagedBatch) -> Floats:
        """Return each event's largest absolute score after its own update."""
        scores = self._compute_dry_run_scores(matrix_name, batch, after_update=True)
        peak_scores: Floats = np.abs(self._device.to_host(scores)).max(axis=1)
        return peak_scores

    def write_dry_run_scores(
        self, matrix_name: str, batch: NdlStagedBatch, after_update: bool, out: DeviceArray
    ) -> None:
        out[:, self._shard_columns] = self._compute_dry_run_scores(matrix_name, batch, after_update)

    def write_prequential_predictions(
        self, batch: NdlStagedBatch, activations: DeviceArray, overlaps: DeviceArray, out: DeviceArray
    ) -> None:
        predictions = self._compute_dry_run_predictions(batch, activations, overlaps, after_update=False)
        out[:, self._shard_columns] = predictions

    # Learning

    def stage_activations(self, batch: NdlStagedBatch, pending_count: int) -> DeviceArray:
        """Write A′ after the pending rows of A, and return this tile's term of A′ [A; A′]ᵀ."""
        rows = self._panel.a.data[: pending_count + batch.event_count]
        self.apply_delta_rule("W", batch, rows[pending_count:], after_update=batch.hyperparameters.option == 2)
        return rows[pending_count:, self._columns] @ rows[:, self._columns].T

    def stage_residuals(
        self, batch: NdlStagedBatch, activations: DeviceArray, overlaps: DeviceArray, solve_matrix: DeviceArray
    ) -> Floats:
        """Write R′ = solve_matrix (Q′ + (A′ Aᵀ) R − lambda T′) after the pending rows of R, and return its row sums."""
        device = self._device
        pending_count = overlaps.shape[1]
        after_update = batch.hyperparameters.option == 2
        errors = self._compute_dry_run_predictions(batch, activations, overlaps, after_update)
        outcome_indices = batch.targets.column_indices
        tile_mask = (outcome_indices >= self._outcomes.start) & (outcome_indices < self._outcomes.stop)
        target_columns = outcome_indices[tile_mask] - self._outcomes.start
        target_values = device.to_device(batch.targets.values[tile_mask])
        errors[batch.target_event_indices[tile_mask], target_columns] -= target_values
        residuals = self._panel.r.data[pending_count : pending_count + batch.event_count]
        device.multiply_into(residuals[:, self._columns], solve_matrix, errors)
        return device.flush_and_sum_rows(residuals, self._columns)

    def apply_delta_rule(
        self, matrix_name: str, batch: NdlStagedBatch, scores_out: DeviceArray | None = None, after_update: bool = False
    ) -> None:
        """Update W or a small D for `batch`. With `scores_out`, which has the panel's columns, this is a dry run."""
        self._device.apply_delta_rule(
            batch,
            self._panel.get_matrix(matrix_name).data,
            self._columns,
            first_outcome=self._panel.first_outcome,
            scores_out=scores_out,
            after_update=after_update,
        )

    def apply_delta_rule_to_v(
        self, batch: NdlStagedBatch, scores_out: DeviceArray | None = None, after_update: bool = False
    ) -> None:
        """Do the same for V, if the panel has it. `batch` must have the target terms from all tiles of all shards."""
        v = self._panel.v
        if v is not None:
            basis = Basis(self._panel.d.data, batch.targets.column_indices, batch.target_terms)
            self._device.apply_delta_rule(
                batch, v.data, self._columns, basis=basis, scores_out=scores_out, after_update=after_update
            )

    def _compute_dry_run_scores(self, matrix_name: str, batch: NdlStagedBatch, after_update: bool) -> DeviceArray:
        scores = self._allocate_panel_scores(batch)
        self.apply_delta_rule(matrix_name, batch, scores, after_update)
        return scores[:, self._columns]

    def _compute_dry_run_predictions(
        self, batch: NdlStagedBatch, activations: DeviceArray, overlaps: DeviceArray, after_update: bool
    ) -> DeviceArray:
        """Return the tile's columns of activations × D0 + overlaps × R."""
        panel_predictions = self._allocate_panel_scores(batch)
        predictions = panel_predictions[:, self._columns]
        if self._panel.v is None:
            self._multiply_by_d(activations, predictions)
        else:
            self.apply_delta_rule_to_v(batch, panel_predictions, after_update)
        self._add_pending_updates(overlaps, predictions)
        return predictions

    def _allocate_panel_scores(self, batch: NdlStagedBatch) -> DeviceArray:
        return self._device.allocate_array((batch.event_count, self._panel.column_capacity), self._panel.dtype)

    def _multiply_by_d(self, activations: DeviceArray, predictions: DeviceArray) -> None:
        self._device.multiply_into(predictions, activations, self._panel.d.data[: activations.shape[1], self._columns])

    def _add_pending_updates(self, overlaps: DeviceArray, predictions: DeviceArray) -> None:
        """Add overlaps × R to `predictions`, for the pending rows that the panel's D0 does not include."""
        unapplied_rows = slice(self._panel.applied_count, overlaps.shape[1])
        if unapplied_rows.start < unapplied_rows.stop:
            predictions += overlaps[:, unapplied_rows] @ self._panel.r.data[unapplied_rows, self._columns]


def split_into_tiles(panels: list[Panel], thread_count: int) -> list[Tile]:
    """Split `panels` so that the threads can take equal numbers of columns. The widest tiles are first."""
    total_width = panels[-1].column_offset + panels[-1].width
    task_count = max(1, min(thread_count, total_width // _MIN_COLUMNS_PER_THREAD))
    boundaries = [round(total_width * task / task_count / VECTOR_WIDTH) * VECTOR_WIDTH for task in range(1, task_count)]
    tiles = []
    for panel in panels:
        panel_boundaries = [boundary - panel.column_offset for boundary in boundaries]
        inner_boundaries = [boundary for boundary in panel_boundaries if 0 < boundary < panel.width]
        tiles += [Tile(panel, start, stop) for start, stop in pairwise([0, *inner_boundaries, panel.width])]
    return sorted(tiles, key=lambda tile: -tile.width)
