"""Secondary metrics: predictive values, calibration and weighted kappa."""

from typing import Any

import numpy as np
from scipy.special import expit, logit

from mammo_tf.arrays import Floats
from mammo_tf.evaluation.intervals import (
    SIGNED_RANGE,
    UNBOUNDED_RANGE,
    UNIT_RANGE,
    Estimate,
    ValueRange,
    compute_bootstrap_interval,
    compute_wilson_bounds,
    widen_to_wilson,
)
from mammo_tf.evaluation.metrics import ClassificationResult, count_min_class_patients, draw_bootstrap_weights

SPECIFICITIES = {"sensitivity_at_90_specificity": 0.9, "sensitivity_at_95_specificity": 0.95}
_FLOAT32_RESOLUTION = 1e-7  # near 1; bounds the logits of saturated scores
_NEWTON_STEPS, _STEP_TOLERANCE = 25, 1e-3


class SecondaryMetrics:
    """Computes the secondary metrics efficiently under bootstrap weights.

    All but the Brier score need ordered classes, and all but kappa are one-vs-rest for the most severe class.
    """

    def __init__(self, result: ClassificationResult, *, ordered: bool, prevalence: float) -> None:
        samples = result.samples
        self._result, self._ordered, self._prevalence = result, ordered, prevalence
        self._class_count = samples.probabilities.shape[1]
        self._positive, scores = samples.targets == self._class_count - 1, samples.probabilities[:, -1]
        self._ranks = np.unique(-scores, return_inverse=True)[1]
        logits = logit(scores.clip(_FLOAT32_RESOLUTION, 1 - _FLOAT32_RESOLUTION))
        self._design = np.stack([np.ones(len(scores)), logits], 1)
        errors = (samples.probabilities - np.eye(self._class_count)[samples.targets]) ** 2
        self._squared_errors = errors[:, 1] if self._class_count == 2 else errors.sum(axis=1)
        self._coefficients = self._fit_calibration(np.ones(len(scores)), np.zeros(2))

    def compute_metrics(self, weights: Floats | None = None) -> dict[str, float]:
        """Compute each metric under `weights`; NaN where it is undefined."""
        weights = np.ones(len(self._positive)) if weights is None else weights
        brier = {"brier_score": float(np.average(self._squared_errors, weights=weights))}
        if not self._ordered:
            return brier
        confusion = self._result.compute_confusion(weights)
        with np.errstate(invalid="ignore", divide="ignore"):
            metrics = {
                "npv": confusion[:-1, :-1].sum() / confusion[:, :-1].sum(),
                "ppv_at_prevalence": _compute_ppv(*_compute_rates(confusion), self._prevalence),
                **self._compute_sensitivities(weights),
                "calibration_slope": self._fit_calibration(weights, self._coefficients)[1],
                **({"quadratic_kappa": _compute_quadratic_kappa(confusion)} if self._class_count > 2 else {}),
            }
        has_both_classes = confusion[-1].any() and confusion[:-1].any()
        return {name: float(value) if has_both_classes else np.nan for name, value in metrics.items()} | brier

    def _compute_sensitivities(self, weights: Floats) -> dict[str, float]:
        """Compute the highest sensitivity on the ROC curve at each of SPECIFICITIES, not interpolated."""
        true_positives, false_positives = (
            np.cumsum(np.bincount(self._ranks, weights * rows)) for rows in (self._positive, ~self._positive)
        )
        limits = {name: (1 - rate) * false_positives[-1] + 1e-9 for name, rate in SPECIFICITIES.items()}
        sensitivities = true_positives / true_positives[-1]
        return {name: sensitivities[false_positives <= limits[name]].max(initial=0) for name in limits}

    def _fit_calibration(self, weights: Floats, coefficients: Floats) -> Floats:
        """Fit a logistic regression of the label on the logit by Newton's method. NaN if it diverges."""
        for _ in range(_NEWTON_STEPS if np.isfinite(coefficients).all() else 0):
            predicted = expit(self._design @ coefficients)
            hessian = (self._design.T * (weights * predicted * (1 - predicted))) @ self._design
            if np.linalg.det(hessian) < 1e-9:
                break
            step = np.linalg.solve(hessian, (weights * (self._positive - predicted)) @ self._design)
            if np.abs(step).max() < _STEP_TOLERANCE:
                return np.asarray(coefficients + step)
            coefficients = coefficients + step
        return np.full(2, np.nan)


def _compute_quadratic_kappa(confusion: Floats) -> float:
    penalties = np.subtract.outer(*[np.arange(len(confusion))] * 2) ** 2
    expected = np.outer(confusion.sum(axis=1), confusion.sum(axis=0)) / confusion.sum()
    return float(1 - (penalties * confusion).sum() / (penalties * expected).sum())


def _compute_rates(confusion: Floats) -> tuple[float, float]:
    """Return the sensitivity and the false positive rate of the most severe class."""
    return confusion[-1, -1] / confusion[-1].sum(), confusion[:-1, -1].sum() / confusion[:-1].sum()


def _compute_ppv(sensitivity: float, false_positive_rate: float, prevalence: float) -> float:
    true_positives = sensitivity * prevalence
    return true_positives / (true_positives + false_positive_rate * (1 - prevalence))


def _widen_ppv(ppv: Estimate, confusion: Floats, prevalence: float) -> Estimate:
    """Widen `ppv` to the Wilson bounds of both rates. At a low `prevalence` it depends on few errors."""
    _, low, high = ppv.values()
    if low is None or high is None:
        return ppv
    positive_count, negative_count = confusion[-1].sum(), confusion[:-1].sum()
    sensitivity, false_positive_rate = _compute_rates(confusion)
    rate_pairs = [
        *((bound, false_positive_rate) for bound in compute_wilson_bounds(sensitivity, positive_count)),
        *((sensitivity, bound) for bound in compute_wilson_bounds(false_positive_rate, negative_count)),
    ]
    bounds = [float(_compute_ppv(*pair, prevalence)) for pair in rate_pairs]
    return ppv | {"low": min(low, *bounds), "high": max(high, *bounds)}


def get_value_range(metric_name: str, class_count: int) -> ValueRange:
    """Return the minimum and maximum possible value of the metric `metric_name`."""
    ranges = {
        "kappa": SIGNED_RANGE,
        "quadratic_kappa": SIGNED_RANGE,
        "calibration_slope": UNBOUNDED_RANGE,
        "brier_score": UNIT_RANGE if class_count == 2 else (0.0, 2.0),
    }
    return ranges.get(metric_name, UNIT_RANGE)


def summarise_secondary(
    result: ClassificationResult, *, ordered: bool, prevalence: float, resamples: int, seed: int
) -> dict[str, Any]:
    """Compute each secondary metric with its bootstrap interval, as in metrics.json."""
    metrics, samples = SecondaryMetrics(result, ordered=ordered, prevalence=prevalence), result.samples
    draws = [*map(metrics.compute_metrics, draw_bootstrap_weights(samples.patients, resamples, seed))]
    patient_count = count_min_class_patients(samples)
    confusion, summary = result.compute_confusion(), {}
    trial_counts = {"npv": confusion[:, :-1].sum(), **dict.fromkeys(SPECIFICITIES, confusion[-1].sum())}
    for name, value in metrics.compute_metrics().items():
        resampled = np.array([draw[name] for draw in draws])
        value_range = get_value_range(name, len(confusion))
        summary[name] = compute_bootstrap_interval(value, resampled, patient_count, value_range)
        if name in trial_counts:
            summary[name] = widen_to_wilson(summary[name], np.array([value]), np.array([trial_counts[name]]))
    if ordered:
        summary["ppv_at_prevalence"] = _widen_ppv(summary["ppv_at_prevalence"], confusion, prevalence)
    return summary
