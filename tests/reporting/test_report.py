import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from mammo_tf.cohort.cases import Case, Labels
from mammo_tf.cohort.splits import draw_folds
from mammo_tf.evaluation.levels import ScoredSamples, choose_thresholds
from mammo_tf.evaluation.metrics import ClassificationResult, summarise_metrics
from mammo_tf.evaluation.subgroups import collect_traits, evaluate_subgroups, find_shortcuts
from mammo_tf.labels.classes import Classes
from mammo_tf.reading.header import Header
from mammo_tf.reporting.result_summary import get_metric_warnings, summarise_results

BINARY_CLASSES = Classes(("well", "ill"), ordered=True)


def make_sample(count, separation, seed=0):
    targets = np.arange(count) % 4 // 3
    scores = 1 / (1 + np.exp(1 - np.random.default_rng(seed).normal(separation * targets)))
    labels = Labels.from_complete_exams(BINARY_CLASSES, targets, np.arange(count), np.full(count, "L"))
    return labels, ClassificationResult(
        ScoredSamples(targets, labels.patients, np.c_[1 - scores, scores]), (scores > 0.5) * 1
    )


@pytest.mark.parametrize(
    ("count", "strength", "headline", "comparison"),
    [
        (40, 9, "too small to tell", "Always answering well would be right for 75%"),
        (800, 0, "not been shown to be better than chance", "does worse"),
        (800, 3, "tells ill from well with an AUC of 0.99 (0.98–0.99)", "does better"),
    ],
)
def test_the_verdict_claims_only_what_the_data_support(count, strength, headline, comparison):
    labels, classified = make_sample(count, strength)
    metrics = {
        "classes": BINARY_CLASSES.names,
        "test_patients": count,
        "constant_prediction": False,
        "test_patients_by_class": labels.count_class_patients(),
    }
    summary = summarise_results(
        metrics | {"image": summarise_metrics(classified, BINARY_CLASSES, resamples=200, seed=0)}
    )
    assert headline in summary.headline
    assert comparison in summary.sentences[-1]


def test_a_named_sensitivity_holds_for_new_patients_on_average():
    sensitivities = []
    for seed in range(200):
        (labels, calibration_set), (_, test_set) = make_sample(156, 1, seed), make_sample(400, 1, 1000 + seed)
        threshold = choose_thresholds(labels, calibration_set.samples.probabilities, 0.9)["image"]
        sensitivities.append(
            np.mean(test_set.samples.probabilities[test_set.samples.targets == 1, 1] >= threshold)
        )
    assert 0.895 < np.mean(sensitivities) < 0.915


def test_one_image_without_a_side_keeps_the_breast_threshold():
    labels, classified = make_sample(400, 2)
    labels.sides[0] = ""
    thresholds = choose_thresholds(labels, classified.samples.probabilities)
    assert thresholds["breast"] == thresholds["image"] != 0.5


def test_sizes_that_all_differ_and_numbered_sites_are_shortcuts_too():
    labels, classified = make_sample(400, 0)
    headers = [Header(size=(100 + n + 500 * target, 90)) for n, target in enumerate(labels.targets)]
    cases = [Case("", None, "", "", header=h, traits={"site": str(n % 16)}) for n, h in enumerate(headers)]
    results = find_shortcuts(collect_traits(cases), labels, draw_folds(labels, 5, 0), classified, 0)
    assert {shortcut.trait: shortcut.auc["value"] > 0.98 for shortcut in results} == {
        "image size": True,
        "site": True,
    }


def test_only_a_trait_that_predicts_the_label_is_a_shortcut():
    labels, _ = make_sample(400, 0)
    random = np.random.default_rng(0)
    site = np.where(random.random(400) < 0.85, labels.targets, 1 - labels.targets)
    scores = 0.8 * site + 0.1 * random.random(400)  # a model that has learnt the site alone
    folds = draw_folds(labels, 5, 0)
    classified = ClassificationResult(
        ScoredSamples(labels.targets, labels.patients, np.c_[1 - scores, scores]), site
    )
    traits = {
        "site": site,
        "coin": random.integers(2, size=400),
        "unique": np.char.add("n", np.arange(400).astype(str)),
        "same": 0 * site,
    }
    in_fold_order = classified[np.concatenate([fold.test for fold in folds])]
    by_site, random_trait, unique = find_shortcuts(
        {k: v.astype(str) for k, v in traits.items()}, labels, folds, in_fold_order, 0
    )
    assert by_site.auc["value"] == pytest.approx(roc_auc_score(labels.targets, site), abs=0.05)
    assert by_site.stratified_auc == pytest.approx(0.5, abs=0.1)
    assert (random_trait.auc["low"] < 0.5, unique.auc["value"], unique.stratified_auc) == (True, 0.5, None)


def test_subgroups_pool_rare_values_and_bin_numbers_into_quartiles():
    labels, classified = make_sample(80, 2)
    cells = [{"age": str(20 + n), "ward": ["North", "north ", "", f"Ms {n}"][n // 20]} for n in range(80)]
    traits = collect_traits([Case("", None, "", "", traits=row) for row in cells])
    results = evaluate_subgroups(traits, labels, classified, ["ward"], 0)
    assert list(results) == ["age", "ward"]
    assert [group["count"] for group in results["age"].values()] == [20] * 4
    assert list(results["ward"]) == ["North", "not stated", "other values"]
    expected = roc_auc_score(labels.targets[:40], classified.samples.probabilities[:40, 1])
    assert results["ward"]["North"]["auc"]["value"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("trait", "rare_values", "expected_names"),
    [
        ("density", ["4"] * 3, ["4"]),
        ("density", ["extremely dense"], ["extremely dense"]),
        ("ward", ["South", "South", "D"], ["D", "South"]),
        ("site", [f"site {n:02}" for n in range(14)] * 2, [f"site {n:02}" for n in range(14)]),
        ("ward", ["ask Jane Doe"], ["other values"]),
        ("ward", ["Doe", "Doe", *(f"Name {n}" for n in range(9))], ["other values"]),
        ("age", ["97"], ["other values"]),
    ],
)
def test_small_subgroup_keeps_its_name_unless_it_could_identify_a_patient(trait, rare_values, expected_names):
    labels, classified = make_sample(80, 2)
    values = np.array(rare_values + ["2"] * (80 - len(rare_values)))
    results = evaluate_subgroups({trait: values}, labels, classified, [trait], 0)[trait]
    assert list(results) == ["2", *expected_names]
    assert sum(results[name]["count"] for name in expected_names) == len(rare_values)


def test_a_class_that_is_small_only_by_patient_is_named():
    metrics = {"classes": ["normal", "abnormal"], "test_patients_by_class": [60, 58], "shortcuts": {}}
    assert (
        "normal has only 2" in get_metric_warnings(metrics | {"patient": {"confusion": [[2, 0], [8, 50]]}})[0]
    )
    assert get_metric_warnings(metrics | {"patient": {"confusion": [[20, 5], [8, 50]]}}) == []
