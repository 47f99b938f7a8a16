"""The results that the client returns, and their conversion from response messages."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from itertools import islice, repeat
from typing import TYPE_CHECKING, Any, TypeVar

from google.protobuf.message import Message

from lexome_protos import settings
from lexome_protos.results import DECILES, Info
from lexome_protos.results import Evaluation as Evaluation  # users' pickles name these two in this module
from lexome_protos.results import Explanation as Explanation
from lexome_protos.v1 import lexome_pb2 as pb

if TYPE_CHECKING:
    import pandas
    import scipy.sparse
    from _typeshed import DataclassInstance

ResultT = TypeVar("ResultT", bound="DataclassInstance")


@dataclass
class Classification:
    """The outcomes that a model accepts for one input.

    Attributes:
        outcomes: The score of each accepted outcome, in descending order.
        unknown_cues: The input's cues that the model does not know. They were ignored.
        events_seen: The number of learned events that the scores reflect.
        revision: The model's revision.
        table_revision: The revision at which the expected-rank table was built, or None if no table was used.
        cue_count: The number of the input's distinct cues that the model knows.
    """

    outcomes: dict[str, float]
    unknown_cues: list[str]
    events_seen: int
    revision: int
    table_revision: int | None
    cue_count: int


@dataclass(frozen=True)
class ExpectedRanks:
    """The scores of random inputs with a given number of cues, by rank.

    Attributes:
        mean: The mean score at each rank, best first, for as many ranks as the rule searches.
        standard_error: The standard error of each mean.
        events_seen: The number of events that the model had learned when the table was built.
        revision: The revision at which the table was built, which may be older than the model's.
    """

    mean: list[float]
    standard_error: list[float]
    events_seen: int
    revision: int


class Evaluations(dict[str, Evaluation]):
    """A dict with an `Evaluation` for each score type."""

    def to_pandas(self) -> "pandas.DataFrame":
        """Convert the scalar results to a table.

        Returns:
            A row with the values of `Evaluation.metrics()` for each score type.
        """
        import pandas

        metric_rows = [evaluation.metrics() for evaluation in self.values()]
        return pandas.DataFrame(metric_rows, pandas.Index(list(self), name="scores"))

    @property
    def rows(self) -> "pandas.DataFrame | None":
        """The per-event rows of all score types, or None if they were not requested."""
        import pandas

        tables = [evaluation.rows for evaluation in self.values() if evaluation.rows is not None]
        return pandas.concat(tables, ignore_index=True) if tables else None


@dataclass(frozen=True)
class Pruned:
    """The largest weights of W, and the accuracy that they achieve alone.

    Attributes:
        weights: The kept weights, with the columns outcome, cue and weight.
        threshold: The magnitude that the kept weights exceed.
        kept: The number of kept weights.
        total: The number of elements of W.
        evaluations: "activation" for all of W, and "pruned" for the kept weights. It is empty without events.
        jaccard_lost: The Jaccard index of "activation" minus that of "pruned", or None without events.
        events_seen: The number of events that the model had learned.
        revision: The model's revision.
    """

    weights: "pandas.DataFrame" = field(repr=False)
    threshold: float
    kept: int
    total: int
    evaluations: Evaluations
    jaccard_lost: float | None
    events_seen: int
    revision: int

    def to_scipy(self) -> "tuple[scipy.sparse.csr_array[Any, Any], list[str], list[str]]":
        """Convert the kept weights to a sparse matrix, without the labels that have none.

        Returns:
            The matrix of shape (outcome_count, cue_count), the outcomes of its rows, and the cues of its columns.
        """
        import scipy.sparse

        row_indices, outcomes = self.weights["outcome"].factorize()
        column_indices, cues = self.weights["cue"].factorize()
        values = self.weights["weight"].to_numpy()
        matrix = scipy.sparse.csr_array((values, (row_indices, column_indices)), (len(outcomes), len(cues)))
        return matrix, list(outcomes), list(cues)


@dataclass(frozen=True)
class ModelStatus:
    """A model's status, as far as the server knows it without loading the model.

    Attributes:
        status: "unloaded", "loading", "loaded", "damaged", "failed" or "exhausted".
        error: The cause of "damaged", "failed" or "exhausted". Otherwise it is empty.
    """

    status: str
    error: str = ""


class ModelList(list[str]):
    """A list of model names, whose `repr` includes the status of each model that has an error.

    Args:
        names: The model names.
        statuses: The status of each model, by name.

    Attributes:
        statuses: The status of each model, by name.
    """

    def __init__(self, names: Iterable[str] = (), statuses: Mapping[str, ModelStatus] | None = None) -> None:
        super().__init__(names)
        self.statuses = dict(statuses or {})

    def __repr__(self) -> str:
        suffixes = {name: f" ({status.status})" for name, status in self.statuses.items() if status.error}
        items = [repr(name) + suffixes.get(name, "") for name in self]
        return f"[{', '.join(items)}]"


def from_message(result_type: type[ResultT], message: Message, **overrides: Any) -> ResultT:
    """Build a dataclass whose fields are `overrides`, and otherwise the fields of `message` with the same names."""
    field_names = (result_field.name for result_field in fields(result_type) if result_field.name not in overrides)
    return result_type(**{name: getattr(message, name) for name in field_names}, **overrides)


def build_model_list(message: pb.ListModelsResponse) -> ModelList:
    statuses = [
        ModelStatus(status=pb.ModelStatus.Status.Name(status.status).lower(), error=status.error)
        for status in message.statuses
    ]
    return ModelList(message.models, dict(zip(message.models, statuses, strict=False)))


def parse_model_info(message: pb.ModelInfo) -> Info:
    return from_message(
        Info,
        message,
        settings=settings.from_message_with_defaults(message.settings),
        solved_at=message.solved_at if message.HasField("solved_at") else None,
    )


def parse_evaluation(message: pb.Evaluation, rows: "pandas.DataFrame | None" = None) -> Evaluation:
    """Convert `message`, and attach the per-event `rows` of its score type."""
    intruder_deciles = dict(zip(DECILES, message.intruder_deciles, strict=True))
    return from_message(
        Evaluation,
        message,
        precision_at=dict(sorted(message.precision_at.items())),
        median_intruders=intruder_deciles[0.5],
        intruder_deciles=intruder_deciles,
        ratio_deciles=dict(zip(DECILES, message.ratio_deciles, strict=True)),
        commonest_intruders={intruder.outcome: intruder.events for intruder in message.commonest_intruders},
        rows=rows,
    )


def parse_classification(message: pb.Classification) -> Classification:
    # Slicing a repeated field copies it in one call, which is faster than iterating over it.
    return Classification(
        outcomes=dict(zip(message.outcomes[:], message.scores[:], strict=True)),
        unknown_cues=message.unknown_cues[:],
        events_seen=message.events_seen,
        revision=message.revision,
        table_revision=message.table_revision if message.HasField("table_revision") else None,
        cue_count=message.cue_count,
    )


def iter_classifications(message: pb.ClassifyManyResponse) -> Iterator[Classification]:
    """Return an iterator over the results of the response's inputs."""
    outcome_scores = zip(message.outcomes[:], message.scores[:], strict=True)
    unknown_cues = iter(message.unknown_cues[:])
    cue_counts = message.cue_counts[:]
    # The field is empty unless the rule used tables, and an input without known cues uses none.
    table_revisions = [
        revision if cue_count else None
        for revision, cue_count in zip(message.table_revisions, cue_counts, strict=False)
    ]
    # `map` passes the fields of Classification by position, which is faster than a loop with keywords.
    return map(
        Classification,
        (dict(islice(outcome_scores, count)) if count else {} for count in message.outcome_counts[:]),
        (list(islice(unknown_cues, count)) if count else [] for count in message.unknown_counts[:]),
        repeat(message.events_seen),
        repeat(message.revision),
        table_revisions or repeat(None),
        cue_counts,
    )
