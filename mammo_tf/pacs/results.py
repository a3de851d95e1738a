"""Creation and writing of the DICOM objects for an exam's result."""

import collections
import hashlib
import hmac
import json
import re
import uuid
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from highdicom.sc import SCImage
from pydicom import Dataset

from mammo_tf.errors import ImageError, InputError
from mammo_tf.files import OWNER_ONLY_MODE, AnyPath, open_private_file
from mammo_tf.inference.exam_results import ExamResult, ScoredFiles
from mammo_tf.inference.predictions import ModelDescription
from mammo_tf.pacs.cad_report import build_cad_report
from mammo_tf.pacs.presentation_state import build_presentation_state, group_by_state
from mammo_tf.pacs.sources import Patient, ResultImage, SourceImage, build_dataset, read_patient, read_source
from mammo_tf.progress import track_progress
from mammo_tf.reading.mammogram import PROGRAM_NAME, RESULT_FILE_REASON
from mammo_tf.reading.raster import RASTER_FORMATS
from mammo_tf.reading.reader import read_header
from mammo_tf.reading.workers import get_reader_pool
from mammo_tf.reporting.hanging import draw_exam

_UID_NAMESPACE = uuid.UUID("7d0c2f6e-41b9-4c55-9a3e-5b8f1e6a2c94")
_SERIES = {"SR": (9001, "CAD report"), "PR": (9002, "CAD marks"), "SC": (9003, "CAD overview")}
_TEXT_VRS = {"LO", "LT", "PN", "SH", "ST", "UT"}
_SECRET_FILE_BYTES = 2**20


class ResultId(NamedTuple):
    """Identifies one result of an exam. All of its UIDs derive from `key`."""

    key: str
    number: int = 1

    def derive_uid(self, name: str) -> str:
        """Return the deterministic UID of the object or series `name`."""
        return f"2.25.{uuid.uuid5(_UID_NAMESPACE, f'{self.key} {name}').int}"


def get_kind(file_name: str) -> str:
    """Return "SR", "PR" or "SC" for a `file_name` from `build_result_objects`."""
    return file_name.removeprefix(f"{PROGRAM_NAME}-").partition("-")[0]


def describe_view(image: ResultImage) -> str:
    """Serialize the attributes of `image` that affect a result, excluding pixels and patient data."""
    (case, prediction), source = image.view, image.source
    stored = source.study_uid, source.instance_uid, source.orientation, source.pixel_aspect
    scored = image.model.digest, prediction.prediction, bool(prediction.error), prediction.warnings
    return repr((stored, (case.laterality, case.view, prediction.stated_spacing_mm), scored))


def compute_result_key(exam: ExamResult, images: Sequence[ResultImage], patient: Patient) -> str:
    """Return a key that depends on the model, the views, the prediction and the attributes in `patient`.

    It is an HMAC whose secret comes from the pixels, so a UID does not confirm a guessed name or birth date.
    An exam without a scored view takes the secret from the start of its files.
    """
    secrets = {image.view.prediction.identity for image in images} - {""}
    secrets = secrets or {_hash_file_start(image.view.case.path) for image in images}
    views = sorted({f"{describe_view(image)} {image.view.prediction.identity}" for image in images})
    exam_warnings = sorted(exam.aggregate.warning.split("; "))
    message = json.dumps([views, exam.result_label, exam_warnings, sorted(patient.items())])
    return hmac.digest(" ".join(sorted(secrets)).encode(), message.encode(), "sha256").hex()


def _hash_file_start(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.sha256(file.read(_SECRET_FILE_BYTES)).hexdigest()


def add_warnings(exam: ExamResult, messages: Sequence[str]) -> ExamResult:
    """Return a copy of `exam` with `messages` appended to its warning."""
    warning = "; ".join(filter(None, [exam.aggregate.warning, *messages]))
    return replace(exam, aggregate=replace(exam.aggregate, warning=warning))


def build_result_objects(
    exam: ExamResult,
    images: Sequence[ResultImage],
    patient: Patient,
    result: ResultId,
    replaced: Mapping[str, ResultId],
) -> dict[str, Dataset]:
    """Return the SR, presentation states and secondary capture, keyed by names that file discovery skips.

    Args:
        exam: The scores and statements.
        images: The views of `exam` whose headers could be read.
        patient: The attributes of the patient and the study.
        result: The source of the UIDs.
        replaced: The latest result stored at the destination, by object kind.
    """
    images = list({(describe_view(i), i.view.prediction.identity): i for i in images}.values())
    exam = add_warnings(exam, _list_uid_conflicts(images))
    study_uid = images[0].source.study_uid
    model_name = re.sub(r"[\\\x00-\x1f]", " ", exam.model.name).encode(errors="replace")[:64]

    def get_attributes(kind: str, series_name: str = "", index: int = 0) -> dict[str, Any]:
        return {
            "series_instance_uid": result.derive_uid(f"{kind} series {series_name}".strip()),
            "series_number": _SERIES[kind][0],
            "series_description": f"{PROGRAM_NAME} {_SERIES[kind][1]}, for research only",
            "sop_instance_uid": result.derive_uid(f"{kind} {index}" if index else kind),
            "instance_number": result.number,
            "manufacturer": PROGRAM_NAME,
            "manufacturer_model_name": model_name.decode(errors="ignore"),
            "software_versions": [f"model {exam.model.version}", f"{PROGRAM_NAME} {version(PROGRAM_NAME)}"],
            "device_serial_number": exam.model.digest[:32],
        }

    statements = [*(["This result replaces an earlier one."] if replaced else []), *exam.statements]
    with warnings.catch_warnings(action="ignore"):  # warnings may contain patient names
        objects = [("SR", build_cad_report(exam, images, patient, **get_attributes("SR")))]
        for index, group in enumerate(group_by_state(images)):
            series_name = group[0].source.study_uid if group[0].source.study_uid != study_uid else ""
            state = build_presentation_state(exam, group, patient, **get_attributes("PR", series_name, index))
            objects.append(("PR", state))
        objects.append(("SC", _build_capture(exam, statements, images, patient, **get_attributes("SC"))))
    for kind, dicom in objects:
        if predecessor := replaced.get(kind):
            _set_predecessor(dicom, study_uid, predecessor, kind)
        # Older workstations do not support UTF-8.
        text = "".join(str(element.value) for element in dicom.iterall() if element.VR in _TEXT_VRS)
        dicom.SpecificCharacterSet = "ISO_IR 100" if max(text) <= "\xff" else "ISO_IR 192"
    return {f"{PROGRAM_NAME}-{kind}-{dicom.SOPInstanceUID}.dcm": dicom for kind, dicom in objects}


def _list_uid_conflicts(images: Sequence[ResultImage]) -> list[str]:
    names_by_uid = collections.defaultdict(list)
    for image in images:
        names_by_uid[image.source.instance_uid].append(image.view.name)
    return [
        f"{' and '.join(names)} share an instance UID, so a viewer may show the marks of one on the other"
        for names in names_by_uid.values()
        if len(names) > 1
    ]


def _build_capture(
    exam: ExamResult, lines: list[str], images: Sequence[ResultImage], patient: Patient, **attributes: Any
) -> Dataset:
    statements = lines + [
        f"There is no picture of {view.name}."
        for view in exam.views
        if not (view.prediction.view_image or view.prediction.error or view.prediction.is_image_withheld)
    ]
    pixels, first_source = np.asarray(draw_exam(exam.layout, statements)), images[0].source
    capture = SCImage(
        pixel_array=pixels,
        photometric_interpretation="RGB",
        coordinate_system="PATIENT",
        study_instance_uid=first_source.study_uid,
        patient_orientation=("A", "F"),
        **attributes,
    )
    sides = {view.case.laterality for view in exam.views}
    references = {image.source.instance_uid: image.source.build_reference() for image in images}
    capture.update(build_dataset(**patient, Modality="MG", ConversionType="WSD", BodyPartExamined="BREAST"))
    capture.ImageLaterality = "B" if len(sides) > 1 else sides.pop() or "U"
    capture.PatientOrientation = []  # the views have different orientations
    capture.LossyImageCompression, capture.ImageComments = "01", " ".join(statements)
    capture.SourceImageSequence = list(references.values())
    # Burned In Annotation is optional, and refers only to text that identifies the patient.
    if all(image.source.is_free_of_text for image in images if image.view.prediction.view_image):
        capture.BurnedInAnnotation = "NO"
    return capture


def _set_predecessor(dicom: Dataset, study_uid: str, predecessor: ResultId, kind: str) -> None:
    """Reference the replaced result: as a predecessor document in an SR, otherwise as a related series."""
    study = build_dataset(StudyInstanceUID=study_uid)
    series_uid = predecessor.derive_uid(f"{kind} series")
    if kind == "SR":
        reference = build_dataset(ReferencedSOPClassUID=dicom.SOPClassUID)
        reference.ReferencedSOPInstanceUID = predecessor.derive_uid(kind)
        series = build_dataset(SeriesInstanceUID=series_uid, ReferencedSOPSequence=[reference])
        study.ReferencedSeriesSequence, dicom.PredecessorDocumentsSequence = [series], [study]
    else:
        study.SeriesInstanceUID, study.PurposeOfReferenceCodeSequence = series_uid, []
        dicom.RelatedSeriesSequence = [study]


def save_dicom(dicom: Dataset, path: Path) -> None:
    """Write `dicom` to `path` with owner-only permissions."""
    with open_private_file(path) as stream, warnings.catch_warnings(action="ignore"):
        dicom.save_as(stream, enforce_file_format=True)


def validate_dicom_output(files: Sequence[Path], model: ModelDescription, output_directory: Path) -> None:
    """Raise an InputError before scoring if no results can be written for `files` to `output_directory`."""
    model.require_findings()
    if output_directory.is_file():
        raise InputError(f"--dicom must be a directory, but {output_directory} is a file.")
    if all(header.encoding in RASTER_FORMATS for header in get_reader_pool().read_headers(files)):
        raise InputError("DICOM results refer to DICOM images, and none of these files is one.")


def write_dicom_results(scored: ScoredFiles, folder: AnyPath) -> list[str]:
    """Write a Mammography CAD SR, presentation states and a secondary capture for each exam.

    Args:
        scored: The return value of `Predictor.predict_exams`.
        folder: The output directory, which is created if necessary. Existing results are kept.

    Returns:
        An error message for each exam without results, for example because its images are not DICOM files.

    Raises:
        InputError: If the model has no findings output, or an unrelated file has the name of a result.

    Example:
        >>> write_dicom_results(Predictor().predict_exams("exams/"), "results/")
    """
    scored.model.require_findings()
    folder, exams, failures = Path(folder), scored.get_exam_results(), []
    folder.mkdir(OWNER_ONLY_MODE, parents=True, exist_ok=True)
    for exam in track_progress(exams, "Writing DICOM results", len(exams), keep_bar=False):
        try:
            images, patient = _read_sources(exam)
        except ImageError as error:
            failures.append(str(error))
            continue
        result = ResultId(compute_result_key(exam, images, patient))
        for name, dicom in build_result_objects(exam, images, patient, result, {}).items():
            if not ((path := folder / name).exists() or path.is_symlink()):
                save_dicom(dicom, path)
            elif RESULT_FILE_REASON not in str(read_header(path).error):
                raise InputError(f"{path} exists and was not written by mammo-tf. Choose another --dicom.")
    return failures


def _read_sources(exam: ExamResult) -> tuple[list[ResultImage], Patient]:
    """Read the headers of `exam`. A failed view may be unreadable if another view identifies the study."""
    readers = get_reader_pool()
    pairs = [(view, readers.call(read_source, view.case.path.absolute())) for view in exam.views]
    images = [ResultImage(v, source, exam.model) for v, source in pairs if isinstance(source, SourceImage)]
    for view, source in pairs:
        if isinstance(source, ImageError) and not (view.prediction.error and images):
            raise ImageError(f"The exam of {view.case.path} gets no DICOM results, because {source}.")

    def get_sort_key(image: ResultImage) -> tuple[bool, bool, str]:
        is_other_study = image.source.study_uid != images[0].source.study_uid
        return is_other_study, bool(image.view.prediction.error), image.source.instance_uid

    # Sort, so that the UIDs do not depend on the file order.
    return images, read_patients([image.view.case.path for image in sorted(images, key=get_sort_key)])


def read_patients(paths: Sequence[Path]) -> Patient:
    """Return the first non-empty value of each patient attribute in the files at `paths`."""
    merged: Patient = {}
    for patient in get_reader_pool().map(read_patient, [path.absolute() for path in paths]):
        if isinstance(patient, ImageError):
            raise patient
        merged |= {keyword: value for keyword, value in patient.items() if not merged.get(keyword)}
    return merged
