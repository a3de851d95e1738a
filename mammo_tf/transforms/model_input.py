"""Conversion of an image to a fixed-size model input: the breast, a lesion's region or a crop."""

from typing import NamedTuple

from mammo_tf.framework import tf
from mammo_tf.reading.geometry import InputGeometry
from mammo_tf.reading.mammogram import WHITE
from mammo_tf.transforms import clusters, paper_roi
from mammo_tf.transforms import morphology as m
from mammo_tf.transforms.breast import Breast, is_chest_wall_on_right
from mammo_tf.transforms.content import Content, ValidatedImage, check_crop

# The long side assumed without a pixel spacing: that of the most common films and detectors.
ASSUMED_IMAGE_MM = 240.0
ASSUMED_CROP_MM = clusters.BOX_MM
# The long side of a breast's box. The largest detectors measure 430 mm.
MIN_BREAST_MM, MAX_BREAST_MM = 40.0, 450.0

Size = tuple[int, int]


class ModelInput(NamedTuple):
    """One preprocessed image, or a batch of them."""

    pixels: tf.Tensor
    """uint16 [rows, columns], 0 only where there is no tissue. Integers, so caching is lossless."""
    box: tf.Tensor
    """x0, y0, x1, y1 in the original's pixels."""
    found: tf.Tensor
    spacing_mm: tf.Tensor
    """Pixel spacing of the original, stated or estimated; 0 if the input does not depend on it."""
    mirrored: tf.Tensor
    """Whether the image was flipped horizontally."""
    calcifications: tf.Tensor
    """The cluster finder's logits for each patch of the feature map; empty unless requested."""
    content: Content

    @property
    def geometry(self) -> InputGeometry:
        """The mapping between this input and the original's pixels."""
        return InputGeometry(tf.cast(self.box, tf.float32), self.mirrored, ops=tf)


def to_network_input(inputs: tf.Tensor) -> tf.Tensor:
    """Convert a model input's pixels to floats in [0, 1], with a channel axis."""
    return tf.cast(inputs, tf.float32)[..., None] / WHITE


def choose_spacing(image: ValidatedImage, stated_mm: tf.Tensor) -> tf.Tensor:
    """Return `stated_mm`, or an estimate if that is 0 or implies a breast of an impossible size."""
    mask = image.breast.mask
    box = m.scale_box(m.get_bounding_box(mask), m.get_size(mask), m.get_size(image.pixels))
    breast_mm = stated_mm * tf.cast(tf.reduce_max(box[2:] - box[:2]), tf.float32)
    estimate_mm = ASSUMED_IMAGE_MM / tf.cast(tf.reduce_max(image.detector_size), tf.float32)
    return tf.where((breast_mm >= MIN_BREAST_MM) & (breast_mm <= MAX_BREAST_MM), stated_mm, estimate_mm)


def make_breast_input(
    image: ValidatedImage,
    size: Size,
    *,
    cropped: bool,
    stated_mm: tf.Tensor = 0.0,
    finder_grid: Size | None = None,
) -> ModelInput:
    """Return the input for a whole `image` without markers; if `cropped`, the breast, chest wall on the left.

    With `finder_grid`, the cluster finder scores each of its patches. `stated_mm` is 0 if unknown.
    """
    pixels, (thumbnail, mask) = image.pixels, image.tissue
    black, white = tf.unstack(m.get_quantiles(thumbnail[mask], [0.01, 0.999]))
    mask_box = m.get_bounding_box(mask)
    box = m.scale_box(mask_box, m.get_size(mask), m.get_size(pixels))
    frame = tf.concat([[0, 0], m.get_size(pixels)[::-1]], 0) + image.detector_margins * [-1, -1, 1, 1]
    region = box if cropped else frame
    # The breast's box in the coordinates of the input, which covers `region`.
    target = m.scale_box(box - tf.tile(region[:2], [2]), (region[2:] - region[:2])[::-1], tf.constant(size))
    target_size = (target[2:] - target[:2])[::-1]
    is_tissue = m.resize(tf.cast(m.crop(mask, mask_box), tf.float32), target_size) >= 0.5
    values = m.resample(m.crop(pixels, box), target_size)
    resized = tf.where(is_tissue, _to_grey_range(values, black, white), 0)
    resized = tf.pad(resized, [[target[1], size[0] - target[3]], [target[0], size[1] - target[2]]])
    mirrored = is_chest_wall_on_right(image.breast.mask) if cropped else tf.constant(False)
    spacing_mm, logits = tf.constant(0.0), _make_empty_logits()
    region = tf.ensure_shape(region + image.offset, [4])
    geometry = InputGeometry(region, mirrored, ops=tf)
    if finder_grid:
        spacing_mm = choose_spacing(image, stated_mm)
        logits = geometry.flip_grid(_pool_cluster_logits(pixels, image.tissue, spacing_mm, finder_grid))
    resized = tf.ensure_shape(tf.cast(geometry.flip_grid(resized), tf.uint16), size)
    return ModelInput(resized, region, tf.constant(True), spacing_mm, mirrored, logits, image.content)


def _make_empty_logits() -> tf.Tensor:
    return tf.zeros([0, 0])


def _pool_cluster_logits(pixels: tf.Tensor, breast: Breast, spacing_mm: tf.Tensor, grid: Size) -> tf.Tensor:
    def compute_logits() -> tf.Tensor:
        logits = m.blur_image(clusters.compute_cluster_logits(pixels, breast, spacing_mm)[0], 1)
        for patch_count in grid:
            source_count = tf.shape(logits)[0]
            maxima = tf.math.unsorted_segment_max(
                logits, (2 * tf.range(source_count) + 1) * patch_count // (2 * source_count), patch_count
            )
            logits = tf.transpose(tf.maximum(maxima, clusters.BACKGROUND_LOGIT))
        return logits

    is_resolvable = spacing_mm <= clusters.MAX_SPACING_MM
    logits = tf.cond(is_resolvable, compute_logits, lambda: tf.fill(grid, clusters.BACKGROUND_LOGIT))
    return tf.ensure_shape(logits, grid)


def make_crop_input(
    pixels: tf.Tensor, stated_mm: tf.Tensor, size: Size, *, stretched: bool = False
) -> ModelInput:
    """Return the input for a lesion crop. Annotations and heat maps need it `stretched` to fill `size`."""
    full_mask = tf.ones([1, 1], tf.bool)
    box = tf.concat([[0, 0], m.get_size(pixels)[::-1]], 0)
    return ModelInput(
        _resize_with_pad(pixels, full_mask, box, size, stretched=stretched),
        box,
        tf.constant(True),
        tf.where(stated_mm > 0, stated_mm, ASSUMED_CROP_MM / tf.cast(tf.reduce_max(box), tf.float32)),
        tf.constant(False),
        _make_empty_logits(),
        check_crop(pixels),
    )


def make_lesion_input(
    image: ValidatedImage,
    stated_mm: tf.Tensor,
    size: Size,
    *,
    use_paper_roi: bool,
    annotated_box: tf.Tensor | None = None,
) -> ModelInput:
    """Return the input for `annotated_box`, the paper's region or the top cluster; zeros if there is none."""
    pixels, breast, content = image.pixels, image.tissue, image.content
    spacing_mm = choose_spacing(image, stated_mm)
    if annotated_box is not None:
        # At least as large as the finder's box, so that training and serving use the same scale.
        corners = tf.cast(annotated_box - image.offset, tf.float32)
        side = tf.maximum(tf.reduce_max(corners[2:] - corners[:2]) + 1, clusters.BOX_MM / spacing_mm)
        box = clusters.make_square_boxes((corners[:2] + corners[2:]) / 2, side, m.get_size(pixels))
        found = tf.constant(True)
    elif use_paper_roi:
        box, found = paper_roi.find_paper_box(pixels, breast.mask, spacing_mm)
    else:
        boxes, _ = clusters.find_clusters(pixels, breast, spacing_mm, max_boxes=1)
        box, found = tf.reduce_sum(boxes, 0), tf.size(boxes) > 0
    resized = tf.cond(
        found, lambda: _resize_with_pad(pixels, breast.mask, box, size), lambda: tf.zeros(size, tf.uint16)
    )
    box = tf.ensure_shape(tf.where(found, box + image.offset, 0), [4])
    return ModelInput(resized, box, found, spacing_mm, tf.constant(False), _make_empty_logits(), content)


def _resize_with_pad(
    pixels: tf.Tensor, mask: tf.Tensor, box: tf.Tensor, size: Size, *, stretched: bool = False
) -> tf.Tensor:
    """Resize `box` to `size`, zero-padded unless `stretched`. `mask` covers all of `pixels`, at any size."""
    region = m.crop(pixels, box)
    extent = tf.cast(m.get_size(region), tf.float32)
    new_size = tf.maximum(tf.cast(tf.round(extent * tf.reduce_min(size / extent)), tf.int32), 1)
    new_size = tf.constant(size) if stretched else new_size
    values = m.resample(region, new_size)
    is_tissue = m.crop(mask, m.scale_box(box, m.get_size(pixels), m.get_size(mask)))
    is_tissue = m.resize(tf.cast(is_tissue, tf.float32), new_size) >= 0.5
    # The white point is the maximum, because a calcification may cover only a few pixels.
    black, white = tf.unstack(m.get_quantiles(values[is_tissue], [0.001, 1.0]))
    resized = tf.where(is_tissue, _to_grey_range(values, black, white), 0)
    padding = (size - new_size) // 2
    padded = tf.pad(resized, tf.stack([padding, size - new_size - padding], 1))
    return tf.ensure_shape(tf.cast(padded, tf.uint16), size)


def _to_grey_range(values: tf.Tensor, black: tf.Tensor, white: tf.Tensor) -> tf.Tensor:
    """Scale `values` to [1, WHITE], which makes the input independent of the bit depth."""
    scaled = tf.clip_by_value(tf.math.divide_no_nan(values - black, white - black), 0, 1)
    return 1 + tf.round(scaled * (WHITE - 1))
