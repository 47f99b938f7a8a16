"""The command-line options for a model's settings, generated from the declarations of the fields of `Settings`."""

import inspect
from dataclasses import fields
from pathlib import Path
from typing import Any

import typer

from lexome.cli.options.common import read_outcome_list
from lexome.cli.options.groups import Command, create_optional_parameter, set_parameters
from lexome_protos.model_kinds import MODEL_KINDS
from lexome_protos.setting_spec import CommandLineOption
from lexome_protos.settings import SETTING_SPECS, Settings

_PARAMETER_PREFIX = "setting_"  # keeps the parameter names distinct from those of a command's other options

_OPTIONS = {name: spec.option for name, spec in SETTING_SPECS.items() if spec.option is not None}
_SETTING_TYPES = {field.name: field.type for field in fields(Settings)}


def select_settings_options(*setting_names: str) -> Command:
    """Return an option provider for `inject_options` that has one option for each of `setting_names`.

    The provider returns the settings that the user specified, by name.
    """

    def parse_arguments(**arguments: Any) -> dict[str, Any]:
        settings = {}
        for parameter_name, argument in arguments.items():
            if argument is not None:
                name = parameter_name.removeprefix(_PARAMETER_PREFIX)
                settings[name] = _parse_argument(_OPTIONS[name], argument)
        return settings

    return set_parameters(parse_arguments, [_create_parameter(name) for name in _OPTIONS if name in setting_names])


def _parse_argument(option: CommandLineOption, argument: Any) -> Any:
    """Return the setting's value for `argument`. A path is read as a list of outcomes, sorted and deduplicated."""
    if option.argument_type is Path:
        return tuple(sorted(set(read_outcome_list(argument))))
    return option.parse(option.flag, argument)


def _create_parameter(name: str) -> inspect.Parameter:
    option = _OPTIONS[name]
    option_info = typer.Option(
        option.flag,
        help=" ".join([option.help_text, *_describe_kinds_and_default(name)]),
        metavar=option.metavar,
        rich_help_panel="Settings",
        show_default=False,
    )
    return create_optional_parameter(
        _PARAMETER_PREFIX + name, option.argument_type or _SETTING_TYPES[name], option_info
    )


def _describe_kinds_and_default(name: str) -> list[str]:
    """Return sentences that state which kinds accept a setting, and its default in the first of them."""
    sentences = []
    kinds = SETTING_SPECS[name].list_supported_kinds()
    if len(kinds) < len(MODEL_KINDS):
        sentences.append(f"For {', '.join(kinds)}.")
    class_default = getattr(Settings(), name)
    defaults = [MODEL_KINDS[kind].get_defaults({}).get(name, class_default) for kind in kinds]
    default = defaults[0]
    if default:
        scope = "a new model" if all(other == default for other in defaults) else f"a new {kinds[0]} model"
        default_text = " ".join(map(str, default)) if isinstance(default, tuple) else default
        sentences.append(f"Default for {scope}: {default_text}.")
    return sentences


parse_settings = select_settings_options(*_OPTIONS)
