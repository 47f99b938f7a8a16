"""The command that runs the working example of Sering, Milin and Baayen (2018)."""

import secrets
import tempfile
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import lexome
from lexome.cli.options.connection import ConnectionOptions, DataDirectoryOption, ServerOption
from lexome.cli.output import print_notice, print_table
from lexome.datasets import working_example
from lexome_protos.rules import ScoreType

_SCORE_TYPES: list[ScoreType] = ["activation", "prediction", "solved"]
# The paper's Table 2, at a cutoff of 0.4, with one value for each of _SCORE_TYPES.
_PUBLISHED_METRICS = {
    "hamming": (0.00065, 0.05584, 0),
    "jaccard": (0.99676, 0.74017, 1),
    "precision": (0.99676, 0.91616, 1),
    "recall": (1.0, 0.81321, 1),
}
_IDIOM = "John kicked the bucket"
_PRINTED_OUTCOMES = ("KICK", "BUCKET", "DIE")

_Events = list[tuple[str, list[str]]]


def run_demo(server: ServerOption = None, data_directory: DataDirectoryOption = None) -> None:
    """Learn the paper's working example. Without --server or --data, it uses a temporary directory."""
    print_notice("Starting a server. The first run compiles its kernels, which takes a few seconds.")
    with ExitStack() as stack:
        if not server and not data_directory:
            data_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        client = stack.enter_context(ConnectionOptions(server=server, data_directory=data_directory).create_client())
        model = client.create(f"demo-{secrets.token_hex(4)}", eta=0.01, eta_d=0.01)
        stack.callback(client.delete, model.name)
        events = working_example()
        _demonstrate_streaming(model, events)
        _demonstrate_metrics(model, events)
        _demonstrate_checkpoint(model, events)


def _demonstrate_streaming(model: lexome.Model, events: _Events) -> None:
    """Learn `events` in five parts, and print the classification of the idiom after each."""
    rows = []
    for start, stop in pairwise([0, 50, 100, 200, 400, len(events)]):
        model.learn(events[start:stop], progress=False)
        rows.append(_classify_idiom(model))
    print(f"\nStreaming the {len(events)} events of the paper's Table 1, and classifying “{_IDIOM}”:\n")
    _print_idiom_table(rows)


def _demonstrate_metrics(model: lexome.Model, events: _Events) -> None:
    """Solve and evaluate `model` on `events`, and print each metric next to the published value."""
    print("\nThe metrics on those events, at a cutoff of 0.4:\n")
    model.solve(events, progress=False)
    evaluations = model.evaluate(events, scores=_SCORE_TYPES)
    rows = [["", *(heading for score_type in evaluations for heading in (score_type, "paper"))]]
    for metric, published_values in _PUBLISHED_METRICS.items():
        row = [metric]
        for evaluation, published_value in zip(evaluations.values(), published_values, strict=True):
            row += [f"{getattr(evaluation, metric):.5f}", f"{published_value:.5f}"]
        rows.append(row)
    print_table(rows)
    print("\nThe values depend slightly on the order of the events, which is shuffled. The paper's predictions")
    print("resemble those of a D that starts at zero. Lexome's D starts as the identity, as the paper's text says.")


def _demonstrate_checkpoint(model: lexome.Model, events: _Events) -> None:
    """Save a checkpoint, learn further passes, and restore the checkpoint."""
    checkpoint = model.checkpoint("one-pass")
    print(f"\nSaved a checkpoint of {checkpoint.size:,} bytes. After nine more passes, the literal reading is gone:\n")
    model.learn(events * 9, progress=False)
    _print_idiom_table([_classify_idiom(model)])
    model.restore("one-pass", discard=True)
    print("\nRestored the checkpoint:\n")
    _print_idiom_table([_classify_idiom(model)])


def _classify_idiom(model: lexome.Model) -> list[object]:
    """Return a table row with the number of events seen, the printed outcomes' scores, and the accepted outcomes."""
    all_scores = model.classify(_IDIOM, rule=lexome.Top(100)).outcomes
    result = model.classify(_IDIOM)
    formatted_scores = [f"{all_scores.get(outcome, 0):5.2f}" for outcome in _PRINTED_OUTCOMES]
    return [result.events_seen, *formatted_scores, " ".join(result.outcomes)]


def _print_idiom_table(rows: list[list[object]]) -> None:
    print_table([("events", *(f"{outcome:>5}" for outcome in _PRINTED_OUTCOMES), "accepted"), *rows])
