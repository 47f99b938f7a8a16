"""The default device: the host's cores, through numpy, BLAS and the compiled kernels."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from lexome_server.concurrency import parallel
from lexome_server.learners.ndl import kernels
from lexome_server.learners.ndl.sharding.device import Basis, Device
from lexome_server.learners.ndl.staged_batch import NdlStagedBatch
from lexome_server.numerics import blas, matrix_kernels
from lexome_server.numerics.growable_matrix import HostMatrix, copy_in_parallel
from lexome_server.numerics.sparse_batch import CsrArrays, Floats, Indices, SparseBatchArrays

Item = TypeVar("Item")
Result = TypeVar("Result")


class CpuDevice(Device[Floats, SparseBatchArrays]):
    thread_count = parallel.THREAD_COUNT
    max_transpose_outcomes = 128

    def parallel_map(
        self, function: Callable[[Item], Result], items: Sequence[Item], element_count: int
    ) -> list[Result]:
        return parallel.parallel_map(function, items, element_count)

    def create_matrix(self, dtype: np.dtype[Any]) -> HostMatrix:
        return HostMatrix(dtype)

    def allocate_array(self, shape: tuple[int, int], dtype: np.dtype[Any]) -> Floats:
        return np.empty(shape, dtype)

    def to_device(self, array: Floats) -> Floats:
        return array

    def to_host(self, array: Floats) -> Floats:
        return array

    def to_device_sparse(self, matrix: SparseBatchArrays) -> SparseBatchArrays:
        return matrix

    def copy_array(self, source: Floats, destination: Floats) -> None:
        copy_in_parallel(source, destination)

    def multiply_into(self, out: Floats, left: Floats, right: Floats) -> None:
        np.matmul(left, right, out=out)

    def add_product(self, out: Floats, left: Floats, right: Floats) -> None:
        blas.add_product(out, left, right)

    def multiply_sparse_dense(
        self, sparse_matrix: SparseBatchArrays, matrix: Floats, columns: slice, out: Floats, out_offset: int
    ) -> None:
        matrix_kernels.multiply_sparse_dense(sparse_matrix, matrix, columns.start, columns.stop, out, out_offset)

    def flush_and_sum_rows(self, matrix: Floats, columns: slice) -> Floats:
        return matrix_kernels.flush_and_sum_rows(matrix, columns.start, columns.stop)

    def copy_transposed(
        self, matrix: Floats, rows: Indices, columns: Indices, block: Floats, into_matrix: bool
    ) -> None:
        matrix_kernels.copy_transposed(matrix, rows, columns, block, into_matrix)

    def apply_delta_rule(
        self,
        batch: NdlStagedBatch,
        matrix: Floats,
        columns: slice,
        *,
        first_outcome: int = 0,
        basis: Basis[Floats] | None = None,
        scores_out: Floats | None = None,
        after_update: bool = False,
    ) -> None:
        targets = batch.targets
        beta1, beta2 = batch.hyperparameters.betas
        kernels.apply_delta_rule(
            matrix=matrix,
            column_start=columns.start,
            column_stop=columns.stop,
            first_outcome=first_outcome,
            cues=batch.cues,
            scaled_cue_values=batch.scaled_cue_values,
            targets=CsrArrays(targets.indptr, basis.row_indices, targets.values) if basis else targets,
            target_terms=basis.target_terms if basis else batch.target_terms,
            beta1=beta1,
            beta2=beta2,
            basis=basis.matrix if basis else batch.empty_matrix,
            self_update_factors=batch.self_update_factors[after_update],
            scores_out=batch.empty_matrix if scores_out is None else scores_out,
        )
