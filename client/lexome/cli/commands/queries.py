"""The commands that classify inputs and explain their scores."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Annotated

import typer

import lexome
from lexome.cli.options.common import (
    CuesOption,
    JsonFlag,
    ScoreTypeOption,
    TextArgument,
    parse_output_format,
    select_input,
)
from lexome.cli.options.connection import open_model
from lexome.cli.options.groups import inject_options
from lexome.cli.options.threshold import parse_expected_rank_rule, parse_threshold_rule
from lexome.cli.output import OutputFormat, print_csv, print_dataframe, print_json, print_notice, print_row, print_table
from lexome.packing import PAUSE, Pause
from lexome_protos.errors import InvalidInputError
from lexome_protos.rules import ExpectedRank, ScoreType, ThresholdRule

_READ_SIZE_BYTES = 2**20


@inject_options(rule=parse_threshold_rule, model=open_model)
def classify_inputs(
    model: lexome.Model,
    rule: ThresholdRule,
    text: Annotated[
        str | None,
        typer.Argument(
            metavar="TEXT", help="The input text, or - for each line of standard input. Default: an interactive prompt."
        ),
    ] = None,
    cues: CuesOption = None,
    score_type: ScoreTypeOption = "prediction",
    is_sequence: Annotated[
        bool, typer.Option("--sequence", help="Treat the lines of standard input as the steps of one sequence.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Print the outcomes that a model accepts for an input, highest score first."""
    has_single_input = cues is not None or text not in (None, "-")
    if is_sequence:
        if has_single_input:
            raise InvalidInputError("--sequence reads one step per line of standard input, and takes no text or --cue")
        steps = (line for line in _iter_input_lines() if line is not PAUSE)
        _print_one_line_per_result(model.classify_sequence(steps, scores=score_type, rule=rule), as_json)
    elif has_single_input:
        _classify_and_print(model, select_input(text, cues), score_type, rule, as_json)
    elif text is None and sys.stdin.isatty():
        _run_interactive_prompt(model, score_type, rule, as_json)
    else:
        _print_one_line_per_result(model.classify_many(_iter_input_lines(), scores=score_type, rule=rule), as_json)


def _iter_input_lines() -> Iterator[str | Pause]:
    """Yield the lines of standard input, and PAUSE before each further read.

    The writer may wait for the results before it sends more, so they are requested and flushed before a read blocks.
    """
    partial_line = b""
    line_number = 0
    while True:
        chunk = os.read(sys.stdin.fileno(), _READ_SIZE_BYTES)
        if not chunk:
            if not partial_line:
                return
            chunk = b"\n"  # terminates the last line
        *lines, partial_line = (partial_line + chunk).split(b"\n")
        for line in lines:
            line_number += 1
            try:
                yield line.decode()
            except UnicodeDecodeError:
                raise InvalidInputError(f"standard input, line {line_number}: the text is not valid UTF-8") from None
        yield PAUSE
        sys.stdout.flush()


def _print_one_line_per_result(results: Iterable[lexome.Classification], as_json: bool) -> None:
    for result in results:
        if as_json:
            print_json(result)
        else:
            print_row(chain.from_iterable(result.outcomes.items()))


def _classify_and_print(
    model: lexome.Model, model_input: str | list[str], score_type: ScoreType, rule: ThresholdRule, as_json: bool
) -> None:
    """Print the accepted outcomes of one input. If there are none, a notice lists the three highest scores."""
    result = model.classify(model_input, scores=score_type, rule=rule)
    if as_json:
        print_json(result)
        return
    print_table(result.outcomes.items())
    _print_unknown_cues(result.unknown_cues)
    if not result.outcomes:
        top_scores = model.classify(model_input, scores=score_type, rule=lexome.Top(3)).outcomes
        score_text = ", ".join(f"{outcome} {score:.2g}" for outcome, score in top_scores.items() if score > 0)
        print_notice("No outcome was accepted." + (f" The highest scores are {score_text}." if score_text else ""))


def _run_interactive_prompt(model: lexome.Model, score_type: ScoreType, rule: ThresholdRule, as_json: bool) -> None:
    """Classify each line that the user types, until the end of input. A line that starts with "?" is a command."""
    with suppress(ImportError):
        import readline  # noqa: F401  (enables line editing and history in `input`)

    model.classify("", scores=score_type, rule=rule)  # loads the model and validates the options before the prompt
    print_notice("Type a text to classify it, or ? or ?OUTCOME to explain the last result. Ctrl-D exits.")
    last_text = ""
    while True:
        try:
            line = input(f"{model.name}> ").strip()
            if line.startswith("?"):
                _print_explanation(model.explain(last_text, line[1:].strip() or None), "table")
                if score_type == "solved":
                    print_notice(
                        "This explains W and the online D. `lexome weights --solved` prints the solved weights."
                    )
            elif line:
                last_text = line
                _classify_and_print(model, line, score_type, rule, as_json)
        except (lexome.InvalidInputError, lexome.NotFoundError) as error:
            print_notice(str(error))
        except KeyboardInterrupt:
            print()
        except EOFError:
            print()
            return


@inject_options(output_format=parse_output_format, model=open_model)
def explain_score(
    model: lexome.Model,
    output_format: OutputFormat,
    text: TextArgument = None,
    outcome: Annotated[
        str | None, typer.Option("--outcome", help="The outcome to explain. Default: that with the highest prediction.")
    ] = None,
    cues: CuesOption = None,
    source_count: Annotated[
        int, typer.Option("--sources", help="The number of outcomes to list through which D added the most.")
    ] = 10,
) -> None:
    """Print each cue's contribution to an outcome's score, and what D added."""
    _print_explanation(model.explain(select_input(text, cues), outcome, sources=source_count), output_format)


def _print_explanation(explanation: lexome.Explanation, output_format: OutputFormat) -> None:
    if output_format == "json":
        print_json(explanation)
        return
    tables = [explanation.cues, explanation.sources]
    if output_format == "csv":
        import pandas

        print_dataframe(pandas.concat(tables).assign(outcome=explanation.outcome), output_format)
    else:
        print_table((name, getattr(explanation, name)) for name in ("outcome", "activation", "prediction", "added"))
        for table in tables:
            if len(table):
                print()
                print_dataframe(table, output_format)
    _print_unknown_cues(explanation.unknown_cues)


def _print_unknown_cues(cues: list[str]) -> None:
    if cues:
        print_notice(f"Ignored unknown cues: {' '.join(cues)}")


@inject_options(rule=parse_expected_rank_rule, output_format=parse_output_format, model=open_model)
def print_expected_ranks(
    model: lexome.Model,
    output_format: OutputFormat,
    rule: ExpectedRank,
    cue_count: Annotated[int, typer.Argument(metavar="CUE_COUNT", help="The number of cues in each random input.")],
    score_type: ScoreTypeOption = "prediction",
) -> None:
    """Print the mean score of random inputs at each rank, with its standard error."""
    table = model.expected_ranks(cue_count, scores=score_type, rule=rule)
    if output_format == "json":
        print_json(table)
        return
    ranks = range(1, len(table.mean) + 1)
    rows = [("rank", "mean", "standard_error"), *zip(ranks, table.mean, table.standard_error, strict=True)]
    if output_format == "csv":
        print_csv(rows)
    else:
        print_table(rows)
