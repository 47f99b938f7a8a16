"""The semantic space of a model: correlations between the scores of its outcomes."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from lexome.io.event_packing import make_reiterable
from lexome.operations.event_streaming import run_analysis
from lexome.operations.experiment_items import require_column
from lexome.packing import EventLike, iterate_argument
from lexome.report_assembly import ReportAccumulator
from lexome.transport.connection import Connection
from lexome.wire_format import build_labels_message, validate_labels
from lexome_protos import rules
from lexome_protos.errors import InvalidInputError
from lexome_protos.message_builder import build_message
from lexome_protos.rules import ScoreType
from lexome_protos.v1 import lexome_pb2 as pb

if TYPE_CHECKING:
    import pandas
    import xarray

# The accepted column names for the first and the second outcome of a pair.
PAIR_COLUMNS = (("outcome1", "lemma1", "word1"), ("outcome2", "lemma2", "word2"))


class Space:
    """The semantic space of a model over a set of events, created by `Model.space`.

    An outcome's vector consists of its score in each event, and the similarity of two outcomes is the Pearson
    correlation of their vectors. It is NaN for an outcome with a constant score.

    Each method uploads the events again, and uses the model's current revision, which the result reports in `attrs`.
    Each raises `InvalidInputError` if an event is invalid or there are none, and the errors described for `Model`.
    """

    def __init__(
        self,
        prepare_connection: Callable[[], Connection],
        model_name: str,
        events: Iterable[EventLike],
        *,
        score_type: ScoreType,
        progress: bool | None,
    ) -> None:
        self._prepare_connection = prepare_connection
        self._model_name = model_name
        self._score_type_message = rules.score_type_to_message(score_type)
        self._events = make_reiterable(events)
        self._progress = progress

    def similarity(self, pairs: "Iterable[tuple[str, str]] | pandas.DataFrame") -> "pandas.DataFrame":
        """Compute the correlation of each pair of outcomes.

        Args:
            pairs: Pairs of outcomes, or a table with the columns `outcome1` and `outcome2`, `lemma1` and `lemma2`, or
                `word1` and `word2`.

        Returns:
            The pairs, or the table with all its columns, and a column `correlation`, which is NaN if an outcome is
            unknown. An existing column with that name becomes `correlation_given`.

        Raises:
            InvalidInputError: `pairs` are not pairs of strings, or the table lacks a column.
        """
        import pandas

        if not isinstance(pairs, pandas.DataFrame):
            pair_list = list(iterate_argument(pairs, "pairs", "pairs of outcomes"))
            if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pair_list):
                raise InvalidInputError("pairs must be an iterable of pairs of outcomes")
            pairs = pandas.DataFrame(pair_list, columns=[names[0] for names in PAIR_COLUMNS])
        first_outcomes, second_outcomes = (
            validate_labels(pairs[require_column(pairs, *names)].tolist(), "pairs") for names in PAIR_COLUMNS
        )
        query = pb.CorrelateRequest.Pairs(first=first_outcomes, second=second_outcomes)
        correlations = self._run_query(pairs=query).build_dataframe()
        table = pairs.rename(columns={"correlation": "correlation_given"})
        table = table.assign(correlation=correlations["correlation"].to_numpy())
        table.attrs = correlations.attrs
        return table

    def neighbours(self, outcomes: Iterable[str] | None = None, k: int = 10) -> "pandas.DataFrame":
        """Find the outcomes that correlate most with each of the specified outcomes.

        Args:
            outcomes: The outcomes whose neighbours to find. The default is all.
            k: The number of neighbours of each outcome.

        Returns:
            A table with the columns `outcome`, `rank`, `neighbour` and `correlation`.

        Raises:
            InvalidInputError: `k` or a label is invalid.
            NotFoundError: An outcome is unknown.
        """
        query = build_message(pb.CorrelateRequest.Neighbours, outcomes=build_labels_message(outcomes, "outcomes"), k=k)
        return self._run_query(neighbours=query).build_dataframe()

    def correlations(self, outcomes: Iterable[str], others: Iterable[str] | None = None) -> "xarray.DataArray":
        """Compute a matrix of correlations between outcomes.

        Args:
            outcomes: The outcomes of the rows.
            others: The outcomes of the columns. The default is `outcomes`.

        Returns:
            An array with the dimensions ("outcomes", "others").

        Raises:
            InvalidInputError: A label is invalid.
            NotFoundError: An outcome is unknown.
        """
        rows = build_labels_message(outcomes, "outcomes")
        query = pb.CorrelateRequest.Matrix(rows=rows, columns=build_labels_message(others, "others") or rows)
        return self._run_query(matrix=query).matrix.build_data_array("correlation", ["outcomes", "others"])

    def vectors(self, outcomes: Iterable[str] | None = None, *, dimensions: int | None = None) -> "xarray.DataArray":
        """Compute the semantic vectors of outcomes, in full or reduced to principal components.

        Args:
            outcomes: The outcomes. The default is all, which requires `dimensions`.
            dimensions: The number of principal components. The dot product of two reduced vectors approximates their
                correlation. By default, the vectors are not reduced.

        Returns:
            An array with the dimensions ("outcomes", "events"), or ("outcomes", "dimensions") if reduced.

        Raises:
            InvalidInputError: Neither argument is specified, or one is invalid.
            NotFoundError: An outcome is unknown.
        """
        if outcomes is None and not dimensions:
            raise InvalidInputError("specify outcomes, or dimensions (such as 300) for reduced vectors of all outcomes")
        labels = build_labels_message(outcomes, "outcomes")
        query = build_message(pb.CorrelateRequest.Vectors, outcomes=labels, dimensions=dimensions)
        axis_name = "dimensions" if dimensions else "events"
        vectors = self._run_query(vectors=query).matrix.build_data_array("vector", [axis_name, "outcomes"]).T
        return vectors.assign_coords({axis_name: vectors[axis_name].astype(int)})

    def _run_query(self, **query_field: Any) -> ReportAccumulator:
        """Call Correlate with one field of the request's oneof `question`."""
        header = pb.CorrelateRequest(model=self._model_name, scores=self._score_type_message, **query_field)
        connection = self._prepare_connection()
        return run_analysis(connection, "Correlate", header, self._events, title="Correlating", progress=self._progress)
