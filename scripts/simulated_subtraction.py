"""Subtracted (recombined) contrast-enhanced mammograms, simulated from ordinary ones.

Dual-energy subtraction cancels the fibroglandular pattern. It leaves a flat, noisy breast, regions of iodine
uptake, and artefacts along the skin. The amplitudes are estimates, relative to the breast's grey level; none
was fitted to a real subtracted image.
"""

import numpy as np
from mammogram_augmentation import compute_local_mean
from numpy.random import Generator
from scipy import ndimage
from simulated_images import SIDE, draw_curves, draw_ellipse, make_smooth_field, make_texture

from mammo_tf.phantoms.noise import sample_log_uniform


def simulate_rim(random: Generator, depth: np.ndarray) -> np.ndarray:
    """Simulate the skin line and breast-within-breast artefact. `depth` is skin distance in pixels."""
    modulation = (1 + 0.5 * make_smooth_field(random, 4)).clip(0)
    skin = random.choice([0, 0.3, 1]) * random.random() * np.exp(-depth / random.uniform(0.8, 3))
    band_depth = random.uniform(3, 20) * (1 + 0.2 * make_smooth_field(random, 3))
    offset = (depth - band_depth) / random.uniform(2, 8)
    band = random.normal(0.03, 0.08) * np.exp(-(offset**2)) + random.normal(0, 0.06) * np.tanh(offset)
    falloff = random.choice([0, 0.6]) * random.random() * np.exp(-depth / random.uniform(1, 10))
    return modulation * (skin + band) - falloff


def simulate_enhancement(random: Generator, density: np.ndarray, interior: np.ndarray) -> np.ndarray:
    """Simulate iodine in parenchyma, vessels and lesions. `density` is the fibroglandular fraction (0-1)."""
    patches = (make_texture(random, 1.2, 2.8) + random.uniform(-1, 1)).clip(0)
    iodine = random.choice([0, 0.06, 0.15, 0.35]) * random.uniform(0.5, 1) * patches * density
    iodine += random.uniform(0.03, 0.2) * draw_curves(random, random.choice([0, 2, 6, 14]), 1)
    weights = np.float64(interior * (density + 0.05)).ravel() + 1e-12
    for index in random.choice(weights.size, random.choice([0, 0, 0, 1, 1, 2, 5]), p=weights / weights.sum()):
        y, x = np.array(divmod(index, SIDE)) / SIDE
        axes = sample_log_uniform(random, 0.015, 0.17) * np.exp(random.normal(0, 0.3, 2))
        profile = draw_ellipse(x, y, *1.5 * axes, random.uniform(0, np.pi), 1)
        profile *= 1 + random.uniform(0.1, 0.6) * make_texture(random, 2, 3.5)
        lesion = ((profile - 0.3) / random.uniform(0.05, 0.5)).clip(0, 1)
        if random.random() < 0.2:  # rim enhancement around a necrotic centre
            lesion *= 1 - 0.8 * ((profile - 0.5) * 5).clip(0, 1)
        elif random.random() < 0.4:  # non-mass enhancement
            lesion *= (0.3 + 0.4 * patches) * (0.3 + density)
        iodine = np.maximum(iodine, sample_log_uniform(random, 0.2, 2) * lesion)
    return iodine


def simulate_subtraction(random: Generator, grey: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Simulate the subtracted image of the breast in `mask` from its low-energy image `grey`."""
    filled_mask = ndimage.binary_fill_holes(mask & (grey > random.uniform(0.05, 0.2) * np.median(grey[mask])))
    filled_mask = ndimage.gaussian_filter(np.float32(filled_mask), random.uniform(0.6, 2)) > 0.5
    depth = np.float32(ndimage.distance_transform_edt(filled_mask))
    local_mean = compute_local_mean(grey, filled_mask, 10)
    detail = ndimage.gaussian_filter((grey - local_mean) * filled_mask, random.uniform(0.3, 2))
    detail /= detail[filled_mask].std() + 1e-6
    smoothed = compute_local_mean(grey, filled_mask, random.uniform(1, 5))
    low, high = np.quantile(smoothed[filled_mask], [0.3, 0.97])
    density = ((smoothed - low) / (high - low + 1e-6)).clip(0, 1)

    noise_level = sample_log_uniform(random, 0.008, 0.1)
    residual = (
        min(random.uniform(-0.5, 1.6) * noise_level, 0.08) * detail + random.normal(0.06, 0.1) * density
    )
    shading = random.uniform(0, 0.12) * make_smooth_field(random, random.integers(2, 6))
    mottle = random.uniform(0, 0.8) * noise_level * make_texture(random, 1.5, 3)
    noise = noise_level * make_texture(random, 0, 1.2)
    tissue = 1 + residual + shading + mottle + noise + simulate_rim(random, depth)
    tissue += simulate_enhancement(random, density, depth > 5) * (depth / 6).clip(0, 1)
    if random.random() < 0.25:  # a narrow window
        tissue -= random.uniform(0, 0.6)
    background = 0 if random.random() < 0.85 else random.uniform(0.2, 1.1) + random.integers(2) * noise
    opacity = ndimage.gaussian_filter(np.float32(filled_mask), random.uniform(0.3, 0.8))
    return (background + opacity * (tissue - background)).clip(0, random.uniform(1.7, 3.5))
