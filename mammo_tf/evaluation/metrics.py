"""Metrics, with 95% bootstrap intervals over patients."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mammo_tf.arrays import Floats
from mammo_tf.cohort.cases import Indices, Labels
from mammo_tf.evaluation import intervals
from mammo_tf.evaluation.levels import (
    DEFAULT_VIEW_RULE,
    ScoredSamples,
    ViewRule,
    aggregate_by_level,
    predict_classes,
)
from mammo_tf.labels.classes import Classes

MIN_PROBABILITY = 1e-12
"""The floor of a probability before its logarithm is taken."""
METRICS = ("auc", "accuracy", "sensitivity", "specificity", "precision", "kappa")
_PER_CLASS = ("auc", "sensitivity", "specificity", "precision")
_ACCURACY_GAIN = "accuracy_over_commonest"


@dataclass(frozen=True)
class HeldOutFold:
    """One model's probabilities for held-out patients, and its thresholds."""

    labels: Labels
    probabilities: Floats
    thresholds: dict[str, float]
    view_rule: ViewRule = DEFAULT_VIEW_RULE


class ClassificationResult:
    """Scores and predicted classes, with efficient metric computation under bootstrap weights."""

    def __init__(self, samples: ScoredSamples, decisions: Indices) -> None:
        self.samples, self.decisions = samples, decisions
        self._class_count = samples.probabilities.shape[1]
        self._majority_class = np.bincount(samples.targets).argmax()
        self._has_several_classes = len(set(samples.targets.tolist())) > 1
        # Binary tasks report the positive class only; multi-class tasks report each class one-vs-rest.
        self._class_indices = [1] if self._class_count == 2 else list(range(self._class_count))
        self._ranks = [
            np.unique(samples.probabilities[:, k], return_inverse=True)[1] for k in self._class_indices
        ]

    def __getitem__(self, rows: Indices) -> "ClassificationResult":
        subset = ScoredSamples._make(array[rows] for array in self.samples)
        return ClassificationResult(subset, self.decisions[rows])

    def compute_confusion(self, weights: Floats | None = None) -> Floats:
        """Compute the confusion matrix under `weights`, with a row for each true class."""
        count = self._class_count
        cells = np.bincount(self.samples.targets * count + self.decisions, weights, count**2)
        return cells.reshape(count, count).astype(np.float64)

    def compute_metrics(self, weights: Floats | None = None) -> dict[str, Floats]:
        """Compute each metric under `weights`, with one value per reported class; NaN where undefined."""
        weights = np.ones(len(self.decisions)) if weights is None else weights
        confusion = self.compute_confusion(weights)
        total, correct = confusion.sum(), confusion.diagonal()
        actual, predicted = confusion.sum(axis=1), confusion.sum(axis=0)
        with np.errstate(invalid="ignore", divide="ignore"):
            accuracy, chance = correct.sum() / total, actual @ predicted / total**2
            precision = correct / predicted if self._class_count == 2 else np.nan_to_num(correct / predicted)
            # In a single-class cohort, precision and kappa would be 1 or 0 for any model.
            undefined = 0 if self._has_several_classes else np.nan
            return {
                "auc": self.compute_aucs(weights),
                "accuracy": np.array([accuracy]),
                "sensitivity": (correct / actual)[self._class_indices],
                "specificity": (1 - (predicted - correct) / (total - actual))[self._class_indices],
                "precision": precision[self._class_indices] + undefined,
                _ACCURACY_GAIN: np.array([accuracy - actual[self._majority_class] / total]),
                "kappa": np.array([(accuracy - chance) / (1 - chance)]) + undefined,
            }

    def compute_denominators(self) -> dict[str, Floats]:
        """Compute the denominator of each metric that is a proportion."""
        confusion = self.compute_confusion()
        total, actual, predicted = confusion.sum(), confusion.sum(axis=1), confusion.sum(axis=0)
        counts = {"sensitivity": actual, "specificity": total - actual, "precision": predicted}
        return {"accuracy": np.array([total])} | {name: n[self._class_indices] for name, n in counts.items()}

    def compute_aucs(self, weights: Floats) -> Floats:
        """Compute the AUC of each reported class under `weights`."""
        aucs = []
        for k, ranks in zip(self._class_indices, self._ranks, strict=True):
            positives = np.bincount(ranks, np.where(self.samples.targets == k, weights, 0))
            negatives = np.bincount(ranks, weights) - positives
            u_statistic = positives @ (np.cumsum(negatives) - negatives / 2)
            aucs.append(u_statistic / (positives.sum() * negatives.sum()))
        return np.array(aucs)


def compute_auc(targets: Indices, probabilities: Floats) -> float:
    """Compute the AUC, macro-averaged for more than two classes. NaN for an absent class or a NaN."""
    from sklearn.metrics import roc_auc_score  # slow to import

    one_hot = np.eye(probabilities.shape[1])[targets]
    if not (one_hot.any(axis=0).all() and np.isfinite(probabilities).all()):
        return np.nan
    columns = 1 if probabilities.shape[1] == 2 else slice(None)
    return float(roc_auc_score(one_hot[:, columns], probabilities[:, columns]))


def compute_log_loss(targets: Indices, probabilities: Floats) -> float:
    """Compute the mean cross-entropy of `probabilities` for `targets`. NaN if a probability is NaN."""
    from sklearn.metrics import log_loss

    if np.isnan(floored := np.maximum(probabilities, MIN_PROBABILITY, dtype=float)).any():
        return np.nan
    # scikit-learn warns unless rows sum to 1 in float64, which those of a float32 model do not.
    return float(log_loss(targets, floored / floored.sum(1, keepdims=True), labels=range(floored.shape[1])))


def pool_folds(folds: Sequence[HeldOutFold]) -> dict[str, ClassificationResult]:
    """Pool `folds` at each level that all of them have. Each fold applies its own threshold."""
    levels = [
        aggregate_by_level(fold.labels, fold.probabilities, fold.thresholds, view_rule=fold.view_rule)
        for fold in folds
    ]
    pooled = {}
    for level in [name for name in levels[0] if all(name in fold for fold in levels)]:
        parts = [fold[level] for fold in levels]
        thresholds = [fold.thresholds.get(level) for fold in folds]
        decisions = list(map(predict_classes, (part.probabilities for part in parts), thresholds))
        samples = ScoredSamples(*map(np.concatenate, zip(*parts, strict=True)))
        pooled[level] = ClassificationResult(samples, np.concatenate(decisions))
    return pooled


def draw_bootstrap_weights(patients: Indices, resamples: int, seed: int) -> Iterator[Floats]:
    """Yield the multiplicity of each row in each of `resamples` bootstrap samples of `patients`."""
    unique_ids, rows = np.unique(patients, return_inverse=True)
    rng = np.random.default_rng(seed)
    for _ in range(resamples):
        draws = rng.integers(len(unique_ids), size=len(unique_ids))
        yield np.bincount(draws, minlength=len(unique_ids))[rows].astype(np.float64)


def count_min_class_patients(samples: ScoredSamples) -> int:
    """Count the patients in the smallest non-empty class of `samples`."""
    return min(len(set(samples.patients[samples.targets == k])) for k in set(samples.targets))


def summarise_metrics(
    classification: ClassificationResult, classes: Classes, *, resamples: int, seed: int
) -> dict[str, Any]:
    """Compute every metric with its bootstrap interval, as in metrics.json."""
    samples = classification.samples
    point = classification.compute_metrics()
    draws = [*map(classification.compute_metrics, draw_bootstrap_weights(samples.patients, resamples, seed))]
    resampled = {name: np.stack([draw[name] for draw in draws]) for name in point}
    patient_count = count_min_class_patients(samples)
    summary: dict[str, Any] = {"count": len(samples.targets)}
    denominators = classification.compute_denominators()

    def estimate_metric(name: str, class_slice: slice) -> intervals.Estimate:
        value_range = intervals.SIGNED_RANGE if name in ("kappa", _ACCURACY_GAIN) else intervals.UNIT_RANGE
        values, means = point[name][class_slice], resampled[name][:, class_slice].mean(axis=1)
        estimate = intervals.compute_bootstrap_interval(values.mean(), means, patient_count, value_range)
        if name not in denominators:
            return estimate
        return intervals.widen_to_wilson(estimate, values, denominators[name][class_slice])

    summary |= {name: estimate_metric(name, slice(None)) for name in (*METRICS, _ACCURACY_GAIN)}
    if len(classes.names) > 2:
        summary["per_class"] = {
            label: {name: estimate_metric(name, slice(k, k + 1)) for name in _PER_CLASS}
            for k, label in enumerate(classes.names)
        }
    summary["confusion"] = classification.compute_confusion().astype(int).tolist()
    return summary
