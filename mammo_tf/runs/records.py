"""A run's CSV tables and model card."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mammo_tf.classifiers.estimator import Estimator
from mammo_tf.cohort.cases import Cohort
from mammo_tf.cohort.splits import Split
from mammo_tf.evaluation.metrics import ClassificationResult
from mammo_tf.files import write_csv
from mammo_tf.labels.classes import Classes
from mammo_tf.serving.versions import build_base_card

_PATIENT_DATA = "None but what the weights have learnt."
_SVM_PATIENT_DATA = (
    "The SVM's support vectors are the features of single training images, without ids or pixels."
)


def write_cohort(path: Path, cohort: Cohort, splits: Sequence[Split]) -> None:
    """Write cohort.csv to `path`. `splits` is empty for a calibration."""
    used_cases = cohort.used
    split_names = {id(case): "train" if splits else "calibration" for case in used_cases}
    for fold, split in enumerate(splits, start=1):
        name = "test" if len(splits) == 1 else f"fold-{fold}"
        split_names |= {id(used_cases[row]): name for row in split.test}
    rows = [
        (c.image, c.patient_id, c.label, split_names.get(id(c), c.split), c.status, c.reason)
        for c in cohort.cases
    ]
    write_csv(path, ("image", "patient_id", "label", "split", "status", "reason"), rows)


def write_predictions(
    path: Path, cohort: Cohort, splits: Sequence[Split], images: ClassificationResult
) -> None:
    """Write predictions.csv to `path`."""
    used_cases, names = cohort.used, cohort.classes.names
    test_rows = [(row, fold) for fold, split in enumerate(splits, start=1) for row in split.test]
    predictions = zip(test_rows, images.decisions, images.samples.probabilities.tolist(), strict=True)
    rows = []
    for (row, fold), decision, probabilities in sorted(predictions):
        case = used_cases[row]
        rows.append((case.image, case.patient_id, case.label, fold, names[decision], *probabilities))
    write_csv(path, ("image", "patient_id", "label", "fold", "prediction", *(f"p_{n}" for n in names)), rows)


def summarise_cohort(cohort: Cohort) -> dict[str, Any]:
    """Return the run.json entries on excluded, failed and inverted images, implants and estimated spacing."""
    return {
        "spacing_estimated": sum(case.spacing_estimated for case in cohort.used),
        "inverted": sum(case.inverted for case in cohort.used),
        "implants": sum(case.implant for case in cohort.used),
        "notes": cohort.notes,
        "passed_over": dict(cohort.skipped_files),
        "left_out": cohort.count_exclusions(),
        "failed": [str(case) for case in cohort.cases if case.failed],
    }


def build_model_card(
    estimator: Estimator,
    classes: Classes,
    thresholds: Mapping[str, float],
    entries: Mapping[str, Any],
    metrics: Mapping[str, Any],
) -> dict[str, Any]:
    """Return the content of model_card.json. `entries` are the classifier-specific fields."""
    settings = estimator.settings
    description = f"{metrics['folds']}-fold cross-validation by patient of the method that made this model"
    return build_base_card(classes, thresholds, takes_crops=settings.view.region == "crop") | {
        "label_values": settings.cohort.classes,
        "threshold_is_for_sensitivity": settings.evaluation.sensitivity or None,
        **entries,
        "pretrained_on_mammograms": bool(settings.pretraining_patients),
        "patient_data": _SVM_PATIENT_DATA if estimator.traits.has_support_vectors else _PATIENT_DATA,
        "metrics_describe": "this model, on held-out patients" if metrics["folds"] == 1 else description,
        "metrics": metrics,
        "settings": settings.get_redacted_values(),
    }
