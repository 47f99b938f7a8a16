"""One shard's part of constructing V = W D0, one panel at a time."""

from typing import NamedTuple

from lexome_server.learners.base import WriteLockFactory
from lexome_server.learners.ndl.sharding.device import DeviceArray, DeviceMatrix, PanelDevice
from lexome_server.learners.ndl.sharding.panel import Panel, PanelExport, select_remote_exports


class _PartialV(NamedTuple):
    panel: Panel
    matrix: DeviceMatrix


class VBuilder:
    """Accumulates a panel of V from all panels of W. Readers see it only after `finish_panel`."""

    def __init__(
        self, shard_index: int, panels: list[Panel], device: PanelDevice, write_lock: WriteLockFactory
    ) -> None:
        """`panels` is the shard's own list, which grows with the model."""
        self._shard_index = shard_index
        self._panels = panels
        self._device = device
        self._write_lock = write_lock
        self._partial_v: _PartialV | None = None

    def begin_panel(self, is_d_identity: bool) -> None:
        """Start the next panel that has no V, if there is one, with the terms of this shard's own outcomes."""
        panel = next((panel for panel in self._panels if panel.v is None), None)
        if panel is None:
            return
        self._partial_v = _PartialV(panel, panel.w.zeros_like())
        if is_d_identity:
            self._device.copy_array(panel.w.active_rows, self._partial_v.matrix.active_rows)
        else:
            for source_panel in self._panels:
                self._add_term(source_panel.first_outcome, source_panel.w.active_rows[:, : source_panel.width])

    def export_weights(self, panel_index: int) -> list[PanelExport]:
        """Return the W of this shard's panel `panel_index`, or nothing if the shard has fewer panels."""
        return [
            PanelExport(panel.first_outcome, self._device.to_host(panel.w.active_rows[:, : panel.width]))
            for panel in self._panels[panel_index : panel_index + 1]
        ]

    def import_weights(self, exports_by_shard: list[list[PanelExport]]) -> None:
        """Add the terms of other shards' outcomes."""
        for first_outcome, weights in select_remote_exports(exports_by_shard, self._shard_index):
            self._add_term(first_outcome, self._device.to_device(weights))

    def finish_panel(self) -> bool:
        """Publish the panel of V, and return whether all panels of the shard have their V."""
        if self._partial_v:
            panel, v = self._partial_v
            self._partial_v = None
            with self._write_lock():
                panel.v = v
        return all(panel.v is not None for panel in self._panels)

    def _add_term(self, first_outcome: int, weights: DeviceArray) -> None:
        """Add the product of `weights`, the columns of W from `first_outcome`, with the corresponding rows of D0."""
        if self._partial_v:
            panel, v = self._partial_v
            d_rows = panel.d.data[first_outcome : first_outcome + weights.shape[1], : panel.width]
            self._device.add_product(v.active_rows[:, : panel.width], weights, d_rows)
