"""Contrast normalization, which reduces the differences between film and digital images, and vendors."""

from collections.abc import Sequence

from mammo_tf.framework import tf
from mammo_tf.transforms.morphology import blur_batch, interpolate

_BAND_SCALES = (2, 8, 32)  # pixels
BAND_GAINS = (0.2, 0.34, 0.38, 0.27)
BACKGROUND_VALUE = -2.0


def normalize_contrast(images: tf.Tensor, gains: Sequence[float] | tf.Tensor = BAND_GAINS) -> tf.Tensor:
    """Scale each frequency band to a fixed amplitude inside the breast (after Philipsen et al. 2015).

    `images` are [N, rows, columns, 1], and 0 where there is no tissue. The result has about unit variance.
    """
    size, tissue = tf.shape(images)[1:3], tf.cast(images > 0, tf.float32)

    def compute_mean(values: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        sums = (tf.reduce_sum(part, (1, 2), keepdims=True) for part in (values * weights, weights))
        return tf.math.divide_no_nan(*sums)

    # Each blur averages only tissue pixels, so that the skin line causes no edge response.
    levels, reduced, coverage, previous = [images], images, tissue, 1
    for scale in _BAND_SCALES:
        factor = scale // previous
        reduced, coverage = (tf.nn.avg_pool2d(x, factor, factor, "SAME") for x in (reduced, coverage))
        blurred = tf.math.divide_no_nan(blur_batch(reduced, 3), blur_batch(coverage, 3))
        levels.append(interpolate(blurred, size))
        previous = scale
    levels.append(compute_mean(levels[-1], tissue))
    # A film darkens steeply towards the skin, so the amplitude is measured in the interior.
    interior = tissue * interpolate(blur_batch(coverage, 3) ** 4, size)
    result = tf.zeros_like(images)
    for index in range(len(BAND_GAINS)):
        band = levels[index] - levels[index + 1]
        # The mean of square roots is robust to a film's white edge or a large mass.
        amplitude = tf.square(compute_mean(tf.sqrt(tf.abs(band)), interior))
        result += band * (gains[index] / (amplitude + 5e-4))
    return tf.where(images > 0, result * tf.math.rsqrt(1 + tf.square(result) / 36), BACKGROUND_VALUE)
