"""Looking up a model's `LearnerSpec` and capabilities by its settings."""

from lexome_protos.errors import InvalidInputError
from lexome_protos.settings import Settings
from lexome_server.learners.kinds import LEARNER_SPECS
from lexome_server.learners.spec import Capability, LayerSpec, LearnerSpec

_SPECS_BY_KIND_AND_D_RULE = {(spec.kind, spec.d_rule): spec for spec in LEARNER_SPECS}


def get_learner_spec(settings: Settings) -> LearnerSpec:
    spec_for_d_rule = _SPECS_BY_KIND_AND_D_RULE.get((settings.kind, settings.d_rule))
    return spec_for_d_rule or _SPECS_BY_KIND_AND_D_RULE[settings.kind, None]


def get_layers(settings: Settings) -> tuple[LayerSpec, ...]:
    """Return the model's layers, from the first hidden layer to the output layer."""
    return get_learner_spec(settings).get_layers(settings)


def has_capability(settings: Settings, capability: Capability) -> bool:
    return get_learner_spec(settings).has_capability(settings, capability)


def require_capability(settings: Settings, capability: Capability, result_name: str) -> None:
    """Raise InvalidInputError unless a model with `settings` has `capability`.

    The message names `result_name`, such as "hidden activations", and the kinds that can provide it.
    """
    if not has_capability(settings, capability):
        raise InvalidInputError(
            f"this {settings.kind} model cannot provide {result_name}: "
            f"that requires the kind {_describe_supported_kinds(capability)}"
        )


def _describe_supported_kinds(capability: Capability) -> str:
    """Return a phrase such as "ndl, delta with units='linear' or hebb"."""
    descriptions = []
    for spec in LEARNER_SPECS:
        if capability in spec.capabilities:
            required_values = dict(spec.capabilities[capability])
            if any(other.kind == spec.kind and capability not in other.capabilities for other in LEARNER_SPECS):
                required_values["d_rule"] = spec.d_rule
            condition = " and ".join(f"{name}={value!r}" for name, value in required_values.items())
            descriptions.append(f"{spec.kind} with {condition}" if condition else spec.kind)
    *other_descriptions, last_description = dict.fromkeys(descriptions)
    return f"{', '.join(other_descriptions)} or {last_description}" if other_descriptions else last_description
