"""Exam-level results, with the text and layout that the worklist and the DICOM results share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from mammo_tf.cohort.cases import Case
from mammo_tf.inference.exams import (
    SIDE_NAMES,
    GroupPrediction,
    aggregate_exam,
    aggregate_predictions,
    find_missing_sides,
)
from mammo_tf.inference.grouping import group_exams, is_unattributed
from mammo_tf.inference.predictions import RESEARCH_DISCLAIMER, ModelDescription, Prediction
from mammo_tf.reporting.hanging import DisplayView, ExamLayout, lay_out_exam


class ViewResult(NamedTuple):
    """One image of an exam and its prediction, which may have an error."""

    case: Case
    prediction: Prediction

    @property
    def name(self) -> str:
        """Side and view, such as "Left MLO". Never the file name, which may contain the patient's name."""
        return f"{SIDE_NAMES.get(self.case.laterality, 'unknown side').capitalize()} {self.case.view}".strip()

    @property
    def caption(self) -> str:
        """The view's name and score."""
        scores = list(self.prediction.probabilities.values())
        return f"{self.name}: {f'{scores[-1]:.2f}' if scores else 'not scored'}"


@dataclass(frozen=True)
class ExamResult:
    """The predictions for one exam, its breasts and its views."""

    model: ModelDescription
    aggregate: GroupPrediction
    breasts: dict[str, GroupPrediction]
    """The scored breasts, by laterality."""
    views: list[ViewResult]
    """The scored views, and the unscored views that prevented an exam score."""

    @classmethod
    def from_cases(
        cls,
        exam: list[Case],
        unattributed: list[Case],
        predictions: Mapping[Path, Prediction],
        model: ModelDescription,
    ) -> Self:
        """Aggregate the `predictions` for the cases of one `exam`, after `reconcile_marks`."""
        (aggregate,) = aggregate_exam(exam, unattributed, predictions, "patient")
        groups = aggregate_exam(exam, unattributed, predictions, "breast")
        breasts = {side: g for side in "RL" for g in groups if g.laterality == side and not g.error}
        cases = {case.path: case for case in exam}
        view_cases = [cases[path] for path in aggregate.images]
        views = [ViewResult(case, get_prediction(case, predictions)) for case in view_cases]
        return cls(model, aggregate, breasts, views)

    @property
    def is_suspicious(self) -> bool:
        """Whether the exam was scored and its predicted class is not the least severe."""
        return self.aggregate.prediction in self.model.classes[1:]

    @property
    def has_marks(self) -> bool:
        """Whether any view shows a finding."""
        return any(view.prediction.marks for view in self.views)

    @property
    def missing_sides(self) -> list[str]:
        """The sides, "L" or "R", without a scored image."""
        return find_missing_sides([view.case for view in self.views])

    @property
    def result_label(self) -> str:
        """The predicted class for display; "incomplete" replaces the least severe if a side is missing."""
        if self.aggregate.error:
            return "not scored"
        if self.missing_sides and not self.is_suspicious:
            names = " and ".join(SIDE_NAMES[side] for side in self.missing_sides)
            return f"incomplete, {names} breast missing"
        return self.aggregate.prediction

    @property
    def side(self) -> str:
        """The breast with the higher score, or "both" if both are suspicious."""
        if sum(breast.prediction in self.model.classes[1:] for breast in self.breasts.values()) == 2:
            return "both"
        if self.aggregate.error or not all(view.case.laterality in SIDE_NAMES for view in self.views):
            return ""
        return SIDE_NAMES[max(self.breasts, key=lambda side: self.breasts[side].score)]

    @property
    def problems(self) -> list[str]:
        """The errors and warnings of the exam and its views, as sentences."""
        errors = [f"{view.name}: {view.prediction.error}." for view in self.views if view.prediction.error]
        warnings = [text for view in self.views for text in view.prediction.warnings]
        warnings += filter(None, self.aggregate.warning.split("; "))
        return errors + [f"{text[0].upper()}{text[1:]}." for text in dict.fromkeys(warnings)]

    @property
    def summary(self) -> str:
        """The exam and breast scores as text."""
        threshold = "" if self.model.threshold is None else f" (threshold {self.model.threshold:.3f})"
        sentences = [f"{SIDE_NAMES[s].capitalize()} breast {b.score:.3f}." for s, b in self.breasts.items()]
        if self.aggregate.error:
            return " ".join(["The exam could not be scored.", *sentences])
        score = self.aggregate.score
        return " ".join([f"Exam score {score:.3f}{threshold}: {self.result_label}.", *sentences])

    @property
    def statements(self) -> list[str]:
        """The full text of a result: summary, problems, model and disclaimers."""
        calibration = filter(None, [self.model.calibration_note])
        return [self.summary, *self.problems, f"{self.model}. {RESEARCH_DISCLAIMER}", *calibration]

    @property
    def layout(self) -> ExamLayout:
        """The layout of the views, with duplicate images shown once."""
        views = {(v.case.laterality, v.prediction.identity or v.case.path): v for v in self.views}.values()
        return lay_out_exam(
            [DisplayView(v.case.laterality, v.case.view, v.caption, v.prediction.view_image) for v in views]
        )


def get_prediction(case: Case, predictions: Mapping[Path, Prediction]) -> Prediction:
    """Return the prediction for `case`, or one with its exclusion reason as the error."""
    return predictions.get(case.path) or Prediction(case.path, error=case.reason)


@dataclass(frozen=True)
class ScoredFiles:
    """The predictions for a set of files, accessible by image, breast or exam."""

    model: ModelDescription
    files: Sequence[Path]
    cases: Sequence[Case]
    """One case per file, in order, followed by one per missing file that the sheet lists."""
    predictions: Mapping[Path, Prediction]

    def get_image_predictions(self) -> list[Prediction]:
        """Return one prediction per file."""
        return [get_prediction(case, self.predictions) for case in self.cases[: len(self.files)]]

    def get_group_predictions(self, level: str) -> list[GroupPrediction]:
        """Return one prediction per breast if `level` is "breast", or per exam if it is "patient"."""
        return aggregate_predictions(self.cases, self.predictions, level)

    def get_exam_results(self) -> list[ExamResult]:
        """Return one result per exam. Each unattributed damaged file forms a separate exam."""
        unattributed = list(filter(is_unattributed, self.cases))
        exams = [(exam, unattributed) for exam in group_exams(self.cases)]
        exams += [([case], []) for case in unattributed]
        return [ExamResult.from_cases(*exam, self.predictions, self.model) for exam in exams]
