"""The content check: whether an image is a full mammogram, is inverted, or shows an implant.

It is the first step of every whole-image transform, in training, in the export and in the commands.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mammo_tf.errors import ImageError
from mammo_tf.framework import tf
from mammo_tf.reading.mammogram import CONTENT_ERRORS
from mammo_tf.transforms import borders, content_network
from mammo_tf.transforms import morphology as m
from mammo_tf.transforms.breast import Breast, find_breast, make_thumbnail, remove_markers
from mammo_tf.transforms.metal import fill_metal, find_metal, measure_hidden_fraction, remove_outer_metal

VERDICTS = (*content_network.KINDS, "saturated", "whole")
ACCEPTED = VERDICTS.index("mammogram")
# Photographs and crops seldom have a flat, dark background, and nearly all mammograms have one.
_MIN_PROBABILITY, _MIN_PROBABILITY_NO_BACKGROUND = 0.2, 0.9
_MIN_CROP_CONFIDENCE = 0.99
_MIN_SUBTRACTED_LOG_ODDS = 7.0  # real low-contrast mammograms reach 4.8
_CLIPPING_TOLERANCE = 0.004  # of the grey range: one level of an 8-bit image
_MAX_CLIPPED, _MAX_CLIPPED_WITH_IMPLANT = 0.5, 0.8
# A decoder fills missing rows with a constant, which truncates the breast where it is still wide.
_MIN_FILLED_HEIGHT, _MIN_CUT_WIDTH = 0.15, 0.7


class Content(NamedTuple):
    """The result of the content check for one image."""

    verdict: tf.Tensor
    """An index into VERDICTS."""
    inverted: tf.Tensor
    implant: tf.Tensor
    hidden_fraction: tf.Tensor
    """The fraction of the breast that large metal objects occlude."""
    is_whole: tf.Tensor
    """Whether the image shows a whole breast."""


class ValidatedImage(NamedTuple):
    """An image with borders removed and polarity corrected, its breast mask, and the check's result."""

    pixels: tf.Tensor
    breast: Breast
    content: Content
    margins: tf.Tensor
    """The widths of the borders that were removed: left, top, right and bottom."""
    metal: tf.Tensor
    """The mask of metal objects in the thumbnail."""

    @property
    def tissue(self) -> Breast:
        """`breast` with `metal` removed from its mask."""
        return self.breast._replace(mask=self.breast.mask & ~self.metal)

    @property
    def offset(self) -> tf.Tensor:
        """The offset from a box in `pixels` to the same box in the original image."""
        return tf.tile(self.margins[:2], [2])

    @property
    def detector_margins(self) -> tf.Tensor:
        """`margins` without the width that all four share. A detector has no margin at the chest wall."""
        return self.margins - tf.reduce_min(self.margins)

    @property
    def detector_size(self) -> tf.Tensor:
        """The rows and columns of the original, excluding a frame or padding on all four sides."""
        return m.get_size(self.pixels) + (self.detector_margins[:2] + self.detector_margins[2:])[::-1]


def _classify_thumbnail(thumbnail: tf.Tensor) -> content_network.Logits:
    """Return the network's logits, with `subtracted` merged into `mammogram` unless its odds are high."""
    logits, subtracted = content_network.predict_logits(thumbnail), VERDICTS.index("subtracted")
    pair = tf.gather(logits.kinds, [ACCEPTED, subtracted])
    merged = tf.tensor_scatter_nd_update(
        logits.kinds, [[ACCEPTED], [subtracted]], [tf.reduce_logsumexp(pair), -1e9]
    )
    return logits._replace(kinds=tf.where(pair[1] - pair[0] > _MIN_SUBTRACTED_LOG_ODDS, logits.kinds, merged))


@m.share_graph(tf.TensorSpec([None, None], tf.uint16))  # tracing it takes 2 s
def check_image(original: tf.Tensor) -> ValidatedImage:
    """Remove the borders of `original`, classify it, correct its polarity, and segment the breast."""
    box = borders.find_content_box(original)
    pixels, margins = m.crop(original, box), borders.measure_margins(box, m.get_size(original))
    thumbnail = make_thumbnail(pixels)
    logits = _classify_thumbnail(thumbnail)
    probability = tf.nn.softmax(logits.kinds)[ACCEPTED]
    inverted, implant = (probability >= _MIN_PROBABILITY) & (logits.inverted > 0), logits.implant > 0

    def invert_pixels() -> tuple[tf.Tensor, tf.Tensor]:
        values = tf.cast(pixels, tf.int32)
        corrected = tf.cast(tf.reduce_max(values) - values, tf.uint16)
        return corrected, make_thumbnail(corrected)

    corrected, filled = tf.cond(inverted, invert_pixels, lambda: (pixels, thumbnail))
    metal = find_metal(filled)
    filled, mask = find_breast(fill_metal(filled, metal))
    has_background = ~tf.reduce_all(mask)
    breast = Breast(filled, remove_outer_metal(metal, mask))
    is_mammogram = probability >= tf.where(has_background, _MIN_PROBABILITY, _MIN_PROBABILITY_NO_BACKGROUND)
    saturated = _measure_clipping(breast) > tf.where(implant, _MAX_CLIPPED_WITH_IMPLANT, _MAX_CLIPPED)
    accepted_verdict = tf.where(saturated, VERDICTS.index("saturated"), ACCEPTED)
    verdict = tf.where(is_mammogram, accepted_verdict, 1 + tf.argmax(logits.kinds[1:], output_type=tf.int32))
    verdict = tf.where(_is_truncated(pixels, mask, margins), VERDICTS.index("incomplete"), verdict)
    content = Content(verdict, inverted, implant, measure_hidden_fraction(metal, mask), is_mammogram)
    return ValidatedImage(corrected, breast, content, margins, metal)


def _is_truncated(pixels: tf.Tensor, mask: tf.Tensor, margins: tf.Tensor) -> tf.Tensor:
    """Return whether a uniform bottom margin, with no match at the top, cuts a wide part of the breast."""
    widths = tf.reduce_sum(tf.cast(mask, tf.float32), 1)
    filled_height = tf.cast(margins[3] - margins[1], tf.float32)
    is_filled = filled_height > _MIN_FILLED_HEIGHT * tf.cast(tf.shape(pixels)[0], tf.float32)
    return is_filled & (widths[-3] > _MIN_CUT_WIDTH * tf.reduce_max(widths)) & ~tf.reduce_all(mask)


def check_crop(pixels: tf.Tensor) -> Content:
    """Check a lesion crop. Tissue varies widely in appearance, so only documents are rejected."""
    document = VERDICTS.index("document")
    is_confident = tf.nn.softmax(_classify_thumbnail(make_thumbnail(pixels)).kinds) > _MIN_CROP_CONFIDENCE
    verdict, false = tf.where(is_confident[document], document, ACCEPTED), tf.constant(False)
    return Content(verdict, false, false, tf.constant(0.0), is_confident[ACCEPTED])


def _measure_clipping(breast: Breast) -> tf.Tensor:
    tissue = m.pad_if_empty(breast.thumbnail[breast.mask])
    low, high = tf.reduce_min(breast.thumbnail), m.get_quantiles(tissue, [0.98])[0]
    return tf.reduce_mean(tf.cast(tissue >= high - _CLIPPING_TOLERANCE * (high - low), tf.float32))


def get_verdict_error(verdict: int) -> ImageError | None:
    """Return the error for `verdict`, or None if it is ACCEPTED."""
    return None if verdict == ACCEPTED else ImageError(CONTENT_ERRORS[VERDICTS[verdict]])


@tf.function(input_signature=[tf.TensorSpec([None, None], tf.uint16)], autograph=False)
def _mask_background(pixels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    image = check_image(pixels)
    paddings = tf.transpose(tf.reshape(image.margins, [2, 2]))[::-1]
    return tf.pad(remove_markers(image.pixels, image.breast), paddings), image.content.verdict


def extract_breast(pixels: NDArray[np.uint16], *, allow_crop: bool = False) -> NDArray[np.uint16]:
    """Return `pixels` with polarity corrected and 0 outside the breast. Raise ImageError if rejected."""
    masked, verdict = _mask_background(pixels)
    if allow_crop and VERDICTS[verdict] == "crop":
        return pixels
    if error := get_verdict_error(int(verdict)):
        raise error
    return np.asarray(masked)
