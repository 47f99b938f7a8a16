"""One shard's part of applying the pending rows to D0 and V:  G = W Aᵀ,  D0 += Aᵀ R,  V += G R.

G holds the cue overlaps: the inner products of each cue's weights with each pending activation. The update changes no
score. It proceeds one panel at a time, and batches may be committed between any two panels.
"""

from typing import Any

import numpy as np

from lexome_server.concurrency.parallel import sum_arrays
from lexome_server.learners.base import WriteLockFactory
from lexome_server.learners.ndl.sharding.block_copy import copy_block
from lexome_server.learners.ndl.sharding.device import Basis, PanelDevice
from lexome_server.learners.ndl.sharding.panel import Panel, PanelExport, select_remote_exports
from lexome_server.learners.ndl.staged_batch import NdlStagedBatch
from lexome_server.numerics.simd import round_up_to_vector_width
from lexome_server.numerics.sparse_batch import Floats, SparseBatchArrays


class LowRankUpdate:
    """The workspace of a shard's low-rank updates. All updates reuse it, because page faults are slow.

    A `panel_index` counts within the shard. Shards differ in their numbers of panels, so an index may be out of range,
    and then the call does nothing.
    """

    def __init__(
        self,
        shard_index: int,
        shard_panels: list[Panel],
        dtype: np.dtype[Any],
        device: PanelDevice,
        write_lock: WriteLockFactory,
    ) -> None:
        """`shard_panels` is the shard's own list, which grows with the model."""
        self._shard_index = shard_index
        self._shard_panels = shard_panels
        self._dtype = dtype
        self._device = device
        self._write_lock = write_lock
        self._panels: list[Panel] = []  # those that existed when the update began
        self._rank = 0  # the number of pending rows in the update
        self._activations = device.create_matrix(dtype)  # Aᵀ: (outcome_count when the update began, rank)
        self._cue_overlaps = device.create_matrix(dtype)  # G: (cue_count, rank)
        self._accumulated_mask = np.zeros(0, bool)  # the outcomes whose terms G includes; empty while there is no G
        self._spare_v = device.create_matrix(dtype)

    def begin_update(self, rank: int, outcome_count: int) -> None:
        """Start an update with the first `rank` pending rows. Other shards' columns need `import_activations`."""
        self._panels = list(self._shard_panels)
        self._rank = rank
        self._activations.reserve_capacity(outcome_count, round_up_to_vector_width(rank))
        for panel in self._panels:
            outcome_indices = np.arange(panel.first_outcome, panel.first_outcome + panel.width)
            block = self._activations.active_rows[panel.outcomes]
            copy_block(self._panels, "A", outcome_indices, np.arange(rank), block, into_panels=False)

    def export_activations(self) -> list[PanelExport]:
        """Return each panel's rows of Aᵀ, of shape (panel.width, rank)."""
        activations = self._activations.active_rows
        return [
            PanelExport(panel.first_outcome, self._device.to_host(activations[panel.outcomes, : self._rank]))
            for panel in self._panels
        ]

    def import_activations(self, exports_by_shard: list[list[PanelExport]]) -> None:
        for first_outcome, rows in select_remote_exports(exports_by_shard, self._shard_index):
            outcomes = slice(first_outcome, first_outcome + len(rows))
            self._activations.active_rows[outcomes, : self._rank] = self._device.to_device(rows)

    def accumulate_cue_overlaps(self, panel_index: int) -> None:
        """Add one panel's term to G. The panel with the index 0 must be first."""
        cue_overlaps = self._cue_overlaps
        if panel_index == 0:
            cue_overlaps.reserve_capacity(self._panels[0].w.row_count, self._activations.column_capacity)
            cue_overlaps.active_rows[:] = 0
            self._accumulated_mask = np.zeros(self._activations.row_count, bool)
        if panel_index < len(self._panels):
            panel = self._panels[panel_index]
            activations = self._activations.active_rows[panel.outcomes, : self._rank]
            weights = panel.w.active_rows[:, : len(activations)]
            self._device.add_product(cue_overlaps.active_rows[:, : self._rank], weights, activations)
            self._accumulated_mask[panel.outcomes] = True

    def export_cue_overlaps(self) -> Floats:
        """Return this shard's term of G, of shape (cue_count, rank)."""
        return self._device.to_host(self._cue_overlaps.active_rows[:, : self._rank])

    def import_cue_overlaps(self, terms_by_shard: list[Floats]) -> None:
        self._cue_overlaps.active_rows[:, : self._rank] = self._device.to_device(sum_arrays(terms_by_shard))
        self._accumulated_mask[:] = True

    def apply_to_panel(self, panel_index: int) -> None:
        """Update one panel's D0 and V."""
        if panel_index >= len(self._panels):
            return
        panel = self._panels[panel_index]
        device = self._device
        activations = self._activations.active_rows[:, : self._rank]
        residuals = panel.r.data[: self._rank, : panel.width]
        d = panel.d.data[: len(activations), : panel.width]
        if panel.v is None:
            # Queries read D0 here, so they wait, for about the duration of a few queries.
            with self._write_lock():
                device.add_product(d, activations, residuals)
                panel.applied_count = self._rank
            return
        # Queries read V and never D0, so D0 is updated in place, and V in a copy that then replaces it.
        old_v = panel.v
        new_v = self._spare_v if self._spare_v.data.shape == old_v.data.shape else old_v.zeros_like()
        new_v.row_count = old_v.row_count
        device.copy_array(old_v.active_rows, new_v.active_rows)
        cue_overlaps = self._cue_overlaps.active_rows[:, : self._rank]
        device.add_product(new_v.active_rows[:, : panel.width], cue_overlaps, residuals)
        device.add_product(d, activations, residuals)
        with self._write_lock():
            panel.v = new_v
            panel.applied_count = self._rank
            self._spare_v = old_v

    def finish_update(self, rank: int, pending_count: int) -> None:
        """Remove the `rank` applied rows from all panels, including those that were added during the update."""
        self._accumulated_mask = np.zeros(0, bool)
        for panel in self._shard_panels:
            panel.remove_applied_rows(rank, pending_count)

    # Learning and queries during an update

    def reserve_cues(self, cue_count: int) -> None:
        """Add rows of zeros to G for new cues."""
        if self._accumulated_mask.size:
            with self._write_lock():
                self._cue_overlaps.reserve_capacity(cue_count, 0)

    def update_cue_overlaps(self, batch: NdlStagedBatch) -> None:
        """Maintain G = W Aᵀ, over the accumulated outcomes, when `batch` is committed to W."""
        if self._accumulated_mask.size:
            outcome_indices = batch.targets.column_indices
            row_indices = np.minimum(outcome_indices, len(self._accumulated_mask) - 1)
            target_terms = batch.target_terms * (self._accumulated_mask[row_indices] & (row_indices == outcome_indices))
            basis = Basis(self._activations.data, row_indices, target_terms)
            columns = slice(0, round_up_to_vector_width(self._rank))
            self._device.apply_delta_rule(batch, self._cue_overlaps.data, columns, basis=basis)

    def compute_overlaps(self, cues: SparseBatchArrays) -> Floats:
        """Return a Aᵀ for the rows in the update, of shape (input_count, rank).

        It is computed as c G, which reads a few rows of G instead of all of A.
        """
        device = self._device
        width = round_up_to_vector_width(self._rank)
        overlaps = device.allocate_array((len(cues.indptr) - 1, width), self._dtype)
        device_cues = device.to_device_sparse(cues)
        device.multiply_sparse_dense(device_cues, self._cue_overlaps.data, slice(0, width), overlaps, out_offset=0)
        return device.to_host(overlaps[:, : self._rank])
