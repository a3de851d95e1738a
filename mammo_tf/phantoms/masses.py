"""Simulated masses, added to model inputs so that a classifier can learn them without annotations."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from mammo_tf.arrays import Floats
from mammo_tf.phantoms.noise import sample_log_uniform

_WHITE = 65535
_MASS_COUNT = 4
# As fractions of the input's height, which is about 200 mm of breast, and of its grey range.
_RADIUS_RANGE = (0.014, 0.05)
_CONTRAST_RANGE = (0.06, 0.25)
_MARGIN = 0.04
_LINE_WIDTH_RANGE = (0.0014, 0.003)


def add_masses(pixels: NDArray[np.uint16], seed: int) -> tuple[NDArray[np.uint16], NDArray[np.bool_]]:
    """Add soft and spiculated masses to the model input `pixels`, and return the result and their mask."""
    rng, grey, row_count = np.random.default_rng(seed), pixels / _WHITE, len(pixels)
    interior = ndimage.minimum_filter(pixels, 1 + 2 * round(_MARGIN * row_count), mode="constant") > 0
    positions = np.argwhere(interior & (grey > 0.2) & (grey < 0.9))
    mask = np.zeros(pixels.shape, bool)
    for index in range(_MASS_COUNT if len(positions) else 0):
        centre, radius = rng.choice(positions), row_count * sample_log_uniform(rng, *_RADIUS_RANGE)
        half_size = round(5 * radius)
        window = tuple(
            slice(max(coordinate - half_size, 0), coordinate + half_size + 1) for coordinate in centre
        )
        y, x = np.indices(pixels.shape)[:, *window] - centre[:, None, None]
        distance = compute_lobed_distance(y, x, radius, rng)
        if index % 2:
            density = np.exp(-2 * distance**2) + draw_spicules(y, x, radius, row_count, rng)
        else:
            density = np.exp(-1.5 * distance**2)
        grey[window] += rng.uniform(*_CONTRAST_RANGE) * density
        mask[window] |= distance < 1
    return np.rint(np.where(pixels > 0, np.minimum(grey, 1), 0) * _WHITE).astype(np.uint16), mask


def compute_lobed_distance(y: Floats, x: Floats, radius: float, rng: np.random.Generator) -> Floats:
    """Return the distance of `y`, `x` from a mass's centre, normalized to 1 on a random lobed outline."""
    angle = np.arctan2(y, x)
    lobes = [
        rng.normal(0, 0.15 / (n - 1) ** 0.7) * np.cos(n * angle + rng.uniform(0, 2 * np.pi))
        for n in range(2, 8)
    ]
    return np.asarray(np.hypot(y, x) / radius / np.maximum(1 + np.sum(lobes, axis=0), 0.3))


def draw_spicules(y: Floats, x: Floats, radius: float, row_count: int, rng: np.random.Generator) -> Floats:
    """Return the density of fine lines that radiate from a mass, in an image with `row_count` rows."""
    lines = np.zeros(y.shape)
    for angle in rng.uniform(0, 2 * np.pi, rng.integers(10, 30)):
        along, across = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
        width, length = row_count * rng.uniform(*_LINE_WIDTH_RANGE), radius * rng.uniform(1.2, 2.5)
        lines += np.where(along > 0, rng.uniform(0.1, 0.35), 0) * np.exp(
            -((across / width) ** 2) - (along / length) ** 2
        )
    return lines * np.minimum(np.hypot(y, x) / radius / 0.7, 1)
