"""Converting results to messages that are each small enough for a client with gRPC's default limit of 4 MiB."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import Message

from lexome_protos import settings
from lexome_protos.file_transfer import CHUNK_SIZE_BYTES
from lexome_protos.results import Evaluation, Info, Receipt
from lexome_protos.v1 import lexome_pb2 as pb
from lexome_server.analysis.pruning import PruningSummary
from lexome_server.analysis.result_chunks import MatrixChunk, MatrixHeader, TableChunk
from lexome_server.numerics.sparse_batch import Indices
from lexome_server.operations.classification import ClassificationBatch

MessageT = TypeVar("MessageT", bound=Message)

_MAX_SETTINGS_BYTES = 3 * 2**20
# Estimates of encoded sizes, without the characters of labels.
_SETTINGS_ENTRY_BYTES = 15  # tags, lengths and an alpha
_CLASSIFIED_INPUT_BYTES = 32  # its counts and its table revision
_CLASSIFIED_LABEL_BYTES = 12  # a tag, a length and a score
_TABLE_ELEMENT_BYTES = 10
_TYPICAL_MAX_CHARACTER_BYTES = 3  # in UTF-8. CHUNK_SIZE_BYTES leaves a margin for longer characters.
_MAX_CHARACTER_BYTES = 4


@dataclass(frozen=True)
class ModelVersion:
    """The state of the model that an analysis used, which is the last part of its result."""

    events_seen: int
    revision: int


ResultPart = TableChunk | MatrixHeader | MatrixChunk | Evaluation | PruningSummary | ModelVersion


def to_message(message_type: type[MessageT], result: object, **overrides: Any) -> MessageT:
    """Build a message whose fields are `overrides`, and otherwise the attributes of `result` with the same names."""
    field_names = (name for name in message_type.DESCRIPTOR.fields_by_name if name not in overrides)
    return message_type(**{name: getattr(result, name) for name in field_names}, **overrides)


def build_model_info(info: Info, full_settings: bool = False) -> pb.ModelInfo:
    """Without `full_settings`, the settings' label lists are omitted if they would make the response too large."""
    setting_values = info.settings.get_applicable_values()
    labels = chain(info.settings.cue_alphas, info.settings.outcomes or ())
    label_bytes = sum(len(label.encode()) + _SETTINGS_ENTRY_BYTES for label in labels)
    is_truncated = label_bytes > _MAX_SETTINGS_BYTES and not full_settings
    if is_truncated:
        setting_values |= {"cue_alphas": None, "outcomes": None}
    return to_message(pb.ModelInfo, info, settings=settings.to_message(setting_values), settings_truncated=is_truncated)


def build_receipt(receipt: Receipt) -> pb.Receipt:
    return to_message(pb.Receipt, receipt, finishing=None)


def build_classification(batch: ClassificationBatch) -> pb.Classification:
    """Convert the result for a single input."""
    return to_message(
        pb.Classification,
        batch,
        scores=batch.scores.tolist(),
        cue_count=batch.cue_counts[0],
        table_revision=next(iter(batch.table_revisions), None),
    )


def iter_classify_many_responses(batch: ClassificationBatch) -> Iterator[pb.ClassifyManyResponse]:
    """Yield the results of consecutive inputs, in responses of about CHUNK_SIZE_BYTES. No input is split."""
    outcome_offsets = np.r_[0, batch.outcome_counts.cumsum()]
    unknown_cue_offsets = np.r_[0, batch.unknown_counts.cumsum()]
    input_bytes = (
        _CLASSIFIED_INPUT_BYTES
        + _estimate_label_list_bytes(batch.outcomes, outcome_offsets)
        + _estimate_label_list_bytes(batch.unknown_cues, unknown_cue_offsets)
    )
    for inputs in _split_by_size(input_bytes):
        outcomes = slice(outcome_offsets[inputs.start], outcome_offsets[inputs.stop])
        unknown_cues = slice(unknown_cue_offsets[inputs.start], unknown_cue_offsets[inputs.stop])
        yield to_message(
            pb.ClassifyManyResponse,
            batch,
            outcome_counts=batch.outcome_counts[inputs].tolist(),
            outcomes=batch.outcomes[outcomes],
            scores=batch.scores[outcomes].tolist(),
            unknown_counts=batch.unknown_counts[inputs].tolist(),
            unknown_cues=batch.unknown_cues[unknown_cues],
            cue_counts=batch.cue_counts[inputs].tolist(),
            table_revisions=batch.table_revisions[inputs],
        )


def split_result_part(part: ResultPart) -> Iterator[ResultPart]:
    """Split a table or matrix chunk into parts of about one response, so that a slow client pins little memory."""
    if isinstance(part, dict):
        for rows in _split_table_rows(part):
            yield {name: column[rows] for name, column in part.items()}
    elif isinstance(part, MatrixChunk):
        yield from _split_matrix_chunk(part)
    else:
        yield part


def iter_reports(part: ResultPart) -> Iterator[pb.Report]:
    """Yield the reports that together contain `part`. A table without columns has none."""
    match part:
        case dict():
            yield from (pb.Report(rows=build_table(part, rows)) for rows in _split_table_rows(part))
        case MatrixHeader() | MatrixChunk():
            yield from (pb.Report(matrix=piece) for piece in iter_matrix_pieces(part))
        case Evaluation():
            yield pb.Report(evaluations=[_build_evaluation(part)])
        case PruningSummary():
            yield pb.Report(pruning=to_message(pb.Pruning, part))
        case ModelVersion():
            yield pb.Report(events_seen=part.events_seen, revision=part.revision)


def build_table(table: TableChunk, rows: slice = slice(None)) -> pb.Table:
    """Convert the rows `rows` of `table`, without a limit on the message's size."""
    message = pb.Table()
    for name, column in table.items():
        column_message = message.columns.add(name=name)
        values = column[rows]
        if isinstance(values, list):
            column_message.texts.cells.extend(values)
        elif isinstance(values, tuple):
            column_message.lists.cells.extend(pb.Labels(labels=labels) for labels in values)
        elif values.dtype.kind == "f":
            column_message.numbers.cells.extend(values.tolist())
        else:
            column_message.counts.cells.extend(values.tolist())
    return message


def iter_matrix_pieces(part: MatrixHeader | MatrixChunk) -> Iterator[pb.MatrixPiece]:
    """Yield the messages for a header's dtype and labels, or for a chunk's elements."""
    if isinstance(part, MatrixChunk):
        yield from (pb.MatrixPiece(cells=chunk.elements.tobytes()) for chunk in _split_matrix_chunk(part))
    else:
        yield pb.MatrixPiece(dtype=part.dtype, events_seen=part.events_seen, revision=part.revision)
        yield from (pb.MatrixPiece(rows=labels) for labels in _split_labels(part.rows))
        yield from (pb.MatrixPiece(columns=labels) for labels in _split_labels(part.columns))


def _build_evaluation(evaluation: Evaluation) -> pb.Evaluation:
    return to_message(
        pb.Evaluation,
        evaluation,
        intruder_deciles=evaluation.intruder_deciles.values(),
        ratio_deciles=evaluation.ratio_deciles.values(),
        commonest_intruders=[
            pb.Evaluation.Intruder(outcome=outcome, events=event_count)
            for outcome, event_count in evaluation.commonest_intruders.items()
        ],
    )


def _split_matrix_chunk(chunk: MatrixChunk) -> Iterator[MatrixChunk]:
    elements = chunk.elements.ravel()
    element_count = CHUNK_SIZE_BYTES // elements.itemsize
    for start in range(0, len(elements), element_count):
        yield MatrixChunk(elements[start : start + element_count])


def _split_labels(labels: list[str]) -> Iterator[list[str]]:
    max_label_bytes = _MAX_CHARACTER_BYTES * max(map(len, labels), default=1)
    label_count = max(1, CHUNK_SIZE_BYTES // max_label_bytes)
    for start in range(0, len(labels), label_count):
        yield labels[start : start + label_count]


def _split_table_rows(table: TableChunk) -> list[slice]:
    if not table:
        return []
    row_count = len(next(iter(table.values())))
    row_bytes = np.full(row_count, _TABLE_ELEMENT_BYTES * len(table))
    for column in table.values():
        if isinstance(column, list):
            row_bytes += _estimate_string_bytes(column)
        elif isinstance(column, tuple):
            row_bytes += _estimate_string_bytes(map("  ".join, column))  # a separator counts as a tag and a length
    return _split_by_size(row_bytes)


def _split_by_size(item_bytes: Indices) -> list[slice]:
    """Return at least one slice of consecutive items. Each has about CHUNK_SIZE_BYTES, plus its first item."""
    boundaries = np.flatnonzero(np.diff(item_bytes.cumsum() // CHUNK_SIZE_BYTES)) + 1
    return [slice(start, stop) for start, stop in pairwise([0, *boundaries.tolist(), len(item_bytes)])]


def _estimate_label_list_bytes(labels: list[str], offsets: Indices) -> Indices:
    """Return the encoded size of each `labels[offsets[i] : offsets[i + 1]]` in a ClassifyManyResponse."""
    cumulative_bytes = np.r_[0, (_estimate_string_bytes(labels) + _CLASSIFIED_LABEL_BYTES).cumsum()]
    list_bytes: Indices = np.diff(cumulative_bytes[offsets])
    return list_bytes


def _estimate_string_bytes(strings: Iterable[str]) -> Indices:
    return _TYPICAL_MAX_CHARACTER_BYTES * np.fromiter(map(len, strings), np.int64)
