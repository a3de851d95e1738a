"""Scoring of a cohort's cases with an exported model, as a server would run it."""

from collections.abc import Sequence

from mammo_tf.cohort.cases import Case
from mammo_tf.inference.predictions import Prediction
from mammo_tf.inference.predictor import Predictor
from mammo_tf.inference.scorer import Task, predict_cases
from mammo_tf.progress import track_progress

_TEMPLATE = Task(with_identity=True, with_perceptual_hash=True)


def score_cases(
    predictor: Predictor, cases: Sequence[Case], pixel_spacing_mm: float, *, heatmaps: bool = False
) -> dict[str, Prediction]:
    """Return the predictions for `cases` by image name, and reject the cases that cannot be scored."""
    template = _TEMPLATE._replace(fallback_spacing_mm=pixel_spacing_mm, with_heatmap=heatmaps)
    results = predict_cases(predictor.scorer.predict_tasks, cases, template)
    pairs = zip(cases, track_progress(results, "Scoring", len(cases), keep_bar=False), strict=True)
    return {case.image: prediction for case, prediction in pairs if not prediction.error}
