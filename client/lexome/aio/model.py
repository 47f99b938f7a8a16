"""The asyncio counterparts of a model and its semantic space.

A method is written out only if `wrap_sync_method` cannot type it, as when it also accepts an async iterable.
"""

from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, TypeAlias, overload

import lexome
from lexome.aio.dispatcher import Dispatcher
from lexome.aio.iterator_bridges import SyncToAsyncIterator
from lexome.aio.method_wrappers import AsyncProxy, copy_docstring, wrap_sync_method
from lexome.io.event_packing import make_reiterable
from lexome.model import (
    DEFAULT_CURVE_INTERVAL,
    DEFAULT_NAMED_INTRUDER_COUNT,
    DEFAULT_PRECISION_RANKS,
    DEFAULT_SCORE_TYPE,
)
from lexome.operations.analysis import ScoreTypes
from lexome.operations.experiment_items import Items
from lexome.operations.model_management import validate_name
from lexome.packing import EventLike, Input, Pause
from lexome.results import Classification, Evaluation, Evaluations, Pruned
from lexome.transport.connection import Connection
from lexome_protos import rules
from lexome_protos.results import DEFAULT_MEASURE_SCORE_TYPES, Info, Receipt, Solution
from lexome_protos.rules import DEFAULT_RULE, ScoreType, ThresholdRule

if TYPE_CHECKING:
    import pandas
    import xarray

AnyEvents: TypeAlias = Iterable[EventLike] | AsyncIterable[EventLike]
AnyInputs: TypeAlias = Iterable[Input] | AsyncIterable[Input]
AnySteps: TypeAlias = Iterable[Input | EventLike] | AsyncIterable[Input | EventLike]
AnyItems: TypeAlias = "Items | AsyncIterable[str | EventLike]"
AnyPairs: TypeAlias = "Iterable[tuple[str, str]] | AsyncIterable[tuple[str, str]] | pandas.DataFrame"


class Model(AsyncProxy):
    """The asyncio counterpart of `lexome.Model`. Events, inputs and items may also be async iterables.

    A synchronous iterable is read on another thread, so it may block. If a task is cancelled while its call learns,
    the `CancelledError` has the attributes `learned` and `rows`.

    Attributes:
        name: The name of the model.
    """

    def __init__(self, dispatcher: Dispatcher, name: str) -> None:
        self.name = validate_name(name, "model")
        super().__init__(dispatcher, name, lambda connection: lexome.Model(connection, name))

    def __repr__(self) -> str:
        return f"<lexome.aio.Model {self.name!r} at {self._dispatcher.connection.address}>"

    classify = wrap_sync_method("query", lexome.Model.classify)
    explain = wrap_sync_method("query", lexome.Model.explain)
    expected_ranks = wrap_sync_method("query", lexome.Model.expected_ranks)
    info = wrap_sync_method("query", lexome.Model.info)
    checkpoints = wrap_sync_method("query", lexome.Model.checkpoints)
    checkpoint = wrap_sync_method("change", lexome.Model.checkpoint)
    restore = wrap_sync_method("change", lexome.Model.restore)
    delete_checkpoint = wrap_sync_method("change", lexome.Model.delete_checkpoint)
    delete = wrap_sync_method("change", lexome.Model.delete)
    weights = wrap_sync_method("stream", lexome.Model.weights)
    decision = wrap_sync_method("stream", lexome.Model.decision)
    export = wrap_sync_method("stream", lexome.Model.export)

    @copy_docstring(lexome.Model.learn)
    async def learn(self, events: AnyEvents, *, resume: bool = False, progress: bool | None = None) -> Receipt:
        return await self._call_sync_method("stream", lexome.Model.learn, events, resume=resume, progress=progress)

    @copy_docstring(lexome.Model.learn_in_two_passes)
    async def learn_in_two_passes(
        self, events: AnyEvents, *, eta_d: float | None = None, resume: bool = False, progress: bool | None = None
    ) -> Receipt:
        return await self._call_sync_method(
            "stream", lexome.Model.learn_in_two_passes, events, eta_d=eta_d, resume=resume, progress=progress
        )

    @copy_docstring(lexome.Model.solve)
    async def solve(
        self,
        events: AnyEvents | None = None,
        *,
        equilibrium: bool = False,
        cutoff: float | None = None,
        ridge: float = 0,
        progress: bool | None = None,
    ) -> Solution:
        return await self._call_sync_method(
            "stream", lexome.Model.solve, events, equilibrium=equilibrium, cutoff=cutoff, ridge=ridge, progress=progress
        )

    async def classify_many(
        self,
        inputs: Iterable[Input | Pause] | AsyncIterable[Input | Pause],
        *,
        scores: ScoreType = DEFAULT_SCORE_TYPE,
        rule: ThresholdRule = DEFAULT_RULE,
    ) -> AsyncGenerator[Classification, None]:
        """Classify a stream of inputs in batches. Use it with `async for`, and close it after a `break`.

        Args:
            inputs: Inputs as for `classify`. They are read ahead of the results. The pending results are flushed when
                an async source blocks, or when any source yields `PAUSE`.
            scores: As for `classify`.
            rule: As for `classify`.

        Yields:
            One result for each input, in order.

        Raises:
            InvalidInputError: An input or argument is invalid.
        """
        async with self._dispatcher.open_call(None, self.name) as call:
            sync_inputs = (
                call.bridge_source(inputs, None).iter_items(insert_pauses=True)
                if isinstance(inputs, AsyncIterable)
                else inputs
            )

            def iter_sync_results() -> Generator[Classification, None, None]:
                yield from lexome.Model(call.connection, self.name).classify_many(sync_inputs, scores=scores, rule=rule)

            bridge: SyncToAsyncIterator[Classification] = SyncToAsyncIterator(call.connection)
            thread_future = call.start_thread(lambda: bridge.produce_items(iter_sync_results()))
            async with aclosing(bridge.iter_items(thread_future.finished)) as results:
                async for result in results:
                    yield result
            await thread_future.wait_for_result()

    @copy_docstring(lexome.Model.classify_sequence)
    async def classify_sequence(
        self, inputs: AnySteps, *, scores: ScoreType = DEFAULT_SCORE_TYPE, rule: ThresholdRule = DEFAULT_RULE
    ) -> list[Classification]:
        return await self._call_sync_method("stream", lexome.Model.classify_sequence, inputs, scores=scores, rule=rule)

    @copy_docstring(lexome.Model.hidden)
    async def hidden(
        self, inputs: AnySteps, *, layer: int | None = None, progress: bool | None = None
    ) -> "xarray.DataArray":
        return await self._call_sync_method("stream", lexome.Model.hidden, inputs, layer=layer, progress=progress)

    @overload
    async def evaluate(self, events: AnyEvents, *, scores: ScoreType = ..., **options: Any) -> Evaluation: ...
    @overload
    async def evaluate(self, events: AnyEvents, *, scores: list[ScoreType], **options: Any) -> Evaluations: ...
    @copy_docstring(lexome.Model.evaluate)  # type: ignore[misc]
    async def evaluate(
        self,
        events: AnyEvents,
        *,
        scores: ScoreTypes = DEFAULT_SCORE_TYPE,
        rule: ThresholdRule = DEFAULT_RULE,
        precision_at: Sequence[int] = DEFAULT_PRECISION_RANKS,
        per_event: bool = False,
        named_intruders: int = DEFAULT_NAMED_INTRUDER_COUNT,
        learn: bool = False,
        progress: bool | None = None,
    ) -> Evaluation | Evaluations:
        return await self._call_sync_method(
            "stream",
            lexome.Model.evaluate,
            events,
            scores=scores,
            rule=rule,
            precision_at=precision_at,
            per_event=per_event,
            named_intruders=named_intruders,
            learn=learn,
            progress=progress,
        )

    @copy_docstring(lexome.Model.evaluate_words)
    async def evaluate_words(self, words: AnyItems, **options: Any) -> Any:
        return await self._call_sync_method("stream", lexome.Model.evaluate_words, words, **options)

    @copy_docstring(lexome.Model.measures)
    async def measures(
        self,
        items: AnyItems,
        *,
        scores: ScoreTypes = DEFAULT_MEASURE_SCORE_TYPES,
        learn: bool = False,
        by: str | None = None,
        progress: bool | None = None,
    ) -> "pandas.DataFrame":
        return await self._call_sync_method(
            "stream", lexome.Model.measures, items, scores=scores, learn=learn, by=by, progress=progress
        )

    @copy_docstring(lexome.Model.watch)
    async def watch(
        self,
        events: AnyEvents,
        *,
        outcomes: Iterable[str],
        inputs: AnyInputs = (),
        cues: Iterable[str] = (),
        every: int = DEFAULT_CURVE_INTERVAL,
        scores: ScoreTypes = DEFAULT_MEASURE_SCORE_TYPES,
        progress: bool | None = None,
    ) -> "pandas.DataFrame":
        return await self._call_sync_method(
            "stream",
            lexome.Model.watch,
            events,
            outcomes=outcomes,
            inputs=inputs,
            cues=cues,
            every=every,
            scores=scores,
            progress=progress,
        )

    @copy_docstring(lexome.Model.prune)
    async def prune(
        self,
        events: AnyEvents = (),
        *,
        threshold: float | None = None,
        keep: int | None = None,
        rule: ThresholdRule = DEFAULT_RULE,
        progress: bool | None = None,
    ) -> Pruned:
        return await self._call_sync_method(
            "stream", lexome.Model.prune, events, threshold=threshold, keep=keep, rule=rule, progress=progress
        )

    @copy_docstring(lexome.Model.space)
    async def space(
        self, events: AnyEvents, *, scores: ScoreType = DEFAULT_SCORE_TYPE, progress: bool | None = None
    ) -> "Space":
        def buffer_events(_: Connection, sync_events: Iterable[EventLike]) -> Iterable[EventLike]:
            rules.score_type_to_message(scores)  # validates `scores` before the events are consumed
            return make_reiterable(sync_events)

        def create_sync_space(connection: Connection) -> lexome.Space:
            return lexome.Model(connection, self.name).space(reiterable_events, scores=scores, progress=progress)

        reiterable_events = await self._dispatcher.run_in_thread("stream", self.name, buffer_events, events)
        return Space(self._dispatcher, self.name, create_sync_space)

    @copy_docstring(lexome.Model.configure)
    async def configure(self, **settings: Any) -> Info:
        return await self._call_sync_method("change", lexome.Model.configure, **settings)

    @copy_docstring(lexome.Model.fork)
    async def fork(self, name: str) -> "Model":
        await self._call_sync_method("change", lexome.Model.fork, name)
        return Model(self._dispatcher, name)


class Space(AsyncProxy):
    """The asyncio counterpart of `lexome.Space`, created by `lexome.aio.Model.space`."""

    neighbours = wrap_sync_method("stream", lexome.Space.neighbours)
    correlations = wrap_sync_method("stream", lexome.Space.correlations)
    vectors = wrap_sync_method("stream", lexome.Space.vectors)

    @copy_docstring(lexome.Space.similarity)
    async def similarity(self, pairs: AnyPairs) -> "pandas.DataFrame":
        return await self._call_sync_method("stream", lexome.Space.similarity, pairs)
