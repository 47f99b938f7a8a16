"""The options that select a threshold rule."""

from typing import Annotated, Any, Literal

import typer

from lexome.cli.options.groups import inject_options
from lexome_protos.errors import InvalidInputError
from lexome_protos.rules import Cutoff, ExpectedRank, Gap, ThresholdRule, Top


def _declare_option(*flags: str, help_text: str) -> Any:
    return typer.Option(*flags, help=help_text, rich_help_panel="Threshold rule", show_default=False)


def parse_expected_rank_rule(
    sample_count: Annotated[
        int,
        _declare_option(
            "--samples", help_text=f"The number of random inputs for expected ranks. Default: {ExpectedRank.samples}."
        ),
    ] = ExpectedRank.samples,
    sample_seed: Annotated[int, _declare_option("--seed", help_text="The seed of the random inputs.")] = (
        ExpectedRank.seed
    ),
    is_uniform: Annotated[
        bool, _declare_option("--uniform", help_text="Sample all cues with equal probability, as the paper does.")
    ] = False,
    is_literal: Annotated[
        bool, _declare_option("--literal", help_text="Accept every rank that exceeds its mean, as the paper does.")
    ] = False,
) -> ExpectedRank:
    return ExpectedRank(samples=sample_count, seed=sample_seed, uniform=is_uniform, literal=is_literal)


@inject_options(expected_rank_rule=parse_expected_rank_rule)
def parse_threshold_rule(
    expected_rank_rule: ExpectedRank,
    rule_name: Annotated[
        Literal["cutoff", "expected-rank", "gap", "top"] | None,
        _declare_option(
            "--rule", help_text="The rule that accepts outcomes. Default: implied by the options below, or cutoff."
        ),
    ] = None,
    cutoff: Annotated[
        float | None, _declare_option("--cutoff", help_text=f"Accept scores above this value. Default: {Cutoff.value}.")
    ] = None,
    top_count: Annotated[
        int | None, _declare_option("--top", "-k", help_text=f"Accept this many outcomes. Default: {Top.k}.")
    ] = None,
) -> ThresholdRule:
    """Return the rule that `--rule` names or the other options imply. Raise InvalidInputError if they conflict."""
    has_options_by_rule = {
        "cutoff": cutoff is not None,
        "top": top_count is not None,
        "expected-rank": expected_rank_rule != ExpectedRank(),
    }
    requested_names = [name for name, has_options in has_options_by_rule.items() if has_options and name != rule_name]
    if rule_name:
        requested_names.append(rule_name)
    if len(requested_names) > 1:
        raise InvalidInputError(f"these options belong to different rules: {' and '.join(requested_names)}")
    rules_by_name: dict[str, ThresholdRule] = {
        "cutoff": Cutoff() if cutoff is None else Cutoff(cutoff),
        "top": Top() if top_count is None else Top(top_count),
        "gap": Gap(),
        "expected-rank": expected_rank_rule,
    }
    return rules_by_name[requested_names[0] if requested_names else "cutoff"]
