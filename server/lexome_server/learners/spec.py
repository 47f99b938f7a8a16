"""The declaration of a model kind: how to create its learner, what it supports, and what its checkpoints contain.

Each kind's package declares a `LearnerSpec`, and `learners/kinds.py` lists them. This module imports no
compiled code, so a process that only validates files can use its types.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

if TYPE_CHECKING:
    from lexome_server.learners.base import MemoryReserver, ModelLearner, WriteLockFactory
    from lexome_server.learners.ndl.sharding.backend import Backend


class LearnerSettings(Protocol):
    """The settings that are fixed when a model is created, and that learners depend on."""

    @property
    def dtype(self) -> str: ...
    @property
    def hidden(self) -> tuple[int, ...]: ...
    @property
    def recurrent(self) -> int | None: ...
    @property
    def units(self) -> str: ...
    @property
    def loss(self) -> str: ...
    @property
    def seed(self) -> int: ...
    @property
    def spread(self) -> float: ...
    @property
    def auto(self) -> bool: ...
    @property
    def clusters(self) -> int: ...
    @property
    def conscience(self) -> bool: ...


class LearnerEnvironment(NamedTuple):
    """The services that a model provides to its learner."""

    write_lock: WriteLockFactory
    backend: Backend
    try_reserve_memory: MemoryReserver


class Capability(Enum):
    """A property of a model that operations depend on. A kind has only the capabilities that its spec declares."""

    SINGLE_LAYER = auto()  # W connects the cues to the outcomes, and a model can be imported from W alone
    HIDDEN_LAYERS = auto()  # `compute_hidden_activations` is available
    BIASES = auto()  # an input without known cues can have nonzero scores
    DECISION_MATRIX = auto()  # the model has D, and can have solved scores
    DECISION_LEARNING_RATE = auto()  # eta_d is a learning rate, so D forgets over about 1 / eta_d events
    COST_ESTIMATE = auto()  # `ndl/cost_model.py` describes its learning time
    LINEAR_ACTIVATIONS = auto()  # activations are the cues times W
    LINEAR_SCORES = auto()  # predictions are linear in the cues too
    WEIGHT_DELTAS = auto()  # `compute_weight_deltas` is available
    AUTO_ASSOCIATION = auto()  # an event's outcomes are its cues
    UNIT_INTERVAL_TARGETS = auto()  # outcome values must be in [0, 1]
    PYNDL_PARAMETERS = auto()  # the learning parameters in a pyndl weight file apply to it


# The values that settings must have, by setting name.
SettingValues = Mapping[str, object]
UNCONDITIONAL: SettingValues = {}


class MatrixSpec(NamedTuple):
    """A matrix in a checkpoint. It has a row for each outcome, and a column for each label of `column_labels`."""

    name: str
    column_labels: Literal["cues", "outcomes"]

    def get_shape(self, cue_count: int, outcome_count: int) -> tuple[int, int]:
        return outcome_count, cue_count if self.column_labels == "cues" else outcome_count


WEIGHT_MATRIX = MatrixSpec("W", "cues")
DECISION_MATRIX = MatrixSpec("D", "outcomes")  # of the kinds with Capability.DECISION_MATRIX


class LayerSpec(NamedTuple):
    """A layer of units. Its inputs are the previous layer or the cues, then the context units, then the bias."""

    unit_count: int | None = None  # None for the output layer, which has a unit for each outcome
    context_size: int = 0
    has_bias: bool = False


@dataclass(frozen=True, kw_only=True)
class LearnerSpec:
    """Everything that the server needs to know about a model kind.

    Attributes:
        kind: The value of the setting `kind`.
        d_rule: The value of the setting `d_rule`, if the kind has a spec for each.
        create_learner: Returns an empty learner, which allocates no matrices until it is loaded.
        capabilities: Each capability of the kind, with the setting values that it requires.
        matrix_sets: The combinations of matrices that a valid checkpoint may contain, each in its stored order.
        get_layers: Returns the layers, from the first hidden layer to the output layer.
        get_fixed_outcomes: Returns the outcomes of a new model whose outcomes do not come from events. If there are
            any, events cannot add others.
        outcome_count_setting: The setting that defaults to the number of outcomes when W is imported.
    """

    kind: str
    d_rule: str | None = None
    create_learner: Callable[[LearnerSettings, LearnerEnvironment], ModelLearner[Any]]
    capabilities: Mapping[Capability, SettingValues]
    matrix_sets: tuple[tuple[MatrixSpec, ...], ...]
    get_layers: Callable[[LearnerSettings], tuple[LayerSpec, ...]] = lambda settings: (LayerSpec(),)
    get_fixed_outcomes: Callable[[LearnerSettings], list[str]] = lambda settings: []
    outcome_count_setting: str | None = None

    def has_capability(self, settings: LearnerSettings, capability: Capability) -> bool:
        required_values = self.capabilities.get(capability)
        if not required_values:
            return required_values is not None
        return all(getattr(settings, name) == value for name, value in required_values.items())

    def find_matrix_set(self, matrix_names: list[str]) -> tuple[MatrixSpec, ...] | None:
        """Return the specs of `matrix_names`, or None if a checkpoint of this kind cannot consist of these matrices."""
        for matrix_set in self.matrix_sets:
            if [matrix.name for matrix in matrix_set] == matrix_names:
                return matrix_set
        return None
