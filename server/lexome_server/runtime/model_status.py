"""A model's status and last errors, for listings, metrics and the log."""

import threading
from collections import Counter
from enum import Enum
from typing import Literal, NamedTuple

import structlog

from lexome_protos.errors import DamagedError, ExhaustedError

log = structlog.get_logger()

Operation = Literal["load", "save", "learn"]

_LOG_MESSAGES: dict[Operation, str] = {"load": "cannot load", "save": "cannot save", "learn": "cannot learn"}


class ModelStatus(Enum):
    """The names and values of `ModelStatus.Status` in lexome.proto."""

    UNLOADED = 0
    LOADING = 1
    LOADED = 2
    DAMAGED = 3
    FAILED = 4
    EXHAUSTED = 5


class StatusReport(NamedTuple):
    name: str
    status: ModelStatus
    error: str = ""  # the cause of DAMAGED, FAILED or EXHAUSTED


class StatusTracker:
    """One model's status. It outlives unloading, and any thread may use it."""

    def __init__(self, name: str) -> None:
        self.failure_counts: Counter[Operation] = Counter(dict.fromkeys(_LOG_MESSAGES, 0))
        self._name = name
        self._load_status = ModelStatus.UNLOADED
        self._failures: dict[Operation, StatusReport] = {}
        self._count_lock = threading.Lock()

    def record_load_status(self, status: ModelStatus) -> None:
        """Record whether the model is UNLOADED, LOADING or LOADED."""
        self._load_status = status

    def record_failure(self, operation: Operation, error: Exception) -> None:
        """Count and log `error`, and report it until `clear_failure(operation)`."""
        report = StatusReport(self._name, _classify_failure(operation, error), str(error))
        self._failures[operation] = report
        with self._count_lock:
            self.failure_counts[operation] += 1
        log.error(_LOG_MESSAGES[operation], model=self._name, status=report.status.name.lower(), problem=report.error)

    def clear_failure(self, operation: Operation) -> None:
        """Record that `operation` has succeeded."""
        self._failures.pop(operation, None)

    def get_report(self) -> StatusReport:
        """Return the most serious unresolved failure, or else whether the model is in memory."""
        failures = self._failures.copy()
        load_report = StatusReport(self._name, self._load_status)
        if load_report.status is ModelStatus.LOADING:
            return load_report
        return failures.get("load") or failures.get("save") or failures.get("learn") or load_report


def _classify_failure(operation: Operation, error: Exception) -> ModelStatus:
    if operation == "save":
        return ModelStatus.FAILED
    if isinstance(error, DamagedError):
        return ModelStatus.DAMAGED
    return ModelStatus.EXHAUSTED if isinstance(error, ExhaustedError) else ModelStatus.FAILED
