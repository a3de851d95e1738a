"""Probability recalibration on a new sample, and prediction intervals for thresholds fitted to it."""

from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import softmax
from scipy.stats import betabinom

from mammo_tf.arrays import Floats
from mammo_tf.cohort.cases import Indices
from mammo_tf.evaluation.intervals import create_estimate
from mammo_tf.evaluation.levels import ScoredSamples
from mammo_tf.evaluation.metrics import MIN_PROBABILITY
from mammo_tf.evaluation.softmax_fit import fit_softmax

_MIN_SLOPE = 0.05  # positive, to preserve the ranking of images


class TemperatureScaling(NamedTuple):
    """A slope for the log probabilities, and a bias for each class. For two classes, it is Platt scaling."""

    slope: float
    biases: tuple[float, ...]

    @classmethod
    def fit(cls, probabilities: Floats, targets: Indices) -> Self:
        """Compute the MAP estimate. A unit Gaussian prior keeps the slope finite on separable samples."""
        logits, one_hot = _compute_logs(probabilities)[:, None], np.eye(probabilities.shape[1])[targets]
        [slope], biases = fit_softmax(logits, one_hot, min_weight=_MIN_SLOPE, prior_std=1.0)
        return cls(float(slope), tuple(biases.tolist()))

    def __call__(self, probabilities: Floats) -> Floats:
        """Return the scaled `probabilities`."""
        return np.asarray(softmax(self.slope * _compute_logs(probabilities) + self.biases, axis=-1))


def _compute_logs(probabilities: Floats) -> Floats:
    return np.log(np.maximum(probabilities, MIN_PROBABILITY))


def estimate_rates(samples: ScoredSamples, threshold: float) -> dict[str, Any]:
    """Estimate sensitivity and specificity for the most severe class at `threshold`, with 95% intervals.

    Each is a beta-binomial prediction interval for a new sample of as many patients. A patient counts once,
    because the rows of one patient are not independent.
    """
    positive = samples.targets == samples.probabilities.shape[1] - 1
    is_correct, rates = (samples.probabilities[:, -1] >= threshold) == positive, {}
    for name, rows in (("sensitivity", positive), ("specificity", ~positive)):
        rates[name] = create_estimate()
        if count := len(set(samples.patients[rows])):
            rate = float(is_correct[rows].mean())
            low, high = betabinom(count, rate * count + 0.5, (1 - rate) * count + 1).interval(0.95)
            rates[name] = create_estimate(rate, low / count, high / count)
    return rates
