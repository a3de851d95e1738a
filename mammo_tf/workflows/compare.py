"""The `compare` workflow: paired comparison of two finished runs. Does not import TensorFlow."""

import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mammo_tf.config.pipeline_files import read_defaults
from mammo_tf.config.settings import flatten_tables
from mammo_tf.errors import InputError
from mammo_tf.evaluation.comparison import compute_paired_differences
from mammo_tf.evaluation.metrics import count_min_class_patients
from mammo_tf.files import AnyPath
from mammo_tf.labels.classes import Classes
from mammo_tf.reporting.result_summary import MIN_RELIABLE_PATIENTS
from mammo_tf.runs import migration
from mammo_tf.runs.held_out import HeldOutImages
from mammo_tf.runs.run_directory import RUN_FORMAT

_SOURCE_KEYS = ("data", "labels", "lesions", "annotated_training_images", "started_from", "model")


class _StoredRun(NamedTuple):
    metrics: dict[str, Any]
    metadata: dict[str, Any]
    """Data sources, library versions and settings."""
    fingerprint: str
    images: HeldOutImages


def compare_runs(first: AnyPath, second: AnyPath) -> dict[str, Any]:
    """Compare two runs of `train`, `evaluate` or `sweep` on the images that both held out.

    Args:
        first: The baseline run directory.
        second: The run directory to compare with `first`.

    Returns:
        Under `image`, and where both runs have them under `breast` and `patient`, each metric of the second
        run minus that of the first, as `{value, low, high}` with a paired 95% bootstrap interval. `first` and
        `second` hold each run's own values on those images, and `differences` the differing inputs.

    Raises:
        InputError: If a run is unfinished, or the runs share no image or differ in classes or labels.

    Example:
        >>> compare_runs("runs/labels-only", "runs/with-boxes")["image"]["auc"]
    """
    runs = [_read_run(Path(first)), _read_run(Path(second))]
    first_images, second_images = (run.images for run in runs)
    if not (common_keys := [key for key in first_images.rows if key in second_images.rows]):
        raise InputError(
            "These runs held out no image in common, by patient id and file name. To compare two models, "
            "`evaluate` each of them on the same new patients, and compare those runs."
        )
    rows = [np.array([run.images.rows[key] for key in common_keys]) for run in runs]
    labels, second_labels = first_images.select_labels(rows[0]), second_images.select_labels(rows[1])
    classes, other = labels.classes, second_labels.classes
    is_same_scale = classes.ordered and other.ordered and len(classes.names) == len(other.names)
    if classes != other and not is_same_scale:
        names = " and ".join(", ".join(item.names) for item in (classes, other))
        raise InputError(f"The runs have different classes: {names}.")
    if mismatch_count := np.count_nonzero(labels.targets != second_labels.targets):
        raise InputError(
            f"The runs give different labels to {mismatch_count} of the {len(common_keys)} images "
            "that both held out."
        )
    labels = replace(labels, worst_left_out=np.maximum(labels.worst_left_out, second_labels.worst_left_out))
    levels = [run.images.classify_by_level(subset, labels) for run, subset in zip(runs, rows, strict=True)]
    prevalence = runs[1].metrics["screening_prevalence"]
    result: dict[str, Any] = {
        "images": len(common_keys),
        "patients": len(set(labels.patients)),
        "classes": classes.names,
        "screening_prevalence": prevalence,
        "first": {"run": str(first), "held_out_images": len(first_images.rows)},
        "second": {"run": str(second), "held_out_images": len(second_images.rows)},
    }
    options = {"prevalence": prevalence, "resamples": read_defaults()["evaluation.resamples"], "seed": 0}
    for level in (name for name in levels[0] if name in levels[1]):
        result["first"][level], result["second"][level], result[level] = compute_paired_differences(
            levels[0][level], levels[1][level], ordered=classes.ordered, **options
        )
    min_patient_count = count_min_class_patients(levels[0]["image"].samples)
    warning = f"One class has only {min_patient_count} of these patients: too few to rely on the intervals."
    cautions = [warning] if min_patient_count < MIN_RELIABLE_PATIENTS else []
    return result | {"differences": _find_differences(*runs), "cautions": cautions}


def _read_run(run: Path) -> _StoredRun:
    run = run / "best" if (run / "sweep.csv").exists() else run
    try:
        record, metrics = (migration.read_json(run / name) for name in ("run.json", "metrics.json"))
        pipeline = run / "pipeline.toml"
        settings = tomllib.loads(pipeline.read_text("utf-8")) if pipeline.exists() else {}
        classes = Classes.from_json(metrics)
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"{run} is not a finished run of `train`, `evaluate` or `sweep`.") from error
    if record.get("format", 0) > RUN_FORMAT:
        raise InputError(f"{run} was made by a newer mammo-tf. Upgrade to use it.")
    metadata = {name: record[name] for name in _SOURCE_KEYS if name in record}
    metadata.update(flatten_tables(settings))
    metadata |= {f"version of {name}": version for name, version in record.get("versions", {}).items()}
    metadata["command"] = "train" if settings else "evaluate"
    images = HeldOutImages.read(run, classes)
    return _StoredRun(metrics, metadata, record.get("data_fingerprint", ""), images)


def _find_differences(first: _StoredRun, second: _StoredRun) -> dict[str, dict[str, Any]]:
    """Return the sources, versions and settings that differ between `first` and `second`."""
    before, after = first.metadata, second.metadata
    # Different commands and file formats record different keys.
    same_schema = all(before.get(name) == after.get(name) for name in ("command", "format"))
    names = [name for name in before | after if same_schema or (name in before and name in after)]
    pairs = {name: (before.get(name), after.get(name)) for name in names if name != "format"}
    differences = {name: {"first": a, "second": b} for name, (a, b) in pairs.items() if a != b}
    has_same_sources = differences.keys().isdisjoint({"data", "labels", "lesions", "command"})
    if has_same_sources and first.fingerprint and second.fingerprint not in ("", first.fingerprint):
        digests: dict[str, Any] = {"first": first.fingerprint[:8], "second": second.fingerprint[:8]}
        differences["fingerprint of the files, labels and annotations"] = digests
    return differences
