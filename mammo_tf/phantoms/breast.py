"""Simulation of a breast with tissue, a view marker, and an optional mass or calcification cluster."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from scipy import ndimage

from mammo_tf.phantoms.calcifications import draw_cluster
from mammo_tf.phantoms.noise import sample_power_law_noise

TWELVE_BIT_WHITE = 4095


@dataclass(frozen=True)
class Phantom:
    """A simulated mammogram with its ground truth."""

    pixels: NDArray[np.uint16]
    """12-bit grey levels."""
    breast: NDArray[np.bool_]
    marker: NDArray[np.bool_]
    laterality: str
    view: str
    spacing_mm: float
    cluster: tuple[float, float] | None
    """x and y of the cluster's centre, or None without a cluster."""


def make_phantom(
    seed: int,
    *,
    mass: bool = False,
    cluster: bool = False,
    height_mm: float = 230.0,
    laterality: str = "L",
    view: str = "CC",
    rows: int = 640,
    background: float = 0.03,
) -> Phantom:
    """Simulate a mammogram. The result is deterministic for given arguments."""
    rng = np.random.default_rng(seed)
    shape = (rows, rows * 3 // 4)
    y, x = np.indices(shape) / rows
    depth, half_height = rng.uniform(0.42, 0.55), rng.uniform(0.38, 0.46)
    radius = np.hypot(x / depth, (y - 0.5) / half_height)
    thickness = np.sqrt(np.clip((1 - radius) / 0.2, 0, 1))
    tissue = 0.4 + 0.07 * sample_power_law_noise(shape, 3, rng) + 0.12 * np.exp(-3 * radius**2)
    if mass:
        dx, dy = x - depth * rng.uniform(0.25, 0.55), y - 0.5 - half_height * rng.uniform(-0.4, 0.4)
        spicules = np.cos(rng.integers(7, 12) * np.arctan2(dy, dx) + rng.uniform(0, 6))
        outline = rng.uniform(0.03, 0.05) * (1 + 0.2 * spicules)
        tissue += 0.14 * (1 - np.tanh(4 * (np.hypot(dx, dy) / outline - 1)))
    grey = background + (1 - background) * thickness * tissue + rng.normal(0, 0.002, shape)
    breast = radius < 1
    spacing_mm, cluster_centre = height_mm / rows, None
    if cluster:
        centre = rows * np.array([0.5 + half_height * rng.uniform(-0.3, 0.3), depth * rng.uniform(0.3, 0.5)])
        spots, spot_positions = draw_cluster(shape, centre, spacing_mm, rng, count=15)
        grey += 0.12 * ndimage.gaussian_filter(spots, 0.08 / spacing_mm) * breast
        row, column = spot_positions.mean(axis=0).tolist()
        cluster_centre = (shape[1] - column if laterality == "R" else column, row)
    if laterality == "R":
        grey, breast = grey[:, ::-1], breast[:, ::-1]
    marker = _draw_marker(shape, laterality, view)
    pixels = np.rint(np.clip(np.where(marker, 0.97, grey), 0, 1) * TWELVE_BIT_WHITE)
    return Phantom(pixels.astype(np.uint16), breast, marker, laterality, view, spacing_mm, cluster_centre)


def _draw_marker(shape: tuple[int, int], laterality: str, view: str) -> NDArray[np.bool_]:
    rows, columns = shape
    canvas = Image.new("1", (columns, rows))
    position = (columns * (0.82 if laterality == "L" else 0.18), rows * 0.08)
    ImageDraw.Draw(canvas).text(position, f"{laterality} {view}", fill=1, anchor="mm", font_size=rows / 16)
    return np.asarray(canvas)


def crop_tissue(phantom: Phantom) -> NDArray[np.uint16]:
    """Return a square from the centre of the breast of `phantom`, like a lesion crop."""
    (y, x), radius = np.argwhere(phantom.breast).mean(0).astype(int), len(phantom.pixels) // 10
    return phantom.pixels[y - radius : y + radius, x - radius : x + radius]
