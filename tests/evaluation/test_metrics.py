import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as oracle

from mammo_tf.cohort.cases import Labels
from mammo_tf.evaluation.levels import ScoredSamples, aggregate_by_level, choose_thresholds
from mammo_tf.evaluation.metrics import ClassificationResult, compute_auc, compute_log_loss, summarise_metrics
from mammo_tf.labels.classes import Classes

BINARY_CLASSES = Classes(("a", "b"), ordered=True)


def to_probabilities(scores):
    return np.c_[1 - np.array(scores), scores]


def summarise_scores(targets, patients, scores):
    classified = ClassificationResult(
        ScoredSamples(targets, patients, to_probabilities(scores)), (scores > 0.5).astype(int)
    )
    return summarise_metrics(classified, BINARY_CLASSES, resamples=400, seed=0)


@given(st.integers(0, 999), st.integers(2, 4))
def test_weighted_metrics_match_scikit_learn(seed, count):
    random = np.random.default_rng(seed)
    targets = np.arange(60) % count
    probabilities = random.multinomial(8, np.ones(count) / count, 60) / 8  # many ties
    decisions, weights = probabilities.argmax(1), random.integers(1, 4, 60).astype(float)
    actual = ClassificationResult(ScoredSamples(targets, targets, probabilities), decisions).compute_metrics(
        weights
    )
    pair, weighted = (targets, decisions), {"sample_weight": weights}
    average = "binary" if count == 2 else "macro"
    class_indices = [1] if count == 2 else range(count)
    expected = {
        "auc": np.mean(
            [oracle.roc_auc_score(targets == k, probabilities[:, k], **weighted) for k in class_indices]
        ),
        "accuracy": oracle.accuracy_score(*pair, **weighted),
        "accuracy_over_commonest": oracle.accuracy_score(*pair, **weighted)
        - oracle.accuracy_score(targets, 0 * targets, **weighted),
        "sensitivity": oracle.recall_score(*pair, average=average, **weighted),
        "specificity": np.mean(
            [oracle.recall_score(targets != k, decisions != k, **weighted) for k in class_indices]
        ),
        "precision": oracle.precision_score(*pair, average=average, zero_division=0, **weighted),
        "kappa": oracle.cohen_kappa_score(*pair, **weighted),
    }
    assert {name: values.mean() for name, values in actual.items()} == pytest.approx(expected)


def test_more_images_of_the_same_patients_do_not_narrow_an_interval():
    targets, patients = np.arange(80) % 2, np.arange(80)
    scores = 0.3 * targets + 0.7 * np.random.default_rng(0).random(80)
    expected = summarise_scores(targets, patients, scores)["auc"]
    assert expected["low"] < expected["value"] < expected["high"]
    assert summarise_scores(*(np.repeat(column, 4) for column in (targets, patients, scores)))[
        "auc"
    ] == pytest.approx(expected)


def test_a_perfect_result_on_few_patients_has_a_wide_interval():
    targets = np.arange(8) % 2
    assert summarise_scores(targets, np.arange(8), targets * 0.9)["sensitivity"]["low"] == pytest.approx(
        0.51, abs=0.01
    )


def test_a_proportion_of_few_patients_has_the_wilson_lower_bound():
    targets = np.arange(12) % 2
    actual = summarise_scores(targets, np.arange(12), targets * 0.9 * (np.arange(12) > 1))["sensitivity"]
    assert actual["low"] == pytest.approx(stats.binomtest(5, 6).proportion_ci(method="wilson").low, abs=1e-4)


def test_a_breast_and_an_exam_take_their_most_suspicious_view():
    labels = Labels.from_complete_exams(
        BINARY_CLASSES, np.array([0, 0, 1, 0]), np.array([0, 0, 0, 1]), np.array(["L", "L", "R", "L"])
    )
    levels = aggregate_by_level(labels, to_probabilities([0.9, 0.5, 0.6, 0.1]))
    assert levels["breast"].probabilities[:, 1] == pytest.approx([0.9, 0.6, 0.1])
    assert levels["patient"].probabilities[:, 1] == pytest.approx([0.9, 0.1])
    assert list(levels["patient"].targets) == [1, 0]


def test_levels_need_sides_or_labels_that_agree():
    def list_levels(classes, targets):
        labels = Labels.from_complete_exams(classes, np.array(targets), np.zeros(2, int), np.array(["", ""]))
        return list(aggregate_by_level(labels, np.full((2, len(classes.names)), 0.3)))

    tissue = Classes(("dense", "fatty", "glandular"), ordered=False)
    assert list_levels(BINARY_CLASSES, [0, 1]) == list_levels(tissue, [2, 2]) == ["image", "patient"]
    assert list_levels(tissue, [0, 2]) == ["image"]


def test_the_threshold_balances_sensitivity_and_specificity():
    labels = Labels.from_complete_exams(
        BINARY_CLASSES, np.array([0, 0, 1, 0, 1, 1]), np.arange(6), np.full(6, "")
    )
    assert choose_thresholds(labels, to_probabilities([0.01, 0.02, 0.03, 0.05, 0.06, 0.3]))[
        "image"
    ] == pytest.approx(0.04)


def test_plain_auc_and_log_loss_have_known_values():
    targets = np.array([0, 0, 1, 1])
    probabilities = np.float32([[0.9, 0.1], [0.3, 0.7], [0.4, 0.6], [1, 0]])
    assert compute_auc(targets, probabilities) == 0.25
    assert compute_log_loss(targets, probabilities) == pytest.approx(-np.log([0.9, 0.3, 0.6, 1e-12]).mean())
    assert compute_auc(np.arange(3), np.array([[5, 3, 2], [6, 2, 2], [1, 1, 8]]) / 10) == pytest.approx(2 / 3)


def test_plain_auc_and_log_loss_are_nan_where_undefined():
    diverged = np.full((2, 2), np.nan)
    assert np.isnan([compute_auc(np.arange(2), diverged), compute_log_loss(np.arange(2), diverged)]).all()
    assert np.isnan(compute_auc(np.arange(2), np.full((2, 3), 1 / 3)))
