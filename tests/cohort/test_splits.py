from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mammo_tf import InputError
from mammo_tf.cohort.cases import Case, Cohort
from mammo_tf.cohort.splits import build_evaluation_splits, draw_inner_folds, draw_split
from mammo_tf.labels.classes import Classes


def make_cohort(rows):
    cases = [Case(f"{n}.png", Path(), *row) for n, row in enumerate(rows)]
    return Cohort(cases, Classes(("a", "b"), ordered=True))


def make_deduplicated_cohort(rows, identities):
    cohort = make_cohort(rows)
    for case, identity in zip(cohort.cases, identities, strict=True):
        case.identity = identity
    cohort.drop_duplicates()
    return cohort


def make_splits(rows, folds=5, seed=0):
    return build_evaluation_splits(make_cohort(rows), folds=folds, test_share=0, seed=seed)


@given(st.lists(st.text("ab", min_size=1, max_size=4), max_size=40), st.integers(2, 5), st.integers(0, 99))
def test_folds_test_each_image_once_and_keep_patients_whole(patients, folds, seed):
    rows = [(f"p{n}", label) for n, labels in enumerate([*patients, *"ab" * 5]) for label in labels]
    labels, splits = make_cohort(rows).build_labels(), make_splits(rows, folds, seed)
    assert sorted(np.concatenate([split.test for split in splits])) == list(range(len(rows)))
    for split in splits:
        assert not set(labels.patients[split.train]) & set(labels.patients[split.test])
    counts = np.array([labels[split.test].count_class_patients() for split in splits])
    assert counts.min() >= 1
    assert np.ptp(counts, axis=0).max() <= 2


@given(st.integers(0, 6), st.integers(0, 6), st.integers(2, 6))
def test_every_inner_fold_has_each_class_even_where_patients_have_both(only_a, only_b, both):
    patients = ["a"] * only_a + ["b"] * only_b + ["ab"] * both
    labels = make_cohort(
        [(f"p{n}", label) for n, labels in enumerate(patients) for label in labels]
    ).build_labels()
    assert all(
        min(labels[fold.test].count_class_patients())
        for fold in draw_inner_folds(labels, np.arange(len(labels)), 0)
    )


def test_duplicate_image_of_one_patient_keeps_the_most_severe_label():
    cohort = make_deduplicated_cohort([("p1", "a"), ("p1", "b")], ["same", "same"])
    assert [case.label for case in cohort.used] == ["b"]


def test_a_random_split_takes_the_same_fraction_of_each_class():
    labels = make_cohort([(f"p{n}", "ab"[n < 20]) for n in range(100)]).build_labels()
    assert labels[draw_split(labels, 0.3, 0).test].count_class_patients() == [24, 6]
    assert list(draw_split(labels, 0.3, 0).test) != list(draw_split(labels, 0.3, 1).test)


def test_inner_folds_check_only_on_patients_that_the_network_did_not_see():
    labels = make_cohort([(f"p{n // 2}", "ab"[n // 2 % 2]) for n in range(60)]).build_labels()
    folds = draw_inner_folds(labels, np.arange(40, 60), 0)
    assert sorted(np.concatenate([fold.test for fold in folds])) == list(range(40, 60))
    assert all(not set(labels.patients[f.train]) & set(labels.patients[f.test]) for f in folds)


@pytest.mark.parametrize("spelling", ["P1", "p1"])
def test_a_patient_in_both_splits_is_named(spelling):
    rows = [(f"P{n}", "ab"[n % 2], "train" if n < 8 else "test") for n in range(10)]
    assert list(make_splits(rows)[0].test) == [8, 9]
    with pytest.raises(InputError, match=r"both sides.*P1\."):
        make_splits([*rows, (spelling, "a", "test")])


def test_too_few_patients_names_the_class():
    with pytest.raises(InputError, match=r"class 'b'.*needs 5 and has 1"):
        make_splits([(f"p{n}", "a") for n in range(20)] + [("q", "b")] * 9)


def test_duplicate_images_are_excluded():
    rows = [("p1", "a"), ("p2", "a"), ("p3", "a"), ("p4", "b"), ("p5", "b")]
    cohort = make_deduplicated_cohort(rows, ["same", "same", "disputed", "disputed", "alone"])
    assert [case.patient_id for case in cohort.used] == ["p1", "p5"]
    assert [case.has_conflict for case in cohort.cases] == [False, False, True, True, False]


def test_patients_who_share_an_image_are_never_in_both_splits():
    rows = [("p1", "a", "train"), ("p1", "a", "train"), ("p2", "a", "test"), ("p3", "b", "train")]
    predefined = make_deduplicated_cohort(rows, ["shared", "own", "shared", "other"])
    assert [case.patient_id for case in predefined.used] == ["p2", "p3"]
    random_split = make_deduplicated_cohort(
        [row[:2] for row in [*rows, rows[2]]], ["shared", "own", "shared", "other", "hers"]
    )
    assert list(random_split.build_labels().patients) == [0, 0, 1, 0]
