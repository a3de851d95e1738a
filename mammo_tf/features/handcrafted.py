"""All handcrafted features of a model input."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mammo_tf.features.morphological import compute_morphological_features, find_spots
from mammo_tf.features.numerics import FeatureDict
from mammo_tf.features.texture import compute_texture_features
from mammo_tf.reading.mammogram import WHITE

MORPHOLOGICAL_COUNT = 200


def extract_handcrafted_features(pixels: NDArray[Any], box: NDArray[Any], spacing_mm: float) -> FeatureDict:
    """Return the 552 features by name, the morphological ones first.

    The 16-bit `pixels` show `box` of an image with a spacing of `spacing_mm`. The region is `pixels > 0`.
    """
    image, region = pixels / WHITE, pixels > 0
    extent = np.maximum(box[:1:-1] - box[1::-1], 1)
    input_spacing_mm = float(spacing_mm * np.max(extent / pixels.shape)) if region.any() else 1.0
    spots = find_spots(image, region, input_spacing_mm)
    morphological = compute_morphological_features(spots, input_spacing_mm)
    return morphological | compute_texture_features(image, region, spots)


def get_feature_names() -> list[str]:
    """Return the names of the handcrafted features, in order."""
    return list(extract_handcrafted_features(np.zeros((16, 16)), np.zeros(4), 0))
