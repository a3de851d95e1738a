"""The entry point for reading image files. The format is detected from the content, not the name."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pydicom
from numpy.typing import NDArray
from PIL import UnidentifiedImageError
from pydicom.misc import is_dicom

from mammo_tf.errors import ImageError, NonBreastImageError
from mammo_tf.files import AnyPath
from mammo_tf.reading.dicom import read_dicom
from mammo_tf.reading.functional_groups import flatten_functional_groups
from mammo_tf.reading.header import Header, parse_dicom_header
from mammo_tf.reading.mammogram import (
    ARCHIVE_ERROR,
    MAX_FILE_BYTES,
    NOT_AN_IMAGE_ERROR,
    RESULT_FILE_REASON,
    Mammogram,
)
from mammo_tf.reading.png_output import is_result_image
from mammo_tf.reading.raster import RASTER_FORMATS, open_raster, read_raster

# zip, gzip, bzip2, xz, zstd, 7-Zip, RAR and tar
_ARCHIVE_SIGNATURE = re.compile(
    rb"PK\x03\x04|\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!|.{257}ustar", re.DOTALL
)
_SIGNATURE_BYTES = 262
_ZIPPED_DOCUMENT_SUFFIXES = (".docx", ".pptx", ".odt", ".jar")


@contextmanager
def wrap_decoder_errors() -> Iterator[None]:
    """Convert any parser or decoder exception to an ImageError whose message has no header values."""
    try:
        # pydicom's warnings quote header values, which may be a name or a birth date.
        with warnings.catch_warnings(action="ignore"):
            yield
    except ImageError:
        raise
    except Exception as error:  # parsers and decoders raise nearly anything on a damaged file
        # Keep only the start of the message, as the rest may quote bytes of the header.
        cause = getattr(error, "strerror", None) or re.split(r"['\"\n]| - ", str(error))[0].rstrip(" b:")
        raise ImageError(f"cannot be read: {cause[:120] or type(error).__name__}") from error


def read_header(path: Path) -> Header:
    """Read the header of the file at `path`. A failure is returned in `Header.error`, not raised."""
    try:
        with wrap_decoder_errors():
            if not path.is_file():
                raise ImageError("the directory cannot be opened" if path.is_dir() else "no such file")
            header = _parse_header(path)
            if header.error is None and path.stat().st_size > MAX_FILE_BYTES:
                size_error = ImageError(f"the file is larger than {MAX_FILE_BYTES // 2**20} MiB")
                return replace(header, error=size_error)
            return header
    except ImageError as error:
        return Header(error=error)


def _parse_header(path: Path) -> Header:
    if not is_dicom(path):  # checked first, because a DICOM preamble may be a TIFF header
        try:
            with open_raster(path) as image:
                if is_result_image(image):
                    raise NonBreastImageError(f"set aside as {RESULT_FILE_REASON}")
                return Header(encoding=image.format or "", size=(image.height, image.width))
        except UnidentifiedImageError:
            with path.open("rb") as file:
                signature = file.read(_SIGNATURE_BYTES)
            if _ARCHIVE_SIGNATURE.match(signature) and path.suffix.lower() not in _ZIPPED_DOCUMENT_SUFFIXES:
                raise ImageError(ARCHIVE_ERROR) from None
            # Old DICOM files have no preamble, and start with group 2 or 8, in either byte order.
            if signature[:2] not in (b"\x02\0", b"\x08\0", b"\0\x08"):
                raise ImageError(NOT_AN_IMAGE_ERROR) from None
    return parse_dicom_header(read_dicom_header(path))


def read_dicom_header(path: Path) -> pydicom.Dataset:
    """Read all attributes of the DICOM file at `path` except its pixel data."""
    dicom = pydicom.dcmread(path, force=True, stop_before_pixels=True, defer_size="64 KB")
    return flatten_functional_groups(dicom)


def read_mammogram(path: AnyPath) -> Mammogram:
    """Read a DICOM, PNG, PGM, JPEG or TIFF file.

    Args:
        path: Path of the file. The format is detected from its content, not its name.

    Returns:
        The uint16 display pixels, with the pixel spacing and laterality from the header.

    Raises:
        ImageError: If the file is damaged, or its header does not describe a usable mammogram.

    Example:
        >>> mammogram = read_mammogram("scans/0001_LCC.dcm")
        >>> mammogram.pixels.shape, mammogram.spacing_mm
    """
    path = Path(path)
    header = read_header(path)
    if header.error is not None:
        raise header.error
    with wrap_decoder_errors():
        pixels = read_raster(path) if header.encoding in RASTER_FORMATS else read_dicom(path)
    return create_mammogram(pixels, header)


def create_mammogram(pixels: NDArray[np.uint16], header: Header) -> Mammogram:
    """Combine `pixels` with the metadata in `header`."""
    names = [field.name for field in fields(Mammogram) if field.name != "pixels"]
    return Mammogram(pixels, **{name: getattr(header, name) for name in names})
