"""Typical DICOM preprocessing without mammo-tf: window, largest bright region, crop, resize."""

import multiprocessing

import numpy as np
from harness import CORE_COUNT, SIZE, compute_block_means, dispatch_job, list_dicom_files, time_function

_THRESHOLD, _REDUCTION = 0.02, 8


def _orient_chest_wall_left(view):
    heights = (view > _THRESHOLD).sum(axis=0)
    return view if heights[: len(heights) // 2].sum() > heights[len(heights) // 2 :].sum() else view[:, ::-1]


def read_with_skimage(path, size=SIZE):
    import pydicom
    from pydicom.pixels import apply_voi_lut
    from skimage import measure, transform

    dicom = pydicom.dcmread(path)
    grey = apply_voi_lut(dicom.pixel_array, dicom).astype(np.float32) / 4095
    regions = measure.regionprops(measure.label(grey[::_REDUCTION, ::_REDUCTION] > _THRESHOLD))
    top, left, bottom, right = (_REDUCTION * side for side in max(regions, key=lambda r: r.area).bbox)
    return _orient_chest_wall_left(transform.resize(grey[top:bottom, left:right], size, anti_aliasing=True))


def read_with_opencv(path, size=SIZE):
    import cv2
    import dicomsdl

    cv2.setNumThreads(1)
    dicom = dicomsdl.open(str(path))
    pixels = dicom.pixelData(storedvalue=True)
    window_min, window_width = dicom.WindowCenter - dicom.WindowWidth / 2, dicom.WindowWidth
    foreground = pixels[::_REDUCTION, ::_REDUCTION] > window_min + _THRESHOLD * window_width
    regions = cv2.connectedComponentsWithStats(foreground.astype(np.uint8))[2][1:]
    left, top, width, height = _REDUCTION * regions[regions[:, 4].argmax(), :4]
    view = cv2.resize(
        pixels[top : top + height, left : left + width], size[::-1], interpolation=cv2.INTER_AREA
    )
    return _orient_chest_wall_left(np.clip((view - window_min) / window_width, 0, 1))


def _time_in_pool(function, directory):
    paths = list_dicom_files(directory) * 2
    with multiprocessing.Pool(CORE_COUNT) as pool:
        seconds, views = time_function(lambda: pool.map(function, paths, 1))
    return seconds / len(paths), compute_block_means(views)


def run_pydicom_skimage(directory):
    return _time_in_pool(read_with_skimage, directory)


def run_dicomsdl_opencv(directory):
    return _time_in_pool(read_with_opencv, directory)


def run_tensorflow_io(directory):
    import tensorflow as tf
    import tensorflow_io as tfio

    def load_view(path):
        pixels = tfio.image.decode_dicom_image(tf.io.read_file(path), on_error="strict")[0, ..., 0]
        downscaled = tf.cast(pixels[None, ::_REDUCTION, ::_REDUCTION, None], tf.float32)
        # An opening drops the burned-in letters, as there is no op for the largest region.
        opened = tf.nn.max_pool2d(-tf.nn.max_pool2d(-downscaled, 5, 1, "SAME"), 5, 1, "SAME")[0, ..., 0]
        foreground = tf.where(opened > _THRESHOLD * 4095) * _REDUCTION
        start, end = tf.reduce_min(foreground, 0), tf.reduce_max(foreground, 0)
        return (
            tf.image.resize(pixels[start[0] : end[0], start[1] : end[1], None], SIZE, "area")[..., 0] / 4095
        )

    paths = [str(path) for path in list_dicom_files(directory) * 2]
    views = tf.data.Dataset.from_tensor_slices(paths).map(load_view, CORE_COUNT)
    seconds, outputs = time_function(
        lambda: [_orient_chest_wall_left(view) for view in views.as_numpy_iterator()]
    )
    return seconds / len(paths), compute_block_means(outputs)


if __name__ == "__main__":
    dispatch_job(globals())
