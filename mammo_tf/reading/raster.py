"""Decoding of raster files: PNG, PGM, JPEG and TIFF."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mammo_tf.errors import ImageError
from mammo_tf.reading.mammogram import COLOUR_ERROR, SIZE_RULE, WHITE, check_size

# libpng warns about files that it reads correctly, such as interlaced ones.
logging.getLogger("imagecodecs").setLevel(logging.ERROR)

RASTER_FORMATS = ("PNG", "PPM", "JPEG", "TIFF")
TRUNCATED_ERROR = "the compressed pixels are truncated"
_TIFF_PHOTOMETRIC = 262
_WHITE_IS_ZERO = 0


@contextmanager
def open_raster(path: Path) -> Iterator[Image.Image]:
    """Open the raster file at `path` and validate its header, without decoding pixels."""
    try:
        with Image.open(path, formats=RASTER_FORMATS) as image:
            check_size(image.height, image.width)
            if getattr(image, "n_frames", 1) > 1:
                raise ImageError("the file holds several frames, not one 2-D image")
            yield image
    except Image.DecompressionBombError as error:
        raise ImageError(SIZE_RULE) from error


def read_raster(path: Path) -> NDArray[np.uint16]:
    """Read the raster file at `path` as 16-bit grey levels."""
    with open_raster(path) as image:
        return to_uint16(_decode_raster(image, path))


def to_uint16(values: NDArray[Any]) -> NDArray[np.uint16]:
    """Convert integer `values` to single-channel uint16, scaling uint8 to the full range."""
    if values.dtype.kind not in "ui":
        raise ImageError(f"pixels must be integers, got {values.dtype}")
    if values.min() < 0 or values.max() > WHITE:
        raise ImageError(f"pixels must be from 0 to {WHITE}, got {values.min()} to {values.max()}")
    scale = 257 if values.dtype == np.uint8 else 1
    return extract_grey_channel(values).astype(np.uint16) * np.uint16(scale)


def _decode_raster(image: Image.Image, path: Path) -> NDArray[Any]:
    if image.format == "PNG":  # Pillow would reduce 16-bit RGB to 8 bits
        return np.asarray(imagecodecs.png_decode(path.read_bytes()))
    values = np.asarray(image.convert("RGB") if image.mode in ("P", "CMYK") else image)
    if image.format == "JPEG":
        check_jpeg_complete(values)
    # Pillow inverts white-is-zero TIFFs at 8 bits only.
    photometric = getattr(image, "tag_v2", {}).get(_TIFF_PHOTOMETRIC)
    return ~values if photometric == _WHITE_IS_ZERO and values.itemsize == 2 else values


def check_jpeg_complete(values: NDArray[Any]) -> None:
    """Raise an ImageError if `values` end in mid-grey, with which libjpeg fills a truncated image."""
    fill = int(values[-1].max())
    is_middle_grey = fill >= 128 and fill.bit_count() == 1
    if is_middle_grey and values[-1].min() == fill and np.mean(values[0] == fill) < 0.1:
        raise ImageError(TRUNCATED_ERROR)


def extract_grey_channel(values: NDArray[Any]) -> NDArray[Any]:
    """Return the grey channel of `values`, which may have RGB or alpha channels. Colour is an ImageError."""
    if values.ndim == 2:
        return values
    if values.shape[2] >= 3 and (values[..., 1:3] != values[..., :1]).any():
        raise ImageError(COLOUR_ERROR)
    return values[..., 0]
