"""Cohort validation and statistics for the `inspect` command."""

from collections import Counter
from pathlib import Path
from typing import Any

from mammo_tf.cohort.annotations import BOX_OUTSIDE_IMAGE, is_any_box_outside, read_mask
from mammo_tf.cohort.cases import Cohort, ReadResult
from mammo_tf.cohort.splits import TooFewPatientsError, build_evaluation_splits
from mammo_tf.errors import ImageError, InputError
from mammo_tf.progress import track_progress
from mammo_tf.reading.mammogram import ARCHIVE_ERROR
from mammo_tf.reading.perceptual_hash import compute_perceptual_hash
from mammo_tf.reading.reader import read_mammogram
from mammo_tf.reading.workers import get_reader_pool


def _inspect_image(task: tuple[Path, list[Path]]) -> tuple[ReadResult, str]:
    """Return an image's pixel digest and perceptual hash, and the first error in its masks or ""."""
    path, masks = task
    mammogram, mask_error = read_mammogram(path), ""
    try:
        for mask in masks:
            read_mask(mask, mammogram.pixels.shape)
    except ImageError as error:
        mask_error = str(error)
    return ReadResult(mammogram.compute_digest(), compute_perceptual_hash(mammogram.pixels)), mask_error


def check_pixels(cohort: Cohort) -> None:
    """Decode every image and mask of `cohort`, to find corrupt files and duplicates."""
    cases = cohort.used
    tasks = ((case.path.absolute(), [mask.absolute() for mask in case.masks]) for case in cases)
    pending = get_reader_pool().map(_inspect_image, tasks)
    outputs = track_progress(pending, "Reading images", len(cases), keep_bar=False)
    results = [(ReadResult(error=out), "") if isinstance(out, ImageError) else out for out in outputs]
    cohort.apply_read_results(result for result, _ in results)
    cohort.problems += [f"{c.image} ({error})" for c, (_, error) in zip(cases, results, strict=True) if error]
    cohort.drop_duplicates()


def describe_cohort(cohort: Cohort, *, folds: int, test_share: float) -> dict[str, Any]:
    """Return the results of `inspect` for `cohort`, as JSON-serialisable data."""
    used, problems, notes = cohort.used, [*cohort.problems, *cohort.check_failure_rates()], [*cohort.notes]
    try:
        build_evaluation_splits(cohort, folds=folds, test_share=test_share, seed=0)
    except TooFewPatientsError as error:
        notes.append(str(error))
    except InputError as error:
        problems.append(str(error))
    problems += [str(case) for case in cohort.cases if case.failed or case.has_conflict]
    outside_cases = (case for case in used if is_any_box_outside(case.boxes, case.header.size))
    problems += [f"{case.image} ({BOX_OUTSIDE_IMAGE})" for case in outside_cases]
    problems += [str(c) for c in cohort.cases if not c.failed and c.reason.endswith(ARCHIVE_ERROR)]
    counts, labels = Counter(case.label for case in used), cohort.build_labels()

    def count_values(values: Any) -> dict[str, int]:
        return dict(Counter(value or "unknown" for value in values).most_common())

    return {
        "labels": cohort.source,
        "images": len(used),
        "patients": len(set(labels.patients)),
        "exams": len(set(labels.exams)),
        "classes": {name: counts[name] for name in cohort.classes.names},
        "positive_class": cohort.classes.positive,
        "with_boxes": sum(bool(case.boxes) for case in used),
        "with_masks": sum(bool(case.masks) for case in used),
        "splits": count_values(case.split for case in used),
        "sides": count_values(case.laterality for case in used),
        "views": count_values(case.view for case in used),
        "manufacturers": count_values(case.header.manufacturer for case in used),
        "encodings": count_values(case.header.encoding for case in used),
        "sizes": count_values("{}×{}".format(*case.header.size) for case in used),
        "spacings_mm": count_values(case.spacing_mm and f"{case.spacing_mm:.3g}" for case in used),
        "left_out": cohort.count_exclusions(),
        "passed_over": dict(cohort.skipped_files),
        "notes": notes,
        "problems": problems,
    }
