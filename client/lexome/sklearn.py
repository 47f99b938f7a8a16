"""A scikit-learn classifier. This module requires the extra `sklearn`."""

from collections.abc import Callable, Iterable
from itertools import chain
from numbers import Integral, Real
from typing import Any, Literal, Self

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state, check_scalar
from sklearn.utils.multiclass import check_classification_targets, type_of_target, unique_labels
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

import lexome
from lexome.estimators.learner import INTERCEPT_LABEL, Learner, LearningRate
from lexome.estimators.model_manager import ServerSpec
from lexome.io.formats.dataframe import copy_to_canonical_csr
from lexome.packing import Labels

_INPUT_VALIDATION_KEYWORDS = {"accept_sparse": "csr", "dtype": np.float64}


class LexomeClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A Rescorla-Wagner classifier. Each row is an event, whose features are cues and whose classes are outcomes.

    Args:
        eta: The learning rate of W. "auto" is 0.1 divided by the largest squared norm of any row so far, so that W
            cannot diverge.
        eta_d: The learning rate of D. With 0, only W is learned.
        option: The paper's option for learning D: 2 or 3.
        dtype: The type of the weights: "float32" or "float64".
        scores: The score type that determines the results: "prediction" or "activation".
        cutoff: For an indicator matrix y, the score above which a label is predicted.
        fit_intercept: Whether every row also has the constant cue "(intercept)".
        epochs: The number of passes that `fit` makes over the rows.
        shuffle: Whether each pass of `fit` has a random order.
        random_state: The seed or generator of that order.
        server: An address, a function that returns a `lexome.Client`, or None for an embedded server.

    Attributes:
        classes_: The sorted classes, of shape (class_count,). For an indicator matrix y, they are its column indices.
        n_features_in_: The number of columns of X.
        feature_names_in_: The column names of X, which are the cues, if it was a DataFrame.
    """

    # Users' pickles contain these attributes, so they cannot be renamed.
    classes_: NDArray[Any]
    _learner: Learner
    _multilabel: bool  # whether y is an indicator matrix
    _indicator: np.dtype[Any]  # the dtype of that matrix

    def __init__(
        self,
        *,
        eta: LearningRate = "auto",
        eta_d: float = 0.001,
        option: int = 2,
        dtype: str = "float64",
        scores: Literal["prediction", "activation"] = "prediction",
        cutoff: float = 0.4,
        fit_intercept: bool = True,
        epochs: int = 10,
        shuffle: bool = True,
        random_state: int | np.random.RandomState | None = 0,
        server: ServerSpec = None,
    ) -> None:
        self.eta = eta
        self.eta_d = eta_d
        self.option = option
        self.dtype = dtype
        self.scores = scores
        self.cutoff = cutoff
        self.fit_intercept = fit_intercept
        self.epochs = epochs
        self.shuffle = shuffle
        self.random_state = random_state
        self.server = server

    @property
    def model_(self) -> lexome.Model:
        """The fitted model. It is deleted by the next `fit`, and when the estimator is garbage-collected."""
        check_is_fitted(self)
        return self._learner.scratch.get_or_create_model()

    def fit(self, X: Any, y: Any) -> Self:
        """Train a new model, in `epochs` passes over the rows.

        Args:
            X: A dense or sparse matrix, or a DataFrame, of shape (row_count, feature_count).
            y: The classes, of shape (row_count,), or an indicator matrix of shape (row_count, class_count).

        Returns:
            The estimator itself. After an error, it is not fitted.

        Raises:
            ValueError: X, y or a parameter is invalid.
            InvalidInputError: The server rejects a setting or a row.
            DivergenceError: A numeric `eta` is too high for the rows.
        """
        if self.__sklearn_is_fitted__():
            del self._learner
        epoch_count = check_scalar(self.epochs, "epochs", Integral, min_val=1)
        random_state = check_random_state(self.random_state)
        X, y = self._validate_training_data(X, y, is_first_call=True)
        create_row_order = random_state.permutation if self.shuffle else range
        row_indices = chain.from_iterable(create_row_order(X.shape[0]) for _ in range(epoch_count))
        self._learn_rows(X, y, row_indices)
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Continue training, in one pass over the rows in their order.

        Args:
            X: A dense or sparse matrix, or a DataFrame, of shape (row_count, feature_count).
            y: As in `fit`, and of the same form as in earlier calls. Any call may introduce new classes, or
                additional columns of an indicator matrix.
            classes: Classes to include in `classes_`, even if y does not have them.

        Returns:
            The estimator itself.

        Raises:
            ValueError: X, y or a parameter is invalid, or X or y is incompatible with earlier calls.
            InvalidInputError: The server rejects a setting or a row. An already fitted model keeps the rows before it.
            DivergenceError: A numeric `eta` is too high for the rows.
        """
        X, y = self._validate_training_data(X, y, is_first_call=not self.__sklearn_is_fitted__())
        self._learn_rows(X, y, range(X.shape[0]), declared_classes=classes)
        return self

    def decision_function(self, X: Any) -> NDArray[np.float64]:
        """Compute the scores of the classes.

        Args:
            X: A dense or sparse matrix, or a DataFrame, of shape (row_count, feature_count).

        Returns:
            The scores, of shape (row_count, class_count). For an indicator matrix y, `cutoff` is subtracted from
            them. For two classes, the result is the second score minus the first, of shape (row_count,). In both
            of these cases, a positive value means that the class is predicted.

        Raises:
            ValueError: The estimator is not fitted, or the features of X differ from those in training.
        """
        scores = self._compute_scores(X)
        if self._multilabel:
            return scores - self.cutoff
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Any) -> NDArray[Any]:
        """Predict the classes of the rows.

        Args:
            X: A dense or sparse matrix, or a DataFrame, of shape (row_count, feature_count).

        Returns:
            The class with the highest score for each row, of shape (row_count,). For an indicator matrix y, the
            result is a dense indicator matrix of shape (row_count, class_count).

        Raises:
            ValueError: The estimator is not fitted, or the features of X differ from those in training.
        """
        scores = self._compute_scores(X)
        if self._multilabel:
            return (scores > self.cutoff).astype(self._indicator)
        return np.asarray(self.classes_[scores.argmax(axis=1)])

    def _validate_training_data(self, X: Any, y: Any, is_first_call: bool) -> tuple[Any, Any]:
        """Return X as a CSR matrix, and y as a CSR indicator matrix or a one-dimensional array."""
        if self.scores not in ("prediction", "activation"):
            raise ValueError(f"scores must be 'prediction' or 'activation', got {self.scores!r}")
        if np.isnan(check_scalar(self.cutoff, "cutoff", Real)):
            raise ValueError("cutoff must be a number, got nan")
        X, y = validate_data(self, X, y, reset=is_first_call, multi_output=True, **_INPUT_VALIDATION_KEYWORDS)
        check_classification_targets(y)
        is_multilabel = type_of_target(y) == "multilabel-indicator"
        if is_multilabel:
            y = copy_to_canonical_csr(y)
            if not (y.data == 1).all():
                raise ValueError("a multi-label y must be an indicator matrix, of 0 and 1")
        else:
            y = column_or_1d(copy_to_canonical_csr(y).toarray() if scipy.sparse.issparse(y) else y, warn=True)
        if not is_first_call:
            if is_multilabel != self._multilabel:
                raise ValueError(f"y must be {'an indicator matrix' if self._multilabel else 'one column'}, as before")
            if is_multilabel and y.shape[1] < len(self.classes_):
                raise ValueError(f"y has {y.shape[1]} columns, but had {len(self.classes_)} before")
        return copy_to_canonical_csr(X), y

    def _learn_rows(self, X: Any, y: Any, row_indices: Iterable[int], declared_classes: Any = None) -> None:
        """Learn the rows `row_indices` of the validated X and y, with a new model unless the estimator is fitted."""
        is_fitted = self.__sklearn_is_fitted__()
        learner = self._learner if is_fitted else Learner(self.server)
        self._multilabel = y.ndim == 2
        # `classes_` is updated first, because the model keeps the rows before a rejected one.
        if self._multilabel:
            self._indicator = y.dtype
            self.classes_ = np.arange(y.shape[1])
            class_indices_by_row = np.split(y.indices, y.indptr[1:-1])
        else:
            class_arrays = [y]
            if declared_classes is not None:
                class_arrays.append(declared_classes)
            if is_fitted:
                class_arrays.append(self.classes_)
            self.classes_ = unique_labels(*class_arrays)
            class_indices_by_row = list(np.searchsorted(self.classes_, y)[:, None])
        outcome_labels = np.array(learner.outcomes.add_keys(self.classes_.tolist()), object)
        encode_row = self._create_row_encoder(X, learner)
        events = ((encode_row(index), outcome_labels[class_indices_by_row[index]].tolist()) for index in row_indices)
        max_squared_norm = float(X.power(2).sum(axis=1).max()) + bool(self.fit_intercept)
        learner.learn_events(events, max_squared_norm, self.eta, eta_d=self.eta_d, option=self.option, dtype=self.dtype)
        self._learner = learner

    def _create_row_encoder(self, X: Any, learner: Learner) -> Callable[[int], Labels]:
        """Return a function that maps a row index of the CSR matrix X to the row's cues."""
        # Only columns with entries get a label, because hashed features have millions of columns.
        used_columns, label_indices = np.unique(X.indices, return_inverse=True)
        if hasattr(self, "feature_names_in_"):
            feature_names = self.feature_names_in_[used_columns]
        else:
            feature_names = (f"x{column_index}" for column_index in used_columns)
        cue_labels = np.array(learner.cues.add_keys(feature_names), object)
        intercept_labels = [INTERCEPT_LABEL] if self.fit_intercept else []
        row_offsets = X.indptr.tolist()
        is_binary = (X.data == 1).all()  # a list of labels is then equivalent to a mapping, and takes half the time

        def encode_row(row_index: int) -> Labels:
            entries = slice(row_offsets[row_index], row_offsets[row_index + 1])
            labels: list[str] = cue_labels[label_indices[entries]].tolist() + intercept_labels
            # Without an intercept, zip drops its value.
            return labels if is_binary else dict(zip(labels, [*X.data[entries].tolist(), 1.0], strict=False))

        return encode_row

    def _compute_scores(self, X: Any) -> NDArray[np.float64]:
        """Return scores of shape (row_count, class_count). A class that no row has had scores 0."""
        model = self.model_
        X = copy_to_canonical_csr(validate_data(self, X, reset=False, **_INPUT_VALIDATION_KEYWORDS))
        outcome_labels = self._learner.outcomes.add_keys(self.classes_.tolist())
        column_by_label = {label: column_index for column_index, label in enumerate(outcome_labels)}
        scores = np.zeros((X.shape[0], len(outcome_labels)))
        inputs = map(self._create_row_encoder(X, self._learner), range(X.shape[0]))
        results = model.classify_many(inputs, scores=self.scores, rule=lexome.Top(len(outcome_labels)))
        for row_index, result in enumerate(results):
            scores[row_index, [column_by_label[label] for label in result.outcomes]] = list(result.outcomes.values())
        return scores

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_learner")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.classifier_tags.multi_label = True
        return tags
