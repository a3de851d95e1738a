"""Builds a case from a sheet row and a file header. Training and prediction share these rules."""

from pathlib import Path

from mammo_tf.cohort.cases import Case
from mammo_tf.cohort.exams import Study
from mammo_tf.labels.catalogue import DataFile
from mammo_tf.labels.classes import MISSING_VALUES, normalize_text
from mammo_tf.labels.dates import format_dicom_date
from mammo_tf.labels.identifiers import get_first_valid_id, to_id_key
from mammo_tf.labels.layouts import GENERIC_LAYOUT, Layout
from mammo_tf.labels.sheet import Row
from mammo_tf.labels.sides import get_row_side, parse_side
from mammo_tf.labels.sources import LabelRows
from mammo_tf.reading.header import BOTH_SIDES
from mammo_tf.reading.mammogram import SPACING_RULE, is_valid_spacing

_TRUE_VALUES = ("1", "yes", "y", "true")


def build_file_case(file: DataFile, layout: Layout = GENERIC_LAYOUT, sheet_id: str = "") -> Case:
    """Build an unlabelled case from the header of `file`."""
    header = file.header
    layout_id = layout.get_patient_id(file) if any(layout.get_file_keys(file)) else ""
    case = Case(
        file.name,
        file.path,
        get_first_valid_id(sheet_id, layout_id, header.patient_id),
        label="",
        laterality=header.laterality,
        spacing_mm=header.spacing_mm,
        header=header,
        view=header.view,
        implant=header.implant,
    )
    if layout.headers_identify_exams:
        accession = get_first_valid_id(header.accession)
        case.study = Study(header.study_uid, accession, format_dicom_date(header.study_date))
    if header.error is not None:
        case.reject(header.error)
    case.shows_breast &= not file.is_non_image
    return case


def build_row_case(
    row: Row, file: DataFile | None, labels: LabelRows, directory: Path, *, strict: bool = True
) -> Case:
    """Build an unlabelled case in which the values of `row` override those of the header.

    Without `file`, the row's path is relative to `directory`. If `strict`, a malformed cell is an error.
    """
    if file is None:
        case = Case(row["image"], directory / row["image"], get_first_valid_id(row["patient_id"]), "")
    else:
        case = build_file_case(file, labels.layout, row["patient_id"])
    side = get_row_side(row) if strict else parse_side(row["laterality"])
    if side and (side != BOTH_SIDES or ("image" in labels.roles and not case.laterality)):
        case.laterality = side
    case.view = row["view"].upper() or case.view
    same_accession = to_id_key(row["accession"]) == to_id_key(case.study.accession)
    case.study = case.study._replace(
        sheet_uid=get_first_valid_id(row["study_uid"]),
        sheet_accession=case.study.accession if same_accession else get_first_valid_id(row["accession"]),
        sheet_date=labels.date_parser.resolve_date(get_first_valid_id(row["date"]), case.study.date),
    )
    case.other_ids = {name: to_id_key(get_first_valid_id(row[name])) for name in labels.other_id_columns}
    case.traits = {trait: row[column] for trait, column in labels.subgroup_columns.items()}
    case.implant |= normalize_text(case.traits.get("implant", "")) in _TRUE_VALUES
    has_spacing = normalize_text(row["pixel_spacing_mm"]) not in MISSING_VALUES
    if strict and has_spacing and (spacing := row.get_number("pixel_spacing_mm")):
        if not is_valid_spacing(spacing):
            raise row.create_error("pixel_spacing_mm", SPACING_RULE)
        case.spacing_mm = spacing
    return case
