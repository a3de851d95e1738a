"""Subgroup metrics, and detection of shortcuts: traits that predict the label without the image."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mammo_tf.cohort.cases import Case, Indices, Labels
from mammo_tf.cohort.splits import Split
from mammo_tf.evaluation.levels import ScoredSamples
from mammo_tf.evaluation.metrics import ClassificationResult, summarise_metrics
from mammo_tf.labels.classes import MISSING_VALUES, normalize_text

# Free text that fewer patients share could identify them, so it is never shown.
MIN_GROUP_PATIENTS = 5
NOT_STATED, OTHER_VALUES = "not stated", "other values"
_MAX_VALUES = 12
_SHORTCUT_ONLY_TRAITS = ("scanner", "site", "image size")
_CATEGORICAL_TRAIT = re.compile(r"site|scanner|machine|manufacturer|(\b|_)id$", re.IGNORECASE)
_RESAMPLE_COUNT = 300
_IMPLANT = "implant"
_NON_IDENTIFYING_TRAITS = ("view", "density", "manufacturer", _IMPLANT)
_MAX_CODE_LENGTH = 2

TraitValues = NDArray[np.str_]


@dataclass(frozen=True)
class Shortcut:
    """How well one trait, such as the scanner, predicts the label by itself."""

    trait: str
    value_count: int
    auc: dict[str, float | None]
    """AUC of predicting from the class rates of other patients with the same value."""
    stratified_auc: float | None
    """AUC of the model, over pairs of images that share the value."""


def collect_traits(cases: Sequence[Case]) -> dict[str, TraitValues]:
    """Return each trait's value for each of `cases`: from the sheet, or else from the header."""
    any_implant = any(case.implant for case in cases)

    def get_case_traits(case: Case) -> dict[str, str]:
        header = case.header
        from_header = {
            "view": case.view,
            "age": header.age,
            "manufacturer": header.manufacturer,
            "scanner": header.scanner,
            "site": header.site,
            "image size": str(header.size[0] * header.size[1]),
        }
        traits = from_header | {trait: value for trait, value in case.traits.items() if value}
        if any_implant:
            traits[_IMPLANT] = "yes" if case.implant else "no"
        return traits | {"age": _parse_age(traits["age"])}

    rows = [get_case_traits(case) for case in cases]
    names = dict.fromkeys(itertools.chain.from_iterable(rows))
    return {trait: _normalise_spellings([row.get(trait, "") for row in rows]) for trait in names}


def _parse_age(age: str) -> str:
    """Parse the number in an `age` such as "061Y". 0 and "removed" give ""; a range like 50-59 is kept."""
    if match := re.fullmatch(r"0*([1-9]\d*(?:[.,]\d+)?) ?(?:y|yrs?|years?)?", normalize_text(age)):
        return match[1]
    return age if re.search("[1-9]", age) else ""


def _normalise_spellings(texts: list[str]) -> TraitValues:
    spellings = dict.fromkeys(MISSING_VALUES, NOT_STATED)
    return np.array([spellings.setdefault(normalize_text(text), text) for text in texts], str)


def _bin_into_quartiles(texts: TraitValues) -> TraitValues:
    """Bin numeric `texts` with more than _MAX_VALUES distinct values, such as ages, into quartiles."""
    values, has_value = texts.astype(object), texts != NOT_STATED
    try:
        numbers = np.array([float(value.replace(",", ".")) for value in values[has_value]])
    except ValueError:
        return values.astype(str)
    if len(set(numbers)) > _MAX_VALUES and np.isfinite(numbers).all():
        edges = sorted({float(f"{cut:.3g}") for cut in np.quantile(numbers, [0.25, 0.5, 0.75])})
        inner_names = [f"{low:g} to under {high:g}" for low, high in itertools.pairwise(edges)]
        names = np.array([f"under {edges[0]:g}", *inner_names, f"{edges[-1]:g} or more"])
        values[has_value] = names[np.digitize(numbers, edges)]
    return values.astype(str)


def evaluate_subgroups(
    traits: dict[str, TraitValues],
    labels: Labels,
    images: ClassificationResult,
    requested: Sequence[str],
    seed: int,
) -> dict[str, dict[str, dict[str, Any]]]:
    """Compute the metrics of the held-out `images` for each value of each of `traits`."""
    results = {}
    for trait, values in traits.items():
        if trait in requested or (trait not in _SHORTCUT_ONLY_TRAITS and (values != NOT_STATED).any()):
            results[trait] = {
                value: summarise_metrics(images[rows], labels.classes, resamples=_RESAMPLE_COUNT, seed=seed)
                | {"patients": len(set(labels.patients[rows]))}
                for value, rows in _iterate_subgroups(trait, values, labels.patients)
            }
    return results


def _group_rows_by_value(values: TraitValues) -> dict[str, Indices]:
    rows = defaultdict(list)
    for row, value in enumerate(values.tolist()):
        rows[value].append(row)
    return {value: np.array(rows[value]) for value in rows}


def _select_printable_values(trait: str, patient_counts: dict[str, int]) -> set[str]:
    """Return the values that the report may print: none that could be a patient's name, id or exact age.

    Such a value belongs to one patient, or is rare in a column where most values belong to one patient.
    """
    if trait in _NON_IDENTIFYING_TRAITS:
        return set(patient_counts)
    value_count, unique_count = len(patient_counts), sum(count == 1 for count in patient_counts.values())
    is_free_text = unique_count == value_count or unique_count > max(value_count, _MAX_VALUES) / 2
    min_patients = MIN_GROUP_PATIENTS if is_free_text else 2
    has_codes = trait != "age" and not is_free_text
    return {
        value
        for value, count in patient_counts.items()
        if count >= min_patients or value == NOT_STATED or (has_codes and len(value) <= _MAX_CODE_LENGTH)
    }


def _iterate_subgroups(trait: str, values: TraitValues, patients: Indices) -> Iterator[tuple[str, Indices]]:
    binned = values if _CATEGORICAL_TRAIT.search(trait) else _bin_into_quartiles(values)
    rows = _group_rows_by_value(binned)
    printable = _select_printable_values(trait, {value: len(set(patients[rows[value]])) for value in rows})
    printable |= set(binned[binned != values].tolist())  # quartile ranges
    for value in sorted(printable, key=lambda v: (v == NOT_STATED, not v.startswith("under "), v)):
        yield value, rows[value]
    if other_rows := [rows[value] for value in rows if value not in printable]:
        yield OTHER_VALUES, np.concatenate(other_rows)


def find_shortcuts(
    traits: dict[str, TraitValues],
    labels: Labels,
    splits: Sequence[Split],
    images: ClassificationResult,
    seed: int,
) -> Iterator[Shortcut]:
    """Yield how well each of `traits` predicts the label by itself.

    `traits` and `labels` cover the whole cohort; `images` covers the concatenated test sets of `splits`.
    """
    test_rows = np.concatenate([split.test for split in splits])
    one_hot = np.eye(len(labels.classes.names))[labels.targets]

    def evaluate_trait(trait: str, values: TraitValues) -> Shortcut:
        unique_values, codes = np.unique(values, return_inverse=True)
        lifts = []
        for split in splits:
            counts = np.zeros((len(unique_values), one_hot.shape[1]))
            np.add.at(counts, codes[split.train], one_hot[split.train])
            class_rates = one_hot[split.train].mean(axis=0)
            # Relative to the fold's class rates, so that an uninformative value ties in all folds.
            excess = counts - counts.sum(axis=1, keepdims=True) * class_rates
            lifts.append((excess / (counts.sum(axis=1, keepdims=True) + 2))[codes[split.test]])
        scores = np.concatenate(lifts)
        samples = ScoredSamples(labels.targets[test_rows], labels.patients[test_rows], scores)
        result = ClassificationResult(samples, scores.argmax(1))
        auc = summarise_metrics(result, labels.classes, resamples=_RESAMPLE_COUNT, seed=seed)["auc"]
        return Shortcut(trait, len(unique_values), auc, _compute_stratified_auc(images, values[test_rows]))

    for trait, values in traits.items():
        if len(set(values)) > 1:
            binned = _bin_into_quartiles(values)  # a number may be categorical or continuous; try both
            variants = [values] if (binned == values).all() else [values, binned]
            candidates = [evaluate_trait(trait, variant) for variant in variants]
            yield max(candidates, key=lambda shortcut: shortcut.auc["value"] or 0)


def _compute_stratified_auc(images: ClassificationResult, values: TraitValues) -> float | None:
    weighted_sum = total_weight = 0.0
    for rows in _group_rows_by_value(values).values():
        counts = np.bincount(images.samples.targets[rows], minlength=images.samples.probabilities.shape[1])
        if counts.all():
            weight = float(counts @ (len(rows) - counts))
            weighted_sum += weight * images[rows].compute_metrics()["auc"].mean()
            total_weight += weight
    return weighted_sum / total_weight if total_weight else None
