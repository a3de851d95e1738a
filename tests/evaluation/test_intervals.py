"""No interval has zero width, as stored or as printed."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from mammo_tf.evaluation.comparison import compute_paired_differences
from mammo_tf.evaluation.froc import MarkedImage, summarise_froc
from mammo_tf.evaluation.intervals import compute_wilson_bounds
from mammo_tf.evaluation.levels import ScoredSamples
from mammo_tf.evaluation.metrics import ClassificationResult, summarise_metrics
from mammo_tf.evaluation.secondary_metrics import summarise_secondary
from mammo_tf.labels.classes import Classes
from mammo_tf.reporting.result_summary import (
    describe_constant_prediction,
    format_difference,
    format_interval,
    summarise_results,
)

FURTHER_OPTIONS = {"ordered": True, "prevalence": 0.005, "resamples": 40, "seed": 0}


def make_classified(targets, patients, decisions, class_count, confidence=0.5):
    probabilities = confidence * np.eye(class_count)[decisions] + (1 - confidence) / class_count
    return ClassificationResult(ScoredSamples(targets, patients, probabilities), decisions)


def summarise_all(classified):
    classes = Classes(tuple("abcd"[: classified.samples.probabilities.shape[1]]), ordered=True)
    summary = summarise_metrics(classified, classes, resamples=40, seed=0)
    return summary | summarise_secondary(classified, **FURTHER_OPTIONS)


def find_defined_estimates(tree):
    if isinstance(tree, dict) and "value" in tree:
        return [] if tree["value"] is None else [tree]
    children = tree.values() if isinstance(tree, dict) else ()
    return [estimate for child in children for estimate in find_defined_estimates(child)]


def assert_positive_widths(tree):
    estimates = find_defined_estimates(tree)
    assert estimates
    for estimate in estimates:
        assert estimate["low"] <= estimate["value"] <= estimate["high"]
        assert estimate["high"] - estimate["low"] > 1e-9
        low, high = re.search(r"\((.+)–(.+)\)", format_interval(estimate)).groups()
        assert float(low) < float(high)


@pytest.mark.parametrize("class_count", [2, 3, 4])
@pytest.mark.parametrize("behaviour", ["first class", "last class", "perfect", "always wrong"])
@given(patient_count=st.sampled_from([1, 2, 40]), confidence=st.sampled_from([0, 0.5, 1]))
def test_degenerate_classifier_has_no_zero_width_interval(class_count, behaviour, patient_count, confidence):
    targets = np.arange(120) % class_count
    decisions = {
        "first class": 0 * targets,
        "last class": 0 * targets + class_count - 1,
        "perfect": targets,
        "always wrong": (targets + 1) % class_count,
    }[behaviour]
    patients = np.arange(120) * patient_count // 120
    assert_positive_widths(
        summarise_all(make_classified(targets, patients, decisions, class_count, confidence))
    )


@pytest.mark.parametrize(
    ("success_count", "trial_count", "expected"),
    [(81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611)), (1, 29, (0.0061, 0.1718)), (0, 0, (0, 1))],
)
def test_wilson_bounds_have_known_values(success_count, trial_count, expected):
    proportion = success_count / max(trial_count, 1)
    assert compute_wilson_bounds(proportion, trial_count) == pytest.approx(expected, abs=1e-4)


def test_ppv_without_true_positives_has_the_upper_bound_of_the_sensitivity():
    targets, decisions = np.repeat([1, 0, 0], [10, 10, 90]), np.repeat([0, 1, 0], [10, 10, 90])
    ppv = summarise_all(make_classified(targets, np.arange(110), decisions, 2))["ppv_at_prevalence"]
    true_positives = 0.005 * stats.binomtest(0, 10).proportion_ci(method="wilson").high
    assert ppv["value"] == 0
    assert ppv["high"] >= true_positives / (true_positives + 0.1 * 0.995)


def test_froc_of_identical_patients_has_no_zero_width_interval():
    lesions = np.array([[0, 0, 9, 9], [20, 20, 29, 29]])
    images = [MarkedImage(patient, lesions, lesions[:1], np.ones(1)) for patient in range(3)]
    assert_positive_widths(summarise_froc(images, 0.5, resamples=40, seed=0))


def test_two_models_with_equal_decisions_are_not_proven_equal():
    targets = np.arange(20) % 2
    first, second = (
        make_classified(targets, np.arange(20), targets, 2, confidence) for confidence in (0.5, 0.6)
    )
    assert_positive_widths(compute_paired_differences(first, second, **FURTHER_OPTIONS)[2])


def test_narrow_interval_is_printed_with_more_decimals():
    estimate = {"value": 0.9991, "low": 0.9987, "high": 0.9994}
    assert format_interval(estimate) == "0.9991 (0.9987–0.9994)"
    assert format_difference({"value": 0.002, "low": 0.001, "high": 0.003}) == "+0.002 (+0.001 to +0.003)"


def test_verdict_names_a_constant_prediction():
    targets = np.arange(120) % 4
    image = summarise_all(make_classified(targets, np.arange(120), 0 * targets + 2, 4))
    metrics = {"classes": "abcd", "test_patients": 120, "test_patients_by_class": [30] * 4, "image": image}
    metrics["constant_prediction"] = True
    assert "every test image the same class, c." in summarise_results(metrics).warning
    assert not describe_constant_prediction(metrics | {"image": {"confusion": [[0, 0], [0, 9]]}})
