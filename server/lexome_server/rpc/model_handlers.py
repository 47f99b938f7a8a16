"""The handlers of the methods that create, describe, configure, copy and delete models."""

from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path

from lexome_protos import file_transfer, settings
from lexome_protos.errors import InvalidInputError
from lexome_protos.results import Info
from lexome_protos.v1 import lexome_pb2 as pb
from lexome_server.concurrency.memory_pool import QUEUE_PROGRESS
from lexome_server.operations.compile_progress import COMPILE_PROGRESS
from lexome_server.registry.model_registry import ModelRegistry
from lexome_server.rpc.request_memory import CALL_MEMORY, Stage
from lexome_server.rpc.request_parsing import parse_request_id, peek_first_request
from lexome_server.rpc.response_encoding import build_model_info
from lexome_server.runtime.loaded_model import LoadedModel

_BYTES_PER_SETTINGS_LABEL = 250  # while a response is built
_MAX_PROGRESS_MODEL_COUNT = 2  # a fork's source and target


def create_model(registry: ModelRegistry, request: pb.CreateModelRequest) -> pb.ModelInfo:
    model_settings = settings.from_message_with_defaults(request.settings)
    return encode_model_info(registry.create_model(request.model, model_settings, parse_request_id(request.id)))


def get_model(registry: ModelRegistry, request: pb.ModelRequest) -> pb.ModelInfo:
    return encode_model_info(registry.call_with_model(request.model, LoadedModel.get_info), request.full_settings)


def find_model(registry: ModelRegistry, request: pb.ModelRequest) -> pb.Done:
    """Raise NotFoundError unless the model exists. It is not loaded."""
    registry.require_model_directory(request.model)
    return pb.Done()


def list_models(registry: ModelRegistry) -> pb.ListModelsResponse:
    reports = registry.list_statuses()
    statuses = [
        pb.ModelStatus(status=pb.ModelStatus.Status.Value(report.status.name), error=report.error) for report in reports
    ]
    return pb.ListModelsResponse(models=[report.name for report in reports], statuses=statuses)


def get_progress(registry: ModelRegistry, request: pb.ProgressRequest) -> pb.Progress:
    """Return a count that changes while work on the models, the request queues or kernel compilation advances."""
    if len(request.models) > _MAX_PROGRESS_MODEL_COUNT:
        raise InvalidInputError(
            f"models must have at most {_MAX_PROGRESS_MODEL_COUNT} names, got {len(request.models):,}"
        )
    step_count = sum(map(registry.get_progress_step_count, request.models))
    return pb.Progress(step_count=step_count + QUEUE_PROGRESS.step_count + COMPILE_PROGRESS.step_count)


def delete_model(registry: ModelRegistry, request: pb.ModelRequest) -> pb.Done:
    registry.delete_model(request.model)
    return pb.Done()


def configure_model(registry: ModelRegistry, request: pb.ConfigureRequest) -> pb.ModelInfo:
    changes = settings.from_message(request.settings)
    idempotency_key = parse_request_id(request.id)
    info = registry.call_with_model(request.model, lambda model: model.change_settings(changes, idempotency_key))
    return encode_model_info(info)


def fork_model(registry: ModelRegistry, request: pb.ForkRequest) -> pb.ModelInfo:
    return encode_model_info(registry.fork_model(request.model, request.name, parse_request_id(request.id)))


def export_model(registry: ModelRegistry, request: pb.ModelRequest) -> Iterator[pb.FilePiece]:
    with registry.open_export_file(request.model) as file:
        yield from file_transfer.iter_file_chunks(file)


def import_model(registry: ModelRegistry, requests: Iterator[pb.ImportRequest]) -> pb.ModelInfo:
    header, requests = peek_first_request(requests)

    def receive_file(path: Path) -> None:
        def write_chunk(data: bytes) -> None:
            registry.disk.require_free_space(len(data), "the next chunk of the upload")
            file.write(data)

        with path.open("wb") as file:
            file_transfer.write_file_chunks(map(attrgetter("piece"), requests), write_chunk)

    changes = settings.from_message(header.settings)
    return encode_model_info(registry.import_file(header.model, receive_file, changes, parse_request_id(header.id)))


def encode_model_info(info: Info, full_settings: bool = False) -> pb.ModelInfo:
    """Reserve memory for the label lists of the model's settings, and return `build_model_info` of the arguments."""
    label_count = len(info.settings.cue_alphas) + len(info.settings.outcomes or ())
    CALL_MEMORY.get().reserve_stage(Stage.ENCODE, _BYTES_PER_SETTINGS_LABEL * label_count)
    return build_model_info(info, full_settings)
