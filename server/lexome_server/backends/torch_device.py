"""A device that stores panels as PyTorch tensors.

A sequential loop over events is slow on a GPU, so `kernels.apply_delta_rule` takes its chunkwise form here. With the
scaled cue values U, the target terms S, L = strict_lower(C Uᵀ) and B = S X − beta2 C M:

    F = (I + beta2 L)⁻¹ B        Y = C M + L F        M += Uᵀ F

With equal betas, S is beta times the targets. Otherwise the CPU kernel computes S, from the small submatrix of W that
connects the batch's cues to its outcomes.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding_bag, hardshrink

from lexome_protos.errors import InvalidInputError, UnavailableError
from lexome_server.learners.ndl import kernels
from lexome_server.learners.ndl.sharding.device import Basis, Device
from lexome_server.learners.ndl.sharding.local_backend import LocalBackend
from lexome_server.learners.ndl.staged_batch import NdlStagedBatch
from lexome_server.learners.ndl.tuning import Tuning
from lexome_server.numerics.growable_matrix import GrowableMatrix
from lexome_server.numerics.matrix_kernels import invert_unit_lower
from lexome_server.numerics.simd import VECTOR_WIDTH, round_up_to_vector_width
from lexome_server.numerics.sparse_batch import Floats, Indices, SparseBatchArrays
from lexome_server.numerics.sparse_ops import CsrMatrix

Item = TypeVar("Item")
Result = TypeVar("Result")

# Few, wide panels and a high update rank minimize the kernel launches. A batch's triangular matrix is inverted on the
# host, so commits stay small.
TORCH_TUNING = Tuning(
    panel_width=127 * VECTOR_WIDTH,
    max_update_rank=1024,
    max_commit_size=256,
    max_deferred_entries=0,
    min_outcomes_for_low_rank=0,
)
_USABLE_MEMORY_FRACTION = 0.75  # the rest is for spare rows, a matrix during its reallocation, and scores
# A diverging event's target term must stay finite, or the product would make the earlier events' results NaN.
_MAX_TARGET_TERM = 1e30


def create_torch_backend(device_name: str) -> LocalBackend:
    """Return a backend on the device "cpu", "cuda" or "cuda:N".

    Raises:
        InvalidInputError: `device_name` has none of these forms.
        UnavailableError: The GPU does not exist, or PyTorch was built without GPU support.
    """
    device_type, separator, index_text = device_name.partition(":")
    if device_name != "cpu" and (device_type != "cuda" or (separator and not index_text.isdecimal())):
        raise InvalidInputError(f"--device must be cuda, cuda:N or cpu, got {device_name!r}")
    memory_bytes = None
    if device_type == "cuda":
        if torch.version.cuda is None and torch.version.hip is None:
            raise UnavailableError(
                f"--device {device_name} requires a GPU build of PyTorch, but {torch.__version__} is a CPU build"
            )
        device_index = int(index_text or 0)
        device_count = torch.cuda.device_count()
        if device_index >= device_count:
            raise UnavailableError(f"there is no device {device_name}: PyTorch detects {device_count} GPUs")
        free_bytes, _ = torch.cuda.mem_get_info(device_index)
        memory_bytes = int(_USABLE_MEMORY_FRACTION * free_bytes)
    torch.set_float32_matmul_precision("highest")  # disables TF32, which has a 10-bit mantissa
    return LocalBackend(TORCH_TUNING, TorchDevice(torch.device(device_name)), memory_bytes)


class _TorchCsrMatrix(NamedTuple):
    """A CSR matrix in the form that `embedding_bag` takes."""

    column_indices: Tensor
    row_starts: Tensor
    values: Tensor

    def multiply_by(self, matrix: Tensor) -> Tensor:
        return embedding_bag(self.column_indices, matrix, self.row_starts, mode="sum", per_sample_weights=self.values)


class _ChunkwiseBatch(NamedTuple):
    """The parts of the chunkwise form that depend only on a batch's cues."""

    cues: _TorchCsrMatrix  # C
    scaled_cues_transposed: _TorchCsrMatrix  # Uᵀ, with a row for each of `cue_ids`
    cue_ids: Tensor
    error_transform: Tensor  # F = error_transform B
    score_transforms: dict[bool, Tensor]  # scores = C M + score_transforms[after_update] B


class TorchDevice(Device[Tensor, _TorchCsrMatrix]):
    """Uses only reductions with a fixed order, so that results are bitwise reproducible.

    A tile is an entire panel here. The methods therefore multiply entire rows, which avoids copies of column slices.
    """

    thread_count = 1  # PyTorch has its own threads
    max_transpose_outcomes = 8192

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._chunkwise_batches: WeakKeyDictionary[NdlStagedBatch, _ChunkwiseBatch] = WeakKeyDictionary()

    def parallel_map(
        self, function: Callable[[Item], Result], items: Sequence[Item], element_count: int
    ) -> list[Result]:
        return list(map(function, items))

    def create_matrix(self, dtype: np.dtype[Any]) -> GrowableMatrix[Tensor]:
        return _TorchMatrix(self.allocate_array((0, 0), dtype))

    def allocate_array(self, shape: tuple[int, int], dtype: np.dtype[Any]) -> Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype.name), device=self._device)

    def to_device(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(self._device)

    def to_host(self, array: Tensor) -> Floats:
        host_array: Floats = array.cpu().numpy()
        return host_array

    def to_device_sparse(self, matrix: SparseBatchArrays) -> _TorchCsrMatrix:
        return self._to_device_csr(matrix.indptr, matrix.column_ids[matrix.local_indices], matrix.values)

    def copy_array(self, source: Tensor, destination: Tensor) -> None:
        destination.copy_(source)

    def multiply_into(self, out: Tensor, left: Tensor, right: Tensor) -> None:
        out.copy_(left @ right)

    def add_product(self, out: Tensor, left: Tensor, right: Tensor) -> None:
        out.addmm_(left, right)

    def multiply_sparse_dense(
        self, sparse_matrix: _TorchCsrMatrix, matrix: Tensor, columns: slice, out: Tensor, out_offset: int
    ) -> None:
        out[:, out_offset + columns.start : out_offset + columns.stop] = sparse_matrix.multiply_by(matrix)[:, columns]

    def flush_and_sum_rows(self, matrix: Tensor, columns: slice) -> Floats:
        values = _flush_to_zero(matrix[:, columns])
        matrix[:, columns] = values
        return self.to_host(values.sum(dim=1))

    def copy_transposed(
        self, matrix: Tensor, rows: Indices, columns: Indices, block: Tensor, into_matrix: bool
    ) -> None:
        row_indices = self.to_device(rows)[None, :]
        column_indices = self.to_device(columns)[:, None]
        if into_matrix:
            matrix[row_indices, column_indices] = block[:, : len(rows)]
        else:
            block[:, : len(rows)] = matrix[row_indices, column_indices]

    def apply_delta_rule(
        self,
        batch: NdlStagedBatch,
        matrix: Tensor,
        columns: slice,
        *,
        first_outcome: int = 0,
        basis: Basis[Tensor] | None = None,
        scores_out: Tensor | None = None,
        after_update: bool = False,
    ) -> None:
        if batch not in self._chunkwise_batches:
            self._chunkwise_batches[batch] = self._build_chunkwise_batch(batch)
        chunkwise = self._chunkwise_batches[batch]
        initial_scores = chunkwise.cues.multiply_by(matrix)[:, columns]
        initial_errors = -batch.hyperparameters.betas[1] * initial_scores  # becomes B
        if basis is None:
            target_columns = batch.targets.column_indices - first_outcome
            entries = np.flatnonzero((target_columns >= columns.start) & (target_columns < columns.stop))
            target_columns = target_columns[entries]
            batch.target_terms[entries] = self._compute_target_terms(batch, chunkwise, matrix, entries, target_columns)
            event_indices = self.to_device(batch.target_event_indices[entries])
            error_columns = self.to_device(target_columns - columns.start)
            initial_errors[event_indices, error_columns] += self.to_device(batch.target_terms[entries])
        else:
            target_terms = self._to_device_csr(batch.targets.indptr, basis.row_indices, basis.target_terms)
            initial_errors += target_terms.multiply_by(basis.matrix)[:, columns]
        if scores_out is None:
            weight_deltas = chunkwise.scaled_cues_transposed.multiply_by(chunkwise.error_transform @ initial_errors)
            matrix[chunkwise.cue_ids, columns] = _flush_to_zero(matrix[chunkwise.cue_ids, columns] + weight_deltas)
        else:
            scores = initial_scores + chunkwise.score_transforms[after_update] @ initial_errors
            scores_out[:, columns] = _flush_to_zero(scores)

    def _build_chunkwise_batch(self, batch: NdlStagedBatch) -> _ChunkwiseBatch:
        indptr, local_indices, values, cue_ids = batch.cues
        beta2 = batch.hyperparameters.betas[1]
        shape = (batch.event_count, len(cue_ids))
        cues = CsrMatrix((values, local_indices, indptr), shape)
        scaled_cues = CsrMatrix((batch.scaled_cue_values, local_indices, indptr), shape)
        lower = np.tril((cues.astype(np.float64) @ scaled_cues.T).toarray(), -1)
        inverse = invert_unit_lower(beta2 * lower)
        # The rows after an event that the divergence check rejects may overflow.
        with np.errstate(over="ignore", invalid="ignore"):
            before_update = np.tril(inverse, -1) / -beta2 if beta2 else lower  # L times the inverse
            after_update = before_update + batch.effective_rates[:, None] * inverse
            error_transform = self.to_device(inverse.astype(values.dtype))
            score_transforms = {
                False: self.to_device(before_update.astype(values.dtype)),
                True: self.to_device(after_update.astype(values.dtype)),
            }
        transposed = scaled_cues.T.tocsr()
        return _ChunkwiseBatch(
            cues=self.to_device_sparse(batch.cues),
            scaled_cues_transposed=self._to_device_csr(transposed.indptr, transposed.indices, transposed.data),
            cue_ids=self.to_device(cue_ids),
            error_transform=error_transform,
            score_transforms=score_transforms,
        )

    def _compute_target_terms(
        self, batch: NdlStagedBatch, chunkwise: _ChunkwiseBatch, weights: Tensor, entries: Indices, columns: Indices
    ) -> Floats:
        """Return the target terms of `entries` of the batch's targets, whose outcomes are in `columns` of `weights`."""
        beta1, beta2 = batch.hyperparameters.betas
        targets = batch.targets
        if beta1 == beta2 or not entries.size:
            return beta1 * targets.values[entries]
        used_columns, local_columns = np.unique(columns, return_inverse=True)
        width = round_up_to_vector_width(len(used_columns))
        submatrix = np.zeros((len(chunkwise.cue_ids), width), targets.values.dtype)
        device_submatrix = weights[chunkwise.cue_ids[:, None], self.to_device(used_columns)]
        submatrix[:, : len(used_columns)] = self.to_host(device_submatrix)
        submatrix_columns = np.full(len(targets.values), -1)  # the kernel ignores a column that is out of range
        submatrix_columns[entries] = local_columns
        target_terms = np.zeros_like(targets.values)
        kernels.apply_delta_rule(
            matrix=submatrix,
            column_start=0,
            column_stop=width,
            first_outcome=0,
            cues=batch.cues._replace(column_ids=np.arange(len(submatrix))),
            scaled_cue_values=batch.scaled_cue_values,
            targets=targets._replace(column_indices=submatrix_columns),
            target_terms=target_terms,
            beta1=beta1,
            beta2=beta2,
            basis=batch.empty_matrix,
            self_update_factors=batch.self_update_factors[False],
            scores_out=batch.empty_matrix,
        )
        return np.nan_to_num(target_terms[entries], nan=_MAX_TARGET_TERM).clip(-_MAX_TARGET_TERM, _MAX_TARGET_TERM)

    def _to_device_csr(
        self, indptr: NDArray[Any], column_indices: NDArray[Any], values: NDArray[Any]
    ) -> _TorchCsrMatrix:
        return _TorchCsrMatrix(
            column_indices=self.to_device(column_indices.astype(np.int64)),
            row_starts=self.to_device(indptr[:-1].astype(np.int64)),
            values=self.to_device(values),
        )


class _TorchMatrix(GrowableMatrix[Tensor]):
    _GROWTH_FACTOR = 1.125  # spare rows use physical memory here

    def prefault_pages(self) -> None:
        """Do nothing: a tensor of zeros is already backed by physical memory."""

    def _allocate_zeros(self, row_count: int, column_count: int) -> Tensor:
        try:
            return self.data.new_zeros((row_count, column_count))
        except torch.OutOfMemoryError as error:
            raise MemoryError(error) from None

    def _move_rows(self, source: Tensor, destination: Tensor) -> None:
        destination[: self.row_count, : source.shape[1]] = source[: self.row_count]


def _flush_to_zero(values: Tensor) -> Tensor:
    """Return `values` with 0 for every element whose square would be denormal, as `simd.flush_to_zero` does."""
    return hardshrink(values, torch.finfo(values.dtype).tiny ** 0.5)
