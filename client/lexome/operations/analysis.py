"""Evaluation, pruning, measures and learning curves: running their RPCs, and converting the reports to results."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from lexome import results, wire_format
from lexome.operations import experiment_items
from lexome.operations.event_streaming import run_analysis
from lexome.operations.experiment_items import Items
from lexome.operations.learning import observe_learning
from lexome.operations.partial_results import attach_partial_result
from lexome.packing import EventLike, Input
from lexome.report_assembly import ReportAccumulator
from lexome.results import Evaluations, Pruned
from lexome.transport.connection import Connection
from lexome.wire_format import CUE_LABELS, CUE_VALUES, TEXT, PackedEvent
from lexome_protos import rules
from lexome_protos.errors import InvalidInputError
from lexome_protos.rules import ScoreType
from lexome_protos.v1 import lexome_pb2 as pb

if TYPE_CHECKING:
    from pandas import DataFrame

ScoreTypes = ScoreType | Sequence[ScoreType]


def score_types_to_message(score_types: ScoreTypes) -> list[pb.Scores.ValueType]:
    """Convert one score type, or a non-empty list or tuple of them. Raise InvalidInputError for any other value."""
    values: Sequence[Any] = score_types if isinstance(score_types, list | tuple) and score_types else [score_types]
    return [rules.score_type_to_message(value) for value in values]


def evaluate_events(
    connection: Connection,
    model_name: str,
    events: Iterable[EventLike],
    options: pb.Test,
    *,
    learn: bool,
    progress: bool | None,
) -> Evaluations:
    """Return an evaluation for each score type in `options`. See `Model.evaluate`."""
    if learn:
        observe_header = pb.ObserveRequest(model=model_name, test=options)
        reports = _observe_events(connection, observe_header, events, ReportAccumulator.build_dataframe, progress)
        if not reports.learned_count:
            raise InvalidInputError("there are no events")
    else:
        header = pb.EvaluateRequest(model=model_name, test=options)
        reports = run_analysis(connection, "Evaluate", header, events, title="Evaluating", progress=progress)
    return _parse_evaluations(reports, reports.build_dataframe() if options.per_event else None)


def _parse_evaluations(reports: ReportAccumulator, event_rows: "DataFrame | None" = None) -> Evaluations:
    evaluations = Evaluations()
    for message in reports.evaluations:
        rows = None if event_rows is None else event_rows[event_rows["scores"] == message.scores].reset_index(drop=True)
        evaluations[message.scores] = results.parse_evaluation(message, rows)
    return evaluations


def prune_weights(
    connection: Connection, header: pb.PruneRequest, events: Iterable[EventLike], *, progress: bool | None
) -> Pruned:
    """Run the Prune RPC, whose first request is `header`. See `Model.prune`."""
    reports = run_analysis(connection, "Prune", header, events, title="Pruning", progress=progress)
    evaluations = _parse_evaluations(reports)
    return results.from_message(
        Pruned,
        reports.pruning,
        weights=reports.build_dataframe(),
        evaluations=evaluations,
        jaccard_lost=evaluations["activation"].jaccard - evaluations["pruned"].jaccard if evaluations else None,
        **reports.model_version,
    )


def compute_measures(
    connection: Connection,
    model_name: str,
    items: Items,
    score_types: ScoreTypes,
    *,
    learn: bool,
    progress: bool | None,
    on_temporary_fork: bool = False,
) -> "DataFrame":
    """Return the table of `Model.measures`. With `on_temporary_fork`, learning does not change the model."""
    events = experiment_items.to_events(items)
    item_table = experiment_items.build_item_table(items)
    options = pb.Measures(scores=score_types_to_message(score_types))

    def build_table(reports: ReportAccumulator) -> "DataFrame":
        return _join_item_columns(item_table, reports.build_dataframe())

    if learn:
        observe_header = pb.ObserveRequest(model=model_name, measures=options, on_copy=on_temporary_fork)
        return build_table(_observe_events(connection, observe_header, events, build_table, progress))
    header = pb.MeasureRequest(model=model_name, measures=options)
    return build_table(run_analysis(connection, "Measure", header, events, title="Measuring", progress=progress))


def _join_item_columns(item_table: "DataFrame | None", measures: "DataFrame") -> "DataFrame":
    """Prepend each item's columns to its rows of `measures`. A column with a measure's name gets the suffix _given."""
    if item_table is None or measures.empty:
        return measures
    item_rows = item_table.iloc[measures["event"].to_numpy() - 1].drop(columns="outcome", errors="ignore")
    item_rows = item_rows.rename(columns={name: f"{name}_given" for name in item_rows if name in measures.columns})
    table = item_rows.assign(**{str(name): measures[name].to_numpy() for name in measures.columns})
    table.attrs = measures.attrs
    return table


def compute_measures_by_group(
    connection: Connection,
    model_name: str,
    trials: Items,
    score_types: ScoreTypes,
    *,
    group_column: str,
    progress: bool | None,
) -> "DataFrame":
    """Measure and learn the trials of each value of `group_column` on a temporary fork. Rows keep the trials' order."""
    import pandas

    if not isinstance(trials, pandas.DataFrame):
        raise InvalidInputError("`by` names a column, so the trials must be a table")
    group_keys = trials[experiment_items.require_column(trials, group_column)]
    if group_keys.isna().any() or (group_keys == "").any():
        raise InvalidInputError(f"the column {group_column} has missing values")
    experiment_items.to_events(trials)  # validates the table before the first fork
    group_tables = []
    for row_indices in group_keys.groupby(group_keys.to_numpy(), sort=False).indices.values():
        group_trials = trials.iloc[row_indices]
        try:
            measures = compute_measures(
                connection, model_name, group_trials, score_types, learn=True, progress=progress, on_temporary_fork=True
            )
        except BaseException as error:
            # Only a fork has learned, so this replaces any note and count of learned events.
            group_key = group_keys.iloc[row_indices[0]]
            error.__notes__ = [f"This occurred for {group_column} {group_key!r}, whose trials are numbered from 1."]
            attach_partial_result(error, learned_count=0, rows=None)
            raise
        group_tables.append(measures.assign(event=row_indices[measures["event"].to_numpy() - 1] + 1))
    return pandas.concat(group_tables).sort_values("event", kind="stable") if group_tables else pandas.DataFrame()


def record_learning_curves(
    connection: Connection,
    model_name: str,
    events: Iterable[EventLike],
    inputs: Iterable[Input],
    options: pb.Watch,
    *,
    progress: bool | None,
) -> "DataFrame":
    """Store `inputs` in `options`, learn `events`, and return the table of `Model.watch`."""
    packed_inputs = list(wire_format.pack_inputs([inputs] if isinstance(inputs, str) else inputs))
    options.inputs.CopyFrom(wire_format.fill_batch(pb.ObserveRequest(), packed_inputs).batch)
    input_names = [*map(_format_input, packed_inputs), *options.cues]

    def build_table(reports: ReportAccumulator) -> "DataFrame":
        curves = reports.build_dataframe()
        if not curves.empty:
            # A curve is 0 until its labels first occur, and stays missing if they never do.
            has_values = curves.groupby(["input", "outcome", "scores"])["value"].transform("count") > 0
            curves["value"] = curves["value"].mask(has_values & curves["value"].isna(), 0)
            curves["input"] = [input_names[index] for index in curves["input"]]
        return curves

    header = pb.ObserveRequest(model=model_name, watch=options)
    return build_table(_observe_events(connection, header, events, build_table, progress))


def _format_input(packed_input: PackedEvent) -> str:
    """Return the input's text, or its cues as "a_b" or "a=1_b=0.5"."""
    cues = packed_input[CUE_LABELS].decode().split("\0")
    values = packed_input[CUE_VALUES]
    return packed_input[TEXT] or "_".join(map("{}={:g}".format, cues, values) if values else cues)


def _observe_events(
    connection: Connection,
    header: pb.ObserveRequest,
    events: Iterable[EventLike],
    build_table: Callable[[ReportAccumulator], "DataFrame"],
    progress: bool | None,
) -> ReportAccumulator:
    """Learn `events` and return the reports. An exception gets the completed rows, as converted by `build_table`."""
    reports = ReportAccumulator()
    try:
        observe_learning(connection, header, events, reports, progress=progress)
    except BaseException as error:
        rows = build_table(reports) if reports.tables else None
        attach_partial_result(error, learned_count=reports.learned_count, rows=rows)
        raise
    return reports
