"""Breast and exam predictions are consistent with the displayed findings."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mammo_tf.cohort.cases import Case
from mammo_tf.evaluation.calibration import TemperatureScaling
from mammo_tf.evaluation.levels import LEVELS
from mammo_tf.framework import tf
from mammo_tf.inference.exam_results import ExamResult
from mammo_tf.inference.exams import reconcile_marks
from mammo_tf.inference.predictions import ModelDescription, Prediction
from mammo_tf.labels.classes import Classes
from mammo_tf.serving.export import DecisionRule
from mammo_tf.serving.migration import migrate_outputs
from mammo_tf.serving.recalibration import Recalibration

FRACTIONS = st.integers(1, 19).map(lambda numerator: numerator / 20)
THRESHOLDS = st.fixed_dictionaries(dict.fromkeys(LEVELS, FRACTIONS))
DEFAULT_THRESHOLDS = dict.fromkeys(LEVELS, 0.5)


def make_views(class_count):
    """Return a strategy for each view's side, unnormalized probabilities and top finding score."""
    weights = st.lists(FRACTIONS, min_size=class_count, max_size=class_count)
    return st.lists(st.tuples(st.sampled_from("LR"), weights, FRACTIONS), min_size=1, max_size=5)


def score_exam(views, thresholds, *, stored=False, calibrated=True):
    """Build an `ExamResult` from export outputs. A `stored` export has no view rule or mark alignment."""
    cases, predictions = [], {}
    for index, (side, weights, finding_score) in enumerate(views):
        classes = Classes(("normal", "benign", "cancer")[: len(weights)], ordered=True)
        findings = {
            "probabilities": tf.constant([np.divide(weights, sum(weights))]),
            "finding_scores": tf.constant([[finding_score]]),
            "finding_threshold": tf.constant([0.5]),
            "finding_kinds": tf.constant([["mass"]]),
            "finding_boxes": tf.constant([[[0, 0, 9, 9]]]),
            "found": tf.constant([True]),
            "box": tf.constant([[0, 0, 99, 99]]),
        }
        outputs = DecisionRule(classes, thresholds, "", calibrated).add_decisions(findings)
        if stored:
            outputs["finding_threshold"] = findings["finding_threshold"]
            del outputs["view_rule"]
        outputs = migrate_outputs({name: values.numpy() for name, values in outputs.items()})
        cases.append(case := Case(str(index), Path(str(index)), "P1", "", laterality=side))
        predictions[case.path] = replace(Prediction.from_outputs(case.path, outputs), identity=case.image)
    model = ModelDescription.from_outputs(
        "test", 1, outputs | {"has_findings": [True], "has_region": [False]}
    )
    return ExamResult.from_cases(cases, [], reconcile_marks(cases, predictions), model)


@settings(max_examples=60)
@given(st.data(), st.sampled_from([2, 3]), st.booleans(), THRESHOLDS | st.just({}))
def test_nothing_with_a_mark_is_called_normal(data, class_count, stored, thresholds):
    exam = score_exam(data.draw(make_views(class_count)), thresholds, stored=stored)
    for case, prediction in exam.views:
        if prediction.marks:
            assert "normal" not in (exam.aggregate.prediction, exam.breasts[case.laterality].prediction)


@given(make_views(2), make_views(2), THRESHOLDS)
def test_an_exam_with_a_mark_outranks_one_without(first_views, second_views, thresholds):
    exams = [score_exam(views, thresholds) for views in (first_views, second_views)]
    lower, higher = sorted(exams, key=lambda exam: exam.aggregate.score)
    assert higher.has_marks >= lower.has_marks


@given(st.data(), st.sampled_from([2, 3]), THRESHOLDS | st.just({}))
def test_an_additional_view_never_lowers_the_predicted_severity(data, class_count, thresholds):
    views = data.draw(make_views(class_count))
    before, after = score_exam(views[:1], thresholds), score_exam(views, thresholds)
    side, get_severity = views[0][0], before.model.classes.index
    assert get_severity(after.aggregate.prediction) >= get_severity(before.aggregate.prediction)
    assert get_severity(after.breasts[side].prediction) >= get_severity(before.breasts[side].prediction)


@pytest.mark.parametrize(
    ("scores", "calibrated", "expected"),
    [
        ([0.9, 0.2], True, 0.55),
        ([0.9, 0.2, 0.1], True, 0.55),
        ([0.8, 0.1], True, 0.45),
        ([0.8, 0.1], False, 0.8),
    ],
)
def test_thresholds_that_were_fitted_to_means_are_applied_to_means(scores, calibrated, expected):
    views = [("L", [1 - score, score], score) for score in scores]
    exam = score_exam(views, DEFAULT_THRESHOLDS, stored=True, calibrated=calibrated)
    assert exam.aggregate.score == pytest.approx(expected)
    assert exam.has_marks == exam.is_suspicious == (expected > 0.5) != ("calibrate" in exam.aggregate.warning)


@pytest.mark.parametrize(
    ("side_scores", "expected"),
    [
        ([("", 0.1), ("L", 0.9)], [False, True]),
        ([("", 0.1), ("", 0.9)], [False, True]),
        ([("", 0.9), ("L", 0.6), ("L", 0.1)], [True, False, False]),
    ],
)
def test_an_image_without_laterality_does_not_affect_the_marks_of_other_images(side_scores, expected):
    views = [(side, [1 - score, score], score) for side, score in side_scores]
    exam = score_exam(views, DEFAULT_THRESHOLDS, stored=True)
    assert [bool(view.prediction.marks) for view in exam.views] == expected


@pytest.mark.parametrize(("finding_threshold", "expected"), [(0.0, 0.0), (0.25, 0.25), (None, 0.5)])
def test_recalibration_sets_the_finding_threshold(finding_threshold, expected):
    rule = DecisionRule(Classes(("normal", "cancer"), ordered=True), DEFAULT_THRESHOLDS, "")
    recalibration = Recalibration(rule, TemperatureScaling(1.0, (0.0, 0.0)), finding_threshold, False)
    outputs = {"probabilities": [[0.1, 0.9]], "finding_scores": [[0.8]], "finding_threshold": [0.7]}
    outputs = recalibration({name: tf.constant(values) for name, values in outputs.items()})
    assert outputs["finding_threshold"].numpy().tolist() == [expected]
