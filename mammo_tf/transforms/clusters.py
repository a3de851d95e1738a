"""The cluster finder: ranked boxes around groups of calcifications."""

from mammo_tf.framework import tf
from mammo_tf.transforms import morphology as m
from mammo_tf.transforms import spot_network
from mammo_tf.transforms.breast import Breast

BOX_MM = 30.0
MIN_SCORE = 0.0
MAX_SPACING_MM = 0.35  # above this spacing, a calcification is smaller than one pixel
_MARGIN_PATCHES = 4
BACKGROUND_LOGIT = -8.0  # the logit of normal tissue
_MAX_SIDE = 4096
_MAX_IOU = 0.25
_PATCH_MM = spot_network.SPACING_MM * spot_network.PATCH_STRIDE


def _get_search_mask(breast: Breast) -> tf.Tensor:
    """Return the mask of `breast` without the skin and the dark rim below it, where film dust shows most."""
    thumbnail, mask = breast
    low, median = tf.unstack(m.get_quantiles(thumbnail[mask], [0.01, 0.5]))
    is_bright = thumbnail > low + 0.35 * (median - low)
    return m.erode(mask & ~m.get_border(mask), 3) & (m.erode(mask, 14) | is_bright)


def _fill_dropped_lines(image: tf.Tensor) -> tf.Tensor:
    """Interpolate the rows that a scanner dropped, which would cause false contrast in adjacent rows."""
    padded = tf.concat([image[1:2], image, image[-2:-1]], 0)
    neighbours = tf.minimum(padded[:-2], padded[2:])
    return tf.where(image < neighbours / 2, neighbours, image)


# A separate graph, because TensorFlow does not fuse a ReLU into a convolution inside tf.cond.
@m.share_graph(tf.TensorSpec([1, None, None, 1]))
def _run_network(contrast: tf.Tensor) -> tf.Tensor:
    # The network was trained on clusters away from the input's edges, so the input is padded.
    margin = [_MARGIN_PATCHES * spot_network.PATCH_STRIDE] * 2
    padded = tf.pad(contrast, [[0, 0], margin, margin, [0, 0]])
    _, logits = spot_network.compute_logits(padded, spot_network.load_weights())
    return logits[0, _MARGIN_PATCHES:-_MARGIN_PATCHES, _MARGIN_PATCHES:-_MARGIN_PATCHES, 0]


def compute_cluster_logits(
    pixels: tf.Tensor, breast: Breast, spacing_mm: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return a grid of per-patch cluster logits, and the box in `pixels` that the grid covers."""
    mask_box = m.get_bounding_box(breast.mask)
    box = m.scale_box(mask_box, m.get_size(breast.mask), m.get_size(pixels))
    region = _fill_dropped_lines(tf.cast(m.crop(pixels, box), tf.float32))
    grid_size = tf.cast(tf.round(tf.cast(m.get_size(region), tf.float32) * spacing_mm / _PATCH_MM), tf.int32)
    grid_size = tf.clip_by_value(grid_size, 1, _MAX_SIDE // spot_network.PATCH_STRIDE)
    size = grid_size * spot_network.PATCH_STRIDE
    search_mask = tf.cast(m.crop(_get_search_mask(breast), mask_box), tf.float32)
    tissue = tf.cast(m.resize(search_mask, size) > 0.5, tf.float32)
    resampled = m.resample(region, size)
    contrast = spot_network.compute_local_contrast(resampled[None, ..., None], tissue[None, ..., None])
    return tf.where(m.resize(search_mask, grid_size) > 0.5, _run_network(contrast), BACKGROUND_LOGIT), box


def find_clusters(
    pixels: tf.Tensor, breast: Breast, spacing_mm: tf.Tensor, max_boxes: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return up to `max_boxes` boxes [n, 4] and their scores of at least MIN_SCORE, in descending order."""

    def find_boxes() -> tuple[tf.Tensor, tf.Tensor]:
        logits, grid_box = compute_cluster_logits(pixels, breast, spacing_mm)
        scores = m.blur_image(logits, 1)
        local_maxima = tf.nn.max_pool2d(scores[None, ..., None], 3, 1, "SAME")[0, ..., 0]
        peaks = tf.where((scores >= MIN_SCORE) & (scores == local_maxima))
        corner, extent = tf.cast(grid_box[:2], tf.float32), tf.cast(grid_box[2:] - grid_box[:2], tf.float32)
        grid_size, scores = tf.cast(m.get_size(logits)[::-1], tf.float32), tf.gather_nd(scores, peaks)
        centres = corner + tf.gather_nd(_compute_centroids(logits), peaks) * extent / grid_size
        boxes = make_square_boxes(centres, BOX_MM / spacing_mm, m.get_size(pixels))
        indices = tf.image.non_max_suppression(tf.cast(boxes, tf.float32), scores, max_boxes, _MAX_IOU)
        return tf.gather(boxes, indices), tf.gather(scores, indices)

    boxes, scores = tf.cond(
        spacing_mm <= MAX_SPACING_MM, find_boxes, lambda: (tf.zeros([0, 4], tf.int32), tf.zeros([0]))
    )
    return boxes, scores


def _compute_centroids(logits: tf.Tensor) -> tf.Tensor:
    """Return for each patch the x and y centroid of softplus(`logits`) in a window of BOX_MM."""
    weights = tf.nn.softplus(logits)
    radius = int(BOX_MM / 2 / _PATCH_MM)
    y, x = (tf.range(tf.cast(side, tf.float32)) + 0.5 for side in tf.unstack(m.get_size(logits)))
    moments = [m.blur_image(weights * coords, radius) for coords in (x, y[:, None])]
    return tf.stack(moments, -1) / m.blur_image(weights, radius)[..., None]


def make_square_boxes(centres: tf.Tensor, side: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """Return squares of at most `side` pixels at `centres`, shifted to lie inside an image of `size`."""
    sides = tf.clip_by_value(tf.fill([2], tf.cast(side - 1e-3, tf.int32)), 1, size[::-1])
    starts = tf.maximum(tf.minimum(tf.cast(tf.round(centres), tf.int32) - sides // 2, size[::-1] - sides), 0)
    return tf.concat([starts, starts + sides], -1)
