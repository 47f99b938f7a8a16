"""A model's count of learned events and its running accuracy. Both persist while the model is unloaded."""

import sys
import time
from typing import NamedTuple

from lexome_protos.rules import Cutoff
from lexome_server.analysis.evaluation import EvaluationOptions, MetricAccumulator
from lexome_server.inference.scoring import score_prequentially
from lexome_server.model.model_state import ModelState, StagedChange

_MAX_SAMPLE_EVENTS = 64  # one SIMD vector of inputs, which costs deferred learning as much as a single input
_SAMPLE_INTERVAL_EVENTS = 1024  # within a batch; shorter steps would slow learning
_WINDOW_EVENTS = 500  # the effective number of sampled events in the running mean
_TIME_FRACTION = 0.02  # of the elapsed time that sampling may take
_MAX_CREDIT_SECONDS = 0.02  # of sampling time that an idle model can accumulate


class SamplingPlan(NamedTuple):
    """How many events the next learning step may have, and whether they are passed to `sample_accuracy`."""

    max_step_size: int = sys.maxsize
    is_sample: bool = False


_NO_SAMPLING = SamplingPlan()


class ModelMetrics:
    """Samples test-then-train accuracy, on events that are learned as a small step of their own.

    A sample is the end of a batch, or of an interval within it. The start of a batch would be biased, since an empty
    model scores the start of a file. Samples are limited to a fraction of the time, except for one whenever the
    learned events have doubled: deferred learning takes its events in almost no time, and would get no late sample.

    The methods are for the writer thread.

    Attributes:
        learned_count: The number of events learned since the server started.
        jaccard: The running mean of the samples' Jaccard index, or None before the first sample.
    """

    def __init__(self, track_accuracy: bool) -> None:
        self.learned_count = 0
        self.jaccard: float | None = None
        self._track_accuracy = track_accuracy
        self._sampled_event_count = 0
        self._next_sample_time = 0.0
        self._last_sample_end = 0  # a value of `learned_count`

    def record_learned_events(self, event_count: int) -> None:
        self.learned_count += event_count

    def plan_step(self, state: ModelState, remaining_count: int) -> SamplingPlan:
        """Return the plan for the next step of a batch that has `remaining_count` events left."""
        if not self._track_accuracy:
            return _NO_SAMPLING
        has_time_credit = time.monotonic() >= self._next_sample_time
        interval = max(_SAMPLE_INTERVAL_EVENTS, 0 if has_time_credit else self._last_sample_end)
        count_to_interval_end = self._last_sample_end + interval - self.learned_count
        if not has_time_credit and count_to_interval_end > remaining_count:
            return _NO_SAMPLING
        sample_size = min(
            _MAX_SAMPLE_EVENTS,
            state.get_score_chunk_size(),
            state.learner.get_max_prequential_batch_size("prediction") or sys.maxsize,
        )
        event_count = min(remaining_count, max(sample_size, count_to_interval_end))
        if event_count <= sample_size:
            return SamplingPlan(event_count, is_sample=True)
        return SamplingPlan(event_count - sample_size)

    def sample_accuracy(self, state: ModelState, staged: StagedChange) -> None:
        """Score each staged event just before its own update, and add the result to `jaccard`."""
        start_time = time.monotonic()
        accumulator = MetricAccumulator(
            EvaluationOptions(rule=Cutoff(Cutoff.value * state.settings.lambda_), precision_at=(), named_intruders=0)
        )
        scored = score_prequentially(state, staged, "prediction")
        accumulator.add_scores(scored, staged.events.outcomes, [])
        evaluation = accumulator.build_evaluation(scored.scorer, state.revision)
        # The first sample may load or compile kernels, so its duration does not predict that of later ones.
        if self.jaccard is not None:
            credit_start_time = max(self._next_sample_time, start_time - _MAX_CREDIT_SECONDS / _TIME_FRACTION)
            self._next_sample_time = credit_start_time + (time.monotonic() - start_time) / _TIME_FRACTION
        self._update_mean(evaluation.jaccard, evaluation.events)

    def _update_mean(self, jaccard: float, event_count: int) -> None:
        """Add a sample. Its weight is at least the fraction of all learned events that followed the previous one."""
        sample_end = self.learned_count + event_count
        self._sampled_event_count = min(_WINDOW_EVENTS, self._sampled_event_count + event_count)
        weight = max(event_count / self._sampled_event_count, 1 - self._last_sample_end / sample_end)
        self._last_sample_end = sample_end
        mean = self.jaccard or 0.0
        self.jaccard = mean + (jaccard - mean) * weight
