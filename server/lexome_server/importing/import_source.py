"""A model in an untrusted file, and reading its matrices in the layout of a checkpoint."""

from dataclasses import dataclass
from typing import NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from lexome_server.importing.validation import check_value_range
from lexome_server.storage.checkpoint_contents import CheckpointContents, WeightBlock


class LabelSelection(NamedTuple):
    """The indices in the file's matrix of the imported outcomes and cues, ascending."""

    outcome_indices: NDArray[np.intp]
    cue_indices: NDArray[np.intp]


@dataclass(frozen=True)
class ImportSource:
    """The input for one section of the imported checkpoint."""

    contents: CheckpointContents
    datasets_by_matrix: dict[str, h5py.Dataset]
    is_transposed: bool = False  # the datasets have a row for each cue
    selection: LabelSelection | None = None  # None selects all labels

    def read_block(self, matrix_name: str, rows: range, _column_count: int) -> WeightBlock:
        """Implement BlockReader. Raises ValueError for a value that is out of range."""
        dataset = self.datasets_by_matrix[matrix_name]
        selection = self.selection
        row_indices = np.array(rows) if selection is None else selection.outcome_indices[rows.start : rows.stop]
        row_slice = slice(row_indices[0], row_indices[-1] + 1)
        block = dataset[:, row_slice].T if self.is_transposed else dataset[row_slice]
        if selection is not None:
            block = block.take(row_indices - row_indices[0], axis=0).take(selection.cue_indices, axis=1)
        check_value_range(matrix_name, block)
        return np.ascontiguousarray(block, self.contents.metadata.settings.dtype)
