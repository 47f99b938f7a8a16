"""The handle of a model on a server. The package `operations` implements its multi-step methods."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, overload

from lexome import results, wire_format
from lexome.io.event_packing import pack_events
from lexome.operations import analysis, classification, experiment_items, learning, model_management, two_pass
from lexome.operations.analysis import ScoreTypes, score_types_to_message
from lexome.operations.event_streaming import run_analysis, run_solver
from lexome.operations.experiment_items import Items
from lexome.operations.model_management import FilePath, validate_name
from lexome.packing import EventLike, Input, Pause
from lexome.report_assembly import MatrixAccumulator, build_dataframe
from lexome.results import Classification, Evaluation, Evaluations, ExpectedRanks, Explanation, Pruned
from lexome.semantic_space import Space
from lexome.transport.connection import Connection
from lexome_protos import rules
from lexome_protos.errors import InvalidInputError
from lexome_protos.message_builder import build_message
from lexome_protos.results import DEFAULT_MEASURE_SCORE_TYPES, Checkpoint, Info, Receipt, Solution
from lexome_protos.rules import DEFAULT_RULE, ExpectedRank, ScoreType, ThresholdRule
from lexome_protos.v1 import lexome_pb2 as pb

if TYPE_CHECKING:
    import pandas
    import xarray

DEFAULT_SCORE_TYPE: ScoreType = "prediction"
DEFAULT_PRECISION_RANKS = (1, 3, 5)
DEFAULT_NAMED_INTRUDER_COUNT = 10
DEFAULT_CURVE_INTERVAL = 100  # events


class Model:
    """A model on a server, returned by `Client.create`, `Client.model`, `Client.import_model` or `Model.fork`.

    In addition to the errors that a method lists and those described for `Client`, any method can raise
    `NotFoundError` if the model has been deleted, and `DamagedError` if it cannot be loaded. The score type "solved"
    raises `NotFoundError` until `solve` has run, and other score types do so for a model that has only solved scores.

    Attributes:
        name: The name of the model.
    """

    def __init__(self, connection: Connection, name: str) -> None:
        self.name = validate_name(name, "model")
        self._connection = connection

    def __repr__(self) -> str:
        return f"<lexome.Model {self.name!r} at {self._connection.address}>"

    def _flush_and_get_connection(self) -> Connection:
        """Return the connection. If a source of events for this model is the caller, first learn its earlier events."""
        learning.flush_active_upload(self.name)
        return self._connection

    def learn(self, events: Iterable[EventLike], *, resume: bool = False, progress: bool | None = None) -> Receipt:
        """Learn events in order and exactly once, and return when all are on the server's disk.

        The events are read on the calling thread. If their source calls a method of this model, that call takes effect
        after the events yielded so far. After an error, the earlier events remain learned, and the attribute `learned`
        of a `LexomeError` is their number.

        Args:
            events: An iterable of `(cues, outcomes)` pairs or `Event` objects, a DataFrame, or the result of `read`.
                Cues are a list of labels, a mapping from labels to values, or a text. Outcomes are a list or a mapping.
            resume: Whether to skip the events that an earlier call has learned from the same files.
            progress: Whether to show a progress bar. By default, it is shown in terminals and notebooks.

        Returns:
            The event counts of this call, and the model's new revision.

        Raises:
            InvalidInputError: An event is invalid, or `resume` is set and `events` are not regular files from `read`.
            DivergenceError: The learning rate is too high for an event.
            AbortedError: The model was restored or deleted during the call, or restored before a resume.

        Examples:
            >>> model.learn([(["furry", "barks"], ["DOG"]), ("a text", ["CAT"]), ({"loud": 0.5}, ["DOG"])]).learned
            3
        """
        connection = self._flush_and_get_connection()
        return learning.learn_events(connection, self.name, events, resume=resume, progress=progress)

    def learn_in_two_passes(
        self,
        events: Iterable[EventLike],
        *,
        eta_d: float | None = None,
        resume: bool = False,
        progress: bool | None = None,
    ) -> Receipt:
        """Learn W alone, freeze it, and then learn D from the same events. This is the paper's option 1.

        Args:
            events: The events, as for `learn`. Those that can be iterated only once are kept in memory.
            eta_d: The learning rate of D. The default is that of an interrupted call, or else the model's `eta_d`, or
                0.001 if that is 0.
            resume: Whether to continue an interrupted call on the same files, in the pass that it had reached.
            progress: As for `learn`.

        Returns:
            The receipt of the second pass.

        Raises:
            InvalidInputError: The model is not of kind ndl, `eta_d` is not positive, an event is invalid, or W is
                already frozen and this call does not resume the second pass at the same rate.
            DivergenceError: As for `learn`.
            AbortedError: As for `learn`.
        """
        connection = self._flush_and_get_connection()
        return two_pass.learn_in_two_passes(
            connection, self.name, events, eta_d=eta_d, resume=resume, progress=progress
        )

    def solve(
        self,
        events: Iterable[EventLike] | None = None,
        *,
        equilibrium: bool = False,
        cutoff: float | None = None,
        ridge: float = 0,
        progress: bool | None = None,
    ) -> Solution:
        """Fit the score type "solved" by least squares (the paper's eq. 14). An interrupt cancels the computation.

        Args:
            events: The events to fit. The default is the co-occurrence counts of a model with `keep_counts`.
            equilibrium: Whether to fit the cues directly instead of W's activations, as R's ndl does.
            cutoff: Eigenvalues below this fraction of the largest are ignored. The default is the rounding error.
            ridge: A value that is added to each remaining eigenvalue.
            progress: As for `learn`.

        Returns:
            The number of fitted events, the rank of the solution, and the cutoff that was used.

        Raises:
            InvalidInputError: The model is not of kind ndl, there are no events or counts to fit, W is empty without
                `equilibrium`, or an event or argument is invalid.
            AbortedError: The model was restored or deleted during the call.

        Examples:
            >>> model.solve(events).rank
            2
        """
        header = build_message(
            pb.SolveRequest,
            model=self.name,
            from_counts=events is None,
            equilibrium=equilibrium,
            cutoff=cutoff,
            ridge=ridge,
        )
        return run_solver(self._flush_and_get_connection(), header, () if events is None else events, progress=progress)

    def classify(
        self, cues: Input, *, scores: ScoreType = DEFAULT_SCORE_TYPE, rule: ThresholdRule = DEFAULT_RULE
    ) -> Classification:
        """Return the outcomes that the model accepts for one input.

        Args:
            cues: A text, a list of cues, or a mapping from cues to values. Unknown cues are ignored.
            scores: The score type: "prediction", "activation" or "solved".
            rule: The threshold rule that selects the accepted outcomes.

        Returns:
            The accepted outcomes with their scores, highest first, and the unknown cues.

        Raises:
            InvalidInputError: An argument is invalid.

        Examples:
            >>> result = model.classify(["barks", "swims"], rule=lexome.Top(1))
            >>> list(result.outcomes), result.unknown_cues
            (['DOG'], ['swims'])
        """
        return classification.classify_input(self._flush_and_get_connection(), self.name, cues, scores, rule)

    def classify_many(
        self,
        inputs: Iterable[Input | Pause],
        *,
        scores: ScoreType = DEFAULT_SCORE_TYPE,
        rule: ThresholdRule = DEFAULT_RULE,
    ) -> Iterator[Classification]:
        """Classify a stream of inputs in batches, which is much faster than calling `classify` for each.

        Args:
            inputs: Inputs as for `classify`. They are read ahead of the results, so a source that is about to block,
                or that depends on earlier results, must first yield `PAUSE`.
            scores: As for `classify`.
            rule: As for `classify`.

        Returns:
            A lazy iterator with one result for each input, in order.

        Raises:
            InvalidInputError: An argument is invalid. For an invalid input, the iterator raises it.

        Examples:
            >>> [list(result.outcomes) for result in model.classify_many([["barks"], ["purrs"]], rule=lexome.Top(1))]
            [['DOG'], ['CAT']]
        """
        connection = self._flush_and_get_connection()
        return classification.classify_inputs(connection, self.name, wire_format.pack_inputs(inputs), scores, rule)

    def classify_sequence(
        self,
        inputs: Iterable[Input | EventLike],
        *,
        scores: ScoreType = DEFAULT_SCORE_TYPE,
        rule: ThresholdRule = DEFAULT_RULE,
    ) -> list[Classification]:
        """Classify the steps of a sequence, starting from a reset context. The model's own contexts do not change.

        Args:
            inputs: Inputs as for `classify`, or events. Their sequence names and resets apply, and their outcomes
                are ignored.
            scores: As for `classify`.
            rule: As for `classify`.

        Returns:
            One result for each step, in order.

        Raises:
            InvalidInputError: An input or argument is invalid.
        """
        steps = pack_events(wire_format.coerce_to_events(inputs))
        connection = self._flush_and_get_connection()
        return list(classification.classify_inputs(connection, self.name, steps, scores, rule, as_sequences=True))

    def hidden(
        self, inputs: Iterable[Input | EventLike], *, layer: int | None = None, progress: bool | None = None
    ) -> "xarray.DataArray":
        """Compute the activations of a hidden layer. A model of kind srn treats the inputs as sequences.

        Args:
            inputs: Inputs or events, as for `classify_sequence`.
            layer: The index of the hidden layer, from 0, or from -1 for the last. The default is the recurrent layer,
                or else the last hidden layer.
            progress: As for `learn`.

        Returns:
            An array with the dimensions ("inputs", "units").

        Raises:
            InvalidInputError: The model has no such hidden layer, or an input is invalid.
        """
        header = build_message(pb.HiddenRequest, model=self.name, layer=layer)
        connection = self._flush_and_get_connection()
        events = wire_format.coerce_to_events(inputs)
        reports = run_analysis(connection, "ReadHidden", header, events, title="Running", progress=progress)
        activations = reports.matrix.build_data_array("hidden", ["inputs", "units"])
        return activations.assign_coords({name: activations[name].astype(int) for name in activations.dims})

    @overload
    def evaluate(self, events: Iterable[EventLike], *, scores: ScoreType = ..., **options: Any) -> Evaluation: ...
    @overload
    def evaluate(self, events: Iterable[EventLike], *, scores: list[ScoreType], **options: Any) -> Evaluations: ...
    def evaluate(  # type: ignore[misc]
        self,
        events: Iterable[EventLike],
        *,
        scores: ScoreTypes = DEFAULT_SCORE_TYPE,
        rule: ThresholdRule = DEFAULT_RULE,
        precision_at: Sequence[int] = DEFAULT_PRECISION_RANKS,
        per_event: bool = False,
        named_intruders: int = DEFAULT_NAMED_INTRUDER_COUNT,
        learn: bool = False,
        progress: bool | None = None,
    ) -> Evaluation | Evaluations:
        """Classify events, and compare the results with their outcomes. Without `learn`, all use one revision.

        Args:
            events: The events, as for `learn`.
            scores: A score type, or a list of them.
            rule: As for `classify`.
            precision_at: The values of k for which to compute the precision of the k highest-scoring outcomes.
            per_event: Whether to add the table `rows`, with the metrics of each event.
            named_intruders: The number of each event's highest-scoring intruders to list by name.
            learn: Whether to learn each event just after it is classified (test-then-train). An exception then has
                the attributes `learned` and `rows` for the completed events.
            progress: As for `learn`.

        Returns:
            An `Evaluation`, or for a list of `scores` a mapping with one for each score type.

        Raises:
            InvalidInputError: An event or argument is invalid, or there are no events.
            DivergenceError: With `learn`, the learning rate is too high for an event.
            AbortedError: With `learn`, the model was restored or deleted during the call.

        Examples:
            >>> model.evaluate(events, rule=lexome.Top(1)).jaccard
            1.0
        """
        options = build_message(
            pb.Test,
            scores=score_types_to_message(scores),
            rule=rules.to_message(rule),
            precision_at=precision_at,
            per_event=per_event,
            named_intruders=named_intruders,
        )
        connection = self._flush_and_get_connection()
        evaluations = analysis.evaluate_events(connection, self.name, events, options, learn=learn, progress=progress)
        return evaluations[scores] if isinstance(scores, str) else evaluations

    def evaluate_words(self, words: Items, **options: Any) -> Any:
        """Evaluate the model on isolated words.

        Args:
            words: Words, a mapping or a table, as for the `items` of `measures`.
            **options: The keyword arguments of `evaluate`.

        Returns:
            The result of `evaluate`.

        Raises:
            InvalidInputError: As for `evaluate`, or the table has no input column or a missing input value.
        """
        return self.evaluate(experiment_items.to_events(words), **options)

    def measures(
        self,
        items: Items,
        *,
        scores: ScoreTypes = DEFAULT_MEASURE_SCORE_TYPES,
        learn: bool = False,
        by: str | None = None,
        progress: bool | None = None,
    ) -> "pandas.DataFrame":
        """Compute scores, ranks, priors and diversities for the items of an experiment.

        Args:
            items: Words, each of which is its own outcome; a mapping from words to outcomes; events; or a table with a
                column `word`, `text` or `cues`, and optionally `outcome` or `outcomes`.
            scores: A score type, or a list of them.
            learn: Whether to learn each item just after it is measured. An exception then has the attributes `learned`
                and `rows` for the completed items.
            by: A column of the table, such as "participant". Each of its values learns on a temporary fork, and this
                model does not change. It requires `learn`.
            progress: As for `learn`.

        Returns:
            A table with a row for each outcome of each item. The columns of `items` come first, and one with the name
            of a measure gets the suffix `_given`.

        Raises:
            InvalidInputError: An item or argument is invalid, or `by` is specified without `learn` or a table.
            DivergenceError: With `learn`, the learning rate is too high for an item.
            AbortedError: With `learn`, the model was restored or deleted during the call.

        Examples:
            >>> model.measures([(["barks"], ["DOG", "CAT"])])["activation_rank"].tolist()
            [1.0, 2.0]
        """
        connection = self._flush_and_get_connection()
        if by is None:
            return analysis.compute_measures(connection, self.name, items, scores, learn=learn, progress=progress)
        if not learn:
            raise InvalidInputError("`by` requires `learn`: without learning, every group has the same model")
        return analysis.compute_measures_by_group(
            connection, self.name, items, scores, group_column=by, progress=progress
        )

    def watch(
        self,
        events: Iterable[EventLike],
        *,
        outcomes: Iterable[str],
        inputs: Iterable[Input] = (),
        cues: Iterable[str] = (),
        every: int = DEFAULT_CURVE_INTERVAL,
        scores: ScoreTypes = DEFAULT_MEASURE_SCORE_TYPES,
        progress: bool | None = None,
    ) -> "pandas.DataFrame":
        """Learn events, and record learning curves.

        An exception has the attributes `learned` and `rows` for the completed events.

        Args:
            events: The events, as for `learn`.
            outcomes: The outcomes whose scores and weights to record.
            inputs: The inputs for which to record the scores.
            cues: The cues from which to record the weights.
            every: The number of events between two points. There is also a point at the start and at the end.
            scores: A score type, or a list of them.
            progress: As for `learn`.

        Returns:
            A table with the columns `event`, `events_seen`, `input`, `outcome`, `scores` ("weight" for a cue) and
            `value`. A curve is 0 until its labels first occur, and NaN if they never do.

        Raises:
            InvalidInputError: An event or argument is invalid, or `cues` are specified for a model with hidden layers.
            DivergenceError: As for `learn`.
            AbortedError: The model was restored or deleted during the call.

        Examples:
            >>> model.watch(events, outcomes=["DOG"], cues=["barks"], every=50)["event"].tolist()
            [0, 50, 100]
        """
        options = build_message(
            pb.Watch,
            outcomes=wire_format.validate_labels(outcomes, "outcomes"),
            cues=wire_format.validate_labels(cues, "cues"),
            every=every,
            scores=score_types_to_message(scores),
        )
        connection = self._flush_and_get_connection()
        return analysis.record_learning_curves(connection, self.name, events, inputs, options, progress=progress)

    def explain(self, cues: Input, outcome: str | None = None, *, sources: int = 10) -> Explanation:
        """Decompose an outcome's score into the contributions of the cues and of D.

        Args:
            cues: The input, as for `classify`.
            outcome: The outcome to explain. The default is the one with the highest prediction.
            sources: The maximum number of outcomes to list whose activations changed the prediction through D.

        Returns:
            The outcome's activation and prediction, and the tables `cues` and `sources`.

        Raises:
            InvalidInputError: The model's scores are not linear in its cues, it knows no outcome or none of the cues,
                or an argument is invalid.
            NotFoundError: `outcome` is unknown.

        Examples:
            >>> model.explain(["furry", "barks"], "DOG").cues["cue"].tolist()
            ['barks', 'furry']
        """
        input_fields = wire_format.build_input_fields(cues)
        request = build_message(pb.ExplainRequest, model=self.name, outcome=outcome, sources=sources, **input_fields)
        response = self._flush_and_get_connection().call_with_retry(lambda stub: stub.Explain(request))
        return results.from_message(
            Explanation,
            response,
            unknown_cues=response.unknown_cues[:],
            cues=build_dataframe([response.cues]),
            sources=build_dataframe([response.sources]),
        )

    def space(
        self, events: Iterable[EventLike], *, scores: ScoreType = DEFAULT_SCORE_TYPE, progress: bool | None = None
    ) -> Space:
        """Define a semantic space, in which an outcome's vector consists of its scores in the events.

        Args:
            events: The events, as for `learn`. Those that can be iterated only once are read into memory now.
            scores: As for `classify`.
            progress: As for `learn`. It applies to each method of the space.

        Returns:
            The space. Nothing is computed until one of its methods is called.

        Raises:
            InvalidInputError: `scores` is invalid, or an event that is read into memory is invalid.

        Examples:
            >>> model.space(events).neighbours(["DOG"], k=1)["neighbour"].tolist()
            ['CAT']
        """
        return Space(self._flush_and_get_connection, self.name, events, score_type=scores, progress=progress)

    def prune(
        self,
        events: Iterable[EventLike] = (),
        *,
        threshold: float | None = None,
        keep: int | None = None,
        rule: ThresholdRule = DEFAULT_RULE,
        progress: bool | None = None,
    ) -> Pruned:
        """Select the largest weights of W, and measure the accuracy lost by omitting the rest. The model is unchanged.

        Args:
            events: The events on which to evaluate the activations before and after pruning.
            threshold: Keep the weights whose absolute value exceeds this.
            keep: Keep this many of the largest weights, or fewer if there is a tie at the boundary.
            rule: As for `classify`.
            progress: As for `learn`.

        Returns:
            The kept weights and, if there are events, both evaluations.

        Raises:
            InvalidInputError: Both or neither of `threshold` and `keep` are specified, too many weights would be kept,
                the model's kind does not support pruning, or an event is invalid.
        """
        if (threshold is None) == (keep is None):
            raise InvalidInputError("specify either `threshold` or `keep`, the number of weights to keep")
        header = build_message(
            pb.PruneRequest, model=self.name, threshold=threshold, keep=keep, rule=rules.to_message(rule)
        )
        return analysis.prune_weights(self._flush_and_get_connection(), header, events, progress=progress)

    def expected_ranks(
        self, cue_count: int, *, scores: ScoreType = DEFAULT_SCORE_TYPE, rule: ExpectedRank | None = None
    ) -> ExpectedRanks:
        """Return the scores of random inputs, with which the rule `ExpectedRank` compares a real input's scores.

        Args:
            cue_count: The number of cues in each random input, from 1 to the model's number of cues.
            scores: As for `classify`.
            rule: The sampling parameters. The default is `ExpectedRank()`.

        Returns:
            The mean score at each rank, highest first, and its standard error.

        Raises:
            InvalidInputError: An argument is invalid.
        """
        score_type_message = rules.score_type_to_message(scores)
        rule_message = rules.to_message(rule or ExpectedRank())
        if not rule_message.HasField("expected_rank"):
            raise InvalidInputError(f"rule must be an ExpectedRank, got {rule!r}")
        request = build_message(
            pb.ExpectedRanksRequest,
            model=self.name,
            cue_count=cue_count,
            scores=score_type_message,
            rule=rule_message.expected_rank,
        )
        table = self._flush_and_get_connection().call_with_retry(lambda stub: stub.GetExpectedRanks(request))
        return results.from_message(ExpectedRanks, table, mean=table.mean[:], standard_error=table.standard_error[:])

    def info(self) -> Info:
        """Describe the model, and load it if necessary.

        Returns:
            Its settings, size, event count and revision.
        """
        return model_management.get_model_info(self._flush_and_get_connection(), self.name)

    def configure(self, **settings: Any) -> Info:
        """Change settings for the events that are learned afterwards.

        Args:
            **settings: The settings to change, as for `Client.create`.

        Returns:
            The model's description after the change.

        Raises:
            InvalidInputError: A setting is invalid, or is fixed at creation. No setting is changed.

        Examples:
            >>> model.configure(eta_d=0).settings.eta_d
            0.0
        """
        return model_management.configure_model(self._flush_and_get_connection(), self.name, settings)

    def fork(self, name: str) -> "Model":
        """Create an independent copy of the model, without its named checkpoints.

        Args:
            name: The name of the copy.

        Returns:
            The copy.

        Raises:
            InvalidInputError: The name is invalid.
            AlreadyExistsError: A model with this name exists.
        """
        forked_model = Model(self._connection, name)
        request = pb.ForkRequest(model=self.name, name=name)
        self._flush_and_get_connection().call_idempotent(request, lambda stub: stub.ForkModel(request))
        return forked_model

    def delete(self) -> None:
        """Delete the model and all its checkpoints. The call is not retried after a lost connection.

        Raises:
            NotFoundError: The model has already been deleted.
        """
        model_management.delete_model(self._flush_and_get_connection(), self.name)

    def weights(
        self,
        *,
        outcomes: Iterable[str] | None = None,
        cues: Iterable[str] | None = None,
        solved: bool = False,
        layer: int | None = None,
    ) -> "xarray.DataArray":
        """Download the weight matrix W, or a slice of it.

        Args:
            outcomes: The rows. The default is all, in the order in which they were first learned.
            cues: The columns, with the same default.
            solved: Whether to return the weights of the "solved" scores instead of W.
            layer: The layer whose incoming weights to return, from 0, or from -1 for the output layer. A model with
                hidden layers requires it. The last columns are any context units and the bias.

        Returns:
            An array with the dimensions ("outcomes", "cues"), or ("units", "inputs") with `layer`.

        Raises:
            InvalidInputError: A label is invalid, or `layer` is missing or out of range.
            NotFoundError: A label is unknown, or the model has no solved scores.

        Examples:
            >>> model.weights(outcomes=["DOG"]).shape
            (1, 3)
        """
        matrix_type = pb.ReadMatrixRequest.SOLVED_WEIGHTS if solved else pb.ReadMatrixRequest.W
        return self._read_matrix(matrix_type, {"outcomes": outcomes, "cues": cues}, layer)

    def decision(
        self, *, outcomes: Iterable[str] | None = None, inputs: Iterable[str] | None = None
    ) -> "xarray.DataArray":
        """Download the decision matrix D, or a slice of it. It maps activations to predictions: p = D a.

        Args:
            outcomes: The rows: the outcomes that are predicted. The default is all.
            inputs: The columns: the outcomes whose activations are weighted. The default is all.

        Returns:
            An array with the dimensions ("outcomes", "inputs").

        Raises:
            InvalidInputError: The model is not of kind ndl, or a label is invalid.
            NotFoundError: A label is unknown.
        """
        return self._read_matrix(pb.ReadMatrixRequest.D, {"outcomes": outcomes, "inputs": inputs})

    def _read_matrix(
        self,
        matrix_type: pb.ReadMatrixRequest.Matrix.ValueType,
        labels_by_axis: dict[str, Iterable[str] | None],
        layer: int | None = None,
    ) -> "xarray.DataArray":
        """Download a matrix. `labels_by_axis` selects its rows and then its columns, and None selects all."""
        rows, columns = (wire_format.build_labels_message(labels, name) for name, labels in labels_by_axis.items())
        request = build_message(
            pb.ReadMatrixRequest, model=self.name, matrix=matrix_type, rows=rows, columns=columns, layer=layer
        )
        connection = self._flush_and_get_connection()
        matrix = connection.call_with_retry(lambda stub: MatrixAccumulator(stub.ReadMatrix(request)))
        axis_names = list(labels_by_axis) if layer is None else ["units", "inputs"]
        return matrix.build_data_array(request.Matrix.Name(matrix_type), axis_names)

    def checkpoint(self, name: str) -> Checkpoint:
        """Save the model's current state as a named checkpoint in the server's data directory.

        Args:
            name: The name of the checkpoint. If it is in use for another state, that state is kept as "NAME@previous".

        Returns:
            The description of the checkpoint.

        Raises:
            InvalidInputError: The name is invalid.
        """
        request = pb.CheckpointRequest(model=self.name, name=validate_name(name, "checkpoint"))
        response = self._flush_and_get_connection().call_with_retry(lambda stub: stub.CreateCheckpoint(request))
        return results.from_message(Checkpoint, response)

    def checkpoints(self) -> list[Checkpoint]:
        """List the model's named checkpoints.

        Returns:
            Their descriptions, oldest first.
        """
        request = pb.ModelRequest(model=self.name)
        response = self._flush_and_get_connection().call_with_retry(lambda stub: stub.ListCheckpoints(request))
        return [results.from_message(Checkpoint, message) for message in response.checkpoints]

    def restore(self, name: str, *, discard: bool = False) -> Info:
        """Replace the model's weights, labels and settings with a checkpoint's. This aborts open learning streams.

        Args:
            name: The name of the checkpoint.
            discard: Whether to discard the current state. By default, a state that no named checkpoint holds is first
                saved as the checkpoint "before-restore-REVISION".

        Returns:
            The description of the restored model. Its revision is higher than before.

        Raises:
            InvalidInputError: The name is invalid.
            NotFoundError: There is no such checkpoint.
            DamagedError: The checkpoint is corrupt. The model is unchanged.

        Examples:
            >>> checkpoint = model.checkpoint("baseline")
            >>> model.learn(events).events_seen
            200
            >>> model.restore("baseline").events_seen
            100
        """
        request = pb.RestoreRequest(model=self.name, name=validate_name(name, "checkpoint"), discard=discard)
        connection = self._flush_and_get_connection()
        response = connection.call_idempotent(request, lambda stub: stub.RestoreCheckpoint(request))
        return model_management.complete_model_info(connection, response)

    def delete_checkpoint(self, name: str) -> None:
        """Delete a named checkpoint. The call is not retried after a lost connection.

        Args:
            name: The name of the checkpoint.

        Raises:
            InvalidInputError: The name is invalid.
            NotFoundError: There is no such checkpoint.
        """
        request = pb.CheckpointRequest(model=self.name, name=validate_name(name, "checkpoint"))
        self._flush_and_get_connection().call_once(lambda stub: stub.DeleteCheckpoint(request))

    def export(self, path: FilePath) -> None:
        """Download the model as a checkpoint file, which `Client.import_model` accepts.

        Args:
            path: The file on the client's machine. An existing file is replaced only when the download is complete.

        Raises:
            InvalidInputError: The file cannot be written.
        """
        model_management.export_model(self._flush_and_get_connection(), self.name, path)
