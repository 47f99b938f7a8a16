"""The memory that an analysis needs in addition to its model."""

from lexome_server.model.learner_registry import get_layers
from lexome_server.model.model_state import ModelState

_BYTES_PER_ELEMENT = 24  # a float64 block, an intermediate copy, and a ranking
_MAX_BLOCK_ELEMENTS = 2**24  # of weights or correlations


def estimate_working_bytes(state: ModelState, row_count: int | None) -> int:
    """Return the bytes for scoring `row_count` inputs in chunks, or with None for work on blocks of whole matrices."""
    layer_sizes = [layer.unit_count or len(state.outcomes) for layer in get_layers(state.settings)]
    column_count = max(*layer_sizes, len(state.solved.outcomes) if state.solved else 0)
    if row_count is not None:
        return _BYTES_PER_ELEMENT * min(row_count, state.get_score_chunk_size()) * column_count
    max_row_count = max(len(state.cues), column_count, state.get_score_chunk_size())
    return _BYTES_PER_ELEMENT * min(max_row_count * column_count, _MAX_BLOCK_ELEMENTS)
