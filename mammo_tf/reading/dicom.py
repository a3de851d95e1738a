"""DICOM pixel decoding: pydicom parses the file, and imagecodecs decodes the JPEG family and RLE."""

import contextlib
import functools
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.encaps import generate_frames
from pydicom.pixels.utils import pixel_array

from mammo_tf.errors import ImageError
from mammo_tf.reading.functional_groups import flatten_functional_groups
from mammo_tf.reading.grey_levels import to_viewer_pixels
from mammo_tf.reading.raster import TRUNCATED_ERROR, check_jpeg_complete, extract_grey_channel

_DECODERS: dict[str, Callable[[bytes], NDArray[Any]]] = {
    **dict.fromkeys(uid.JPEGTransferSyntaxes, imagecodecs.jpeg8_decode),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, imagecodecs.jpegls_decode),
    # JPEG 2000 is the slowest codec, and a second thread nearly halves the latency of a single file.
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, functools.partial(imagecodecs.jpeg2k_decode, numthreads=2)),
}
TRANSFER_SYNTAXES = (*uid.UncompressedTransferSyntaxes, uid.RLELossless, *_DECODERS)
_END_OF_STREAM = b"\xff\xd9"
_JPEG_2000_START = b"\xff\x4f\xff\x51"
_OVERLAY_GROUPS, _OVERLAY_BIT_POSITION = range(0x6000, 0x6020, 2), 0x0102  # PS3.5 8.1.2
_JPEG_FRAME_MARKERS = (0xC0, 0xC1, 0xC2, 0xC3, 0xF7)


def read_dicom(path: Path) -> NDArray[np.uint16]:
    """Read the DICOM file at `path` and return its display pixels."""
    return decode_dicom(flatten_functional_groups(pydicom.dcmread(path, force=True)))


def decode_dicom(dicom: Dataset) -> NDArray[np.uint16]:
    """Decode the display pixels of `dicom`. May modify its header."""
    if "PixelData" not in dicom:
        raise ImageError("the DICOM file is truncated before its pixel data")
    is_big_endian = dicom.original_encoding[1] is False
    default_syntax = uid.ExplicitVRBigEndian if is_big_endian else uid.ImplicitVRLittleEndian
    dicom.file_meta.setdefault("TransferSyntaxUID", default_syntax)
    return to_viewer_pixels(extract_grey_channel(_decode_stored_values(dicom)), dicom)


def _decode_stored_values(dicom: Dataset) -> NDArray[Any]:
    syntax = dicom.file_meta.TransferSyntaxUID
    if syntax == uid.RLELossless and (dicom.SamplesPerPixel, dicom.BitsAllocated) == (1, 16):
        return _decode_rle(dicom)
    if syntax not in _DECODERS:
        # The grey level LUT ignores unused bits, so the values need not be copied.
        return pixel_array(dicom, view_only=True, correct_unused_bits=False)
    stream = _get_first_frame(dicom)
    # Decoders silently pad a truncated stream.
    if _END_OF_STREAM not in stream.rstrip(b"\0")[-16:]:
        raise ImageError(TRUNCATED_ERROR)
    # They also allocate the size that the stream declares, regardless of the DICOM header.
    rows, columns = _read_stream_size(stream)
    if (rows, columns) != (dicom.Rows, dicom.Columns):
        raise ImageError(f"the header says {dicom.Rows}×{dicom.Columns}, but the pixels are {rows}×{columns}")
    values = _DECODERS[syntax](stream)
    if values.ndim == 3:
        values = _extract_luminance(values, dicom)
    if syntax in uid.JPEGTransferSyntaxes:
        check_jpeg_complete(values)
    if not dicom.get("PixelRepresentation"):
        dicom.BitsStored = _count_image_bits(values, dicom)
    return values


def _count_image_bits(values: NDArray[Any], dicom: Dataset) -> int:
    """Return Bits Stored, extended by the adjacent bits that a compressed stream uses for the image.

    A bit that is declared as an overlay, or that lies above an unused bit, is not counted.
    """
    bit_count = int(dicom.BitsStored)
    if values.max() < 2**bit_count:
        return bit_count
    used_bits = int(np.bitwise_or.reduce(values, axis=None))
    positions = (dicom.get((group, _OVERLAY_BIT_POSITION)) for group in _OVERLAY_GROUPS)
    overlay_bits = {element.value for element in positions if element is not None}
    while used_bits >> bit_count & 1 and bit_count not in overlay_bits:
        bit_count += 1
    return bit_count


def _extract_luminance(values: NDArray[Any], dicom: Dataset) -> NDArray[Any]:
    """Reduce three channels to one. Some decoders return YBR_FULL, in which grey has neutral chroma."""
    if values.shape[:2] != (dicom.Rows, dicom.Columns):
        values = np.moveaxis(values, 0, -1)
    neutral, chroma = 2 ** (dicom.BitsStored - 1), values[..., 1:]
    tolerance = neutral // 64  # for lossy compression
    is_neutral = neutral - tolerance <= chroma.min() and chroma.max() <= neutral + tolerance
    if dicom.PhotometricInterpretation.startswith("YBR") and is_neutral:
        return values[..., 0]
    return extract_grey_channel(values)


def _get_first_frame(dicom: Dataset) -> bytes:
    return next(generate_frames(dicom.PixelData, number_of_frames=1))


def _decode_rle(dicom: Dataset) -> NDArray[Any]:
    """Decode RLE pixel data, falling back to pydicom's slower decoder for padded or damaged segments."""
    stream = _get_first_frame(dicom)
    with contextlib.suppress(RuntimeError, ValueError):
        values = imagecodecs.dicomrle_decode(stream, dtype="<u2", out=2 * dicom.Rows * dicom.Columns)
        return np.frombuffer(values, "<u2").reshape(dicom.Rows, dicom.Columns)
    return dicom.pixel_array


def _read_stream_size(stream: bytes) -> tuple[int, int]:
    if not stream.startswith(b"\xff\xd8"):
        right, bottom, left, top = struct.unpack_from(">4I", stream, stream.index(_JPEG_2000_START) + 8)
        return bottom - top, right - left
    position = 2
    while (marker := stream[position + 1]) not in _JPEG_FRAME_MARKERS:
        position += 1 if marker == 0xFF else 2 + int.from_bytes(stream[position + 2 : position + 4])
    rows, columns = struct.unpack_from(">2H", stream, position + 5)
    return rows, columns
