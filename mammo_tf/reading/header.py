"""Image metadata, parsed without decoding pixels. Names and birth dates are kept only as digests."""

import contextlib
import re
from dataclasses import dataclass, field

from pydicom import Dataset

from mammo_tf.errors import ImageError
from mammo_tf.reading.exclusion_rules import (
    find_exclusion_error,
    get_sop_class,
    get_text,
    get_view_codes,
    is_secondary_capture,
)
from mammo_tf.reading.geometry import StorageGeometry
from mammo_tf.reading.grey_levels import read_numbers
from mammo_tf.reading.mammogram import COLOUR_ERROR, NOT_AN_IMAGE_ERROR, check_size, is_valid_spacing
from mammo_tf.reading.patient_identity import PatientIdentity

_SCANNER_KEYWORDS = ("Manufacturer", "ManufacturerModelName", "DeviceSerialNumber")
BOTH_SIDES = "B"
"""The laterality of a cleavage view."""
# PS3.16 CID 4014, each view with its SNOMED CT code and its older SRT code.
VIEW_CODES = {
    "CC": {"399162004", "R-10242"},
    "MLO": {"399368009", "R-10226"},
    "ML": {"399260004", "R-10224"},
    "LM": {"399352003", "R-10228"},
    "LMO": {"399099002", "R-10230"},
    "XCCL": {"399192008", "R-1024A"},
    "XCCM": {"399101009", "R-1024B"},
    "FB": {"399196006", "R-10244"},
    "SIO": {"399188001", "R-102D0"},
    "ISO": {"441555000", "R-40AAA"},
}
_CLEAVAGE_CODES = {"399161006", "R-102D2"}
# The side that Patient Orientation implies. The column direction of an oblique view gives it in any rotation.
_OBLIQUE_SIDES = {frozenset("FR"): "L", frozenset("HL"): "L", frozenset("FL"): "R", frozenset("HR"): "R"}
_CRANIOCAUDAL_SIDES: dict[tuple[str, ...], str] = {("A", "R"): "L", ("P", "L"): "R"}
_SQUARE_TOLERANCE, _MAX_PIXEL_ASPECT = 0.01, 8


@dataclass(frozen=True)
class Header:
    """The metadata of an image file. `error` is set if the file is unusable."""

    patient_id: str = ""
    accession: str = ""
    study_date: str = ""
    study_uid: str = ""
    series_uid: str = ""
    instance_uid: str = ""
    laterality: str = ""
    view: str = ""
    manufacturer: str = ""
    scanner: str = ""
    site: str = ""
    age: str = ""
    """In years, as Patient's Age states it. It is never derived from the birth date."""
    encoding: str = ""
    spacing_mm: float | None = None
    size: tuple[int, int] = (0, 0)
    implant: bool = False
    burned_in_text: bool = False
    upside_down: bool = False
    error: ImageError | None = None
    patient: PatientIdentity = field(default_factory=PatientIdentity, repr=False)
    orientation: tuple[str, ...] = ()
    """Patient Orientation: the directions of the rows and of the columns."""
    pixel_aspect: float = 1.0
    """The height of a pixel divided by its width. `spacing_mm` is the larger of the two."""
    is_capture: bool = False
    """Whether its SOP class is a secondary capture."""

    @property
    def geometry(self) -> StorageGeometry:
        """The mapping between the stored image and the one that is scored."""
        return StorageGeometry(self.size, self.upside_down, self.pixel_aspect)


def _read_positive_numbers(dicom: Dataset, keyword: str) -> list[float]:
    """Return the values of `keyword`, or [] if any is malformed or not positive."""
    with contextlib.suppress(ValueError):
        numbers = read_numbers(dicom, keyword)
        return numbers if all(number > 0 for number in numbers) else []
    return []


def _read_spacings(dicom: Dataset) -> list[float]:
    """Return the row and column spacing in the breast, in mm, or [] if unknown.

    By PS3.3 10.7.1.1, a PixelSpacing equal to ImagerPixelSpacing is not corrected for magnification.
    """
    calibrated, imager, scanned = (
        _read_positive_numbers(dicom, keyword)[:2]
        for keyword in ("PixelSpacing", "ImagerPixelSpacing", "NominalScannedPixelSpacing")
    )
    magnification = max([1, *_read_positive_numbers(dicom, "EstimatedRadiographicMagnificationFactor")[:1]])
    corrected = [value / magnification for value in imager]
    candidates = ([] if calibrated == imager else calibrated, corrected, scanned)
    return next((values for values in candidates if values and all(map(is_valid_spacing, values))), [])


def _read_pixel_aspect(dicom: Dataset, spacings: list[float]) -> float:
    sides = spacings if len(spacings) == 2 else _read_positive_numbers(dicom, "PixelAspectRatio")
    aspect = sides[0] / sides[1] if len(sides) == 2 else 1.0
    return aspect if 1 + _SQUARE_TOLERANCE < max(aspect, 1 / aspect) <= _MAX_PIXEL_ASPECT else 1.0


def _read_side(dicom: Dataset, view: str, orientation: tuple[str, ...]) -> str:
    """Return the stated laterality, or else the one that `orientation` implies for `view`, or ""."""
    keywords = ("ImageLaterality", "FrameLaterality", "Laterality")
    tag_values = (get_text(dicom, keyword).upper() for keyword in keywords)
    implied_side = ""
    if len(orientation) == 2 and view in ("MLO", "LMO", ""):
        implied_side = _OBLIQUE_SIDES.get(frozenset(orientation[1]), "")
    if len(orientation) == 2 and view in ("CC", "XCCL", "XCCM", ""):
        implied_side = implied_side or _CRANIOCAUDAL_SIDES.get(orientation, "")
    return next((side for side in tag_values if side in ("L", "R", BOTH_SIDES)), implied_side)


def parse_dicom_header(dicom: Dataset) -> Header:
    """Build a Header from the attributes of `dicom`."""
    codes = get_view_codes(dicom)
    coded_view = next((name for name, known_codes in VIEW_CODES.items() if known_codes & codes), "")
    view = get_text(dicom, "ViewPosition").upper() or coded_view
    is_cleavage = view == "CV" or bool(codes & _CLEAVAGE_CODES)
    orientation = tuple(get_text(dicom, "PatientOrientation").upper().split())
    side, spacings = _read_side(dicom, view, orientation), _read_spacings(dicom)
    return Header(
        patient_id=get_text(dicom, "PatientID"),
        accession=get_text(dicom, "AccessionNumber"),
        study_date=get_text(dicom, "StudyDate"),
        study_uid=get_text(dicom, "StudyInstanceUID"),
        series_uid=get_text(dicom, "SeriesInstanceUID"),
        instance_uid=get_text(dicom, "SOPInstanceUID"),
        laterality=BOTH_SIDES if is_cleavage else side,
        view=view,
        manufacturer=get_text(dicom, "Manufacturer"),
        scanner=" ".join(get_text(dicom, keyword) for keyword in _SCANNER_KEYWORDS).strip(),
        site=get_text(dicom, "InstitutionName"),
        age=match[1] if (match := re.fullmatch(r"0*(\d+)Y", get_text(dicom, "PatientAge").upper())) else "",
        encoding=getattr(dicom.file_meta.get("TransferSyntaxUID"), "name", "Implicit VR Little Endian"),
        spacing_mm=max(spacings, default=None),
        size=(dicom.get("Rows") or 0, dicom.get("Columns") or 0),
        implant=get_text(dicom, "BreastImplantPresent").upper() == "YES",
        burned_in_text=get_text(dicom, "BurnedInAnnotation").upper() == "YES",
        # The head and the axilla are displayed at the top, so the column direction must not point to them.
        upside_down=len(orientation) == 2 and ("H" in orientation[1] or orientation[1] == side),
        error=_find_header_error(dicom),
        patient=PatientIdentity.from_dicom(dicom),
        orientation=orientation,
        pixel_aspect=_read_pixel_aspect(dicom, spacings),
        is_capture=is_secondary_capture(dicom),
    )


def _find_header_error(dicom: Dataset) -> ImageError | None:
    if not get_sop_class(dicom) and "Rows" not in dicom:
        return ImageError(NOT_AN_IMAGE_ERROR)
    if exclusion := find_exclusion_error(dicom):
        return exclusion
    if not dicom.get("Rows") or not dicom.get("Columns"):
        return ImageError("the DICOM header is truncated")
    if dicom.get("PhotometricInterpretation") == "PALETTE COLOR":
        return ImageError(COLOUR_ERROR)
    if (dicom.get("BitsStored") or 0) > 16:
        return ImageError(f"Bits Stored must be at most 16 bits, got {dicom.BitsStored}")
    try:
        check_size(dicom.Rows, dicom.Columns)
    except ImageError as error:
        return error
    return None
