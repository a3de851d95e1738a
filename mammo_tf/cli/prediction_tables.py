"""CSV output of the `predict` command."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from mammo_tf.cli.summary import report_failures
from mammo_tf.files import print_csv
from mammo_tf.log import logger

if TYPE_CHECKING:
    from mammo_tf.inference.exams import GroupPrediction
    from mammo_tf.inference.predictions import ModelDescription, Prediction

_REGION_COLUMNS = ("found", "x0", "y0", "x1", "y1", "spacing_mm", "spacing_estimated")


def _build_header(classes: Iterable[str], extra_columns: Iterable[str]) -> list[str]:
    return ["image", "prediction", *(f"p_{name}" for name in classes), "error", *extra_columns, "warning"]


def _build_row(
    image: str, prediction: "Prediction | GroupPrediction", classes: Iterable[str], extras: Iterable[object]
) -> list[object]:
    scores = (prediction.probabilities.get(name, "") for name in classes)
    return [image, prediction.prediction, *scores, prediction.error, *extras, prediction.warning]


def print_predictions(predictions: Iterable["Prediction"], model: "ModelDescription") -> int:
    """Print one row per image as `predictions` arrive, and return the exit status."""
    classes, region_columns = model.classes, _REGION_COLUMNS if model.has_region else ()
    failures, inverted_images = [], []

    def generate_rows() -> Iterator[list[object]]:
        for prediction in predictions:
            region: list[object] = [prediction.found, *prediction.box]
            region += [prediction.spacing_mm, prediction.spacing_estimated]
            if prediction.error:
                failures.append(f"{prediction.image}: {prediction.error}")
                region = [""] * len(region_columns)
            if prediction.inverted:
                inverted_images.append(prediction.image)
            yield _build_row(str(prediction.image), prediction, classes, region[: len(region_columns)])

    print_csv(sys.stdout, _build_header(classes, region_columns), generate_rows())
    if inverted_images:
        logger.info(f"Inverted images, which were turned back before scoring: {len(inverted_images)}.")
    return report_failures(failures)


def print_groups(groups: Sequence["GroupPrediction"], by: str, model: "ModelDescription") -> int:
    """Print one row per breast or exam in `groups`, and return the exit status."""
    classes = model.classes
    names = ["patient_id", *(["laterality"] if by == "breast" else []), "accession", "study_date"]
    rows = (
        _build_row(";".join(map(str, group.images)), group, classes, [getattr(group, name) for name in names])
        for group in groups
    )
    print_csv(sys.stdout, _build_header(classes, names), rows)
    failures = [group.error for group in groups if group.error]
    return report_failures(failures if groups else ["no file shows a breast"])
