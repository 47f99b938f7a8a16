"""Creating, describing, configuring, transferring and deleting a model."""

import os
from collections.abc import Mapping
from itertools import chain
from typing import TYPE_CHECKING, Any

from lexome import results, wire_format
from lexome.io.atomic_write import atomic_write_path
from lexome.packing import is_mapping
from lexome.transport.connection import Connection
from lexome_protos import file_transfer
from lexome_protos.errors import InvalidInputError
from lexome_protos.results import Info
from lexome_protos.settings import to_message
from lexome_protos.v1 import lexome_pb2 as pb
from lexome_protos.v1.lexome_pb2_grpc import LexomeStub

if TYPE_CHECKING:
    import xarray

FilePath = str | os.PathLike[str]


def validate_name(name: object, owner_description: str) -> str:
    """Return `name` if it is printable text. `owner_description`, such as "model", appears in the error message."""
    if not isinstance(name, str) or not name.isprintable():
        raise InvalidInputError(f"a {owner_description}'s name must be printable text, got {name!r}")
    return name


def build_settings_message(settings: Mapping[str, Any]) -> pb.Settings:
    """Convert a caller's keyword arguments to a message.

    `dtype` may be a numpy type. As in pyndl, `alpha` may map cues to rates, and a defaultdict's default applies to all
    other cues.
    """
    settings = dict(settings)
    dtype = settings.get("dtype")
    if not isinstance(dtype, str | None):
        settings["dtype"] = getattr(dtype, "__name__", str(dtype))
    alpha = settings.get("alpha")
    if is_mapping(alpha):
        default_factory = getattr(alpha, "default_factory", None)
        settings["cue_alphas"] = alpha
        settings["alpha"] = default_factory() if default_factory else None
    if settings.get("outcomes") is not None:
        settings["outcomes"] = wire_format.validate_labels(settings["outcomes"], "outcomes")
    return to_message(settings)


def create_model(connection: Connection, model_name: str, settings: Mapping[str, Any]) -> None:
    request = pb.CreateModelRequest(model=model_name, settings=build_settings_message(settings))
    connection.call_idempotent(request, lambda stub: stub.CreateModel(request))


def delete_model(connection: Connection, model_name: str) -> None:
    """Delete a model. There is no retry, because it could delete a newer model with the same name."""
    connection.call_once(lambda stub: stub.DeleteModel(pb.ModelRequest(model=model_name)))


def load_model(connection: Connection, model_name: str) -> pb.ModelInfo:
    """Make the server load a model, waiting for a restart if necessary. The returned settings may be truncated."""
    return connection.call_with_retry(lambda stub: stub.GetModel(pb.ModelRequest(model=model_name)))


def get_model_info(connection: Connection, model_name: str) -> Info:
    return complete_model_info(connection, load_model(connection, model_name))


def complete_model_info(connection: Connection, response: pb.ModelInfo) -> Info:
    """Convert `response`. If the server truncated its settings, request the full settings first."""
    if response.settings_truncated:
        request = pb.ModelRequest(model=response.name, full_settings=True)
        response.settings.CopyFrom(connection.call_with_retry(lambda stub: stub.GetModel(request)).settings)
    return results.parse_model_info(response)


def configure_model(connection: Connection, model_name: str, settings: Mapping[str, Any]) -> Info:
    request = pb.ConfigureRequest(model=model_name, settings=build_settings_message(settings))
    return complete_model_info(connection, connection.call_idempotent(request, lambda stub: stub.Configure(request)))


def import_model(
    connection: Connection,
    model_name: str,
    source: "FilePath | xarray.DataArray",
    *,
    encoding: str,
    settings: Mapping[str, Any],
) -> None:
    """Convert `source` to an HDF5 file if necessary, and upload it. See `Client.import_model`."""
    from lexome.io.formats.weight_table import prepare_import_file  # h5py is slow to import

    header = pb.ImportRequest(model=model_name, settings=build_settings_message(settings))

    def upload_file(stub: LexomeStub) -> None:
        with import_path.open("rb") as file:
            chunk_requests = (pb.ImportRequest(piece=chunk) for chunk in file_transfer.iter_file_chunks(file))
            stub.ImportModel(chain([header], chunk_requests))

    try:
        with prepare_import_file(source, encoding) as import_path:
            connection.call_idempotent(header, upload_file)
    except OSError as error:
        raise InvalidInputError(f"cannot read {source!s:.200}: {error.strerror or error}") from None


def export_model(connection: Connection, model_name: str, path: FilePath) -> None:
    """Download a checkpoint file, and move it to `path` once it is complete."""

    def download_file(stub: LexomeStub) -> None:
        with temporary_path.open("wb") as file:
            file_transfer.write_file_chunks(stub.ExportModel(pb.ModelRequest(model=model_name)), file.write)

    with atomic_write_path(path) as temporary_path:
        connection.call_with_retry(download_file)
