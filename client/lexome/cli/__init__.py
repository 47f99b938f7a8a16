"""The `lexome` command. Results go to standard output, and progress and errors go to standard error."""

import gc
import io
import sys

import typer

from lexome.cli.commands import (
    analysis,
    checkpoints,
    compare,
    demo,
    events,
    learning,
    matrices,
    models,
    plot,
    queries,
    semantic_space,
    serve,
)
from lexome.cli.options.groups import Command
from lexome.cli.output import escape_unprintable
from lexome_protos.errors import LexomeError

# The inner keys are the public command names.
_COMMANDS_BY_HELP_PANEL: dict[str, dict[str, Command]] = {
    "Getting started": {
        "demo": demo.run_demo,
        "serve": serve.run_server,
        "health": serve.check_health,
    },
    "Learning and queries": {
        "events": events.write_events,
        "estimate": learning.estimate_cost,
        "learn": learning.learn_files,
        "solve": learning.solve_model,
        "classify": queries.classify_inputs,
        "explain": queries.explain_score,
        "expected-ranks": queries.print_expected_ranks,
    },
    "Analysis": {
        "evaluate": analysis.evaluate_model,
        "measures": analysis.print_measures,
        "watch": analysis.print_learning_curves,
        "prune": analysis.prune_weights,
        "compare": compare.compare_models,
        "similarity": semantic_space.print_similarities,
        "neighbours": semantic_space.print_neighbours,
        "correlations": semantic_space.print_correlations,
        "vectors": semantic_space.print_vectors,
    },
    "Models": {
        "create": models.create_model,
        "configure": models.configure_model,
        "info": models.print_model_info,
        "models": models.list_models,
        "fork": models.fork_model,
        "delete": models.delete_model,
        "weights": matrices.print_weights,
        "decision": matrices.print_decision_matrix,
        "hidden": matrices.print_hidden_activations,
    },
    "Checkpoints": {
        "checkpoint": checkpoints.create_checkpoint,
        "checkpoints": checkpoints.list_checkpoints,
        "restore": checkpoints.restore_checkpoint,
        "delete-checkpoint": checkpoints.delete_checkpoint,
        "export": models.export_model,
        "import": models.import_model,
    },
}


def _create_app() -> typer.Typer:
    root_app = typer.Typer(
        help="Streaming Rescorla-Wagner and Widrow-Hoff learning, with live multi-label classification.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for help_panel, commands in _COMMANDS_BY_HELP_PANEL.items():
        for name, command in commands.items():
            root_app.command(name, rich_help_panel=help_panel)(command)
    root_app.add_typer(plot.app, name="plot", rich_help_panel="Analysis")
    return root_app


app = _create_app()


def main() -> None:
    """Run the command in `sys.argv`. An expected error is printed without a traceback, and exits with status 1."""
    # typer builds the options of every registered command, which delays the start.
    requested_commands = [command for command in app.registered_commands if [command.name] == sys.argv[1:2]]
    if requested_commands:
        app.registered_commands = requested_commands
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for labels that the locale's encoding cannot represent
    try:
        app(prog_name="lexome")
    except (LexomeError, OSError) as error:
        message_lines = [f"lexome: {error}", *getattr(error, "__notes__", [])]
        sys.exit("\n".join(map(escape_unprintable, message_lines)))
    finally:
        gc.freeze()  # otherwise the garbage collection at exit traverses every imported module
