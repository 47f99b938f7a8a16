"""A model's weights and hidden activations as labeled matrices. Call these functions on the writer thread."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lexome_protos.errors import InvalidInputError
from lexome_protos.model_kinds import BIAS_LABEL
from lexome_server.analysis.result_chunks import MatrixChunk, MatrixHeader
from lexome_server.analysis.spooled_events import SpooledEvents
from lexome_server.inference.scoring import Scorer, SequenceScorer, get_query_scorer, score_inputs
from lexome_server.learners.base import BIAS_INPUT_INDEX, FIRST_CONTEXT_INPUT_INDEX
from lexome_server.learners.spec import DECISION_MATRIX, WEIGHT_MATRIX, Capability, LayerSpec
from lexome_server.model.learner_registry import get_layers, require_capability
from lexome_server.model.model_state import ModelState
from lexome_server.model.vocabulary import Vocabulary
from lexome_server.numerics.chunking import split_row_ranges
from lexome_server.numerics.sparse_batch import Indices


class _Axis(NamedTuple):
    """The selected rows or columns of a matrix, with their indices for `read_block`."""

    labels: list[str]
    indices: Indices


def copy_matrix(
    state: ModelState, matrix_name: str, layer: int | None, rows: list[str] | None, columns: list[str] | None
) -> Iterator[MatrixHeader | MatrixChunk]:
    """Yield a submatrix of the model's weights.

    Args:
        state: The model.
        matrix_name: The name of WEIGHT_MATRIX or DECISION_MATRIX, or "solved" for the solved weights.
        layer: The layer whose incoming weights to read; negative values count from the output layer. It may be None
            for a model with one layer.
        rows: The labels of the outcomes or units. None selects all.
        columns: The labels of the inputs. None selects all.

    Raises:
        InvalidInputError: The model's kind lacks the matrix, or `layer` is missing or out of range.
        NotFoundError: A label is unknown, or the model has no solved weights.
    """
    source_state = get_query_scorer(state, "solved" if matrix_name == "solved" else "activation").state
    if matrix_name == DECISION_MATRIX.name:
        require_capability(state.settings, Capability.DECISION_MATRIX, "a decision matrix")
        block_name = matrix_name
        row_axis = _Axis(*source_state.outcomes.select_labels(rows, "outcome"))
        column_axis = _Axis(*source_state.outcomes.select_labels(columns, "outcome"))
    else:
        layers = get_layers(source_state.settings)
        if layer is None and len(layers) > 1:
            raise InvalidInputError(
                f"this {state.settings.kind} model has several layers; specify a layer from 0 to {len(layers) - 1}"
            )
        layer_index = _normalize_layer_index(layer or 0, len(layers))
        block_name = f"{WEIGHT_MATRIX.name}{layer_index or ''}"
        row_axis = _select_units(source_state, layers, layer_index, rows)
        column_axis = _select_inputs(source_state, layers, layer_index, columns)
    yield MatrixHeader(
        rows=row_axis.labels,
        columns=column_axis.labels,
        dtype=source_state.settings.dtype,
        events_seen=source_state.events_seen,
        revision=state.revision,
    )
    for block in split_row_ranges(len(row_axis.indices), len(column_axis.indices)):
        row_indices = row_axis.indices[block.start : block.stop]
        yield MatrixChunk(source_state.learner.read_block(block_name, row_indices, column_axis.indices))


def compute_hidden_activations(
    state: ModelState, events: SpooledEvents, layer: int | None
) -> Iterator[MatrixHeader | MatrixChunk]:
    """Yield the activations of a hidden layer, with a row for each event and a column for each unit.

    A negative `layer` counts from the last hidden layer. None selects the layer with a context, or else the last.

    Raises:
        InvalidInputError: The model has no hidden layers, or `layer` is out of range.
    """
    require_capability(state.settings, Capability.HIDDEN_LAYERS, "hidden activations")
    hidden_layers = get_layers(state.settings)[:-1]
    if layer is None:
        layer = next((index for index, spec in enumerate(hidden_layers) if spec.context_size), -1)
    layer_index = _normalize_layer_index(layer, len(hidden_layers))
    scorer = Scorer(
        "hidden",
        state,
        lambda inputs, sequences: state.learner.compute_hidden_activations(inputs, layer_index, sequences),
    )
    yield MatrixHeader(
        rows=_build_index_labels(events.event_count),
        columns=_select_units(state, hidden_layers, layer_index, labels=None).labels,
        dtype=state.settings.dtype,
        events_seen=state.events_seen,
        revision=state.revision,
    )
    sequence_scorer = SequenceScorer()
    for batch in events.iter_chunks(state):
        yield MatrixChunk(score_inputs(scorer, batch.cues, (sequence_scorer, batch.sequences)).scores)


def _normalize_layer_index(layer: int, layer_count: int) -> int:
    if not -layer_count <= layer < layer_count:
        raise InvalidInputError(f"layer must be from 0 to {layer_count - 1}, or from -1 to {-layer_count}, got {layer}")
    return layer % layer_count


def _build_index_labels(count: int) -> list[str]:
    return list(map(str, range(count)))


def _select_units(state: ModelState, layers: Sequence[LayerSpec], layer_index: int, labels: list[str] | None) -> _Axis:
    """Select units of a layer. Hidden units are labeled by their index, and output units by their outcome."""
    unit_count = layers[layer_index].unit_count
    if unit_count is None:
        return _Axis(*state.outcomes.select_labels(labels, "outcome"))
    return _Axis(*Vocabulary(_build_index_labels(unit_count)).select_labels(labels, f"unit in layer {layer_index}"))


def _select_inputs(state: ModelState, layers: Sequence[LayerSpec], layer_index: int, labels: list[str] | None) -> _Axis:
    """Select inputs of a layer: the cues or the previous layer's units, then its context units and its bias."""
    layer = layers[layer_index]
    special_indices = {f"(context {unit})": FIRST_CONTEXT_INPUT_INDEX - unit for unit in range(layer.context_size)}
    if layer.has_bias:
        special_indices[BIAS_LABEL] = BIAS_INPUT_INDEX
    ordinary_labels = None if labels is None else [label for label in labels if label not in special_indices]
    if layer_index:
        ordinary_axis = _select_units(state, layers, layer_index - 1, ordinary_labels)
    else:
        ordinary_axis = _Axis(*state.cues.select_labels(ordinary_labels, "cue"))
    if labels is None:
        all_indices = np.concatenate([ordinary_axis.indices, np.array([*special_indices.values()], np.int64)])
        return _Axis([*ordinary_axis.labels, *special_indices], all_indices)
    indices_by_label = dict(zip(ordinary_axis.labels, ordinary_axis.indices.tolist(), strict=True)) | special_indices
    return _Axis(labels, np.array([indices_by_label[label] for label in labels], np.int64))
