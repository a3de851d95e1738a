"""Held-out predictions of a finished run, loaded for comparison."""

import csv
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self, cast

import numpy as np

from mammo_tf.arrays import Floats
from mammo_tf.cohort.cases import NONE_EXCLUDED, Indices, Labels, may_show_same_breast
from mammo_tf.errors import InputError
from mammo_tf.evaluation.levels import LEVELS, ScoredSamples, ViewRule, aggregate_by_level, predict_classes
from mammo_tf.evaluation.metrics import ClassificationResult, HeldOutFold
from mammo_tf.files import write_atomically
from mammo_tf.labels.catalogue import split_path
from mammo_tf.labels.classes import Classes
from mammo_tf.labels.identifiers import to_id_key
from mammo_tf.runs import migration

_GROUPING_FILE = "grouping.npz"
_LABEL_FIELDS = ("patients", "sides", "exams", "worst_left_out")


def write_grouping(run: Path, rows: Indices, folds: Sequence[HeldOutFold]) -> None:
    """Write each held-out image's patient, exam, side and thresholds, in the order of predictions.csv."""
    parts = {name: [getattr(fold.labels, name) for fold in folds] for name in _LABEL_FIELDS}
    parts["thresholds"] = [
        np.tile([fold.thresholds.get(level, np.nan) for level in LEVELS], (len(fold.labels), 1))
        for fold in folds
    ]
    with write_atomically(run / _GROUPING_FILE) as temporary_path:
        arrays = {name: np.concatenate(values)[np.argsort(rows)] for name, values in parts.items()}
        np.savez(temporary_path, allow_pickle=False, view_rule=folds[0].view_rule, **arrays)


@dataclass(frozen=True)
class HeldOutImages:
    """The rows of a run's predictions.csv."""

    rows: dict[tuple[str, ...], int]
    """Row index by patient id and image name, normalized to ignore file format and spelling."""
    labels: Labels
    probabilities: Floats
    decisions: Indices
    thresholds: Floats | None
    """[images, levels], with NaN for none. None if the run stores no thresholds."""
    view_rule: ViewRule

    @classmethod
    def read(cls, run: Path, classes: Classes) -> Self:
        """Load the held-out predictions from the directory `run`."""
        try:
            with (run / "predictions.csv").open(encoding="utf-8", newline="") as file:
                _, *table = csv.reader(file)
            # A name that looks like a formula is stored with a leading apostrophe.
            indices = {f"{prefix}{name}": k for prefix in ("'", "") for k, name in enumerate(classes.names)}
            targets, decisions = (np.array([indices[row[column]] for row in table]) for column in (2, 4))
            scores = np.array([row[5:] for row in table], float).reshape(len(table), len(classes.names))
            patients = np.unique([to_id_key(row[1]) for row in table], return_inverse=True)[1]
            grouping = migration.read_grouping(run / _GROUPING_FILE, classes, targets, patients)
            labels = Labels(classes, targets, *(grouping[name] for name in _LABEL_FIELDS))
            if (thresholds := grouping.get("thresholds")) is not None:
                thresholds = thresholds.reshape(len(table), len(LEVELS))
        except (OSError, ValueError, LookupError) as error:
            raise InputError(f"The predictions in {run} are missing or damaged.") from error
        keys = [(to_id_key(row[1]), *split_path(row[0])) for row in table]
        if len(set(keys)) < len(keys):  # files that differ only in their extension
            keys = [(to_id_key(row[1]), row[0]) for row in table]
        rows = {key: row for row, key in enumerate(keys)}
        return cls(rows, labels, scores, decisions, thresholds, cast(ViewRule, str(grouping["view_rule"])))

    def select_labels(self, rows: Indices) -> Labels:
        """Return the labels of `rows`. All other rows count as excluded from their breasts and exams."""
        labels, subset, excluded_by_exam = self.labels, self.labels[rows], defaultdict(list)
        for row in np.setdiff1d(np.arange(len(labels)), rows):
            excluded_by_exam[labels.exams[row]].append(row)
        for worst, exam, side in zip(subset.worst_left_out, subset.exams, subset.sides, strict=True):
            for row in excluded_by_exam[exam]:
                target = labels.targets[row]
                breast_target = target if may_show_same_breast(side, labels.sides[row]) else NONE_EXCLUDED
                np.maximum(worst, [breast_target, target], out=worst)
        return subset

    def classify_by_level(self, rows: Indices, labels: Labels) -> dict[str, ClassificationResult]:
        """Return the predictions for `rows` at each available level, grouped by `labels`."""
        probabilities = self.probabilities[rows]
        images = ScoredSamples(labels.targets, labels.patients, probabilities)
        levels = {"image": ClassificationResult(images, self.decisions[rows])}
        if self.thresholds is not None:
            patient_thresholds = np.zeros((labels.patients.max() + 1, len(LEVELS)))
            patient_thresholds[labels.patients] = self.thresholds[rows]  # a patient has one fold
            columns = zip(LEVELS, self.thresholds[rows].T, strict=True)
            level_thresholds = {level: column for level, column in columns if not np.isnan(column).any()}
            samples = aggregate_by_level(labels, probabilities, level_thresholds, view_rule=self.view_rule)
            for level, scores in samples.items():
                if level != "image" and len(scores.targets):
                    thresholds = patient_thresholds[scores.patients, LEVELS.index(level)]
                    threshold = None if np.isnan(thresholds).any() else thresholds
                    decisions = predict_classes(scores.probabilities, threshold)
                    levels[level] = ClassificationResult(scores, decisions)
        return levels
