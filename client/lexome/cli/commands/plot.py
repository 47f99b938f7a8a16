"""The subcommands of `lexome plot`."""

from dataclasses import replace
from typing import Annotated

import typer

import lexome
from lexome.cli.commands.semantic_space import PairsPathOption, correlate_pairs, open_space
from lexome.cli.options.common import (
    CuesOption,
    EncodingOption,
    EventPathsArgument,
    ScoreTypeOption,
    ScoreTypesOption,
    TextArgument,
    WordListsFlag,
    parse_score_types,
    select_input,
)
from lexome.cli.options.connection import open_model
from lexome.cli.options.figure import FigureSaver, create_figure_saver, import_plots
from lexome.cli.options.groups import inject_options
from lexome.cli.options.reader import EventReader, open_reader
from lexome.cli.options.threshold import parse_expected_rank_rule
from lexome_protos.errors import InvalidInputError

app = typer.Typer(help="Plot learning curves, intruders, ranks, or similarity against ratings.", no_args_is_help=True)


@app.command("curves")
@inject_options(save_figure=create_figure_saver)
def plot_learning_curves(
    save_figure: FigureSaver,
    path: Annotated[str, typer.Argument(metavar="FILE", help="The output of `lexome watch --csv`.")],
    encoding: EncodingOption = "utf-8",
) -> None:
    """Plot learning curves."""
    save_figure(import_plots().curves(lexome.read_table(path, columns=["events_seen"], encoding=encoding)))


@app.command("intruders")
@inject_options(reader=open_reader, save_figure=create_figure_saver, model=open_model)
def plot_intruders(
    reader: EventReader,
    model: lexome.Model,
    save_figure: FigureSaver,
    paths: EventPathsArgument,
    score_types: ScoreTypesOption = None,
    are_word_lists: WordListsFlag = False,
) -> None:
    """Plot the deciles of the number of intruders in the events of files."""
    events = reader.read_word_lists(paths) if are_word_lists else reader.open_for_evaluation(paths, model)
    save_figure(import_plots().intruders(model.evaluate(events, scores=parse_score_types(score_types))))


@app.command("ranks")
@inject_options(save_figure=create_figure_saver, rule=parse_expected_rank_rule, model=open_model)
def plot_ranks(
    model: lexome.Model,
    save_figure: FigureSaver,
    rule: lexome.ExpectedRank,
    text: TextArgument = None,
    cues: CuesOption = None,
    score_type: ScoreTypeOption = "prediction",
    rank_count: Annotated[int, typer.Option("--depth", help="The number of ranks to plot.")] = 25,
) -> None:
    """Plot an input's highest scores against those expected by chance."""
    model_input = select_input(text, cues)
    observed = model.classify(model_input, scores=score_type, rule=lexome.Top(rank_count))
    if not observed.cue_count:
        raise InvalidInputError("the model knows none of the input's cues")
    # The literal rule uses the same samples, and its table includes every rank.
    expected = model.expected_ranks(observed.cue_count, scores=score_type, rule=replace(rule, literal=True))
    accepted_count = len(model.classify(model_input, scores=score_type, rule=rule).outcomes)
    save_figure(import_plots().ranks(expected, observed, accepted_count if accepted_count <= rank_count else None))


@app.command("similarity")
@inject_options(reader=open_reader, save_figure=create_figure_saver, model=open_model)
def plot_similarity(
    reader: EventReader,
    model: lexome.Model,
    save_figure: FigureSaver,
    paths: EventPathsArgument,
    pairs_path: PairsPathOption,
    rating_column: Annotated[
        str, typer.Option("--rating", metavar="COLUMN", help="The column of the pairs table that has the ratings.")
    ] = "rating",
    score_type: ScoreTypeOption = "prediction",
) -> None:
    """Plot the ratings of pairs against their correlations over the events of files."""
    table = correlate_pairs(open_space(reader, model, paths, score_type), pairs_path, reader.options.encoding)
    save_figure(import_plots().similarity(table, rating_column))
