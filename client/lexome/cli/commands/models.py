"""The commands that create, configure, describe, transfer and delete models."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import lexome
from lexome.cli.options.common import EncodingOption, JsonFlag, ModelNameOption
from lexome.cli.options.connection import open_client, open_model
from lexome.cli.options.groups import inject_options
from lexome.cli.options.settings import parse_settings
from lexome.cli.output import print_json, print_notice, print_result, print_table
from lexome.results import ModelList


@inject_options(settings=parse_settings, client=open_client)
def create_model(
    client: lexome.Client, settings: dict[str, Any], model_name: ModelNameOption, as_json: JsonFlag = False
) -> None:
    """Create an empty model."""
    print_result(client.create(model_name, **settings).info(), as_json)


@inject_options(settings=parse_settings, model=open_model)
def configure_model(model: lexome.Model, settings: dict[str, Any], as_json: JsonFlag = False) -> None:
    """Change a model's settings for subsequent events."""
    print_result(model.configure(**settings), as_json)


@inject_options(model=open_model)
def print_model_info(model: lexome.Model, as_json: JsonFlag = False) -> None:
    """Print a model's size and settings."""
    print_result(model.info(), as_json)


@inject_options(model=open_model)
def fork_model(
    model: lexome.Model,
    copy_name: Annotated[str, typer.Argument(metavar="NAME", help="The name of the copy.")],
    as_json: JsonFlag = False,
) -> None:
    """Create an independent copy of a model."""
    print_result(model.fork(copy_name).info(), as_json)


@inject_options(model=open_model)
def export_model(
    model: lexome.Model, path: Annotated[Path, typer.Argument(metavar="FILE", help="The file to write.")]
) -> None:
    """Write a model as a checkpoint file, which pyndl and xarray can also open."""
    model.export(path)


@inject_options(settings=parse_settings, client=open_client)
def import_model(
    client: lexome.Client,
    settings: dict[str, Any],
    path: Annotated[Path, typer.Argument(metavar="FILE", help="The file to import.")],
    model_name: ModelNameOption,
    encoding: EncodingOption = "utf-8",
    as_json: JsonFlag = False,
) -> None:
    """Create a model from a checkpoint file, from pyndl's weights, or from R's weights as CSV."""
    print_result(client.import_model(model_name, path, encoding=encoding, **settings).info(), as_json)


@inject_options(client=open_client)
def list_models(
    client: lexome.Client,
    with_status: Annotated[bool, typer.Option("--status", help="Add each model's status and error.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """List the models. Those with errors are also reported on standard error."""
    model_list = client.models()
    if with_status and as_json:
        print_json([{"name": name, **asdict(entry)} for name, entry in model_list.statuses.items()])
    elif with_status:
        print_table([name, entry.status, entry.error] for name, entry in model_list.statuses.items())
    else:
        if as_json:
            print_json(list(model_list))
        else:
            print_table([name] for name in model_list)
        print_model_errors(model_list)


def print_model_errors(model_list: ModelList) -> None:
    """Print a line to standard error for each model that is damaged, failed or exhausted."""
    for name, entry in model_list.statuses.items():
        if entry.error:
            print_notice(f"model {name!r} is {entry.status}: {entry.error}")


@inject_options(client=open_client)
def delete_model(
    client: lexome.Client,
    model_name: ModelNameOption,
    is_confirmed: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")] = False,
) -> None:
    """Delete a model and all its checkpoints."""
    if not is_confirmed:
        typer.confirm(f"Delete model {model_name!r} and all its checkpoints?", abort=True, err=True)
    client.delete(model_name)
