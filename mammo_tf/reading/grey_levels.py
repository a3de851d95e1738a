"""Conversion of stored DICOM values to display pixels (PS3.3 C.11): modality LUT, VOI LUT, inversion."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.multival import MultiValue

from mammo_tf.reading.mammogram import WHITE

Levels = NDArray[np.float64]
_CHUNK_ROW_COUNT = 16


def read_numbers(header: Dataset, keyword: str) -> list[float]:
    """Return the values of the tag `keyword`. A comma is decimal, or a separator if there is also a point."""
    value = header.get(keyword)
    values = value if isinstance(value, MultiValue | list) else [value]
    texts = [str(part) for part in values if part is not None]
    parts = (part for text in texts for part in text.replace(",", " " if "." in text else ".").split())
    return list(map(float, parts))


def read_first_number(header: Dataset, keyword: str) -> float | None:
    """Return the first value of the numeric tag `keyword`, or None if it is empty."""
    return next(iter(read_numbers(header, keyword)), None)


def is_inverse(header: Dataset) -> bool:
    """Return whether high values are displayed dark. INVERSE with MONOCHROME1 is a single inversion."""
    is_monochrome1 = header.PhotometricInterpretation == "MONOCHROME1"
    return bool(is_monochrome1 or header.get("PresentationLUTShape") == "INVERSE")


def build_grey_level_lut(header: Dataset) -> NDArray[np.uint16]:
    """Build the lookup table from each 16-bit stored value to its displayed grey level."""
    stored = _enumerate_stored_values(header)
    levels = _apply_voi_lut(_apply_modality_lut(stored, header), header)
    if is_inverse(header):
        levels = 1 - levels
    levels[_is_padding(stored, header)] = 0
    return np.asarray(np.rint(np.clip(levels, 0, 1) * WHITE), np.uint16)


def to_viewer_pixels(stored_values: NDArray[Any], header: Dataset) -> NDArray[np.uint16]:
    """Map `stored_values` to 16-bit grey levels, with one lookup table for all steps."""
    table = build_grey_level_lut(header)
    pixels = np.empty(stored_values.shape, np.uint16)
    # NumPy widens indices to 8 bytes, so chunks of a few rows keep them in the CPU cache.
    for top in range(0, len(stored_values), _CHUNK_ROW_COUNT):
        rows = slice(top, top + _CHUNK_ROW_COUNT)
        table.take(stored_values[rows].astype(np.uint16, copy=False), out=pixels[rows], mode="wrap")
    return pixels


def _enumerate_stored_values(header: Dataset) -> Levels:
    value_count = 2 ** int(header.BitsStored)
    values = np.arange(2**16) % value_count
    if header.get("PixelRepresentation"):
        values = np.where(values >= value_count // 2, values - value_count, values)
    return np.asarray(values, np.float64)


def _apply_modality_lut(stored: Levels, header: Dataset) -> Levels:
    if item := _find_first_lut(header, "ModalityLUTSequence"):
        return _apply_lut(stored, item, header)
    slope = read_first_number(header, "RescaleSlope") or 1.0
    return stored * slope + (read_first_number(header, "RescaleIntercept") or 0.0)


def _apply_voi_lut(values: Levels, header: Dataset) -> Levels:
    """Map `values` to [0, 1] with the first VOI LUT, or else with the first window."""
    if item := _find_first_lut(header, "VOILUTSequence"):
        levels = _apply_lut(values, item, header)
        # Some writers fill the table with more bits than its descriptor states.
        return levels / float(2 ** max(item.LUTDescriptor[2], int(levels.max()).bit_length()) - 1)
    centre, width = read_first_number(header, "WindowCenter"), read_first_number(header, "WindowWidth")
    if centre is None or width is None or width <= 0:
        return (values - float(values.min())) / float(np.ptp(values))
    match header.get("VOILUTFunction"):
        case "SIGMOID":
            return 0.5 + 0.5 * np.tanh(2 * (values - centre) / width)
        case "LINEAR_EXACT":
            return (values - centre) / width + 0.5
        case _:
            return (values - (centre - 0.5)) / max(width - 1, 1e-9) + 0.5


def _find_first_lut(header: Dataset, keyword: str) -> Dataset | None:
    # The descriptor is tested first, because pydicom needs it to resolve the VR of the data.
    items = header.get(keyword) or ()
    return next((item for item in items if item.get("LUTDescriptor") and item.get("LUTData")), None)


def _apply_lut(values: Levels, item: Dataset, header: Dataset) -> Levels:
    entry_count, first_mapped, _ = item.LUTDescriptor
    entry_count = entry_count % 2**16 or 2**16
    table = item.LUTData
    if isinstance(table, bytes):
        byte_order = "<" if header.file_meta.TransferSyntaxUID.is_little_endian else ">"
        table = np.frombuffer(table, f"{byte_order}u{2 if len(table) >= 2 * entry_count else 1}")
    indices = np.clip(np.rint(values) - first_mapped, 0, entry_count - 1).astype(np.intp)
    return np.asarray(np.take(table, indices), np.float64)


def _is_padding(stored: Levels, header: Dataset) -> NDArray[np.bool_]:
    value = read_first_number(header, "PixelPaddingValue")
    if value is None:
        return np.zeros(stored.shape, bool)
    limit = read_first_number(header, "PixelPaddingRangeLimit")
    low, high = sorted((value, value if limit is None else limit))
    return (stored >= low) & (stored <= high)
