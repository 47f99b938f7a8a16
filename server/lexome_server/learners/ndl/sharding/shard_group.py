"""All shards of one learner: running a phase on them, and combining their results."""

from collections.abc import Sequence
from typing import ParamSpec, TypeVar

import numpy as np

from lexome_server.learners.ndl.sharding.backend import ShardExecutor
from lexome_server.learners.ndl.sharding.phases import READ_PENDING_ROWS, Phase, ShardCall
from lexome_server.learners.ndl.staged_batch import NdlStagedBatch
from lexome_server.numerics.sparse_batch import Floats, Indices

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class ShardGroup:
    """An immutable view of the shards at one model width. The learner replaces it when the model grows."""

    def __init__(self, executor: ShardExecutor, panel_owners: tuple[int, ...], panel_width: int, width: int) -> None:
        """`panel_owners` has the shard index of each panel, and `width` is the total number of columns."""
        self.width = width
        self._executor = executor
        self._panel_owners = panel_owners
        self._panel_width = panel_width
        self._shard_indices = range(max(panel_owners, default=-1) + 1)

    def __len__(self) -> int:
        return len(self._shard_indices)

    @property
    def max_panels_per_shard(self) -> int:
        return max(map(self._panel_owners.count, self._shard_indices))

    def call_all(
        self, phase: Phase[Parameters, Result], *args: Parameters.args, **kwargs: Parameters.kwargs
    ) -> list[Result]:
        """Run `phase` on every shard, from the writer thread."""
        return self._executor.execute_call(self._shard_indices, ShardCall(phase, args, kwargs), is_query=False)

    def call_one(
        self, shard_index: int, phase: Phase[Parameters, Result], *args: Parameters.args, **kwargs: Parameters.kwargs
    ) -> Result:
        """Run `phase` on one shard, from the writer thread."""
        shard_indices = range(shard_index, shard_index + 1)
        return self._executor.execute_call(shard_indices, ShardCall(phase, args, kwargs), is_query=False)[0]

    def query_all(
        self, phase: Phase[Parameters, Result], *args: Parameters.args, **kwargs: Parameters.kwargs
    ) -> list[Result]:
        """Run the read-only `phase` on every shard, from any thread."""
        return self._executor.execute_call(self._shard_indices, ShardCall(phase, args, kwargs), is_query=True)

    def query_first(
        self, phase: Phase[Parameters, Result], *args: Parameters.args, **kwargs: Parameters.kwargs
    ) -> Result:
        """Run the read-only `phase` on the first shard, from any thread. It is for data that all shards replicate."""
        return self._executor.execute_call(range(1), ShardCall(phase, args, kwargs), is_query=True)[0]

    def all_gather(
        self,
        import_phase: Phase[[list[Result]], None],
        export_phase: Phase[Parameters, Result],
        *args: Parameters.args,
        **kwargs: Parameters.kwargs,
    ) -> None:
        """Pass the results of `export_phase` on all shards to `import_phase` on each, which must not modify them.

        A single shard already has all data, so neither phase runs.
        """
        if len(self) > 1:
            self._executor.all_gather(self._shard_indices, import_phase, ShardCall(export_phase, args, kwargs))

    def concatenate_columns(self, shard_results: Sequence[Floats]) -> Floats:
        """Combine one matrix from each shard into a matrix whose columns are in the order of the outcomes."""
        if len(shard_results) == 1:
            return shard_results[0]
        column_offsets = [0] * len(shard_results)
        panel_results = []
        for shard_index in self._panel_owners:
            start = column_offsets[shard_index]
            panel_results.append(shard_results[shard_index][:, start : start + self._panel_width])
            column_offsets[shard_index] += self._panel_width
        return np.concatenate(panel_results, axis=1)

    def read_pending_rows(self, matrix_name: str, rows: slice) -> Floats:
        """Return `rows` of the matrix "A" or "R", with the columns of all outcomes."""
        return self.concatenate_columns(self.call_all(READ_PENDING_ROWS, matrix_name, rows))

    def gather_target_terms(self, batch: NdlStagedBatch, terms_by_shard: Sequence[Floats]) -> None:
        """Set `batch.target_terms`, with each outcome's terms from the shard that owns the outcome."""
        if len(terms_by_shard) == 1:
            batch.target_terms = terms_by_shard[0]
        else:
            owners = self._get_outcome_owners(batch.targets.column_indices)
            batch.target_terms = np.stack(terms_by_shard)[owners, np.arange(len(owners))]

    def partition_outcomes(self, outcome_indices: Indices) -> list[tuple[int, Indices | slice]]:
        """Return each shard that owns some of `outcome_indices`, with the positions of those in the array."""
        owners = self._get_outcome_owners(outcome_indices)
        shard_indices = np.unique(owners).tolist()
        if len(shard_indices) == 1:
            return [(shard_indices[0], slice(None))]
        return [(shard_index, np.flatnonzero(owners == shard_index)) for shard_index in shard_indices]

    def _get_outcome_owners(self, outcome_indices: Indices) -> Indices:
        owners: Indices = np.array(self._panel_owners, np.int64)[outcome_indices // self._panel_width]
        return owners
