"""Matching of sheet rows to image files."""

from collections import Counter
from collections.abc import Callable

from mammo_tf.errors import ExcludedImageError, InputError, join_truncated
from mammo_tf.labels.catalogue import Catalogue, DataFile
from mammo_tf.labels.dates import SheetDateParser, format_dicom_date
from mammo_tf.labels.identifiers import is_dicom_uid, to_id_key
from mammo_tf.labels.sheet import Row
from mammo_tf.labels.sides import get_row_side
from mammo_tf.labels.sources import LabelRows


class AmbiguousRowError(InputError):
    """A row matches several images or exams. `files` lists all matches."""

    def __init__(self, message: str, files: list[DataFile]) -> None:
        super().__init__(message)
        self.files = files


def create_row_matcher(
    labels: LabelRows, catalogue: Catalogue, *, crops: bool
) -> Callable[[Row], list[DataFile]]:
    """Return a function that matches a row to files: by the layout's keys, by name, or by DICOM headers."""
    layout = labels.layout
    if row_keys := layout.get_row_keys:
        index = catalogue.build_index(layout.get_file_keys)

        def match_by_key(row: Row) -> list[DataFile]:
            candidates = (layout.select_files(index.get(key, []), crops) for key in row_keys(row, crops))
            return _select_single_image(row, next(filter(None, candidates), []))

        return match_by_key
    if "image" in labels.roles:
        return lambda row: (
            _select_single_image(row, catalogue.find_files(row["image"])) if row["image"] else []
        )
    patients = catalogue.build_index(lambda file: [to_id_key(file.header.patient_id)])
    accessions = catalogue.build_index(lambda file: [to_id_key(file.header.accession)])

    def match_by_header(row: Row) -> list[DataFile]:
        patient_key = to_id_key(row["patient_id"])
        if not row["accession"]:
            return _select_single_study(row, patients.get(patient_key, []), labels.date_parser)
        files = accessions.get(to_id_key(row["accession"]), [])
        patient_keys = {to_id_key(file.header.patient_id) for file in files}
        if patient_key in patient_keys:
            files = [file for file in files if to_id_key(file.header.patient_id) == patient_key]
        elif len(patient_keys) > 1 or (files and patient_key in patients):
            raise row.create_error("accession", "images of another patient carry that number")
        return _select_single_study(row, files, labels.date_parser)

    return match_by_header


def _filter_usable(files: list[DataFile]) -> list[DataFile]:
    return [file for file in files if not isinstance(file.header.error, ExcludedImageError)]


def _select_single_image(row: Row, files: list[DataFile]) -> list[DataFile]:
    usable = _filter_usable(files)
    if len(usable) > 1:
        names = join_truncated([file.name for file in usable], 3)
        raise AmbiguousRowError(str(row.create_error("image", f"that fits {names}. Give its path")), files)
    return usable or files


def _select_single_study(row: Row, files: list[DataFile], date_parser: SheetDateParser) -> list[DataFile]:
    if (side := get_row_side(row)) in ("L", "R"):
        files = [file for file in files if file.header.laterality == side]
    # The column may hold exam numbers instead of UIDs, and an accession identifies the exam by itself.
    study_uid, header_uids = row["study_uid"], {file.header.study_uid for file in files} - {""}
    if study_uid in header_uids or (header_uids and is_dicom_uid(study_uid) and not row["accession"]):
        files = [file for file in files if file.header.study_uid == study_uid]
    if row["date"] and not row["accession"] and any(file.header.study_date for file in files):
        if not (dates := date_parser.parse_candidates(row["date"])):
            raise row.create_error("date", "it must be a date such as 2024-03-31")
        files = [file for file in files if format_dicom_date(file.header.study_date) in dates]
    headers = [file.header for file in _filter_usable(files)]
    # Some anonymisers assign a distinct study UID to each image, and some the same date to all studies.
    study_keys = [{h.study_date for h in headers} - {""}, {h.accession for h in headers} - {""}]
    study_count = max(map(len, study_keys)) or len({h.study_uid for h in headers} - {""})
    study_views = {((h.laterality, h.view), h.study_uid) for h in headers if h.view}
    if study_count == 1 and not study_keys[1]:
        study_count = min(Counter(view for view, _ in study_views).values(), default=1)
    if study_count > 1:
        raise AmbiguousRowError(
            f"{row.location} fits {study_count} studies of patient {headers[0].patient_id}, and a row "
            "labels one. Say which in a column date (YYYY-MM-DD) or accession.",
            files,
        )
    return files
