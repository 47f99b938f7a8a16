"""Temporary models, which are deleted after use so that the shared server does not keep and save hundreds of them."""

import itertools
from contextlib import contextmanager

_NAME_PREFIX = "scratch-"

_model_numbers = itertools.count()


def generate_model_name():
    """Return an unused name. A model with that name is deleted when any `create_model_factory` block ends."""
    return f"{_NAME_PREFIX}{next(_model_numbers)}"


@contextmanager
def create_model_factory(client, **default_settings):
    """Yield a function that creates a temporary model, by default in float64.

    The function takes lists of events, each of which it learns in one call, and settings as keywords.
    """

    def create_model(*event_lists, **settings):
        model = client.create(generate_model_name(), **{"dtype": "float64"} | default_settings | settings)
        for events in event_lists:
            model.learn(events)
        return model

    yield create_model
    for model_name in client.models():
        if model_name.startswith(_NAME_PREFIX):
            client.delete(model_name)
