"""The CCA filter: selects the deep features with the largest canonical weights against handcrafted ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import override

from mammo_tf.arrays import Floats
from mammo_tf.framework import keras, tf
from mammo_tf.models.scaling import Scaler


@keras.saving.register_keras_serializable("mammo_tf")
class FeatureFilter(keras.layers.Layer):
    """A Keras layer that selects the features at the indices `kept`."""

    def __init__(self, kept: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.kept = tuple(kept)

    @override
    def call(self, features: tf.Tensor) -> tf.Tensor:
        return tf.gather(features, self.kept, axis=-1)

    @override
    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "kept": self.kept}


def compute_canonical_weights(deep: NDArray[Any], handcrafted: NDArray[Any], ridge: float) -> Floats:
    """Return the standardised, unit-length weights of `deep` in its first canonical pair with `handcrafted`.

    With more features than samples, unregularized CCA always finds a perfect correlation. So `ridge`, as a
    fraction of each view's total variance, is added to the variance of every feature.
    """
    x, y = (tf.constant(Scaler.fit(view).apply(view) / np.sqrt(len(view))) for view in (deep, handcrafted))

    def factorize_matrix(gram: tf.Tensor) -> tf.Tensor:
        return tf.linalg.cholesky(gram + ridge * tf.eye(len(gram), dtype=tf.float64))

    covariance = tf.matmul(x, y, transpose_a=True)
    # Ridge regression of y on x, in the dual or primal form, whichever has the smaller Gram matrix.
    if len(deep) < deep.shape[1]:
        dual = tf.linalg.cholesky_solve(factorize_matrix(tf.matmul(x, x, transpose_b=True)), y)
        regression = tf.matmul(x, dual, transpose_a=True)
    else:
        regression = tf.linalg.cholesky_solve(factorize_matrix(tf.matmul(x, x, transpose_a=True)), covariance)
    whitening = factorize_matrix(tf.matmul(y, y, transpose_a=True))
    left, right = (tf.linalg.triangular_solve(whitening, tf.transpose(m)) for m in (covariance, regression))
    _, directions = tf.linalg.eigh(tf.matmul(left, right, transpose_b=True))
    return np.asarray(tf.math.l2_normalize(tf.linalg.matvec(right, directions[:, -1], transpose_a=True)))


def fit_filter(weights: Floats, fraction: float) -> FeatureFilter:
    """Return a filter that keeps the `fraction` of features with the largest absolute `weights`."""
    feature_count = max(round(fraction * len(weights)), 1)
    return FeatureFilter(sorted(np.argsort(-np.abs(weights), kind="stable")[:feature_count].tolist()))
