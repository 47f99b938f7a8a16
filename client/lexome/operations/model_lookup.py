"""Access to a model that may not exist yet."""

from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from lexome_protos.errors import AlreadyExistsError, InvalidInputError
from lexome_protos.results import Info

if TYPE_CHECKING:
    from lexome.client import Client
    from lexome.model import Model


def find_model_info(client: "Client", name: str) -> Info | None:
    """Return the information on the model `name`, or None if it does not exist."""
    return client.model(name).info() if name in client.models() else None


def get_or_create_model(client: "Client", name: str, settings: Mapping[str, Any]) -> "Model":
    """Return the model `name`, and create it with `settings` if it does not exist.

    Raises:
        InvalidInputError: A setting is invalid, or differs from that of the existing model.
    """
    if name not in client.models():
        with suppress(AlreadyExistsError):  # another client may create it first
            return client.create(name, **settings)
    model = client.model(name)
    _require_matching_settings(model.info(), settings)
    return model


def _require_matching_settings(info: Info, requested_settings: Mapping[str, Any]) -> None:
    current_settings = info.settings
    if requested_settings.get("kind", current_settings.kind) != current_settings.kind:
        raise InvalidInputError(f"model {info.name!r} is of the kind {current_settings.kind}; specify another model")
    applicable_values = current_settings.get_applicable_values()
    inapplicable_values = {name: value for name, value in requested_settings.items() if name not in applicable_values}
    if inapplicable_values:
        current_settings.with_changes(inapplicable_values)  # raises the error that explains why they do not apply
    for name, requested_value in requested_settings.items():
        current_value = getattr(current_settings, name)
        if requested_value != current_value:
            raise InvalidInputError(
                f"model {info.name!r} has {name}={current_value!s:.80}, not {requested_value!s:.80}; "
                "change the setting with `lexome configure`, or specify another model"
            )
