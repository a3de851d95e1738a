"""The attributes that result objects need from their source DICOM images."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, config, uid
from pydicom.datadict import dictionary_VR
from pydicom.valuerep import DA, TM, validate_value

from mammo_tf.errors import ImageError
from mammo_tf.inference.exam_results import ViewResult
from mammo_tf.inference.predictions import ModelDescription
from mammo_tf.reading.exclusion_rules import get_sop_class, get_text
from mammo_tf.reading.grey_levels import build_grey_level_lut, is_inverse, read_first_number
from mammo_tf.reading.reader import read_dicom_header, wrap_decoder_errors

Patient = dict[str, str]
"""Attributes by keyword, as strings: a shared pydicom PersonName would cache its first encoding."""

SOURCE_CLASSES = {
    uid.DigitalMammographyXRayImageStorageForPresentation,
    uid.DigitalMammographyXRayImageStorageForProcessing,
    uid.DigitalXRayImageStorageForPresentation,
    uid.DigitalXRayImageStorageForProcessing,
    uid.ComputedRadiographyImageStorage,
    uid.SecondaryCaptureImageStorage,
    uid.MultiFrameGrayscaleByteSecondaryCaptureImageStorage,
    uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage,
    uid.BreastTomosynthesisImageStorage,
    uid.BreastProjectionXRayImageStorageForPresentation,
    uid.BreastProjectionXRayImageStorageForProcessing,
}
# A PACS matches results by these attributes, so they are copied even if they are not valid DICOM.
_IDENTITY_KEYWORDS = ("PatientName", "PatientID", "AccessionNumber")
_DESCRIPTIVE_KEYWORDS = (
    "PatientBirthDate",
    "PatientSex",
    "StudyDate",
    "StudyTime",
    "StudyID",
    "ReferringPhysicianName",
)
_OPTIONAL_KEYWORDS = ("IssuerOfPatientID", "StudyDescription")
_SPACING_KEYWORDS = ("PixelSpacing", "ImagerPixelSpacing", "NominalScannedPixelSpacing", "PixelAspectRatio")
_DATE_TIME_KEYWORDS = ("StudyDate", "StudyTime", "ContentDate", "ContentTime")
_CODE_KEYWORDS = ("CodeValue", "CodingSchemeDesignator", "CodeMeaning")

CodeTriplet = tuple[str, str, str]
"""A code's value, scheme and meaning."""


@dataclass(frozen=True)
class GreyLevels:
    """The mapping from an image's stored values to displayed grey levels."""

    inverse: bool
    window: tuple[float, float] | None
    """Centre and width, or None if the mapping is not a linear window on the stored values."""
    first_value: int
    table: bytes
    """The 16-bit grey level of each stored value starting at `first_value`, after any inversion."""


@dataclass(frozen=True)
class Acquisition:
    """The attributes of an image that TID 4020 repeats. Those that are missing or malformed are empty."""

    view: CodeTriplet | None = None
    view_modifiers: tuple[CodeTriplet, ...] = ()
    dates_and_times: dict[str, str] = field(default_factory=dict)
    """By keyword."""
    spacing_mm: tuple[float, float] | None = None
    """Vertical and horizontal, in DICOM's order."""


@dataclass(frozen=True)
class SourceImage:
    """An image's UIDs, size and grey levels, without patient attributes."""

    study_uid: str
    series_uid: str
    class_uid: str
    instance_uid: str
    size: tuple[int, int]
    """Width and height."""
    pixel_aspect: tuple[int, int]
    orientation: tuple[str, ...]
    grey_levels: GreyLevels | None
    """None for an image that is stored in colour, or whose header is damaged."""
    acquisition: Acquisition = field(default_factory=Acquisition)
    is_free_of_text: bool = False
    """Whether its Burned In Annotation is NO."""

    def build_reference(self) -> Dataset:
        """Return a Referenced Image Sequence item for this image."""
        return build_dataset(ReferencedSOPClassUID=self.class_uid, ReferencedSOPInstanceUID=self.instance_uid)

    def build_header(self, patient: Patient) -> Dataset:
        """Return a minimal valid header with the `patient` attributes, as input for highdicom."""
        return build_dataset(
            StudyInstanceUID=self.study_uid,
            SeriesInstanceUID=self.series_uid,
            SOPClassUID=self.class_uid,
            SOPInstanceUID=self.instance_uid,
            Columns=self.size[0],
            Rows=self.size[1],
            SamplesPerPixel=1,
            **patient,
        )


class ResultImage(NamedTuple):
    """A view that a result can refer to, with the model that scored it."""

    view: ViewResult
    source: SourceImage
    model: ModelDescription


def build_dataset(**elements: object) -> Dataset:
    """Return a Dataset with `elements`, which are keyed by DICOM keyword."""
    dicom = Dataset()
    for keyword, value in elements.items():
        setattr(dicom, keyword, value)
    return dicom


def build_polyline(box: Sequence[float]) -> NDArray[np.float64]:
    """Return the corners of `box`, x0, y0, x1, y1, as a closed polyline of shape [5, 2]."""
    x0, y0, x1, y1 = box
    return np.array([(x0, y0), (x1, y0), (x1, y1), (x0, y1), (x0, y0)], float)


def read_source(path: Path) -> SourceImage:
    """Read the header of `path`. Raise an ImageError if a result cannot reference the file."""
    with wrap_decoder_errors():
        return describe_source(read_dicom_header(path))


def describe_source(header: Dataset) -> SourceImage:
    """Return the attributes of `header`. Raise an ImageError if a result cannot reference the image."""
    if get_sop_class(header) not in SOURCE_CLASSES:
        raise ImageError("it is not a DICOM image of a supported SOP class")
    keywords = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID")
    if missing := [keyword for keyword in keywords if not get_text(header, keyword)]:
        raise ImageError(f"its header has no {missing[0]}")
    study, series, instance = (get_text(header, keyword) for keyword in keywords)
    return SourceImage(
        study,
        series,
        str(get_sop_class(header)),
        instance,
        (header.get("Columns") or 0, header.get("Rows") or 0),
        _read_pixel_aspect(header),
        tuple(get_text(header, "PatientOrientation").split()),
        _read_grey_levels(header),
        _read_acquisition(header),
        get_text(header, "BurnedInAnnotation").upper() == "NO",
    )


def read_patient(path: Path) -> Patient:
    """Read the patient and study attributes of `path`. Missing or malformed values are empty."""
    with wrap_decoder_errors():
        header = read_dicom_header(path)
        values = {keyword: get_text(header, keyword) for keyword in _IDENTITY_KEYWORDS}
        values |= {keyword: _read_if_valid(header, keyword) for keyword in _DESCRIPTIVE_KEYWORDS}
        optional = {keyword: _read_if_valid(header, keyword) for keyword in _OPTIONAL_KEYWORDS}
        return values | {keyword: value for keyword, value in optional.items() if value}


def _read_acquisition(header: Dataset) -> Acquisition:
    views = list(header.get("ViewCodeSequence") or ())[:1]
    modifiers = [item for parent in (*views, header) for item in parent.get("ViewModifierCodeSequence") or ()]
    return Acquisition(
        next(iter(_read_codes(views)), None),
        _read_codes(modifiers),
        {keyword: value for keyword in _DATE_TIME_KEYWORDS if (value := _read_if_valid(header, keyword))},
        _read_spacing(header),
    )


def _read_codes(items: Sequence[Dataset]) -> tuple[CodeTriplet, ...]:
    codes = ([_read_if_valid(item, keyword) for keyword in _CODE_KEYWORDS] for item in items)
    triplets = ((value, scheme, meaning or value) for value, scheme, meaning in codes if value and scheme)
    return tuple(dict.fromkeys(triplets))


def _read_spacing(header: Dataset) -> tuple[float, float] | None:
    for keyword in ("ImagerPixelSpacing", "PixelSpacing"):
        with contextlib.suppress(ValueError):
            values = [float(value) for value in get_text(header, keyword).split()]
            if 1 <= len(values) <= 2 and all(0 < value < math.inf for value in values):
                return values[0], values[-1]
    return None


def _read_if_valid(header: Dataset, keyword: str) -> str:
    value, representation = get_text(header, keyword), dictionary_VR(keyword)
    with contextlib.suppress(ValueError):
        validate_value(representation, value, config.RAISE)
        {"DA": DA, "TM": TM}.get(representation, str)(value)
        if keyword != "PatientSex" or value in ("F", "M", "O"):
            return value
    return ""


def _read_pixel_aspect(header: Dataset) -> tuple[int, int]:
    for keyword in _SPACING_KEYWORDS:
        with contextlib.suppress(ValueError, ArithmeticError):
            height, width = map(float, get_text(header, keyword).split())
            if (ratio := Fraction(height / width).limit_denominator(1000)) > 0:
                return ratio.numerator, ratio.denominator
    return 1, 1


def _read_grey_levels(header: Dataset) -> GreyLevels | None:
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        if header.SamplesPerPixel != 1 or header.BitsStored > 16 or not header.Rows * header.Columns:
            return None
        value_count = 2**header.BitsStored
        min_value = -value_count // 2 if header.get("PixelRepresentation") else 0
        table = build_grey_level_lut(header)[np.arange(min_value, min_value + value_count)].astype("<u2")
        centre, width = (read_first_number(header, keyword) for keyword in ("WindowCenter", "WindowWidth"))
        is_linear = (
            not any(map(header.get, ("ModalityLUTSequence", "VOILUTSequence", "RescaleIntercept")))
            and (read_first_number(header, "RescaleSlope") or 1) == 1
            and get_text(header, "VOILUTFunction") in ("", "LINEAR")
        )
        if not (centre is not None and width and width >= 1):
            centre, width = min_value + value_count / 2, value_count
        window = (centre, width) if is_linear else None
        return GreyLevels(is_inverse(header), window, min_value, table.tobytes())
    return None
