"""Sheet layouts: column aliases for generic sheets, and the formats of public data sets as downloaded."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mammo_tf.errors import ImageError
from mammo_tf.labels import embed
from mammo_tf.labels.catalogue import DataFile
from mammo_tf.labels.identifiers import to_id_key
from mammo_tf.labels.sheet import Row, Sheet
from mammo_tf.reading.reader import read_mammogram

# The accepted column names for each role, in order of priority.
COLUMN_NAMES = {
    "image": (
        "image", "image path", "path", "file path", "file", "file name", "image file", "image name",
        "dicom", "dicom path", "img", "img path", "sop instance uid", "sop uid", "image id",
    ),
    "patient_id": (
        "patient id", "subject id", "pid", "mrn", "patient number", "patient no", "patient", "subject",
    ),
    "label": (
        "label", "class", "diagnosis", "pathology", "classification", "cancer", "target", "outcome", "result",
        "birads", "assessment",
    ),
    "laterality": (
        "laterality", "side", "breast side", "image laterality", "left right", "left or right breast", "l/r",
        "breast",
    ),
    "view": ("view", "view position", "image view"),
    "accession": ("accession", "accession number", "accession no"),
    "study_uid": ("study uid", "study instance uid", "exam id", "exam uid"),
    "date": ("date", "study date", "exam date", "examination date", "acquisition date"),
    "split": ("split", "set", "subset", "partition"),
    "pixel_spacing_mm": ("pixel spacing mm", "pixel spacing", "spacing mm", "spacing"),
    "mask": ("mask", "mask path", "mask file"),
}  # fmt: skip


@dataclass(frozen=True)
class Layout:
    """The rules that detect a public data set's sheets and match their rows to its files."""

    name: str = ""
    sheet_patterns: tuple[str, ...] = ()
    """Glob patterns for sheet names. The first pattern with a match selects all files that it matches."""
    signature: tuple[str, ...] = ()
    """Columns that identify its sheets, regardless of the file name."""
    columns: Mapping[str, str] = field(default_factory=dict)
    derive_cells: Callable[[Row, bool], Mapping[str, str]] = lambda row, crops: {}
    """Computes the values of roles or columns that no cell holds verbatim."""
    get_row_keys: Callable[[Row, bool], Iterable[str]] | None = None
    get_file_keys: Callable[[DataFile], Iterable[str]] = lambda file: ()
    """A row matches the files that have the first of its `get_row_keys` keys that any file has."""
    select_files: Callable[[list[DataFile], bool], list[DataFile]] = lambda files, crops: files
    get_patient_id: Callable[[DataFile], str] = lambda file: ""
    headers_identify_exams: bool = True
    """False if each image has a distinct study UID, although a patient has only one exam."""
    join_tables: Callable[[Path, Sheet], Sheet] = lambda path, sheet: sheet
    """Joins any further table to the sheet at this path."""
    find_annotations: Callable[[Path], Path] | None = None
    """Returns the path of the box annotations, given the path of the sheet."""
    get_mask_keys: Callable[[Row], Iterable[str]] = lambda row: ()
    """Returns the keys, as in `get_file_keys`, of the candidate mask files of a row."""
    label_warnings: Mapping[str, str] = field(default_factory=dict)
    """Warnings for the user, keyed by `to_column_key` of the label column."""


def _split_cbis_path(row: Row, crops: bool) -> list[str]:
    """Return the path components in `row`: case directory, study, series and file."""
    return row["cropped image file path" if crops else "image file path"].split("/")


def _derive_cbis_cells(row: Row, crops: bool) -> dict[str, str]:
    case = _split_cbis_path(row, crops)[0]
    return {
        "image": case,
        "split": "test" if "-Test_" in case else "train",
        "pathology": re.sub("_without_callback", "", row["pathology"], flags=re.IGNORECASE),
    }


def _select_cbis_files(files: list[DataFile], crops: bool) -> list[DataFile]:
    """With `crops`, select the crop among `files` by content, as CBIS-DDSM often swaps crop and mask."""
    if not crops:
        return files
    for file in sorted(files, key=lambda file: file.header.size):
        try:
            if len(np.unique(read_mammogram(file.path).pixels)) > 2:
                return [file]
        except ImageError:
            return [file]  # to be reported as unreadable
    return []


def get_inbreast_keys(file: DataFile) -> list[str]:
    """Return the numeric prefix of the name of `file`, or [] if it is not an INbreast image."""
    return [to_id_key(file.path.name.partition("_")[0])] if "_MG_" in file.path.name else []


def read_mias_sheet(path: Path) -> Sheet:
    """Read the Info.txt of mini-MIAS, a table without a header between paragraphs of text."""
    columns = ["image", "tissue", "abnormality", "severity", "x", "y", "radius"]

    def parse_rows() -> Iterator[Row]:
        for line_number, line in enumerate(path.read_text("latin-1").splitlines(), start=1):
            if re.match(r"mdb\d{3} +[FGD] +[A-Z]{4}\b", line.strip()):
                cells = dict(zip(columns, line.split(), strict=False))
                cells["severity"] = {"B": "benign", "M": "malignant"}.get(cells.get("severity", ""), "normal")
                cells["label"] = "normal" if cells["abnormality"] == "NORM" else "abnormal"
                yield Row(f"{path}, line {line_number}", cells)

    return Sheet(str(path), [*columns, "label"], list(parse_rows()))


GENERIC_LAYOUT = Layout()
MINI_MIAS = Layout(
    "mini-MIAS",
    sheet_patterns=("info.txt",),
    columns={"image": "image", "label": "label"},
    derive_cells=lambda row, _: {
        "patient_id": f"M{(int(row['image'][3:]) + 1) // 2:03d}",
        "pixel_spacing_mm": "0.2",
    },
    find_annotations=lambda sheet: sheet,
)
DATASET_LAYOUTS = (
    Layout(
        "CBIS-DDSM",
        sheet_patterns=("*_case_description_*_set.csv",),
        signature=("image file path", "cropped image file path", "left or right breast", "pathology"),
        columns={
            "patient_id": "patient_id",
            "laterality": "left or right breast",
            "label": "pathology",
            "view": "image view",
        },
        derive_cells=_derive_cbis_cells,
        # Not by series first: where crop and mask are swapped, so are their series.
        get_row_keys=lambda row, crops: [
            _split_cbis_path(row, crops)[0],
            *_split_cbis_path(row, crops)[2:3],
            *(row["ROI mask file path"].split("/")[2:3] if crops else []),
        ],
        get_file_keys=lambda file: [*file.name.split("/"), file.header.patient_id, file.header.series_uid],
        select_files=_select_cbis_files,
        get_mask_keys=lambda row: [
            *row["ROI mask file path"].split("/")[:3:2],
            *row["cropped image file path"].split("/")[2:3],
        ],
        headers_identify_exams=False,
    ),
    Layout(
        "INbreast",
        sheet_patterns=("inbreast.csv", "inbreast.xls*"),
        signature=("File Name", "Bi-Rads", "ACR", "Acquisition date"),
        columns={
            "image": "File Name",
            "laterality": "Laterality",
            "label": "Bi-Rads",
            "view": "View",
            "date": "Acquisition date",
        },
        get_row_keys=lambda row, _: [to_id_key(row["File Name"])],
        get_file_keys=get_inbreast_keys,
        get_patient_id=lambda file: file.path.name.split("_")[1],
        find_annotations=lambda sheet: sheet.with_name("AllXML"),
    ),
    Layout(
        "RSNA 2023",
        sheet_patterns=("train.csv",),
        signature=("site_id", "patient_id", "image_id", "laterality", "cancer"),
        columns={"patient_id": "patient_id", "laterality": "laterality", "label": "cancer", "view": "view"},
        derive_cells=lambda row, _: {"image": f"{row['patient_id']}/{row['image_id']}"},
    ),
    Layout(
        "VinDr-Mammo",
        sheet_patterns=("breast-level_annotations.csv",),
        signature=("study_id", "image_id", "breast_birads"),
        columns={
            "patient_id": "study_id",
            "laterality": "laterality",
            "label": "breast_birads",
            "view": "view_position",
            "split": "split",
        },
        derive_cells=lambda row, _: {"image": f"{row['study_id']}/{row['image_id']}"},
        find_annotations=lambda sheet: sheet.with_name("finding_annotations.csv"),
    ),
    Layout(
        "CMMD",
        sheet_patterns=("cmmd_clinicaldata*.xlsx",),
        signature=("ID1", "LeftRight", "classification"),
        columns={"patient_id": "ID1", "laterality": "LeftRight", "label": "classification"},
    ),
    Layout(
        "EMBED",
        sheet_patterns=("embed*clinical.csv", "embed*clinical_reduced.csv"),
        signature=("empi_anon", "acc_anon", "asses", "side"),
        columns={
            "image": "image",
            "patient_id": "empi_anon",
            "accession": "acc_anon",
            "laterality": "ImageLateralityFinal",
            "view": "ViewPosition",
            "label": "birads",
        },
        join_tables=embed.join_images,
        find_annotations=embed.find_metadata_table,
        label_warnings={"birads": embed.BIRADS_WARNING},
    ),
    MINI_MIAS,
)
