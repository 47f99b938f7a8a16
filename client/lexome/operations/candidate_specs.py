"""Parsing of the candidates of a comparison, from strings such as "backprop hidden=20,10 eta=0.1"."""

from collections.abc import Iterable, Mapping
from typing import Any

from lexome.packing import iterate_argument
from lexome_protos.errors import InvalidInputError
from lexome_protos.setting_parsing import parse_literals
from lexome_protos.settings import SETTING_SPECS

CandidateSpecs = Iterable[str] | Mapping[str, Mapping[str, Any]]

# A spec may name a setting by its flag, unless the flag's argument has a syntax of its own.
_SETTING_NAMES_BY_FLAG = {
    spec.option.flag: name for name, spec in SETTING_SPECS.items() if spec.option and spec.option.argument_type is None
}


def parse_candidates(specs: CandidateSpecs) -> dict[str, Mapping[str, Any]]:
    """Return the settings of each candidate by the candidate's name, without validating the settings.

    Args:
        specs: The `kinds` argument of `compare`: a mapping from names to settings, or one or more strings that each
            have a kind and any NAME=VALUE pairs. A string is also its candidate's name.

    Raises:
        InvalidInputError: There are no candidates, or a string is malformed or repeated.
    """
    if isinstance(specs, Mapping) and all(isinstance(settings, Mapping) for settings in specs.values()):
        candidates = {str(name): settings for name, settings in specs.items()}
    else:
        candidates = {}
        spec_strings = [specs] if isinstance(specs, str) else iterate_argument(specs, "kinds", "strings")
        for spec_string in spec_strings:
            settings = _parse_spec_string(spec_string)
            name = " ".join(spec_string.split())
            if name in candidates:
                raise InvalidInputError(f"{name!r} is among the kinds twice")
            candidates[name] = settings
    if not candidates:
        raise InvalidInputError("there are no kinds to compare")
    return candidates


def _parse_spec_string(spec_string: object) -> dict[str, Any]:
    words = spec_string.split() if isinstance(spec_string, str) else []
    assignments = [word.partition("=") for word in words[1:]]
    if not words or "=" in words[0] or not all(key and value_text for key, _, value_text in assignments):
        raise InvalidInputError(
            f"{spec_string!r:.80} must be a kind and any settings, such as 'backprop hidden=20,10 eta=0.1'"
        )
    settings: dict[str, Any] = {"kind": words[0]}
    for key, _, value_text in assignments:
        name = _SETTING_NAMES_BY_FLAG.get(f"--{key}", key.replace("-", "_"))
        if name in settings:
            raise InvalidInputError(f"{spec_string!r:.80} has {name} twice")
        parse_text = SETTING_SPECS[name].parse_text if name in SETTING_SPECS else parse_literals
        settings[name] = parse_text(value_text)
    return settings
