"""Patient, exam, side and pixel spacing of the input files, from a label sheet and the headers."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from mammo_tf.cohort.case_factory import build_file_case, build_row_case
from mammo_tf.cohort.cases import Case
from mammo_tf.cohort.patients import find_id_problems
from mammo_tf.errors import ImageError, InputError, join_truncated
from mammo_tf.labels.catalogue import Catalogue, DataFile, HeaderReader, split_path
from mammo_tf.labels.cohort_settings import CohortSettings
from mammo_tf.labels.identifiers import to_id_key
from mammo_tf.labels.joining import AmbiguousRowError, create_row_matcher
from mammo_tf.labels.sheet import Row
from mammo_tf.labels.sources import LabelRows, read_labels
from mammo_tf.reading.patient_identity import PatientIdentity


def build_cases(
    files: Sequence[Path],
    sheet: Path | None,
    columns: Mapping[str, str],
    read_headers: HeaderReader | None = None,
) -> list[Case]:
    """Return one case per file, in order, then one per missing file that `sheet` lists for these patients.

    `sheet` may have any format that training accepts, and needs no label column.
    """
    root = Path(os.path.commonpath([os.path.normpath(file.absolute().parent) for file in files] or ["."]))
    if sheet is None:
        return [build_file_case(file) for file in Catalogue(root, files, read_headers).files]
    labels = read_labels([sheet], CohortSettings(columns=dict(columns)), crops=False, labelled=False)
    catalogue = Catalogue(root, files, read_headers)
    rows, missing_rows = _match_rows_to_files(labels, catalogue, sheet.parent)
    cases = [
        build_row_case(row, file, labels, root)
        if (row := rows.get(_get_real_path(file)))
        else build_file_case(file, labels.layout)
        for file in catalogue.files
    ]
    _reconcile_identities(cases, trust_headers=labels.layout.headers_identify_exams)
    for row in missing_rows:
        cases.append(case := build_row_case(row, None, labels, sheet.parent))
        case.reject(ImageError("no such file"))
    return cases


def _reconcile_identities(cases: list[Case], *, trust_headers: bool) -> None:
    """Restore the header's id where a sheet's id matches several, as 7 matches both 7 and 007.

    Without `trust_headers`, the header ids and names identify images rather than patients, and are dropped.
    """
    header_ids = defaultdict(set)
    for case in cases:
        header_ids[to_id_key(case.header.patient_id)].add(case.header.patient_id)
    for case in cases:
        matching_ids = header_ids[to_id_key(case.patient_id)]
        if not trust_headers:
            case.header = replace(case.header, patient=PatientIdentity())
        elif len(matching_ids) > 1 and case.header.patient_id in matching_ids:
            case.patient_id = case.header.patient_id


def _get_real_path(file: DataFile) -> str:
    return os.path.realpath(file.path)


def _match_rows_to_files(
    labels: LabelRows, catalogue: Catalogue, sheet_directory: Path
) -> tuple[dict[str, Row], list[Row]]:
    """Return each file's row by real path, and the rows of the same patients whose file is missing.

    Paths relative to `sheet_directory` take precedence, as the input files may be any subset of the rows.
    """
    match = create_row_matcher(labels, catalogue, crops=False)
    input_paths = set(map(_get_real_path, catalogue.files))
    rows: dict[str, Row] = {}
    unmatched_rows: list[Row] = []
    # Per patient: the base directory of the rows' paths, and the file suffix that those paths may omit.
    patient_roots: dict[str, tuple[Path, str]] = {}

    def find_row_paths(row: Row) -> list[str]:
        if _is_file(path := sheet_directory / _get_relative_path(row)):
            return [os.path.realpath(path)]
        try:
            return list(map(_get_real_path, match(row)))
        except AmbiguousRowError as error:
            if row["image"]:
                raise
            return list(map(_get_real_path, error.files))  # a patient-level row applies to all exams

    for row in labels.rows:
        if not (paths := find_row_paths(row)) and row["image"]:
            unmatched_rows.append(row)
        patient, parts = to_id_key(row["patient_id"]), split_path(row["image"])
        for path in paths:
            if to_id_key((first := rows.setdefault(path, row))["patient_id"]) != patient:
                raise InputError(f"{first.location} and {row.location} assign {path} to different patients.")
            if path in input_paths and parts and split_path(path)[-len(parts) :] == parts:
                patient_roots[patient] = Path(path).parents[len(parts) - 1], Path(path).suffix
    patient_roots.pop("", None)

    def is_missing(row: Row) -> bool:
        if (root := patient_roots.get(to_id_key(row["patient_id"]))) is None:
            return False
        return not any(_is_file(root[0] / f"{_get_relative_path(row)}{suffix}") for suffix in ("", root[1]))

    return rows, list(filter(is_missing, unmatched_rows))


def _get_relative_path(row: Row) -> str:
    return row["image"].replace("\\", "/")


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 - Path.is_file raises on long names


def check_groups(cases: Sequence[Case], level: str) -> None:
    """Raise InputError if the ids do not identify patients, or `level` is "breast" and a side is unknown."""
    valid_cases = [case for case in cases if case.status == "used"]
    identified_cases = [case for case in valid_cases if case.patient_id]
    problems = list(find_id_problems(identified_cases, allow_single_id=True))
    if level == "breast":
        problems.append(("state no side", [case for case in valid_cases if not case.laterality]))
    for problem, invalid_cases in problems:
        if paths := [str(case.path) for case in invalid_cases]:
            raise InputError(
                f"{len(paths)} images {problem}: {join_truncated(paths, 3)}. Give the right values in the "
                "columns image, patient_id and laterality of a sheet, with --labels."
            )
