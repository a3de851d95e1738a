"""Detection of image copies by keypoint matching, in time linear in the number of images.

Locality-sensitive hashing of the descriptors proposes a few candidates for each image. A candidate is a
copy if one scaling and shift along each axis maps enough of its keypoints onto similar ones.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from mammo_tf.reading.keypoints import KEYPOINT_SHAPE, MIRROR_MASK, Keypoints

Integers = NDArray[np.int64]
MIN_INLIERS = 10
_TABLE_COUNT = 24
_KEY_BITS = 40  # keys sample the lowest frequencies, which change least in a copy
_INDEX_BITS = 63 - _KEY_BITS
_MIN_KEY_BITS, _EXTRA_KEY_BITS = 16, 3
_BUCKET_NEIGHBOUR_COUNT = 3
_MIN_VOTES = 3
_CANDIDATES_PER_IMAGE = 6
_MAX_HAMMING_DISTANCE = 18
_SEED_PAIRS = np.array(list(itertools.combinations(range(MIN_INLIERS), 2))).T
_MAX_SCALE = 2
_MAX_RESIDUAL = 2
_MIN_INLIER_STD = 7


def find_matching_pairs(queries: Keypoints, references: Keypoints | None = None) -> set[tuple[int, int]]:
    """Return the index pairs of copies between `queries` and `references`, or else within `queries`.

    Both have shape [images, sets, keypoints].
    """
    pairs = set()
    for set_index in range(KEYPOINT_SHAPE[0]):
        query_sets = queries[:, set_index]
        reference_sets = query_sets if references is None else references[:, set_index]
        for i, j in _find_candidates(query_sets, reference_sets, is_same_list=references is None):
            if (i, j) not in pairs and count_inliers(query_sets[i], reference_sets[j]) >= MIN_INLIERS:
                pairs.add((i, j))
    return pairs


def _sort_by_key(keypoints: Keypoints, key_masks: list[int]) -> Iterator[tuple[Integers, Integers]]:
    """Yield, for each of `key_masks`, the sorted keys of all descriptors and their image indices."""
    is_used = keypoints["descriptor"] != 0
    image_indices, descriptors = np.nonzero(is_used)[0], keypoints["descriptor"][is_used]
    # A descriptor and its mirror image get one key.
    descriptors = np.where(descriptors & np.uint64(1), descriptors ^ MIRROR_MASK, descriptors).view(np.int64)
    for key_mask in key_masks:
        entries = np.sort((descriptors & key_mask) << _INDEX_BITS | image_indices)
        yield entries >> _INDEX_BITS, entries & (2**_INDEX_BITS - 1)


def _find_candidates(queries: Keypoints, references: Keypoints, *, is_same_list: bool) -> list[list[int]]:
    """Return index pairs of each query and the few references that share most hash buckets with it."""
    bit_count = max(math.ceil(math.log2(references.size + 1)) + _EXTRA_KEY_BITS, _MIN_KEY_BITS)
    rng = np.random.default_rng(0)
    key_masks = [int((2 << rng.permutation(_KEY_BITS - 1)[:bit_count]).sum()) for _ in range(_TABLE_COUNT)]
    query_tables, pair_codes = _sort_by_key(queries, key_masks), []
    for keys, indices in _sort_by_key(references, key_masks):
        query_keys, query_indices = (keys, indices) if is_same_list else next(query_tables)
        positions = np.arange(1, len(keys) + 1) if is_same_list else np.searchsorted(keys, query_keys)
        padded_keys = np.append(keys, [-1] * _BUCKET_NEIGHBOUR_COUNT)
        for offset in range(_BUCKET_NEIGHBOUR_COUNT):
            hits = np.flatnonzero(padded_keys[positions + offset] == query_keys)
            pair_codes.append(query_indices[hits] << _INDEX_BITS | indices[positions[hits] + offset])
    codes, votes = np.unique(np.concatenate(pair_codes), return_counts=True)
    codes, votes = codes[votes >= _MIN_VOTES], votes[votes >= _MIN_VOTES]
    first, second = np.divmod(codes[np.lexsort([-votes, codes >> _INDEX_BITS])], 2**_INDEX_BITS)
    ranks = np.arange(len(first)) - np.searchsorted(first, first)
    is_candidate = (ranks < _CANDIDATES_PER_IMAGE) & ((first != second) | (not is_same_list))
    return np.stack([first, second], 1)[is_candidate].tolist()  # type: ignore[no-any-return]


def count_inliers(first: Keypoints, second: Keypoints) -> int:
    """Count the descriptor matches between `first` and `second` that fit the best transformation."""
    first, second = first[first["descriptor"] != 0], second[second["descriptor"] != 0]
    if min(len(first), len(second)) < MIN_INLIERS:
        return 0
    return max(_count_oriented_inliers(first, second, is_mirrored=flag) for flag in (False, True))


def _count_oriented_inliers(first: Keypoints, second: Keypoints, *, is_mirrored: bool) -> int:
    descriptors = second["descriptor"] ^ MIRROR_MASK if is_mirrored else second["descriptor"]
    distances = np.bitwise_count(first["descriptor"][:, None] ^ descriptors)
    nearest, nearest_distances = distances.argmin(1), distances.min(1)
    is_mutual = distances.argmin(0)[nearest] == np.arange(len(first))
    matches = np.flatnonzero(is_mutual & (nearest_distances <= _MAX_HAMMING_DISTANCE))
    if len(matches) < MIN_INLIERS:
        return 0
    matches = matches[np.argsort(nearest_distances[matches], kind="stable")]
    matched_points = first[matches], second[nearest[matches]]
    source, target = (np.array([points["x"], points["y"]], np.float32) for points in matched_points)
    target[0] *= -1 if is_mirrored else 1
    # Every pair among the best matches gives a hypothesis. Arrays are [axes, hypotheses, matches].
    anchors, partners = _SEED_PAIRS
    scales = (target[:, anchors] - target[:, partners]) / (source[:, anchors] - source[:, partners] + 1e-3)
    predicted = target[:, anchors, None] + scales[..., None] * (source[:, None] - source[:, anchors, None])
    is_plausible = ((scales > 1 / _MAX_SCALE) & (scales < _MAX_SCALE)).all(0)
    inliers = (np.abs(predicted - target[:, None]) <= _MAX_RESIDUAL).all(0) & is_plausible[:, None]
    best_inliers = inliers[inliers.sum(1).argmax()]
    # Text or a device that two different images share covers only a small or narrow area.
    if not best_inliers.any() or source[:, best_inliers].std(1).min() < _MIN_INLIER_STD:
        return 0
    return int(best_inliers.sum())
