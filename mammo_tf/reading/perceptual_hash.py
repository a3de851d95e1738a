"""Perceptual hashes for near-duplicate detection.

A hash has two parts. The first is the image's local contrast on a coarse grid, and matches copies that were
recompressed, resized, mirrored or inverted. Different mammograms may share an outline but not a tissue
pattern, so strong edges are capped at the weight of that pattern. The second holds keypoints, and also
matches copies that were cropped or padded.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mammo_tf.reading.keypoint_matching import find_matching_pairs
from mammo_tf.reading.keypoints import KEYPOINT_DTYPE, KEYPOINT_SHAPE, Keypoints, find_keypoints

GRID_SIDE = 48
HASH_LENGTH = GRID_SIDE**2 + math.prod(KEYPOINT_SHAPE) * KEYPOINT_DTYPE.itemsize
MIN_CORRELATION = 0.8
_SAMPLED_SIDE = 1024
_MAX_BACKGROUND_CONTRAST = 0.004  # fraction of the grey range, above the compression noise in empty areas
_BAND_COUNT = 64
_NEIGHBOUR_COUNT = 4
_CHUNK_SIZE = 2048


def _get_windows(grid: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.lib.stride_tricks.sliding_window_view(np.pad(grid, 1, "edge"), (3, 3))


def _apply_high_pass(grid: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.asarray(grid - _get_windows(grid).mean((2, 3)))


def compute_perceptual_hash(pixels: NDArray[np.uint16]) -> bytes:
    """Hash `pixels` to HASH_LENGTH bytes: a GRID_SIDE × GRID_SIDE int8 grid, followed by the keypoints."""
    step = max(min(pixels.shape) // _SAMPLED_SIDE, 1)
    image = Image.fromarray(pixels[::step, ::step].astype(np.float32))
    return _compute_grid(image) + find_keypoints(image).tobytes()


def unpack_grids(hashes: Sequence[bytes]) -> NDArray[np.int8]:
    """Return the grids of `hashes`, with shape [hashes, GRID_SIDE, GRID_SIDE]."""
    content = b"".join(image_hash[: GRID_SIDE**2] for image_hash in hashes)
    return np.frombuffer(content, np.int8).reshape(-1, GRID_SIDE, GRID_SIDE)


def unpack_keypoints(hashes: Sequence[bytes]) -> Keypoints:
    """Return the keypoints of `hashes` as [hashes, sets, keypoints]."""
    content = b"".join(image_hash[GRID_SIDE**2 :] for image_hash in hashes)
    return np.frombuffer(content, KEYPOINT_DTYPE).reshape(-1, *KEYPOINT_SHAPE)


def _compute_grid(image: Image.Image) -> bytes:
    thumbnail = np.asarray(image.resize((GRID_SIDE, GRID_SIDE), Image.Resampling.BILINEAR))
    contrast = np.ptp(_get_windows(thumbnail), axis=(2, 3))
    if not (is_textured := contrast > _MAX_BACKGROUND_CONTRAST * np.ptp(thumbnail)).any():
        return bytes(GRID_SIDE**2)
    on_outline = contrast > 4 * np.median(contrast[is_textured])
    # A single pass would leave the curvature of the thickness profile, which all breasts share.
    detail = _apply_high_pass(_apply_high_pass(thumbnail))
    capped = np.tanh(detail / (np.median(np.abs(detail[is_textured])) + 1e-6))
    return bytes(np.where(is_textured & ~on_outline, np.rint(127 * capped), 0).astype(np.int8))


def _to_unit_vectors(grids: NDArray[np.int8]) -> NDArray[np.float32]:
    vectors = grids.reshape(len(grids), -1).astype(np.float32)
    return np.asarray(vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-6), np.float32)


def _compute_band_keys(grids: NDArray[np.int8], planes: NDArray[np.float32]) -> NDArray[np.int64]:
    """Return [images, bands] keys from the signs of projections onto `planes`, invariant to inversion."""
    signs = (_to_unit_vectors(grids) @ planes > 0).reshape(len(grids), _BAND_COUNT, -1)
    return np.asarray((signs ^ signs[..., :1]) @ 2 ** np.arange(signs.shape[-1]))


def find_near_duplicates(hashes: Sequence[bytes]) -> list[tuple[int, int]]:
    """Return the index pairs of `hashes` whose images are copies, using locality-sensitive hashing.

    Each image is compared with a fixed number of others, so time grows linearly. For many copies of one
    image, the pairs connect all copies but are not exhaustive.
    """
    return sorted({*_match_grids(unpack_grids(hashes)), *find_matching_pairs(unpack_keypoints(hashes))})


def find_copy_indices(queries: Sequence[bytes], references: Sequence[bytes]) -> set[int]:
    """Return the indices of the `queries` whose image is a copy of one of the `references`."""
    if not (queries and references):
        return set()
    grid_pairs = _match_grids(unpack_grids([*queries, *references]))
    keypoint_pairs = find_matching_pairs(unpack_keypoints(queries), unpack_keypoints(references))
    indices = {first for first, second in grid_pairs if first < len(queries) <= second}
    return indices | {first for first, _ in keypoint_pairs}


def _match_grids(grids: NDArray[np.int8]) -> list[tuple[int, int]]:
    if (count := len(grids)) < 2:
        return []
    bit_count = math.ceil(math.log2(count)) + 3
    planes = np.random.default_rng(0).standard_normal((GRID_SIDE**2, _BAND_COUNT * bit_count), np.float32)
    chunks = np.array_split(grids, math.ceil(count / _CHUNK_SIZE))
    chunks += [chunk[..., ::-1] for chunk in chunks]
    keys = np.concatenate([_compute_band_keys(chunk, planes) for chunk in chunks])
    candidates = []
    for band in keys.T:
        order = np.argsort(band, kind="stable")
        for distance in range(1, _NEIGHBOUR_COUNT + 1):
            pairs = np.stack([order[:-distance], order[distance:]], 1)
            candidates.append(np.sort(pairs[band[pairs[:, 0]] == band[pairs[:, 1]]] % count))
    pairs = np.unique(np.concatenate(candidates), axis=0)
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    matches = []
    for start in range(0, len(pairs), _CHUNK_SIZE):
        batch = pairs[start : start + _CHUNK_SIZE]
        first, second = _to_unit_vectors(grids[batch[:, 0]]), grids[batch[:, 1]]
        correlations = [np.vecdot(first, _to_unit_vectors(grid)) for grid in (second, second[..., ::-1])]
        matches += batch[np.abs(correlations).max(axis=0) >= MIN_CORRELATION].tolist()
    return [(first, second) for first, second in matches]
