"""The calcification paper's region of interest. Its sizes in pixels are converted at 0.1 mm per pixel."""

import numpy as np

from mammo_tf.framework import tf
from mammo_tf.transforms import morphology as m

SPACING_MM = 0.2
_EROSION_MM = _DILATION_MM = 10.0
_BALL_RADIUS_MM = 0.8
_BALL_HEIGHT = 100.0  # of 255 grey levels
_MAX_SIDE = 2048
_BIN_COUNT = 256


def apply_ball_top_hat(grey: tf.Tensor, radius: int, height: float) -> tf.Tensor:
    """Apply the white top-hat transform to `grey`, with a half-ellipsoid structuring element."""
    squared_radii = np.sum((np.indices((2 * radius + 1,) * 2) - radius) ** 2, axis=0) / radius**2
    ball = np.where(squared_radii <= 1, height * np.sqrt(np.maximum(1 - squared_radii, 0)), -1e9)
    kernel, ones = ball[..., None].astype(np.float32), [1] * 4

    def dilate_grey(image: tf.Tensor) -> tf.Tensor:
        return tf.nn.dilation2d(image[None, ..., None], kernel, ones, "SAME", "NHWC", ones)[0, ..., 0]

    return grey - dilate_grey(-dilate_grey(-grey))


def compute_otsu_threshold(values: tf.Tensor) -> tf.Tensor:
    """Return Otsu's threshold of `values`."""
    low, high = tf.reduce_min(values), tf.reduce_max(values)
    width = (high - low) / _BIN_COUNT
    bins = tf.minimum(tf.cast(tf.math.divide_no_nan(values - low, width), tf.int32), _BIN_COUNT - 1)
    counts = tf.math.unsorted_segment_sum(tf.ones_like(values, tf.float64), bins, _BIN_COUNT)
    cum_counts, cum_moments = tf.cumsum(counts), tf.cumsum(counts * np.arange(_BIN_COUNT))
    separation = (cum_moments[-1] * cum_counts - cum_moments * cum_counts[-1]) ** 2
    variance = tf.math.divide_no_nan(separation, cum_counts * (cum_counts[-1] - cum_counts))
    return low + (tf.cast(tf.argmax(variance), tf.float32) + 0.5) * width


def find_paper_region(grey: tf.Tensor, breast: tf.Tensor) -> tf.Tensor:
    """Return the region's mask from `grey` in [0, 255] and the `breast` mask, both at SPACING_MM."""
    interior = m.erode(breast, round(_EROSION_MM / SPACING_MM))
    top_hat = apply_ball_top_hat(grey, round(_BALL_RADIUS_MM / SPACING_MM), _BALL_HEIGHT)
    threshold = compute_otsu_threshold(m.pad_if_empty(top_hat[interior]))
    spots = interior & (top_hat > tf.maximum(threshold, 1e-3))  # above rounding noise
    return m.keep_largest_region(m.dilate(spots, round(_DILATION_MM / SPACING_MM)))


def find_paper_box(pixels: tf.Tensor, mask: tf.Tensor, spacing_mm: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the bounding box of the paper's region, and whether the region is non-empty."""
    size = tf.cast(tf.round(tf.cast(m.get_size(pixels), tf.float32) * spacing_mm / SPACING_MM), tf.int32)
    size = tf.clip_by_value(size, 4, _MAX_SIDE)
    grey = m.resample(pixels, size)
    grey -= tf.reduce_min(grey)
    breast = m.resize(tf.cast(mask, tf.float32), size) >= 0.5
    region = find_paper_region(tf.math.divide_no_nan(255 * grey, tf.reduce_max(grey)), breast)
    return m.scale_box(m.get_bounding_box(region), size, m.get_size(pixels)), tf.reduce_any(region)
