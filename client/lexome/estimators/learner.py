"""The state of an estimator: its model, the labels of its features and classes, and its automatic learning rate."""

from collections.abc import Hashable, Iterable
from typing import Literal

from lexome.estimators.model_manager import ServerSpec
from lexome.estimators.scratch import ScratchModel
from lexome.packing import EventLike
from lexome_protos.limits import MAX_ABSOLUTE_VALUE

LearningRate = float | Literal["auto"]

INTERCEPT_LABEL = "(intercept)"

# The fraction of its error that an update corrects for the largest input. Divergence begins at 2.
_AUTO_EFFECTIVE_RATE = 0.1
# In characters. It keeps any label within the server's limit in bytes.
_MAX_LABEL_LENGTH = 1000


class Names(dict[Hashable, str]):
    """A mapping of features or classes to unique labels. Indexing with a new key assigns its label.

    The label is `str(key)`, unless that is too long, invalid or already in use.
    """

    def __init__(self) -> None:
        self._taken = {"", INTERCEPT_LABEL}

    def __missing__(self, key: Hashable) -> str:
        label = str(key)[:_MAX_LABEL_LENGTH].replace("\0", " ").encode(errors="replace").decode()
        while label in self._taken:  # distinct keys, such as 1 and "1", can have the same text
            label += f"#{len(self)}"
        self._taken.add(label)
        self[key] = label
        return label

    def add_keys(self, keys: Iterable[Hashable]) -> list[str]:
        """Assign a label to each new key, and return the labels of all `keys`."""
        return [self[key] for key in keys]


class Learner:
    """An estimator's model and label mappings.

    Attributes:
        scratch: The temporary model.
        cues: The cue label of each feature.
        outcomes: The outcome label of each class.
    """

    def __init__(self, server: ServerSpec) -> None:
        self.scratch = ScratchModel(server)
        self.cues = Names()
        self.outcomes = Names()
        self._largest = 0.0  # the largest squared norm of any input that has been learned

    def learn_events(
        self, events: Iterable[EventLike], max_squared_norm: float, eta: LearningRate, **settings: object
    ) -> None:
        """Apply the settings to the model, and learn `events`.

        Args:
            events: The events, with labels from `cues` and `outcomes`.
            max_squared_norm: An upper bound on the squared norms of the events' inputs.
            eta: The learning rate of W. "auto" derives it from the largest squared norm so far.
            **settings: The model's other settings.
        """
        max_squared_norm = max(self._largest, max_squared_norm)
        if isinstance(eta, str) and eta == "auto":
            eta = min(_AUTO_EFFECTIVE_RATE / (max_squared_norm or 1), MAX_ABSOLUTE_VALUE)
        self.scratch.apply_settings(eta=eta, **settings).learn(events, progress=False)
        # This is recorded last, because a rejected outlier must not lower the rate permanently.
        self._largest = max_squared_norm
