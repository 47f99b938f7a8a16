"""The commands that print a model's weights or hidden activations."""

from typing import Annotated

import typer

import lexome
from lexome.cli.options.common import EventPathsArgument, JsonFlag, declare_repeatable_option
from lexome.cli.options.connection import open_model
from lexome.cli.options.groups import inject_options
from lexome.cli.options.reader import EventReader, open_reader
from lexome.cli.output import print_matrix

OutcomeRowsOption = Annotated[list[str] | None, declare_repeatable_option("--outcome", "Select this outcome's row.")]


@inject_options(model=open_model)
def print_weights(
    model: lexome.Model,
    outcomes: OutcomeRowsOption = None,
    cues: Annotated[list[str] | None, declare_repeatable_option("--cue", "Select this cue's column.")] = None,
    solved: Annotated[bool, typer.Option("--solved", help="Print the weights of the solved scores.")] = False,
    layer_index: Annotated[
        int | None,
        typer.Option("--layer", help="Print the weights into this layer, counted from 0. The output layer is -1."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Print W, or a slice of it, as CSV."""
    weights = model.weights(outcomes=outcomes, cues=cues, solved=solved, layer=layer_index)
    print_matrix(weights, "json" if as_json else "csv")


@inject_options(model=open_model)
def print_decision_matrix(
    model: lexome.Model,
    outcomes: OutcomeRowsOption = None,
    input_outcomes: Annotated[
        list[str] | None, declare_repeatable_option("--input", "Select the column of this outcome's activation.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Print D, or a slice of it, as CSV."""
    print_matrix(model.decision(outcomes=outcomes, inputs=input_outcomes), "json" if as_json else "csv")


@inject_options(reader=open_reader, model=open_model)
def print_hidden_activations(
    reader: EventReader,
    model: lexome.Model,
    paths: EventPathsArgument,
    layer_index: Annotated[
        int | None,
        typer.Option("--layer", help="The hidden layer, counted from 0. Default: the recurrent layer, or the last."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Print a hidden layer's activations for the events of files, as CSV."""
    activations = model.hidden(reader.open_for_evaluation(paths, model), layer=layer_index)
    print_matrix(activations, "json" if as_json else "csv")
