"""Training and test splits, grouped by patient and stratified by class."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mammo_tf.cohort.cases import Cohort, Indices, Labels
from mammo_tf.errors import InputError, join_truncated

_MIN_TRAINING_PATIENTS = 2
INNER_FOLDS = 5


class TooFewPatientsError(InputError):
    """A class has too few patients for the requested split."""


@dataclass(frozen=True)
class Split:
    """Row indices of the training set and of the test set."""

    train: Indices
    test: Indices

    @classmethod
    def from_test_mask(cls, is_test: NDArray[np.bool_]) -> "Split":
        """Create the split that tests on the rows where `is_test` is true."""
        return cls(np.flatnonzero(~is_test), np.flatnonzero(is_test))

    @classmethod
    def from_test_rows(cls, rows: Indices, row_count: int) -> "Split":
        """Create the split of `row_count` rows that tests on `rows`."""
        return cls.from_test_mask(np.isin(np.arange(row_count), rows))


def build_evaluation_splits(cohort: Cohort, *, folds: int, test_share: float, seed: int) -> list[Split]:
    """Return the sheet's split, else one random split if `test_share` is set, else `folds` folds.

    Patients in the lesion network's pretraining data are always in the training set.
    """
    labels = cohort.build_labels()
    eligible = np.flatnonzero([not case.pretraining_role for case in cohort.used])
    if len(eligible) < len(labels):
        _require_new_patients(labels[eligible])
    if (sheet_split := _get_sheet_split(cohort)) is not None:
        splits = [sheet_split]
    elif test_share:
        test_rows = eligible[draw_split(labels[eligible], test_share, seed).test]
        splits = [Split.from_test_rows(test_rows, len(labels))]
    else:
        require_patients(labels[eligible], max(folds, 4), f"the cohort, for {folds} folds,")
        eligible_folds = draw_folds(labels[eligible], folds, seed)
        splits = [Split.from_test_rows(eligible[fold.test], len(labels)) for fold in eligible_folds]
    for split in splits:
        require_patients(labels[split.train], _MIN_TRAINING_PATIENTS, "the training set")
        require_patients(labels[split.test], 1, "the test set")
    return splits


def _require_new_patients(labels: Labels) -> None:
    if not all(labels.count_class_patients()):
        raise TooFewPatientsError(
            "The lesion network was pretrained on every patient of a class, so none of them can be held out. "
            "Add other patients, or start from ImageNet alone with --set network.backbone=densenet121."
        )


def require_patients(labels: Labels, min_count: int, subset_name: str) -> None:
    """Raise TooFewPatientsError, naming `subset_name`, unless each class has `min_count` patients."""
    for name, count in zip(labels.classes.names, labels.count_class_patients(), strict=True):
        if count < min_count:
            raise TooFewPatientsError(
                f"Too few patients in class {name!r}: {subset_name} needs {min_count} and has {count}. "
                "Add patients, or merge or drop classes with --classes."
            )


def draw_folds(labels: Labels, folds: int, seed: int) -> list[Split]:
    """Draw `folds` cross-validation folds, grouped by patient and stratified by class."""
    ranks = _rank_patients(labels, seed)
    return [Split.from_test_mask(ranks % folds == fold) for fold in range(folds)]


def draw_split(labels: Labels, fraction: float, seed: int) -> Split:
    """Draw one split with `fraction` of the patients in the test set, stratified by class."""
    ranks = _rank_patients(labels, seed)
    return Split.from_test_mask(np.floor((ranks + 1) * fraction + 0.5) > np.floor(ranks * fraction + 0.5))


def draw_inner_folds(labels: Labels, held_out: Indices, seed: int) -> list[Split]:
    """Draw model selection folds, which test only on the rows `held_out` and fit on all other patients."""
    for folds in range(min(INNER_FOLDS, *labels[held_out].count_class_patients()), 1, -1):
        tests = [held_out[fold.test] for fold in draw_folds(labels[held_out], folds, seed)]
        if all(min(labels[test].count_class_patients()) for test in tests):
            break
    else:
        raise TooFewPatientsError(
            "Too few patients to give every inner fold each class. Merge classes with --classes."
        )
    return [Split(np.flatnonzero(~np.isin(labels.patients, labels.patients[test])), test) for test in tests]


def draw_validation_rows(labels: Labels, fraction: float, seed: int) -> Indices:
    """Draw the rows of `fraction` of the patients, stratified by class."""
    rows = draw_split(labels, fraction, seed).test
    if fraction:
        require_patients(labels[rows], 2, f"the validation share of {fraction:g}")
    return rows


def sample_patients(labels: Labels, max_images: int, seed: int) -> Indices:
    """Return the rows of a patient sample with about `max_images` images, which favours rare classes.

    A patient's priority depends only on the patient index, so the samples of overlapping folds overlap.
    """
    counts = np.bincount(labels.targets)
    rarest_first = np.argsort(counts, kind="stable")
    priorities = np.random.default_rng(seed).random(labels.patients.max() + 1)[labels.patients]
    selected, visited = np.zeros(len(labels), bool), np.zeros(len(labels), bool)
    for position, k in enumerate(rarest_first if len(labels) > max_images else ()):
        group = np.isin(labels.patients, labels.patients[labels.targets == k]) & ~visited
        quota = max((max_images - int(selected.sum())) // (len(counts) - position), 1)
        selected |= group & (priorities <= np.sort(priorities[group])[:quota].max(initial=0))
        visited |= group
    return np.flatnonzero(selected | ~visited)


def _rank_patients(labels: Labels, seed: int) -> Indices:
    """Return each image's patient rank, in an order that is sorted by class and otherwise random.

    Round-robin assignment by rank gives every subset a proportional part of each class.
    """
    _, patients = np.unique(labels.patients, return_inverse=True)
    has_class = np.zeros((len(labels.classes.names), len(set(patients))), bool)
    has_class[labels.targets, patients] = True
    rarest_first = has_class[np.argsort(has_class.sum(axis=1), kind="stable")]
    # In Gray code order, patients with two classes sort between those with either.
    keys = np.logical_xor.accumulate(rarest_first)[::-1]
    order = np.lexsort([np.random.default_rng(seed).random(has_class.shape[1]), *keys])
    return np.argsort(order)[patients]


def _get_sheet_split(cohort: Cohort) -> Split | None:
    used = cohort.used
    split_names = {case.split for case in used}
    if split_names <= {""} or split_names == {"train"}:
        return None
    if images := join_truncated([case.image for case in used if not case.split], 3):
        raise InputError(f"The split column is empty for {images}. Fill in train or test.")
    if "test" not in split_names:
        raise InputError("No usable image is in the test set. Mark the patients to hold out as test.")
    if leaking_ids := {case.patient_id for case in cohort.find_leaking_cases()}:
        raise InputError(
            "These patients are on both sides of the split, which would inflate the metrics: "
            f"{join_truncated(sorted(leaking_ids), 50)}. Put all of a patient's images on one side."
        )
    return Split.from_test_mask(np.array([case.split == "test" for case in used]))
