"""Paired comparison of classifiers that were tested on the same patients."""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np

from mammo_tf.arrays import Floats
from mammo_tf.evaluation import intervals
from mammo_tf.evaluation.metrics import (
    METRICS,
    ClassificationResult,
    HeldOutFold,
    count_min_class_patients,
    draw_bootstrap_weights,
    pool_folds,
)
from mammo_tf.evaluation.secondary_metrics import SecondaryMetrics, get_value_range

MetricRow = dict[str, float | None]
_DIFFERENCE_KEYS = ("difference", "difference_low", "difference_high")


def compare_classifiers(
    results: Mapping[str, Sequence[HeldOutFold]], baseline: str, *, resamples: int, seed: int
) -> dict[str, MetricRow]:
    """Return each classifier's fold-averaged image metrics and paired AUC difference from `baseline`."""
    folds = {name: [pool_folds([fold])["image"] for fold in held_out] for name, held_out in results.items()}
    rows = {name: _average_folds(fold_results) for name, fold_results in folds.items()}
    class_counts = [fold.labels.count_class_patients() for fold in results[baseline]]
    patient_count = int(np.sum(class_counts, axis=0).min())
    # A bootstrap of n patients shows only (n - 1) / n of their variance, which matters in small folds.
    inflation = np.sqrt(1 + 1 / max(patient_count / len(results[baseline]) - 1, 0.5))
    resampled = {}
    for name, fold_results in folds.items():
        aucs = _bootstrap_auc(fold_results, resamples, seed)
        resampled[name] = np.nanmean(aucs) + (aucs - np.nanmean(aucs)) * inflation
    for name, row in rows.items():
        auc = row["auc"] or 0.0
        interval = intervals.compute_bootstrap_interval(auc, resampled[name].clip(0, 1), patient_count)
        difference = _estimate_difference(
            auc - (rows[baseline]["auc"] or 0.0),
            resampled[name] - resampled[baseline],
            patient_count,
            intervals.UNIT_RANGE,
            is_same_classifier=all(map(_have_same_outputs, folds[name], folds[baseline])),
        )
        row |= {"auc_low": interval["low"], "auc_high": interval["high"]}
        row |= dict(zip(_DIFFERENCE_KEYS, difference.values(), strict=True))
    return rows


def get_auc_difference(row: MetricRow) -> intervals.Estimate:
    """Return the AUC difference in a `row` of `compare_classifiers`, as value and bounds."""
    return intervals.create_estimate(*(row[key] for key in _DIFFERENCE_KEYS))


def compute_paired_differences(
    first: ClassificationResult,
    second: ClassificationResult,
    *,
    ordered: bool,
    prevalence: float,
    resamples: int,
    seed: int,
) -> tuple[MetricRow, MetricRow, dict[str, MetricRow]]:
    """Return the metrics of `first`, those of `second`, and `second` minus `first` with intervals."""
    secondary = [SecondaryMetrics(item, ordered=ordered, prevalence=prevalence) for item in (first, second)]

    def compute_metrics(weights: Floats | None) -> list[dict[str, float]]:
        primary = (result.compute_metrics(weights) for result in (first, second))
        means = ({name: float(metrics[name].mean()) for name in METRICS} for metrics in primary)
        return [row | extra.compute_metrics(weights) for row, extra in zip(means, secondary, strict=True)]

    points = compute_metrics(None)
    draws = map(compute_metrics, draw_bootstrap_weights(first.samples.patients, resamples, seed))
    resampled = np.array([[after[name] - before[name] for name in before] for before, after in draws])
    differences = {
        name: _estimate_difference(
            points[1][name] - points[0][name],
            column,
            count_min_class_patients(first.samples),
            get_value_range(name, first.samples.probabilities.shape[1]),
            is_same_classifier=_have_same_outputs(first, second),
        )
        for name, column in zip(points[0], resampled.T, strict=True)
    }
    before, after = ({name: v if np.isfinite(v) else None for name, v in item.items()} for item in points)
    return before, after, differences


def _have_same_outputs(first: ClassificationResult, second: ClassificationResult) -> bool:
    same_scores = np.array_equal(first.samples.probabilities, second.samples.probabilities)
    return same_scores and np.array_equal(first.decisions, second.decisions)


def _estimate_difference(
    difference: float,
    resampled: Floats,
    patient_count: int,
    metric_range: intervals.ValueRange,
    *,
    is_same_classifier: bool,
) -> intervals.Estimate:
    """Return a paired `difference` with its interval, which is exactly 0 if `is_same_classifier`."""
    if is_same_classifier and np.isfinite(difference):
        return intervals.create_estimate(0, 0, 0)
    span = metric_range[1] - metric_range[0]
    return intervals.compute_bootstrap_interval(difference, resampled, patient_count, (-span, span))


def compute_mean_and_sd(name: str, values: Sequence[float]) -> MetricRow:
    """Return the mean and standard deviation of the finite `values`, under the keys `name` and `name_sd`."""
    finite = [value for value in values if np.isfinite(value)]
    return {
        name: float(np.mean(finite)) if finite else None,
        f"{name}_sd": float(np.std(finite, ddof=1)) if len(finite) > 1 else None,
    }


def _average_folds(folds: Sequence[ClassificationResult]) -> MetricRow:
    fold_metrics = [fold.compute_metrics() for fold in folds]
    row: MetricRow = {}
    for name in METRICS:
        row |= compute_mean_and_sd(name, [values[name].mean() for values in fold_metrics])
    return row


def _bootstrap_auc(folds: Sequence[ClassificationResult], resamples: int, seed: int) -> Floats:
    """Return bootstrap AUCs. The same `seed` draws the same patients, which pairs the classifiers."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a draw may lack a class
        aucs = []
        for index, fold in enumerate(folds):
            draws = draw_bootstrap_weights(fold.samples.patients, resamples, seed + index)
            aucs.append([fold.compute_aucs(weights).mean() for weights in draws])
        return np.asarray(np.nanmean(aucs, axis=0))
