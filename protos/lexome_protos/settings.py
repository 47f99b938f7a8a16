"""A model's settings. Each is declared once, as a field of `Settings`, and has a field of that name in lexome.proto."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

from lexome_protos import setting_parsing as parsing
from lexome_protos import setting_spec
from lexome_protos import setting_validation as validation
from lexome_protos.errors import InvalidInputError
from lexome_protos.message_builder import build_message
from lexome_protos.model_kinds import MODEL_KINDS, SettingGroup
from lexome_protos.setting_spec import CommandLineOption, SettingSpec, declare_setting
from lexome_protos.v1 import lexome_pb2 as pb


@dataclass(frozen=True, repr=False)
class Settings:
    """The settings of a model.

    A model accepts only the settings of its kind. The defaults of this class are those of the kind ndl, and a new model
    of another kind gets that kind's defaults. A fixed setting can be specified only when the model is created.

    Attributes:
        eta: The learning rate; for ndl, that of W. It is None if the model uses `alpha`.
        eta_d: For ndl, the learning rate of D. 0 learns W alone.
        option: For ndl, whether D learns from the activation after (2) or before (3) the event's update of W, or with W
            frozen (1).
        dtype: The precision of the weights: "float32" or "float64". Fixed.
        alpha: For ndl, pyndl's name for the learning rate, used instead of `eta`. Setting `eta` later resets both
            `alpha` and `betas`.
        cue_alphas: For ndl, the learning rates of individual cues. Other cues use `eta` or `alpha`.
        betas: For ndl, the factors on the learning rate for present and for absent outcomes.
        lambda_: For ndl, the target for a present outcome.
        duplicates: Whether a cue that an event repeats counts "once", or is summed ("count"). Fixed.
        outcomes: The only outcomes to learn and evaluate, or None for all. Not for competitive. Fixed.
        keep_counts: For ndl, whether to keep co-occurrence counts, so that `solve` needs no events. Fixed.
        ngrams: The sizes, from 1 to 10, of the letter n-grams that are the cues of a text. Fixed.
        word_cues: Whether the words of a text are also cues. Fixed.
        case: Whether to convert text to "lower" case, or to "keep" its case. Fixed.
        kind: The kind of model: "ndl", "delta", "hebb", "backprop", "competitive" or "srn". Fixed.
        d_rule: For ndl, the learning rule of D: "widrow-hoff" or "kalman". Fixed.
        hidden: For backprop and srn, the sizes of 1 to 8 hidden layers. Fixed.
        recurrent: For srn, the index, from 0, of the hidden layer that has the context. Fixed.
        units: For delta, backprop and srn, the output units: "logistic" or "linear". Fixed.
        loss: For delta, backprop and srn, the loss function: "cross-entropy" or "squared". Fixed.
        momentum: For delta, backprop and srn, the fraction of a weight's previous change that is added to the next.
        decay: For delta, hebb, backprop and srn. Each event shrinks every weight by the fraction eta × decay.
        seed: For backprop, srn and competitive, the seed for the initial weights or for breaking ties. Fixed.
        spread: For backprop and srn. Initial weights are uniform between -spread and +spread. Fixed.
        window: For srn, the number of events after which a context is reset. 0 means never.
        auto: For hebb, whether to associate the cues with themselves. Fixed.
        clusters: For competitive, the number of units. Fixed.
        conscience: For competitive, whether learning favours units that seldom win. Fixed.
        reading: The reader options with which the command line read the model's first files, as JSON.
        second_pass_eta_d: For ndl, during the first of two passes, the `eta_d` of the second. Otherwise 0.
    """

    # The order of the fields is that of the constructor's parameters and of the stored keys. Append new ones.
    eta: float | None = declare_setting(
        0.001,
        stored_key="eta",
        group=SettingGroup.COMMON,
        validate=validation.validate_non_negative,
        option=CommandLineOption("--eta", "The learning rate."),
    )
    eta_d: float = declare_setting(
        0.001,
        stored_key="eta_d",
        group=SettingGroup.DECISION_MATRIX,
        validate=validation.validate_non_negative,
        option=CommandLineOption("--eta-d", "The learning rate of D; 0 learns W alone."),
    )
    option: int = declare_setting(
        2,
        stored_key="option",
        group=SettingGroup.NDL,
        choices=(1, 2, 3),
        option=CommandLineOption("--option", "D learns from a frozen W (1), or after (2) or before (3) W's update."),
    )
    dtype: str = declare_setting(
        "float32",
        stored_key="dtype",
        group=SettingGroup.COMMON,
        is_fixed=True,
        choices=("float32", "float64"),
        option=CommandLineOption("--dtype", "The precision of the weights: float32 or float64."),
    )
    alpha: float | None = declare_setting(
        None,
        stored_key="alpha",
        group=SettingGroup.NDL,
        validate=validation.validate_non_negative,
        option=CommandLineOption("--alpha", "pyndl's learning rate, instead of eta."),
    )
    cue_alphas: dict[str, float] = declare_setting(
        {},
        stored_key="cue_alphas",
        group=SettingGroup.NDL,
        validate=validation.validate_cue_alphas,
        wire_format=setting_spec.ALPHA_MAP,
        option=CommandLineOption(
            "--cue-alpha",
            "The learning rate of one cue.",
            argument_type=list[str],
            metavar="CUE=RATE",
            parse=parsing.parse_cue_alphas,
        ),
    )
    betas: tuple[float, float] = declare_setting(
        (1.0, 1.0),
        stored_key="betas",
        group=SettingGroup.NDL,
        validate=validation.validate_betas,
        wire_format=setting_spec.NUMBER_LIST,
        option=CommandLineOption("--betas", "Factors on the learning rate for present and absent outcomes."),
    )
    lambda_: float = declare_setting(
        1.0,
        stored_key="lambda_",
        group=SettingGroup.NDL,
        validate=validation.validate_positive,
        option=CommandLineOption("--lambda", "The target for a present outcome."),
    )
    duplicates: str = declare_setting(
        "once",
        stored_key="duplicates",
        group=SettingGroup.COMMON,
        is_fixed=True,
        choices=("once", "count"),
        option=CommandLineOption("--duplicates", "Whether a repeated cue counts once, or is summed: once or count."),
    )
    outcomes: tuple[str, ...] | None = declare_setting(
        None,
        stored_key="outcomes",
        group=SettingGroup.OUTCOME_FILTER,
        is_fixed=True,
        validate=validation.validate_outcome_filter,
        wire_format=setting_spec.LABEL_SET,
        option=CommandLineOption(
            "--only-outcomes", "Learn only these outcomes.", argument_type=Path, metavar="LIST_FILE"
        ),
        parse_text=parsing.parse_labels,
    )
    keep_counts: bool = declare_setting(
        False,
        stored_key="keep_counts",
        group=SettingGroup.NDL,
        is_fixed=True,
        choices=(False, True),
        option=CommandLineOption("--keep-counts", "Keep co-occurrence counts, so that solve needs no events."),
    )
    ngrams: tuple[int, ...] = declare_setting(
        (3,),
        stored_key="ngrams",
        group=SettingGroup.COMMON,
        is_fixed=True,
        validate=validation.validate_ngram_sizes,
        wire_format=setting_spec.SIZE_SET,
        option=CommandLineOption(
            "--ngrams",
            "The sizes of the letter n-grams of text.",
            argument_type=str,
            metavar="N,N|none",
            parse=parsing.parse_ngram_sizes,
        ),
    )
    word_cues: bool = declare_setting(
        False,
        stored_key="word_cues",
        group=SettingGroup.COMMON,
        is_fixed=True,
        choices=(False, True),
        option=CommandLineOption("--word-cues", "Also use the words of text as cues."),
    )
    case: str = declare_setting(
        "lower",
        stored_key="case",
        group=SettingGroup.COMMON,
        is_fixed=True,
        choices=("lower", "keep"),
        option=CommandLineOption("--case", "Whether to convert text to lower case: lower or keep."),
    )
    kind: str = declare_setting(
        "ndl",
        stored_key="kind",
        group=SettingGroup.COMMON,
        is_fixed=True,
        choices=tuple(MODEL_KINDS),
        option=CommandLineOption("--kind", f"The kind of model: {', '.join(MODEL_KINDS)}."),
    )
    d_rule: str = declare_setting(
        "widrow-hoff",
        stored_key="d_rule",
        group=SettingGroup.DECISION_MATRIX,
        is_fixed=True,
        choices=("widrow-hoff", "kalman"),
        option=CommandLineOption("--d-rule", "The learning rule of D: widrow-hoff or kalman."),
    )
    hidden: tuple[int, ...] = declare_setting(
        (),
        stored_key="hidden",
        group=SettingGroup.HIDDEN_LAYERS,
        is_fixed=True,
        validate=validation.validate_layer_sizes,
        wire_format=setting_spec.SIZE_LIST,
        option=CommandLineOption(
            "--hidden",
            "The sizes of the hidden layers.",
            argument_type=str,
            metavar="N,N",
            parse=parsing.parse_layer_sizes,
        ),
    )
    recurrent: int | None = declare_setting(
        None,
        stored_key="recurrent",
        group=SettingGroup.RECURRENCE,
        is_fixed=True,
        validate=validation.validate_non_negative,
        option=CommandLineOption("--recurrent", "The index of the recurrent hidden layer; by default the middle."),
    )
    units: str = declare_setting(
        "linear",
        stored_key="units",
        group=SettingGroup.GRADIENT_DESCENT,
        is_fixed=True,
        choices=("logistic", "linear"),
        option=CommandLineOption("--units", "The output units: logistic or linear."),
    )
    loss: str = declare_setting(
        "squared",
        stored_key="loss",
        group=SettingGroup.GRADIENT_DESCENT,
        is_fixed=True,
        choices=("cross-entropy", "squared"),
        option=CommandLineOption("--loss", "The loss function: cross-entropy or squared."),
    )
    momentum: float = declare_setting(
        0.0,
        stored_key="momentum",
        group=SettingGroup.GRADIENT_DESCENT,
        validate=validation.validate_below_one,
        option=CommandLineOption("--momentum", "The fraction of a weight's previous change to add to the next."),
    )
    decay: float = declare_setting(
        0.0,
        stored_key="decay",
        group=SettingGroup.WEIGHT_DECAY,
        validate=validation.validate_non_negative,
        option=CommandLineOption("--decay", "Each event shrinks every weight by the fraction eta × decay."),
    )
    seed: int = declare_setting(
        0,
        stored_key="seed",
        group=SettingGroup.RANDOM_SEED,
        is_fixed=True,
        option=CommandLineOption("--seed", "The seed for the initial weights, or for breaking ties."),
    )
    spread: float = declare_setting(
        0.0,
        stored_key="spread",
        group=SettingGroup.RANDOM_WEIGHTS,
        is_fixed=True,
        validate=validation.validate_non_negative,
        option=CommandLineOption("--spread", "Initial weights are uniform between -spread and +spread."),
    )
    window: int = declare_setting(
        0,
        stored_key="window",
        group=SettingGroup.RECURRENCE,
        validate=validation.validate_non_negative,
        # `--window` is a reader option for plain text.
        option=CommandLineOption("--memory-window", "Reset a context after this many events; 0 means never."),
    )
    auto: bool = declare_setting(
        False,
        stored_key="auto",
        group=SettingGroup.AUTO_ASSOCIATION,
        is_fixed=True,
        choices=(False, True),
        option=CommandLineOption("--auto", "Associate the cues with themselves."),
    )
    clusters: int = declare_setting(
        0,
        stored_key="clusters",
        group=SettingGroup.COMPETITION,
        is_fixed=True,
        validate=validation.validate_unit_count,
        option=CommandLineOption("--clusters", "The number of competing units."),
    )
    conscience: bool = declare_setting(
        False,
        stored_key="conscience",
        group=SettingGroup.COMPETITION,
        is_fixed=True,
        choices=(False, True),
        option=CommandLineOption("--conscience/--no-conscience", "Favour units that seldom win during learning."),
    )
    reading: str = declare_setting(
        "", stored_key="reading", group=SettingGroup.COMMON, validate=validation.validate_reader_options
    )
    second_pass_eta_d: float = declare_setting(
        0.0, stored_key="second_pass_eta_d", group=SettingGroup.NDL, validate=validation.validate_non_negative
    )

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.get_applicable_values().items())
        return f"Settings({arguments})"

    @property
    def rate(self) -> float:
        """The learning rate of a cue that is not in `cue_alphas`."""
        return self.eta or self.alpha or 0.0

    def get_applicable_values(self) -> dict[str, Any]:
        """Return the settings that the model's kind accepts.

        Returns:
            The values by name, starting with `kind`. `second_pass_eta_d` is present only during a first pass.
        """
        values = {"kind": self.kind} | {name: getattr(self, name) for name in _SETTING_NAMES_BY_KIND[self.kind]}
        if not self.second_pass_eta_d:
            values.pop("second_pass_eta_d", None)
        return values

    def to_json(self) -> dict[str, Any]:
        """Convert the settings to the form that checkpoints and event logs store.

        Returns:
            Every setting under its stored key, for `json.dumps`.
        """
        return {spec.stored_key: getattr(self, name) for name, spec in SETTING_SPECS.items()}

    @classmethod
    def from_json(cls, stored_values: Mapping[str, Any]) -> Self:
        """Convert stored settings back, without validating them.

        Args:
            stored_values: The result of `to_json`, after `json.loads`. A missing key gets its default.

        Returns:
            The settings.

        Raises:
            TypeError: A key belongs to no setting.
        """
        values: dict[str, Any] = {}
        for key, value in stored_values.items():
            if key not in _SETTING_NAMES_BY_STORED_KEY:
                raise TypeError(f"there is no setting with the stored key {key!r:.80}")
            values[_SETTING_NAMES_BY_STORED_KEY[key]] = tuple(value) if isinstance(value, list) else value
        return cls(**values)

    def check_model_size(self, cue_count: int, outcome_count: int) -> None:
        """Check that the settings are valid for a model of this size.

        Args:
            cue_count: The number of cues that the model has learned.
            outcome_count: The number of outcomes that the model has learned.

        Raises:
            InvalidInputError: `option` is 1, and W is empty.
        """
        if self.option == 1 and not (cue_count and outcome_count):
            raise InvalidInputError(
                "option 1 freezes W, which is empty. Learn W first, with eta_d=0; then configure option=1 with an "
                "eta_d, and learn the events again. `lexome learn --option 1` performs all these steps"
            )

    def with_changes(self, changes: Mapping[str, Any], *, creating: bool = False) -> Self:
        """Validate `changes` and apply them to a copy of the settings.

        Args:
            changes: The new values by name, with the types of the attributes.
            creating: Whether the settings are for a new model. If so, fixed settings may change, and the defaults of
                the model's kind apply.

        Returns:
            The changed copy.

        Raises:
            InvalidInputError: A setting is unknown, invalid, fixed, not for this kind, or in conflict with another.
        """
        if "eta" in changes and "alpha" in changes:
            raise InvalidInputError("specify eta or alpha, not both: eta is alpha × beta")
        for name, value in changes.items():
            choices = _get_setting_spec(name).choices
            if choices and value not in choices:
                raise InvalidInputError(f"{name} must be {' or '.join(map(repr, choices))}, got {value!r:.80}")
        kind = changes.get("kind", self.kind) if creating else self.kind
        for name, value in changes.items():
            self._validate_change(name, value, kind, creating)
        defaults = MODEL_KINDS[kind].get_defaults(changes) if creating else {}
        settings = replace(self, **{**defaults, **self._get_implied_changes(changes), **changes})
        settings._validate_combination()
        return settings

    def _validate_change(self, name: str, value: Any, kind: str, creating: bool) -> None:
        spec = SETTING_SPECS[name]
        if spec.group not in MODEL_KINDS[kind].setting_groups:
            supported_kinds = ", ".join(spec.list_supported_kinds())
            raise InvalidInputError(f"a model of the kind {kind} has no setting {name}, which is for {supported_kinds}")
        current_value = getattr(self, name)
        if spec.is_fixed and not creating and value != current_value:
            raise InvalidInputError(f"{name} is fixed when a model is created; this model has {current_value!r:.80}")
        spec.validate(name, value)

    def _get_implied_changes(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """Return the resets of the settings that `changes` supersede."""
        implied_changes: dict[str, Any] = {}
        if "eta_d" in changes or "option" in changes:
            implied_changes["second_pass_eta_d"] = 0.0
        if "alpha" in changes:
            implied_changes["eta"] = None
        elif "eta" in changes and self.eta is None:
            implied_changes |= {"alpha": None, "betas": Settings.betas}
        return implied_changes

    def _validate_combination(self) -> None:
        """Raise InvalidInputError if settings that are valid separately conflict."""
        if not self.ngrams and not self.word_cues:
            raise InvalidInputError("text would have no cues: specify ngrams or word_cues")
        if self.rate * self.decay >= 1:
            raise InvalidInputError(f"eta × decay must be less than 1, got eta={self.rate} and decay={self.decay}")
        if self.clusters and self.rate > 1:
            raise InvalidInputError(f"eta must be at most 1 for a competitive model, got {self.rate}")
        if self.loss == "cross-entropy" and self.units == "linear":
            raise InvalidInputError("loss='cross-entropy' requires logistic units, got units='linear'")
        if self.recurrent is not None and self.recurrent >= len(self.hidden):
            raise InvalidInputError(
                f"recurrent must be the index of a hidden layer, from 0 to {len(self.hidden) - 1}, got {self.recurrent}"
            )
        if self.hidden and not self.spread:
            raise InvalidInputError("spread must be greater than 0, or all hidden units would learn the same weights")
        if self.auto and self.outcomes:
            raise InvalidInputError(
                "outcomes cannot be set with auto, because an auto-associator's outcomes are its cues"
            )


SETTING_SPECS: dict[str, SettingSpec] = {field.name: field.metadata["spec"] for field in fields(Settings)}

_SETTING_NAMES_BY_STORED_KEY = {spec.stored_key: name for name, spec in SETTING_SPECS.items()}
_SETTING_NAMES_BY_KIND = {
    kind_name: [name for group in kind.setting_groups for name, spec in SETTING_SPECS.items() if spec.group is group]
    for kind_name, kind in MODEL_KINDS.items()
}


def _get_setting_spec(name: str) -> SettingSpec:
    if name not in SETTING_SPECS:
        raise InvalidInputError(f"there is no setting {name!r}; the settings are {', '.join(SETTING_SPECS)}")
    return SETTING_SPECS[name]


def to_message(values: Mapping[str, Any]) -> pb.Settings:
    """Convert some or all settings, by name, to a message. A value of None leaves its field absent.

    Raises:
        InvalidInputError: A name is unknown, or a value has the wrong type.
    """
    encoders = {name: _get_setting_spec(name).wire_format.encode for name in values}
    return build_message(pb.Settings, encoders, **values)


def from_message(message: pb.Settings) -> dict[str, Any]:
    """Return the settings that are present in `message`, by name, without validating them."""
    return {field.name: SETTING_SPECS[field.name].wire_format.decode(value) for field, value in message.ListFields()}


def from_message_with_defaults(message: pb.Settings) -> Settings:
    """Return the validated settings of a new model, with defaults for those that are absent from `message`."""
    return Settings().with_changes(from_message(message), creating=True)
