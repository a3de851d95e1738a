"""Arithmetic that stays finite for empty and one-pixel regions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mammo_tf.arrays import Floats

Mask = NDArray[np.bool_]
FeatureDict = dict[str, float]


def divide_or_zero(numerator: Any, denominator: Any) -> float:
    """Return `numerator / denominator`, or 0 if `denominator` is about 0."""
    return float(numerator / denominator) if abs(denominator) > 1e-18 else 0.0


def fill_empty(values: Any) -> Floats:
    """Return `values`, or a single 0 if it is empty, so that its statistics are defined."""
    return np.asarray(values, np.float64) if len(values) else np.zeros(1)


def normalise_counts(counts: NDArray[Any]) -> Floats:
    """Convert `counts` to proportions."""
    return np.asarray(counts / (counts.sum() or 1))


def compute_entropy(counts: NDArray[Any]) -> float:
    """Compute the entropy of the histogram `counts`, in bits."""
    probabilities = normalise_counts(counts[counts > 0])
    return float(np.sum(probabilities * np.log2(1 / probabilities)))


def add_prefix(prefix: str, features: Mapping[str, Any]) -> FeatureDict:
    """Return `features` with `prefix` prepended to each name."""
    return {f"{prefix}_{name}": float(value) for name, value in features.items()}
