"""The model kinds: the settings that each accepts, and their defaults. A new kind adds one entry to `MODEL_KINDS`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

BIAS_LABEL = "(bias)"  # the label of the input whose value is always 1


class SettingGroup(Enum):
    """Settings that a kind accepts all or none of. Each field of `Settings` names its group."""

    COMMON = auto()
    OUTCOME_FILTER = auto()
    DECISION_MATRIX = auto()
    NDL = auto()
    AUTO_ASSOCIATION = auto()
    GRADIENT_DESCENT = auto()
    WEIGHT_DECAY = auto()
    HIDDEN_LAYERS = auto()
    RANDOM_SEED = auto()
    RANDOM_WEIGHTS = auto()
    RECURRENCE = auto()
    COMPETITION = auto()


@dataclass(frozen=True)
class ModelKind:
    """The settings of one kind of model.

    Attributes:
        setting_groups: The groups of settings that the kind accepts, in the order in which they are displayed.
        defaults: The defaults that differ from those of `Settings`, by setting name.
        derive_defaults: Returns the defaults that depend on the settings that the user specified. They override
            `defaults`.
    """

    setting_groups: tuple[SettingGroup, ...]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    derive_defaults: Callable[[Mapping[str, Any]], dict[str, Any]] = lambda specified_values: {}

    def get_defaults(self, specified_values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the defaults that differ from those of `Settings`, for a new model with `specified_values`."""
        return {**self.defaults, **self.derive_defaults(specified_values)}


def _derive_ndl_defaults(specified_values: Mapping[str, Any]) -> dict[str, Any]:
    # The Kalman rule cannot overshoot, and its eta_d is the inverse of a ridge parameter.
    return {"eta_d": 1.0} if specified_values.get("d_rule") == "kalman" else {}


def _derive_gradient_defaults(specified_values: Mapping[str, Any]) -> dict[str, Any]:
    if specified_values.get("units") == "linear":
        return {"eta": 0.01}  # no activation derivative damps a linear unit's update
    return {"units": "logistic", "loss": "cross-entropy"}


def _derive_srn_defaults(specified_values: Mapping[str, Any]) -> dict[str, Any]:
    middle_layer_index = len(specified_values.get("hidden", ())) // 2
    return _derive_gradient_defaults(specified_values) | {"recurrent": middle_layer_index}


_SUPERVISED_GROUPS = (SettingGroup.COMMON, SettingGroup.OUTCOME_FILTER)
_GRADIENT_GROUPS = (*_SUPERVISED_GROUPS, SettingGroup.GRADIENT_DESCENT, SettingGroup.WEIGHT_DECAY)
_MULTILAYER_GROUPS = (
    *_GRADIENT_GROUPS,
    SettingGroup.HIDDEN_LAYERS,
    SettingGroup.RANDOM_SEED,
    SettingGroup.RANDOM_WEIGHTS,
)

_CONNECTIONIST_DEFAULTS = {"eta": 0.1, "eta_d": 0.0}  # these kinds have no D
_MULTILAYER_DEFAULTS = {**_CONNECTIONIST_DEFAULTS, "hidden": (50,), "spread": 0.5}

MODEL_KINDS = {
    "ndl": ModelKind(
        setting_groups=(*_SUPERVISED_GROUPS, SettingGroup.DECISION_MATRIX, SettingGroup.NDL),
        derive_defaults=_derive_ndl_defaults,
    ),
    "delta": ModelKind(
        setting_groups=_GRADIENT_GROUPS,
        defaults=_CONNECTIONIST_DEFAULTS,
        derive_defaults=_derive_gradient_defaults,
    ),
    "hebb": ModelKind(
        setting_groups=(*_SUPERVISED_GROUPS, SettingGroup.AUTO_ASSOCIATION, SettingGroup.WEIGHT_DECAY),
        defaults=_CONNECTIONIST_DEFAULTS,
    ),
    "backprop": ModelKind(
        setting_groups=_MULTILAYER_GROUPS,
        defaults=_MULTILAYER_DEFAULTS,
        derive_defaults=_derive_gradient_defaults,
    ),
    "competitive": ModelKind(
        setting_groups=(SettingGroup.COMMON, SettingGroup.COMPETITION, SettingGroup.RANDOM_SEED),
        defaults={**_CONNECTIONIST_DEFAULTS, "eta": 0.05, "clusters": 4, "conscience": True},
    ),
    "srn": ModelKind(
        setting_groups=(*_MULTILAYER_GROUPS, SettingGroup.RECURRENCE),
        defaults=_MULTILAYER_DEFAULTS,
        derive_defaults=_derive_srn_defaults,
    ),
}
