"""The service of lexome.proto. Each method delegates to a handler; the .proto file documents the methods."""

from collections.abc import Iterator

from grpc import ServicerContext

from lexome_protos.v1 import lexome_pb2 as pb
from lexome_protos.v1.lexome_pb2_grpc import LexomeServicer
from lexome_server.registry.model_registry import ModelRegistry
from lexome_server.rpc import analysis_handlers, checkpoint_handlers, learning_handlers, model_handlers, query_handlers


class Servicer(LexomeServicer):
    def __init__(self, registry: ModelRegistry) -> None:
        self._registry = registry

    def CreateModel(self, request: pb.CreateModelRequest, context: ServicerContext) -> pb.ModelInfo:
        return model_handlers.create_model(self._registry, request)

    def GetModel(self, request: pb.ModelRequest, context: ServicerContext) -> pb.ModelInfo:
        return model_handlers.get_model(self._registry, request)

    def FindModel(self, request: pb.ModelRequest, context: ServicerContext) -> pb.Done:
        return model_handlers.find_model(self._registry, request)

    def ListModels(self, request: pb.ListModelsRequest, context: ServicerContext) -> pb.ListModelsResponse:
        return model_handlers.list_models(self._registry)

    def GetProgress(self, request: pb.ProgressRequest, context: ServicerContext) -> pb.Progress:
        return model_handlers.get_progress(self._registry, request)

    def DeleteModel(self, request: pb.ModelRequest, context: ServicerContext) -> pb.Done:
        return model_handlers.delete_model(self._registry, request)

    def Configure(self, request: pb.ConfigureRequest, context: ServicerContext) -> pb.ModelInfo:
        return model_handlers.configure_model(self._registry, request)

    def ForkModel(self, request: pb.ForkRequest, context: ServicerContext) -> pb.ModelInfo:
        return model_handlers.fork_model(self._registry, request)

    def ExportModel(self, request: pb.ModelRequest, context: ServicerContext) -> Iterator[pb.FilePiece]:
        return model_handlers.export_model(self._registry, request)

    def ImportModel(self, requests: Iterator[pb.ImportRequest], context: ServicerContext) -> pb.ModelInfo:
        return model_handlers.import_model(self._registry, requests)

    def EstimateCost(self, request: pb.EstimateRequest, context: ServicerContext) -> pb.Estimate:
        return learning_handlers.estimate_cost(self._registry, request)

    def Learn(self, requests: Iterator[pb.LearnRequest], context: ServicerContext) -> Iterator[pb.Receipt]:
        return learning_handlers.learn_stream(self._registry, requests, context)

    def LearnBatch(self, request: pb.LearnRequest, context: ServicerContext) -> pb.Receipt:
        return learning_handlers.learn_batch(self._registry, request, context)

    def FindResumePoint(self, request: pb.ResumeRequest, context: ServicerContext) -> pb.ResumePoint:
        return learning_handlers.find_resume_point(self._registry, request)

    def Observe(self, requests: Iterator[pb.ObserveRequest], context: ServicerContext) -> Iterator[pb.Report]:
        return learning_handlers.observe_stream(self._registry, requests, context)

    def Solve(self, requests: Iterator[pb.SolveRequest], context: ServicerContext) -> Iterator[pb.SolveResponse]:
        return learning_handlers.solve_model(self._registry, requests, context)

    def Classify(self, request: pb.ClassifyRequest, context: ServicerContext) -> pb.Classification:
        return query_handlers.classify_input(self._registry, request)

    def ClassifyMany(
        self, requests: Iterator[pb.ClassifyManyRequest], context: ServicerContext
    ) -> Iterator[pb.ClassifyManyResponse]:
        return query_handlers.classify_stream(self._registry, requests)

    def Explain(self, request: pb.ExplainRequest, context: ServicerContext) -> pb.Explanation:
        return query_handlers.explain_input(self._registry, request)

    def GetExpectedRanks(self, request: pb.ExpectedRanksRequest, context: ServicerContext) -> pb.ExpectedRanks:
        return query_handlers.get_expected_ranks(self._registry, request)

    def ReadMatrix(self, request: pb.ReadMatrixRequest, context: ServicerContext) -> Iterator[pb.MatrixPiece]:
        return analysis_handlers.read_matrix(self._registry, request)

    def Evaluate(self, requests: Iterator[pb.EvaluateRequest], context: ServicerContext) -> Iterator[pb.Report]:
        return analysis_handlers.evaluate_model(self._registry, requests)

    def Measure(self, requests: Iterator[pb.MeasureRequest], context: ServicerContext) -> Iterator[pb.Report]:
        return analysis_handlers.measure_events(self._registry, requests)

    def ReadHidden(self, requests: Iterator[pb.HiddenRequest], context: ServicerContext) -> Iterator[pb.Report]:
        return analysis_handlers.read_hidden_layer(self._registry, requests)

    def Correlate(self, requests: Iterator[pb.CorrelateRequest], context: ServicerContext) -> Iterator[pb.Report]:
        return analysis_handlers.correlate_outcomes(self._registry, requests)

    def Prune(self, requests: Iterator[pb.PruneRequest], context: ServicerContext) -> Iterator[pb.Report]:
        return analysis_handlers.prune_model(self._registry, requests)

    def CreateCheckpoint(self, request: pb.CheckpointRequest, context: ServicerContext) -> pb.Checkpoint:
        return checkpoint_handlers.create_checkpoint(self._registry, request)

    def ListCheckpoints(self, request: pb.ModelRequest, context: ServicerContext) -> pb.ListCheckpointsResponse:
        return checkpoint_handlers.list_checkpoints(self._registry, request)

    def RestoreCheckpoint(self, request: pb.RestoreRequest, context: ServicerContext) -> pb.ModelInfo:
        return checkpoint_handlers.restore_checkpoint(self._registry, request)

    def DeleteCheckpoint(self, request: pb.CheckpointRequest, context: ServicerContext) -> pb.Done:
        return checkpoint_handlers.delete_checkpoint(self._registry, request)
