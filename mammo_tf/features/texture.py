"""352 features of a region's grey levels."""

import itertools
import warnings

import numpy as np
from scipy import ndimage
from skimage import feature

from mammo_tf.arrays import Floats
from mammo_tf.features import matrices
from mammo_tf.features.numerics import (
    FeatureDict,
    Mask,
    add_prefix,
    compute_entropy,
    divide_or_zero,
    fill_empty,
    normalise_counts,
)

_BINS = 32
_SURROUND_PIXELS = 7
_LAWS_KERNELS = {
    "level": (1, 4, 6, 4, 1),
    "edge": (-1, -2, 0, 2, 1),
    "spot": (-1, 0, 2, 0, -1),
    "wave": (-1, 2, 0, -2, 1),
    "ripple": (1, -4, 6, -4, 1),
}


def compute_texture_features(image: Floats, region: Mask, spots: Mask) -> FeatureDict:
    """Compute the texture features of `image`, with values from 0 to 1. Distances are in pixels."""
    if region.any() and not region.all():  # fill outside, or filters respond to the region boundary
        image = image[*ndimage.distance_transform_edt(~region, return_distances=False, return_indices=True)]
    surround = ndimage.maximum_filter(spots, 2 * _SURROUND_PIXELS + 1) & region & ~spots
    samples = {
        "grey": image[region],
        "spot_grey": image[spots],
        "surround_grey": image[surround],
        "gradient": ndimage.gaussian_gradient_magnitude(image, 1)[region],
    }
    features: FeatureDict = {}
    for name, values in samples.items():
        features |= add_prefix(name, compute_first_order(values))
    for sigma in (1, 2, 4, 8):
        response = sigma**2 * ndimage.gaussian_laplace(image, sigma)[region]
        features |= add_prefix(f"log{sigma}", _describe_response(response))
    features |= _compute_matrix_features(image, region) | _compute_wavelet_features(image, region)
    return features | _compute_laws_features(image, region) | _compute_lbp_features(image, region)


def _describe_distribution(values: Floats) -> FeatureDict:
    centred = values - values.mean()
    squares = centred * centred
    variance = squares.mean()
    counts = np.histogram(values, _BINS)[0] if variance > 1e-18 else np.ones(1)
    return {
        "variance": variance,
        "skewness": divide_or_zero(np.mean(squares * centred), variance**1.5),
        "kurtosis": divide_or_zero(np.mean(squares * squares), variance**2),
        "entropy": compute_entropy(counts),
        "uniformity": np.sum(normalise_counts(counts) ** 2),
    }


def compute_first_order(values: Floats) -> FeatureDict:
    """Compute first-order (histogram) statistics of `values`."""
    values = fill_empty(values)
    p10, p25, median, p75, p90 = np.percentile(values, [10, 25, 50, 75, 90])
    trimmed = fill_empty(values[(values >= p10) & (values <= p90)])
    return _describe_distribution(values) | {
        "mean": values.mean(),
        "p10": p10,
        "p25": p25,
        "median": median,
        "p75": p75,
        "p90": p90,
        "interquartile_range": p75 - p25,
        "mean_absolute_deviation": np.abs(values - values.mean()).mean(),
        "robust_mean_absolute_deviation": np.abs(trimmed - trimmed.mean()).mean(),
        "median_absolute_deviation": np.median(np.abs(values - median)),
        "root_mean_squared": np.sqrt(np.mean(values**2)),
    }


def _describe_response(values: Floats) -> FeatureDict:
    """Compute statistics of a filter response, which is centred on 0."""
    values = fill_empty(values)
    features = _describe_distribution(values)
    del features["uniformity"]
    magnitudes = np.abs(values)
    return features | {"mean_absolute": magnitudes.mean(), "p99_absolute": np.percentile(magnitudes, 99)}


def _compute_matrix_features(image: Floats, region: Mask) -> FeatureDict:
    levels = {count: matrices.quantise(image, region, count) for count in (8, _BINS)}
    features: FeatureDict = {}
    for step in (1, 2, 4, 8):
        directions = matrices.compute_glcm_features(levels[_BINS], step)
        features |= add_prefix(f"glcm{step}", matrices.reduce_directions(np.mean, directions))
        if step == 4:
            features |= add_prefix("glcm4_range", matrices.reduce_directions(np.ptp, directions))
    for count, quantised in levels.items():
        features |= add_prefix(f"runs{count}", matrices.compute_run_features(quantised))
        features |= add_prefix(f"zones{count}", matrices.compute_zone_features(quantised))
    return features


def _compute_wavelet_features(image: Floats, region: Mask) -> FeatureDict:
    """Compute features of the orthonormal Haar transform."""
    features: FeatureDict = {}
    for level in (1, 2, 3, 4):
        rows, columns = (side // 2 * 2 for side in image.shape)
        corners = [np.s_[y:rows:2, x:columns:2] for y in (0, 1) for x in (0, 1)]
        a, b, c, d = (image[corner] / 2 for corner in corners)
        image, region = a + b + c + d, np.any([region[corner] for corner in corners], axis=0)
        bands = {"horizontal": a + b - c - d, "vertical": a - b + c - d, "diagonal": a - b - c + d}
        for band, values in bands.items():
            features |= add_prefix(f"wavelet{level}_{band}", _describe_response(values[region]))
    return features


def _compute_laws_features(image: Floats, region: Mask) -> FeatureDict:
    vertical = {name: ndimage.correlate1d(image, kernel, 0) for name, kernel in _LAWS_KERNELS.items()}
    features: FeatureDict = {}
    for first, second in list(itertools.combinations_with_replacement(_LAWS_KERNELS, 2))[1:]:
        kernel_pairs = {(first, second), (second, first)}
        responses = [ndimage.correlate1d(vertical[a], _LAWS_KERNELS[b], 1) for a, b in kernel_pairs]
        values = fill_empty(np.abs(responses).mean(axis=0)[region])
        features |= add_prefix(f"laws_{first}_{second}", {"mean": values.mean(), "sd": values.std()})
    return features


def _compute_lbp_features(image: Floats, region: Mask) -> FeatureDict:
    features: FeatureDict = {}
    for radius in (1, 3):
        with warnings.catch_warnings(action="ignore"):  # skimage warns about near ties in floats
            codes = feature.local_binary_pattern(image, 8, radius, "uniform")[region].astype(int)
        names, fractions = [*"012345678", "mixed"], normalise_counts(np.bincount(codes, minlength=10))
        features |= add_prefix(f"lbp{radius}", dict(zip(names, fractions, strict=True)))
    return features
