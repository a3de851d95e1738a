"""Logistic regression on features: fitted by scikit-learn, applied in TensorFlow."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from mammo_tf.cohort.cases import Indices
from mammo_tf.framework import tf
from mammo_tf.models.scaling import Scaler

C_VALUES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)


@dataclass(frozen=True)
class LinearClassifier:
    """A linear layer with a softmax, in double precision."""

    kernel: NDArray[Any]
    bias: NDArray[Any]

    def logits(self, features: tf.Tensor) -> tf.Tensor:
        """Return the logits for a batch of `features`."""
        return tf.cast(features, tf.float64) @ self.kernel.astype(np.float64) + self.bias

    def __call__(self, features: tf.Tensor) -> tf.Tensor:
        """Return the probabilities for a batch of `features`."""
        return tf.nn.softmax(self.logits(features))


def fit_regularization_path(
    features: NDArray[Any], targets: Indices, c_values: Sequence[float]
) -> Iterator[LinearClassifier]:
    """Yield a logistic regression for each C in `c_values`, each warm-started from the previous one."""
    scaler = Scaler.fit(features)
    # Several folds are in memory at once, so only this copy of the features is kept.
    features = scaler.apply(features).astype(np.float32)
    regression = LogisticRegression(max_iter=500, warm_start=True)
    for c_value in c_values:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            regression.set_params(C=c_value).fit(features, targets)
        kernel = regression.coef_.T.astype(np.float64) / scaler.scale[:, None]
        bias = regression.intercept_ - scaler.mean @ kernel
        if len(bias) == 1:  # scikit-learn keeps one logit for two classes
            kernel, bias = np.pad(kernel, ((0, 0), (1, 0))), np.pad(bias, (1, 0))
        yield LinearClassifier(kernel, bias)
