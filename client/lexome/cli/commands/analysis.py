"""The commands that analyse a model on events or words."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

import lexome
from lexome.cli.options.common import (
    EncodingOption,
    EventPathsArgument,
    ModelNameOption,
    ScoreTypesOption,
    WordListsFlag,
    declare_repeatable_option,
    parse_output_format,
    parse_score_types,
)
from lexome.cli.options.connection import open_client, open_model
from lexome.cli.options.groups import inject_options
from lexome.cli.options.reader import EventReader, open_reader
from lexome.cli.options.settings import parse_settings
from lexome.cli.options.threshold import parse_threshold_rule
from lexome.cli.output import OutputFormat, print_csv, print_dataframe, print_json, print_notice, print_table
from lexome.operations.experiment_items import find_column
from lexome.operations.model_lookup import get_or_create_model
from lexome.packing import EventLike
from lexome_protos.errors import InvalidInputError, LexomeError
from lexome_protos.results import DEFAULT_EVALUATION_SCORE_TYPES
from lexome_protos.rules import ThresholdRule

_MAX_PRINTED_INTRUDER_COUNT = 8


@inject_options(reader=open_reader, rule=parse_threshold_rule, output_format=parse_output_format, model=open_model)
def evaluate_model(
    reader: EventReader,
    model: lexome.Model,
    rule: ThresholdRule,
    output_format: OutputFormat,
    paths: EventPathsArgument,
    score_types: ScoreTypesOption = None,
    are_word_lists: WordListsFlag = False,
    learn: Annotated[bool, typer.Option("--learn", help="Learn each event after it is tested.")] = False,
    per_event: Annotated[bool, typer.Option("--per-event", help="Print a row for each event.")] = False,
    precision_ranks: Annotated[
        list[int] | None, declare_repeatable_option("--precision-at", "A k for precision at k. Default: 1, 3 and 5.")
    ] = None,
    named_intruder_count: Annotated[
        int, typer.Option("--named-intruders", help="The number of intruders to list for each event.")
    ] = 10,
) -> None:
    """Classify the events of files, and compare the results with their outcomes."""
    events: Iterable[EventLike]
    if are_word_lists:
        events = reader.read_word_lists(paths)
    elif learn:
        events = reader.open_events(paths)
        reader.configure_for_training(events, model)
    else:
        events = reader.open_for_evaluation(paths, model)
    with _print_partial_rows_on_error(output_format):
        evaluations = model.evaluate(
            events,
            scores=parse_score_types(score_types, default=DEFAULT_EVALUATION_SCORE_TYPES),
            rule=rule,
            learn=learn,
            per_event=per_event,
            precision_at=precision_ranks or (),
            named_intruders=named_intruder_count,
        )
    if output_format == "json":
        print_json(evaluations if len(evaluations) > 1 else next(iter(evaluations.values())))
    elif per_event and (rows := evaluations.rows) is not None:
        print_dataframe(rows, output_format)
    else:
        _print_evaluations(evaluations, output_format)


def _print_evaluations(evaluations: lexome.Evaluations, output_format: OutputFormat) -> None:
    """Print the metrics. As a table, they have a column for each score type, and are followed by the intruders."""
    first_evaluation = next(iter(evaluations.values()))
    metric_rows: list[list[object]] = [["scores", *first_evaluation.metrics()]]
    decile_rows: list[list[object]] = [["intruders at quantile", *first_evaluation.intruder_deciles]]
    intruder_texts = {}
    for score_type, evaluation in evaluations.items():
        metric_rows.append([score_type, *evaluation.metrics().values()])
        decile_rows.append([score_type, *evaluation.intruder_deciles.values()])
        intruder_counts = list(evaluation.commonest_intruders.items())[:_MAX_PRINTED_INTRUDER_COUNT]
        intruder_texts[score_type] = ", ".join(f"{label} {count:,}" for label, count in intruder_counts)
    if output_format == "csv":
        print_csv(metric_rows)
        return
    print_table(zip(*metric_rows, strict=True))
    print()
    print_table(decile_rows)
    if any(intruder_texts.values()):
        print("\ncommonest intruders")
        print_table(intruder_texts.items())


@inject_options(output_format=parse_output_format, model=open_model)
def print_measures(
    model: lexome.Model,
    output_format: OutputFormat,
    path: Annotated[
        str,
        typer.Argument(
            metavar="FILE", help="One word per line, or a table with the columns word and, optionally, outcome."
        ),
    ],
    score_types: ScoreTypesOption = None,
    learn: Annotated[bool, typer.Option("--learn", help="Learn each row after it is measured.")] = False,
    group_column: Annotated[
        str | None,
        typer.Option(
            "--by",
            metavar="COLUMN",
            help="With --learn, use a temporary fork for each value of this column, such as each participant.",
        ),
    ] = None,
    encoding: EncodingOption = "utf-8",
) -> None:
    """Print each word's activation, prediction, rank, prior and diversity, together with the file's columns."""
    table = lexome.read_table(path, encoding=encoding)
    if table.empty:
        raise InvalidInputError(f"{path} has no words")
    if learn and find_column(table, "cues") and find_column(table, "frequency"):
        raise InvalidInputError(f"each row is one trial, but {path} has frequencies; expand them, or rename the column")
    scores = parse_score_types(score_types)
    with _print_partial_rows_on_error(output_format):
        rows = model.measures(table, scores=scores, learn=learn, by=group_column)
    print_dataframe(rows, output_format)
    unknown_outcomes = rows.loc[rows["outcome"].notna() & rows[scores[0]].isna(), "outcome"]
    if len(unknown_outcomes):
        print_notice(
            f"{len(unknown_outcomes):,} rows have no scores, because the model did not know their outcome, "
            f"such as {unknown_outcomes.iloc[0]}."
        )


@inject_options(reader=open_reader, settings=parse_settings, output_format=parse_output_format, client=open_client)
def print_learning_curves(
    reader: EventReader,
    client: lexome.Client,
    settings: dict[str, Any],
    output_format: OutputFormat,
    paths: EventPathsArgument,
    model_name: ModelNameOption,
    watched_outcomes: Annotated[list[str], declare_repeatable_option("--outcome", "An outcome to record.")],
    watched_inputs: Annotated[
        list[str] | None, declare_repeatable_option("--input", "A text whose scores are recorded.")
    ] = None,
    watched_cues: Annotated[
        list[str] | None, declare_repeatable_option("--cue", "A cue whose weights are recorded.")
    ] = None,
    events_per_point: Annotated[int, typer.Option("--every", help="The number of events between two points.")] = 100,
    score_types: ScoreTypesOption = None,
) -> None:
    """Learn the events of files, as `learn` does, and print learning curves."""
    events = reader.open_events(paths)
    model = get_or_create_model(client, model_name, settings)
    reader.configure_for_training(events, model)
    with _print_partial_rows_on_error(output_format):
        rows = model.watch(
            events,
            outcomes=watched_outcomes,
            inputs=watched_inputs or (),
            cues=watched_cues or (),
            every=events_per_point,
            scores=parse_score_types(score_types),
        )
    print_dataframe(rows, output_format)
    rows_without_value = rows[rows["value"].isna()]
    if len(rows_without_value):
        example_row = rows_without_value.iloc[0]
        print_notice(
            f"Some curves have no values: the model does not know the outcome {example_row['outcome']}, "
            f"or any cue of {example_row['input']}."
        )


@inject_options(reader=open_reader, rule=parse_threshold_rule, output_format=parse_output_format, model=open_model)
def prune_weights(
    reader: EventReader,
    model: lexome.Model,
    rule: ThresholdRule,
    output_format: OutputFormat,
    paths: Annotated[
        list[str] | None, typer.Argument(metavar="[FILE]...", help="Events on which to measure the loss of accuracy.")
    ] = None,
    weight_threshold: Annotated[
        float | None, typer.Option("--threshold", help="Keep the weights whose absolute value is above this.")
    ] = None,
    kept_weight_count: Annotated[
        int | None, typer.Option("--keep", help="Keep this many weights, those with the largest absolute values.")
    ] = None,
) -> None:
    """Print the largest weights of W, and the accuracy without the others. The model is not changed."""
    events = reader.open_for_evaluation(paths, model) if paths else ()
    result = model.prune(events, threshold=weight_threshold, keep=kept_weight_count, rule=rule)
    if output_format == "json":
        print_json(result)
        return
    print_dataframe(result.weights, output_format)
    print_notice(
        f"Kept {result.kept:,} of {result.total:,} weights, with absolute values above {result.threshold:.5g}."
    )
    if result.evaluations:
        full_metrics, pruned_metrics = (evaluation.metrics() for evaluation in result.evaluations.values())
        changes = ", ".join(
            f"{name} {full_metrics[name]:.4f} to {pruned_metrics[name]:.4f}"
            for name in ("jaccard", "precision", "recall")
        )
        print_notice(f"On {full_metrics['events']:,} events, the metrics of the activations change: {changes}.")


@contextmanager
def _print_partial_rows_on_error(output_format: OutputFormat) -> Iterator[None]:
    """Print the rows that an error carries, because events that have been learned cannot be measured again."""
    try:
        yield
    except (LexomeError, KeyboardInterrupt) as error:
        rows = getattr(error, "rows", None)
        if rows is not None:
            print_dataframe(rows, output_format)
        learned_count = getattr(error, "learned", 0)
        if learned_count:
            print_notice(f"Events learned and reported before this: {learned_count:,}.")
        raise
