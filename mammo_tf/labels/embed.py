"""EMBED's two tables: findings, joined to images by accession and side."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from mammo_tf.errors import InputError
from mammo_tf.labels.classes import normalize_text
from mammo_tf.labels.sheet import Row, Sheet, read_sheet, to_column_key

PATH_COLUMN = "anon_dicom_path"
BIRADS_WARNING = (
    "In EMBED only diagnostic exams get BI-RADS 4 or 5, so a model of this label may learn the kind of exam "
    "and its figures may be too high. --label-column cancer takes the pathology."
)
_MIRRORED_VIEWS = ("CC", "MLO", "ML")
_IMAGE_COLUMNS = ("ImageLateralityFinal", "ViewPosition", "FinalImageType", "Manufacturer")
_2D_IMAGE_TYPES = ("", "2d", "cview", "c-view")
_BIRADS_BY_ASSESSMENT = dict(zip("anbpsmk", "0123456", strict=True))
_EXAM_COLUMNS = ("empi_anon", "acc_anon", "desc", "age_at_study", "tissueden", "cohort_num", "RACE_DESC")
# Values of path_severity. 6 is a cancer of another organ.
_CANCER_SEVERITIES, _BENIGN_SEVERITIES = ("0", "1"), ("2", "3", "4", "5")


def find_metadata_table(clinical_path: Path) -> Path:
    """Return the path of the image table next to `clinical_path`, preferring the faster reduced one."""
    tables = [path for path in clinical_path.parent.iterdir() if "metadata" in path.name.lower()]
    tables = [path for path in tables if path.suffix == clinical_path.suffix and path.name[0] not in ".~"]
    if not tables:
        raise InputError(f"EMBED needs its metadata table too. Put it beside {clinical_path}.")
    return max(tables, key=lambda path: ("reduced" in path.name.lower(), path.name))


def get_image_name(row: Row) -> str:
    """Return the file name in `row`, which is a UID, without the directories of Emory's own storage."""
    return row[PATH_COLUMN].rpartition("/")[2]


def is_png_mirrored(first_orientation: str, laterality: str, view: str) -> bool | None:
    """Return whether Emory mirrored the PNG copy on which `ROI_coords` was measured, or None if unknown.

    This is the rule of DCM_to_PNG.ipynb in github.com/Emory-HITI/EMBED_Open_Data. `first_orientation` is the
    first value of Patient Orientation. An empty `view` is treated as a standard view.
    """
    if view and view not in _MIRRORED_VIEWS:
        return False
    if first_orientation:
        return first_orientation == "P"
    return {"R": True, "L": False}.get(laterality)


def join_images(path: Path, clinical: Sheet) -> Sheet:
    """Join each finding in `clinical` to the images of its breast, adding columns `birads` and `cancer`."""
    required_columns = ["acc_anon", PATH_COLUMN, _IMAGE_COLUMNS[0]]
    known_columns = [*required_columns, *_IMAGE_COLUMNS, "spot_mag"]
    images = read_sheet(find_metadata_table(path), known_columns, only_known=True)
    images.require_columns(required_columns)
    exams = defaultdict(list)
    for finding in clinical.rows:
        exams[normalize_text(finding["acc_anon"])].append(finding)
    rows = []
    for image in images.rows:
        is_2d = normalize_text(image["FinalImageType"]) in _2D_IMAGE_TYPES
        if normalize_text(image["spot_mag"]) == "1" or not is_2d:
            continue
        exam_findings = exams.get(normalize_text(image["acc_anon"]), [])
        findings = list(_select_breast_findings(exam_findings, normalize_text(image[_IMAGE_COLUMNS[0]])))
        # A single unresolved finding prevents the breast from being labelled cancer-free.
        outcomes = set(map(_get_cancer_label, findings))
        cancer = "1" if "1" in outcomes else min(outcomes, default="")
        cells = {"image": get_image_name(image), "cancer": cancer}
        cells |= {to_column_key(name): image[name] for name in _IMAGE_COLUMNS}
        rows += [Row(row.location, row.cells | cells | {"birads": _get_birads(row)}) for row in findings]
    if not rows:
        raise InputError(f"No accession of {clinical.name} is in {images.name}.")
    return Sheet(clinical.name, [*clinical.columns, *_IMAGE_COLUMNS, "image", "birads", "cancer"], rows)


def _select_breast_findings(findings: list[Row], side: str) -> Iterator[Row]:
    """Yield the `findings` of `side` or of no side. In a bilateral exam, a side with none is negative."""
    other_sides = {"l", "r"} - {side}
    side_findings = [finding for finding in findings if normalize_text(finding["side"]) not in other_sides]
    for finding in side_findings:
        cells = {key: value for key, value in finding.cells.items() if value}
        if normalize_text(finding["bside"]) in other_sides:
            cells.pop(to_column_key("path_severity"), None)
        yield Row(finding.location, cells)
    is_bilateral = bool(findings) and "bilat" in normalize_text(findings[0]["desc"])
    if is_bilateral and not side_findings and side in ("l", "r"):
        cells = {to_column_key(name): findings[0][name] for name in _EXAM_COLUMNS}
        yield Row(findings[0].location, cells | {"asses": "N"})


def _get_birads(finding: Row) -> str:
    return _BIRADS_BY_ASSESSMENT.get(normalize_text(finding["asses"]), "")


def _get_cancer_label(finding: Row) -> str:
    """Return "1" if pathology shows breast cancer, "0" if it or the assessment excludes cancer, else ""."""
    severity = normalize_text(finding["path_severity"])
    if severity in _CANCER_SEVERITIES:
        return "1"
    is_assessed_negative = severity != "6" and _get_birads(finding) in ("1", "2")
    return "0" if severity in _BENIGN_SEVERITIES or is_assessed_negative else ""
