"""The command that compares several models on the same events."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from string import ascii_letters
from typing import Annotated, Any

import typer

import lexome
from lexome.cli.options.common import EventPathsArgument, declare_repeatable_option, parse_output_format
from lexome.cli.options.connection import open_client
from lexome.cli.options.figure import create_figure_saver, import_plots
from lexome.cli.options.groups import inject_options
from lexome.cli.options.reader import EventReader, open_reader
from lexome.cli.options.settings import select_settings_options
from lexome.cli.options.threshold import parse_threshold_rule
from lexome.cli.output import OutputFormat, print_dataframe, print_json, print_notice, print_table
from lexome.cli.terminal_chart import iter_chart_lines
from lexome.comparing import Comparison
from lexome.operations.comparison import (
    DEFAULT_KINDS,
    DEFAULT_PLOT_METRICS,
    DEFAULT_POINT_COUNT,
    METRICS,
    validate_metrics,
)
from lexome_protos.errors import LexomeError
from lexome_protos.rules import ThresholdRule

_KIND_HELP = (
    f"A model kind with optional settings, such as 'backprop hidden=50 eta=0.2'. Default: {', '.join(DEFAULT_KINDS)}."
)


@inject_options(
    reader=open_reader,
    shared_settings=select_settings_options("dtype", "duplicates", "outcomes", "ngrams", "word_cues", "case"),
    rule=parse_threshold_rule,
    output_format=parse_output_format,
    client=open_client,
)
def compare_models(
    reader: EventReader,
    client: lexome.Client,
    shared_settings: dict[str, Any],
    rule: ThresholdRule,
    output_format: OutputFormat,
    paths: EventPathsArgument,
    candidates: Annotated[list[str] | None, declare_repeatable_option("--kind", _KIND_HELP)] = None,
    requested_metrics: Annotated[
        list[str] | None, declare_repeatable_option("--metric", f"A metric to plot: {', '.join(METRICS)}.")
    ] = None,
    point_count: Annotated[int, typer.Option("--points", help="The number of points per curve.")] = DEFAULT_POINT_COUNT,
    only_curves: Annotated[bool, typer.Option("--curves", help="Print only the points of the curves.")] = False,
    figure_path: Annotated[
        Path | None, typer.Option("--output", "-o", help="Also save the curves as an image.")
    ] = None,
) -> None:
    """Test and then learn each event with several temporary models, and print their curves."""
    metrics = validate_metrics(requested_metrics or DEFAULT_PLOT_METRICS)
    save_figure = create_figure_saver(figure_path) if figure_path else None
    with _raise_system_exit_on_sigterm():
        comparison = client.compare(
            reader.open_events(paths), candidates or DEFAULT_KINDS, rule=rule, points=point_count, **shared_settings
        )
    if only_curves or output_format == "csv":
        print_dataframe(comparison.curves if only_curves else comparison.table, output_format)
    elif output_format == "json":
        print_json(comparison)
    else:
        _print_charts_and_summary(comparison, metrics)
    failed_rows = comparison.table.dropna(subset="failure")
    for candidate, failure in zip(failed_rows["kind"], failed_rows["failure"], strict=True):
        print_notice(f"{candidate} stopped: {failure}")
    if save_figure:
        save_figure(import_plots().comparison(comparison, metrics))
    if len(failed_rows) == len(comparison.table):
        raise LexomeError("no kind learned all the events")


@contextmanager
def _raise_system_exit_on_sigterm() -> Iterator[None]:
    """Unwind the stack on SIGTERM. The default action would end the process without deleting the temporary models."""
    previous_handler = signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _print_charts_and_summary(comparison: Comparison, metrics: list[str]) -> None:
    table = comparison.table
    markers = dict(zip(table["kind"], cycle(ascii_letters)))
    if len(comparison.curves):
        for metric in metrics:
            print(*iter_chart_lines(comparison, metric, markers), "", sep="\n")
    column_names = ["kind", "events", *metrics, *(f"final_{metric}" for metric in metrics), "seconds"]
    summary = table.assign(seconds=table["seconds"].round(2))[column_names]
    rows = [[markers[row[0]], *row] for row in summary.itertuples(index=False)]
    print_table([["", *column_names], *rows])
