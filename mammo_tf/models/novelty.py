"""Novelty detection: flags images outside the training distribution."""

import functools
import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mammo_tf.framework import tf
from mammo_tf.transforms.morphology import average_masked, blur_batch

_SCALE_COUNT = 5
_RIM_PIXELS = 16
_FALSE_ALARM_RATE = 0.01
_MIN_VARIANCE = 1e-5


def compute_appearance_features(images: tf.Tensor) -> tf.Tensor:
    """Return [N, 8]: the grey mean and standard deviation, skin brightness, and detail at five scales.

    These features distinguish film from digital images, and vendors. They are insensitive to lesions.
    """
    compute_mean = functools.partial(average_masked, aggregate=lambda x: tf.reduce_sum(x, (1, 2, 3)))
    tissue = tf.cast(images > 0, tf.float32)
    background = tf.nn.max_pool2d(1 - tissue, 4, 4, "SAME")
    near_background = tf.nn.max_pool2d(background, _RIM_PIXELS // 2 + 1, 1, "SAME")
    interior = tissue * (1 - tf.image.resize(near_background, tf.shape(images)[1:3], "nearest"))
    grey_mean = compute_mean(images, interior)
    grey_std = tf.sqrt(compute_mean(tf.square(images - grey_mean[:, None, None, None]), interior))
    features = [grey_mean, grey_std, compute_mean(images, tissue - interior)]
    for _ in range(_SCALE_COUNT):
        detail = tf.abs(images - blur_batch(images, 3))
        features.append(2 * tf.math.log(compute_mean(tf.sqrt(detail), interior) + 1e-3))
        images, interior = (tf.nn.avg_pool2d(x, 2, 2, "SAME") for x in (images, interior))
    return tf.stack(features, 1)


def _fit_gaussian(features: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    covariance = np.cov(features.T, bias=True) + _MIN_VARIANCE * np.eye(features.shape[1])
    return features.mean(axis=0), np.linalg.inv(covariance)


@dataclass(frozen=True)
class NoveltyDetector:
    """Flags images whose appearance features have a Mahalanobis distance above `limit`."""

    mean: NDArray[Any]
    precision: NDArray[Any]
    limit: float

    @classmethod
    def fit(cls, features: NDArray[Any], patients: NDArray[Any]) -> Self:
        """Fit to `features`, with `limit` at a leave-one-patient-out false alarm rate of 1%."""
        features, distances = features.astype(np.float64), []
        for patient in np.unique(patients):
            mean, precision = _fit_gaussian(features[patients != patient])
            offsets = features[patients == patient] - mean
            distances += np.sum(offsets @ precision * offsets, 1).tolist()
        rank = min(math.ceil((1 - _FALSE_ALARM_RATE) * (len(features) + 1)), len(features))
        return cls(*_fit_gaussian(features), sorted(distances)[rank - 1])

    def __call__(self, images: tf.Tensor) -> tf.Tensor:
        """Return [N]: whether each of `images` is outside the training distribution."""
        offsets = tf.cast(compute_appearance_features(images), tf.float64) - self.mean
        return tf.reduce_sum(offsets @ self.precision * offsets, 1) > self.limit
