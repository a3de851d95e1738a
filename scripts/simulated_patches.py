"""Simulated tissue patches for the cluster finder, with structures that cause false positives."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy import ndimage

from mammo_tf.arrays import Floats
from mammo_tf.phantoms.calcifications import Shape, draw_cluster, draw_spot
from mammo_tf.phantoms.noise import sample_log_uniform, sample_power_law_noise

PATCH_SPACING_MM = 0.1


def compute_clutter(image: Floats, spacing_mm: float) -> Floats:
    """Return the local amplitude of detail in `image` at the scale of a calcification."""
    fine, coarse = (ndimage.uniform_filter(image, max(round(mm / spacing_mm), 1)) for mm in (0.2, 1.0))
    return np.asarray(1.25 * ndimage.uniform_filter(np.abs(fine - coarse), round(8 / spacing_mm)))


@dataclass(frozen=True)
class Patch:
    """A simulated tissue patch with the ground truth of its calcifications."""

    pixels: Floats
    tissue: NDArray[np.bool_]
    spots: NDArray[np.bool_]
    """Mask of all calcifications, clustered or isolated."""
    density: Floats
    """Density of the cluster's spots, with a peak of 1; all 0 if there is no cluster."""


def make_patch(seed: int, side: int) -> Patch:
    """Simulate a patch of `side` × `side` pixels for training the cluster finder."""
    rng = np.random.default_rng(seed)
    shape = (side, side)
    anatomy, tissue = _simulate_anatomy(shape, rng)
    noise = ndimage.gaussian_filter(rng.standard_normal(shape), rng.uniform(0.2, 0.9))
    noise *= np.exp(rng.uniform(0, 0.3) * sample_power_law_noise(shape, 5, rng)) / noise.std()
    noise += rng.normal(0, sample_log_uniform(rng, 0.01, 0.4), (side, 1))  # scanner lines
    clutter_level = compute_clutter(noise + _clip_edges(anatomy), PATCH_SPACING_MM)
    calcium, density = _draw_isolated_spots(shape, rng), np.zeros(shape)
    if rng.random() < 0.55:
        cluster, positions = draw_cluster(shape, rng.uniform(0.2, 0.8, 2) * side, PATCH_SPACING_MM, rng)
        calcium += cluster * sample_log_uniform(rng, 3.5, 18)
        positions = positions[((positions >= 0) & (positions < side)).all(axis=1)].astype(int)
        positions = positions[tissue[*positions.T]]
        if len(positions) >= 3:
            np.add.at(density, tuple(positions.T), 1)
            density = _smooth_image(density, 50)
            density /= density.max()
            anatomy += density * clutter_level.mean() * rng.uniform(0, 20) * rng.integers(2)
    blur = rng.uniform(0.55, 1.3)
    pixels = ndimage.gaussian_filter(
        anatomy + clutter_level * (calcium + _draw_calcified_vessel(shape, rng)), blur
    )
    pixels += noise + clutter_level * _draw_film_artifacts(shape, rng)
    spots = ndimage.gaussian_filter(calcium, blur)
    spot_mask = (spots > 1.5) & (spots > 0.4 * ndimage.maximum_filter(spots, 7))
    return Patch(pixels, tissue, spot_mask & tissue, density * tissue)


def _smooth_image(image: Floats, width: int) -> Floats:
    for _ in range(3):
        image = ndimage.uniform_filter(image, width, mode="constant")
    return image


def _clip_edges(anatomy: Floats) -> Floats:
    detail = anatomy - ndimage.uniform_filter(anatomy, 21)
    limit = 5 * np.median(np.abs(detail))
    return np.asarray(np.clip(detail, -limit, limit))


def sample_curve(shape: Shape, length: int, heading: float, curvature: float, rng: Generator) -> Floats:
    """Return a smooth random curve of `length` points, as rows and columns one pixel apart."""
    headings = heading + np.cumsum(
        np.cumsum(rng.normal(0, curvature / 8, length)) / 8 + rng.normal(0, curvature, length)
    )
    points = np.cumsum(np.stack([np.sin(headings), np.cos(headings)], 1), 0)
    return np.asarray(points - points.mean(0) + rng.uniform(0, shape))


def _splat_points(canvas: Floats, points: Floats, values: Floats | float) -> None:
    """Add `values` at `points` with bilinear weights, so that slanted lines do not alias into spots."""
    corner = np.floor(points).astype(int)
    for offset in np.ndindex(2, 2):
        pixels = corner + offset
        in_bounds = ((pixels >= 0) & (pixels < canvas.shape)).all(axis=1)
        weights = np.prod(1 - np.abs(points - pixels), axis=1) * values
        np.add.at(canvas, tuple(pixels[in_bounds].T), weights[in_bounds])


def _simulate_anatomy(shape: Shape, rng: Generator) -> tuple[Floats, NDArray[np.bool_]]:
    """Return simulated anatomy, in units of the image noise, and the tissue mask."""
    field = sample_power_law_noise(shape, rng.uniform(2.9, 3.9), rng)
    skew = rng.uniform(0.01, 0.35)
    anatomy = np.expm1(skew * field) / skew * sample_log_uniform(rng, 2, 18)
    heading, heading_std = rng.uniform(0, np.pi), sample_log_uniform(rng, 0.15, 2)
    strength = sample_log_uniform(rng, 0.4, 5)
    patchiness = np.exp(rng.uniform(0.1, 0.5) * sample_power_law_noise(shape, 2.8, rng))
    for width, max_count in ((0.7, 40), (1.4, 60), (2.8, 40), (6, 6)):  # from ligaments to veins
        fibres = np.zeros(shape)
        for _ in range(int(max_count * rng.random() ** 2)):
            length = int(sample_log_uniform(rng, 35, 450))
            points = sample_curve(
                shape, length, rng.normal(heading, heading_std), sample_log_uniform(rng, 0.005, 0.05), rng
            )
            _splat_points(fibres, points, np.sin(np.linspace(0, np.pi, length)) * rng.lognormal(0, 0.5))
        anatomy += ndimage.gaussian_filter(fibres, width) * 2.5 * width**1.4 * strength * patchiness
    for _ in range(rng.integers(4)):  # lobules and vessels seen end on
        draw_spot(anatomy, rng.uniform(0, shape), rng.uniform(15, 50), rng.uniform(1, 4) * strength, rng)
    tissue = np.ones(shape, bool)
    if rng.random() < 0.35:
        y, x = np.indices(shape) - rng.uniform(0, 1, (2, 1, 1)) * 0.3 * shape[0]
        angle = rng.uniform(0, np.pi / 2)
        depth = (
            y * np.sin(angle) + x * np.cos(angle) + rng.uniform(0, 6) * sample_power_law_noise(shape, 5, rng)
        )
        if rng.random() < 0.6:  # skin
            anatomy += rng.uniform(0, 120) * np.tanh(np.maximum(depth, 0) / sample_log_uniform(rng, 5, 120))
            anatomy += rng.uniform(0, 15) * patchiness * np.exp(-((depth / rng.uniform(4, 12) - 1) ** 2))
            tissue = depth > rng.uniform(-10, 25)
        else:  # the edge of a muscle, a fold or tape
            anatomy += rng.uniform(-30, 30) * np.tanh(depth / sample_log_uniform(rng, 0.7, 10))
    return anatomy, tissue


def _draw_isolated_spots(shape: Shape, rng: Generator) -> Floats:
    canvas = np.zeros(shape)
    for _ in range(rng.poisson(1.2)):
        diameter = sample_log_uniform(rng, 2.5, rng.choice([8, 8, 35]))
        draw_spot(
            canvas,
            rng.uniform(0, shape),
            diameter,
            sample_log_uniform(rng, 4, 25) * (diameter / 4) ** 0.5,
            rng,
        )
    return canvas


def _draw_calcified_vessel(shape: Shape, rng: Generator) -> Floats:
    """Draw, in 15% of calls, two broken parallel tracks along a faint tube."""
    canvas = np.zeros(shape)
    if rng.random() > 0.15:
        return canvas
    length, radius = 600, rng.uniform(3, 10)
    points = sample_curve(shape, length, rng.uniform(0, np.pi), 0.02, rng)
    normal = np.gradient(points, axis=0)[:, ::-1] * [1, -1]
    for side in (-1, 1):
        plaques = ndimage.gaussian_filter1d(rng.standard_normal(length), rng.uniform(2, 8))
        _splat_points(canvas, points + side * radius * normal, np.clip(plaques / plaques.std() + 0.5, 0, 1.5))
    tube = np.zeros(shape)
    _splat_points(tube, points, radius)
    walls = ndimage.gaussian_filter(canvas, 0.8) * sample_log_uniform(rng, 5, 25)
    return np.asarray(walls + ndimage.gaussian_filter(tube, radius / 1.5) * rng.uniform(2, 8))


def _draw_film_artifacts(shape: Shape, rng: Generator) -> Floats:
    """Draw dust, hairs and scratches, which are sharper than any radiographic structure."""
    canvas = np.zeros(shape)
    centre, position_std = rng.uniform(0, shape), sample_log_uniform(rng, 25, 200)
    specks = rng.normal(centre, position_std, (rng.poisson(sample_log_uniform(rng, 0.5, 20)), 2))
    median_contrast = sample_log_uniform(rng, 8, 50) * rng.choice([1, 1, 1, -1])
    _splat_points(canvas, np.round(specks * 2) / 2, median_contrast * rng.lognormal(0, 0.6, len(specks)))
    if rng.random() < 0.3:  # a scanner's sensor lags along its path
        canvas = ndimage.convolve1d(canvas, 0.6 ** np.arange(7) * [1, *[0.4] * 6], rng.integers(2), origin=-3)
    for _ in range(rng.poisson(0.35)):
        length = int(sample_log_uniform(rng, 10, 600))
        points = sample_curve(shape, length, rng.uniform(0, np.pi), 1.5 / length, rng)
        _splat_points(
            canvas,
            points,
            sample_log_uniform(rng, 3, 25) * rng.choice([1, 1, -1]) * rng.uniform(0.6, 1, length),
        )
    return canvas
