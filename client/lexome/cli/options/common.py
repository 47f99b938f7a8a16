"""Individual options and arguments that several commands share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from lexome.cli.output import OutputFormat
from lexome.io.formats.word_list import read_rows
from lexome_protos.errors import InvalidInputError
from lexome_protos.results import DEFAULT_MEASURE_SCORE_TYPES
from lexome_protos.rules import ScoreType


def declare_repeatable_option(flag: str, help_text: str, metavar: str | None = None) -> Any:
    """Return a typer option for a parameter whose type is a list."""
    return typer.Option(flag, help=f"{help_text} Can be repeated.", metavar=metavar, show_default=False)


JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ModelNameOption = Annotated[str, typer.Option("--model", "-m", envvar="LEXOME_MODEL", help="The name of the model.")]
EventPathsArgument = Annotated[
    list[str], typer.Argument(metavar="FILE...", help="Event files, tables or raw text. The path - is standard input.")
]
TextArgument = Annotated[str | None, typer.Argument(metavar="TEXT", help="The input text.")]
CuesOption = Annotated[list[str] | None, declare_repeatable_option("--cue", "A cue of the input, instead of a text.")]
ScoreTypeOption = Annotated[ScoreType, typer.Option("--scores", help="The score type.")]
ScoreTypesOption = Annotated[
    list[str] | None,
    declare_repeatable_option("--scores", "A score type: activation, prediction or solved.", metavar="TYPE"),
]
EncodingOption = Annotated[str, typer.Option("--encoding", help="The text encoding of the word list or table.")]
WordListsFlag = Annotated[
    bool, typer.Option("--words", help="Read the files as word lists, and test each word in isolation.")
]


def parse_output_format(
    as_json: JsonFlag = False, as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False
) -> OutputFormat:
    if as_json and as_csv:
        raise InvalidInputError("specify --json or --csv, not both")
    if as_json:
        return "json"
    return "csv" if as_csv else "table"


def parse_score_types(
    option_values: list[str] | None, default: Sequence[ScoreType] = DEFAULT_MEASURE_SCORE_TYPES
) -> list[ScoreType]:
    """Split the values of `--scores` at commas. The client validates the resulting names."""
    return cast(list[ScoreType], [name for value in option_values or default for name in value.split(",")])


def select_input(text: str | None, cues: list[str] | None) -> str | list[str]:
    """Return the `text` argument or the values of `--cue`. Raise InvalidInputError unless exactly one is specified."""
    if (text is None) == (cues is None):
        raise InvalidInputError("specify either a text or --cue options")
    return cues or text or ""


def read_outcome_list(path: Path, encoding: str = "utf-8") -> list[str]:
    """Return the non-empty labels in a word list, or in a table's column `outcome` or `word`."""
    header, *rows = read_rows(path, ["outcome", "word"], encoding)
    column_names = [name.lower() for name in header]
    column_index = column_names.index("outcome" if "outcome" in column_names else "word")
    return [row[column_index] for row in rows if row[column_index]]
