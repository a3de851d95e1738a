"""Large metal objects, such as a pacemaker or a port. Lengths are in thumbnail pixels, about 1 mm each.

Metal is the brightest part of the image and ends in a step. A dense mass may be as bright, but it fades
towards its margin, so its edge is a ramp.
"""

from mammo_tf.framework import tf
from mammo_tf.transforms import morphology as m

_LEVELS = (0.97, 0.85)  # of the grey range; the second is for a device with visible components
_MIN_RADIUS = 8  # coarse calcifications and film edges are thinner
_MIN_BRIGHT_AREA = 0.6  # of an object; a ring marker surrounds tissue
_MAX_FRAME_CONTACT = 0.6  # relative to the outline; muscle and film edges have more
_MAX_AREA = 0.12  # of the thumbnail; breast implants are larger
_STEP_RADIUS, _RAMP_RADIUS = 2, 5
_MIN_STEP, _MIN_STEP_TO_RAMP, _MIN_STEP_OUTLINE = 0.08, 0.75, 0.75
_MIN_ENCLOSURE = 0.3  # a label that touches the skin has less tissue around it
_MARGIN, _FILL_RADIUS = 2, 30


def find_metal(thumbnail: tf.Tensor) -> tf.Tensor:
    """Return the mask of the metal objects in a `thumbnail` that shows tissue bright."""
    minimum = tf.reduce_min(thumbnail)
    grey = tf.math.divide_no_nan(thumbnail - minimum, tf.reduce_max(thumbnail) - minimum)
    return tf.reduce_any([_find_sharp_regions(grey, grey > level) for level in _LEVELS], 0)


def fill_metal(thumbnail: tf.Tensor, metal: tf.Tensor) -> tf.Tensor:
    """Return `thumbnail` with the pixels of `metal` replaced by the mean of their surroundings."""

    def fill_pixels() -> tf.Tensor:
        weights = tf.cast(~metal, tf.float32)
        means = m.average_masked(thumbnail, weights, lambda x: m.blur_image(x, _FILL_RADIUS))
        return tf.where(metal, means, thumbnail)

    return tf.cond(tf.reduce_any(metal), fill_pixels, lambda: thumbnail)


def remove_outer_metal(metal: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Return the breast's `mask` without the metal that reaches its outline, which may be a label."""

    def remove_objects() -> tf.Tensor:
        outer = m.keep_seeded_regions(metal, ~m.erode(mask, _MARGIN))
        return mask & ~(outer | (m.dilate(outer, _MARGIN) & ~m.erode(mask, _MARGIN)))

    return tf.cond(tf.reduce_any(metal), remove_objects, lambda: mask)


def measure_hidden_fraction(metal: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Return the fraction of the breast's `mask` behind `metal`. Each object is weighted by its enclosure."""

    def measure_fraction() -> tf.Tensor:
        surroundings = m.dilate(metal, 2 * _MARGIN + 1)
        regions, ring = m.Regions(surroundings), surroundings & ~m.dilate(metal, 2 * _MARGIN)
        enclosure = tf.math.divide_no_nan(regions.count(ring & mask), regions.count(ring))
        areas = tf.where(enclosure > _MIN_ENCLOSURE, enclosure * regions.count(metal & mask), 0)
        hidden_area = tf.reduce_sum(areas)
        return hidden_area / (hidden_area + tf.reduce_sum(tf.cast(mask & ~metal, tf.float32)) + 1)

    return tf.cond(tf.reduce_any(metal), measure_fraction, lambda: tf.constant(0.0))


@m.share_graph(tf.TensorSpec([None, None]), m.MASK)
def _find_sharp_regions(grey: tf.Tensor, bright: tf.Tensor) -> tf.Tensor:
    """Return the thick regions of `bright` whose outline is mostly a step, with a margin."""
    core = m.erode(m.fill_holes(bright), _MIN_RADIUS)

    def select_objects() -> tf.Tensor:
        opened = m.dilate(core, _MIN_RADIUS)
        regions, outline = m.Regions(opened), opened & ~m.erode(opened, 1)
        step, ramp = (grey - _compute_local_minimum(grey, radius) for radius in (_STEP_RADIUS, _RAMP_RADIUS))
        is_step = (step > _MIN_STEP) & (step > _MIN_STEP_TO_RAMP * ramp)
        is_sharp = regions.count(outline & is_step) > _MIN_STEP_OUTLINE * regions.count(outline)
        is_small = regions.count(opened) < _MAX_AREA * tf.cast(tf.size(grey), tf.float32)
        is_solid = regions.count(bright) > _MIN_BRIGHT_AREA * regions.count(opened)
        is_detached = regions.count(m.get_border(opened)) < _MAX_FRAME_CONTACT * regions.count(outline)
        objects = regions.select(is_sharp & is_small & is_solid & is_detached)
        corners = bright & m.dilate(objects, _MIN_RADIUS // 2)  # which the opening rounded off
        return m.dilate(objects | corners, _MARGIN)

    return tf.cond(tf.reduce_any(core), select_objects, lambda: core)


def _compute_local_minimum(grey: tf.Tensor, radius: int) -> tf.Tensor:
    negated = -grey
    for _ in range(2):  # pooling is vectorized over channels, so each axis takes that position in turn
        pooled = tf.nn.max_pool2d(negated[None, :, None, :], (2 * radius + 1, 1), 1, "SAME")
        negated = tf.transpose(pooled[0, :, 0, :])
    return -negated
