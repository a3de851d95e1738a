"""Held-out predictions that each training stage stores for evaluation."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mammo_tf.classifiers.classifier import Classifier, Variant
from mammo_tf.classifiers.findings import MAX_FINDINGS, align_finding_threshold
from mammo_tf.cohort.cases import Indices, Labels
from mammo_tf.data.dataset import Dataset
from mammo_tf.evaluation.metrics import HeldOutFold
from mammo_tf.files import write_atomically, write_json
from mammo_tf.inference.predictions import Prediction
from mammo_tf.runs.run_directory import REGIONS_FILE

_PREDICTIONS_FILE = "predictions.json"


@dataclass(frozen=True)
class Regions:
    """The box that was scored in each image, and the heat maps and findings if the classifier has any."""

    box: NDArray[np.int32]
    heatmap: NDArray[np.float32]
    finding_boxes: NDArray[np.int32]
    finding_scores: NDArray[np.float32]
    """Zero-padded after an image's last finding."""
    finding_threshold: NDArray[np.float32]

    @classmethod
    def from_outputs(cls, outputs: Mapping[str, Any]) -> Self:
        """Extract the regions from a classifier's `outputs`."""
        return cls(*(np.asarray(outputs.get(field.name, ())) for field in fields(cls)))

    @classmethod
    def from_predictions(cls, predictions: Sequence[Prediction]) -> Self:
        """Extract the regions from an export's `predictions`."""
        boxes = np.zeros((len(predictions), MAX_FINDINGS, 4), np.int32)
        scores = np.zeros(boxes.shape[:2], np.float32)
        for row, prediction in enumerate(predictions):
            for rank, finding in enumerate(prediction.findings):
                boxes[row, rank], scores[row, rank] = finding.box, finding.score
        regions = np.array([prediction.box for prediction in predictions], np.int32)
        heatmaps = np.array([p.heatmap for p in predictions if p.heatmap is not None], np.float32)
        thresholds = [p.finding_threshold for p in predictions if p.finding_threshold is not None]
        return cls(regions, heatmaps, boxes, scores, np.array(thresholds, np.float32))

    @classmethod
    def concatenate(cls, parts: Sequence["Regions"]) -> Self:
        """Concatenate `parts` along the image axis."""
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def write(self, directory: Path, **extra_arrays: Any) -> None:
        """Write regions.npz, including `extra_arrays`, to `directory`."""
        with write_atomically(directory / REGIONS_FILE) as temporary_path:
            np.savez(temporary_path, **vars(self), **extra_arrays)


@dataclass(frozen=True)
class Predictions:
    """One classifier's predictions for its test rows."""

    probabilities: list[list[float]]
    thresholds: dict[str, float]
    variants: dict[str, Variant]
    card_entries: dict[str, Any]
    regions: Regions

    @classmethod
    def from_classifier(cls, classifier: Classifier, dataset: Dataset, rows: Indices) -> Self:
        """Score the `rows` of `dataset` with `classifier`."""
        outputs = classifier.predict(dataset, rows)
        outputs |= align_finding_threshold(
            outputs, classifier.thresholds, ordered=dataset.labels.classes.ordered
        )
        for index, row in enumerate(rows if "heatmap" in outputs else ()):
            geometry = dataset.cases[row].header.geometry
            outputs["heatmap"][index] = geometry.flip(outputs["heatmap"][index])
            outputs["finding_boxes"][index] = geometry.restore_boxes(outputs["finding_boxes"][index])
        outputs["box"] = np.array([dataset.get_geometry(row).region for row in rows], np.int32)
        return cls(
            np.asarray(outputs.get("probabilities", ())).tolist(),
            dict(classifier.thresholds),
            classifier.predict_variants(dataset, rows),
            classifier.get_card_entries(),
            Regions.from_outputs(outputs),
        )

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Load the predictions from a stage's `directory`."""
        with np.load(directory / REGIONS_FILE) as archive:
            regions = Regions.from_outputs(archive)
        values = json.loads((directory / _PREDICTIONS_FILE).read_bytes())
        values["variants"] = {name: Variant(*parts) for name, parts in values["variants"].items()}
        return cls(**values, regions=regions)

    def write(self, directory: Path) -> None:
        """Save the predictions to a stage's `directory`."""
        values = {key: value for key, value in vars(self).items() if key != "regions"}
        write_json(directory / _PREDICTIONS_FILE, values)
        self.regions.write(directory)

    def to_held_out_fold(self, labels: Labels, variant: str | None = None) -> HeldOutFold:
        """Pair `labels` with the predictions of the served classifier, or of `variant` if given."""
        source = self.variants[variant] if variant else self
        return HeldOutFold(labels, np.array(source.probabilities), source.thresholds)
