"""Aggregation of image predictions by breast or exam, with the same rule as evaluation."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from mammo_tf.cohort.cases import Case
from mammo_tf.evaluation.levels import LEVELS, combine_views, predict_classes
from mammo_tf.inference.grouping import group_exams, is_unattributed
from mammo_tf.inference.predictions import Prediction
from mammo_tf.reading.header import BOTH_SIDES
from mammo_tf.reading.mammogram import BLANK_ERROR, CONTENT_ERRORS
from mammo_tf.reporting.hanging import STANDARD_VIEWS

SIDE_NAMES = {"L": "left", "R": "right"}
_NO_PATIENT_ID_WARNING = "there is no patient id"
_UNATTRIBUTED_WARNING = "a damaged file that names no patient may belong to this exam"


@dataclass(frozen=True)
class GroupPrediction:
    """The prediction for one breast or exam. `error` is set if an unscored image could show a cancer."""

    patient_id: str
    laterality: str
    images: tuple[Path, ...]
    prediction: str = ""
    probabilities: dict[str, float] = field(default_factory=dict)
    error: str = ""
    accession: str = ""
    study_date: str = ""
    warning: str = ""

    @property
    def score(self) -> float:
        """The probability of the most severe class."""
        return list(self.probabilities.values())[-1]


def aggregate_predictions(
    cases: Sequence[Case], predictions: Mapping[Path, Prediction], level: str
) -> list[GroupPrediction]:
    """Return one prediction per breast or exam. `predictions` must cover each case with status "used"."""
    unattributed = list(filter(is_unattributed, cases))
    note = "It names no patient, so any answer may lack it"
    exams = group_exams(cases)
    groups = [group for exam in exams for group in aggregate_exam(exam, unattributed, predictions, level)]
    return groups + [
        GroupPrediction("", "", (case.path,), error=f"{case.path}: {case.reason}. {note}")
        for case in unattributed
    ]


def aggregate_exam(
    exam: list[Case], unattributed: list[Case], predictions: Mapping[Path, Prediction], level: str
) -> list[GroupPrediction]:
    """Return the prediction for `exam`, or one per breast. Any `unattributed` file may belong to it."""
    if level == "patient":
        return [_aggregate_views(exam, "", unattributed, predictions, level)]
    sides = [case.laterality for case in exam if case.status == "used"]
    sides += [side for side in SIDE_NAMES if unattributed or _find_blocking_cases(exam, side)]
    return [_aggregate_views(exam, side, unattributed, predictions, level) for side in dict.fromkeys(sides)]


def reconcile_marks(exam: list[Case], predictions: Mapping[Path, Prediction]) -> dict[Path, Prediction]:
    """Return the predictions of `exam`, with marks hidden in a breast or exam classified as normal.

    Only exports whose view rule is "mean" are affected; other exports align the marks themselves.
    """
    exam_predictions = {case.path: predictions[case.path] for case in exam if case.path in predictions}
    if any(p.marks and p.ordered and p.view_rule == "mean" for p in exam_predictions.values()):
        for group in (g for level in LEVELS[1:] for g in aggregate_exam(exam, [], predictions, level)):
            if group.prediction == next(iter(group.probabilities), None):
                exam_predictions |= {path: predictions[path].hide_marks() for path in group.images}
    return exam_predictions


def find_missing_sides(exam: Sequence[Case]) -> list[str]:
    """Return the sides of which `exam` has no scored image. An image of unknown side may be of either."""
    scored_sides = {case.laterality for case in exam if case.status == "used"}
    return [] if "" in scored_sides else [side for side in SIDE_NAMES if side not in scored_sides]


def _is_retaken(case: Case, exam: list[Case]) -> bool:
    """Return whether `case` is a failed exposure whose side and view have a scored image in `exam`.

    A damaged file is not a failed exposure: it may show other tissue, such as one tile of a large breast.
    """
    if case.reason not in (BLANK_ERROR, *CONTENT_ERRORS.values()):
        return False
    scored_views = {(other.laterality, other.view) for other in exam if other.status == "used"}
    return bool(case.laterality and case.view) and (case.laterality, case.view) in scored_views


def _find_blocking_cases(exam: list[Case], side: str) -> list[Case]:
    """Return the unscored cases that prevent a prediction for the breast on `side`.

    A failed image blocks unless it was retaken. An excluded image, such as a raw duplicate, blocks only if
    `side` has no scored image.
    """
    unscored = [case for case in exam if case.status != "used" and case.laterality in (side, "", BOTH_SIDES)]
    if any(case.status == "used" and case.laterality == side for case in exam):
        return [case for case in unscored if case.failed and not _is_retaken(case, exam)]
    return unscored


def _list_view_warnings(exam: list[Case], sides: Sequence[str]) -> Iterator[str]:
    scored_cases = [case for case in exam if case.status == "used"]
    for side in sides if all(case.laterality for case in scored_cases) else ():
        name, views = SIDE_NAMES[side], {case.view for case in scored_cases if case.laterality == side}
        if not views:
            yield f"there is no image of the {name} breast"
        elif "" not in views:
            yield from (f"the {name} {view} view is missing" for view in STANDARD_VIEWS if view not in views)
        for case in exam:
            if case.failed and case.laterality == side:
                yield f"one of the {name} {case.view} images could not be scored"


def _get_first_nonempty(values: Iterable[str]) -> str:
    return next(filter(None, values), "")


def _aggregate_views(
    exam: list[Case], side: str, unattributed: list[Case], predictions: Mapping[Path, Prediction], level: str
) -> GroupPrediction:
    """Aggregate the whole `exam` if `level` is "patient", or else its views on `side`, which may be ""."""
    scored_cases = [c for c in exam if c.status == "used" and (level == "patient" or c.laterality == side)]
    sides = [laterality for laterality in SIDE_NAMES if side in ("", laterality)]
    blocking_cases = {id(case): case for s in sides for case in _find_blocking_cases(exam, s)}.values()
    errors = [f"{case.path}: {case.reason}" for case in blocking_cases]
    if unattributed and set(sides) & set(find_missing_sides(exam)):
        errors.append(f"a breast is missing, and {_UNATTRIBUTED_WARNING} ({unattributed[0].reason})")
    patient_id = _get_first_nonempty(case.patient_id for case in exam)
    warnings = [_NO_PATIENT_ID_WARNING] * (not patient_id) + [_UNATTRIBUTED_WARNING] * bool(unattributed)
    group = GroupPrediction(
        patient_id,
        side,
        tuple(case.path for case in (*scored_cases, *blocking_cases)),
        error="; ".join(errors),
        accession=_get_first_nonempty(case.study.sheet_accession or case.study.accession for case in exam),
        study_date=_get_first_nonempty(case.study.sheet_date or case.study.date for case in exam),
        warning="; ".join(warnings),
    )
    if errors:
        return group
    warnings += [text for case in scored_cases for text in predictions[case.path].warnings]
    warnings += _list_view_warnings(exam, sides)
    views = {(c.laterality, predictions[c.path].identity): predictions[c.path] for c in scored_cases}
    view_sides, reference = np.array([laterality for laterality, _ in views]), next(iter(views.values()))
    probabilities = np.array([list(view.probabilities.values()) for view in views.values()])
    rule = reference.ordered, reference.thresholds, reference.view_rule
    combined = combine_views(np.zeros(len(views), np.intp), view_sides, probabilities, *rule)
    # Each image of unknown side is a separate breast, so these are combined like the breasts of an exam.
    group_probabilities, classes = combined[level if side else "patient"][1], list(reference.probabilities)
    return replace(
        group,
        prediction=classes[predict_classes(group_probabilities, reference.thresholds.get(level))[0]],
        probabilities=dict(zip(classes, group_probabilities[0].tolist(), strict=True)),
        warning="; ".join(dict.fromkeys(warnings)),
    )
