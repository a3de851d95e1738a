"""Reading of in-memory images: arrays, pydicom data sets and Mammograms."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from mammo_tf.errors import ImageError
from mammo_tf.reading.dicom import decode_dicom
from mammo_tf.reading.functional_groups import flatten_functional_groups
from mammo_tf.reading.header import parse_dicom_header
from mammo_tf.reading.mammogram import WHITE, Mammogram, check_size
from mammo_tf.reading.raster import to_uint16
from mammo_tf.reading.reader import create_mammogram, wrap_decoder_errors

InMemoryImage = Mammogram | Dataset | NDArray[Any]
IN_MEMORY_TYPES = (Mammogram, Dataset, np.ndarray)


def read_in_memory_image(image: InMemoryImage) -> Mammogram | ImageError:
    """Convert `image` as if it were read from a file, without modifying it. An ImageError is returned."""
    try:
        with wrap_decoder_errors():
            if isinstance(image, Mammogram):
                return replace(image, pixels=_convert_array(image.pixels))
            return _convert_dataset(image) if isinstance(image, Dataset) else Mammogram(_convert_array(image))
    except ImageError as error:
        return error


def _convert_dataset(original: Dataset) -> Mammogram:
    dicom = flatten_functional_groups(copy.deepcopy(original))
    dicom.ensure_file_meta()
    if (header := parse_dicom_header(dicom)).error is not None:
        raise header.error
    if "PixelData" not in dicom:
        raise ImageError("the data set has no pixels; read it without stop_before_pixels")
    return create_mammogram(decode_dicom(dicom), header)


def _convert_array(values: NDArray[Any]) -> NDArray[np.uint16]:
    if not (values.ndim == 2 or (values.ndim == 3 and values.shape[2] <= 4)):
        raise ImageError(
            f"an array must have shape [rows, columns], got {list(values.shape)}; pass several as a list"
        )
    check_size(*values.shape[:2])
    if values.dtype.kind == "f":
        if not 0 <= values.min() <= values.max() <= 1:
            raise ImageError(
                f"float pixels must be from 0 to 1, got {values.min():g} to {values.max():g}; scale them"
            )
        values = np.rint(values.astype(np.float32) * WHITE).astype(np.uint16)
    return values if values.dtype == np.uint16 and values.ndim == 2 else to_uint16(values)
