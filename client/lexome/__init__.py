"""Lexome's client: streaming Rescorla-Wagner and Widrow-Hoff learning, with live classification."""

from lexome.client import Client, connect, open
from lexome.comparing import Comparison
from lexome.io.event_source import read
from lexome.io.event_writer import write
from lexome.io.formats.word_list import read_table
from lexome.io.label_vectors import with_vectors
from lexome.model import Model
from lexome.packing import PAUSE, Event
from lexome.results import (
    Classification,
    Evaluation,
    Evaluations,
    ExpectedRanks,
    Explanation,
    ModelList,
    ModelStatus,
    Pruned,
)
from lexome.semantic_space import Space
from lexome_protos.errors import (
    AbortedError,
    AlreadyExistsError,
    DamagedError,
    DeadlineExceededError,
    DivergenceError,
    ExhaustedError,
    InvalidInputError,
    LexomeError,
    NotFoundError,
    PermissionDeniedError,
    UnauthenticatedError,
    UnavailableError,
)
from lexome_protos.results import Checkpoint, Estimate, Info, Receipt, Solution
from lexome_protos.rules import Cutoff, ExpectedRank, Gap, Top
from lexome_protos.settings import Settings

__all__ = [
    "PAUSE",
    "AbortedError",
    "AlreadyExistsError",
    "Checkpoint",
    "Classification",
    "Client",
    "Comparison",
    "Cutoff",
    "DamagedError",
    "DeadlineExceededError",
    "DivergenceError",
    "Estimate",
    "Evaluation",
    "Evaluations",
    "Event",
    "ExhaustedError",
    "ExpectedRank",
    "ExpectedRanks",
    "Explanation",
    "Gap",
    "Info",
    "InvalidInputError",
    "LexomeError",
    "Model",
    "ModelList",
    "ModelStatus",
    "NotFoundError",
    "PermissionDeniedError",
    "Pruned",
    "Receipt",
    "Settings",
    "Solution",
    "Space",
    "Top",
    "UnauthenticatedError",
    "UnavailableError",
    "connect",
    "open",
    "read",
    "read_table",
    "with_vectors",
    "write",
]
