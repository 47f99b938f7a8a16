"""River classifiers. This module requires the extra `river`."""

import math
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal

from river import base

import lexome
from lexome.estimators.learner import INTERCEPT_LABEL, Learner, LearningRate
from lexome.estimators.model_manager import ServerSpec
from lexome_protos.errors import InvalidInputError
from lexome_protos.rules import DEFAULT_RULE, ThresholdRule

Features = str | Mapping[Any, Any]


class _BaseClassifier:
    """The parameters, the encoding of features, and the model calls that both classifiers share."""

    def __init__(
        self,
        eta: LearningRate = "auto",
        eta_d: float = 0.001,
        option: int = 2,
        dtype: str = "float64",
        scores: Literal["prediction", "activation"] = "prediction",
        fit_intercept: bool = True,
        server: ServerSpec = None,
    ) -> None:
        self.eta = eta
        self.eta_d = eta_d
        self.option = option
        self.dtype = dtype
        self.scores = scores
        self.fit_intercept = fit_intercept
        self.server = server
        self._learner = Learner(server)  # users' pickles contain this attribute, so it cannot be renamed

    @property
    def model(self) -> lexome.Model:
        """The model. It is created on first use, and deleted when the classifier is garbage-collected."""
        return self._learner.scratch.get_or_create_model()

    @property
    def _mutable_attributes(self) -> set[str]:
        return {"eta", "eta_d", "option", "scores"}

    def score_one(self, x: Features) -> dict[Any, float]:
        """Compute the raw scores of one example.

        Args:
            x: A text, or a dict of features.

        Returns:
            The score of every class or label that has occurred so far.

        Raises:
            InvalidInputError: `x` or one of its values has an unsupported type, or a number is not finite.
        """
        return self._classify_example(x, lexome.Top(len(self._learner.outcomes)), rejected_value=0.0)

    def _learn_example(self, x: Features, present_classes: Iterable[Hashable]) -> None:
        cues = self._encode_features(x, add_new_features=True)
        # A text has at most as many trigrams as characters.
        max_squared_norm = len(cues) if isinstance(cues, str) else sum(value * value for value in cues.values())
        event = (cues, self._learner.outcomes.add_keys(present_classes))
        self._learner.learn_events(
            [event], max_squared_norm, self.eta, eta_d=self.eta_d, option=self.option, dtype=self.dtype
        )

    def _classify_example(self, x: Features, rule: ThresholdRule, rejected_value: Any) -> dict[Any, Any]:
        """Map every known class to its score if `rule` accepts it, and otherwise to `rejected_value`."""
        cues = self._encode_features(x, add_new_features=False)
        labels_by_class = self._learner.outcomes
        if not labels_by_class:
            return {}
        accepted_scores = self.model.classify(cues, scores=self.scores, rule=rule).outcomes
        return {class_key: accepted_scores.get(label, rejected_value) for class_key, label in labels_by_class.items()}

    def _encode_features(self, x: Features, add_new_features: bool) -> str | dict[str, float]:
        """Return a text unchanged, or the cues of a dict. Unknown features are omitted without `add_new_features`."""
        if isinstance(x, str):
            return x
        if not isinstance(x, Mapping):
            raise InvalidInputError(f"x must be a dict of features, or a text, got {x!r:.80}")
        labels_by_feature = self._learner.cues
        cues = {INTERCEPT_LABEL: 1.0} if self.fit_intercept else {}
        for feature, value in x.items():
            if isinstance(value, str):
                feature_key = f"{feature}={value}"
                cue_value = 1.0
            else:
                feature_key = feature
                cue_value = _parse_feature_value(feature, value)
            if cue_value and (add_new_features or feature_key in labels_by_feature):
                cues[labels_by_feature[feature_key]] = cue_value
        return cues


def _parse_feature_value(feature: Hashable, value: Any) -> float:
    """Convert `value` to a finite float, and None to 0."""
    with suppress(TypeError, ValueError, OverflowError):
        cue_value = 0.0 if value is None else float(value)
        if math.isfinite(cue_value):
            return cue_value
    raise InvalidInputError(f"feature {feature!r} must be a finite number, a string or None, got {value!r:.80}")


class LexomeClassifier(_BaseClassifier, base.Classifier):  # type: ignore[misc]
    """A Rescorla-Wagner classifier with one class for each example.

    An example `x` is a text, which the model encodes as cues, or a dict of features. In a dict, a number is a cue's
    value, a string becomes the cue "feature=string", and None means that the feature is absent.

    Args:
        eta: The learning rate of W. "auto" is 0.1 divided by the largest squared norm of any example so far, so that
            W cannot diverge.
        eta_d: The learning rate of D. With 0, only W is learned.
        option: The paper's option for learning D: 2 or 3.
        dtype: The type of the weights: "float32" or "float64".
        scores: The score type that determines the results: "prediction" or "activation".
        fit_intercept: Whether every dict of features also has the constant cue "(intercept)".
        server: An address, a function that returns a `lexome.Client`, or None for an embedded server.

    Raises:
        InvalidInputError: `server` has an unsupported type.
    """

    @property
    def _multiclass(self) -> bool:
        return True

    def learn_one(self, x: Features, y: Hashable) -> None:
        """Learn one example, and wait until the server has synced it to disk.

        Args:
            x: A text, or a dict of features.
            y: The class: any hashable value except None.

        Raises:
            InvalidInputError: `x`, `y` or a parameter is invalid.
            DivergenceError: A numeric `eta` is too high for the example.
        """
        if y is None or not isinstance(y, Hashable):
            raise InvalidInputError(f"y must be one class, got {y!r:.80}; for several, use LexomeMultiLabelClassifier")
        self._learn_example(x, [y])

    def predict_one(self, x: Features) -> Any:
        """Predict the class of one example.

        Args:
            x: A text, or a dict of features.

        Returns:
            The class with the highest score, or None if no class is known yet.

        Raises:
            InvalidInputError: `x` is invalid.
        """
        scores = self.score_one(x)
        return max(scores, key=scores.__getitem__, default=None)

    def predict_proba_one(self, x: Features) -> dict[Any, float]:
        """Normalize the scores of one example to a sum of 1. The results are not calibrated probabilities.

        Args:
            x: A text, or a dict of features.

        Returns:
            Each class's fraction of the sum of the positive scores, or equal values if no score is positive.

        Raises:
            InvalidInputError: `x` is invalid.
        """
        scores = {class_key: max(score, 0) for class_key, score in self.score_one(x).items()}
        score_sum = sum(scores.values())
        return {class_key: score / score_sum if score_sum else 1 / len(scores) for class_key, score in scores.items()}


class LexomeMultiLabelClassifier(_BaseClassifier, base.MultiLabelClassifier):  # type: ignore[misc]
    """A Rescorla-Wagner classifier with any number of labels for each example. `x` is as in `LexomeClassifier`.

    Args:
        eta: As in `LexomeClassifier`.
        eta_d: As in `LexomeClassifier`.
        option: As in `LexomeClassifier`.
        dtype: As in `LexomeClassifier`.
        scores: As in `LexomeClassifier`.
        fit_intercept: As in `LexomeClassifier`.
        server: As in `LexomeClassifier`.
        rule: The threshold rule that selects the predicted labels. None means `lexome.Cutoff(0.4)`.

    Raises:
        InvalidInputError: `server` has an unsupported type.
    """

    def __init__(
        self,
        eta: LearningRate = "auto",
        eta_d: float = 0.001,
        option: int = 2,
        dtype: str = "float64",
        scores: Literal["prediction", "activation"] = "prediction",
        fit_intercept: bool = True,
        server: ServerSpec = None,
        rule: ThresholdRule | None = None,
    ) -> None:
        super().__init__(
            eta=eta, eta_d=eta_d, option=option, dtype=dtype, scores=scores, fit_intercept=fit_intercept, server=server
        )
        self.rule = rule

    def learn_one(self, x: Features, y: Mapping[Any, bool]) -> None:
        """Learn one example, and wait until the server has synced it to disk.

        Args:
            x: A text, or a dict of features.
            y: Whether each label is present. A label that is not a key is absent.

        Raises:
            InvalidInputError: `x`, `y` or a parameter is invalid.
            DivergenceError: A numeric `eta` is too high for the example.
        """
        if not isinstance(y, Mapping) or any(is_present not in (True, False) for is_present in y.values()):
            raise InvalidInputError(f"y must be a dict of labels to True or False, got {y!r:.80}")
        self._learn_example(x, [label for label, is_present in y.items() if is_present])
        self._learner.outcomes.add_keys(y)  # later predictions also include the labels that were absent

    def predict_one(self, x: Features) -> dict[Any, bool]:
        """Predict the labels of one example.

        Args:
            x: A text, or a dict of features.

        Returns:
            For every label that has occurred so far, whether `rule` accepts it.

        Raises:
            InvalidInputError: `x` or `rule` is invalid.
        """
        scores = self._classify_example(x, DEFAULT_RULE if self.rule is None else self.rule, rejected_value=None)
        return {label: score is not None for label, score in scores.items()}

    def predict_proba_one(self, x: Features) -> dict[Any, dict[bool, float]]:
        """Clip the scores of one example to the range 0 to 1. The results are not calibrated probabilities.

        Args:
            x: A text, or a dict of features.

        Returns:
            For every label that has occurred so far, the dict `{False: 1 - score, True: score}`.

        Raises:
            InvalidInputError: `x` is invalid.
        """
        clipped_scores = {label: min(max(score, 0.0), 1.0) for label, score in self.score_one(x).items()}
        return {label: {False: 1 - score, True: score} for label, score in clipped_scores.items()}
