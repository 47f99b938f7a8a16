"""A shard: the panels of one learner that share a device and a process.

The public methods are phases (`phases.py`). Their arguments and results are numpy's arrays, because they may be sent to
another machine. A result has the columns of the shard's own panels, concatenated. `ndl/learner.py` has the equations
and the order of the phases.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from lexome_server.concurrency.parallel import sum_arrays
from lexome_server.learners.base import WriteLockFactory
from lexome_server.learners.ndl.sharding.block_copy import add_pending_updates, copy_block
from lexome_server.learners.ndl.sharding.device import Device, DeviceArray, PanelDevice
from lexome_server.learners.ndl.sharding.low_rank_update import LowRankUpdate
from lexome_server.learners.ndl.sharding.panel import Panel
from lexome_server.learners.ndl.sharding.tile import Tile, split_into_tiles
from lexome_server.learners.ndl.sharding.v_builder import VBuilder
from lexome_server.learners.ndl.staged_batch import NdlStagedBatch
from lexome_server.learners.ndl.tuning import Tuning
from lexome_server.numerics.blas import MULTIPLICATIONS_PER_ELEMENT
from lexome_server.numerics.sparse_batch import Floats, Indices, Mask, SparseBatchArrays

Result = TypeVar("Result")


class ModelShape(NamedTuple):
    """The sizes of a learner's matrices over all shards, and which of them exist."""

    cue_count: int = 0
    width: int = 0  # the number of outcomes, rounded up to a multiple of VECTOR_WIDTH
    has_d: bool = False
    has_v: bool = False


class Shard:
    """Runs each phase on the tiles of its panels."""

    def __init__(
        self,
        shard_index: int,
        dtype: np.dtype[Any],
        tuning: Tuning,
        device: Device[Any, Any],
        write_lock: WriteLockFactory,
    ) -> None:
        self._shard_index = shard_index
        self._dtype = dtype
        self._tuning = tuning
        self._device: PanelDevice = device
        self._write_lock = write_lock
        self._panels: list[Panel] = []  # queries use only the tiles
        self._tiles: list[Tile] = []
        self._column_count = 0  # of the tiles
        self.low_rank_update = LowRankUpdate(shard_index, self._panels, dtype, device, write_lock)
        self.v_builder = VBuilder(shard_index, self._panels, device, write_lock)

    # Growth

    def reserve_capacity(self, shape: ModelShape, panel_owners: tuple[int, ...]) -> None:
        """Grow to `shape`. `panel_owners` has each panel's shard. Readers see new columns after `publish_panels`."""
        tuning = self._tuning
        own_panel_indices = [index for index, owner in enumerate(panel_owners) if owner == self._shard_index]
        for panel_index in own_panel_indices[len(self._panels) :]:
            first_outcome = panel_index * tuning.panel_width
            column_offset = len(self._panels) * tuning.panel_width
            self._panels.append(Panel(first_outcome, column_offset, self._dtype, self._device, shape.has_v))
        for panel in self._panels:
            width = min(shape.width - panel.first_outcome, tuning.panel_width)
            panel.reserve_capacity(
                width=width,
                column_capacity=tuning.get_panel_capacity(width, shape.width),
                cue_count=shape.cue_count,
                d_row_count=shape.width if shape.has_d else 0,
                pending_row_count=tuning.max_pending_count if shape.has_d else 0,
                write_lock=self._write_lock,
            )
        self.low_rank_update.reserve_cues(shape.cue_count)

    def publish_panels(self) -> None:
        """Make all reserved columns visible to readers. The caller holds the write lock."""
        self._tiles = split_into_tiles(self._panels, self._device.thread_count)
        self._column_count = sum(panel.width for panel in self._panels)

    def prefault_pages(self, matrix_names: list[str]) -> None:
        """Back the matrices with physical memory.

        In a restore, the previous state's pages have just been freed, and a hypervisor reclaims them soon afterwards.
        """
        matrices = [panel.get_matrix(matrix_name) for panel in self._panels for matrix_name in matrix_names]
        element_count = self._column_count * matrices[-1].row_count
        self._device.parallel_map(lambda matrix: matrix.prefault_pages(), matrices, element_count)

    # Learning. A phase that scans W returns the batch's target terms, which are valid for this shard's outcomes.

    def compute_peak_scores(self, matrix_name: str, batch: NdlStagedBatch) -> Floats:
        """Return each event's largest absolute score after its own update, of shape (event_count,)."""
        tile_peaks = self._map_tiles(lambda tile: tile.compute_peak_scores(matrix_name, batch), batch.cue_entry_count)
        peak_scores: Floats = np.max(tile_peaks, axis=0)
        return peak_scores

    def compute_dry_run_scores(self, matrix_name: str, batch: NdlStagedBatch, after_update: bool) -> Floats:
        """Return each event's scores before or after its own update, without changing the matrix."""
        return self._device.to_host(self._compute_device_dry_run_scores(matrix_name, batch, after_update))

    def stage_activations(self, batch: NdlStagedBatch, pending_count: int) -> tuple[Floats, Floats]:
        """Write A′ after the pending rows. Return this shard's term of A′ [A; A′]ᵀ, and the target terms."""
        cost = batch.cue_entry_count + _estimate_product_cost(batch.event_count, pending_count + batch.event_count)
        partial_overlaps = self._map_tiles(lambda tile: tile.stage_activations(batch, pending_count), cost)
        return self._device.to_host(sum_arrays(partial_overlaps)), batch.target_terms

    def stage_residuals(
        self, batch: NdlStagedBatch, activations: Floats, overlaps: Floats, solve_matrix: Floats
    ) -> Mask:
        """Write R′ after the pending rows, and return whether each event's residuals are finite.

        Args:
            batch: The events.
            activations: A′ for all outcomes, or an empty matrix if every panel has V.
            overlaps: A′ Aᵀ, of shape (event_count, pending_count).
            solve_matrix: −eta_d (I + eta_d strict_lower(A′ A′ᵀ))⁻¹.
        """
        inner_size = activations.shape[1] + overlaps.shape[1] + batch.event_count
        cost = batch.cue_entry_count + _estimate_product_cost(batch.event_count, inner_size)
        device_activations = self._device.to_device(activations)
        device_overlaps = self._device.to_device(overlaps)
        device_solve_matrix = self._device.to_device(solve_matrix)
        row_sums = self._map_tiles(
            lambda tile: tile.stage_residuals(batch, device_activations, device_overlaps, device_solve_matrix), cost
        )
        return np.asarray(np.isfinite(row_sums).all(axis=0))

    def update_matrix(self, matrix_name: str, batch: NdlStagedBatch) -> Floats:
        """Apply `batch` to W or to a small D, and return the target terms."""
        self._map_tiles(lambda tile: tile.apply_delta_rule(matrix_name, batch), batch.cue_entry_count)
        return batch.target_terms

    def update_v(self, batch: NdlStagedBatch) -> None:
        """Apply `batch` to V, and to the G of an active low-rank update. It must have all shards' target terms."""
        self._map_tiles(lambda tile: tile.apply_delta_rule_to_v(batch), batch.cue_entry_count)
        self.low_rank_update.update_cue_overlaps(batch)

    def compute_prequential_activations(
        self, batch: NdlStagedBatch, pending_rows: slice
    ) -> tuple[Floats, Floats, Floats]:
        """Return the prequential activations, their partial overlaps with A[pending_rows], and the target terms."""
        activations = self._compute_device_dry_run_scores("W", batch, after_update=False)
        partial_overlaps = self._compute_partial_overlaps(activations, pending_rows)
        return self._device.to_host(activations), partial_overlaps, batch.target_terms

    def compute_prequential_predictions(self, batch: NdlStagedBatch, activations: Floats, overlaps: Floats) -> Floats:
        """Return the prequential predictions, from the combined results of `compute_prequential_activations`."""
        inner_size = activations.shape[1] + overlaps.shape[1]
        device_activations = self._device.to_device(activations)
        device_overlaps = self._device.to_device(overlaps)
        predictions = self._allocate_scores(batch.event_count)
        self._map_tiles(
            lambda tile: tile.write_prequential_predictions(batch, device_activations, device_overlaps, predictions),
            batch.cue_entry_count + _estimate_product_cost(batch.event_count, inner_size),
        )
        return self._device.to_host(predictions)

    # Queries, which any number of threads may run concurrently

    def compute_activations(
        self, cues: SparseBatchArrays, pending_rows: slice, return_activations: bool
    ) -> tuple[Floats, Floats]:
        """Return C W, or no rows unless `return_activations` is true, and its partial overlaps with A[pending_rows]."""
        device_cues = self._device.to_device_sparse(cues)
        activations = self._allocate_scores(len(cues.indptr) - 1)
        self._map_tiles(lambda tile: tile.compute_activations(device_cues, activations), len(cues.local_indices))
        host_activations = self._device.to_host(activations if return_activations else activations[:0])
        return host_activations, self._compute_partial_overlaps(activations, pending_rows)

    def compute_predictions(self, cues: SparseBatchArrays, activations: Floats, overlaps: Floats) -> Floats:
        """Return C W D.

        Args:
            cues: C.
            activations: C W for all outcomes, or an empty matrix if every panel has V.
            overlaps: C W Aᵀ, of shape (input_count, pending_count).
        """
        device = self._device
        input_count = len(overlaps)
        device_cues = device.to_device_sparse(cues)
        device_activations = device.to_device(activations)
        device_overlaps = device.to_device(overlaps)
        predictions = self._allocate_scores(input_count)
        self._map_tiles(
            lambda tile: tile.compute_predictions(device_cues, device_activations, device_overlaps, predictions),
            len(cues.local_indices) + _estimate_product_cost(input_count, activations.shape[1] + overlaps.shape[1]),
        )
        return device.to_host(predictions)

    # Saving and loading

    def read_pending_rows(self, matrix_name: str, rows: slice) -> Floats:
        """Return `rows` of the matrix "A" or "R"."""
        panel_rows = [panel.get_matrix(matrix_name).data[rows, : panel.width] for panel in self._panels]
        return np.concatenate([self._device.to_host(rows) for rows in panel_rows], axis=1)

    def read_block(
        self, matrix_name: str, outcome_indices: Indices, input_indices: Indices, pending_activations: Floats | None
    ) -> Floats:
        """Return a block of shape (len(outcome_indices), len(input_indices)).

        For D with pending rows, `pending_activations` is A[:, input_indices].
        """
        block = self._device.allocate_array((len(outcome_indices), len(input_indices)), self._dtype)
        copy_block(self._panels, matrix_name, outcome_indices, input_indices, block, into_panels=False)
        if pending_activations is not None:
            add_pending_updates(self._panels, self._device.to_device(pending_activations), outcome_indices, block)
        return self._device.to_host(block)

    def write_block(self, matrix_name: str, outcome_indices: Indices, input_indices: Indices, block: Floats) -> None:
        device_block = self._device.to_device(block)
        copy_block(self._panels, matrix_name, outcome_indices, input_indices, device_block, into_panels=True)

    def _compute_device_dry_run_scores(
        self, matrix_name: str, batch: NdlStagedBatch, after_update: bool
    ) -> DeviceArray:
        scores = self._allocate_scores(batch.event_count)
        self._map_tiles(
            lambda tile: tile.write_dry_run_scores(matrix_name, batch, after_update, scores), batch.cue_entry_count
        )
        return scores

    def _compute_partial_overlaps(self, activations: DeviceArray, pending_rows: slice) -> Floats:
        """Return this shard's term of activations × A[pending_rows]ᵀ."""
        if pending_rows.start >= pending_rows.stop:
            return np.empty((len(activations), 0), self._dtype)
        cost = _estimate_product_cost(len(activations), pending_rows.stop - pending_rows.start)
        partial_overlaps = self._map_tiles(lambda tile: tile.compute_partial_overlaps(activations, pending_rows), cost)
        return self._device.to_host(sum_arrays(partial_overlaps))

    def _allocate_scores(self, row_count: int) -> DeviceArray:
        return self._device.allocate_array((row_count, self._column_count), self._dtype)

    def _map_tiles(self, function: Callable[[Tile], Result], elements_per_column: int) -> list[Result]:
        """Apply `function` to all tiles. `elements_per_column` is its cost, in the unit of `parallel_map`."""
        return self._device.parallel_map(function, self._tiles, elements_per_column * self._column_count)


def _estimate_product_cost(row_count: int, inner_size: int) -> int:
    """Return the cost of one column of a matrix product, in the unit of `parallel_map`."""
    return inner_size * max(1, row_count // MULTIPLICATIONS_PER_ELEMENT)
