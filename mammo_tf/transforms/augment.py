"""Seeded rotations and flips, for training images only."""

import math

from mammo_tf.framework import tf


def rotate_image(image: tf.Tensor, degrees: tf.Tensor) -> tf.Tensor:
    """Rotate `image` [rows, columns, 1] anticlockwise by `degrees`, filling the corners with 0."""
    size = tf.shape(image)[:2]
    y, x = tf.unstack((tf.cast(size, tf.float32) - 1) / 2)
    cos, sin = tf.cos(degrees * math.pi / 180), tf.sin(degrees * math.pi / 180)
    transform = [cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y, 0.0, 0.0]
    rotated = tf.raw_ops.ImageProjectiveTransformV3(
        images=image[None],
        transforms=[transform],
        output_shape=size,
        fill_value=0.0,
        interpolation="BILINEAR",
    )
    return tf.ensure_shape(rotated[0], image.shape)


def augment_image(
    image: tf.Tensor,
    copy_index: tf.Tensor,
    seed: tf.Tensor,
    *,
    angles: tuple[float, ...],
    jitter: float,
    flips: bool,
) -> tf.Tensor:
    """Return augmented copy `copy_index` of `image`. Copy 0 is the unchanged image.

    Copies cycle through `angles`, and with `flips` repeat flipped horizontally, then vertically.
    Each is rotated further by up to `jitter` degrees, drawn with `seed`, an integer pair.
    """
    copy_index = tf.cast(copy_index, tf.int32)

    def transform_image() -> tf.Tensor:
        flip_index = copy_index // len(angles) % 3 if flips else tf.constant(0)
        mirrored = tf.switch_case(flip_index, [lambda: image, lambda: image[:, ::-1], lambda: image[::-1]])
        degrees = tf.gather(tf.constant(angles, tf.float32), copy_index % len(angles))
        return rotate_image(mirrored, degrees + tf.random.stateless_uniform([], seed, -jitter, jitter))

    return tf.cond(copy_index == 0, lambda: image, transform_image)
