"""Augmentations that simulate other scanners, exports and errors, for training the content check.

A mammogram is a pair of square arrays: `grey`, with levels from 0 to 1, and the breast `mask`. The chest
wall is on the left.
"""

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw
from scipy import ndimage
from simulated_images import SIDE, X, Y, draw_curves, draw_ellipse, load_font, make_random_text, make_texture

from mammo_tf.phantoms.noise import sample_log_uniform


def resize_image(image, box=None):
    pil_image = Image.fromarray(np.ascontiguousarray(image, np.float32))
    return np.asarray(pil_image.resize((SIDE, SIDE), Image.HAMMING, box))


def get_bounding_box(mask):
    rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    return np.array([columns[0], rows[0], columns[-1] + 1, rows[-1] + 1], float)


def draw_elliptical_breast(random):
    """Draw a randomly textured half ellipse, like the synthetic images used in software tests."""
    shape = (
        random.normal(0, 0.02),
        random.normal(0.5, 0.03),
        random.uniform(0.35, 0.95),
        random.uniform(0.25, 0.52),
    )
    thickness = draw_ellipse(*shape, 0, sample_log_uniform(random, 0.01, 1)) ** random.uniform(0.3, 1)
    grey = 0.5 + random.uniform(0, 0.12) * make_texture(random, 0, 4)
    for _ in range(random.integers(3)):
        position = shape[2] * random.uniform(0.2, 0.7), random.uniform(0.3, 0.7)
        grey += random.uniform(0.1, 0.5) * draw_ellipse(
            *position, *[random.uniform(0.02, 0.1)] * 2, 0, random.random()
        )
    grey += random.choice([0, 0.05, 0.15]) * random.random() * make_texture(random, 0, 0.1)
    return (thickness * grey).clip(0, 1), thickness > 0


def compute_local_mean(grey: np.ndarray, mask: np.ndarray, sigma: float) -> np.ndarray:
    """Return the mean of `grey` within `mask`, over a triangular window of standard deviation `sigma`."""
    sums, size = np.float32([grey * mask, mask]), 2 * round(1.22 * sigma) + 1
    for _ in range(2):
        sums = ndimage.uniform_filter(sums, (1, size, size))
    return sums[0] / (sums[1] + 1e-3)


def _simulate_processing(random, grey, mask):
    """Simulate digital post-processing: a bright skin line, enhanced detail, or no windowing."""
    if random.random() < 0.3:
        grey = grey * mask
    if random.random() < 0.55:
        filled_mask = mask & (grey > np.quantile(grey[mask], random.uniform(0.02, 0.15)))
        filled_mask = ndimage.binary_fill_holes(filled_mask) if filled_mask.any() else mask
        local_mean = compute_local_mean(grey, filled_mask, sample_log_uniform(random, 2, 14))
        detail = (grey - local_mean) / (np.abs(grey - local_mean)[filled_mask].mean() + 1e-4)
        if random.random() < 0.3:  # thin, bright strands in dark fat
            detail = np.where(detail > 0, detail, 0.4 * detail)
        skin = filled_mask & ~ndimage.binary_erosion(
            filled_mask, iterations=random.integers(1, 4), border_value=1
        )
        contrast = sample_log_uniform(random, 0.02, 0.4)
        shading = random.uniform(0, 1) * (local_mean / (local_mean[filled_mask].mean() + 1e-4) - 1)
        tissue = 1 + contrast * detail.clip(-4, 8) + shading + random.choice([0, 0, 0.4, 1.5]) * skin
        grey = filled_mask * tissue.clip(0.15, 4)
        grey = ndimage.gaussian_filter(grey / grey.max(), random.uniform(0, 0.6))
    if random.random() < 0.1:
        grey = grey.clip(0, np.quantile(grey[mask], random.uniform(0.1, 0.9)) + 1e-3)
    return grey.clip(0) ** sample_log_uniform(random, 0.45, 1.8)


def add_devices(random: Generator, grey: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """At random, add a pacemaker or port, clips and skin markers, or a spot compression paddle."""
    metal, tissue_points = np.zeros_like(X), np.argwhere(mask) / SIDE
    if random.random() < 0.1:
        y, x = tissue_points[int(len(tissue_points) * random.random() ** 2)]
        axes = random.uniform(0.05, 0.13) * np.exp(random.normal(0, 0.15, 2))
        angle = random.choice([0, random.uniform(0, np.pi)])
        metal = draw_ellipse(x, y, *axes, angle, 0.04, random.uniform(2.3, 6))
        metal *= 1 - random.choice([0, 0, 0.1]) * (make_texture(random, 3, 4) > 0.5)
        metal = np.maximum(metal, draw_curves(random, random.integers(3), 1) * mask)
    if random.random() < 0.1:
        for y, x in random.choice(tissue_points, random.integers(1, 6)):
            clip = draw_ellipse(x, y, random.uniform(0.005, 0.025), 0.005, random.uniform(0, np.pi))
            ring = np.abs(np.hypot(X - x, Y - y) - 0.03) < 0.004
            metal = np.maximum(metal, clip if random.random() < 0.8 else 0.5 * ring)
    if random.random() < 0.02:
        shape = random.uniform(0, 0.3), random.uniform(0.4, 0.6), *random.uniform(0.2, 0.45, 2)
        paddle = draw_ellipse(*shape, 0, 1, random.choice([2, 8]))
        arm = (np.abs(Y - shape[1]) < random.uniform(0.04, 0.15)) & (paddle == 0) & (shape[0] < X)
        metal = np.maximum(metal, arm + ((paddle > 0) & (paddle < 0.1)) * random.uniform(0.2, 1))
    return grey + metal * (grey.max() * random.choice([1, sample_log_uniform(random, 1, 3)]) - grey)


def add_implant(random, grey, mask):
    x0, y0, x1, y1 = get_bounding_box(mask) / SIDE
    y = np.average(Y, weights=mask * (X - x0).clip(0) ** 2 + 1e-9)
    depth = (x1 - x0) * random.uniform(0.35, 0.85)
    offset = depth * random.uniform(-0.6, 0.3)
    shape = x0 + offset, y, depth - offset, (y1 - y0) * random.uniform(0.14, 0.33), random.normal(0, 0.15)
    implant = draw_ellipse(*shape, random.uniform(0.02, 0.08)) * ndimage.binary_erosion(
        mask, border_value=1, iterations=3
    )
    implant_level = (
        1
        + random.choice([0, 0.02]) * make_texture(random, 3, 4)
        - random.uniform(0, 0.15) * (1 - draw_ellipse(*shape, 1))
    )
    tissue = grey / (grey.max() + 1e-6) * random.uniform(0.35, 0.9)
    return tissue + implant * (implant_level - tissue), implant.sum() > 0.1 * mask.sum()


def reframe_breast(random, grey, mask):
    """Randomly crop to the breast, enlarge the field of view or do neither; then optionally pad."""
    choice, margins = random.random(), np.zeros((2, 2), int)
    if choice < 0.45:
        # A large breast overfills the frame, and only its corners show background.
        min_trim, max_trim = (
            (0.06, [0.1, 0.2, 0.16, 0.2]) if choice < 0.13 else (-0.04, [0.04, 0.13, 0.03, 0.13])
        )
        box = get_bounding_box(mask)
        trim = np.tile(box[2:] - box[:2], 2) * [1, 1, -1, -1] * random.uniform(min_trim, max_trim)
        crop_box = (box + trim * (choice < 0.3)).clip(0, SIDE).tolist()
        if np.mean(resize_image(mask, crop_box) > 0.5) < 0.96:
            grey, mask = resize_image(grey, crop_box), resize_image(mask, crop_box) > 0.5
    elif choice > 0.75:
        max_bottom_margin = 0.8 if mask[-3].mean() < 0.1 else 0.2
        margins += (SIDE * random.uniform(0, [[0.25, max_bottom_margin], [0, 1.3]])).astype(int)
    if random.random() < 0.22:
        margins[int(random.random() < 0.85)] += int(SIDE * random.uniform(0.02, 0.6))
    if random.random() < 0.06:
        margins += random.integers(SIDE // 8, size=(2, 2))
    return resize_image(np.pad(grey, margins)), resize_image(np.pad(mask, margins)) > 0.5


def add_markers(random, grey, mask):
    """Add burned-in text, labels and bright film edges to `grey`."""
    canvas = Image.new("L", (SIDE, SIDE))
    draw = ImageDraw.Draw(canvas)
    for _ in range(random.integers(3)):
        position = SIDE * random.uniform(0, 0.9, 2)
        draw.text(
            position,
            make_random_text(random, random.integers(1, 3)),
            255,
            load_font(int(sample_log_uniform(random, 4, 18))),
        )
    marks = np.asarray(canvas) / 255
    for _ in range(random.choice([0, 0, 0, 1, 2])):
        position = random.uniform(0.5, 1), random.choice([0.08, 0.92, random.random()])
        marks = np.maximum(
            marks, draw_ellipse(*position, *random.uniform(0.015, [0.08, 0.14]), power=8) * ~mask
        )
    if random.random() < 0.15:
        edge = np.rot90(sample_log_uniform(random, 0.01, 0.1) > X, random.integers(4))
        marks = np.maximum(marks, edge * random.uniform(0.3, 1))
    return np.maximum(grey, marks * grey.max() * random.choice([1, sample_log_uniform(random, 0.8, 3.5)]))


def augment_mammogram(random, grey, mask, *, implant=False):
    """Return the augmented `grey` and `mask`, and whether an implant is visible."""
    if random.random() < 0.3:
        angle = random.normal(0, 4)
        grey, mask = (
            np.asarray(Image.fromarray(np.float32(x)).rotate(angle, Image.BILINEAR)) for x in (grey, mask)
        )
        mask = mask > 0.5
    grey = _simulate_processing(random, grey, mask)
    if implant:
        grey, implant = add_implant(random, grey, mask)
    grey = add_devices(random, grey, mask)
    grey, mask = reframe_breast(random, grey, mask)
    grey = add_markers(random, grey, mask)
    if random.random() < 0.2:
        tissue = np.median(grey[mask])
        floor = random.uniform(0, 0.5) * tissue * (1 + random.uniform(0, 0.15) * make_texture(random, 3, 5))
        grey = grey + floor + random.normal(0, sample_log_uniform(random, 0.002, 0.04) * tissue, grey.shape)
    if random.random() < 0.2:
        grey, mask = grey[::-1], mask[::-1]
    return grey, mask, implant


def crop_tissue(random, grey, mask):
    """Crop a random square that contains a small part of the breast."""
    centre = random.choice(np.argwhere(mask & (grey >= np.quantile(grey[mask], 0.3))))[::-1]
    radius = max(np.sqrt(mask.sum() * sample_log_uniform(random, 0.02, 0.2)) / 2, 6)
    box = np.r_[centre - radius, centre + radius].clip(0, SIDE)
    patch = resize_image(grey, box.tolist())
    return np.rot90(
        patch + random.uniform(0, 0.9) * patch.std() * make_texture(random, 0.5, 3), random.integers(4)
    )


def truncate_image(random, grey, mask):
    """Overwrite the bottom rows of `grey`, as a decoder does for truncated data."""
    row = np.searchsorted(np.cumsum(mask.sum(1)), mask.sum() * random.uniform(0.08, 0.7))
    noise = random.random((SIDE - row, SIDE)) * grey.max()
    fills = [0, 0, grey.max() / 2, random.uniform(0, 1.5) * grey.max(), grey[row - 1], noise]
    return np.vstack([grey[:row], np.zeros_like(noise) + fills[random.integers(len(fills))]])


def apply_dark_window(random, grey, mask):
    """Apply a window that clips most of the tissue to black."""
    return (grey - np.quantile(grey[mask], random.uniform(0.75, 0.99))).clip(0)
