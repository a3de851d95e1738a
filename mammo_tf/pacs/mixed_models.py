"""Aggregation of an exam whose views were scored by different models.

Images are deleted after scoring, so a new model cannot rescore previous views. Scores of different models
are not comparable: each model classifies its own views, and the most severe prediction is used.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from mammo_tf.inference.exam_results import ExamResult, ViewResult
from mammo_tf.inference.exams import GroupPrediction, reconcile_marks
from mammo_tf.inference.predictions import ModelDescription
from mammo_tf.pacs.record import StoredView
from mammo_tf.pacs.results import add_warnings


def combine_views(views: Sequence[StoredView], current_model: ModelDescription) -> ExamResult:
    """Return the result of `views`, attributed to the model with the most severe prediction."""
    views_by_model = defaultdict(list)
    for view in views:
        if view.is_scored:
            views_by_model[view.model].append(view)
    if len(views_by_model) < 2:
        return _build_result(views, next(iter(views_by_model), current_model))
    parts = [_build_result(model_views, model) for model, model_views in views_by_model.items()]
    most_severe = max(parts, key=lambda part: _get_severity(part.aggregate, part.model))
    predictions = {view.case.path: view.prediction for view in views}
    predictions |= {case.path: prediction for part in parts for case, prediction in part.views}
    # Errors and warnings are aggregated over all views, which requires predictions with identical classes.
    template = most_severe.views[0].prediction
    uniform_predictions = {
        path: replace(p, probabilities=template.probabilities, thresholds=template.thresholds, findings=())
        for path, p in predictions.items()
    }
    exam = ExamResult.from_cases([view.case for view in views], [], uniform_predictions, most_severe.model)
    overall, deciding, breasts = exam.aggregate, most_severe.aggregate, {}
    if not overall.error:
        overall = replace(overall, prediction=deciding.prediction, probabilities=deciding.probabilities)
    for side in exam.breasts:
        candidates = [(part.breasts[side], part.model) for part in parts if side in part.breasts]
        breasts[side] = max(candidates, key=lambda candidate: _get_severity(*candidate))[0]
    view_results = [ViewResult(case, predictions[case.path]) for case, _ in exam.views]
    exam = replace(exam, aggregate=overall, breasts=breasts, views=view_results)
    return add_warnings(exam, list(map(_describe_part, parts)))


def _build_result(views: Sequence[StoredView], model: ModelDescription) -> ExamResult:
    cases, predictions = [view.case for view in views], {view.case.path: view.prediction for view in views}
    return ExamResult.from_cases(cases, [], reconcile_marks(cases, predictions), model)


def _get_severity(prediction: GroupPrediction, model: ModelDescription) -> tuple[bool, float]:
    return prediction.prediction in model.classes[1:], prediction.score


def _describe_part(part: ExamResult) -> str:
    names = ", ".join(view.name for view in part.views)
    call = part.aggregate.prediction if part.is_suspicious else "below its threshold"
    return f"{names}: scored by the {part.model} ({part.aggregate.score:.3f}, {call})"
