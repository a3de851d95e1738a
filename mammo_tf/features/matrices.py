"""Co-occurrence, run-length and size-zone features, as the IBSI and pyradiomics define them.

They take grey levels numbered from 1, with 0 outside the region.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from skimage import feature, measure

from mammo_tf.arrays import Floats
from mammo_tf.features.numerics import (
    FeatureDict,
    Mask,
    compute_entropy,
    divide_or_zero,
    fill_empty,
    normalise_counts,
)

Levels = NDArray[np.uint8]
_DIRECTIONS = ((0, 1), (1, 1), (1, 0), (1, -1))


def quantise(image: Floats, region: Mask, bin_count: int) -> Levels:
    """Quantise `image` in `region` into `bin_count` equal bins between its minimum and maximum."""
    values = fill_empty(image[region])
    bins = np.floor((image - values.min()) / (np.ptp(values) or 1) * bin_count)
    return np.where(region, np.clip(bins, 0, bin_count - 1) + 1, 0).astype(np.uint8)


def reduce_directions(statistic: Any, directions: Sequence[FeatureDict]) -> FeatureDict:
    """Reduce each feature over `directions` with `statistic`."""
    return {name: float(statistic([features[name] for features in directions])) for name in directions[0]}


def compute_glcm_features(levels: Levels, step: int) -> list[FeatureDict]:
    """Compute co-occurrence features for each of four directions, at a distance of `step` pixels."""
    level_count = max(int(levels.max()), 1) + 1
    matrices = [
        feature.graycomatrix(levels, [step * np.hypot(*d)], [np.arctan2(*d)], level_count, symmetric=True)
        for d in _DIRECTIONS
    ]
    return [_describe_glcm(normalise_counts(matrix[1:, 1:, 0, 0])) for matrix in matrices]


def _describe_glcm(p: Floats) -> FeatureDict:
    i, j = np.indices(p.shape) + 1
    difference, mean = np.abs(i - j), np.sum(p * i)
    variance, covariance = np.sum(p * (i - mean) ** 2), np.sum(p * (i - mean) * (j - mean))
    joint, marginal = compute_entropy(p), compute_entropy(p.sum(axis=0))
    dissimilarity, excess = np.sum(p * difference), i + j - 2 * mean
    return {
        "autocorrelation": np.sum(p * i * j),
        "cluster_prominence": np.sum(p * excess**4),
        "cluster_shade": np.sum(p * excess**3),
        "cluster_tendency": np.sum(p * excess**2),
        "contrast": np.sum(p * difference**2),
        "correlation": covariance / variance if variance > 1e-12 else 1.0,
        "difference_average": dissimilarity,
        "difference_entropy": compute_entropy(np.bincount(difference.ravel(), p.ravel())),
        "difference_variance": np.sum(p * (difference - dissimilarity) ** 2),
        "idm": np.sum(p / (1 + difference**2)),
        "imc1": divide_or_zero(joint - 2 * marginal, marginal),
        "inverse_variance": np.sum(p[difference > 0] / difference[difference > 0] ** 2),
        "joint_energy": np.sum(p**2),
        "joint_entropy": joint,
        "maximum_probability": p.max(),
        "sum_entropy": compute_entropy(np.bincount((i + j).ravel(), p.ravel())),
    }


def compute_run_features(levels: Levels) -> FeatureDict:
    """Compute run-length features, averaged over four directions."""
    # With a border of 0, every direction is a fixed stride through the flattened image.
    flat, width = np.pad(levels, 1).ravel(), levels.shape[1] + 2
    directions = []
    for rows, columns in _DIRECTIONS:
        stride = rows * width + columns
        line = np.pad(flat, (0, -len(flat) % stride)).reshape(-1, stride).T.ravel()
        starts = np.flatnonzero(np.diff(line, prepend=255))
        directions.append(_describe_segments(line[starts], np.diff(starts, append=len(line))))
    return reduce_directions(np.mean, directions)


def compute_zone_features(levels: Levels) -> FeatureDict:
    """Compute size-zone features, of 8-connected zones of one grey level."""
    _, first_indices, sizes = np.unique(measure.label(levels), return_index=True, return_counts=True)
    return _describe_segments(levels.ravel()[first_indices], sizes)


def _describe_segments(levels: NDArray[Any], sizes: NDArray[Any]) -> FeatureDict:
    """Compute the features of runs or zones, from their grey `levels` and their `sizes` in pixels."""
    grey, size = levels[levels > 0].astype(np.int64), sizes[levels > 0]
    count = len(grey)
    grey2, size2 = grey.astype(float) ** 2, size.astype(float) ** 2
    grey_squares, size_squares = np.sum(np.bincount(grey) ** 2), np.sum(np.bincount(size) ** 2)
    emphases = {
        "small": 1 / size2,
        "large": size2,
        "low_grey": 1 / grey2,
        "high_grey": grey2,
        "small_low_grey": 1 / (size2 * grey2),
        "small_high_grey": grey2 / size2,
        "large_low_grey": size2 / grey2,
        "large_high_grey": size2 * grey2,
    }
    return {f"{name}_emphasis": fill_empty(values).mean() for name, values in emphases.items()} | {
        "grey_non_uniformity": divide_or_zero(grey_squares, count),
        "grey_non_uniformity_normalised": divide_or_zero(grey_squares, count**2),
        "size_non_uniformity": divide_or_zero(size_squares, count),
        "size_non_uniformity_normalised": divide_or_zero(size_squares, count**2),
        "percentage": divide_or_zero(count, size.sum()),
        "grey_variance": fill_empty(grey).var(),
        "size_variance": fill_empty(size).var(),
        "entropy": compute_entropy(np.unique(size * 256 + grey, return_counts=True)[1]),
    }
