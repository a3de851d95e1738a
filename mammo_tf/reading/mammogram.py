"""The decoded image type, its size and spacing limits, and shared error messages."""

import hashlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mammo_tf.errors import ImageError, InputError
from mammo_tf.reading.geometry import StorageGeometry

WHITE = 65535
PROGRAM_NAME = "mammo-tf"
"""The manufacturer name in mammo-tf's result files, by which the reader excludes them."""
RESULT_FILE_REASON = f"a result of {PROGRAM_NAME}"
MIN_SIDE = 16
MAX_SIDE = 16_384
MAX_PIXELS = 64_000_000
MAX_FILE_BYTES = 512 * 2**20
MIN_SPACING_MM = 0.01
MAX_SPACING_MM = 5.0
_DIGEST_SAMPLE_SIDE = 1024  # maximum number of rows and of columns that the digest samples
NOT_AN_IMAGE_ERROR = "not a DICOM, PNG, PGM, JPEG or TIFF image"
ARCHIVE_ERROR = "an archive, which is not read; unpack it"
BLANK_ERROR = "the image is blank"
COLOUR_ERROR = "the image is in colour; a mammogram is grey"
BURNED_IN_TEXT_WARNING = "the picture is withheld, because the header declares burned-in text"
SPACING_WARNING = "the stated pixel spacing implies an impossible breast, and was replaced by an estimate"
SIZE_RULE = f"an image has {MIN_SIDE} to {MAX_SIDE} pixels a side and at most {MAX_PIXELS:,} in all"
SPACING_RULE = f"pixel spacing is between {MIN_SPACING_MM} and {MAX_SPACING_MM:g} mm"
# The error message for each rejection reason of the content check.
CONTENT_ERRORS = {
    "turned": "the breast is turned by a quarter; its chest wall must be on the left or right",
    "crop": "the image looks like a crop, not a whole mammogram; crops need a model trained with --crops",
    "document": "the image looks like a form or other document, not a mammogram",
    "incomplete": "the lower part of the image is missing, as in a file that was only partly decoded",
    "too_dark": "most of the breast is black; the window misses the tissue",
    "other": "the image does not look like a mammogram of one breast",
    "whole": "the image is a whole mammogram, and this model was trained on lesion crops",
    "subtracted": "the image looks like a subtracted contrast-enhanced mammogram; use the low-energy image",
    "saturated": "most of the breast is saturated white; the window misses the tissue",
}


@dataclass(frozen=True)
class Mammogram:
    """Display pixels (windowed, with bright tissue) and the metadata that scoring needs."""

    pixels: NDArray[np.uint16]
    spacing_mm: float | None = None
    laterality: str = ""
    implant: bool = False
    """Whether the header states an implant."""
    burned_in_text: bool = False
    """Whether the header states that text, such as a name, is burned into the pixels."""
    upside_down: bool = False
    """Whether the header states that the image is stored upside down relative to its display."""
    pixel_aspect: float = 1.0
    """The height of a pixel divided by its width. `spacing_mm` is the larger of the two."""

    def __post_init__(self) -> None:
        if self.pixels.min() == self.pixels.max():
            raise ImageError(BLANK_ERROR)

    @property
    def geometry(self) -> StorageGeometry:
        """The mapping between `pixels` and the upright image with square pixels that is scored."""
        rows, columns = self.pixels.shape
        return StorageGeometry((rows, columns), self.upside_down, self.pixel_aspect)

    def normalize_pixels(self) -> NDArray[np.uint16]:
        """Return the upright uint16 image with square pixels that is sent to a model."""
        return self.geometry.normalize_pixels(self.pixels)

    def compute_digest(self) -> str:
        """Return a digest of `pixels` that is invariant to lossless format and bit depth."""
        step = max(self.pixels.shape) // _DIGEST_SAMPLE_SIDE + 1
        sample, is_present = self.pixels[::step, ::step].astype(np.intp), np.zeros(WHITE + 1, np.uint16)
        is_present[sample] = 1
        return hashlib.sha256(np.cumsum(is_present, dtype=np.uint16).take(sample).tobytes()).hexdigest()


def check_size(rows: int, columns: int) -> None:
    """Raise an ImageError if `rows` and `columns` are outside the size limits."""
    if min(rows, columns) < MIN_SIDE or max(rows, columns) > MAX_SIDE or rows * columns > MAX_PIXELS:
        raise ImageError(f"{SIZE_RULE}; this one has {rows}×{columns}")


def is_valid_spacing(spacing_mm: float) -> bool:
    """Return whether `spacing_mm` is within the limits."""
    return MIN_SPACING_MM <= spacing_mm <= MAX_SPACING_MM


def check_spacing(spacing_mm: float | None) -> None:
    """Raise an InputError if `spacing_mm` is set and outside the limits."""
    if spacing_mm and not is_valid_spacing(spacing_mm):
        raise InputError(f"The pixel spacing is {spacing_mm:g}, but {SPACING_RULE}.")
