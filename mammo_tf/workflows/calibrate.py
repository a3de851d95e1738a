"""The `calibrate` workflow: export a new model version with site-specific probabilities and thresholds."""

import os
from datetime import UTC, datetime
from importlib.metadata import version as library_version
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import numpy as np

from mammo_tf.arrays import Floats
from mammo_tf.cohort.cases import Cohort, Labels
from mammo_tf.config.settings import Settings
from mammo_tf.data.cache import compute_digest, hash_file
from mammo_tf.errors import InputError
from mammo_tf.evaluation.calibration import TemperatureScaling, estimate_rates
from mammo_tf.evaluation.levels import (
    DEFAULT_VIEW_RULE,
    LEVELS,
    ViewRule,
    aggregate_by_level,
    choose_thresholds,
    compute_min_patients,
    predict_classes,
)
from mammo_tf.evaluation.ranking_check import require_ranking_above_chance
from mammo_tf.files import AnyPath, write_json
from mammo_tf.inference.predictions import Prediction
from mammo_tf.log import logger
from mammo_tf.models.backbones import LESION_NETWORK
from mammo_tf.progress import show_spinner
from mammo_tf.runs import records
from mammo_tf.runs.blessing import release_calibrated_model
from mammo_tf.runs.fingerprint import compute_data_fingerprint, compute_file_digests
from mammo_tf.runs.lineage import TrainingPatients, register_run
from mammo_tf.runs.run_directory import Run, RunDirectory
from mammo_tf.serving.builtin import BUILTIN, resolve_model_directory
from mammo_tf.serving.versions import CARD_FILE, SITE_CALIBRATION, build_base_card, get_origin_digest
from mammo_tf.workflows.external_cohort import ExportedModel, score_new_patients
from mammo_tf.workflows.planning import CohortOptions
from mammo_tf.workflows.resources import require_writable

RESULT_FILE = "calibration.json"
_PRE_CALIBRATION_DIRECTORY = "before-calibration"
_DEFAULT_SPECIFICITY = 0.9
_MIN_PATIENTS_PER_CLASS = 10
_MAX_ERROR_MARGIN = 0.1
_PROBE_IMAGE_COUNT = 4


class OperatingPoint(NamedTuple):
    """Target of the thresholds. If both fields are 0, sensitivity equals specificity."""

    sensitivity: float = 0
    specificity: float = 0


def calibrate_model(
    data: AnyPath,
    *,
    model: AnyPath,
    export: AnyPath,
    sensitivity: float | None = None,
    specificity: float | None = None,
    labels: AnyPath | None = None,
    out: AnyPath | None = None,
    run: AnyPath | None = None,
    crops: bool = False,
    force: bool = False,
    **choices: Unpack[CohortOptions],
) -> Run:
    """Refit a model's probabilities and thresholds on a local sample, and export that as a new version.

    Args:
        data: The image directory. Normal exams alone are enough to set the specificity.
        model: A version directory, its parent for the latest version, or "builtin".
        export: The parent directory of the new version.
        sensitivity: The target sensitivity for the most severe class, between 0 and 1.
        specificity: The target specificity, between 0 and 1. Mutually exclusive with `sensitivity`.
        labels: The label sheet, if it is not found in `data`.
        out: The run directory, which records the new version's training and calibration patients.
        run: The run directory that produced `model`, if it is not found automatically.
        crops: Whether the images are lesion crops.
        force: Export even if the latest version in `export` derives from another model.
        **choices: The cohort options, as in `train_model`.

    Returns:
        The finished run. Its `metrics` hold each level's threshold and expected rates.

    Raises:
        InputError: If an argument is invalid, or the sample is too small for the target.

    Example:
        >>> run = calibrate_model("LOCAL", model="builtin", export="saved_models/ours", specificity=0.9)
        >>> run.metrics["patient"]["specificity"], run.model
    """
    if sensitivity is not None and specificity is not None:
        raise InputError(f"Give either sensitivity ({sensitivity}) or specificity ({specificity}), not both.")
    for name, rate in (("sensitivity", sensitivity), ("specificity", specificity)):
        if rate is not None and not 0 < rate < 1:
            raise InputError(f"{name} must be between 0 and 1, such as 0.9, got {rate}.")
    if resolve_model_directory(export) != Path(export):
        raise InputError(
            f"The built-in model is read-only. Set --export to a directory, such as saved_models/{BUILTIN}."
        )
    base = ExportedModel.find(model, run, Path(out or "runs/any"))
    cohort, settings = base.read_cohort(data, labels, choices, crops=crops)
    known_patients = _read_pre_calibration_patients(base)
    requested = OperatingPoint(sensitivity or 0, specificity or 0)
    _resolve_operating_point(requested, base, cohort.build_labels())  # before any image is scored
    data_digest = compute_data_fingerprint(cohort, compute_file_digests(cohort))
    request = compute_digest(
        data_digest, settings, requested, known_patients.is_incomplete, DEFAULT_VIEW_RULE
    )
    fingerprint = compute_digest(request, hash_file(base.version / CARD_FILE))
    # A repeated command finds its previous output as the latest version, and must not recalibrate it.
    if (previous := base.card.get(SITE_CALIBRATION, {})).get("request") == request:
        fingerprint = previous["fingerprint"]
    name = f"{Path(data).resolve().name}-calibrate-{fingerprint[:8]}"
    directory = RunDirectory(Path(out or Path("runs", name)), fingerprint)
    record = directory.read_finished_record()
    if record is None:
        require_writable(directory.path)
        require_writable(Path(export))
        sources = {"data": os.fspath(data), "labels": cohort.source, "model": str(base.version)}
        provenance = {"of": get_origin_digest(base.version), "request": request, "fingerprint": fingerprint}
        record = _run_calibration(
            directory, base, cohort, settings, known_patients, requested, sources, provenance
        )
    else:
        logger.info("This calibration is finished already.")
    register_run(directory.path)
    release = release_calibrated_model(directory, record, cohort, settings, Path(export), force=force)
    metrics = directory.read_json(RESULT_FILE)
    return Run(directory.path, release.model, metrics, record, release.held_back, release.note)


def _read_pre_calibration_patients(base: ExportedModel) -> TrainingPatients:
    """Read the patients to exclude. Calibration patients are reusable: they do not affect the ranking."""
    if base.run and SITE_CALIBRATION in base.card:
        return TrainingPatients.read(base.run / _PRE_CALIBRATION_DIRECTORY)
    if BUILTIN in base.card:
        return TrainingPatients(pretrained_backbones=frozenset([LESION_NETWORK]))
    return base.read_training_patients()


def _resolve_operating_point(
    requested: OperatingPoint, base: ExportedModel, labels: Labels
) -> OperatingPoint:
    """Return `requested`, or by default the target of `base`. Raise InputError if `labels` are too few."""
    names, patient_counts = labels.classes.names, labels.count_class_patients()
    if not labels.classes.ordered:
        if any(requested):
            raise InputError("The classes of this model have no order, so it has no threshold to set.")
    elif not any(requested):
        rates = (base.card.get(f"threshold_is_for_{name}") or 0 for name in OperatingPoint._fields)
        requested = OperatingPoint(*rates)
        if not patient_counts[-1] and not requested.specificity:
            requested = OperatingPoint(specificity=_DEFAULT_SPECIFICITY)
    if not any(requested) and min(patient_counts) < _MIN_PATIENTS_PER_CLASS:
        raise InputError(
            f"The sample is too small: refitting needs {_MIN_PATIENTS_PER_CLASS} patients in each class, "
            f"and {names[patient_counts.index(min(patient_counts))]!r} has {min(patient_counts)}. "
            "With --sensitivity or --specificity, one class is enough to set the thresholds."
        )
    if any(requested) or len(names) == 2:
        _validate_patient_counts(requested, labels)
    return requested


def _validate_patient_counts(target: OperatingPoint, labels: Labels) -> None:
    """Check `target` per level: a cancer patient's healthy breast is a negative, but the exam is not."""
    names = labels.classes.names
    one_hot = np.eye(len(names))[labels.targets]
    for level, scored in aggregate_by_level(labels, one_hot, require_sides=False).items():
        positive, unit = scored.targets == len(names) - 1, "an exam" if level == "patient" else f"{level}s"
        classes = (positive, "in"), (~positive, "outside")
        for (name, rate), (rows, preposition) in zip(target._asdict().items(), classes, strict=True):
            min_count = compute_min_patients(rate) if any(target) else _MIN_PATIENTS_PER_CLASS
            if (count := len(set(scored.patients[rows]))) < min_count:
                purpose = f"a {name} of {100 * rate:g}%" if rate else "a threshold"
                raise InputError(
                    f"The sample is too small: {purpose} needs at least {min_count} patients with {unit} "
                    f"{preposition} the class {names[-1]!r}, and it has {count}. Add patients, or lower the "
                    "target."
                )


def _run_calibration(
    directory: RunDirectory,
    base: ExportedModel,
    cohort: Cohort,
    settings: Settings,
    known_patients: TrainingPatients,
    requested: OperatingPoint,
    sources: dict[str, str],
    provenance: dict[str, str],
) -> dict[str, Any]:
    predictions, base_probabilities, warnings = score_new_patients(
        base.version, cohort, known_patients, settings, heatmaps=False
    )
    from mammo_tf.serving.export import DecisionRule
    from mammo_tf.serving.recalibration import Recalibration

    labels, scaling = cohort.build_labels(), TemperatureScaling(1.0, (0.0,) * len(base.classes.names))
    target = _resolve_operating_point(requested, base, labels)
    require_ranking_above_chance(labels, base_probabilities)
    if can_refit := min(labels.count_class_patients()) >= _MIN_PATIENTS_PER_CLASS:
        scaling = TemperatureScaling.fit(base_probabilities, labels.targets)
    probabilities = scaling(base_probabilities)
    thresholds = choose_thresholds(labels, probabilities, *target) if labels.classes.ordered else {}
    result = _build_result(
        labels, base_probabilities, probabilities, thresholds, target, base, predictions[0].view_rule
    ) | {"probabilities_refitted": can_refit}
    # In the built-in model, the top finding's score equals the image score.
    is_builtin = BUILTIN in base.card
    if is_builtin:
        mark_threshold: float | None = max(thresholds.values())
    else:
        mark_threshold = _compute_finding_threshold(predictions, probabilities, thresholds)
    is_fitted = can_refit or not predictions[0].calibration_note
    model_digest = compute_digest(hash_file(base.version / CARD_FILE), scaling, thresholds)
    rule = DecisionRule(base.classes, thresholds, model_digest, probabilities_fitted=is_fitted)
    with directory.acquire_lock([]), show_spinner("Exporting"):
        records.write_cohort(directory.path / "cohort.csv", cohort, [])
        with directory.replace_directory(_PRE_CALIBRATION_DIRECTORY) as temporary_path:
            temporary_path.mkdir()
            known_patients.write(temporary_path)
        sample_patients = TrainingPatients.from_cohort(cohort, range(len(labels)))
        (known_patients | base.read_training_patients() | sample_patients).write(directory.path)
        write_json(directory.path / RESULT_FILE, result)
        with directory.replace_directory(directory.model.name) as temporary_path:
            Recalibration(rule, scaling, mark_threshold, is_builtin).save(base.version, temporary_path)
            write_json(temporary_path / CARD_FILE, _build_card(base, thresholds, target, result | provenance))
        probe_pairs = zip(cohort.used[:_PROBE_IMAGE_COUNT], probabilities.tolist(), strict=False)
        return directory.write_record(
            {
                "versions": {"mammo-tf": library_version("mammo-tf")},
                **sources,
                "cautions": [*warnings, *_build_warnings(result, target)],
                **records.summarise_cohort(cohort),
                "probe": {case.image: row for case, row in probe_pairs},
            }
        )


def _compute_finding_threshold(
    predictions: list[Prediction], probabilities: Floats, thresholds: dict[str, float]
) -> float | None:
    """Return the score at which the fraction of images with a finding equals that predicted above class 0."""
    if predictions[0].finding_threshold is None or not thresholds:
        return None
    top_scores = [prediction.findings[0].score if prediction.findings else 0 for prediction in predictions]
    normal_fraction = np.mean(predict_classes(probabilities, max(thresholds.values())) == 0)
    return float(np.quantile(top_scores, normal_fraction))


def _build_result(
    labels: Labels,
    base_probabilities: Floats,
    probabilities: Floats,
    thresholds: dict[str, float],
    target: OperatingPoint,
    base: ExportedModel,
    base_view_rule: ViewRule,
) -> dict[str, Any]:
    """Build the content of calibration.json."""
    result: dict[str, Any] = {
        "classes": labels.classes.names,
        "images_by_class": np.bincount(labels.targets, minlength=probabilities.shape[1]).tolist(),
        "patients": len(set(labels.patients)),
        "aim": {name: value for name, value in target._asdict().items() if value},
    }
    base_levels = aggregate_by_level(labels, base_probabilities, view_rule=base_view_rule)
    base_thresholds = base.card["thresholds_by_level"]
    for level, scored in aggregate_by_level(labels, probabilities).items() if thresholds else ():
        result[level] = {"threshold": thresholds[level], **estimate_rates(scored, thresholds[level])}
        if level in base_thresholds:
            rates = estimate_rates(base_levels[level], base_thresholds[level])
            result[level]["before"] = {name: rate["value"] for name, rate in rates.items()}
    return result


def _build_warnings(result: dict[str, Any], target: OperatingPoint) -> list[str]:
    """Return warnings about an insufficient sample size."""
    warnings = []
    if not result["probabilities_refitted"]:
        warnings.append(
            f"Only the thresholds were set. Refitting the probabilities needs {_MIN_PATIENTS_PER_CLASS} "
            "patients in each class."
        )
    levels = [level for level in LEVELS if level in result]
    for name in (result["aim"] or OperatingPoint._fields) if levels else ():
        level = min(levels, key=lambda level_name: result[level_name][name]["low"])
        value, low, _ = result[level][name].values()
        if low < (getattr(target, name) or value) - _MAX_ERROR_MARGIN:
            warnings.append(
                f"The sample is too small to set the {name} closely: by {level}, a new sample may measure as "
                f"little as {low:.0%}. Four times as many patients would halve that margin."
            )
    return warnings


def _build_card(
    base: ExportedModel, thresholds: dict[str, float], target: OperatingPoint, result: dict[str, Any]
) -> dict[str, Any]:
    refitted_parts = "probabilities and thresholds" if result["probabilities_refitted"] else "thresholds"
    purpose = "".join(f", for a {name} of {100 * value:g}%" for name, value in result["aim"].items())
    keeps_calibration = SITE_CALIBRATION in base.card and not result["probabilities_refitted"]
    sentences = [base.card["calibration"]] if keeps_calibration else []
    sentences.append(f"Its {refitted_parts} were refitted on {result['patients']} local patients{purpose}.")
    return (
        base.card
        | build_base_card(base.classes, thresholds, takes_crops=base.card["takes_crops"])
        | {f"threshold_is_for_{name}": value or None for name, value in target._asdict().items()}
        | ({"metrics_describe": "the model before it was calibrated"} if "metrics" in base.card else {})
        | {"calibration": " ".join(sentences), SITE_CALIBRATION: result}
        | {"created": datetime.now(UTC).isoformat()}
    )
