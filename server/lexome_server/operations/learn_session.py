"""Learning one client's stream of events, in steps that alternate with those of other streams."""

import math
import random
import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from lexome_protos.errors import AbortedError, DivergenceError, ExhaustedError, LexomeError, NotFoundError
from lexome_protos.results import Receipt
from lexome_protos.settings import Settings
from lexome_server.analysis.observers import Observer
from lexome_server.concurrency.cancellation import CallCancelledError
from lexome_server.concurrency.progress import PROGRESS_INTERVAL_SECONDS, report_progress
from lexome_server.inference.scoring import compute_squared_error
from lexome_server.learners.base import BatchTooLargeError
from lexome_server.learners.divergence import LearnerDivergenceError
from lexome_server.model.labeled_batch import LabeledBatch
from lexome_server.model.model_state import ModelState, StagedChange
from lexome_server.model.producer_table import IdempotencyKey, ProducerProgress
from lexome_server.model.sequence_contexts import DefaultSequenceKey
from lexome_server.registry.memory_budget import MemoryPressureError
from lexome_server.registry.model_registry import ModelRegistry
from lexome_server.runtime.lifecycle import ModelUnloadedError
from lexome_server.runtime.loaded_model import LoadedModel
from lexome_server.runtime.log_records import ChangeAuthor, build_learn_record
from lexome_server.runtime.maintenance_scheduler import request_materialization, stage_or_free_memory
from lexome_server.runtime.model_status import StatusTracker

_MEMORY_TIMEOUT_SECONDS = 120  # how long a stream waits, without learning anything, for other models to release memory
_MEMORY_RETRY_RANGE_SECONDS = (0.05, 0.3)  # random, so that competing streams do not retry in lockstep
_LOG_BYTES_PER_CUE_OCCURRENCE = 12


class _BatchPlan(NamedTuple):
    """What remains to be done for a batch. Offsets count from the first event of the producer's request."""

    end_offset: int  # the end of the batch, or the offset of a rejected event
    max_step_size: int
    rejection: DivergenceError | None = None  # for the event at `end_offset`


class _StepResult(NamedTuple):
    """The outcome of one turn on the writer thread."""

    progress: ProducerProgress
    plan: _BatchPlan
    receipt: Receipt


class LearnSession:
    """One call's stream of batches. It pins no model between batches, so an idle stream keeps none in memory.

    Attributes:
        event_offset: The number of the request's events that precede the next batch.
    """

    def __init__(
        self,
        registry: ModelRegistry,
        model_name: str,
        idempotency_key: IdempotencyKey,
        event_offset: int,
        observer: Observer,
    ) -> None:
        self.event_offset = event_offset
        self._registry = registry
        self._model_name = model_name
        self._idempotency_key = idempotency_key
        self._default_sequence_key = DefaultSequenceKey.from_producer(idempotency_key.producer)
        self._observer = observer
        self._progress: ProducerProgress | None = None  # the model's table has none for a request without a producer
        self._is_cancelled = False

    def cancel(self) -> None:
        """Stop before the next step. Thread-safe."""
        self._is_cancelled = True

    def learn_batch(self, batch: LabeledBatch) -> Iterator[Receipt]:
        """Learn those of the stream's next events that the model has not learned yet, and yield durable receipts.

        Raises:
            DivergenceError: An event was rejected. The events before it are learned.
            ExhaustedError: Memory or disk space is exhausted.
            AbortedError: The model was restored or recreated, or the call was cancelled.
        """
        status_tracker: StatusTracker | None = None

        def learn_on_instance(model: LoadedModel) -> Generator[Receipt, None, None]:
            nonlocal status_tracker
            status_tracker = model.status_tracker
            return self._run_batch(model, batch)

        last_progress = self._progress
        deadline = time.monotonic() + _MEMORY_TIMEOUT_SECONDS
        while True:
            status_tracker = None  # a failure to load the model is recorded by its loader
            try:
                yield from self._registry.iter_with_model(self._model_name, learn_on_instance)
                break
            except ExhaustedError as error:
                if self._progress != last_progress:
                    last_progress = self._progress
                    deadline = time.monotonic() + _MEMORY_TIMEOUT_SECONDS
                if not isinstance(error, MemoryPressureError) or self._is_cancelled or time.monotonic() > deadline:
                    if status_tracker is not None:
                        status_tracker.record_failure("learn", error)
                    raise
                self._wait_for_memory()
        self.event_offset += len(batch)

    def finish_stream(self) -> Iterator[float]:
        """After the last batch, wait until W is computed from any deferred events, and yield the completed fraction."""
        with suppress(ModelUnloadedError, NotFoundError), self._registry.acquire_model(self._model_name) as model:
            fraction = request_materialization(model.state)
            while fraction < 1 and not self._is_cancelled:
                # The request is repeated, since another stream may have deferred more events.
                fraction = model.writer.submit(lambda: request_materialization(model.state)).result()
                if fraction < 1:
                    yield fraction

    def _wait_for_memory(self) -> None:
        """Sleep with the model unpinned, so that others can evict it and finish. Their progress counts as its own."""
        registry = self._registry

        def count_other_steps() -> int:
            return sum(map(registry.get_progress_step_count, registry.loaders.copy().keys() - {self._model_name}))

        step_count = count_other_steps()
        time.sleep(random.uniform(*_MEMORY_RETRY_RANGE_SECONDS))
        loader = registry.loaders.get(self._model_name)
        if loader is not None and count_other_steps() != step_count:
            loader.progress_counter.increment()

    def _run_batch(self, model: LoadedModel, batch: LabeledBatch) -> Generator[Receipt, None, None]:
        """Submit `batch` to the writer, and periodically sync the log and yield the latest receipt."""
        cue_occurrence_count = len(batch.cues.rows.local_indices)
        model.disk.require_free_space(1 + _LOG_BYTES_PER_CUE_OCCURRENCE * cue_occurrence_count, "logging the events")
        job = model.writer.submit_steps(self._iter_steps(model, batch))
        last_receipt = None
        is_done = False
        while not is_done:
            is_done = job.poll(PROGRESS_INTERVAL_SECONDS)
            if not job.step_results:
                continue
            receipt = job.step_results[-1].receipt
            try:
                model.sync_revision(receipt.revision)
            except LexomeError:
                receipts = [step.receipt for step in job.step_results]
                yield from [earlier for earlier in receipts if earlier.revision <= model.durable_revision][-1:]
                raise
            if receipt != last_receipt:
                last_receipt = receipt
                yield receipt
        rejection = job.result().plan.rejection
        if rejection is not None:
            raise rejection

    # The remaining methods run on the writer thread.

    def _iter_steps(self, model: LoadedModel, batch: LabeledBatch) -> Generator[_StepResult, None, _StepResult]:
        """Yield the result of each step but the last, and return that of the last."""
        plan = _BatchPlan(end_offset=self.event_offset + len(batch), max_step_size=len(batch))
        while True:
            step = self._run_step(model, batch, plan)
            self._progress = step.progress
            plan = step.plan
            if step.progress.learned >= plan.end_offset:
                model.scheduler.record_completed_batch()
                return step
            yield step

    def _run_step(self, model: LoadedModel, batch: LabeledBatch, plan: _BatchPlan) -> _StepResult:
        """Learn as many of the batch's remaining events as one commit allows, which may be none."""
        state = model.state
        progress = self._get_progress(state)
        remaining_count = plan.end_offset - progress.learned
        if remaining_count <= 0:
            return _build_step_result(state, progress, plan)
        start = progress.learned - self.event_offset
        observer_limit = self._observer.get_max_step_size(state, batch, start, progress.learned)
        sampling = model.metrics.plan_step(state, remaining_count)
        queued_count = min(remaining_count, plan.max_step_size, observer_limit, sampling.max_step_size)
        event_count = model.scheduler.get_max_batch_size(state, queued_count)
        if not event_count:
            report_progress()  # the writer runs one step of the required maintenance before the next turn
            return _build_step_result(state, progress, plan)
        sub_batch = batch.slice_events(start, start + event_count)
        default_sequence_key = self._default_sequence_key._replace(is_new_call=not progress.learned)
        with model.checkpoint_manager.measure_replay_cost():
            try:
                staged = stage_or_free_memory(state, sub_batch, default_sequence_key)
            except MemoryPressureError:
                raise  # `learn_batch` waits for the memory
            except (LearnerDivergenceError, BatchTooLargeError, ExhaustedError) as error:
                revised_plan = _revise_plan(plan, error, progress.learned, event_count, state.settings)
                return _build_step_result(state, progress, revised_plan)
            if sampling.is_sample:
                model.metrics.sample_accuracy(state, staged)
            progress = self._commit_sub_batch(model, sub_batch, staged, progress)
        return _build_step_result(state, progress, plan._replace(max_step_size=min(2 * plan.max_step_size, len(batch))))

    def _get_progress(self, state: ModelState) -> ProducerProgress:
        """Return the request's progress in `state`. Raises AbortedError if the stream cannot continue from there."""
        if self._is_cancelled:
            raise CallCancelledError
        key = self._idempotency_key
        progress = (
            state.producers.get_progress(key)
            or self._progress
            or ProducerProgress(key.number, state.lineage, key.source, key.fingerprint)
        )
        if progress.lineage != state.lineage:
            raise AbortedError(f"model {self._model_name!r} was restored or deleted, which ends its open streams")
        if progress.learned < self.event_offset:
            raise AbortedError(
                f"sequence: the stream resumes after event {self.event_offset:,}, but model {self._model_name!r} has "
                f"learned {progress.learned:,} of its events; was it deleted and recreated?"
            )
        return progress

    def _commit_sub_batch(
        self, model: LoadedModel, sub_batch: LabeledBatch, staged: StagedChange, progress: ProducerProgress
    ) -> ProducerProgress:
        """Commit the staged `sub_batch` as one revision, and return `progress` advanced by its events."""
        state = model.state
        self._observer.before_commit(state, sub_batch, staged, progress.learned)
        event_count = len(sub_batch)
        empty_event_count = event_count - int(np.count_nonzero(sub_batch.cues.rows.get_row_lengths()))
        squared_error = compute_squared_error(state, staged)
        progress = progress._replace(
            learned=progress.learned + event_count,
            without_cues=progress.without_cues + empty_event_count,
            overshoots=progress.overshoots + staged.learner_batch.overshoot_count,
            squared_error=None if squared_error is None else squared_error + (progress.squared_error or 0),
        )
        author = ChangeAuthor(self._idempotency_key.producer, progress)
        record = build_learn_record(state.revision + 1, staged, author)
        model.commit_revision(partial(state.commit_batch, staged), record, author)
        model.metrics.record_learned_events(event_count)
        model.status_tracker.clear_failure("learn")
        self._observer.after_commit(state, progress.learned)
        return progress


def _revise_plan(plan: _BatchPlan, error: Exception, offset: int, event_count: int, settings: Settings) -> _BatchPlan:
    """Return the plan after staging `event_count` events from `offset` failed with `error`.

    Later steps learn the events before the one at fault. For a lack of memory, they find it by bisection.

    Raises:
        ExhaustedError: The single event at `offset` does not fit.
    """
    if isinstance(error, LearnerDivergenceError):
        end_offset = offset + error.event_index
        return plan._replace(end_offset=end_offset, rejection=_build_divergence_error(error, end_offset + 1, settings))
    if isinstance(error, BatchTooLargeError):  # the learner has lowered its own limit
        return plan
    if event_count == 1:
        raise ExhaustedError(f"event {offset + 1} was refused: {error}", event=offset + 1) from None
    return plan._replace(max_step_size=event_count // 2)


def _build_step_result(state: ModelState, progress: ProducerProgress, plan: _BatchPlan) -> _StepResult:
    receipt = Receipt(
        learned=progress.learned,
        without_cues=progress.without_cues,
        overshoots=progress.overshoots,
        events_seen=state.events_seen,
        revision=state.revision,
        rms_error=None if progress.squared_error is None else math.sqrt(progress.squared_error / progress.learned),
    )
    return _StepResult(progress, plan, receipt)


def _build_divergence_error(error: LearnerDivergenceError, event_number: int, settings: Settings) -> DivergenceError:
    """Return the client's error, which suggests stable settings. `event_number` counts from 1."""
    stable_values = {
        "alpha" if settings.eta is None else "eta": error.stable_eta,
        "eta_d": error.stable_eta_d,
        "momentum": error.stable_momentum,
    }
    suggestion = " with ".join(f"{name}={value:g}" for name, value in stable_values.items() if value is not None)
    condition = ", if no cue's own alpha is higher" if error.stable_eta and settings.cue_alphas else ""
    return DivergenceError(
        f"event {event_number} was refused: {error.subject} would diverge, reaching a score of "
        f"{error.peak_score:.3g}. {suggestion} works for events like it{condition}",
        event=event_number,
    )
