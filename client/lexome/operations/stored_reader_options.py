"""The reader options that a model stores in its setting `reading`, and their application to later event sources.

Options such as `lemmas` and `min_count` determine the outcome labels, so events that are read with other options would
not match the model. In each function, `explicit_keywords` holds the keywords of `lexome.read` with which `events` was
created. They take precedence over the stored options.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lexome.io.event_source import EventSource
from lexome.io.options import ReaderOptions
from lexome.io.transforms import HAPAX
from lexome_protos.errors import InvalidInputError
from lexome_protos.results import Info
from lexome_protos.rules import ScoreType, Top

if TYPE_CHECKING:
    from lexome.model import Model

_ACCEPT_ALL_RULE = Top(2**31 - 1)


def get_implied_settings(options: ReaderOptions) -> dict[str, Any]:
    """Return the default settings for a new model whose events are read with `options`.

    With the unit `neighbours`, the cues are whole words, so the model must encode a text query as whole words too.
    """
    if options.unit != "neighbours":
        return {}
    return {"ngrams": (), "word_cues": True, "case": "keep" if options.keep_case else "lower"}


def configure_for_training(model: "Model", events: EventSource, explicit_keywords: Mapping[str, Any]) -> None:
    """Store the options in an untrained `model`, or apply a trained model's text options to `events`.

    Raises:
        InvalidInputError: The stored options are invalid.
    """
    info = model.info()
    options = ReaderOptions.from_keywords(explicit_keywords)
    if _is_trained(info):
        events.override_options(options.inherit_text_options(_load_options(info), explicit_keywords), None)
    else:
        _store_options(model, info, options)


def configure_for_evaluation(model: "Model", events: EventSource, explicit_keywords: Mapping[str, Any]) -> int | None:
    """Apply the stored options of `model` to `events`, which it will not learn.

    An outcome's count in `events` does not show whether the model learned it as HAPAX. A stored `min_count` therefore
    replaces the outcomes that the model does not know.

    Returns:
        The stored `min_count` if it is applied, and otherwise None.

    Raises:
        InvalidInputError: The stored options are invalid, or `min_count` would apply to a model whose setting
            `outcomes` includes HAPAX.
    """
    info = model.info()
    stored_options = _load_options(info)
    inherited_min_count = _get_inherited_min_count(stored_options, explicit_keywords)
    known_outcomes = None if inherited_min_count is None else _fetch_known_outcomes(model, info)
    options = ReaderOptions.from_keywords(explicit_keywords).inherit_text_options(stored_options, explicit_keywords)
    events.override_options(options, known_outcomes)
    return inherited_min_count


@contextmanager
def configure_for_equilibrium(
    model: "Model", events: EventSource, explicit_keywords: Mapping[str, Any]
) -> Iterator[int | None]:
    """Apply the stored options of `model` to `events`, for an equilibrium that the block solves.

    The equilibrium is independent of W, so a stored `min_count` applies to the counts in `events`. If the block
    succeeds and the model has no W, the resulting options are stored.

    Yields:
        The stored `min_count` if it is applied, and otherwise None.

    Raises:
        InvalidInputError: The stored options are invalid.
    """
    info = model.info()
    stored_options = _load_options(info) if _is_trained(info) else ReaderOptions()
    options = ReaderOptions.from_keywords(explicit_keywords).inherit_text_options(stored_options, explicit_keywords)
    inherited_min_count = _get_inherited_min_count(stored_options, explicit_keywords)
    if inherited_min_count is not None:
        options = replace(options, min_count=inherited_min_count)
    events.override_options(options, None)
    yield inherited_min_count
    if not info.cue_count:
        _store_options(model, info, options)


def _is_trained(info: Info) -> bool:
    return info.cue_count > 0 or info.solved_at is not None


def _get_inherited_min_count(stored_options: ReaderOptions, explicit_keywords: Mapping[str, Any]) -> int | None:
    if stored_options.min_count > 1 and "min_count" not in explicit_keywords:
        return stored_options.min_count
    return None


def _fetch_known_outcomes(model: "Model", info: Info) -> set[str]:
    """Return the outcomes of W and of the solved weights."""
    if HAPAX.decode() in (info.settings.outcomes or ()):
        # An outcome that the model does not know could be either rare or excluded by the setting.
        raise InvalidInputError(
            f"model {info.name!r} is restricted to a list of outcomes, so specify min_count (--min-count) again"
        )
    score_types: list[ScoreType] = []
    if info.outcome_count > 0:
        score_types.append("activation")
    if info.solved_at is not None:
        score_types.append("solved")
    known_outcomes: set[str] = set()
    for score_type in score_types:
        known_outcomes.update(model.classify([], scores=score_type, rule=_ACCEPT_ALL_RULE).outcomes)
    return known_outcomes


def _store_options(model: "Model", info: Info, options: ReaderOptions) -> None:
    stored_json = options.to_stored_json()
    if stored_json != info.settings.reading:
        model.configure(reading=stored_json)


def _load_options(info: Info) -> ReaderOptions:
    try:
        return ReaderOptions.from_stored_json(info.settings.reading)
    except (ValueError, TypeError, InvalidInputError) as error:
        raise InvalidInputError(
            f"the setting 'reading' of model {info.name!r} must be reader options as JSON: {error}"
        ) from None
