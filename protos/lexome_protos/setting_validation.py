"""Validators for the value of one setting. Each takes the setting's name and value, and raises InvalidInputError."""

from collections.abc import Mapping, Sequence

from lexome_protos.errors import InvalidInputError
from lexome_protos.limits import (
    MAX_ABSOLUTE_VALUE,
    MAX_HIDDEN_LAYER_COUNT,
    MAX_NGRAM_SIZE,
    MAX_READER_OPTIONS_LENGTH,
    MAX_UNIT_COUNT,
)


def validate_non_negative(name: str, value: float) -> None:
    if not 0 <= value <= MAX_ABSOLUTE_VALUE:  # also true for NaN
        raise InvalidInputError(f"{name} must be a number from 0 to {MAX_ABSOLUTE_VALUE:g}, got {value}")


def validate_positive(name: str, value: float) -> None:
    if value == 0:
        raise InvalidInputError(f"{name} must be greater than 0")
    validate_non_negative(name, value)


def validate_below_one(name: str, value: float) -> None:
    validate_non_negative(name, value)
    if value >= 1:
        raise InvalidInputError(f"{name} must be less than 1, got {value}")


def validate_betas(name: str, betas: Sequence[float]) -> None:
    if len(betas) != 2:
        raise InvalidInputError(f"{name} must be two numbers, for present and absent outcomes, got {len(betas)}")
    for beta in betas:
        validate_non_negative(name, beta)


def validate_cue_alphas(name: str, alphas_by_cue: Mapping[str, float]) -> None:
    for cue, alpha in alphas_by_cue.items():
        validate_non_negative(f"the alpha of cue {cue!r}", alpha)


def validate_outcome_filter(name: str, outcomes: Sequence[str]) -> None:
    if not outcomes:
        raise InvalidInputError(f"{name}: the list is empty; omit it to learn all outcomes")


def validate_ngram_sizes(name: str, sizes: Sequence[int]) -> None:
    if not all(1 <= size <= MAX_NGRAM_SIZE for size in sizes):
        raise InvalidInputError(f"{name} must be sizes from 1 to {MAX_NGRAM_SIZE}, got {sizes!r:.80}")


def validate_unit_count(name: str, unit_count: int) -> None:
    if not 1 <= unit_count <= MAX_UNIT_COUNT:
        raise InvalidInputError(f"{name} must be from 1 to {MAX_UNIT_COUNT:,} units, got {unit_count:,}")


def validate_layer_sizes(name: str, sizes: Sequence[int]) -> None:
    if not 1 <= len(sizes) <= MAX_HIDDEN_LAYER_COUNT:
        raise InvalidInputError(
            f"{name} must have 1 to {MAX_HIDDEN_LAYER_COUNT} layers, got {len(sizes):,}; "
            "the kind delta has no hidden layer"
        )
    for size in sizes:
        validate_unit_count(name, size)


def validate_reader_options(name: str, options_json: str) -> None:
    if len(options_json) > MAX_READER_OPTIONS_LENGTH:
        raise InvalidInputError(
            f"{name} must have at most {MAX_READER_OPTIONS_LENGTH:,} characters, got {len(options_json):,}"
        )
