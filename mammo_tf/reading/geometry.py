"""Coordinate mappings between the stored image, its normalized form and the model input."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image


class StorageGeometry(NamedTuple):
    """How a stored image differs from its normalized form. Boxes are x0, y0, x1, y1."""

    size: tuple[int, int]
    """Rows and columns of the stored image."""
    upside_down: bool = False
    pixel_aspect: float = 1.0
    """The height of a stored pixel divided by its width."""

    @property
    def normalized_size(self) -> tuple[int, int]:
        """Rows and columns after the axis with the finer spacing is resampled to the coarser spacing."""
        rows, columns = self.size
        return round(rows * min(self.pixel_aspect, 1)), round(columns / max(self.pixel_aspect, 1))

    def normalize_pixels(self, pixels: NDArray[np.uint16]) -> NDArray[np.uint16]:
        """Return the stored `pixels` upright and square."""
        pixels = self.flip(pixels)
        if self.normalized_size == self.size:
            return pixels
        size, min_value = self.normalized_size[::-1], pixels.min()
        resampled = np.asarray(
            Image.fromarray(pixels.astype(np.float32)).resize(size, Image.Resampling.LANCZOS)
        )
        # The filter would spread tissue into a black background, and so move the outline of the breast.
        background = Image.fromarray((pixels == min_value).astype(np.float32)).resize(
            size, Image.Resampling.BOX
        )
        resampled = np.where(
            np.asarray(background) >= 0.5, min_value, resampled.clip(min_value, pixels.max())
        )
        return np.asarray(np.rint(resampled), np.uint16)

    def flip(self, grid: NDArray[Any]) -> NDArray[Any]:
        """Reverse the rows of `grid`, such as a heat map, if the image is stored upside down."""
        return grid[::-1] if self.upside_down else grid

    def normalize_boxes(self, boxes: ArrayLike) -> NDArray[np.int32]:
        """Map `boxes` [..., 4] from the stored image to the normalized image."""
        return self._map_boxes(boxes, self.size, self.normalized_size)

    def restore_boxes(self, boxes: ArrayLike) -> NDArray[np.int32]:
        """Map `boxes` [..., 4] from the normalized image to the stored image."""
        return self._map_boxes(boxes, self.normalized_size, self.size)

    def _map_boxes(
        self, boxes: ArrayLike, source_size: tuple[int, int], target_size: tuple[int, int]
    ) -> NDArray[np.int32]:
        """Map `boxes` from `source_size` to `target_size`. All-zero boxes are padding and stay zero."""
        corners = np.asarray(boxes)
        x0, y0, x1, y1 = np.moveaxis(corners * np.tile(np.divide(target_size, source_size)[::-1], 2), -1, 0)
        if self.upside_down:
            y0, y1 = target_size[0] - y1, target_size[0] - y0
        mapped = np.rint(np.stack([x0, y0, x1, y1], -1))
        return np.where(corners.any(-1, keepdims=True), mapped, 0).astype(np.int32)


class InputGeometry(NamedTuple):
    """The crop, stretch and flips between an original's pixels and a model input, in both directions.

    Input coordinates are fractions of the input's width and height, so they apply to any grid that covers
    it. The fields may have leading batch axes. `ops` is the module of the arrays: NumPy or TensorFlow.
    """

    region: Any
    """[..., 4] floats: the box of the original that the input shows."""
    mirrored: Any = False
    upside_down: Any = False
    ops: Any = np

    def to_original_boxes(self, boxes: Any) -> Any:
        """Map `boxes` [..., count, 4] from input coordinates to the original's pixels."""
        origin, extent = self._get_origin_and_extent()
        return origin + self._flip_boxes(boxes) * extent

    def to_input_boxes(self, boxes: Any) -> Any:
        """Map `boxes` [..., count, 4] from the original's pixels to input coordinates."""
        origin, extent = self._get_origin_and_extent()
        return self._flip_boxes((boxes - origin) / extent)

    def flip_grid(self, grid: Any) -> Any:
        """Convert `grid` [..., rows, columns] over `region` between the two orientations, either way."""
        grid = self._select(self.mirrored, grid[..., ::-1], grid)
        return self._select(self.upside_down, grid[..., ::-1, :], grid)

    def _get_origin_and_extent(self) -> tuple[Any, Any]:
        x0, y0, x1, y1 = (self.region[..., None, index] for index in range(4))
        return self.ops.stack([x0, y0] * 2, -1), self.ops.stack([x1 - x0, y1 - y0] * 2, -1)

    def _flip_boxes(self, boxes: Any) -> Any:
        for is_flipped, start in ((self.mirrored, 0), (self.upside_down, 1)):
            corners = [boxes[..., index] for index in range(4)]
            corners[start], corners[start + 2] = 1 - corners[start + 2], 1 - corners[start]
            boxes = self._select(is_flipped, self.ops.stack(corners, -1), boxes)
        return boxes

    def _select(self, flag: Any, if_true: Any, if_false: Any) -> Any:
        if isinstance(flag, bool):  # a constant needs no op in a graph
            return if_true if flag else if_false
        return self.ops.where(self.ops.expand_dims(self.ops.expand_dims(flag, -1), -1), if_true, if_false)
