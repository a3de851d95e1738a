"""Frames and padding. Later steps receive only the content inside them, so a border changes no prediction."""

from mammo_tf.framework import tf
from mammo_tf.reading.mammogram import MIN_SIDE
from mammo_tf.transforms import morphology as m

# A frame that was scanned or compressed varies by this fraction of the grey range, and ends in a step.
_FRAME_TOLERANCE, _MIN_STEP, _MIN_STEP_LENGTH = 0.12, 0.5, 0.25
_TRANSITION_PIXELS = 2
_SAMPLES_PER_LINE = 128
_MAX_STEPS = 64
_INWARD_SIGNS = (1, 1, -1, -1)  # for the sides of a box: left, top, right and bottom


def find_content_box(pixels: tf.Tensor) -> tf.Tensor:
    """Return the box inside all borders of `pixels`, or the whole image if too little would remain."""
    full_box = tf.concat([[0, 0], m.get_size(pixels)[::-1]], 0)
    box = _keep_if_large(_strip_uniform_lines(pixels, full_box), full_box)
    content = m.crop(pixels, box)
    samples = (2 * tf.range(_SAMPLES_PER_LINE) + 1) * m.get_size(content)[:, None] // (2 * _SAMPLES_PER_LINE)
    rows = tf.cast(tf.gather(content, samples[1], axis=1), tf.float32)
    columns = tf.transpose(tf.cast(tf.gather(content, samples[0]), tf.float32))
    grey_range = tf.reduce_max(rows) - tf.reduce_min(rows)
    sides = (columns, rows, columns[::-1], rows[::-1])
    widths = tf.stack([_measure_frame(lines, grey_range) for lines in sides])
    # The blurred inner edge of a closed frame would enclose the background as if it were tissue.
    widths += tf.where(tf.reduce_all(widths > 0), _TRANSITION_PIXELS, 0)
    return _keep_if_large(box + widths * _INWARD_SIGNS, box)


def _keep_if_large(box: tf.Tensor, fallback: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.reduce_all(box[2:] - box[:2] >= MIN_SIDE), box, fallback)


def _strip_uniform_lines(pixels: tf.Tensor, box: tf.Tensor) -> tf.Tensor:
    """Remove outer lines of one value until none is left. The result does not depend on their order."""

    def strip_side(box: tf.Tensor, side: tf.Tensor, clean_side_count: tf.Tensor) -> tuple[tf.Tensor, ...]:
        width = _measure_uniform_border(pixels, box, side)
        inner = tf.ensure_shape(box + tf.one_hot(side, 4, dtype=tf.int32) * _INWARD_SIGNS * width, [4])
        return inner, (side + 1) % 4, tf.where(width > 0, 0, clean_side_count + 1)

    start = (tf.ensure_shape(box, [4]), 0, 0)
    return tf.while_loop(
        lambda _box, _side, clean_count: clean_count < 4, strip_side, start, maximum_iterations=_MAX_STEPS
    )[0]


def _measure_uniform_border(pixels: tf.Tensor, box: tf.Tensor, side: tf.Tensor) -> tf.Tensor:
    """Return how many lines at one `side` of `box` share one value. At least one line is left.

    This is a binary search, because reducing a whole image along its columns takes ten times as long.
    """
    on_axis, direction = tf.range(4) % 2 == side % 2, tf.gather(_INWARD_SIGNS, side)

    def get_lines(start: tf.Tensor, end: tf.Tensor) -> tf.Tensor:
        start_edge, end_edge = box[side] + direction * start, box[side] + direction * end
        span = tf.repeat([tf.minimum(start_edge, end_edge), tf.maximum(start_edge, end_edge)], 2)
        return m.crop(pixels, tf.where(on_axis, span, box))

    value = get_lines(0, 1)[0, 0]

    def bisect_range(low: tf.Tensor, high: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        middle = tf.minimum((low + high + 1) // 2, 2 * low + 1)
        lines = get_lines(low, middle)
        is_uniform = (tf.reduce_min(lines) == value) & (tf.reduce_max(lines) == value)
        return tf.where(is_uniform, middle, low), tf.where(is_uniform, high, middle - 1)

    line_count = box[side % 2 + 2] - box[side % 2]
    return tf.while_loop(tf.less, bisect_range, (0, line_count - 1))[0]


def _measure_frame(lines: tf.Tensor, grey_range: tf.Tensor) -> tf.Tensor:
    """Return the width of a nearly uniform frame at the start of `lines` [count, samples], or 0."""
    deviations = tf.abs(lines - tf.reduce_mean(lines[0]))
    in_frame = tf.reduce_max(deviations, 1) <= _FRAME_TOLERANCE * grey_range
    frame_width = tf.argmin(tf.cast(in_frame, tf.int32), output_type=tf.int32)
    width = tf.minimum(frame_width + _TRANSITION_PIXELS, tf.shape(lines)[0] - 1)
    step_length = tf.reduce_mean(tf.cast(deviations[width] > _MIN_STEP * grey_range, tf.float32))
    return tf.where(step_length >= _MIN_STEP_LENGTH, frame_width, 0)


def measure_margins(box: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """Return the left, top, right and bottom margin of `box` in an image of `size`."""
    return tf.concat([box[:2], size[::-1] - box[2:]], 0)
