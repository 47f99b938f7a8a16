"""The results that the server builds and the client returns.

Fields are matched by name to those of the messages in lexome.proto, and are the keys of the command line's JSON.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic

from lexome_protos.rules import ScoreType
from lexome_protos.settings import Settings

# The type of a table, which is a DataFrame except inside the server.
if TYPE_CHECKING:
    import pandas
    from typing_extensions import TypeVar

    Table = TypeVar("Table", default=pandas.DataFrame)
else:
    from typing import TypeVar

    Table = TypeVar("Table")

DEFAULT_EVALUATION_SCORE_TYPES: tuple[ScoreType, ...] = ("prediction",)
DEFAULT_MEASURE_SCORE_TYPES: tuple[ScoreType, ...] = ("activation", "prediction")  # for learning curves too
DECILES = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1.0)


@dataclass(frozen=True, slots=True)
class Receipt:
    """The result of learning a stream of events.

    Attributes:
        learned: The number of the stream's events that are learned.
        without_cues: The number of those that had no cues.
        overshoots: The number of those whose update overshot its target, because rate × |input|² exceeded 2.
        events_seen: The total number of events that the model has learned.
        revision: The model's revision after the last event.
        rms_error: As in `Evaluation`, with each event scored just before it was learned. It is None without events,
            and for an ndl model without the Kalman rule.
        resumed: The number of the `learned` events that an earlier call had already learned.
        skipped: The number of invalid lines that `skip_bad` skipped.
    """

    learned: int
    without_cues: int
    overshoots: int
    events_seen: int
    revision: int
    rms_error: float | None = None
    # The client sets these two. They are not in the message.
    resumed: int = 0
    skipped: int = 0


@dataclass(frozen=True)
class Solution:
    """The result of a solve.

    Attributes:
        events: The number of events that were fitted.
        rank: The number of eigenvalues that were retained.
        cutoff: The fraction of the largest eigenvalue below which eigenvalues were ignored.
        events_seen: The number of events that the model had learned when its W was read.
        revision: The first revision that has the solved scores.
    """

    events: int
    rank: int
    cutoff: float
    events_seen: int
    revision: int


@dataclass(frozen=True)
class Info:
    """A model's size, settings and counters.

    Attributes:
        name: The model's name.
        events_seen: The number of events that it has learned.
        revision: A number that increases with every change to it.
        cue_count: The number of its cues.
        outcome_count: The number of its outcomes.
        settings: Its current settings.
        memory: The bytes of memory that it takes while it is loaded.
        overshoots: The number of learned events whose update overshot its target, as in `Receipt`.
        solved_at: The value of `events_seen` at which its solved scores were fitted, or None if it has none.
    """

    name: str
    events_seen: int
    revision: int
    cue_count: int
    outcome_count: int
    settings: Settings
    memory: int
    overshoots: int
    solved_at: int | None


@dataclass(frozen=True)
class Estimate:
    """The estimated cost of learning some events with a new model.

    Attributes:
        events: The number of events.
        cue_count: The number of distinct cues.
        outcome_count: The number of distinct outcomes.
        memory: The bytes of memory that the model would take.
        memory_budget: The bytes of memory that the server has for all models.
        checkpoint_size: The bytes of one checkpoint.
        disk: The maximum bytes that the model would keep on disk.
        disk_free: The free bytes on the server's disk.
        seconds: The estimated learning time, from the server's measured speed.
    """

    events: int
    cue_count: int
    outcome_count: int
    memory: int
    memory_budget: int
    checkpoint_size: int
    disk: int
    disk_free: int
    seconds: float


@dataclass(frozen=True)
class Checkpoint:
    """A named checkpoint of a model.

    Attributes:
        name: The checkpoint's name.
        size: The size of its file in bytes.
        path: The path of its HDF5 file, relative to the server's data directory.
        events_seen: The number of events that the model had learned.
        revision: The model's revision when the checkpoint was created.
        created: The time of creation, in ISO 8601 and UTC.
        damaged: Whether the file is unreadable. Only `name`, `size` and `path` are then set.
    """

    name: str
    size: int
    path: str
    events_seen: int = 0
    revision: int = 0
    created: str = ""
    damaged: bool = False


@dataclass(frozen=True)
class Evaluation:
    """The accuracy of one score type on some events. Unless stated otherwise, a metric is a mean over the events.

    An intruder is an outcome that is not true, and scores at least as high as a true outcome that the model knows. The
    intruder statistics and `worst_rank` exclude events without a known true outcome, and are NaN if no event has one.

    Attributes:
        scores: The score type: "activation", "prediction", "solved" or "pruned".
        events: The number of events.
        hamming: False alarms and misses, as a fraction of the model's outcomes and the unknown true ones.
        jaccard: The outcomes that are accepted and true, as a fraction of those that are either.
        precision: The fraction of the accepted outcomes that are true.
        recall: The fraction of the true outcomes that are accepted.
        precision_at: By k, the fraction of the k highest-scoring outcomes that are true.
        intruders: The number of intruders.
        median_intruders: The median number of intruders.
        intruder_ratio: The number of intruders per known true outcome.
        worst_rank: The rank of the lowest-scoring known true outcome.
        intruder_deciles: The quantiles 0, 0.1, ..., 0.9, 0.95 and 1 of the number of intruders.
        ratio_deciles: The same quantiles of the intruder ratio.
        commonest_intruders: Up to 20 outcomes, each with the number of events that had it among their named intruders.
        out_of_vocabulary: The total number of true outcomes that the model does not know. Each counts as a miss.
        rms_error: The root of the mean, over events, of the summed squares of target - score. For a competitive model,
            the error is the distance to the winning unit.
        events_seen: The number of learned events that the scores reflect.
        revision: The model's revision.
        rows: With `per_event=True`, a row for each event. Otherwise None.
    """

    scores: str
    events: int
    hamming: float
    jaccard: float
    precision: float
    recall: float
    precision_at: dict[int, float]
    intruders: float
    median_intruders: float
    intruder_ratio: float
    worst_rank: float
    intruder_deciles: dict[float, float]
    ratio_deciles: dict[float, float]
    commonest_intruders: dict[str, int]
    out_of_vocabulary: int
    rms_error: float
    events_seen: int
    revision: int
    rows: "pandas.DataFrame | None" = field(default=None, repr=False, compare=False)

    def metrics(self) -> dict[str, float]:
        """Collect the scalar results.

        Returns:
            Each numeric attribute by name, and each precision at k as "precision_at_k".
        """
        scalars: dict[str, float] = {}
        for name, value in vars(self).items():
            if name == "precision_at":
                scalars |= {f"{name}_{k}": precision for k, precision in value.items()}
            elif isinstance(value, int | float):
                scalars[name] = value
        return scalars

    def to_pandas(self) -> "pandas.DataFrame":
        """Convert the scalar results to a table.

        Returns:
            One row with the values of `metrics()`, indexed by the score type.
        """
        import pandas

        return pandas.DataFrame([self.metrics()], pandas.Index([self.scores], name="scores"))


@dataclass(frozen=True)
class Explanation(Generic[Table]):
    """The contributions to one outcome's scores for one input.

    Attributes:
        outcome: The outcome's label.
        activation: Its activation.
        prediction: Its prediction.
        added: The effect of D, which is `prediction - activation`.
        cues: A DataFrame of each known cue's contribution, largest first. The columns are cue, value, activation,
            prediction and added.
        sources: A DataFrame of the outcomes whose activations contribute the most to `added`. The columns are source,
            activation, weight (the element of D - I) and added.
        unknown_cues: The input's cues that the model does not know.
        events_seen: The number of events that the model had learned.
        revision: The model's revision.
    """

    outcome: str
    activation: float
    prediction: float
    added: float
    cues: Table
    sources: Table
    unknown_cues: list[str]
    events_seen: int
    revision: int
