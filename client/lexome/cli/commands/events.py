"""The command that converts input files to event files."""

from pathlib import Path
from typing import Annotated, Any

import typer

import lexome
from lexome.cli.options.common import EventPathsArgument, JsonFlag
from lexome.cli.options.groups import inject_options
from lexome.cli.options.reader import EventReader, open_reader
from lexome.cli.options.settings import select_settings_options
from lexome.cli.output import print_notice
from lexome_protos.errors import InvalidInputError


@inject_options(reader=open_reader, settings=select_settings_options("ngrams", "word_cues", "case", "duplicates"))
def write_events(
    reader: EventReader,
    settings: dict[str, Any],
    paths: EventPathsArgument,
    output_path: Annotated[
        str,
        typer.Option(
            "--output", "-o", metavar="FILE", help="The file to write, such as events.tab.gz, or - for standard output."
        ),
    ] = "-",
    as_json: JsonFlag = False,
) -> None:
    """Write the events of files in pyndl's format, or as JSON Lines."""
    events = reader.open_events(paths)
    input_paths = (Path(path).expanduser() for path in paths if path != "-")
    if Path(output_path).exists() and any(map(Path(output_path).samefile, input_paths)):
        raise InvalidInputError(f"cannot write {output_path}: it is one of the inputs")
    event_count = lexome.write(events, output_path, as_json=as_json, **settings)
    if output_path != "-":
        print_notice(f"Wrote {event_count:,} events.")
