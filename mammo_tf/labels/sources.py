"""Discovery of a data directory's labels, and their conversion from any layout to `LabelRows`."""

import fnmatch
import functools
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mammo_tf.errors import InputError, join_truncated
from mammo_tf.labels.catalogue import Catalogue
from mammo_tf.labels.classes import is_positive, normalize_text, parse_birads
from mammo_tf.labels.cohort_settings import CohortSettings
from mammo_tf.labels.dates import SheetDateParser
from mammo_tf.labels.identifiers import get_first_valid_id
from mammo_tf.labels.layouts import (
    COLUMN_NAMES,
    DATASET_LAYOUTS,
    GENERIC_LAYOUT,
    MINI_MIAS,
    Layout,
    read_mias_sheet,
)
from mammo_tf.labels.sheet import SHEET_SUFFIXES, Row, Sheet, read_sheet, to_column_key
from mammo_tf.labels.sides import is_side_column, is_unilateral_heading

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_SUBGROUP_COLUMNS = {
    "age": ("age", "patient age", "patients age", "age at study", "age at exam", "age years"),
    "density": ("density", "breast density", "acr", "tissue", "tissueden"),
    "manufacturer": ("manufacturer", "vendor"),
    "scanner": ("scanner", "machine id", "machine", "device"),
    "implant": ("implant", "implants", "breast implant"),
    "site": ("site", "site id", "institution", "hospital", "centre", "center"),
}
_PERSONAL_COLUMN = re.compile(r"birth|^dob|born|^(patients?|first|last|sur|family|given|full)?name$")
# Other headings of columns that distinguish a patient's exams.
_EXAM_COLUMN = re.compile(
    r"(accession|acc|exam|examination|study|scan|visit|screen|screening|mammo|mammogram|imaging|untersuchungs?)"
    r"(id|no|num|number|nr|date|datum|year|round)?|dateof(exam|examination|study|scan|visit|mammo).*|"
    r"year|timepoint|round|datum|fecha|jahr"
)
_PERSON_NAME = re.compile(r"[^\W\d_]{2,}(,? |[,^])[^\W\d_]{2}\D*")


@dataclass(frozen=True)
class LabelRows:
    """The rows of the label sheets. Besides its own cells, each row has one for every role in `roles`."""

    source: str
    layout: Layout
    label_column: str
    roles: set[str]
    rows: list[Row]
    selected: list[bool]
    subgroup_columns: dict[str, str]
    """The column of each subgroup variable in the report."""
    side_columns: list[str]
    """The columns that appear to hold sides, except one that the user assigned to the laterality role."""
    other_id_columns: list[str]
    """The columns named like a patient id, except the one assigned to the patient_id role."""
    headings: dict[str, str]
    """The heading, as the sheet spells it, of each role and of each of `other_id_columns`."""

    @functools.cached_property
    def date_parser(self) -> SheetDateParser:
        """The parser for the date column."""
        return SheetDateParser(row["date"] for row in self.rows)


def find_sheets(directory: Path) -> list[Path]:
    """Return the label sheets in `directory`: labels.*, a public data set's, its only sheet, or none."""
    files = sorted(p for p in directory.iterdir() if p.is_file() and not p.name.startswith((".", "~$")))
    sheets = [path for path in files if path.suffix.lower() in SHEET_SUFFIXES]
    if label_sheets := [path for path in sheets if path.stem.lower() == "labels"]:
        sheets = [path for path in label_sheets if path.name == "labels.csv"] or label_sheets
    else:
        nested_files = [p for p in directory.glob("*/*") if p.suffix.lower() in (*SHEET_SUFFIXES, ".txt")]
        candidates = files + sorted(nested_files)
        for layout in DATASET_LAYOUTS:
            for pattern in layout.sheet_patterns:
                matches = [path for path in candidates if fnmatch.fnmatch(path.name.lower(), pattern)]
                if matches and _has_layout(matches[0], layout):
                    return list({path.name: path for path in reversed(matches)}.values())[::-1]
    if len(sheets) > 1:
        names = join_truncated([sheet.name for sheet in sheets])
        raise InputError(f"Which of {names} holds the labels? Name it with --labels.")
    return sheets


def _has_layout(path: Path, layout: Layout) -> bool:
    try:
        return _detect_layout(path, CohortSettings())[0] is layout
    except InputError:  # another file of the same name
        return False


def _detect_layout(path: Path, settings: CohortSettings) -> tuple[Layout, Sheet]:
    has_mias_name = path.name.lower() in MINI_MIAS.sheet_patterns
    if has_mias_name and path.is_file() and (sheet := read_mias_sheet(path)).rows:
        return MINI_MIAS, sheet
    known_columns = [name for names in COLUMN_NAMES.values() for name in names]
    known_columns += [name for layout in DATASET_LAYOUTS for name in layout.signature]
    known_columns += filter(None, [settings.label_column, *settings.columns.values()])
    sheet = read_sheet(path, known_columns)
    detectable_layouts = (layout for layout in DATASET_LAYOUTS if layout.signature)
    matches = (layout for layout in detectable_layouts if all(map(sheet.has_column, layout.signature)))
    # A data set's sheet with an added path column is read with the generic layout.
    is_custom = sheet.has_column("image") or sheet.has_column("path") or "image" in settings.columns
    return GENERIC_LAYOUT if is_custom else next(matches, GENERIC_LAYOUT), sheet


def read_labels(
    paths: list[Path], settings: CohortSettings, *, crops: bool, labelled: bool = True
) -> LabelRows:
    """Read the sheets at `paths`. A label column is required only if `labelled` is true."""
    detected = ((path, *_detect_layout(path, settings)) for path in paths)
    sheets = [(layout, layout.join_tables(path, sheet)) for path, layout, sheet in detected]
    return _merge_sheets(sheets, settings, crops=crops, labelled=labelled)


def _reject_person_names(sheet: Sheet, column: str) -> None:
    if sum(bool(_PERSON_NAME.fullmatch(row[column])) for row in sheet.rows) > len(sheet.rows) / 2:
        raise InputError(f"Column {column!r} of {sheet.name} seems to hold names. Use ids.")


def infer_directory_labels(
    catalogue: Catalogue, settings: CohortSettings, *, all_classes: bool = True
) -> LabelRows:
    """Derive labels from directory names: DATA/CLASS/... or DATA/SPLIT/CLASS/...

    Unless `all_classes`, one class directory is enough, or none if `--unlisted` gives the class.
    """
    rows, patients = [], defaultdict(set)
    for file in catalogue.files:
        directories = file.name.split("/")[:-1]
        split = directories.pop(0) if directories and normalize_text(directories[0]) in SPLITS else ""
        if directories and not file.is_non_image:
            rows.append(Row(file.name, {"image": file.name, "label": directories[0], "split": split}))
            patients[directories[0]].add(get_first_valid_id(file.header.patient_id))
    are_patient_directories = len(patients) > 2 and all(len(ids - {""}) == 1 for ids in patients.values())
    source, class_names = "the folders' names", [name for name in patients if is_positive(name) is not None]
    if not all_classes and settings.unlisted and not class_names:
        files = (file.name for file in catalogue.files if not file.is_non_image)
        value = next(iter(settings.classes.get(settings.unlisted, ())), settings.unlisted)
        source, rows = "--unlisted", [Row(name, {"image": name, "label": value}) for name in files]
    elif (len(patients) < 2 and (all_classes or not class_names)) or are_patient_directories:
        raise InputError(
            f"There is no sheet at {catalogue.directory / 'labels.csv'}, and no directories named "
            "after classes. Name the sheet with --labels."
            + ("" if all_classes else " If all images are of one class, name it with --unlisted.")
        )
    if not rows:
        raise InputError(f"There are no images in {catalogue.directory}.")
    sheet = Sheet(source, ["image", "label", "split"], rows)
    return _merge_sheets([(GENERIC_LAYOUT, sheet)], settings, crops=False)


def _get_filter_keys(value: str) -> set[str]:
    """Return the filter values that match `value`, so that `--where birads=4` also selects `BI-RADS 4a`."""
    return {normalize_text(value), parse_birads(value) or normalize_text(value)}


def _merge_sheets(
    sheets: list[tuple[Layout, Sheet]], settings: CohortSettings, *, crops: bool, labelled: bool = True
) -> LabelRows:
    rows, roles, selected = [], set(), []
    filters = {column: set(map(normalize_text, values)) for column, values in settings.where.items()}
    empty_cells = dict.fromkeys(map(to_column_key, COLUMN_NAMES), "")
    for layout, sheet in sheets:
        columns = _resolve_columns(sheet, layout, settings, labelled=labelled)
        for row in sheet.rows:
            derived = {to_column_key(key): value for key, value in layout.derive_cells(row, crops).items()}
            extended_row = Row(row.location, row.cells | derived)
            selected.append(all(_get_filter_keys(extended_row[name]) & filters[name] for name in filters))
            cells = empty_cells | {to_column_key(role): extended_row[name] for role, name in columns.items()}
            rows.append(Row(row.location, extended_row.cells | cells | derived))
        roles |= {role for role in COLUMN_NAMES if role in columns or to_column_key(role) in derived}
        sheet.require_columns(column for column in filters if to_column_key(column) not in derived)
        sheet.require_columns(column for column in settings.subgroups if to_column_key(column) not in derived)
        if not roles & {"image", "patient_id", "accession"}:
            advice = " Name one with --column image=NAME."
            raise sheet.create_column_error("'image', 'patient_id' or 'accession'", advice)
    if not any(selected):
        raise InputError("--where selects no row.")
    source = ", ".join(sheet.name for _, sheet in sheets)
    renamed_roles = [role for role, name in columns.items() if to_column_key(role) != to_column_key(name)]
    if layout is not GENERIC_LAYOUT:
        source = f"{layout.name}: {source}"
    elif mappings := sorted(f"{role} from {columns[role]!r}" for role in renamed_roles):
        source += f" ({', '.join(mappings)})"
    id_columns = filter(sheet.has_column, COLUMN_NAMES["patient_id"])
    other_ids = [name for name in id_columns if name != columns.get("patient_id")]
    headings = {to_column_key(name): name for name in sheet.columns}
    side_key = to_column_key(settings.columns.get("laterality", ""))
    candidates = sheet.columns if labelled and layout is GENERIC_LAYOUT else []
    id_names = columns | {name: name for name in other_ids}
    labels = LabelRows(
        source,
        layout,
        columns.get("label", ""),
        roles,
        rows,
        selected,
        _find_subgroup_columns(sheet, settings),
        [name for name in candidates if to_column_key(name) != side_key and is_side_column(sheet, name)],
        other_ids,
        {role: headings.get(to_column_key(name), name) for role, name in id_names.items()},
    )
    if labelled and not roles & {"image", "laterality"}:
        _reject_unused_sides(labels, sheet, columns)
    return labels


def _reject_unused_sides(labels: LabelRows, sheet: Sheet, columns: dict[str, str]) -> None:
    """Raise an InputError if each row would label both breasts although `sheet` distinguishes the sides."""
    if unilateral_columns := [name for name in sheet.columns if is_unilateral_heading(name)]:
        raise InputError(
            f"Column {unilateral_columns[0]!r} of {sheet.name} seems to be about one breast, but each "
            "row would label both. Give each breast a row, with L or R in a column laterality."
        )
    for column in labels.side_columns or _find_side_like_columns(labels, sheet, columns):
        raise InputError(
            f"Column {column!r} of {sheet.name} seems to hold sides, without which a row would label both "
            f"breasts. Add --column laterality={shlex.quote(column)}, or else add a column laterality that "
            "says L, R or both."
        )


def _find_side_like_columns(labels: LabelRows, sheet: Sheet, columns: dict[str, str]) -> Iterator[str]:
    """Yield the columns with two or three values that mostly differ between the rows of one exam."""
    exams = defaultdict(list)
    for row, selected in zip(labels.rows, labels.selected, strict=True):
        if selected and (row["patient_id"] or row["accession"]):
            exam_key = normalize_text(row["patient_id"]), row["accession"], row["study_uid"], row["date"]
            exams[exam_key].append(row)
    multi_row_exams = [rows for rows in exams.values() if len(rows) > 1]
    used_keys = set(map(to_column_key, columns.values()))
    for column in (name for name in sheet.columns if to_column_key(name) not in used_keys):
        value_counts = [len({normalize_text(row[column]) for row in rows}) for rows in multi_row_exams]
        mostly_differs = sum(count > 1 for count in value_counts) > 0.8 * len(multi_row_exams)
        if mostly_differs and len({normalize_text(row[column]) for row in sheet.rows} - {""}) <= 3:
            yield column


def _find_subgroup_columns(sheet: Sheet, settings: CohortSettings) -> dict[str, str]:
    for name in settings.subgroups:
        if _PERSONAL_COLUMN.search(to_column_key(name)):
            raise InputError(f"Column {name!r} may hold names or birth dates, which no report shows.")
    columns, requested_keys = {}, set(map(to_column_key, settings.subgroups))
    for subgroup, names in _SUBGROUP_COLUMNS.items():
        if (name := next(filter(sheet.has_column, names), "")) and to_column_key(name) not in requested_keys:
            columns[subgroup] = name
    return columns | {name: name for name in settings.subgroups}


def _resolve_columns(
    sheet: Sheet, layout: Layout, settings: CohortSettings, *, labelled: bool
) -> dict[str, str]:
    """Map each role to its column in `sheet`, omitting roles without one."""
    explicit_columns = settings.columns | ({"label": settings.label_column} if settings.label_column else {})
    if unknown_roles := sorted(explicit_columns.keys() - COLUMN_NAMES.keys()):
        raise InputError(f"--column role must be one of {', '.join(COLUMN_NAMES)}, got {unknown_roles[0]!r}.")
    sheet.require_columns(explicit_columns.values())
    if layout is not GENERIC_LAYOUT:
        return {**layout.columns, **explicit_columns}
    columns = dict(_detect_columns(sheet, explicit_columns, labelled=labelled)) | explicit_columns
    if not columns.keys() & {"study_uid", "accession", "date"}:
        used_keys = set(map(to_column_key, columns.values()))
        keys = {to_column_key(name): name for name in sheet.columns}
        for key in (key for key in keys if _EXAM_COLUMN.fullmatch(key) and key not in used_keys):
            columns.setdefault("study_uid", keys[key])
    if "patient_id" in columns and "patient_id" not in explicit_columns:
        _reject_person_names(sheet, columns["patient_id"])
    return columns


def _detect_columns(
    sheet: Sheet, explicit_columns: dict[str, str], *, labelled: bool
) -> Iterator[tuple[str, str]]:
    used_keys = set(map(to_column_key, explicit_columns.values()))
    for role in COLUMN_NAMES.keys() - explicit_columns.keys() - (set() if labelled else {"label"}):
        matches = [n for n in COLUMN_NAMES[role] if sheet.has_column(n) and to_column_key(n) not in used_keys]
        if role == "label" and not matches:
            raise sheet.create_column_error("'label'", " Name it with --label-column.")
        if role == "label" and len(matches) > 1 and matches[0] != "label":
            names = join_truncated(matches)
            raise InputError(f"Which of {names} in {sheet.name} is the label? Name it with --label-column.")
        if matches:
            yield role, matches[0]
