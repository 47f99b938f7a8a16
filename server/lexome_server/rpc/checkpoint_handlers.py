"""The handlers of the methods for named checkpoints."""

from lexome_protos.v1 import lexome_pb2 as pb
from lexome_server.registry.model_registry import ModelRegistry
from lexome_server.rpc.model_handlers import encode_model_info
from lexome_server.rpc.request_parsing import parse_request_id
from lexome_server.rpc.response_encoding import to_message


def create_checkpoint(registry: ModelRegistry, request: pb.CheckpointRequest) -> pb.Checkpoint:
    return to_message(pb.Checkpoint, registry.create_checkpoint(request.model, request.name))


def list_checkpoints(registry: ModelRegistry, request: pb.ModelRequest) -> pb.ListCheckpointsResponse:
    checkpoints = registry.require_model_directory(request.model).list_checkpoints()
    return pb.ListCheckpointsResponse(checkpoints=[to_message(pb.Checkpoint, checkpoint) for checkpoint in checkpoints])


def restore_checkpoint(registry: ModelRegistry, request: pb.RestoreRequest) -> pb.ModelInfo:
    info = registry.restore_checkpoint(request.model, request.name, request.discard, parse_request_id(request.id))
    return encode_model_info(info)


def delete_checkpoint(registry: ModelRegistry, request: pb.CheckpointRequest) -> pb.Done:
    registry.delete_checkpoint(request.model, request.name)
    return pb.Done()
