"""The reader options. The keywords of `lexome.read` and the command-line flags are derived from this declaration."""

import json
from collections.abc import Container, Mapping
from dataclasses import Field, dataclass, field, fields, replace
from typing import Any

from lexome_protos.errors import InvalidInputError

_INTEGER_LIMIT = 2**62


@dataclass(frozen=True)
class OptionSpec:
    """The external name, description and constraints of one field of `ReaderOptions`.

    Attributes:
        name: The keyword of `lexome.read`. It is also the flag, with hyphens for underscores, and the key in the
            setting `reading` and in the resume fingerprint. Checkpoints store both, so it must not change.
        description: The flag's help text.
        choices: The valid values, or empty if any value of the field's type is valid.
        minimum: The lowest valid value of an integer option, and None for other options.
        is_text_option: Whether the option applies only to the format `text`.
        units: The values of the option `unit` with which this option is valid, or empty for all.
    """

    name: str
    description: str
    choices: tuple[str, ...] = ()
    minimum: int | None = None
    is_text_option: bool = False
    units: tuple[str, ...] = ()

    @property
    def help_text(self) -> str:
        return f"{self.description} One of {', '.join(self.choices)}." if self.choices else self.description

    def supports_unit(self, unit: str) -> bool:
        return not self.units or unit in self.units


def _declare_option(name: str, default: Any, description: str, **constraints: Any) -> Any:
    return field(default=default, metadata={"spec": OptionSpec(name, description, **constraints)})


def _declare_text_option(name: str, default: Any, description: str, **constraints: Any) -> Any:
    return _declare_option(name, default, description, is_text_option=True, **constraints)


@dataclass(frozen=True)
class ReaderOptions:
    """How `lexome.read` converts its sources to events.

    The resume fingerprint lists the options in the order of these fields, so existing fields must not be reordered.
    """

    format: str | None = _declare_option(
        "format", None, "The file format. Default: detected.", choices=("table", "pyndl", "jsonl", "libsvm", "text")
    )
    encoding: str = _declare_option("encoding", "utf-8", "The text encoding of the files, such as cp1252 or utf-16.")
    skip_invalid_lines: bool = _declare_option("skip_bad", False, "Skip and count invalid lines.")
    start_offset: int = _declare_option("start", 0, "The number of events to skip at the start.", minimum=0)
    epoch_count: int = _declare_option("epochs", 1, "The number of passes over the events.", minimum=1)
    shuffle_seed: int | None = _declare_option(
        "shuffle", None, "Shuffle the events in each pass, with this random seed.", minimum=0
    )
    min_count: int = _declare_option(
        "min_count", 1, "Replace outcomes that occur in fewer events than this with HAPAX.", minimum=1
    )
    ignore_sequences: bool = _declare_option("ignore_sequences", False, "Ignore the columns sequence and reset.")

    unit: str = _declare_text_option(
        "unit", "sentence", "The text that forms one event.", choices=("sentence", "line", "window", "neighbours")
    )
    lemma_language: str | None = _declare_text_option(
        "lemmas", None, "Use lemmas as outcomes, in the language with this code, such as en."
    )
    keep_case: bool = _declare_text_option("keep_case", False, "Do not convert outcomes to lower case.")
    split_words: str = _declare_text_option("split_at", "and,or", "The words before which a long sentence is split.")
    window_size: int = _declare_text_option(
        "window", 3, "The number of words in a window.", minimum=1, units=("window",)
    )
    neighbours_before: int = _declare_text_option(
        "before", 2, "The number of neighbours before a word.", minimum=0, units=("neighbours",)
    )
    neighbours_after: int = _declare_text_option(
        "after", 2, "The number of neighbours after a word.", minimum=0, units=("neighbours",)
    )
    context: str = _declare_text_option(
        "context",
        "document",
        "The segment whose boundaries windows and neighbours do not cross.",
        choices=("document", "line", "sentence"),
        units=("window", "neighbours"),
    )

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "ReaderOptions":
        """Create options from values keyed by external name.

        Raises:
            InvalidInputError: A name is unknown, a value is invalid, or an option does not apply to the `unit`.
        """
        for name, value in keywords.items():
            _validate_keyword(name, value)
        options = cls(**_key_by_field_name(keywords))
        for name in options.get_changed_keywords():
            spec = OPTION_SPECS[name]
            if not spec.supports_unit(options.unit):
                raise InvalidInputError(f"{name} requires the unit {' or '.join(spec.units)}, got {options.unit!r}")
        return options

    @classmethod
    def from_stored_json(cls, stored_json: str) -> "ReaderOptions":
        """Parse a model's setting `reading`. Raise ValueError, TypeError or InvalidInputError if it is invalid."""
        return cls.from_keywords(dict(json.loads(stored_json or "{}")))

    def to_stored_json(self) -> str:
        """Return a model's setting `reading`: the changed text options and `min_count`, or "" if there are none."""
        keywords = self.get_changed_text_keywords()
        if self.min_count > 1:
            keywords["min_count"] = self.min_count
        return json.dumps(keywords, ensure_ascii=False) if keywords else ""

    def get_changed_keywords(self) -> dict[str, Any]:
        """Return the values that differ from their defaults, keyed by external name, in the order of the fields."""
        values = {name: getattr(self, option_field.name) for name, option_field in OPTION_FIELDS.items()}
        return {name: value for name, value in values.items() if value != OPTION_FIELDS[name].default}

    def get_changed_text_keywords(self) -> dict[str, Any]:
        """Return the items of `get_changed_keywords` that apply only to the format `text`."""
        return {name: value for name, value in self.get_changed_keywords().items() if OPTION_SPECS[name].is_text_option}

    def inherit_text_options(self, stored_options: "ReaderOptions", explicit_names: Container[str]) -> "ReaderOptions":
        """Return a copy with the text options of `stored_options`.

        An option is not inherited if its external name is in `explicit_names`, or if it does not apply to the
        resulting `unit`.
        """
        unit = self.unit if "unit" in explicit_names else stored_options.unit
        inherited_keywords = {
            name: value
            for name, value in stored_options.get_changed_text_keywords().items()
            if name not in explicit_names and OPTION_SPECS[name].supports_unit(unit)
        }
        return replace(self, **_key_by_field_name(inherited_keywords))


# Both are keyed by external name.
OPTION_FIELDS: dict[str, Field[Any]] = {
    option_field.metadata["spec"].name: option_field for option_field in fields(ReaderOptions)
}
OPTION_SPECS: dict[str, OptionSpec] = {
    name: option_field.metadata["spec"] for name, option_field in OPTION_FIELDS.items()
}


def _key_by_field_name(keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {OPTION_FIELDS[name].name: value for name, value in keywords.items()}


def _validate_keyword(name: str, value: Any) -> None:
    if name not in OPTION_SPECS:
        raise InvalidInputError(f"unknown option {name!r}; the options are {', '.join(OPTION_SPECS)}")
    spec = OPTION_SPECS[name]
    option_field = OPTION_FIELDS[name]
    if value is None and option_field.default is None:
        return
    if spec.choices and value not in spec.choices:
        raise InvalidInputError(f"{name} must be {' or '.join(spec.choices)}, got {value!r}")
    if spec.minimum is not None and (type(value) is not int or not spec.minimum <= value < _INTEGER_LIMIT):
        raise InvalidInputError(f"{name} must be an integer in [{spec.minimum}, 2**62), got {value!r}")
    if option_field.type in (str, str | None) and not isinstance(value, str):
        raise InvalidInputError(f"{name} must be a string, got {value!r}")
