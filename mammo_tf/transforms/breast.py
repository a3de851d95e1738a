"""Breast segmentation and marker removal.

The paper keeps grey levels between two thresholds and fills the holes. Here both thresholds are adaptive:
the lower comes from the background, the upper from the surroundings of each bright object on the outline.
Lengths are in thumbnail pixels, about 1 mm each, and grey levels in fractions of the image's range.
"""

from collections.abc import Callable
from typing import NamedTuple

from mammo_tf.framework import tf
from mammo_tf.transforms import morphology as m

_THUMBNAIL_SIDE = 256
_FOREGROUND_THRESHOLD = 0.02
_OPENING_RADIUS = 9  # tape, film edges and bridges to labels are thinner than a disk this size
_MAX_PROTRUSION = 8  # of the nipple and corners beyond that opening
_MARKER_THRESHOLDS = (0.06, 0.15, 0.3, 0.5)
_MAX_SKIN_LEVEL = 0.09
_MAX_MARKER_DEPTH = 14  # a much deeper component is tissue, such as the gland behind the nipple
_MIN_MARKER_AREA = 6  # pixels; calcifications under the skin are smaller


class Breast(NamedTuple):
    """A thumbnail of an image, and the mask of the breast in it."""

    thumbnail: tf.Tensor
    mask: tf.Tensor
    """At the thumbnail's size. All true for an image without background, such as a crop."""


def make_thumbnail(pixels: tf.Tensor) -> tf.Tensor:
    """Resample `pixels` to a float thumbnail at the segmentation scale."""
    size = tf.cast(m.get_size(pixels), tf.float32)
    new_size = tf.cast(tf.round(size * _THUMBNAIL_SIDE / tf.reduce_max(size)), tf.int32)
    return m.resample(pixels, tf.maximum(new_size, 4))


def find_breast(thumbnail: tf.Tensor) -> Breast:
    """Segment the breast in `thumbnail`, in which tissue must be bright."""
    return Breast(thumbnail, _segment_breast(thumbnail))


def _segment_breast(thumbnail: tf.Tensor) -> tf.Tensor:
    low, high = tf.reduce_min(thumbnail), m.get_quantiles(thumbnail, [0.98])[0]
    grey = tf.math.divide_no_nan(thumbnail - low, high - low)
    background, has_background = _estimate_background(grey)
    grey -= background
    foreground = grey > _FOREGROUND_THRESHOLD
    breast = _exclude_markers(grey, foreground, _find_main_region(foreground))
    # On film the last millimetres under the skin are barely brighter than the background.
    faint = (grey > _FOREGROUND_THRESHOLD / 3) & m.dilate(breast, 5) & ~m.dilate(foreground & ~breast, 3)
    breast = m.keep_seeded_regions(breast | faint, breast)
    return m.fill_holes(m.dilate(breast, 1)) | ~has_background | ~tf.reduce_any(breast)


def remove_markers(pixels: tf.Tensor, breast: Breast) -> tf.Tensor:
    """Return `pixels` at full resolution, set to 0 outside the mask of `breast`."""
    mask = m.resize(tf.cast(breast.mask, tf.float32), m.get_size(pixels)) >= 0.5
    return tf.where(mask, pixels, tf.zeros_like(pixels))


@m.share_graph(m.MASK)
def is_chest_wall_on_right(mask: tf.Tensor) -> tf.Tensor:
    """Return whether the centroid of `mask` is in its box's right half. A breast is widest at the chest."""
    x0, _, x1, _ = tf.unstack(m.get_bounding_box(mask))
    heights = tf.reduce_sum(tf.cast(mask, tf.int32), 0)
    return tf.reduce_sum(heights * (2 * tf.range(tf.size(heights)) + 1 - x0 - x1)) > 0


def _get_fraction(mask: tf.Tensor, axis: int | None = None) -> tf.Tensor:
    return tf.reduce_mean(tf.cast(mask, tf.float32), axis, keepdims=axis is not None)


def _estimate_background(grey: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the median level of the flat, dark pixels of `grey`, and whether there are enough of them."""
    roughness = m.blur_image(tf.abs(m.blur_image(grey, 1) - m.blur_image(grey, 3)), 2)
    is_flat = (roughness < 0.002) & (m.blur_image(grey, 2) < 0.35)
    # Scans are often padded with rows or columns that are darker than the film around the breast.
    is_nonblack = grey > 0.002
    is_scanned = (_get_fraction(is_nonblack, 0) > 0.1) & (_get_fraction(is_nonblack, 1) > 0.1)
    return m.get_quantiles(grey[is_flat & is_scanned], [0.5])[0], _get_fraction(is_flat) > 0.01


@m.share_graph(m.MASK)
def _find_main_region(foreground: tf.Tensor) -> tf.Tensor:
    """Return the largest region of `foreground` after an opening, with short protrusions restored."""
    filled = m.fill_holes(foreground)
    core = m.keep_largest_region(m.erode(filled & ~m.get_border(filled), _OPENING_RADIUS))
    return m.keep_seeded_regions(filled & m.dilate(core, _OPENING_RADIUS + _MAX_PROTRUSION), core)


def _exclude_markers(grey: tf.Tensor, foreground: tf.Tensor, breast: tf.Tensor) -> tf.Tensor:
    """Remove the markers on the outline of `breast`, iteratively: removing one can expose another."""

    def remove_step(remaining: tf.Tensor, breast: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, ...]:
        rim = breast & ~m.erode(breast, 4)
        candidates = _find_lead_markers(grey, breast, rim) | _find_plates(grey, breast, rim)
        markers = _run_if_any(candidates, lambda: candidates & ~_find_muscle(candidates, breast))
        has_markers = tf.reduce_any(markers)
        remaining &= ~_run_if_any(markers, lambda: m.dilate(markers, 3))
        new_mask = tf.cond(has_markers, lambda: _find_main_region(remaining), lambda: breast)
        remaining = tf.ensure_shape(remaining, foreground.shape)
        return remaining, tf.ensure_shape(new_mask, breast.shape), has_markers

    return tf.while_loop(
        lambda _k, _b, has_markers: has_markers, remove_step, (foreground, breast, True), maximum_iterations=3
    )[1]


def _run_if_any(mask: tf.Tensor, function: Callable[[], tf.Tensor]) -> tf.Tensor:
    return tf.cond(tf.reduce_any(mask), function, lambda: mask)


def _find_lead_markers(grey: tf.Tensor, breast: tf.Tensor, rim: tf.Tensor) -> tf.Tensor:
    """Return the bright components on `rim` that a dark gap separates from the tissue.

    Applies only if the skin is dark, as on film: in a processed digital image the skin is such a component.
    """

    def find_markers() -> tf.Tensor:
        max_outline = 0.15 * tf.reduce_sum(tf.cast(rim, tf.float32))
        markers, interior = tf.zeros_like(breast), m.erode(breast & ~m.get_border(breast), _MAX_MARKER_DEPTH)
        for level in _MARKER_THRESHOLDS:
            regions = m.Regions(grey > level)
            is_bright = regions.count(grey > level + 0.2) >= _MIN_MARKER_AREA
            outline = regions.count(rim)
            is_shallow = regions.count(interior) < 0.25 * regions.count(breast)
            is_on_rim = (outline > 0) & (outline < max_outline)
            markers |= regions.select(is_bright & is_shallow & is_on_rim & ~regions.has_max_overlap(breast))
        return markers

    has_dark_skin = m.get_quantiles(grey[rim], [0.3])[0] < _MAX_SKIN_LEVEL
    return tf.cond(has_dark_skin, find_markers, lambda: tf.zeros_like(breast))


def _find_plates(grey: tf.Tensor, breast: tf.Tensor, rim: tf.Tensor) -> tf.Tensor:
    """Return the white, sharp-edged components on `rim`: burned-in boxes and lead plates."""
    white = tf.reduce_max(grey)
    plateau = grey > 0.9 * white

    def select_plates() -> tf.Tensor:
        regions = m.Regions(m.dilate(plateau, 3))
        surround = ~m.dilate(plateau, 2)
        is_sharp = regions.count(surround & (grey < 0.6 * white)) > 0.9 * regions.count(surround)
        is_thick = regions.count(m.erode(plateau, 2)) > 0
        is_small = regions.count(plateau) < 0.1 * tf.reduce_sum(tf.cast(breast, tf.float32))
        on_rim = regions.count(rim & plateau) > 0
        return plateau & regions.select(is_sharp & is_thick & is_small & on_rim)

    return _run_if_any(rim & plateau, select_plates)


def _find_muscle(candidates: tf.Tensor, breast: tf.Tensor) -> tf.Tensor:
    """Return the `candidates` on the chest wall, except those mostly outside `breast` (film edges)."""
    x0, _, x1, _ = tf.unstack(m.get_bounding_box(breast))
    columns = tf.range(tf.shape(breast)[1])
    chest_wall = breast & tf.where(is_chest_wall_on_right(breast), columns >= x1 - 6, columns < x0 + 6)
    regions = m.Regions(candidates)
    return regions.select((regions.count(chest_wall) > 0) & (regions.count(breast) > regions.count(~breast)))
