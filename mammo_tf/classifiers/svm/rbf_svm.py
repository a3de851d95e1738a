"""An RBF support vector machine: fitted by scikit-learn, applied in TensorFlow."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn import config_context
from sklearn.svm import SVC

from mammo_tf.arrays import Floats
from mammo_tf.cohort.cases import Indices
from mammo_tf.evaluation.softmax_fit import fit_softmax
from mammo_tf.framework import tf
from mammo_tf.models.linear import LinearClassifier
from mammo_tf.models.scaling import Scaler

_MIN_SLOPE = 0.05


def fit_dual_coefficients(
    kernel: Floats, targets: Indices, class_count: int, cost: float
) -> tuple[Floats, Floats]:
    """Fit to `kernel` and return dual coefficients and offsets; one-versus-rest above two classes."""
    positive_classes = [1] if class_count == 2 else range(class_count)
    weights, offsets = np.zeros((len(targets), len(positive_classes))), np.zeros(len(positive_classes))
    for column, k in enumerate(positive_classes):
        # On a few hundred images, scikit-learn's validation and class weighting take longer than the fit.
        labels = (targets == k).astype(np.intp)
        class_weights = dict(enumerate(len(labels) / (2 * np.bincount(labels))))
        with config_context(assume_finite=True, skip_parameter_validation=True):
            svc = SVC(C=cost, kernel="precomputed", class_weight=class_weights).fit(kernel, labels)
        weights[svc.support_, column], offsets[column] = svc.dual_coef_[0], svc.intercept_[0]
    return weights, offsets


def fit_platt_scaling(margins: Floats, targets: Indices) -> LinearClassifier:
    """Fit Platt scaling to `margins`. The slope is positive, so that noise cannot invert the ranking."""
    class_count = max(margins.shape[1], 2)
    projection = np.eye(class_count)[-margins.shape[1] :]
    one_hot = np.eye(class_count)[targets]
    smoothing = 1 / (one_hot.sum(axis=0)[targets, None] + 2)
    soft_targets = one_hot * (1 - smoothing) + (1 - one_hot) * smoothing / (class_count - 1)

    [slope], offsets = fit_softmax((margins @ projection)[:, None], soft_targets, min_weight=_MIN_SLOPE)
    return LinearClassifier(slope * projection, offsets)


@dataclass(frozen=True)
class Svm:
    """A fitted RBF support vector machine with calibrated probabilities."""

    scaler: Scaler
    support_vectors: Floats
    """Scaled features of training images."""
    gamma: float
    cost: float
    dual_coefficients: Floats
    intercepts: Floats
    calibration: LinearClassifier

    def compute_margins(self, features: tf.Tensor | NDArray[Any]) -> tf.Tensor:
        """Evaluate the decision function: one column for two classes, otherwise one per class."""
        # In float32 the difference of these large sums would be wrong in the fourth decimal.
        x = (tf.cast(features, tf.float64) - self.scaler.mean) / self.scaler.scale
        vectors = self.support_vectors
        distances = tf.reduce_sum(x * x, 1, keepdims=True) - 2 * x @ vectors.T + (vectors**2).sum(axis=1)
        return tf.exp(-self.gamma * distances) @ self.dual_coefficients + self.intercepts

    def __call__(self, features: tf.Tensor) -> tf.Tensor:
        """Return the probabilities for a batch of `features`."""
        return self.calibration(self.compute_margins(features))
