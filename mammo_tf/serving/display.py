"""The outputs with which a client masks an image for display, without running the content check itself."""

from mammo_tf.framework import tf
from mammo_tf.transforms import morphology
from mammo_tf.transforms.content import ACCEPTED, VERDICTS, ValidatedImage, check_image

_MASK_SIZE = (256, 256)


def build_display_outputs(pixels: tf.Tensor, image: ValidatedImage) -> dict[str, tf.Tensor]:
    """Return the mask of the `pixels` that may be displayed, the box that it covers, and their polarity.

    `image` is the content check of `pixels`. A crop is displayed as it is, and other rejected images not.
    """
    verdict = image.content.verdict
    is_crop = verdict == VERDICTS.index("crop")
    mask = morphology.resize(tf.cast(image.breast.mask, tf.float32), _MASK_SIZE) >= 0.5
    margins = tf.where(is_crop, 0, image.margins)
    box = tf.concat([margins[:2], morphology.get_size(pixels)[::-1] - margins[2:]], 0)
    return {
        "display_mask": tf.ensure_shape(is_crop | (mask & (verdict == ACCEPTED)), _MASK_SIZE),
        "display_box": tf.ensure_shape(box, [4]),
        "display_inverted": image.content.inverted & ~is_crop,
    }


@tf.function(input_signature=[tf.TensorSpec([None, None], tf.uint16)], autograph=False)
def compute_display_outputs(pixels: tf.Tensor) -> dict[str, tf.Tensor]:
    """Run the content check on `pixels`, and return their display outputs."""
    return build_display_outputs(pixels, check_image(pixels))
