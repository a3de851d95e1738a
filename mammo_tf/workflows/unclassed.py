"""Score the images whose label value maps to no class, such as BI-RADS 2 or 3."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from mammo_tf.cohort.cases import Cohort
from mammo_tf.config.settings import Settings
from mammo_tf.inference.cohort_scoring import score_cases
from mammo_tf.inference.predictor import Predictor
from mammo_tf.reporting.flow_diagram import ScoreSummary, group_unclassed_cases, has_selection_bias
from mammo_tf.runs.lineage import TrainingPatients

_MAX_IMAGES_PER_VALUE = 200


def score_unclassed(
    model: Path, cohort: Cohort, known_patients: TrainingPatients, settings: Settings
) -> list[ScoreSummary]:
    """Score a sample per unmapped value, excluding `known_patients`. Return [] if such images are few."""
    if not (cohort.classes.ordered and has_selection_bias(cohort)):
        return []
    groups = {
        value: [replace(case, status="used") for case in cases if case.header.error is None]
        for value, cases in group_unclassed_cases(cohort).items()
    }
    subset = replace(cohort, cases=[case for cases in groups.values() for case in cases], new_patients=False)
    known_patients.exclude_from(subset)
    rng, results = np.random.default_rng(settings.seed), []
    for cases in groups.values():
        cases[:] = [cases[row] for row in rng.permutation(len(cases)) if cases[row].status == "used"]
        del cases[_MAX_IMAGES_PER_VALUE:]
    subset.cases = [case for cases in groups.values() for case in cases]
    if not subset.cases:
        return []
    predictions = score_cases(Predictor(model=model), subset.cases, settings.cohort.pixel_spacing_mm)
    known_patients.exclude_from(subset)  # again, now also by image content
    for value, cases in groups.items():
        if group := [predictions[case.image] for case in cases if case.status == "used"]:
            most_severe = list(group[0].probabilities)[-1]
            scores = np.array([prediction.probabilities[most_severe] for prediction in group])
            is_severe = np.array([prediction.prediction == most_severe for prediction in group])
            results.append(ScoreSummary.from_scores(value, scores, is_severe))
    return results
