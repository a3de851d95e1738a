"""Validation of a model before it is published to the export directory that a server watches."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mammo_tf.cohort.cases import Cohort
from mammo_tf.cohort.splits import sample_patients
from mammo_tf.config.settings import Settings
from mammo_tf.errors import InputError, MammoError
from mammo_tf.evaluation.comparison import compare_classifiers, get_auc_difference
from mammo_tf.evaluation.metrics import HeldOutFold
from mammo_tf.files import write_json
from mammo_tf.inference.cohort_scoring import score_cases
from mammo_tf.inference.predictor import Predictor
from mammo_tf.progress import show_spinner
from mammo_tf.reporting.result_summary import describe_constant_prediction, format_difference
from mammo_tf.runs.lineage import TrainingPatients, find_run
from mammo_tf.runs.run_directory import REGIONS_FILE, RunDirectory
from mammo_tf.serving import versions

_TOLERANCE = 1e-3  # a GPU sums in a different order
_MAX_COMPARED_IMAGES = 2000
_MIN_PATIENTS_PER_CLASS = 5
_SENSITIVITY_KEY = "threshold_is_for_sensitivity"


class Release(NamedTuple):
    """The path of a run's model, and whether it was withheld from the export directory."""

    model: Path
    held_back: bool = False
    note: str = ""


def release_model(
    run: RunDirectory,
    record: Mapping[str, Any],
    cohort: Cohort,
    settings: Settings,
    export: Path,
    *,
    force: bool,
) -> Release:
    """Publish the model of `run`, unless it fails verification, predicts one class or is clearly worse."""
    if published_path := versions.find_matching_version(run.model, versions.list_versions(export)):
        return Release(published_path)
    is_blocked, note = False, ""
    if versions.find_matching_version(run.model, versions.list_withdrawn_versions(export)):
        is_blocked, note = True, "This model was rolled back."
    elif note := describe_constant_prediction(run.read_json("metrics.json")):
        is_blocked = True
    elif version_paths := versions.list_versions(export):
        try:
            is_blocked, note = _compare_with_served(run, cohort, settings, version_paths[max(version_paths)])
        except InputError as error:  # --force must be able to replace a corrupt version
            is_blocked, note = True, str(error)
    if is_blocked and not force:
        return _hold_back(run, export, note)
    _verify_export(run.model, record["probe"], cohort, settings)
    return Release(versions.publish_version(run.model, export), False, note)


def release_calibrated_model(
    run: RunDirectory,
    record: Mapping[str, Any],
    cohort: Cohort,
    settings: Settings,
    export: Path,
    *,
    force: bool,
) -> Release:
    """Publish a calibrated model, if it reproduces the run's predictions and replaces no other model."""
    if not force and _has_constant_calibrated_prediction(versions.read_card(run.model)):
        return _hold_back(run, export, "The new threshold gives every image of the sample the same class.")
    if (version_paths := versions.list_versions(export)) and not force:
        served = version_paths[max(version_paths)]
        has_card = (served / versions.CARD_FILE).is_file()
        if not has_card or versions.get_origin_digest(served) != versions.get_origin_digest(run.model):
            note = f"The served version {served.name} is of another model than the one that was calibrated."
            return _hold_back(run, export, note)
    _verify_export(run.model, record["probe"], cohort, settings)
    return Release(versions.publish_version(run.model, export, republish=True))


def _has_constant_calibrated_prediction(card: Mapping[str, Any]) -> bool:
    rates = card[versions.SITE_CALIBRATION].get("image")
    return bool(rates) and {rates[name]["value"] for name in ("sensitivity", "specificity")} == {0, 1}


def _hold_back(run: RunDirectory, export: Path, note: str) -> Release:
    advice = f"It is not added to {export}. Repeat the command with --force, or with another --export."
    return Release(run.model, True, f"{note} {advice}")


@show_spinner("Checking the export")
def _verify_export(
    model: Path, expected: Mapping[str, list[float]], cohort: Cohort, settings: Settings
) -> None:
    """Check that `model` reproduces `expected`, and write its example prediction for client tests."""
    from mammo_tf.serving.loading import LoadedModel

    cases = [case for case in cohort.used if case.image in expected]
    predictor = Predictor(model=model)
    assert isinstance(predictor.model, LoadedModel)
    png_outputs, _ = predictor.model.warm_up()
    predictions = score_cases(predictor, cases, settings.cohort.pixel_spacing_mm)
    for image, probabilities in expected.items():
        actual = list(predictions[image].probabilities.values()) if image in predictions else None
        if actual is None or not np.allclose(actual, probabilities, 0, _TOLERANCE):
            raise MammoError(
                f"The SavedModel {model} returns {actual} for {image}, expected {probabilities} "
                "as in evaluation. It is not exported."
            )
    [prediction] = predictor.predict(example := model / versions.EXAMPLE_FILE, with_heatmaps=False)
    actual = list(prediction.probabilities.values())
    if prediction.error or not np.allclose(png_outputs["probabilities"], actual, 0, _TOLERANCE):
        raise MammoError(f"The signatures of {model} disagree on {example.name}. It is not exported.")
    fields = ("prediction", "probabilities", "found", "box")
    expected = {name: getattr(prediction, name) for name in fields}
    write_json(example.with_suffix(".json"), {"pixel_spacing_mm": prediction.stated_spacing_mm, **expected})


def _compare_with_served(
    run: RunDirectory, full_cohort: Cohort, settings: Settings, served_path: Path
) -> tuple[bool, str]:
    """Compare the run's model with `served_path`. Return whether to hold it back, and an explanation."""
    name, skip_prefix = f"version {served_path.name}", f"Not compared with version {served_path.name}:"
    if not (served_path / versions.CARD_FILE).is_file():
        return True, f"The served {name} has no model card, so its classes are unknown."
    new_card, served_card = versions.read_card(run.model), versions.read_card(served_path)
    if new_card["classes"] != served_card["classes"]:
        new, served = (", ".join(card["classes"]) for card in (new_card, served_card))
        return True, f"This model's classes are {new}, but those of the served {name} are {served}."
    if new_card["takes_crops"] != served_card["takes_crops"]:
        return True, f"Of this model and the served {name}, one takes crops and the other whole images."
    if (new_card[_SENSITIVITY_KEY] or 0) < (sensitivity := served_card.get(_SENSITIVITY_KEY) or 0):
        return True, (
            f"The served {name} has its thresholds set for a sensitivity of {sensitivity:g}, and "
            "this model's are not. Train it with that --sensitivity."
        )
    if versions.SITE_CALIBRATION in served_card:
        return True, f"The served {name} was calibrated for a site, and this model is not."
    if new_card["metrics"]["folds"] > 1:
        return False, f"{skip_prefix} this model was trained on every patient of this cohort."
    if (served_run := find_run(served_path, run.path)) is None:
        return False, f"{skip_prefix} its run was not found, so whom it was trained on is unknown."
    with np.load(run.path / REGIONS_FILE) as archive:
        held_out = dict(zip(archive["image"].tolist(), archive["probabilities"], strict=True))
    cohort, training_patients = full_cohort.select_images(held_out), TrainingPatients.read(served_run)
    training_patients.exclude_from(cohort)
    if _has_minimum_patients(cohort):
        used_cases, sample = cohort.used, sample_patients(cohort.build_labels(), _MAX_COMPARED_IMAGES, 0)
        cohort = cohort.select_images({used_cases[row].image for row in sample})
        predictions = score_cases(Predictor(model=served_path), cohort.used, settings.cohort.pixel_spacing_mm)
        training_patients.exclude_from(cohort)  # scoring set the digests, so match those too
    if not _has_minimum_patients(cohort):
        return False, f"{skip_prefix} there are too few patients that neither was trained on."
    labels, images = cohort.build_labels(), [case.image for case in cohort.used]
    scores = {
        "served": [list(predictions[image].probabilities.values()) for image in images],
        "new": [held_out[image] for image in images],
    }
    results = {model: [HeldOutFold(labels, np.array(values), {})] for model, values in scores.items()}
    rows = compare_classifiers(results, "served", resamples=settings.evaluation.resamples, seed=settings.seed)
    is_worse = (rows["new"]["difference_high"] or 0) < 0
    difference = format_difference(get_auc_difference(rows["new"]))
    suffix = ", which is clearly worse" if is_worse else ""
    return is_worse, (
        f"On {len(set(labels.patients))} patients that neither was trained on, this model's AUC differs "
        f"from that of {name} by {difference}{suffix}."
    )


def _has_minimum_patients(cohort: Cohort) -> bool:
    return bool(cohort.used) and min(cohort.build_labels().count_class_patients()) >= _MIN_PATIENTS_PER_CLASS
