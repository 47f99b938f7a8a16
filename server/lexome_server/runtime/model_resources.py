"""The objects of a model that exist whether or not it is loaded."""

from dataclasses import dataclass

from lexome_server.concurrency.progress import ProgressCounter
from lexome_server.runtime.model_metrics import ModelMetrics
from lexome_server.runtime.model_status import StatusTracker
from lexome_server.storage.data_directory import ModelDirectory


@dataclass(frozen=True, kw_only=True)
class ModelResources:
    name: str
    directory: ModelDirectory
    metrics: ModelMetrics
    status_tracker: StatusTracker
    progress_counter: ProgressCounter
