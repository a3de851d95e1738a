"""Header rules that exclude DICOM files other than usable 2-D mammograms. A missing tag excludes nothing.

docs/formats.md lists these rules.
"""

import re
from collections.abc import Callable

from pydicom import Dataset, uid
from pydicom.multival import MultiValue

from mammo_tf.errors import ExcludedImageError, NonBreastImageError
from mammo_tf.reading.grey_levels import read_first_number
from mammo_tf.reading.mammogram import PROGRAM_NAME, RESULT_FILE_REASON

_X_RAY_MODALITIES = {"MG", "DX", "CR", "DR", "RG", "OT", "SC"}
_RAW_CLASSES = {uid.DigitalMammographyXRayImageStorageForProcessing, uid.DigitalXRayImageStorageForProcessing}
_TOMOSYNTHESIS_CLASSES = {
    uid.BreastTomosynthesisImageStorage,
    uid.BreastProjectionXRayImageStorageForPresentation,
    uid.BreastProjectionXRayImageStorageForProcessing,
}
# PS3.16 CID 4014 and 4015, each as its SNOMED CT code and its older SRT code.
_SPECIMEN_CODES = {"127457009", "G-8310"}
_MAGNIFIED_OR_SPOT_CODES = {"399163009", "R-102D6", "399055006", "R-102D7"}
# M and S stand for magnified and spot in view names such as LMCC.
_MAGNIFIED_OR_SPOT_PATTERN = r"(?<![A-Z])(SPOT|MAG|MAGNIF[A-Z]*|[LR] ?(M|S|SM|MS)(CC|MLO|ML|LM))(?![A-Z])"
_SYNTHESIZED_2D_PATTERN = "GENERATED_2D|TOMO_2D|INSIGHT_2D"
_HOLOGIC_TOMOSYNTHESIS_CREATOR = 0x7E010010
_MAX_MAGNIFICATION = 1.3  # contact views reach about 1.1, magnified ones start at 1.4


def get_text(header: Dataset, *keywords: str) -> str:
    """Join the values of the tags `keywords` with spaces, omitting missing tags."""
    values = [header.get(keyword) for keyword in keywords]
    parts = [part for value in values for part in (value if isinstance(value, MultiValue) else [value])]
    return " ".join(str(part).strip() for part in parts if part is not None).strip()


def _has_match(header: Dataset, pattern: str, *keywords: str) -> bool:
    return re.search(pattern, get_text(header, *keywords), re.IGNORECASE) is not None


def get_view_codes(header: Dataset) -> set[str]:
    """Return the code values of the view and its modifiers."""
    views = list(header.get("ViewCodeSequence") or ())
    modifiers = [item for parent in (header, *views) for item in parent.get("ViewModifierCodeSequence") or ()]
    return {get_text(item, "CodeValue") for item in views + modifiers}


def get_sop_class(header: Dataset) -> uid.UID:
    """Return the SOP Class UID of `header`, or else of its file meta information."""
    return uid.UID(get_text(header, "SOPClassUID") or get_text(header.file_meta, "MediaStorageSOPClassUID"))


def _is_non_image(header: Dataset) -> bool:
    class_uid = get_sop_class(header)
    return bool(class_uid) and "Rows" not in header and "Image Storage" not in class_uid.name


def is_secondary_capture(header: Dataset) -> bool:
    """Return whether the SOP class is one of the secondary captures."""
    return "Secondary Capture" in get_sop_class(header).name


def _is_tomosynthesis(header: Dataset) -> bool:
    if (read_first_number(header, "NumberOfFrames") or 1) > 1:
        return True
    if _has_match(header, _SYNTHESIZED_2D_PATTERN, "ImageType", "FrameType"):
        return False
    # Hologic keeps the slices in a private tag of a secondary capture, whose pixels are only a preview.
    has_private_slices = is_secondary_capture(header) and _HOLOGIC_TOMOSYNTHESIS_CREATOR in header
    return (
        has_private_slices
        or get_sop_class(header) in _TOMOSYNTHESIS_CLASSES
        or _has_match(header, "TOMO|VOLUME", "ImageType")
        or _has_match(header, r"TOMO\w*[ _](RECON|PROJ|SLICE)", "SeriesDescription")
    )


def _is_screen_save(header: Dataset) -> bool:
    """Return whether `header` describes a screen save with annotations.

    Conversion Type WSD alone is not sufficient, as CBIS-DDSM's unannotated images have it too.
    """
    has_text = _has_match(header, "YES", "BurnedInAnnotation")
    is_annotated = has_text and _has_match(header, "WSD|DV", "ConversionType")
    pattern = r"SCREEN[ _-]?(SAVE|SHOT|CAP)|KEY[ _]IMAGE|ANNOTAT|\bCAD\b"
    is_described = _has_match(header, pattern, "ImageType", "SeriesDescription")
    return is_secondary_capture(header) and (is_annotated or is_described)


def _is_report_sheet(header: Dataset) -> bool:
    """Return whether `header` is a secondary capture without a view that is described as a report."""
    if not is_secondary_capture(header) or get_text(header, "ViewPosition") or get_view_codes(header):
        return False
    return _has_match(header, r"REPORT|SUMMARY|SCORE ?CARD|\bDOSE\b", "SeriesDescription", "ImageType")


_Rules = dict[str, Callable[[Dataset], bool]]
_NON_BREAST_RULES: _Rules = {
    RESULT_FILE_REASON: lambda h: get_text(h, "Manufacturer") == PROGRAM_NAME,
    "a DICOM index, report or other non-image": _is_non_image,
    "a scanned document or drawing": lambda h: get_text(h, "ConversionType").upper() in ("SD", "DRW"),
    "a report sheet": _is_report_sheet,
    "another modality": lambda h: get_text(h, "Modality").upper() not in {"", *_X_RAY_MODALITIES},
    "another body part": lambda h: (
        get_text(h, "Modality") != "MG" and not _has_match(h, "^$|BREAST|MAMM", "BodyPartExamined")
    ),
    "a quality control image": lambda h: _has_match(h, "YES", "QualityControlImage", "QualityControlSubject"),
    "a specimen": lambda h: (
        bool(get_view_codes(h) & _SPECIMEN_CODES)
        or _has_match(h, "SPECIMEN", "ViewPosition", "ImageType", "SeriesDescription")
    ),
}
_UNUSABLE_VIEW_RULES: _Rules = {
    "raw pixels (FOR PROCESSING)": lambda h: (
        get_sop_class(h) in _RAW_CLASSES or _has_match(h, "PROCESSING", "PresentationIntentType")
    ),
    "tomosynthesis or several frames": _is_tomosynthesis,
    "an annotated screen save": _is_screen_save,
    "a biopsy view": lambda h: _has_match(
        h, "STEREO|(PRE|POST)FIRE|BIOPSY|POSTMARKER", "ImageType", "SeriesDescription"
    ),
    "a magnified or spot view": lambda h: (
        bool(get_view_codes(h) & _MAGNIFIED_OR_SPOT_CODES)
        or (read_first_number(h, "EstimatedRadiographicMagnificationFactor") or 1) > _MAX_MAGNIFICATION
        or _has_match(h, _MAGNIFIED_OR_SPOT_PATTERN, "SeriesDescription", "PaddleDescription", "ViewPosition")
    ),
    "a high-energy or recombined contrast image": lambda h: _has_match(
        h, "HIGH_ENERGY|SUBTRACTION|ADDITION|RECOMBINED", "ImageType"
    ),
}


def find_exclusion_error(header: Dataset) -> ExcludedImageError | None:
    """Return the error of the first exclusion rule that matches `header`, or None."""
    for reason, predicate in (_NON_BREAST_RULES | _UNUSABLE_VIEW_RULES).items():
        if predicate(header):
            error_type = NonBreastImageError if reason in _NON_BREAST_RULES else ExcludedImageError
            return error_type(f"set aside as {reason}")
    return None
