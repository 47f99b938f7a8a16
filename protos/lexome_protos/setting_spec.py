"""The declaration of one setting, from which its validation, wire form, stored form and command-line option follow."""

from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, NamedTuple

from lexome_protos.model_kinds import MODEL_KINDS, SettingGroup
from lexome_protos.setting_parsing import parse_literals


class WireFormat(NamedTuple):
    """The conversions between a setting's value and its field in `pb.Settings`.

    Attributes:
        encode: Converts a value from the user to an argument for the message's constructor.
        decode: Converts the field to the canonical value that `Settings` holds.
    """

    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


def _encode_sizes(sizes: Any) -> dict[str, Any]:
    return {"sizes": [sizes] if isinstance(sizes, Integral) else sizes}


SCALAR = WireFormat(encode=lambda value: value, decode=lambda value: value)
NUMBER_LIST = WireFormat(encode=lambda numbers: numbers, decode=tuple)
SIZE_LIST = WireFormat(encode=_encode_sizes, decode=lambda message: tuple(message.sizes))
SIZE_SET = WireFormat(encode=_encode_sizes, decode=lambda message: tuple(sorted(set(message.sizes))))
LABEL_SET = WireFormat(
    encode=lambda labels: {"labels": labels},
    decode=lambda message: tuple(sorted(set(message.labels))),
)
ALPHA_MAP = WireFormat(
    encode=lambda alphas: {"alphas": dict(alphas)},
    decode=lambda message: dict(sorted(message.alphas.items())),
)


@dataclass(frozen=True)
class CommandLineOption:
    """How the command line accepts a setting.

    Attributes:
        flag: The flag, in Typer's syntax.
        help_text: The description in `--help`, to which the command line appends the kinds and the default.
        argument_type: The type to which Typer converts the argument, or None for the setting's own type. `Path` means
            a file that lists outcomes, which become the value.
        metavar: The argument's placeholder in `--help`.
        parse: Converts the flag and the argument to the setting's value. Raises InvalidInputError.
    """

    flag: str
    help_text: str
    argument_type: Any = None
    metavar: str | None = None
    parse: Callable[[str, Any], Any] = lambda flag, argument: argument


@dataclass(frozen=True, kw_only=True)
class SettingSpec:
    """Everything about a field of `Settings` except its name, type and default.

    Attributes:
        stored_key: The JSON key in checkpoints and event logs. It must never change.
        group: Determines which kinds accept the setting.
        is_fixed: Whether the setting can be specified only when a model is created.
        choices: The allowed values, or () if they are not enumerated.
        validate: Takes the setting's name and a value, and raises InvalidInputError if the value is invalid.
        wire_format: The conversions to and from the protobuf field, which has the setting's name.
        option: The command-line option, or None for a setting that only Lexome itself sets.
        parse_text: Converts the text after `NAME=` in a candidate spec of `compare`.
    """

    stored_key: str
    group: SettingGroup
    is_fixed: bool = False
    choices: tuple[object, ...] = ()
    validate: Callable[[str, Any], None] = lambda name, value: None
    wire_format: WireFormat = SCALAR
    option: CommandLineOption | None = None
    parse_text: Callable[[str], object] = parse_literals

    def list_supported_kinds(self) -> list[str]:
        """Return the names of the kinds that accept the setting."""
        return [name for name, kind in MODEL_KINDS.items() if self.group in kind.setting_groups]


def declare_setting(default: Any, **spec_fields: Any) -> Any:
    """Return a dataclass field whose metadata has, under the key "spec", a `SettingSpec` with `spec_fields`."""
    metadata = {"spec": SettingSpec(**spec_fields)}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)
