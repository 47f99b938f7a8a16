"""Validating the arguments of requests, and converting them to the server's types.

All functions raise InvalidInputError for an invalid argument.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

from lexome_protos import rules
from lexome_protos.errors import InvalidInputError
from lexome_protos.limits import (
    MAX_ABSOLUTE_VALUE,
    MAX_CURVE_COUNT,
    MAX_ID_LENGTH,
    MAX_PRUNED_WEIGHT_COUNT,
    MAX_RANK_COUNT,
)
from lexome_protos.results import DEFAULT_MEASURE_SCORE_TYPES
from lexome_protos.rules import ScoreType, ThresholdRule
from lexome_protos.settings import Settings
from lexome_protos.v1 import lexome_pb2 as pb
from lexome_server.analysis.evaluation import EvaluationOptions
from lexome_server.analysis.observers import (
    EvaluationObserver,
    LearningCurveObserver,
    LearningCurveOptions,
    MeasureObserver,
    Observer,
)
from lexome_server.model.producer_table import IdempotencyKey
from lexome_server.rpc.batch_decoding import decode_batch
from lexome_server.rpc.batch_splitting import MAX_PART_LABELS, count_labels
from lexome_server.rpc.request_scanning import PAYLOAD_FIELDS
from lexome_server.solver.input_builder import SolverOptions

_MAX_PRECISION_COUNT = 100
_MAX_CURVE_INTERVAL = 2**62


class _ModelRequest(Protocol):
    """A request message that names a model."""

    model: str

    def ListFields(self) -> Sequence[tuple[Any, Any]]: ...


RequestT = TypeVar("RequestT", bound=_ModelRequest)


def peek_first_request(requests: Iterator[RequestT]) -> tuple[RequestT, Iterator[RequestT]]:
    """Return a copy of a stream's first request without its payload, and an iterator over all its requests.

    The iterator keeps no reference to a request that it has yielded. It rejects a request that names another model.
    """
    first_request = next(requests, None)
    if first_request is None:
        raise InvalidInputError("the stream has no request, so it names no model")
    # A parsed message frees its memory only as a whole, so the arguments are copied.
    arguments = {field.name: value for field, value in first_request.ListFields() if field.name not in PAYLOAD_FIELDS}
    header = type(first_request)(**arguments)
    return header, _iter_requests([first_request], requests, header.model)


def _iter_requests(pending: list[RequestT], later_requests: Iterator[RequestT], model_name: str) -> Iterator[RequestT]:
    yield pending.pop()  # a parameter or a loop variable would keep the request alive
    yield from map(partial(_check_model_name, model_name), later_requests)


def _check_model_name(model_name: str, request: RequestT) -> RequestT:
    if request.model not in ("", model_name):
        raise InvalidInputError(f"model: a stream cannot change from {model_name!r} to {request.model[:80]!r}")
    return request


def parse_request_id(message: pb.RequestId, source: pb.Source | None = None) -> IdempotencyKey:
    source_name = source.name if source else ""
    fingerprint = source.fingerprint if source else ""
    if max(len(message.producer), len(source_name), len(fingerprint)) > MAX_ID_LENGTH:
        raise InvalidInputError(f"id and source: each string must have at most {MAX_ID_LENGTH} characters")
    return IdempotencyKey(message.producer, message.number, source_name, fingerprint)


def parse_query_options(request: pb.ClassifyRequest | pb.ClassifyManyRequest) -> tuple[ScoreType, ThresholdRule]:
    return rules.score_type_from_message(request.scores), rules.from_message(request.rule)


def parse_optional_labels(message: Any, field_name: str) -> list[str] | None:
    """Return the labels of the `Labels` field `field_name`, or None if the field is absent."""
    return list(getattr(message, field_name).labels) if message.HasField(field_name) else None


def parse_score_types(
    enum_values: Iterable[pb.Scores.ValueType], default: Sequence[ScoreType] = DEFAULT_MEASURE_SCORE_TYPES
) -> Sequence[ScoreType]:
    """Return the distinct score types in their requested order, or `default` if there are none."""
    return list(dict.fromkeys(map(rules.score_type_from_message, enum_values))) or default


def check_range(parameter_name: str, value: int, minimum: int, maximum: int) -> int:
    """Return `value`, which must be from `minimum` to `maximum` inclusive."""
    if not minimum <= value <= maximum:
        raise InvalidInputError(f"{parameter_name} must be from {minimum:,} to {maximum:,}, got {value:,}")
    return value


def parse_evaluation_options(message: pb.Test) -> EvaluationOptions:
    defaults = EvaluationOptions()
    precision_at = sorted(set(message.precision_at)) or defaults.precision_at
    if precision_at[0] == 0 or len(precision_at) > _MAX_PRECISION_COUNT:
        raise InvalidInputError(f"precision_at must have at most {_MAX_PRECISION_COUNT} numbers, each at least 1")
    named_intruders = message.named_intruders if message.HasField("named_intruders") else defaults.named_intruders
    return EvaluationOptions(
        score_types=parse_score_types(message.scores, defaults.score_types),
        rule=rules.from_message(message.rule),
        precision_at=precision_at,
        per_event=message.per_event,
        named_intruders=check_range("named_intruders", named_intruders, 0, MAX_RANK_COUNT),
    )


def create_observer(request: pb.ObserveRequest, settings: Settings) -> Observer:
    """Return the observer that `request` selects. The model's `settings` decode the inputs of learning curves."""
    match request.WhichOneof("observer"):
        case "test":
            return EvaluationObserver(parse_evaluation_options(request.test))
        case "measures":
            return MeasureObserver(parse_score_types(request.measures.scores))
        case "watch":
            return LearningCurveObserver(_parse_learning_curve_options(request.watch, settings))
    raise InvalidInputError("specify one of test, measures and watch")


def _parse_learning_curve_options(message: pb.Watch, settings: Settings) -> LearningCurveOptions:
    if count_labels(message.inputs, settings).sum() > MAX_PART_LABELS:
        raise InvalidInputError(f"watch: the inputs must have at most about {MAX_PART_LABELS:,} cues in total")
    inputs, error = decode_batch(message.inputs, settings, event_offset=0, item_name="input")
    if error is not None:
        raise error
    options = LearningCurveOptions(
        inputs=inputs.cues,
        cues=message.cues[:],
        outcomes=message.outcomes[:],
        interval=check_range("every", message.every, 1, _MAX_CURVE_INTERVAL),
        score_types=parse_score_types(message.scores),
    )
    if not options.curve_count:
        raise InvalidInputError("specify the outcomes to watch, and inputs or cues")
    check_range("the number of curves", options.curve_count, 1, MAX_CURVE_COUNT)
    return options


def parse_pruning_limit(request: pb.PruneRequest) -> tuple[float, int | None]:
    """Return the arguments `threshold` and `keep` of `prune_weights`."""
    match request.WhichOneof("limit"):
        case "keep":
            return 0, check_range("keep", request.keep, 0, MAX_PRUNED_WEIGHT_COUNT)
        case "threshold" if 0 <= request.threshold <= MAX_ABSOLUTE_VALUE:
            return request.threshold, None
    raise InvalidInputError(f"specify keep, or a threshold from 0 to {MAX_ABSOLUTE_VALUE:g}")


def parse_solver_options(request: pb.SolveRequest) -> SolverOptions:
    cutoff = request.cutoff if request.HasField("cutoff") else None
    if cutoff is not None and not 0 < cutoff < 1:
        raise InvalidInputError(f"cutoff must be a fraction of the largest eigenvalue in (0, 1), got {cutoff}")
    if not 0 <= request.ridge < math.inf:
        raise InvalidInputError(f"ridge must be a finite number of at least 0, got {request.ridge}")
    return SolverOptions(
        from_counts=request.from_counts, equilibrium=request.equilibrium, cutoff=cutoff, ridge=request.ridge
    )
