"""Selects the misclassified images that the report shows."""

import numpy as np

from mammo_tf.evaluation.metrics import ClassificationResult

_MAX_EXAMPLES = 8


def select_misclassifications(images: ClassificationResult, *, ordered: bool) -> list[int]:
    """Return the rows of the most confident errors of each kind, one per patient, most severe kind first.

    With `ordered` classes, underprediction ranks above overprediction, and higher for a more severe label.
    """
    targets, decisions, patients = images.samples.targets, images.decisions, images.samples.patients
    by_confidence = np.argsort(images.samples.probabilities[np.arange(len(targets)), targets], kind="stable")

    def get_severity(kind: tuple[int, int]) -> tuple[int, ...]:
        label, predicted = kind
        return (1, label, -predicted) if predicted < label else (0, predicted - label, predicted)

    pairs = list(zip(targets[by_confidence].tolist(), decisions[by_confidence].tolist(), strict=True))
    kinds = list(dict.fromkeys((label, predicted) for label, predicted in pairs if label != predicted))
    selected: dict[int, int] = {}
    for kind in sorted(kinds, key=get_severity, reverse=True) if ordered else kinds:
        limit = min(len(selected) + max(_MAX_EXAMPLES // len(kinds), 1), _MAX_EXAMPLES)
        for row, pair in zip(by_confidence.tolist(), pairs, strict=True):
            if pair == kind and len(selected) < limit:
                selected.setdefault(int(patients[row]), row)
    return list(selected.values())
