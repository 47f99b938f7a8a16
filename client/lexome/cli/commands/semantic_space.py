"""The commands that query the semantic space."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import lexome
from lexome.cli.options.common import (
    EventPathsArgument,
    ScoreTypeOption,
    declare_repeatable_option,
    parse_output_format,
    read_outcome_list,
)
from lexome.cli.options.connection import open_model
from lexome.cli.options.groups import inject_options
from lexome.cli.options.reader import EventReader, open_reader
from lexome.cli.output import OutputFormat, print_dataframe, print_matrix, print_notice
from lexome.semantic_space import PAIR_COLUMNS
from lexome_protos.errors import InvalidInputError
from lexome_protos.rules import ScoreType

if TYPE_CHECKING:
    import pandas

PairsPathOption = Annotated[
    str, typer.Option("--pairs", metavar="FILE", help="A table with the columns word1 and word2, or lemma1 and lemma2.")
]


@dataclass
class OutcomeSelection:
    """The options that select outcomes individually or from a file."""

    outcomes: Annotated[list[str] | None, declare_repeatable_option("--outcome", "Select this outcome.")] = None
    outcome_list_path: Annotated[
        Path | None, typer.Option("--outcomes", metavar="FILE", help="Select the outcomes that this file lists.")
    ] = None

    def read_outcomes(self, encoding: str) -> list[str] | None:
        """Return the outcomes of both options, or None if neither is specified."""
        if self.outcome_list_path is None:
            return self.outcomes
        return [*(self.outcomes or []), *read_outcome_list(self.outcome_list_path, encoding)]


def open_space(reader: EventReader, model: lexome.Model, paths: list[str], score_type: ScoreType) -> lexome.Space:
    """Return the semantic space of `model` over the events at `paths`."""
    return model.space(reader.open_for_evaluation(paths, model), scores=score_type)


def correlate_pairs(space: lexome.Space, pairs_path: str, encoding: str) -> "pandas.DataFrame":
    """Return the table at `pairs_path` with the column `correlation`, and print a notice if values are missing."""
    table = space.similarity(lexome.read_table(pairs_path, columns=PAIR_COLUMNS[0], encoding=encoding))
    missing_count = int(table["correlation"].isna().sum())
    if missing_count:
        print_notice(
            f"{missing_count:,} of {len(table):,} pairs have no correlation: "
            "an outcome is unknown, or its score is constant."
        )
    return table


@inject_options(reader=open_reader, output_format=parse_output_format, model=open_model)
def print_similarities(
    reader: EventReader,
    model: lexome.Model,
    output_format: OutputFormat,
    paths: EventPathsArgument,
    pairs_path: PairsPathOption,
    score_type: ScoreTypeOption = "prediction",
) -> None:
    """Print the correlations of pairs of outcomes over the events of files."""
    space = open_space(reader, model, paths, score_type)
    print_dataframe(correlate_pairs(space, pairs_path, reader.options.encoding), output_format)


@inject_options(reader=open_reader, selection=OutcomeSelection, output_format=parse_output_format, model=open_model)
def print_neighbours(
    reader: EventReader,
    model: lexome.Model,
    selection: OutcomeSelection,
    output_format: OutputFormat,
    paths: EventPathsArgument,
    neighbour_count: Annotated[int, typer.Option("-k", help="The number of neighbours per outcome.")] = 10,
    score_type: ScoreTypeOption = "prediction",
) -> None:
    """Print the most correlated outcomes over the events of files, for the selected outcomes or for all."""
    space = open_space(reader, model, paths, score_type)
    print_dataframe(space.neighbours(selection.read_outcomes(reader.options.encoding), neighbour_count), output_format)


@inject_options(reader=open_reader, selection=OutcomeSelection, output_format=parse_output_format, model=open_model)
def print_correlations(
    reader: EventReader,
    model: lexome.Model,
    selection: OutcomeSelection,
    output_format: OutputFormat,
    paths: EventPathsArgument,
    score_type: ScoreTypeOption = "prediction",
) -> None:
    """Print the correlation matrix of the selected outcomes over the events of files."""
    outcomes = selection.read_outcomes(reader.options.encoding)
    if not outcomes:
        raise InvalidInputError("specify the outcomes with --outcome or --outcomes")
    print_matrix(open_space(reader, model, paths, score_type).correlations(outcomes), output_format)


@inject_options(reader=open_reader, selection=OutcomeSelection, output_format=parse_output_format, model=open_model)
def print_vectors(
    reader: EventReader,
    model: lexome.Model,
    selection: OutcomeSelection,
    output_format: OutputFormat,
    paths: EventPathsArgument,
    dimension_count: Annotated[
        int | None, typer.Option("--dimensions", help="Print this many principal components instead of the events.")
    ] = None,
    score_type: ScoreTypeOption = "prediction",
) -> None:
    """Print the vectors of outcomes: their scores in the events of files, or the principal components of those."""
    space = open_space(reader, model, paths, score_type)
    vectors = space.vectors(selection.read_outcomes(reader.options.encoding), dimensions=dimension_count)
    print_matrix(vectors, output_format)
