"""200 features of spots: 40 of the spots themselves, and the same of four dilations that merge them."""

import numpy as np
from scipy import ndimage, spatial
from skimage import measure, morphology

from mammo_tf.arrays import Floats
from mammo_tf.features.numerics import FeatureDict, Mask, add_prefix, divide_or_zero, fill_empty

DILATIONS_MM = (0, 0.5, 1, 2, 4)
_MAX_SPOT_WIDTH_MM = 1.5
_SPOT_BLUR_MM = 0.1
_NOISE_MULTIPLE = 4.5


def find_spots(image: Floats, region: Mask, spacing_mm: float) -> Mask:
    """Return the mask of bright spots that are narrower than 1.5 mm and exceed the noise in `region`."""
    if not region.any():
        return region
    smoothed = ndimage.gaussian_filter(image, _SPOT_BLUR_MM / spacing_mm)
    heights = ndimage.white_tophat(smoothed, max(2 * round(_MAX_SPOT_WIDTH_MM / spacing_mm / 2) + 1, 3))
    median = np.median(heights[region])
    noise = 1.4826 * np.median(np.abs(heights[region] - median))
    # The second threshold segments a bright spot at half maximum, because blur would inflate its size.
    half_maximum = ndimage.maximum_filter(heights, 5) / 2
    threshold = np.maximum(median + max(_NOISE_MULTIPLE * noise, 0.02), half_maximum)
    return np.asarray(region & (heights > threshold))


def compute_morphological_features(spots: Mask, spacing_mm: float) -> FeatureDict:
    """Compute shape and distribution features of `spots`, at each of DILATIONS_MM."""
    spots = np.pad(spots, min(int(max(DILATIONS_MM) / spacing_mm) + 1, 1000))  # margin for dilation
    distance = ndimage.distance_transform_edt(~spots, spacing_mm) if spots.any() else np.full((1, 1), np.inf)
    features: FeatureDict = {}
    for millimetres in DILATIONS_MM:
        name = f"dilated_{millimetres:g}mm" if millimetres else "spots"
        features |= add_prefix(name, _describe_components(distance <= millimetres, spacing_mm))
    return features


def _describe_components(mask: Mask, spacing_mm: float) -> FeatureDict:
    regions = measure.regionprops(measure.label(mask))
    features: FeatureDict = {}
    sizes = {
        "area": [region.area * spacing_mm**2 for region in regions],
        "perimeter": [region.perimeter * spacing_mm for region in regions],
        "length": [region.axis_major_length * spacing_mm for region in regions],
        "width": [region.axis_minor_length * spacing_mm for region in regions],
        "eccentricity": [region.eccentricity for region in regions],
    }
    regularities = {
        "solidity": [region.solidity for region in regions],
        "extent": [region.extent for region in regions],
        "circularity": [_compute_circularity(region.area, region.perimeter) for region in regions],
    }
    for measures, extreme in ((sizes, "max"), (regularities, "min")):
        for name, raw_values in measures.items():
            values = fill_empty(raw_values)
            statistics = {"mean": values.mean(), "sd": values.std(), extreme: getattr(values, extreme)()}
            features |= add_prefix(name, statistics)
    areas = fill_empty(sizes["area"])
    centres = np.array([region.centroid for region in regions]).reshape(-1, 2) * spacing_mm
    directions = [region.eccentricity * np.exp(2j * region.orientation) for region in regions]
    cluster = _describe_cluster(mask, spacing_mm)
    features |= cluster | _describe_distances(centres)
    return features | {
        "count": len(regions),
        "total_area": areas.sum(),
        "largest_share": divide_or_zero(areas.max(), areas.sum()),
        "density": divide_or_zero(len(regions), cluster["hull_area"]),
        "hull_fill": divide_or_zero(areas.sum(), cluster["hull_area"]),
        "holes": len(regions) - measure.euler_number(mask),
        "alignment": divide_or_zero(abs(sum(directions)), len(regions)),
    }


def _compute_circularity(area: float, perimeter: float) -> float:
    """Compute circularity, capped at 1 because the perimeter of a few pixels is underestimated."""
    return min(4 * np.pi * area / perimeter**2, 1.0) if perimeter else 1.0


def _describe_cluster(mask: Mask, spacing_mm: float) -> FeatureDict:
    names = ("hull_area", "hull_circularity", "spread_length", "spread_width", "spread_eccentricity")
    if not mask.any():
        return dict.fromkeys(names, 0.0)
    [cluster] = measure.regionprops(mask.astype(np.uint8))
    hull = morphology.convex_hull_image(cluster.image)
    area, perimeter = hull.sum(), measure.perimeter(hull)
    lengths_mm = cluster.axis_major_length * spacing_mm, cluster.axis_minor_length * spacing_mm
    values = area * spacing_mm**2, _compute_circularity(area, perimeter), *lengths_mm, cluster.eccentricity
    return dict(zip(names, values, strict=True))


def _describe_distances(centres: Floats) -> FeatureDict:
    nearest = radii = np.zeros(1)
    if len(centres) > 1:
        nearest = spatial.KDTree(centres).query(centres, [2])[0]
        radii = np.linalg.norm(centres - centres.mean(axis=0), axis=1)
    return {
        "nearest_mean": nearest.mean(),
        "nearest_sd": nearest.std(),
        "nearest_max": nearest.max(),
        "radius_mean": radii.mean(),
    }
