"""The commands that train a model, or estimate the cost of training."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Annotated, Any

import typer
from rich.filesize import decimal as format_size

import lexome
from lexome.cli.options.common import EventPathsArgument, JsonFlag, ModelNameOption, parse_output_format
from lexome.cli.options.connection import open_client
from lexome.cli.options.groups import inject_options
from lexome.cli.options.reader import EventReader, open_reader
from lexome.cli.options.settings import parse_settings
from lexome.cli.output import OutputFormat, print_json, print_notice, print_result, print_table
from lexome.io.sources import InvalidLineError
from lexome.operations.model_lookup import find_model_info, get_or_create_model
from lexome.operations.stored_reader_options import get_implied_settings
from lexome.operations.two_pass import plan_two_passes
from lexome_protos.errors import AbortedError, InvalidInputError, LexomeError

_RESUME_HINT = "To continue, run the same command with --resume."
_TWO_PASS_RESUME_HINT = f"{_RESUME_HINT} If the files must change, delete the model and start again."


@inject_options(reader=open_reader, settings=parse_settings, client=open_client)
def learn_files(
    reader: EventReader,
    client: lexome.Client,
    settings: dict[str, Any],
    paths: EventPathsArgument,
    model_name: ModelNameOption,
    resume: Annotated[
        bool, typer.Option("--resume", help="Skip the events that an earlier run learned from these files.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Learn the events of files, in order. The model is created if necessary. --option 1 makes two passes."""
    events = reader.open_events(paths)
    info = find_model_info(client, model_name)
    if info is None:
        settings = get_implied_settings(reader.options) | settings
    plan = plan_two_passes(info, settings, resume)
    with _explain_how_to_resume(events.is_reiterable, reader.options.start_offset, is_two_pass=plan is not None):
        model = get_or_create_model(client, model_name, settings if plan is None else plan.model_settings)
        if plan is None:
            _require_trainable(model.info())
            reader.configure_for_training(events, model)
            receipt = model.learn(events, resume=resume)
        else:
            reader.configure_for_training(events, model)
            receipt = model.learn_in_two_passes(events, eta_d=plan.eta_d, resume=resume)
    if resume and plan is None:
        print_notice(
            f"Resumed after {receipt.resumed:,} events." if receipt.resumed else "Found no earlier run to resume."
        )
    if receipt.overshoots:
        print_notice(
            f"{receipt.overshoots:,} events overshot their targets. They were learned; a lower rate avoids overshoots."
        )
    print_result(receipt, as_json)


def _require_trainable(info: lexome.Info) -> None:
    if info.settings.option == 1 and not info.settings.eta_d:
        raise InvalidInputError(
            f"model {info.name!r} would learn nothing: W is frozen and eta_d is 0; set eta_d with `lexome configure`"
        )


@contextmanager
def _explain_how_to_resume(is_reiterable: bool, start_offset: int, is_two_pass: bool) -> Iterator[None]:
    """If learning fails or is interrupted in the block, report what was learned and which flags continue the run.

    Args:
        is_reiterable: Whether the sources can be read again, which `--resume` requires.
        start_offset: The value of `--start`.
        is_two_pass: Whether the block learns in two passes.
    """
    try:
        yield
    except LexomeError as error:
        if error.learned:
            error.add_note(f"Events learned before this: {error.learned:,}.")
            if is_two_pass:
                error.add_note(_TWO_PASS_RESUME_HINT)
            else:
                error.add_note(_format_resume_hint(error, is_reiterable, start_offset + error.learned))
        raise
    except KeyboardInterrupt:
        notice = "Interrupted. The model keeps the events that it has learned."
        print_notice(f"{notice} {_RESUME_HINT}" if is_reiterable else notice)
        raise


def _format_resume_hint(error: LexomeError, is_reiterable: bool, next_offset: int) -> str:
    """Return the advice after `error` in a single pass. `next_offset` is the index of the first unlearned event."""
    start_flag = f"--start {next_offset}"
    if isinstance(error, InvalidLineError):
        skip_flags = f"--skip-bad {'--resume' if is_reiterable else start_flag}"
        return f"To continue, add {skip_flags}; or correct the line and add {start_flag}."
    if isinstance(error, InvalidInputError):
        return (
            f"To continue, correct the cause and add {start_flag}; or add --start {next_offset + 1} to skip that event."
        )
    if isinstance(error, AbortedError):
        return "They were learned by the model's previous state."
    return _RESUME_HINT if is_reiterable else f"To continue, send the same events with {start_flag}."


@inject_options(reader=open_reader, settings=parse_settings, client=open_client)
def estimate_cost(
    reader: EventReader,
    client: lexome.Client,
    settings: dict[str, Any],
    paths: EventPathsArgument,
    as_json: JsonFlag = False,
) -> None:
    """Estimate the memory, disk space and time that a new model needs to learn the events of files."""
    estimate = client.estimate(reader.open_events(paths), **settings)
    if as_json:
        print_json(estimate)
    else:
        rows = [
            ("events", estimate.events),
            ("cues", estimate.cue_count),
            ("outcomes", estimate.outcome_count),
            ("memory", f"{format_size(estimate.memory)}, of a budget of {format_size(estimate.memory_budget)}"),
            ("checkpoint", format_size(estimate.checkpoint_size)),
            ("disk", f"up to {format_size(estimate.disk)}, of {format_size(estimate.disk_free)} free"),
            ("time", f"about {timedelta(seconds=math.ceil(estimate.seconds))}"),
        ]
        print_table(rows)
    if estimate.memory > estimate.memory_budget:
        print_notice("That exceeds the memory budget. With --eta-d 0, only W is learned, which needs far less memory.")


@inject_options(reader=open_reader, output_format=parse_output_format, client=open_client)
def solve_model(
    reader: EventReader,
    client: lexome.Client,
    output_format: OutputFormat,
    model_name: ModelNameOption,
    paths: Annotated[
        list[str] | None, typer.Argument(metavar="[FILE]...", help="The events to fit. Default: the model's counts.")
    ] = None,
    equilibrium: Annotated[
        bool, typer.Option("--equilibrium", help="Fit the cues, as R's ndl does. The model is created if necessary.")
    ] = False,
    eigenvalue_cutoff: Annotated[
        float | None,
        typer.Option(
            "--cutoff", help="Ignore eigenvalues below this fraction of the largest. Default: the rounding error."
        ),
    ] = None,
    ridge: Annotated[float, typer.Option("--ridge", help="Add this value to each eigenvalue.")] = 0,
) -> None:
    """Fit the solved scores by least squares (the paper's eq. 14). Ctrl-C cancels the computation."""
    events = reader.open_events(paths) if paths else None
    with ExitStack() as stack:
        if events is not None and equilibrium:
            model = get_or_create_model(client, model_name, {})
            stack.enter_context(reader.configure_for_equilibrium(events, model))
        else:
            model = client.model(model_name)
            if events is not None:
                reader.configure_for_evaluation(events, model)
        solution = model.solve(events, equilibrium=equilibrium, cutoff=eigenvalue_cutoff, ridge=ridge)
    print_result(solution, as_json=output_format == "json", as_csv=output_format == "csv")
