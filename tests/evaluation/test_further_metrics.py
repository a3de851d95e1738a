import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit, softmax
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from mammo_tf.cohort.cases import Labels
from mammo_tf.evaluation.calibration import TemperatureScaling, estimate_rates
from mammo_tf.evaluation.comparison import compute_paired_differences
from mammo_tf.evaluation.levels import ScoredSamples, choose_thresholds, predict_classes
from mammo_tf.evaluation.metrics import ClassificationResult, summarise_metrics
from mammo_tf.evaluation.misclassifications import select_misclassifications
from mammo_tf.evaluation.secondary_metrics import SecondaryMetrics, summarise_secondary
from mammo_tf.labels.classes import Classes

OPTIONS = {"ordered": True, "prevalence": 0.005}


def make_classified(seed, classes=2, count=200, separation=1.5):
    random, targets = np.random.default_rng(seed), np.arange(count) % classes
    logits = random.normal(separation * np.eye(classes)[targets]).round(1)  # with ties
    probabilities = softmax(logits, axis=1)
    return ClassificationResult(
        ScoredSamples(targets, np.arange(count), probabilities), predict_classes(probabilities, None)
    )


def make_labels(scored):
    classes = Classes(tuple("abc"[: scored.probabilities.shape[1]]), ordered=True)
    return Labels.from_complete_exams(
        classes, scored.targets, scored.patients, np.full(len(scored.targets), "L")
    )


@given(st.integers(0, 999), st.integers(2, 4))
def test_metrics_match_scikit_learn_under_bootstrap_weights(seed, classes):
    classified, weights = (
        make_classified(seed, classes),
        np.random.default_rng(seed).integers(0, 4, 200) * 1.0,
    )
    (targets, _, probabilities), decisions = classified.samples, classified.decisions
    positive, scores, weighted = targets == classes - 1, probabilities[:, -1], {"sample_weight": weights}
    fpr, tpr, _ = metrics.roc_curve(positive, scores, drop_intermediate=False, **weighted)
    regression = LogisticRegression(C=np.inf, tol=1e-10).fit(logit(scores)[:, None], positive, weights)
    expected = {
        "npv": metrics.precision_score(~positive, decisions != classes - 1, **weighted),
        "sensitivity_at_90_specificity": tpr[fpr <= 0.1 + 1e-9].max(),
        "sensitivity_at_95_specificity": tpr[fpr <= 0.05 + 1e-9].max(),
        "calibration_slope": regression.coef_.item(),
        "brier_score": metrics.brier_score_loss(targets, probabilities, **weighted),
    }
    if classes > 2:
        expected["quadratic_kappa"] = metrics.cohen_kappa_score(
            targets, decisions, weights="quadratic", **weighted
        )
    measured = SecondaryMetrics(classified, **OPTIONS).compute_metrics(weights)
    assert {name: measured[name] for name in expected} == pytest.approx(expected, abs=1e-4)


def test_the_ppv_is_that_of_gigerenzer_and_hoffrage_1995():
    """A prevalence of 1%, a sensitivity of 80% and a false positive rate of 9.6% give a PPV of 7.8%."""
    targets, decisions = (
        np.repeat([1, 1, 0, 0], [80, 20, 96, 904]),
        np.repeat([1, 0, 1, 0], [80, 20, 96, 904]),
    )
    classified = ClassificationResult(
        ScoredSamples(targets, np.arange(1100), np.eye(2)[decisions]), decisions
    )
    ppv = SecondaryMetrics(classified, ordered=True, prevalence=0.01).compute_metrics()["ppv_at_prevalence"]
    assert ppv == pytest.approx(0.078, abs=5e-4)


def test_zero_false_positives_in_a_small_sample_give_a_wide_ppv_interval():
    summary = summarise_secondary(
        make_classified(0, count=60, separation=9), **OPTIONS, resamples=100, seed=0
    )
    assert summary["ppv_at_prevalence"]["value"] == 1 > 20 * summary["ppv_at_prevalence"]["low"]
    assert summary["calibration_slope"]["value"] is None


def test_one_class_gives_only_the_defined_metrics():
    positives = make_classified(0)[np.arange(1, 200, 2)]
    summary = summarise_metrics(positives, make_labels(positives.samples).classes, resamples=100, seed=0)
    summary |= summarise_secondary(positives, **OPTIONS, resamples=100, seed=0)
    defined = {
        name
        for name, estimate in summary.items()
        if isinstance(estimate, dict) and estimate["value"] is not None
    }
    assert defined == {"accuracy", "accuracy_over_commonest", "sensitivity", "brier_score"}


def test_scaling_is_platts_and_never_reverses_the_ranking():
    scored = make_classified(0, count=4000).samples
    skewed = expit(3 * logit(scored.probabilities[:, 1]) + 2)
    probabilities, regression = np.c_[1 - skewed, skewed], LogisticRegression(C=np.inf, tol=1e-10)
    expected = regression.fit(logit(skewed)[:, None], scored.targets).predict_proba(logit(skewed)[:, None])
    np.testing.assert_allclose(
        TemperatureScaling.fit(probabilities, scored.targets)(probabilities), expected, atol=2e-3
    )
    assert TemperatureScaling.fit(probabilities, 1 - scored.targets).slope > 0


@pytest.mark.parametrize(("metric", "classes"), [("specificity", 2), ("specificity", 3), ("sensitivity", 3)])
def test_a_threshold_meets_its_target_on_new_patients_within_the_stated_interval(metric, classes):
    achieved_rates, is_covered = [], []
    for seed in range(300):
        calibration_set, test_set = (
            make_classified(seed + shift, classes, 150).samples for shift in (0, 1000)
        )
        threshold = choose_thresholds(
            make_labels(calibration_set), calibration_set.probabilities, **{metric: 0.9}
        )["image"]
        interval, positive = (
            estimate_rates(calibration_set, threshold)[metric],
            test_set.targets == classes - 1,
        )
        is_correct = (predict_classes(test_set.probabilities, threshold) == classes - 1) == positive
        achieved_rates.append(is_correct[positive == (metric == "sensitivity")].mean())
        is_covered.append(interval["low"] <= achieved_rates[-1] <= interval["high"])
    assert 0.895 < np.mean(achieved_rates) < 0.925
    assert 0.94 < np.mean(is_covered) < 0.995


def test_a_threshold_from_few_normals_lies_just_above_them():
    scores = np.linspace(0.01, 0.13, 19)
    normals = ScoredSamples(np.zeros(19, int), np.arange(19), np.c_[1 - scores, scores])
    assert (
        0.13
        < choose_thresholds(make_labels(normals), normals.probabilities, specificity=0.95)["patient"]
        < 0.131
    )


def test_paired_differences_are_second_minus_first_and_narrower_than_unpaired_ones():
    first = make_classified(0, separation=1)
    second = make_classified(0, separation=1.2)
    before, after, differences = compute_paired_differences(first, second, **OPTIONS, resamples=300, seed=0)
    aucs = [metrics.roc_auc_score(c.samples.targets, c.samples.probabilities[:, 1]) for c in (first, second)]
    assert (before["auc"], after["auc"]) == pytest.approx(aucs)
    assert differences["auc"]["value"] == pytest.approx(aucs[1] - aucs[0])
    assert 0 < differences["auc"]["low"] < differences["auc"]["high"] < 0.07


def test_misclassifications_are_sorted_by_severity_with_one_per_patient():
    targets, decisions = np.array([0, 1, 2, 2, 0, 2, 2]), np.array([1, 0, 1, 0, 2, 0, 2])
    probabilities = softmax(np.eye(3)[decisions] * np.array([9, 9, 9, 1, 1, 2, 1])[:, None], axis=1)
    classified = ClassificationResult(
        ScoredSamples(targets, np.array([0, 1, 2, 3, 4, 3, 5]), probabilities), decisions
    )
    assert select_misclassifications(classified, ordered=True) == [5, 2, 1, 4, 0]
