"""Builds a cohort from a data directory and its labels, with a case for every row and every file."""

import functools
import itertools
import re
import shlex
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from mammo_tf.cohort.annotations import MAX_MASK_STRETCH, has_same_aspect_ratio
from mammo_tf.cohort.case_factory import build_file_case, build_row_case
from mammo_tf.cohort.cases import ROUNDED_IDS, Case, Cohort
from mammo_tf.cohort.lesions import attach_lesions, attach_public_lesions
from mammo_tf.cohort.patients import get_header_key, group_cases_by, resolve_patient_ids
from mammo_tf.errors import InputError
from mammo_tf.labels.catalogue import Catalogue, DataFile, HeaderReader
from mammo_tf.labels.classes import MISSING_VALUES, LabelMapper, normalize_text
from mammo_tf.labels.cohort_settings import CohortSettings
from mammo_tf.labels.identifiers import find_rounded_ids, get_first_valid_id, is_dicom_uid, to_id_key
from mammo_tf.labels.joining import AmbiguousRowError, create_row_matcher
from mammo_tf.labels.layouts import GENERIC_LAYOUT
from mammo_tf.labels.sheet import Row, to_column_key
from mammo_tf.labels.sides import search_side
from mammo_tf.labels.sources import SPLITS, LabelRows, find_sheets, infer_directory_labels, read_labels
from mammo_tf.reading.header import BOTH_SIDES
from mammo_tf.reading.raster import RASTER_FORMATS

_NO_ROW = "no row in the sheet"
_NOT_SELECTED = "not selected by --where"
_MIN_MASK_SCALE = 0.7  # relative to the image height
_TOTALS_PATTERN = re.compile(
    r"((grand|sub) ?)?(totals?|totale|totaal|sum|summe|gesamt|count|mean|average|итого|合计|合計)\W*"
)


def load_cohort(
    directory: Path,
    sheet: Path | None,
    settings: CohortSettings,
    *,
    crops: bool = False,
    lesions: Path | None = None,
    has_sides: bool = True,
    all_classes: bool = True,
    public_annotations: bool = True,
    read_headers: HeaderReader | None = None,
) -> Cohort:
    """Build the cohort of `directory` from `sheet` and the file headers, without decoding pixels.

    Errors that stop training, but not `inspect`, are collected in `Cohort.problems`. With
    `public_annotations` and no `lesions`, the boxes or masks of a public data set are attached.
    """
    if not directory.is_dir():
        hint = " Pass the image directory, and the sheet with --labels." if directory.is_file() else ""
        raise InputError(f"{directory} is not a directory.{hint}")
    sheets = [sheet] if sheet else find_sheets(directory)
    labels = read_labels(sheets, settings, crops=crops) if sheets else None  # read first, to fail fast
    catalogue = Catalogue(directory, read_headers=read_headers, sheets=[*sheets, *filter(None, [lesions])])
    labels = labels or infer_directory_labels(catalogue, settings, all_classes=all_classes)
    use_public = public_annotations and not crops and lesions is None
    builder = _CohortBuilder(labels, catalogue, settings, all_classes=all_classes, public_masks=use_public)
    cohort = builder.build(crops=crops, has_sides=has_sides)
    if any(case.masks for case in cohort.used):
        cohort.annotation_source = "the column of masks" if "mask" in labels.roles else "the data set's masks"
    find_annotations = labels.layout.find_annotations
    if lesions is not None:
        attach_lesions(cohort, catalogue, lesions)
    elif use_public and find_annotations and (source := find_annotations(sheets[0])).exists():
        attach_public_lesions(cohort, catalogue, source)
    return cohort


class _CohortBuilder:
    def __init__(
        self,
        labels: LabelRows,
        catalogue: Catalogue,
        settings: CohortSettings,
        *,
        all_classes: bool,
        public_masks: bool,
    ) -> None:
        self._labels, self._catalogue, self._settings = labels, catalogue, settings
        self._files_by_key = catalogue.build_index(labels.layout.get_file_keys) if public_masks else {}
        rows = zip(labels.rows, labels.selected, strict=True)
        values = [row["label"] for row, is_selected in rows if is_selected and not self._is_totals_row(row)]
        self._mapper = LabelMapper(
            labels.label_column, values, settings.classes, settings.unlisted, all_classes=all_classes
        )
        filter_keys = list(map(to_column_key, settings.where))
        self._selects_by_label = filter_keys == [to_column_key(labels.label_column)]
        self._joins_by_header = "image" not in labels.roles
        self._has_test_rows = any(SPLITS.get(normalize_text(row["split"])) == "test" for row in labels.rows)

    def _is_totals_row(self, row: Row) -> bool:
        """Return whether `row` is a totals row, with no image or patient. Its value is not a class."""
        keys = [normalize_text(row[role]) for role in ("image", "patient_id", "accession")]
        if any(keys) and not any(map(_TOTALS_PATTERN.fullmatch, keys)):
            return False
        return not (row["image"] and self._catalogue.find_files(row["image"]))

    def build(self, *, crops: bool, has_sides: bool) -> Cohort:
        labels, match = self._labels, create_row_matcher(self._labels, self._catalogue, crops=crops)
        cases: list[Case] = []
        matches: dict[DataFile, list[tuple[Row, Case]]] = {}
        row_counts: Counter[str] = Counter()
        for row, selected in zip(labels.rows, labels.selected, strict=True):
            label, reason = self._mapper.map_value(row["label"]) if selected else (None, _NOT_SELECTED)
            try:
                files = match(row)
            except InputError as error:
                if label is not None:
                    raise
                # An excluded row may be ambiguous, but --unlisted must not label its candidate files.
                files = error.files if isinstance(error, AmbiguousRowError) else []
            row_counts[label or ""] += 1
            for file in files:
                cases.append(case := self._build_case(row, file, label, reason))
                matches.setdefault(file, []).append((row, case))
            if not files:
                cases.append(self._build_case(row, None, label, reason))
        matched_rows = [pair for file_rows in matches.values() for pair in file_rows]
        _propagate_patient_ids(matched_rows)
        for file_rows in matches.values():
            self._merge_rows([(row, case) for row, case in file_rows if case.reason != _NOT_SELECTED])
        mask_names = filter(None, (row["mask"] for row in labels.rows))
        masks = {file for name in mask_names for file in self._catalogue.find_files(name)}
        masks |= {file for row in labels.rows for file in self._get_lesion_files(row)}
        unlisted_files = [file for file in self._catalogue.files if file not in matches and file not in masks]
        cases += self._build_unlisted_cases(unlisted_files, cases)
        cohort = Cohort(cases, self._mapper.classes, labels.source, list(self._mapper.problems), row_counts)
        cohort.class_descriptions = self._mapper.descriptions
        cohort.new_patients = self._settings.new_patients
        cohort.skipped_files = self._catalogue.skipped_counts
        patient_problems = resolve_patient_ids(cohort.used, independent=self._settings.independent_images)
        cohort.problems += self._check_rounded_ids() or patient_problems
        if warning := labels.layout.label_warnings.get(to_column_key(labels.label_column)):
            cohort.notes.append(warning)
        cohort.problems += self._check_side_columns(matched_rows)
        if labels.layout is not GENERIC_LAYOUT and has_sides:
            cohort.exclude_leaking_cases("the official split has this patient in its test set too")
        if not self._settings.independent_images:
            _join_by_shared_ids(cohort, labels.other_id_columns, has_sides=has_sides)
        return cohort

    def _check_rounded_ids(self) -> list[str]:
        """Return a problem for each patient or exam id column that a spreadsheet rounded."""
        labels, problems = self._labels, []
        columns = ["accession", "study_uid"]
        if not self._settings.independent_images:
            columns = ["patient_id", *labels.other_id_columns, *columns]
        rows = list(itertools.compress(labels.rows, labels.selected))
        for column in columns:
            rounded_ids = find_rounded_ids(row[column] for row in rows)
            if affected := [row for row in rows if row[column] in rounded_ids]:
                problems.append(
                    f"Column {labels.headings.get(column, column)!r} holds {ROUNDED_IDS}, in {len(affected)} "
                    f"rows ({affected[0].location}: {affected[0][column]!r}), so different ids may have "
                    "become one. Export the sheet again from its source, with that column as text."
                )
        return problems

    def _check_side_columns(self, matches: list[tuple[Row, Case]]) -> list[str]:
        """Return a problem if a lesion-side column contradicts the header laterality of positive images."""
        positive = self._mapper.classes.positive
        positives = [(row, case) for row, case in matches if case.status == "used" and case.label == positive]
        sided = [(row, case) for row, case in positives if case.header.laterality in ("L", "R")]
        for column in self._labels.side_columns:
            conflicts = [
                c for row, c in sided if {search_side(row[column]), c.header.laterality} == {"L", "R"}
            ]
            if len(conflicts) > len(sided) / 4:
                return [
                    f"Column {column!r} names the other breast than the header does, for {len(conflicts)} "
                    f"images labelled {positive}, such as {conflicts[0].image}. Give each image the label of "
                    f"its own breast. If the headers are wrong, add --column laterality={shlex.quote(column)}"
                ]
        return []

    def _get_lesion_files(self, row: Row) -> list[DataFile]:
        """Return a public data set's files for the lesion in `row`: its mask, and possibly its crop."""
        keys = self._labels.layout.get_mask_keys(row)
        return [file for key in keys for file in self._files_by_key.get(key, ())]

    def _build_case(self, row: Row, file: DataFile | None, label: str | None, reason: str) -> Case:
        case = build_row_case(row, file, self._labels, self._catalogue.directory, strict=label is not None)
        case.label = label or row["label"]
        case.max_class_index = self._mapper.get_max_class_index(row["label"])
        if label is None:
            is_totals_row = file is None and self._is_totals_row(row)
            case.exclude("excluded", "a row of totals" if is_totals_row else reason)
            if file is not None and (reason != _NOT_SELECTED or self._selects_by_label):
                case.unclassed_label = self._mapper.format_value(row["label"])
            return case
        if file is None:
            case.exclude("unmatched", "no such file" if row["image"] else f"no image fits: {row.location}")
        if normalize_text(row["mask"]) not in MISSING_VALUES:
            masks = self._catalogue.find_files(row["mask"])
            case.masks = (masks[0].path if len(masks) == 1 else self._catalogue.directory / row["mask"],)
        elif file is not None:
            # File names do not distinguish a mask from a crop, but only a mask has about the image size.
            case.masks = tuple(f.path for f in self._get_lesion_files(row) if _is_full_size_mask(f, file))[:1]
        if row["split"] and normalize_text(row["split"]) not in SPLITS:
            raise row.create_error("split", "it must be train, validation or test")
        case.split = SPLITS.get(normalize_text(row["split"]), "")
        if case.split == "validation" and not self._has_test_rows:
            case.split = "test"
        return case

    def _merge_rows(self, file_rows: list[tuple[Row, Case]]) -> None:
        """Merge the rows of one image, such as one per lesion, into the case with the most severe label."""
        labelled = [(row, case) for row, case in file_rows if case.status == "used"]
        if len(file_rows) < 2 or not labelled:
            return
        first_row, first = labelled[0]
        for row, case in labelled[1:]:
            if to_id_key(case.patient_id) != to_id_key(first.patient_id) or case.split != first.split:
                locations = f"{first_row.location} and {row.location}"
                raise InputError(f"{locations} give {case.image} to different patients or splits.")
        classes = self._mapper.classes
        _, worst_case = max(labelled, key=lambda pair: classes.names.index(pair[1].label))
        for _, case in labelled:
            if case is not worst_case:
                if case.label == worst_case.label:
                    worst_case.masks += case.masks
                case.exclude("merged", "another row of this image is as bad or worse")
        # A label outside the classes, such as BI-RADS 6, may be the most severe.
        has_unclassed = any(case.status == "excluded" and row["label"] for row, case in file_rows)
        is_ambiguous = not classes.ordered and len({case.label for _, case in labelled}) > 1
        if is_ambiguous or (has_unclassed and worst_case.label != classes.positive):
            worst_case.exclude("excluded", "its rows give labels of which none is clearly the worst")

    def _build_unlisted_cases(self, files: list[DataFile], listed_cases: list[Case]) -> list[Case]:
        patients = {get_header_key(case): case for case in listed_cases if case.status == "used"}
        _, placeholder_keys = group_cases_by(listed_cases, get_header_key)
        # A row without a laterality applies to both breasts, and an image without one matches either.
        breasts = {
            (to_id_key(patient), side)
            for case in listed_cases
            for patient in filter(None, (case.patient_id, get_first_valid_id(case.header.patient_id)))
            for side in ["", BOTH_SIDES, *(case.header.laterality or case.laterality or "LR")]
        }
        has_test = any(case.split == "test" for case in listed_cases)
        cases = []
        for file in files:
            case = build_file_case(file, self._labels.layout)
            if (patient_key := to_id_key(case.patient_id)) in placeholder_keys:
                case.patient_id = patient_key = ""
            # An accession shows that a file has no row, but not whose it is, so it cannot be labelled.
            has_accession = "accession" in self._labels.roles and case.study.accession
            is_identified = patient_key or (has_accession and not self._mapper.unlisted)
            needs_side = not case.laterality and (not patient_key or (patient_key, "") in breasts)
            if case.status != "used":
                if case.status == "unreadable" and (file.is_non_image or not self._joins_by_header):
                    case.exclude("excluded", f"{_NO_ROW}: {case.reason}")
            elif self._joins_by_header and file.header.encoding in RASTER_FORMATS:
                case.exclude("excluded", "a picture without a DICOM header, such as a disc's preview")
            elif self._joins_by_header and (needs_side or not is_identified):
                case.exclude("unmatched", "its header states no patient or no side")
            elif (patient_key, case.laterality) in breasts:
                case.exclude("excluded", "another study or image of a breast that has a row")
            elif self._mapper.unlisted:
                patient_case = patients.get(patient_key, case) if patient_key else case
                case.label, case.patient_id = self._mapper.unlisted, patient_case.patient_id
                case.split = patient_case.split or ("train" if has_test else "")
            else:
                case.exclude("excluded", _NO_ROW)
            cases.append(case)
        return cases


def _is_full_size_mask(mask: DataFile, image: DataFile) -> bool:
    if mask is image or mask.header.error or image.header.error:
        return False
    is_large = mask.header.size[0] / image.header.size[0] > _MIN_MASK_SCALE
    return is_large and has_same_aspect_ratio(mask.header.size, image.header.size, MAX_MASK_STRETCH)


def _get_other_id(column: str, case: Case) -> str:
    return case.other_ids.get(column, "")


def _join_by_shared_ids(cohort: Cohort, other_id_columns: list[str], *, has_sides: bool) -> None:
    """Merge patient ids that share a header id, a study UID or a value in `other_id_columns`."""
    initial_count = sum(case.split not in ("", "test") for case in cohort.used)
    keys: list[Callable[[Case], str]] = [
        get_header_key,
        lambda case: case.header.study_uid,
        # Only real UIDs: a sheet's exam numbers may restart at 1 for each patient.
        lambda case: case.study.sheet_uid if is_dicom_uid(case.study.sheet_uid) else "",
        *(functools.partial(_get_other_id, column) for column in other_id_columns),
    ]
    groups = [group for key in keys for group in group_cases_by(cohort.cases, key)[0]]
    evidence = "a study UID, or an id in the headers or another column"
    cohort.merge_patients(groups, evidence, has_sides=has_sides)
    dropped_count = initial_count - sum(case.split not in ("", "test") for case in cohort.used)
    if dropped_count > initial_count / 2:
        cohort.problems.append(
            f"By their headers or other ids, {dropped_count} of {initial_count} training images "
            "belong to patients in the test set. Put all of a patient's images in one split, or remove the "
            "split column. If those ids are equal only by chance, add --independent-images."
        )


def _propagate_patient_ids(matches: list[tuple[Row, Case]]) -> None:
    """Copy an id that the sheet states only once, as in merged cells, to the patient's other images."""
    stated = [case for row, case in matches if get_first_valid_id(row["patient_id"])]
    sheet_ids = {get_header_key(case): case.patient_id for case in stated}
    sheet_ids |= dict.fromkeys(group_cases_by(stated, get_header_key)[1], "")  # these identify no patient
    for row, case in matches:
        if case.patient_id and not get_first_valid_id(row["patient_id"]):
            case.patient_id = sheet_ids.get(to_id_key(case.patient_id), case.patient_id)
