"""Local tissue features that are invariant to cropping, padding, resizing, mirroring and inversion.

The textured region is resampled to a standard extent. Its strongest blobs, which are maxima of the Hessian's
determinant in scale space, are the keypoints. Each has the signs of 64 DCT coefficients as its descriptor.

An image has two sets of keypoints. The first keeps its aspect ratio, and matches copies that cut deep into
the breast. The second normalizes each axis, and matches copies that were also stretched.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

KEYPOINT_SHAPE = (2, 64)
"""The number of sets, and of keypoints in each."""
KEYPOINT_DTYPE = np.dtype([("x", "u1"), ("y", "u1"), ("descriptor", "<u8")])
"""Positions are in units of 1.5 pixels of the resampled image. Unused entries are zero."""
Keypoints = NDArray[np.void]
Grid = NDArray[np.float32]

_MIN_IMAGE_SIDE = 64
_THUMBNAIL_SIDE = 384
_MASK_SIDE = 96
_MIN_RELATIVE_CONTRAST = 0.07
_OPENING_SIZE = 7
_STANDARD_EXTENT = 160
_MAX_SIDE = 384
_SIGMAS = 1.4 * 1.3 ** np.arange(6)
_MIN_BLOB_ROUNDNESS = 0.12  # determinant over squared trace: 0.25 for a disc, and 0 for an edge
_MASK_EROSION = 13
_PATCH_SIDE = 12  # samples, one sigma of the keypoint apart

# The blob itself determines the signs of the lowest even frequencies, so those are not discriminative.
_FREQUENCIES = np.array(
    sorted(
        ((u, v) for u in range(_PATCH_SIDE) for v in range(_PATCH_SIDE) if u % 2 or v % 2 or u + v > 4),
        key=lambda pair: (pair[0] ** 2 + pair[1] ** 2, pair),
    )[:64]
)
_COSINES = np.cos(np.pi * np.outer(np.arange(_PATCH_SIDE), np.arange(_PATCH_SIDE) + 0.5) / _PATCH_SIDE)
_DCT_BASIS = np.stack([np.outer(_COSINES[u], _COSINES[v]).ravel() for u, v in _FREQUENCIES], 1)
MIRROR_MASK = np.packbits(_FREQUENCIES[:, 1] % 2, bitorder="little").view("<u8")[0]
"""The bits of a descriptor that flip when the image is mirrored. The lowest bit is one of them."""


def find_keypoints(image: Image.Image) -> Keypoints:
    """Return the keypoints of the mode F `image`, in KEYPOINT_SHAPE, each set by descending strength."""
    keypoints = np.zeros(KEYPOINT_SHAPE, KEYPOINT_DTYPE)
    for keypoint_set, (grid, mask) in zip(keypoints, _resample_textured_region(image), strict=False):
        detected = _describe_blobs(grid, mask)
        keypoint_set[: len(detected)] = detected
    return keypoints


def _describe_blobs(grid: Grid, mask: NDArray[np.bool_]) -> Keypoints:
    smoothed = [ndimage.gaussian_filter(grid, sigma, mode="nearest", truncate=3) for sigma in _SIGMAS]
    levels, rows, columns, offsets, polarities = _find_blobs(smoothed, mask)
    sigmas = _SIGMAS[levels] * (_SIGMAS[1] / _SIGMAS[0]) ** offsets[0]
    y, x = rows + offsets[1], columns + offsets[2]
    steps = (np.arange(_PATCH_SIDE) - (_PATCH_SIDE - 1) / 2) * sigmas[:, None]
    sample_rows, sample_columns = (y[:, None] + steps)[..., None], (x[:, None] + steps)[:, None]
    coordinates = np.stack(np.broadcast_arrays(sample_rows, sample_columns))
    patches = np.zeros((len(levels), _PATCH_SIDE**2))
    for level in np.unique(levels):
        band_pass, selected = smoothed[level - 1] - smoothed[level + 1], levels == level
        samples = ndimage.map_coordinates(band_pass, coordinates[:, selected], order=1)
        patches[selected] = samples.reshape(-1, _PATCH_SIDE**2)
    # Saturation prevents a strong edge, such as the skin line, from determining every bit.
    patches = np.tanh(patches / (2 * np.median(np.abs(patches), axis=1, keepdims=True) + 1e-12))
    bits = np.einsum("kp,pb->kb", patches * polarities[:, None], _DCT_BASIS) > 0
    keypoints = np.zeros(len(levels), KEYPOINT_DTYPE)
    keypoints["x"], keypoints["y"] = np.rint(np.array([x, y]) * 255 / _MAX_SIDE)
    keypoints["descriptor"] = np.packbits(bits, axis=1, bitorder="little").view("<u8")[:, 0]
    return keypoints


def _find_textured_mask(image: Image.Image, box: tuple[float, float, float, float]) -> NDArray[np.bool_]:
    """Return the largest connected area of `box` with local contrast, without thin lines such as borders."""
    grid = np.asarray(image.resize((_MASK_SIDE, _MASK_SIDE), Image.Resampling.BOX, box))
    contrast = ndimage.maximum_filter(grid, 3) - ndimage.minimum_filter(grid, 3)
    reference = np.quantile(ndimage.minimum_filter(contrast, 5), 0.97)
    is_textured = contrast > _MIN_RELATIVE_CONTRAST * reference
    eroded = ndimage.minimum_filter(is_textured, _OPENING_SIZE, mode="constant")
    mask = ndimage.maximum_filter(eroded, _OPENING_SIZE)
    components, _ = ndimage.label(mask)
    return np.asarray(mask & (components == np.bincount(components.ravel(), mask.ravel()).argmax()))


def _resample_textured_region(image: Image.Image) -> Iterator[tuple[Grid, NDArray[np.bool_]]]:
    """Yield the textured region and its mask for each keypoint set, unless `image` is blank or tiny."""
    if min(image.size) < _MIN_IMAGE_SIDE:
        return
    size = np.minimum(image.size, _THUMBNAIL_SIDE)
    thumbnail = image.resize(tuple(size.tolist()), Image.Resampling.BOX)
    start, end = np.zeros(2), size.astype(np.float64)
    for is_last_pass in (False, True):  # the first pass zooms in, so that padding does not coarsen the mask
        mask = _find_textured_mask(thumbnail, (start[0], start[1], end[0], end[1]))
        if not mask.any():
            return
        cells, cell_size = np.argwhere(mask)[:, ::-1], (end - start) / _MASK_SIDE
        margin = 0 if is_last_pass else 4
        lower, upper = np.maximum(cells.min(0) - margin, 0), np.minimum(cells.max(0) + 1 + margin, _MASK_SIDE)
        start, end = start + lower * cell_size, np.minimum(start + upper * cell_size, size)
    # Both in pixels of `image`. The extent is the size of a rectangle with the variance of the mask.
    region_size = (end - start) * image.size / size
    extent = np.sqrt(12 * cells.var(0) + 1) * cell_size * image.size / size
    mask_image = Image.fromarray(ndimage.binary_fill_holes(mask)[lower[1] : upper[1], lower[0] : upper[0]])
    for scale in (_STANDARD_EXTENT / np.sqrt(extent.prod()), _STANDARD_EXTENT / extent):
        width, height = np.clip(region_size * scale, _PATCH_SIDE, _MAX_SIDE).astype(int).tolist()
        grid = thumbnail.resize((width, height), Image.Resampling.BILINEAR, (*start, *end))
        yield np.asarray(grid), np.asarray(mask_image.resize((width, height)))


def _compute_response(grid: Grid, sigma: float) -> tuple[Grid, NDArray[np.int8]]:
    """Return the blob response of the smoothed `grid`, and the sign of its Laplacian, which is 0 at edges."""
    padded = np.pad(grid, 1, "edge")
    dy, dx = np.diff(padded, axis=0), np.diff(padded[1:-1], axis=1)
    central_dy = dy[1:] + dy[:-1]
    dyy, dxx, dxy = np.diff(dy[:, 1:-1], axis=0), np.diff(dx), (central_dy[:, 2:] - central_dy[:, :-2]) / 4
    determinant, trace = dxx * dyy - dxy**2, dxx + dyy
    polarity = np.sign(trace).astype(np.int8) * (determinant > _MIN_BLOB_ROUNDNESS * trace**2)
    # Plain scale normalization has the exponent 4, under which the coarsest pattern would dominate.
    return determinant * np.float32(sigma**3), polarity


def _find_blobs(
    smoothed: list[Grid], mask: NDArray[np.bool_]
) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.intp], Grid, NDArray[np.int8]]:
    """Return level, row, column, [3, blobs] subpixel offsets and polarity of the top blobs in `mask`."""
    response, polarity = map(np.stack, zip(*map(_compute_response, smoothed, _SIGMAS), strict=True))
    interior, peaks = ndimage.minimum_filter(mask, _MASK_EROSION, mode="constant"), []
    for level in range(1, len(_SIGMAS) - 1):
        local_max = response[level - 1 : level + 2].max(0)
        local_max = np.maximum(np.maximum(local_max[:-2], local_max[1:-1]), local_max[2:])
        local_max = np.maximum(np.maximum(local_max[:, :-2], local_max[:, 1:-1]), local_max[:, 2:])
        is_blob = (interior & (polarity[level] != 0))[1:-1, 1:-1]
        rows, columns = np.nonzero(is_blob & (response[level, 1:-1, 1:-1] == local_max))
        peaks.append([np.full_like(rows, level), rows + 1, columns + 1])
    indices = np.concatenate(peaks, axis=1)
    indices = indices[:, np.argsort(-response[*indices], kind="stable")[: KEYPOINT_SHAPE[1]]]
    offsets = []
    for step in np.eye(3, dtype=np.intp)[..., None]:
        before, peak, after = response[*(indices - step)], response[*indices], response[*(indices + step)]
        offsets.append((after - before) / (2 * (2 * peak - before - after) + 1e-30))
    return indices[0], indices[1], indices[2], np.clip(offsets, -0.5, 0.5), polarity[*indices]
