"""In-graph request validation and image decoding. TensorFlow Serving does no validation itself."""

from mammo_tf.framework import tf
from mammo_tf.reading import mammogram as limits
from mammo_tf.transforms.content import ACCEPTED, VERDICTS
from mammo_tf.transforms.model_input import ModelInput

MAX_BATCH_SIZE = 64
_PNG_PREFIX = b"\x89PNG\r\n\x1a\n\x00\x00\x00\rIHDR"


def _assert_that(value: tf.Tensor, condition: tf.Tensor, message: str | tf.Tensor) -> tf.Tensor:
    """Return `value` with a control dependency that asserts `condition` with `message`."""
    with tf.control_dependencies([tf.raw_ops.Assert(condition=condition, data=[message])]):
        return tf.identity(value)


def check_batch(images: tf.Tensor, spacing: tf.Tensor, shapes: tf.Tensor | None = None) -> tf.Tensor:
    """Return `images`, gated on assertions of the batch size, input lengths and `spacing` range."""
    images, spacing = tf.ensure_shape(images, [None]), tf.ensure_shape(spacing, [None])
    count = tf.size(images)
    sizes_match = tf.size(spacing) == count
    if shapes is not None:
        sizes_match &= tf.size(tf.ensure_shape(shapes, [None, 2])) == 2 * count
    images = _assert_that(images, sizes_match, "every input must have one entry for each image")
    images = _assert_that(
        images, (count >= 1) & (count <= MAX_BATCH_SIZE), f"a request must have 1 to {MAX_BATCH_SIZE} images"
    )
    is_valid = (spacing == 0) | ((spacing >= limits.MIN_SPACING_MM) & (spacing <= limits.MAX_SPACING_MM))
    return _assert_that(images, tf.reduce_all(is_valid), f"{limits.SPACING_RULE}, or 0 if unknown")


def _is_valid_size(size: tf.Tensor) -> tf.Tensor:
    has_valid_sides = tf.reduce_all((size >= limits.MIN_SIDE) & (size <= limits.MAX_SIDE))
    return has_valid_sides & (tf.reduce_prod(size) <= limits.MAX_PIXELS)


def _assert_not_blank(pixels: tf.Tensor) -> tf.Tensor:
    return _assert_that(pixels, tf.reduce_min(pixels) != tf.reduce_max(pixels), limits.BLANK_ERROR)


def decode_png(content: tf.Tensor) -> tf.Tensor:
    """Decode the greyscale PNG `content`, after validating its format and size."""
    # tf.io.decode_png also accepts JPEG and GIF, and allocates any size that the header declares.
    content = _assert_that(content, tf.strings.substr(content, 0, 16) == _PNG_PREFIX, "image is not a PNG")
    size = tf.io.decode_raw(tf.strings.substr(content, 16, 8), tf.int32, little_endian=False, fixed_length=8)
    content = _assert_that(content, _is_valid_size(size), limits.SIZE_RULE)
    channels = tf.io.decode_png(content, dtype=tf.uint16)

    def get_grey_channel() -> tf.Tensor:
        is_grey = tf.reduce_all(channels[..., 1:3] == channels[..., :1])
        return _assert_that(channels, is_grey, limits.COLOUR_ERROR)[..., 0]

    return _assert_not_blank(tf.cond(tf.shape(channels)[2] >= 3, get_grey_channel, lambda: channels[..., 0]))


def decode_raw(content: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """Decode `content` as little-endian uint16 pixels, after validating `size`."""
    content = _assert_that(content, _is_valid_size(size), limits.SIZE_RULE)
    has_valid_length = tf.strings.length(content) == 2 * tf.reduce_prod(size)
    content = _assert_that(content, has_valid_length, "pixels must have 2 bytes for each pixel of shape")
    return _assert_not_blank(tf.reshape(tf.io.decode_raw(content, tf.uint16), [size[0], size[1]]))


def check_content(model_input: ModelInput, *, crops_only: bool) -> ModelInput:
    """Return `model_input`, gated on an assertion that its image passed the content check.

    With `crops_only`, a whole mammogram is rejected.
    """
    verdict = model_input.content.verdict
    causes = [limits.CONTENT_ERRORS.get(name, "") for name in VERDICTS]
    if crops_only:
        verdict = tf.where(model_input.content.is_whole, VERDICTS.index("whole"), verdict)
    pixels = _assert_that(model_input.pixels, verdict == ACCEPTED, tf.gather(causes, verdict))
    return model_input._replace(pixels=pixels)
