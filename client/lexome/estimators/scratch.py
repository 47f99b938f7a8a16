"""A temporary model with the lifetime of a Python object, as the estimators of other libraries require."""

import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lexome
from lexome.estimators.model_manager import ServerSpec, get_model_manager
from lexome_protos.errors import InvalidInputError


class ScratchModel:
    """A model that is created on first use, and deleted when this object is garbage-collected.

    A deep copy has a fork of the model, and a pickle contains a checkpoint.

    Args:
        server: The server that holds the model.
        checkpoint_bytes: The contents of a checkpoint file to import, or None to create an empty model.
        settings: The settings of the empty model, or those that were last applied to the checkpoint's model.

    Raises:
        InvalidInputError: `server` has an unsupported type.
    """

    def __init__(
        self, server: ServerSpec, checkpoint_bytes: bytes | None = None, settings: dict[str, Any] | None = None
    ) -> None:
        if not (server is None or isinstance(server, str) or callable(server)):
            raise InvalidInputError(f"server must be an address, or a function that returns a client, got {server!r}")
        self._server = server
        self._checkpoint_bytes = checkpoint_bytes
        self._settings = settings or {}
        self._model: lexome.Model | None = None
        self._creation_lock = threading.Lock()

    def get_or_create_model(self) -> lexome.Model:
        with self._creation_lock:
            if self._model is None:
                self._model = get_model_manager().create_owned_model(self, self._server, self._create_or_import_model)
                self._checkpoint_bytes = None
            return self._model

    def apply_settings(self, **settings: Any) -> lexome.Model:
        """Return the model, created with `settings` or reconfigured if they differ from the previous ones."""
        if settings != self._settings and (self._model or self._checkpoint_bytes):
            self.get_or_create_model().configure(**settings)
        self._settings = settings
        return self.get_or_create_model()

    def _create_or_import_model(self, client: lexome.Client, name: str) -> lexome.Model:
        if self._checkpoint_bytes is None:
            return client.create(name, **self._settings)
        with _create_temporary_path() as path:
            path.write_bytes(self._checkpoint_bytes)
            return client.import_model(name, path)

    def __deepcopy__(self, _: object) -> "ScratchModel":
        copy = ScratchModel(self._server, self._checkpoint_bytes, self._settings)
        model = self._model
        if model is not None:
            copy._model = get_model_manager().create_owned_model(copy, self._server, lambda _, name: model.fork(name))
        return copy

    def __reduce__(self) -> tuple[Any, ...]:
        checkpoint_bytes = self._checkpoint_bytes
        if self._model is not None:
            with _create_temporary_path() as path:
                self._model.export(path)
                checkpoint_bytes = path.read_bytes()
        return ScratchModel, (self._server, checkpoint_bytes, self._settings)


@contextmanager
def _create_temporary_path() -> Iterator[Path]:
    """Yield a path for a checkpoint file, in a directory that is deleted afterwards."""
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory, "model.h5")
