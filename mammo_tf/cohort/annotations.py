"""Lesion annotations (boxes and masks) of an image, and their projection onto a patch grid."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mammo_tf.cohort.cases import Box, Case
from mammo_tf.errors import ImageError
from mammo_tf.reading.geometry import InputGeometry
from mammo_tf.reading.mammogram import BLANK_ERROR
from mammo_tf.reading.reader import read_mammogram

PatchMask = NDArray[np.float32]
BOX_OUTSIDE_IMAGE = "the middle of its box in the lesion sheet lies outside the image"
# Tolerances of the aspect ratio. Each axis of a mask is scaled separately, but a box has one scale.
MAX_MASK_STRETCH, MAX_BOX_STRETCH = 1.05, 1.01


class Annotations(NamedTuple):
    """An image's lesion boxes and masks."""

    boxes: Sequence[Box]
    masks: Sequence[Path]
    image_size: tuple[int, int]

    @classmethod
    def from_case(cls, case: Case) -> "Annotations":
        """Collect the annotations of `case`, with absolute paths so that a worker process can read them."""
        return cls(case.boxes, [path.absolute() for path in case.masks], case.header.size)


def has_same_aspect_ratio(size: Sequence[float], other_size: Sequence[float], max_stretch: float) -> bool:
    """Return whether the aspect ratios of two sizes differ by a factor of less than `max_stretch`."""
    low, high = sorted((size[0] * other_size[1], size[1] * other_size[0]))
    return high < low * max_stretch


def is_any_box_outside(boxes: Sequence[Box], image_size: Sequence[int]) -> bool:
    """Return whether the centre of any of `boxes` is outside `image_size`.

    A box may extend past the edge, but one that was drawn at another scale extends far past it.
    """
    rows, columns = image_size
    return not all(0 <= x0 + x1 <= 2 * columns and 0 <= y0 + y1 <= 2 * rows for x0, y0, x1, y1 in boxes)


def compute_patch_mask(grid: tuple[int, int], task: tuple[Annotations, InputGeometry]) -> PatchMask:
    """Compute the annotated fraction of each patch of `grid`, which covers the model input of `task`."""
    (boxes, masks, image_size), geometry = task
    if is_any_box_outside(boxes, image_size):
        raise ImageError(BOX_OUTSIDE_IMAGE)
    rectangles = [(np.ones((1, 1), np.float32), box) for box in boxes]
    rectangles += [(read_mask(path, image_size), (0, 0, *image_size[::-1])) for path in masks]
    coverage = np.zeros(grid, np.float32)
    for mask, box in rectangles:
        [(x0, y0, x1, y1)] = geometry.to_input_boxes(np.array([box]))
        rows = _compute_overlaps(grid[0], np.linspace(y0, y1, mask.shape[0] + 1))
        columns = _compute_overlaps(grid[1], np.linspace(x0, x1, mask.shape[1] + 1))
        coverage += rows @ geometry.flip_grid(mask) @ columns.T
    return np.minimum(coverage, 1)


def _compute_overlaps(patch_count: int, edges: NDArray[np.float64]) -> PatchMask:
    """Compute [patches, spans]: the fraction of each patch of [0, 1] between consecutive `edges`."""
    return np.asarray(
        np.diff(np.clip(edges * patch_count - np.arange(patch_count)[:, None], 0, 1)), np.float32
    )


def read_mask(path: Path, image_size: Sequence[int]) -> PatchMask:
    """Read the mask at `path` as 1 on the lesion and 0 elsewhere, at the file's own resolution."""
    try:
        pixels = read_mammogram(path).pixels
    except ImageError as error:
        if str(error) == BLANK_ERROR:  # images without a lesion often have a blank mask
            return np.zeros((1, 1), np.float32)
        raise ImageError(f"its mask {path.name}: {error}") from error
    if not has_same_aspect_ratio(pixels.shape, image_size, MAX_MASK_STRETCH):
        raise ImageError(f"its mask {path.name} has shape {pixels.shape}, expected the ratio of {image_size}")
    # 10% of the range is above lossy compression noise, and below the first label of a multi-label mask.
    foreground = pixels > pixels.min() + np.ptp(pixels) / 10
    if (
        foreground[[0, 0, -1, -1], [0, -1, 0, -1]].sum() > 2
        or np.mean(~foreground & (pixels > pixels.min())) > 0.2
    ):
        raise ImageError(f"its mask {path.name} does not show a bright lesion on black")
    return np.asarray(foreground, np.float32)


def read_lesion_boxes(annotations: Annotations) -> NDArray[np.float64]:
    """Return [lesions, 4]: the image's boxes, and the bounding box of each connected mask component."""
    from scipy import ndimage

    boxes, masks, image_size = annotations
    if is_any_box_outside(boxes, image_size):
        raise ImageError(BOX_OUTSIDE_IMAGE)
    all_boxes = [np.array(box, np.float64) for box in boxes]
    for mask in (read_mask(path, image_size) for path in masks):
        scale = np.tile(np.divide(image_size, mask.shape)[::-1], 2)
        regions = ndimage.find_objects(ndimage.label(mask, np.ones((3, 3)))[0])
        all_boxes += [scale * (x.start, y.start, x.stop, y.stop) for y, x in regions]
    return np.reshape(all_boxes, (-1, 4))
