"""Morphology and statistics of single images of shape [rows, columns]."""

import functools
import math
from collections.abc import Callable
from typing import Any

from mammo_tf.framework import tf

MASK = tf.TensorSpec([None, None], tf.bool)


def share_graph(*signature: tf.TensorSpec) -> Callable[[Callable[..., Any]], Any]:
    """Return a `tf.function` decorator whose calls share one graph. Inlining doubles the tracing time."""
    options = {"autograph": False, "experimental_attributes": {"_noinline": True}}
    return functools.partial(tf.function, input_signature=signature or None, **options)


def get_size(image: tf.Tensor) -> tf.Tensor:
    """Return the row and column count of `image`."""
    return tf.shape(image)[:2]


def interpolate(images: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """Resize `images` [N, rows, columns, 1] bilinearly. Two passes are up to 4 times as fast as one."""
    resized = tf.image.resize(images, [tf.shape(images)[1], size[1]])
    return tf.transpose(tf.image.resize(tf.transpose(resized, [0, 1, 3, 2]), [size[0], 1]), [0, 1, 3, 2])


def resize(image: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """Resize `image` to `size` bilinearly."""
    return interpolate(image[None, ..., None], size)[0, ..., 0]


def resample(image: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """Resize `image`: downsample by area averaging, which skips no small spot, and upsample bilinearly."""

    def downsample() -> tf.Tensor:
        reduced = tf.image.resize(image[..., None], tf.minimum(get_size(image), size), "area")
        return resize(reduced[..., 0], size)

    # Below a reduction of 2%, both methods give the same result, and area averaging is slower.
    return tf.cond(tf.reduce_any(get_size(image) * 50 // 51 > size), downsample, lambda: resize(image, size))


def blur_batch(images: tf.Tensor, side: int) -> tf.Tensor:
    """Apply a box filter of width `side` to `images` [N, rows, columns, 1]."""
    for _ in range(2):
        # Pooling is vectorised over channels, so the columns become channels, and then the rows.
        columns = tf.nn.avg_pool2d(tf.transpose(images, [0, 1, 3, 2]), (side, 1), 1, "SAME")
        images = tf.transpose(columns, [0, 3, 1, 2])
    return images


def blur_image(image: tf.Tensor, radius: int) -> tf.Tensor:
    """Apply a box filter of `radius` to `image`."""
    return blur_batch(image[None, :, :, None], 2 * radius + 1)[0, :, :, 0]


def average_masked(values: tf.Tensor, weights: tf.Tensor, aggregate: Callable[..., tf.Tensor]) -> tf.Tensor:
    """Return the mean of `values` under `weights`. `aggregate` is a linear operation: a sum or a blur."""
    return tf.math.divide_no_nan(aggregate(values * weights), aggregate(weights))


def dilate(mask: tf.Tensor, radius: int) -> tf.Tensor:
    """Dilate `mask` by a disk of `radius`."""
    return _dilate_runs(mask, [math.isqrt(radius**2 - offset**2) for offset in range(-radius, radius + 1)])


def _encode_runs(mask: tf.Tensor, rows: tf.Tensor = 0, columns: tf.Tensor = 1) -> tuple[tf.Tensor, tf.Tensor]:
    """Pad `mask`, and return its runs as flat start and end indices [runs, 2], and the padded size."""
    padded = tf.pad(mask, [[rows, rows], [columns, columns]])
    flat = tf.reshape(padded, [-1])
    return tf.reshape(tf.cast(tf.where(flat[1:] != flat[:-1]), tf.int32) + 1, [-1, 2]), get_size(padded)


def _decode_runs(runs: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    steps = tf.scatter_nd(runs[..., None], tf.ones_like(runs) * [1, -1], [size[0] * size[1]])
    return tf.cumsum(tf.reshape(steps, [size[0], size[1]]), 1) > 0


@share_graph(MASK, tf.TensorSpec([None], tf.int32))
def _dilate_runs(mask: tf.Tensor, half_widths: tf.Tensor) -> tf.Tensor:
    """Extend each run of `mask` by `half_widths`, which has one entry per row of the disk."""
    radius = tf.size(half_widths) // 2
    runs, size = _encode_runs(mask, radius, radius + 1)
    offsets = tf.range(-radius, radius + 1)[:, None] * size[1] + half_widths[:, None] * [-1, 1]
    return tf.slice(_decode_runs(runs[:, None] + offsets, size), [radius, radius + 1], get_size(mask))


def erode(mask: tf.Tensor, radius: int) -> tf.Tensor:
    """Erode `mask` by a disk of `radius`. Pixels outside the image count as true."""
    return ~dilate(~mask, radius)


def get_border(mask: tf.Tensor) -> tf.Tensor:
    """Return a mask of the outermost pixels, with the shape of `mask`."""
    return tf.pad(tf.zeros_like(mask[1:-1, 1:-1]), [[1, 1], [1, 1]], constant_values=True)


def _count_run_edges(runs: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """Count the starts and ends of `runs` up to each of `indices`. The count is odd inside a run."""
    edge_counts = tf.searchsorted(tf.reshape(runs, [-1]), tf.reshape(indices, [-1]), "right")
    return tf.reshape(edge_counts, tf.shape(indices))


@share_graph(MASK)
def _label_runs(mask: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Return the results of `_encode_runs`, and the 1-based label of each run's 4-connected region."""
    runs, size = _encode_runs(mask)
    # Where two runs touch, one of them starts right above or below the other.
    edge_counts = _count_run_edges(runs, runs[:, :1] + size[1] * [-1, 1])
    contacts = tf.where(edge_counts % 2 == 1)
    pairs = tf.stack([tf.cast(contacts[:, 0], tf.int32), tf.gather_nd(edge_counts, contacts) // 2])

    def has_unmerged_pairs(labels: tf.Tensor) -> tf.Tensor:
        pair_labels = tf.gather(labels, pairs)
        return tf.reduce_any(pair_labels[0] != pair_labels[1])

    def merge_labels(labels: tf.Tensor) -> list[tf.Tensor]:
        left, right = tf.unstack(tf.gather(labels, pairs))
        labels = tf.tensor_scatter_nd_max(labels, tf.minimum(left, right)[:, None], tf.maximum(left, right))
        for _ in range(4):
            labels = tf.gather(labels, labels)
        return [labels]

    initial_labels = tf.range(tf.shape(runs)[0])
    [labels] = tf.while_loop(has_unmerged_pairs, merge_labels, [initial_labels], [tf.TensorShape([None])])
    return runs, size, labels + 1


@share_graph(MASK, tf.TensorSpec([None, 2], tf.int32))
def _count_overlaps(mask: tf.Tensor, runs: tf.Tensor) -> tf.Tensor:
    mask_runs, _ = _encode_runs(mask)
    edge_counts = _count_run_edges(mask_runs, runs)
    sums = tf.pad(tf.cumsum(tf.reshape(mask_runs * [-1, 1], [-1])), [[1, 0]])
    prefix_sums = tf.gather(sums, edge_counts) + edge_counts % 2 * runs
    return tf.cast(prefix_sums[:, 1] - prefix_sums[:, 0], tf.float32)


class Regions:
    """Connected regions of a mask and their statistics, computed on runs, which are far fewer than pixels."""

    def __init__(self, mask: tf.Tensor) -> None:
        self._runs, self._size, self._labels = _label_runs(mask)
        self._label_count = tf.size(self._labels) + 1

    def count(self, mask: tf.Tensor) -> tf.Tensor:
        """Count the true pixels of `mask` in each region."""
        overlaps = _count_overlaps(mask, self._runs)
        return tf.math.unsorted_segment_sum(overlaps, self._labels, self._label_count)

    def has_max_overlap(self, mask: tf.Tensor) -> tf.Tensor:
        """Return for each region whether it is the one with the most true pixels of `mask`."""
        return tf.range(self._label_count) == tf.argmax(self.count(mask), output_type=tf.int32)

    def select(self, is_selected: tf.Tensor) -> tf.Tensor:
        """Return the mask of the regions for which `is_selected` is true."""
        runs = tf.gather_nd(self._runs, tf.where(tf.gather(is_selected, self._labels)))
        return _decode_runs(runs, self._size)[:, 1:-1]


def keep_largest_region(mask: tf.Tensor) -> tf.Tensor:
    """Return the largest connected region of `mask`."""
    regions = Regions(mask)
    return regions.select(regions.has_max_overlap(mask))


@share_graph(MASK, MASK)
def keep_seeded_regions(mask: tf.Tensor, seeds: tf.Tensor) -> tf.Tensor:
    """Return the connected regions of `mask` that overlap `seeds`."""
    regions = Regions(mask)
    return regions.select(regions.count(seeds) > 0)


@share_graph(MASK)
def fill_holes(mask: tf.Tensor) -> tf.Tensor:
    """Return `mask` with its holes filled."""
    return ~keep_seeded_regions(~mask, get_border(mask))


@share_graph(MASK)
def get_bounding_box(mask: tf.Tensor) -> tf.Tensor:
    """Return the box x0, y0, x1, y1 of `mask`, with exclusive ends; the full image if `mask` is empty."""
    lines = [tf.cast(tf.reduce_any(mask, axis), tf.int32) for axis in (0, 1)]
    starts = [tf.argmax(line, output_type=tf.int32) for line in lines]
    ends = [tf.size(line) - tf.argmax(line[::-1], output_type=tf.int32) for line in lines]
    return tf.stack(starts + ends)


def crop(image: tf.Tensor, box: tf.Tensor) -> tf.Tensor:
    """Return the part of `image` inside `box`."""
    return image[box[1] : box[3], box[0] : box[2]]


def scale_box(box: tf.Tensor, size: tf.Tensor, new_size: tf.Tensor) -> tf.Tensor:
    """Scale `box` from an image of `size` to one of `new_size`, rounding outwards."""
    old_xy, new_xy = size[::-1], new_size[::-1]
    return tf.concat([box[..., :2] * new_xy // old_xy, (box[..., 2:] * new_xy + old_xy - 1) // old_xy], -1)


def pad_if_empty(values: tf.Tensor) -> tf.Tensor:
    """Return `values`, or a single 0 if it is empty, so that its statistics are defined."""
    return tf.pad(values, [[0, tf.cast(tf.size(values) == 0, tf.int32)]])


def get_quantiles(values: tf.Tensor, fractions: list[float]) -> tf.Tensor:
    """Return the quantiles of `values` at `fractions`, without interpolation; 0 if `values` is empty."""
    values = pad_if_empty(tf.reshape(values, [-1]))
    indices = (tf.cast(q * tf.cast(tf.size(values) - 1, tf.float32), tf.int32) for q in fractions)
    return tf.stack([tf.raw_ops.NthElement(input=values, n=index) for index in indices])
