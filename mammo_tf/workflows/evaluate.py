"""The `evaluate` workflow: measure an exported model on an external cohort."""

import os
from collections.abc import Iterator, Sequence
from importlib.metadata import version as library_version
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from mammo_tf.cohort.cases import Cohort
from mammo_tf.cohort.splits import Split
from mammo_tf.config.settings import Settings
from mammo_tf.data.cache import compute_digest
from mammo_tf.evaluation.metrics import HeldOutFold
from mammo_tf.files import AnyPath
from mammo_tf.inference.predictions import Prediction
from mammo_tf.log import logger
from mammo_tf.progress import show_spinner
from mammo_tf.reporting.flow_diagram import get_selection_warnings
from mammo_tf.runs import records
from mammo_tf.runs.fingerprint import compute_data_fingerprint, compute_file_digests
from mammo_tf.runs.run_directory import Run, RunDirectory
from mammo_tf.serving.builtin import BUILTIN
from mammo_tf.serving.versions import SITE_CALIBRATION, get_name_and_version
from mammo_tf.workflows.external_cohort import ExportedModel, score_new_patients
from mammo_tf.workflows.planning import CohortOptions
from mammo_tf.workflows.resources import require_writable
from mammo_tf.workflows.unclassed import score_unclassed

_MAX_UNFAMILIAR_FRACTION = 0.1
_DIGEST_LENGTH = 12


def evaluate_model(
    data: AnyPath,
    *,
    model: AnyPath,
    out: AnyPath,
    labels: AnyPath | None = None,
    run: AnyPath | None = None,
    lesions: AnyPath | None = None,
    crops: bool = False,
    prevalence: float | None = None,
    **choices: Unpack[CohortOptions],
) -> Run:
    """Measure an exported model on a labelled cohort, excluding its training patients.

    Args:
        data: The image directory.
        model: A version directory, its parent for the latest version, or "builtin".
        out: The output directory for the metrics and the report.
        labels: The label sheet, if it is not found in `data`.
        run: The run directory that produced `model`, if it is not found automatically.
        lesions: A sheet of boxes, against which the findings are measured.
        crops: Whether the images are lesion crops.
        prevalence: The screening prevalence at which the PPV is computed.
        **choices: The cohort options, as in `train_model`.

    Returns:
        The finished evaluation, with its metrics.

    Raises:
        InputError: If an argument is invalid, or the labels do not match the model's classes.

    Example:
        >>> result = evaluate_model("OTHER", model="saved_models/NAME", out="runs/other")
        >>> result.metrics["image"]["auc"]
    """
    exported = ExportedModel.find(model, run, Path(out))
    overrides = {} if prevalence is None else {"evaluation.prevalence": prevalence}
    cohort, settings = exported.read_cohort(
        data, labels, choices, crops=crops, lesions=lesions, overrides=overrides
    )
    data_digest = compute_data_fingerprint(cohort, compute_file_digests(cohort))
    fingerprint = compute_digest(data_digest, settings, exported.card, exported.run is None)
    directory = RunDirectory(Path(out), fingerprint)
    record = directory.read_finished_record()
    if record is None:
        require_writable(directory.path)
        sources = {"data": os.fspath(data), "lesions": lesions and os.fspath(lesions)}
        sources["data_fingerprint"] = data_digest
        record = _run_evaluation(directory, cohort, settings, exported, sources)
    else:
        logger.info("This evaluation is finished already.")
    return Run(directory.path, exported.version, directory.read_json("metrics.json"), record)


def _run_evaluation(
    directory: RunDirectory, cohort: Cohort, settings: Settings, model: ExportedModel, sources: dict[str, Any]
) -> dict[str, Any]:
    known_patients = model.read_training_patients()
    with directory.measure_time("scoring"):
        arguments = model.version, cohort, known_patients, settings
        predictions, probabilities, warnings = score_new_patients(*arguments, heatmaps=True)
        unclassed = score_unclassed(*arguments)
    from mammo_tf.runs.predictions import Regions
    from mammo_tf.workflows.assessment import Assessment

    warnings += get_selection_warnings(cohort)
    warnings += _build_warnings(predictions, is_site_calibrated=SITE_CALIBRATION in model.card)
    splits = [Split.from_test_mask(np.ones(len(predictions), bool))]
    with directory.acquire_lock([]), show_spinner("Measuring"):
        thresholds = model.card["thresholds_by_level"]
        held_out = HeldOutFold(cohort.build_labels(), probabilities, thresholds, predictions[0].view_rule)
        records.write_cohort(directory.path / "cohort.csv", cohort, splits)
        Assessment(cohort, splits, [held_out], Regions.from_predictions(predictions), settings).write_results(
            directory.path,
            data=Path(sources["data"]),
            card=model.card,
            design="An exported model was applied as it is, with the thresholds that it came with.",
            warnings=warnings,
            unclassed=unclassed,
            model_name=_describe_model(model, predictions[0].model_digest),
        )
        return directory.write_record(
            {
                "versions": {"mammo-tf": library_version("mammo-tf")},
                **sources,
                "labels": cohort.source,
                "model": str(model.version),
                "training_run": model.run and str(model.run),
                "cautions": warnings,
                **records.summarise_cohort(cohort),
            }
        )


def _describe_model(model: ExportedModel, model_digest: str) -> str:
    """Format the name, version and digest of `model`, without its full path because reports are shared."""
    name, number = get_name_and_version(model.version)
    if BUILTIN in model.card and SITE_CALIBRATION not in model.card:
        name = f"{BUILTIN}, version {model.card[BUILTIN]}"
    elif number is None:
        name = f"{model.version.resolve().parent.name}/{name}, not a numbered version"
    else:
        name = f"{name}, version {number}"
    return f"{name} (digest {model_digest[:_DIGEST_LENGTH]})" if model_digest else name


def _build_warnings(predictions: Sequence[Prediction], *, is_site_calibrated: bool) -> Iterator[str]:
    if predictions[0].calibration_note:
        yield predictions[0].calibration_note
    unfamiliar_count = sum(prediction.unfamiliar for prediction in predictions)
    if unfamiliar_count > _MAX_UNFAMILIAR_FRACTION * len(predictions):
        subject = f"{unfamiliar_count} of these {len(predictions)} images"
        advice = ", so its thresholds may not suit them. `mammo-tf calibrate` refits those"
        yield f"{subject} are unlike those that the model was trained on{advice * (not is_site_calibrated)}."
