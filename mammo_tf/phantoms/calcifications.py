"""Simulated calcifications."""

import numpy as np
from numpy.random import Generator

from mammo_tf.arrays import Floats
from mammo_tf.phantoms.noise import sample_log_uniform

Shape = tuple[int, int]


def draw_spot(canvas: Floats, centre: Floats, diameter: float, contrast: float, rng: Generator) -> None:
    """Add one calcification to `canvas`, as a few overlapping ellipsoids. Lengths are in pixels."""
    half_size = int(1.5 * diameter) + 3
    top, left = np.maximum(centre.astype(int) - half_size, 0)
    window = canvas[top : max(int(centre[0]) + half_size, 0), left : max(int(centre[1]) + half_size, 0)]
    y, x = np.indices(window.shape) + (np.array([top, left]) - centre)[:, None, None]
    profile = np.zeros(window.shape)
    for _ in range(rng.integers(1, 4)):
        dy, dx = rng.normal(0, diameter / 5, 2)
        angle, stretch = rng.uniform(0, np.pi), sample_log_uniform(rng, 1, rng.choice([1.5, 1.5, 2.4]))
        along = ((x - dx) * np.cos(angle) + (y - dy) * np.sin(angle)) / stretch
        across = ((y - dy) * np.cos(angle) - (x - dx) * np.sin(angle)) * stretch
        depth = 1 - (along**2 + across**2) / ((diameter / 2) ** 2 + 0.4)
        profile = np.maximum(profile, np.sqrt(np.maximum(depth, 0)))
    window += contrast * profile ** rng.uniform(1, 2.5)


def draw_cluster(
    shape: Shape, centre: Floats, spacing_mm: float, rng: Generator, count: int = 0
) -> tuple[Floats, Floats]:
    """Return a canvas with a cluster of typical contrast 1, and the rows and columns of its spots."""
    count = count or int(sample_log_uniform(rng, 3.5, 40))
    position_std = np.sqrt(count) * sample_log_uniform(rng, 0.25, 1.3) / spacing_mm
    angle, stretch = rng.uniform(0, np.pi), sample_log_uniform(rng, 1, 1.8)
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    offsets = rng.normal(0, [position_std * stretch, position_std / stretch], (count, 2))
    positions = centre + offsets @ rotation
    canvas, typical_mm = np.zeros(shape), sample_log_uniform(rng, 0.27, 0.75)
    for position in positions:
        size = min(rng.lognormal(0, 0.35), 2.2)
        contrast = size**0.7 * rng.lognormal(0, 0.35)
        draw_spot(canvas, position, size * typical_mm / spacing_mm, contrast, rng)
    return canvas, positions
