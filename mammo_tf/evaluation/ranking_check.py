"""Checks that a model's scores agree with a sample's labels, before anything is fitted to that sample."""

import warnings

import numpy as np

from mammo_tf.arrays import Floats
from mammo_tf.cohort.cases import Labels
from mammo_tf.errors import InputError
from mammo_tf.evaluation.levels import ScoredSamples
from mammo_tf.evaluation.metrics import ClassificationResult, draw_bootstrap_weights

_CHANCE_AUC = 0.5
_SIGNIFICANCE_LEVEL = 0.05
_RESAMPLE_COUNT = 1000
_MIN_PATIENTS_FOR_TEST = 10


def require_ranking_above_chance(labels: Labels, probabilities: Floats) -> None:
    """Raise an InputError if `probabilities` rank the images of `labels` no better than chance.

    The AUC must exceed 0.5. With 10 patients in each class that is present, it must do so in a one-sided
    bootstrap test at the 5% level. With more than two classes that applies to the mean over the classes and
    to the most severe class, and no class may be significantly below 0.5. A sample of one class passes.
    """
    patient_counts = [count for count in labels.count_class_patients() if count]
    if len(patient_counts) < 2:
        return
    names = labels.classes.names
    samples = ScoredSamples(labels.targets, labels.patients, probabilities)
    result = ClassificationResult(samples, labels.targets)
    all_weights = [np.ones(len(labels)), *draw_bootstrap_weights(labels.patients, _RESAMPLE_COUNT, seed=0)]
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # an absent class has no AUC
        class_aucs = np.array([result.compute_aucs(weights) for weights in all_weights])
        mean_aucs = np.nanmean(class_aucs, axis=1)
    is_testable = min(patient_counts) >= _MIN_PATIENTS_FOR_TEST
    checks = [("the AUC" if len(names) == 2 else "the mean AUC", mean_aucs, True)]
    if len(names) > 2:
        checks += [
            (f"the AUC of class {name!r}", aucs, name == labels.classes.positive)
            for name, aucs in zip(names, class_aucs.T, strict=True)
            if np.isfinite(aucs[0])
        ]
    for title, aucs, must_exceed_chance in checks:
        low, high = np.nanquantile(aucs[1:], [_SIGNIFICANCE_LEVEL, 1 - _SIGNIFICANCE_LEVEL])
        lower_bound = min(low, aucs[0]) if is_testable else aucs[0]
        if (must_exceed_chance and lower_bound <= _CHANCE_AUC) or (is_testable and high < _CHANCE_AUC):
            raise InputError(_format_ranking_error(title, aucs[0], names, is_reversed=high < _CHANCE_AUC))


def _format_ranking_error(title: str, auc: float, class_names: tuple[str, ...], *, is_reversed: bool) -> str:
    if is_reversed:
        return (
            f"The model ranks this sample worse than chance: {title} is {auc:.3f}. The labels are probably "
            f"reversed. They were read as the classes {', '.join(class_names)}, in that order; correct the "
            "sheet, or assign its values with --classes. Nothing was exported."
        )
    return (
        f"The model ranks this sample no better than chance: {title} is {auc:.3f}, which is not "
        "significantly above 0.5. Check that the labels belong to these images and are not reversed. If they "
        "are correct, add patients or train a model on this site's images. Nothing was exported."
    )
