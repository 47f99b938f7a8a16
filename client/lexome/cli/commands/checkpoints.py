"""The commands that manage named checkpoints."""

from typing import Annotated

import typer

import lexome
from lexome.cli.options.common import JsonFlag
from lexome.cli.options.connection import open_model
from lexome.cli.options.groups import inject_options
from lexome.cli.output import print_json, print_notice, print_result, print_table

CheckpointNameArgument = Annotated[str, typer.Argument(metavar="NAME", help="The name of the checkpoint.")]


@inject_options(model=open_model)
def create_checkpoint(model: lexome.Model, checkpoint_name: CheckpointNameArgument, as_json: JsonFlag = False) -> None:
    """Save a model as a named checkpoint. An existing checkpoint with that name is replaced."""
    print_result(model.checkpoint(checkpoint_name), as_json)


@inject_options(model=open_model)
def list_checkpoints(model: lexome.Model, as_json: JsonFlag = False) -> None:
    """List a model's checkpoints, oldest first."""
    checkpoints = model.checkpoints()
    if as_json:
        print_json(checkpoints)
        return
    rows = [
        (checkpoint.name, checkpoint.events_seen, checkpoint.size, checkpoint.created or "damaged")
        for checkpoint in checkpoints
    ]
    print_table([("name", "events_seen", "size", "created"), *rows])


@inject_options(model=open_model)
def restore_checkpoint(
    model: lexome.Model,
    checkpoint_name: CheckpointNameArgument,
    discard: Annotated[bool, typer.Option("--discard", help="Do not save the current state first.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Restore a checkpoint. If no checkpoint holds the current state, it is first saved as one."""
    info = model.restore(checkpoint_name, discard=discard)
    backup_name = f"before-restore-{info.revision - 1}"
    if any(checkpoint.name == backup_name for checkpoint in model.checkpoints()):
        print_notice(f"The previous state was saved as the checkpoint {backup_name}.")
    print_result(info, as_json)


@inject_options(model=open_model)
def delete_checkpoint(model: lexome.Model, checkpoint_name: CheckpointNameArgument) -> None:
    """Delete a checkpoint. The model is not changed."""
    model.delete_checkpoint(checkpoint_name)
