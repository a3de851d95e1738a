"""Resolve the options of `train` to settings and a cohort, and validate them without TensorFlow."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from mammo_tf.classifiers.estimator import Estimator
from mammo_tf.classifiers.registry import create_estimator
from mammo_tf.cohort.builder import load_cohort
from mammo_tf.cohort.cases import Cohort
from mammo_tf.cohort.pretraining import mark_pretraining_cases
from mammo_tf.cohort.splits import draw_validation_rows
from mammo_tf.config.pipeline_files import DEFAULT_PIPELINE
from mammo_tf.config.settings import AnnotationSettings, Settings, build_cohort_overrides
from mammo_tf.data.beam import create_header_reader
from mammo_tf.data.cache import compute_digest, hash_file
from mammo_tf.errors import InputError
from mammo_tf.evaluation.levels import compute_min_patients
from mammo_tf.files import AnyPath
from mammo_tf.log import logger
from mammo_tf.models.backbones import PER_PATCH
from mammo_tf.reading.file_discovery import format_skipped_counts
from mammo_tf.runs.fingerprint import compute_data_fingerprint, compute_file_digests
from mammo_tf.runs.lineage import TrainingPatients
from mammo_tf.runs.run_directory import NETWORK_FILE
from mammo_tf.serving.versions import read_card
from mammo_tf.workflows.configuration import resolve_settings
from mammo_tf.workflows.method_description import describe_sampling


class CohortOptions(TypedDict, total=False):
    """Options that control how a cohort is loaded."""

    label_column: str | None
    columns: Mapping[str, str] | None
    classes: Mapping[str, Sequence[str | int]] | None
    where: Mapping[str, Sequence[str | int]] | None
    subgroups: Sequence[str] | None
    unlisted: str | None
    independent_images: bool
    new_patients: bool
    pixel_spacing_mm: float | None


class TrainOptions(CohortOptions, total=False):
    """Options of `train` that affect its result."""

    labels: AnyPath | None
    pipeline: AnyPath
    settings: Mapping[str, Any] | None
    lesions: AnyPath | None
    crops: bool
    folds: int | None
    sensitivity: float | None
    prevalence: float | None
    seed: int | None
    start_from: AnyPath | None


@dataclass(frozen=True)
class Plan:
    """Validated inputs of a training run."""

    name: str
    settings: Settings
    cohort: Cohort
    file_digests: dict[Path, str]
    base_run: Path | None
    sources: dict[str, Any]
    """Input paths and data fingerprint, for run.json."""
    fingerprint: str

    @property
    def base_weights_path(self) -> Path | None:
        """Path of the weights file of the `--from` run."""
        return self.base_run and self.base_run / NETWORK_FILE

    def read_base_patients(self) -> TrainingPatients:
        """Read the training patients of the `--from` run."""
        return TrainingPatients.read(self.base_run) if self.base_run else TrainingPatients()


def check_option_names(options: Mapping[str, Any], known_names: frozenset[str]) -> None:
    """Raise an InputError if a key of `options` is not in `known_names`."""
    if unknown_names := options.keys() - known_names:
        raise InputError(f"There is no option {min(unknown_names)!r}.")


def resolve_options(
    options: TrainOptions, extra_overrides: Mapping[str, Any] | None = None
) -> tuple[Settings, dict[str, str]]:
    """Return the settings for `options`, and the reason for each specified key that has no effect."""
    check_option_names(options, TrainOptions.__optional_keys__)
    folds = options.get("folds")
    shorthands = {
        "evaluation.folds": folds,
        "evaluation.test_share": None if folds is None else 0,
        "evaluation.sensitivity": options.get("sensitivity"),
        "evaluation.prevalence": options.get("prevalence"),
        "view.region": "crop" if options.get("crops") else None,
        "seed": options.get("seed"),
    }
    overrides = {
        **(options.get("settings") or {}),
        **{key: value for key, value in shorthands.items() if value is not None},
        **build_cohort_overrides(**{name: options.get(name) for name in CohortOptions.__optional_keys__}),
        **(extra_overrides or {}),
    }
    pipeline, base_run = os.fspath(options.get("pipeline", DEFAULT_PIPELINE)), options.get("start_from")
    if base_run and Path(base_run, NETWORK_FILE).is_file():
        return resolve_settings(pipeline, overrides, _read_run_settings(Path(base_run)).network.backbone)
    return resolve_settings(pipeline, overrides)


def _read_run_settings(run: Path) -> Settings:
    return resolve_settings(str(run / "pipeline.toml"), {})[0]


def build_plan(data: AnyPath, options: TrainOptions, settings: Settings, beam: str | None = None) -> Plan:
    """Load the cohort in `data`, validate it against `settings`, and print a summary."""
    paths = (options.get("labels"), options.get("lesions"), options.get("start_from"))
    sheet, lesions, base_run = (None if path is None else Path(path) for path in paths)
    estimator = create_estimator(settings)
    check_inputs(estimator, lesions is not None, base_run)
    cohort = load_cohort(
        Path(data),
        sheet,
        settings.cohort,
        crops=settings.view.region == "crop",
        lesions=lesions,
        public_annotations=estimator.traits.uses_masks,
        read_headers=create_header_reader(beam),
    )
    cohort.validate()
    if excluded_count := base_run and TrainingPatients.read(base_run).keep_new_patients(cohort):
        logger.info(f"{excluded_count} patients are left out, as the earlier run was trained on them.")
    mark_pretraining_cases(cohort, settings.pretraining_patients)  # by name only, until the images are read
    check_cohort(estimator, cohort, base_run)
    counts = Counter(case.label for case in cohort.used)
    classes = ", ".join(f"{counts[name]} {name}" for name in cohort.classes.names)
    positive = f" The positive class is {cohort.classes.positive}." if cohort.classes.positive else ""
    logger.info(f"Labels from {cohort.source}")
    patient_count = len(set(map(cohort.get_patient_key, cohort.used)))
    logger.info(f"{len(cohort.used)} images of {patient_count} patients: {classes}.{positive}")
    if cohort.skipped_files:
        logger.info(format_skipped_counts(cohort.skipped_files))
    if annotated_count := sum(map(estimator.has_usable_annotations, cohort.used)):
        logger.info(
            f"{annotated_count} images have boxes or masks, from {cohort.annotation_source}. Those of "
            "test patients only measure the findings."
        )
        # Record this in pipeline.toml, so that a rerun without annotations fails.
        settings = settings.model_copy(update={"annotations": AnnotationSettings(use="required")})
    elif settings.annotations.use == "required":
        raise InputError(
            "This pipeline learns from boxes or masks, and no image has any. Give them with --lesions, or "
            "train without them with --set annotations.use=if-given."
        )
    if base_run:
        logger.info(f"Starting from the network of {base_run}.")
    if not cohort.classes.ordered:
        logger.info("The classes have no order, so none is positive. --classes gives them one.")
    if options.get("folds") and len(settings.create_splits(cohort)) == 1:
        logger.warning("The sheet's own split is used, and not --folds.")
    for note in describe_sampling(estimator, cohort):
        logger.info(note)
    digests = compute_file_digests(cohort, beam)
    sources = {
        "data": os.fspath(data),
        "labels": cohort.source,
        "lesions": lesions and str(lesions),
        "started_from": base_run and str(base_run),
        "data_fingerprint": compute_data_fingerprint(cohort, digests),
    }
    weights = [Path(settings.network.weights).expanduser(), *([base_run / NETWORK_FILE] if base_run else [])]
    weight_digests = [hash_file(path) for path in weights if path.is_file()]
    fingerprint = compute_digest(sources["data_fingerprint"], settings, weight_digests)
    name = f"{Path(data).resolve().name}-{settings.name}"
    return Plan(name, settings, cohort, digests, base_run, sources, fingerprint)


def check_inputs(estimator: Estimator, has_lesions: bool, base_run: Path | None) -> None:
    """Reject an unusable `--lesions` or `--from`, before the cohort is loaded."""
    if has_lesions and not estimator.traits.uses_boxes:
        raise InputError("--lesions is for the pipelines whole-image and calcification, without --crops.")
    if base_run and not (base_run / NETWORK_FILE).is_file():
        raise InputError(f"{base_run} is not a run that trained a network: it has no {NETWORK_FILE}.")


def _get_warm_start_requirements(estimator: Estimator, class_count: int) -> dict[str, object]:
    """Return the values that an earlier run must match for a warm start from its weights."""
    settings, is_per_patch = estimator.settings, estimator.pooling == PER_PATCH
    values: dict[str, object] = {"kind of network": "multiple-instance" if is_per_patch else "pooled"}
    values |= {"network.backbone": settings.network.backbone, "network.blocks": settings.network.blocks}
    if not settings.backbone.strides:
        values["view.size"] = settings.view.size
    if is_per_patch:  # the heads fit the features of one set of weights only
        values |= {"network.weights": settings.network.weights, "number of classes": class_count}
    return values


def _check_warm_start(estimator: Estimator, class_count: int, base_run: Path) -> None:
    base_estimator, card = create_estimator(_read_run_settings(base_run)), read_card(base_run / "model")
    base_requirements = _get_warm_start_requirements(base_estimator, len(card["classes"]))
    for key, value in _get_warm_start_requirements(estimator, class_count).items():
        if value != base_requirements.get(key):
            raise InputError(
                f"--from {base_run} is incompatible: its {key} is {base_requirements.get(key)}, and "
                f"this run's is {value}. Use the same --pipeline and --set, and as many --classes."
            )


def check_cohort(estimator: Estimator, cohort: Cohort, base_run: Path | None) -> None:
    """Raise InputError if `estimator` cannot be trained on `cohort`. Reads no pixel data."""
    settings = estimator.settings
    if base_run:
        _check_warm_start(estimator, len(cohort.classes.names), base_run)
    splits = settings.create_splits(cohort)  # raises on patient leakage or too few patients
    estimator.check_cohort(cohort, splits)
    if settings.evaluation.sensitivity and not cohort.classes.ordered:
        raise InputError(
            "--sensitivity is for the most severe class. Give the classes an order with --classes."
        )
    labels, fraction = cohort.build_labels(), settings.training.validation_share
    for train in (labels[split.train] for split in splits):
        validation = train if settings.frozen else train[draw_validation_rows(train, fraction, settings.seed)]
        sensitivity, positive_count = settings.evaluation.sensitivity, validation.count_class_patients()[-1]
        if positive_count < (min_count := compute_min_patients(sensitivity)):
            raise InputError(
                f"A sensitivity of {sensitivity:g} needs {min_count} positive patients to set the threshold, "
                f"and there are {positive_count}. Lower --sensitivity, or add patients."
            )
