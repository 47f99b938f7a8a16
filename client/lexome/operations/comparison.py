"""Test-then-train comparison of several model configurations, the candidates, on one stream of events."""

import secrets
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from lexome.comparing import Comparison
from lexome.io.event_packing import pack_events
from lexome.io.spool import spool_events
from lexome.operations.candidate_specs import CandidateSpecs, parse_candidates
from lexome.operations.learning import observe_learning
from lexome.operations.model_management import create_model, delete_model
from lexome.packing import EventLike
from lexome.progress import show_event_progress
from lexome.report_assembly import ReportAccumulator, build_dataframe
from lexome.transport.connection import Connection
from lexome_protos import rules
from lexome_protos.errors import DeadlineExceededError, DivergenceError, ExhaustedError, InvalidInputError, LexomeError
from lexome_protos.rules import ThresholdRule
from lexome_protos.v1 import lexome_pb2 as pb

if TYPE_CHECKING:
    pass

DEFAULT_KINDS = ("ndl", "delta", "backprop", "srn")
METRICS = ("rms_error", "jaccard", "precision", "recall", "precision_at_1")
DEFAULT_PLOT_METRICS = ("rms_error", "jaccard")
DEFAULT_POINT_COUNT = 60  # so that a curve fits in a terminal
_MAX_POINT_COUNT = 100_000
_FINAL_SEGMENT_DIVISOR = 10  # the `final_` metrics cover the last tenth of the events


def validate_metrics(metrics: Iterable[str]) -> list[str]:
    """Return `metrics` as a list; a string is one metric. Raise InvalidInputError if it is empty or one is unknown."""
    names = [metrics] if isinstance(metrics, str) else list(metrics)
    if not names or not set(names) <= set(METRICS):
        raise InvalidInputError(f"metrics must be among {', '.join(METRICS)}, got {', '.join(map(repr, names))}")
    return names


def compare_candidates(
    connection: Connection,
    events: Iterable[EventLike],
    candidate_specs: CandidateSpecs,
    *,
    shared_settings: Mapping[str, Any],
    rule: ThresholdRule,
    point_count: int,
    progress: bool | None,
    management_connection: Connection,
) -> Comparison:
    """Train each candidate in turn on a spooled copy of `events`. See `Client.compare`.

    `management_connection` creates and deletes the models, so it must remain usable if `connection` is cancelled.
    """
    import pandas

    if not isinstance(point_count, int) or not 1 <= point_count <= _MAX_POINT_COUNT:
        raise InvalidInputError(f"points must be an integer from 1 to {_MAX_POINT_COUNT:,}, got {point_count!r:.80}")
    options = pb.Test(
        scores=[pb.PREDICTION], rule=rules.to_message(rule), precision_at=[1], per_event=True, named_intruders=0
    )
    packed_events = pack_events(events)
    table_rows = []
    curve_rows = []
    with ExitStack() as exit_stack:
        # The models are created first, so that an invalid setting is reported before a pipe is consumed.
        model_names = exit_stack.enter_context(
            _create_temporary_models(management_connection, parse_candidates(candidate_specs), shared_settings)
        )
        with show_event_progress("Reading", events, progress) as report_progress:
            spooled_events = exit_stack.enter_context(spool_events(packed_events, report_progress))
        if not spooled_events.event_count:
            raise InvalidInputError("there are no events")
        for candidate_name, model_name in model_names.items():
            # The server deletes the fork when the call ends, so even a killed client leaves no weights behind.
            header = pb.ObserveRequest(model=model_name, test=options, on_copy=True)
            metrics = _SegmentMetricAccumulator(spooled_events.event_count, point_count)
            failure = None
            start_time = time.perf_counter()
            try:
                observe_learning(connection, header, spooled_events, metrics, progress=progress)
            except (DivergenceError, ExhaustedError, InvalidInputError) as error:
                failure = str(error)
            seconds = time.perf_counter() - start_time
            table_rows.append(
                {"kind": candidate_name, **metrics.build_summary(), "seconds": seconds, "failure": failure}
            )
            curve_rows += [{"kind": candidate_name, **point} for point in metrics.build_curve()]
    return Comparison(pandas.DataFrame(table_rows), pandas.DataFrame(curve_rows, columns=["kind", "events", *METRICS]))


@contextmanager
def _create_temporary_models(
    connection: Connection, candidates: Mapping[str, Mapping[str, Any]], shared_settings: Mapping[str, Any]
) -> Iterator[dict[str, str]]:
    """Create a model for each candidate, yield the model names by candidate name, and delete the models on exit."""
    model_names: dict[str, str] = {}
    has_timed_out = False
    try:
        for candidate_name, settings in candidates.items():
            model_names[candidate_name] = f"compare-{secrets.token_hex(8)}"
            try:
                create_model(connection, model_names[candidate_name], {**shared_settings, **settings})
            except InvalidInputError as error:
                raise InvalidInputError(f"{candidate_name}: {error}") from None
        yield model_names
    except DeadlineExceededError:
        has_timed_out = True
        raise
    finally:
        if has_timed_out:  # the caller must not wait for a second timeout
            threading.Thread(target=_delete_models, args=(connection, model_names.values()), daemon=True).start()
        else:
            _delete_models(connection, model_names.values())


def _delete_models(connection: Connection, model_names: Iterable[str]) -> None:
    for model_name in model_names:
        try:
            delete_model(connection, model_name)
        except DeadlineExceededError:
            return  # each further attempt would wait for another timeout
        except LexomeError:
            continue  # the model was never created, or the server is unavailable, which an earlier error reports


class _SegmentMetricAccumulator(ReportAccumulator):
    """Sums the per-event rows of the reports over consecutive segments of the stream, instead of storing them."""

    def __init__(self, event_count: int, point_count: int) -> None:
        import numpy as np

        super().__init__()
        self._event_count = event_count
        self._point_count = min(point_count, event_count)
        # The columns are the event count, the squared error, and the remaining metrics.
        self._segment_sums = np.zeros((self._point_count, 1 + len(METRICS)))
        self._final_sums = np.zeros(1 + len(METRICS))

    def add_report(self, report: pb.Report) -> None:
        import numpy as np

        super().add_report(report)
        if self.tables:
            rows = build_dataframe([self.tables.pop()])
            event_indices = rows["event"].to_numpy() - 1
            terms = np.c_[np.ones(len(rows)), rows["rms_error"] ** 2, rows[list(METRICS[1:])]]
            np.add.at(self._segment_sums, event_indices * self._point_count // self._event_count, terms)
            final_start_index = self._event_count * (_FINAL_SEGMENT_DIVISOR - 1) // _FINAL_SEGMENT_DIVISOR
            self._final_sums += terms[event_indices >= final_start_index].sum(axis=0)

    def build_curve(self) -> list[dict[str, float]]:
        """Return the cumulative event count and the metrics of each non-empty segment."""
        end_offsets = self._segment_sums[:, 0].cumsum()
        return [
            {"events": int(end_offset), **_compute_means(sums)}
            for end_offset, sums in zip(end_offsets, self._segment_sums, strict=True)
            if sums[0]
        ]

    def build_summary(self) -> dict[str, float]:
        """Return the event count, the overall metrics, and the final metrics, which are NaN after an early stop."""
        total_sums = self._segment_sums.sum(axis=0)
        learned_count = int(total_sums[0])
        final_means = _compute_means(self._final_sums * (learned_count == self._event_count))
        final_metrics = {f"final_{name}": mean for name, mean in final_means.items()}
        return {"events": learned_count, **_compute_means(total_sums), **final_metrics}


def _compute_means(sums: Any) -> dict[str, float]:
    """Convert one row of sums, of shape (1 + len(METRICS),), to metrics. They are NaN if its event count is 0."""
    event_count, *totals = sums.tolist()
    mean_squared_error, *other_means = (total / event_count if event_count else float("nan") for total in totals)
    return dict(zip(METRICS, [mean_squared_error**0.5, *other_means], strict=True))
