"""Aggregation of image scores into breast and exam scores, and the threshold of each level."""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mammo_tf.arrays import Floats
from mammo_tf.cohort.cases import NONE_EXCLUDED, Indices, Labels

LEVELS = ("image", "breast", "patient")
DEFAULT_THRESHOLD = 0.5
ViewRule = Literal["maximum", "mean"]
"""How the views of a breast combine. "mean" is for stored thresholds that were fitted to means."""
DEFAULT_VIEW_RULE: ViewRule = "maximum"
Thresholds = Mapping[str, float | Floats]
"""For each level, one value or one for each image."""


class ScoredSamples(NamedTuple):
    """The class, patient and probabilities of each image, breast or exam."""

    targets: Indices
    patients: Indices
    probabilities: Floats


def aggregate_by_level(
    labels: Labels,
    probabilities: Floats,
    thresholds: Thresholds | None = None,
    *,
    view_rule: ViewRule = DEFAULT_VIEW_RULE,
    require_sides: bool = True,
) -> dict[str, ScoredSamples]:
    """Return scores and labels at each available level. The patient level has one row for each exam.

    The breast level requires sides, and unordered classes require consistent labels. A breast or exam with a
    more severe excluded image is not counted, because its label would understate the severity.
    """
    ordered = labels.classes.ordered
    levels = {"image": ScoredSamples(labels.targets, labels.patients, probabilities)}
    combinations = combine_views(labels.exams, labels.sides, probabilities, ordered, thresholds, view_rule)
    for level, (groups, combined) in combinations.items():
        first_rows, worst, excluded = _get_worst_labels(labels, groups, level)
        is_consistent, is_counted = ordered or (worst[groups] == labels.targets).all(), worst >= excluded
        if is_consistent and (level == "patient" or not require_sides or (labels.sides != "").all()):
            patients = labels.patients[first_rows]
            levels[level] = ScoredSamples(worst[is_counted], patients[is_counted], combined[is_counted])
    return levels


def count_incomplete(labels: Labels) -> dict[str, dict[str, int]]:
    """Count the breasts and exams that were scored on a subset of their images, and those not counted."""
    counts = {}
    for level, groups in _assign_groups(labels.exams, labels.sides).items():
        _, worst, excluded = _get_worst_labels(labels, groups, level)
        is_partial, is_dropped = (excluded != NONE_EXCLUDED) & (worst >= excluded), worst < excluded
        counts[level] = {"scored_on_part": int(is_partial.sum()), "not_counted": int(is_dropped.sum())}
    return counts


def _get_worst_labels(labels: Labels, groups: Indices, level: str) -> tuple[Indices, Indices, Indices]:
    """Return each group's first row, most severe class, and most severe excluded class."""
    first_rows = np.unique(groups, return_index=True)[1]
    worst = labels.targets[first_rows]
    np.maximum.at(worst, groups, labels.targets)
    return first_rows, worst, labels.worst_left_out[first_rows, LEVELS[1:].index(level)]


def _assign_groups(exams: Indices, sides: NDArray[np.str_]) -> dict[str, Indices]:
    """Return each image's breast index and exam index. An image of unknown side is a separate breast."""
    side_indices = np.unique(sides, return_inverse=True)[1]
    unsided_ids = np.where(sides == "", np.arange(len(sides)), 0)
    breasts = np.unique(np.stack([exams, side_indices, unsided_ids], 1), axis=0, return_inverse=True)[1]
    return {"breast": breasts.ravel(), "patient": np.unique(exams, return_inverse=True)[1]}


def combine_views(
    exams: Indices,
    sides: NDArray[np.str_],
    probabilities: Floats,
    ordered: bool,
    thresholds: Thresholds | None = None,
    view_rule: ViewRule = DEFAULT_VIEW_RULE,
) -> dict[str, tuple[Indices, Floats]]:
    """Return, for breasts and for exams, each image's group index and each group's probabilities.

    With `ordered` classes, a group takes the probabilities of its most suspicious view, so an additional view
    cannot lower its predicted class. That is the view with the most severe prediction under `thresholds`, and
    among those, or without `thresholds`, the one with the highest score. Unordered classes are averaged.
    """
    groups = _assign_groups(exams, sides)
    breasts, first_views = groups["breast"], np.unique(groups["breast"], return_index=True)[1]
    if not ordered:
        breast_means = _average_groups(probabilities, breasts)
        exam_means = _average_groups(breast_means, groups["patient"][first_views])
        return {"breast": (breasts, breast_means), "patient": (groups["patient"], exam_means)}
    if view_rule == "mean":  # of the two highest scores, so that a repeated view cannot dilute the mean
        is_top = _rank_within_groups(breasts, [probabilities[:, -1]]) < 2
        probabilities = _average_groups(probabilities[is_top], breasts[is_top])[breasts]
    combined = {}
    for level, members in groups.items():
        decisions = predict_classes(probabilities, 0 if thresholds is None else thresholds.get(level))
        best = np.flatnonzero(_rank_within_groups(members, [probabilities[:, -1], decisions]) == 0)
        combined[level] = members, probabilities[best[np.argsort(members[best])]]
    return combined


def _average_groups(probabilities: Floats, groups: Indices) -> Floats:
    return np.stack([np.bincount(groups, column) / np.bincount(groups) for column in probabilities.T], 1)


def _rank_within_groups(groups: Indices, keys: list[Floats | Indices]) -> Indices:
    """Return each row's rank in its group, 0 for the highest. The last of `keys` is compared first."""
    positions = np.argsort(np.lexsort([*keys, groups]))
    return np.asarray(np.cumsum(np.bincount(groups))[groups] - 1 - positions)


def choose_thresholds(
    labels: Labels, probabilities: Floats, sensitivity: float = 0, specificity: float = 0
) -> dict[str, float]:
    """Fit each level's threshold for the most severe class to a target `sensitivity` or `specificity`.

    Without a target, the two rates are balanced, or the result is empty for more than two classes.
    """
    if probabilities.shape[1] > 2 and not (sensitivity or specificity):
        return {}
    thresholds = {}
    for level, samples in aggregate_by_level(labels, probabilities, require_sides=False).items():
        scores, positive = samples.probabilities[:, -1], samples.targets == probabilities.shape[1] - 1
        if sensitivity:
            thresholds[level] = _compute_sensitivity_threshold(scores, positive, sensitivity)
        elif specificity:
            thresholds[level] = 1 - _compute_sensitivity_threshold(1 - scores, ~positive, specificity)
        else:
            thresholds[level] = _compute_balanced_threshold(scores, positive)
    return thresholds


def _compute_sensitivity_threshold(scores: Floats, positive: NDArray[np.bool_], sensitivity: float) -> float:
    """Return the threshold that a new positive exceeds with probability `sensitivity` (conformal).

    n positives divide the score range into n + 1 intervals, and a new one is equally likely to fall in each.
    """
    if not positive.any():
        return DEFAULT_THRESHOLD
    sorted_scores = np.sort(scores[positive])
    boundary = sorted_scores[max(math.floor((1 - sensitivity) * (len(sorted_scores) + 1) + 1e-9), 1) - 1]
    # Use the midpoint between two scores, so that rounding cannot flip images that tie with the threshold.
    lower = scores[scores < boundary - 1e-6]
    return float(boundary + (lower.max() if len(lower) else max(boundary - 1e-4, 0))) / 2


def compute_min_patients(target_rate: float) -> int:
    """Return the minimum count of positives (sensitivity) or negatives (specificity) for `target_rate`."""
    return math.ceil(target_rate / (1 - target_rate) - 1e-9)


def _compute_balanced_threshold(scores: Floats, positive: NDArray[np.bool_]) -> float:
    unique_scores = np.unique(scores)
    if len(unique_scores) < 2 or positive.all() or not positive.any():
        return DEFAULT_THRESHOLD
    candidates = (unique_scores[1:] + unique_scores[:-1]) / 2
    sensitivity = 1 - np.searchsorted(np.sort(scores[positive]), candidates) / positive.sum()
    specificity = np.searchsorted(np.sort(scores[~positive]), candidates) / (~positive).sum()
    return float(candidates[np.lexsort([-sensitivity - specificity, np.abs(sensitivity - specificity)])[0]])


def predict_classes(probabilities: Floats, threshold: float | Floats | None) -> Indices:
    """Predict the most severe class at or above `threshold`, and otherwise the most probable other class.

    If `threshold` is None, predict the most probable of all classes.
    """
    last_class = probabilities.shape[1] - 1
    if threshold is None and last_class > 1:
        return np.asarray(probabilities.argmax(axis=1))
    is_positive = probabilities[:, last_class] >= (DEFAULT_THRESHOLD if threshold is None else threshold)
    return np.asarray(np.where(is_positive, last_class, probabilities[:, :last_class].argmax(axis=1)))
