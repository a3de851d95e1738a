"""Load and score an external cohort with an exported model, for `evaluate` and `calibrate`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from mammo_tf.arrays import Floats
from mammo_tf.cohort.builder import load_cohort
from mammo_tf.cohort.cases import Cohort
from mammo_tf.config.pipeline_files import DEFAULT_PIPELINE
from mammo_tf.config.settings import Settings, build_cohort_overrides
from mammo_tf.errors import InputError
from mammo_tf.files import AnyPath
from mammo_tf.inference.cohort_scoring import score_cases
from mammo_tf.inference.predictions import Prediction
from mammo_tf.inference.predictor import Predictor
from mammo_tf.labels.classes import Classes, is_positive
from mammo_tf.log import logger
from mammo_tf.models.backbones import LESION_NETWORK
from mammo_tf.reading.file_discovery import format_skipped_counts
from mammo_tf.runs.lineage import TrainingPatients, find_run, is_run_of
from mammo_tf.serving.builtin import BUILTIN, find_model
from mammo_tf.serving.versions import SITE_CALIBRATION, read_card
from mammo_tf.workflows.configuration import load_settings
from mammo_tf.workflows.planning import CohortOptions, check_option_names

OVERLAP_UNCHECKED_WARNING = (
    "The run that trained this model was not found, so nothing checked that these patients are new to it. "
    "If it was trained on any of them, these figures are too high. --run names that run."
)


def _has_training_run(card: Mapping[str, Any]) -> bool:
    return SITE_CALIBRATION in card or BUILTIN not in card


@dataclass(frozen=True)
class ExportedModel:
    """An exported version with its model card and, if found, the run that produced it."""

    version: Path
    card: dict[str, Any]
    run: Path | None

    @classmethod
    def find(cls, model: AnyPath, run: AnyPath | None, sibling_path: Path) -> Self:
        """Resolve `--model` and `--run`. Without `run`, also search the siblings of `sibling_path`."""
        version = find_model(model)
        card = read_card(version)
        if run is not None and not is_run_of(Path(run), version):
            raise InputError(f"{run} is not the run that made {version}.")
        if not run and _has_training_run(card):
            return cls(version, card, find_run(version, sibling_path))
        return cls(version, card, Path(run) if run else None)

    @property
    def classes(self) -> Classes:
        """The classes in the model card."""
        return Classes.from_json(self.card)

    def read_training_patients(self) -> TrainingPatients:
        """Read the patients that the model is known to be trained or calibrated on."""
        if self.run:
            return TrainingPatients.read(self.run)
        backbone = self.card.get("settings", {}).get("network.backbone", LESION_NETWORK)
        backbones = frozenset([backbone] if self.card["pretrained_on_mammograms"] else [])
        return TrainingPatients(pretrained_backbones=backbones, is_incomplete=_has_training_run(self.card))

    def read_cohort(
        self,
        data: AnyPath,
        labels: AnyPath | None,
        cohort_options: CohortOptions,
        *,
        crops: bool,
        lesions: AnyPath | None = None,
        overrides: Mapping[str, Any] | None = None,
    ) -> tuple[Cohort, Settings]:
        """Load the cohort in `data` with the model's classes. A class may have no images."""
        card, classes = self.card, self.classes
        check_option_names(cohort_options, CohortOptions.__optional_keys__)
        if crops and not card["takes_crops"]:
            raise InputError(f"{self.version} takes whole mammograms, not crops.")
        sheet, boxes = (None if path is None else Path(path) for path in (labels, lesions))

        def load_with_classes(
            values: Mapping[str, Sequence[str | int]], model_classes: Classes
        ) -> tuple[Cohort, Settings]:
            # Row merging and exam labels depend on severity, so they need all classes in order.
            if values and model_classes.ordered and values.keys() <= set(model_classes.names):
                values = {name: values.get(name, []) for name in model_classes.names}
            cohort_values = build_cohort_overrides(**{**cohort_options, "classes": values})
            settings = load_settings(DEFAULT_PIPELINE, {**cohort_values, **(overrides or {})})
            options: dict[str, Any] = {"lesions": boxes, "has_sides": False, "all_classes": False}
            cohort = load_cohort(Path(data), sheet, settings.cohort, crops=card["takes_crops"], **options)
            return cohort, settings

        values = cohort_options.get("classes") or {}
        if classes.ordered and not (values or BUILTIN in card):
            values = {name: card["label_values"].get(name, [name]) for name in classes.names}
        cohort, settings = load_with_classes(values, classes)
        if BUILTIN in card:
            cohort_names, classes = cohort.classes.names, _match_builtin_classes(cohort.classes, classes)
            if len(cohort_names) == 1 and cohort_names[0] in classes.names:
                cohort, settings = load_with_classes(values or {cohort_names[0]: cohort_names}, classes)
        class_list = ", ".join(classes.names)
        if not set(cohort.classes.names) <= set(classes.names):
            raise InputError(
                f"The model's classes are {class_list}, but these labels give "
                f"{', '.join(cohort.classes.names)}. Map them to the model's with --classes, as in "
                f"--classes {classes.names[-1]}=VALUE."
            )
        cohort.classes = classes
        cohort.validate()
        if not cohort.used:
            raise InputError(f"No image of {data} has a label in one of the classes {class_list}.")
        logger.info(f"Labels from {cohort.source}, for {len(cohort.used)} images")
        if cohort.skipped_files:
            logger.info(format_skipped_counts(cohort.skipped_files))
        return cohort, settings


def _match_builtin_classes(cohort_classes: Classes, model_classes: Classes) -> Classes:
    """Rename the built-in `model_classes` after `cohort_classes`; the more severe one is positive."""
    names, (normal, suspicious) = cohort_classes.names, model_classes.names
    if cohort_classes.ordered and len(names) == 2 and set(names) != {normal, suspicious}:
        return cohort_classes
    if len(names) == 1 and (positive := is_positive(names[0])) is not None:
        return Classes((normal, *names) if positive else (*names, suspicious), ordered=True)
    return model_classes


def score_new_patients(
    version: Path, cohort: Cohort, known_patients: TrainingPatients, settings: Settings, *, heatmaps: bool
) -> tuple[list[Prediction], Floats, list[str]]:
    """Return the predictions, probabilities and warnings, after excluding known patients and duplicates."""
    known_count = known_patients.keep_new_patients(cohort)  # by id first, to avoid scoring their images
    spacing_mm = settings.cohort.pixel_spacing_mm
    predictions_by_image = score_cases(Predictor(model=version), cohort.used, spacing_mm, heatmaps=heatmaps)
    cohort.validate()
    known_count += known_patients.keep_new_patients(cohort)
    cohort.drop_duplicates(has_sides=False)
    predictions = [predictions_by_image[case.image] for case in cohort.used]
    warnings = [OVERLAP_UNCHECKED_WARNING] * known_patients.is_incomplete
    if known_count:
        warnings.append(
            f"Patients that the model was trained or calibrated on are not counted: {known_count}."
        )
    probabilities = np.array([[*prediction.probabilities.values()] for prediction in predictions])
    return predictions, probabilities, warnings
