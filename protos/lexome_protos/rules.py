"""Threshold rules and score types, and their conversion to and from messages.

Users' pickled estimators refer to the rule classes by this module's name, which therefore must not change.
"""

import math
from dataclasses import dataclass
from typing import Literal

from lexome_protos.errors import InvalidInputError
from lexome_protos.limits import MAX_SAMPLE_COUNT
from lexome_protos.v1 import lexome_pb2 as pb


@dataclass(frozen=True)
class Cutoff:
    """A threshold rule that accepts the outcomes whose score exceeds a fixed value.

    Attributes:
        value: The score that an outcome must exceed.
    """

    value: float = 0.4


@dataclass(frozen=True)
class Top:
    """A threshold rule that accepts a fixed number of outcomes, those with the highest scores.

    Attributes:
        k: The number of outcomes, at least 1.
    """

    k: int = 5


@dataclass(frozen=True)
class Gap:
    """A threshold rule that accepts the outcomes above the largest ratio between adjacent sorted scores."""


@dataclass(frozen=True)
class ExpectedRank:
    """A threshold rule that compares the sorted scores with the mean sorted scores of random inputs.

    The random inputs have as many cues as the real input. The rule accepts the best r outcomes, where r maximises the
    summed difference from the mean scores. With `uniform`, `literal` and 10,000 samples, it is the paper's rule.

    Attributes:
        samples: The number of random inputs, from 2 to 100,000.
        seed: The seed for sampling them.
        uniform: Whether to sample cues uniformly, instead of by how often they were learned.
        literal: Whether to accept every rank that exceeds its mean. That is most of a large model's outcomes.
    """

    samples: int = 200
    seed: int = 0
    uniform: bool = False
    literal: bool = False


ScoreType = Literal["activation", "prediction", "solved"]
ThresholdRule = Cutoff | Top | Gap | ExpectedRank

DEFAULT_RULE = Cutoff()

_ENUM_VALUES_BY_SCORE_TYPE: dict[ScoreType, pb.Scores.ValueType] = {
    "activation": pb.ACTIVATION,
    "prediction": pb.PREDICTION,
    "solved": pb.SOLVED,
}


def to_message(rule: ThresholdRule) -> pb.Rule:
    """Convert `rule` to a message. Raises InvalidInputError if it is not a rule, or an attribute has the wrong type."""
    try:
        match rule:
            case Cutoff(value) if value is not None:
                return pb.Rule(cutoff=value)
            case Top(k) if k is not None:
                return pb.Rule(top=k)
            case Gap():
                return pb.Rule(gap=pb.Gap())
            case ExpectedRank(samples, seed, uniform, literal):
                expected_rank = pb.ExpectedRank(samples=samples, seed=seed, uniform=uniform, literal=literal)
                return pb.Rule(expected_rank=expected_rank)
    except (TypeError, ValueError) as error:
        raise InvalidInputError(f"rule cannot be {rule!r}: {error}") from None
    raise InvalidInputError(f"rule must be Cutoff(x), Top(k), Gap() or ExpectedRank(), got {rule!r}")


def from_message(message: pb.Rule) -> ThresholdRule:
    """Return the rule in `message`, or DEFAULT_RULE if it is empty. Raises InvalidInputError for an invalid rule."""
    match message.WhichOneof("rule"):
        case "cutoff":
            if math.isnan(message.cutoff):
                raise InvalidInputError("rule: the cutoff must be a number, got nan")
            return Cutoff(message.cutoff)
        case "top":
            if message.top == 0:
                raise InvalidInputError("rule: top must be at least 1, got 0")
            return Top(message.top)
        case "gap":
            return Gap()
        case "expected_rank":
            return expected_rank_from_message(message.expected_rank)
    return DEFAULT_RULE


def expected_rank_from_message(message: pb.ExpectedRank) -> ExpectedRank:
    """Return the rule in `message`. Raises InvalidInputError if `samples` is out of range."""
    sample_count = message.samples if message.HasField("samples") else ExpectedRank.samples
    if not 2 <= sample_count <= MAX_SAMPLE_COUNT:
        raise InvalidInputError(f"rule: samples must be from 2 to {MAX_SAMPLE_COUNT:,}, got {sample_count:,}")
    return ExpectedRank(samples=sample_count, seed=message.seed, uniform=message.uniform, literal=message.literal)


def score_type_to_message(score_type: ScoreType) -> pb.Scores.ValueType:
    """Return the enum value for `score_type`. Raises InvalidInputError if it is unknown."""
    score_types = list(_ENUM_VALUES_BY_SCORE_TYPE)  # a list also accepts an unhashable argument
    if score_type not in score_types:
        raise InvalidInputError(f"scores must be {' or '.join(map(repr, score_types))}, got {score_type!r}")
    return _ENUM_VALUES_BY_SCORE_TYPE[score_type]


def score_type_from_message(enum_value: pb.Scores.ValueType) -> ScoreType:
    """Return the score type for `enum_value`; 0 means "prediction". Raises InvalidInputError if it is unknown."""
    for score_type, known_value in _ENUM_VALUES_BY_SCORE_TYPE.items():
        if known_value == (enum_value or pb.PREDICTION):
            return score_type
    raise InvalidInputError(f"scores must be a value of the enum Scores, got {enum_value}")
