"""The cohort: one case for every sheet row and every file, with its status."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from mammo_tf.cohort.exams import ExamKey, Study, assign_exam_indices
from mammo_tf.errors import ExcludedImageError, ImageError, InputError, NonBreastImageError, join_truncated
from mammo_tf.labels.classes import Classes
from mammo_tf.labels.identifiers import to_id_key
from mammo_tf.reading.header import BOTH_SIDES, Header
from mammo_tf.reading.mammogram import COLOUR_ERROR, CONTENT_ERRORS
from mammo_tf.reading.perceptual_hash import find_near_duplicates

MAX_FAILED_FRACTION = 0.05
_DUPLICATE = "same picture as another file"
_LABEL_CONFLICT = "same picture with another label"
_LEAK = "the same woman is in the test set under another id"
NONE_EXCLUDED = -1
ROUNDED_IDS = "ids that a spreadsheet rounded"

Box = tuple[int, ...]
Indices = NDArray[np.intp]
Status = Literal["used", "merged", "excluded", "unreadable", "unmatched"]


def may_show_same_breast(side: str, other_side: str) -> bool:
    """Return whether images of two lateralities may overlap. An unknown side or BOTH_SIDES matches any."""
    return {side, other_side} != {"L", "R"}


@dataclass(frozen=True)
class ReadResult:
    """The result of decoding the image of a case. `Case` describes the fields."""

    identity: str = ""
    perceptual_hash: bytes = b""
    inverted: bool = False
    implant: bool = False
    region_found: bool = True
    spacing_estimated: bool = False
    error: ImageError | None = None


@dataclass
class Case:
    """One image or sheet row, with its patient, label, status and exclusion reason."""

    image: str
    path: Path
    patient_id: str
    label: str
    split: str = ""
    laterality: str = ""
    spacing_mm: float | None = None
    status: Status = "used"
    reason: str = ""
    header: Header = field(default_factory=Header)
    view: str = ""
    boxes: tuple[Box, ...] = ()
    masks: tuple[Path, ...] = ()
    traits: dict[str, str] = field(default_factory=dict)
    """Sheet values by which the report forms subgroups."""
    identity: str = ""
    """Digest of the pixels; empty until the image is decoded."""
    region_found: bool = True
    spacing_estimated: bool = False
    study: Study = field(default_factory=Study)
    other_ids: dict[str, str] = field(default_factory=dict, repr=False)
    """Patient ids from additional columns, such as a record number in addition to a study code."""
    perceptual_hash: bytes = field(default=b"", repr=False)
    inverted: bool = False
    implant: bool = False
    shows_breast: bool = True
    """False for a report, a form or another file without which an exam is complete."""
    max_class_index: int = 0
    """Index of the most severe class that the label may denote; also set for excluded cases."""
    unclassed_label: str = ""
    """Display name of the label, such as "BI-RADS 3", if the case is excluded because it has no class."""
    pretraining_role: str = ""
    """Role of the patient in pretraining the lesion network: "training", "validation" or empty."""

    def __str__(self) -> str:
        return f"{self.image or self.patient_id} ({self.reason})"

    @property
    def lesion(self) -> Box | None:
        """The largest annotated box."""
        return max(self.boxes, key=lambda box: (box[2] - box[0]) * (box[3] - box[1]), default=None)

    @property
    def failed(self) -> bool:
        """Whether the case was excluded by an error, as opposed to intentionally."""
        return self.status in ("unreadable", "unmatched")

    @property
    def has_conflict(self) -> bool:
        """Whether the case was excluded because the sheet contradicts the files."""
        return self.reason.startswith((_LABEL_CONFLICT, _LEAK))

    def get_exam_key(self, patient: str) -> ExamKey:
        """Return the key that assigns the case to an exam, given the patient key `patient`.

        Ids that were merged into one patient count as separate exams, unless study identifiers link them.
        """
        patient_key = patient if any(self.study) else to_id_key(self.patient_id)
        view = (self.laterality, self.view) if self.status == "used" else None
        return ExamKey(patient_key, self.study, view)

    def exclude(self, status: Status, reason: str) -> None:
        """Mark the case as unused, with `status` and `reason`."""
        self.status, self.reason = status, reason

    def reject(self, error: ImageError) -> None:
        """Exclude the case for `error`: as "excluded" if it is no single-breast view, else "unreadable"."""
        is_document = str(error) == CONTENT_ERRORS["document"]
        is_bilateral = self.laterality == BOTH_SIDES and str(error) in CONTENT_ERRORS.values()
        is_paperwork = is_document or (self.header.is_capture and str(error) == COLOUR_ERROR)
        is_intentional = isinstance(error, ExcludedImageError) or is_paperwork or is_bilateral
        has_side = self.laterality in ("L", "R")
        self.shows_breast = not (isinstance(error, NonBreastImageError) or (is_paperwork and not has_side))
        self.exclude("excluded" if is_intentional else "unreadable", str(error))


@dataclass(frozen=True)
class Labels:
    """The class, patient, side and exam of each used image, as arrays for splits and metrics."""

    classes: Classes
    targets: Indices
    patients: Indices
    sides: NDArray[np.str_]
    exams: Indices
    worst_left_out: Indices
    """[images, 2]: the most severe class among the excluded images of its breast, and of its exam."""

    @classmethod
    def from_complete_exams(
        cls, classes: Classes, targets: Indices, patients: Indices, sides: NDArray[np.str_]
    ) -> "Labels":
        """Create labels for patients who have one exam each, with no excluded image."""
        return cls(classes, targets, patients, sides, patients, np.full((len(targets), 2), NONE_EXCLUDED))

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: Indices) -> "Labels":
        return replace(self, **{name: array[rows] for name, array in vars(self).items() if name != "classes"})

    def count_class_patients(self) -> list[int]:
        """Count, for each class, the patients who have an image of it."""
        return [len(set(self.patients[self.targets == k])) for k in range(len(self.classes.names))]


@dataclass
class Cohort:
    """Every sheet row and every file of the data directory, as cases."""

    cases: list[Case]
    classes: Classes
    source: str = ""
    problems: list[str] = field(default_factory=list)
    """Errors that prevent training."""
    class_row_counts: Counter[str] = field(default_factory=Counter)
    new_patients: bool = False
    """Whether the patient ids are in a different namespace than an earlier model's training ids."""
    skipped_files: Counter[str] = field(default_factory=Counter)
    """Counts of the non-image files in the data directory, by type."""
    notes: list[str] = field(default_factory=list)
    """Warnings that do not prevent training."""
    class_descriptions: dict[str, str] = field(default_factory=dict)
    """Description of each class, such as "BI-RADS 4 and 5"."""
    annotation_source: str = ""
    """The file, directory or column that boxes or masks came from."""
    _patient_aliases: dict[str, str] = field(default_factory=dict)

    @property
    def used(self) -> list[Case]:
        """The cases that are trained or tested on."""
        return [case for case in self.cases if case.status == "used"]

    def select_images(self, images: Collection[str]) -> "Cohort":
        """Return a cohort with copies of the used cases whose name is in `images`."""
        return replace(self, cases=[replace(case) for case in self.used if case.image in images])

    def apply_read_results(self, results: Iterable[ReadResult]) -> None:
        """Update each used case from the corresponding one of `results`, and reject those with an error."""
        for case, result in zip(self.used, results, strict=True):
            case.identity, case.perceptual_hash = result.identity, result.perceptual_hash
            case.inverted, case.implant = result.inverted, case.implant or result.implant
            case.region_found, case.spacing_estimated = result.region_found, result.spacing_estimated
            if result.error:
                case.reject(result.error)

    def get_patient_key(self, case: Case) -> str:
        """Return the patient key of `case`, which is equal for all ids of one patient."""
        key = to_id_key(case.patient_id)
        while key in self._patient_aliases:
            key = self._patient_aliases[key]
        return key

    def merge_patients(
        self, groups: Iterable[Iterable[Case]], evidence: str, *, has_sides: bool = True
    ) -> None:
        """Merge the ids in each of `groups` into one patient, and exclude test patients from training."""
        has_leak = bool(self.find_leaking_cases())  # a leak in the sheet's own ids, which the user must fix
        alias_count = len(self._patient_aliases)
        for group in groups:
            canonical, *aliases = sorted({self.get_patient_key(case) for case in group})
            self._patient_aliases |= dict.fromkeys(aliases, canonical)
        if count := len(self._patient_aliases) - alias_count:
            self.notes.append(f"{count} patient ids were joined to another, because they share {evidence}.")
        if has_sides and not has_leak:
            self.exclude_leaking_cases(f"{_LEAK}: they share {evidence}")

    def build_labels(self) -> Labels:
        """Build the labels of the used cases, in their order."""
        cases = [case for case in self.cases if case.status != "merged" and case.shows_breast]
        exams = assign_exam_indices([case.get_exam_key(self.get_patient_key(case)) for case in cases])
        used = [(case, exam) for case, exam in zip(cases, exams, strict=True) if case.status == "used"]
        missing_images = self._find_missing_images(cases, exams)

        def get_worst_excluded(case: Case, exam: int) -> list[int]:
            missing = [*missing_images.get(exam, ()), *missing_images.get(self.get_patient_key(case), ())]
            same_breast = [
                image for image in missing if may_show_same_breast(image.laterality, case.laterality)
            ]
            return [
                max((image.max_class_index for image in images), default=NONE_EXCLUDED)
                for images in (same_breast, missing)
            ]

        return Labels(
            self.classes,
            np.array([self.classes.names.index(case.label) for case, _ in used], np.intp),
            np.unique([self.get_patient_key(case) for case, _ in used], return_inverse=True)[1],
            np.array([case.laterality for case, _ in used]),
            np.array([exam for _, exam in used], np.intp),
            np.array([get_worst_excluded(*pair) for pair in used], np.intp).reshape(-1, 2),
        )

    def _find_missing_images(self, cases: list[Case], exams: list[int]) -> dict[Hashable, list[Case]]:
        """Map each exam to its excluded images. Those of an unknown exam are listed under the patient key."""

        def get_keys(case: Case, exam: int) -> set[Hashable]:
            # A set-aside file, such as a raw image, is covered by a used image of the same view.
            matches_by_view = case.status == "used" or isinstance(case.header.error, ExcludedImageError)
            return {
                case.path,
                *([(exam, case.identity)] if case.identity else []),
                *([(exam, case.laterality, case.view)] if matches_by_view and case.laterality else []),
            }

        pairs = list(zip(cases, exams, strict=True))
        used_keys = set().union(*(get_keys(case, exam) for case, exam in pairs if case.status == "used"))
        missing_images: dict[Hashable, list[Case]] = defaultdict(list)
        for case, exam in pairs:
            if case.status != "used" and case.patient_id and not get_keys(case, exam) & used_keys:
                missing_images[exam if any(case.study) else self.get_patient_key(case)].append(case)
        return missing_images

    def count_exclusions(self) -> dict[str, int]:
        """Count the excluded cases by reason. The reasons contain no file name or patient id."""
        excluded_cases = (case for case in self.cases if case.status not in ("used", "merged"))
        return dict(Counter(case.reason.partition(":")[0] for case in excluded_cases).most_common())

    def check_failure_rates(self) -> list[str]:
        """Return a problem for each class above MAX_FAILED_FRACTION, which would silently bias results."""
        messages, used = [], Counter(case.label for case in self.used)
        for label in dict.fromkeys(case.label for case in self.cases if case.failed):
            failed = [case for case in self.cases if case.failed and case.label == label]
            # A row may match several images, so the row and image fractions are computed separately.
            row_count = sum(case.status == "unmatched" for case in failed) if label else 0
            image_count, used_count = len(failed) - row_count, used[label] if label else used.total()
            row_fraction = row_count / max(self.class_row_counts[label], 1)
            fraction = row_fraction + image_count / max(image_count + used_count, 1)
            if fraction > MAX_FAILED_FRACTION:
                subject = f"class {label!r}" if label else "the images"
                examples = join_truncated([str(case) for case in failed], 3)
                messages.append(
                    f"{min(fraction, 1):.0%} of {subject} cannot be read or matched, and training stops "
                    f"above {MAX_FAILED_FRACTION:.0%}. Fix or remove these: {examples}."
                )
        return messages

    def validate(self) -> None:
        """Raise an InputError for the first problem that prevents training."""
        if problems := [*self.check_failure_rates(), *self.problems]:
            # Rounded ids match no header, so they are the cause of any unmatched rows.
            raise InputError(next((text for text in problems if ROUNDED_IDS in text), problems[0]))

    def drop_duplicates(self, *, has_sides: bool = True) -> None:
        """Keep one of the used cases with identical pixels, and merge the patients who share an image.

        Near duplicates are kept, as their differences may matter, but never end up in different splits.
        """
        by_identity: dict[str, list[Case]] = {}
        for case in self.used:
            by_identity.setdefault(case.identity, []).append(case)
        hashed_cases = [group[0] for group in by_identity.values() if group[0].perceptual_hash]
        pairs = find_near_duplicates([case.perceptual_hash for case in hashed_cases])
        near_pairs = [[hashed_cases[a], hashed_cases[b]] for a, b in pairs]
        if near_pairs:
            examples = join_truncated([f"{a.image} and {b.image}" for a, b in near_pairs], 2)
            conflict_count = sum(a.label != b.label for a, b in near_pairs)
            self.notes.append(
                f"{len(near_pairs)} pairs of files are near duplicates, {conflict_count} of them with "
                f"different labels: {examples}."
            )
        exact_groups = [group for group in by_identity.values() if len(group) > 1]
        for group in exact_groups:
            # One patient's image may be listed once per lesion, and then takes the most severe label.
            is_per_lesion = self.classes.ordered and len({self.get_patient_key(case) for case in group}) == 1
            original, *duplicates = sorted(
                group, key=lambda case: (-self.classes.names.index(case.label), case.split != "test")
            )
            has_conflict = len({case.label for case in group}) > 1
            reason = _LABEL_CONFLICT if has_conflict else _DUPLICATE
            for case in duplicates:
                case.exclude("excluded", f"{reason}: {original.image}")
            if has_conflict and not is_per_lesion:
                original.exclude("excluded", f"{_LABEL_CONFLICT}: {duplicates[0].image}")
        self.merge_patients([*exact_groups, *near_pairs], "a picture", has_sides=has_sides)

    def find_leaking_cases(self) -> list[Case]:
        """Return the training cases whose patient is also in the test set."""
        used = self.used
        test_patients = {self.get_patient_key(case) for case in used if case.split == "test"}
        return [case for case in used if case.split != "test" and self.get_patient_key(case) in test_patients]

    def exclude_leaking_cases(self, reason: str) -> None:
        """Exclude the training cases of test patients, with `reason`."""
        for case in self.find_leaking_cases():
            case.exclude("excluded", reason)
