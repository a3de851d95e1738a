"""FROC analysis of held-out findings against the lesion annotations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mammo_tf.cohort.annotations import Annotations, read_lesion_boxes
from mammo_tf.cohort.cases import Case, Labels
from mammo_tf.config.settings import Settings
from mammo_tf.errors import ImageError
from mammo_tf.evaluation.froc import MarkedImage, summarise_froc
from mammo_tf.log import logger
from mammo_tf.reading.workers import get_reader_pool
from mammo_tf.runs.predictions import Regions


def measure_findings(
    cases: Sequence[Case], labels: Labels, regions: Regions, settings: Settings
) -> dict[str, Any]:
    """Return the `froc` entry of metrics.json, or {} if there are no findings or no annotations.

    An unannotated image is included only if it is known to be lesion-free: its class is the least severe,
    and no image of that class is annotated.
    """
    if not len(regions.finding_threshold):
        return {}
    annotated_rows = [row for row, case in enumerate(cases) if case.boxes or case.masks]
    tasks = (Annotations.from_case(cases[row]) for row in annotated_rows)
    results = dict(zip(annotated_rows, get_reader_pool().map(read_lesion_boxes, tasks), strict=True))
    errors = {row: result for row, result in results.items() if isinstance(result, ImageError)}
    if errors:
        example = f"e.g. {cases[min(errors)].image} ({errors[min(errors)]})"
        logger.warning(f"The FROC curve excludes {len(errors)} images with invalid annotations, {example}.")
    lesions = {row: b for row, b in results.items() if not isinstance(b, ImageError) and len(b)}
    if not lesions:
        return {}
    if labels.classes.ordered and labels.targets[list(lesions)].all():
        lesion_free_rows = set(np.flatnonzero(labels.targets == 0).tolist()) - errors.keys()
        lesions |= dict.fromkeys(lesion_free_rows, np.zeros((0, 4)))
    images = []
    for row, boxes in sorted(lesions.items()):
        findings, scores = regions.finding_boxes[row], regions.finding_scores[row]
        images.append(MarkedImage(labels.patients[row], boxes, findings[scores > 0], scores[scores > 0]))
    thresholds = regions.finding_threshold[sorted(lesions)].astype(float)
    resamples = settings.evaluation.resamples
    return {"froc": summarise_froc(images, thresholds, resamples=resamples, seed=settings.seed)}
