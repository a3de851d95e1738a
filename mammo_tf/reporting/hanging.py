"""The hanging protocol for an exam's views: right and left back to back, CC before MLO."""

import io
import itertools
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageOps

from mammo_tf.reading.geometry import InputGeometry
from mammo_tf.reporting.marks import Box, Mark, Outline, Size, lay_out_marks
from mammo_tf.reporting.overlay import draw_outlines, to_grey

STANDARD_VIEWS = ("CC", "MLO")
_HEIGHT, _MIN_WIDTH, _CAPTION_HEIGHT, _GAP = 900, 360, 36, 24
_ENLARGED_SIDE, _ENLARGED_CONTEXT = 720, 1.6
_PAIRS_PER_ROW = 2
_FONT_SIZE, _LINE_HEIGHT = 22, 30


class Enlargement(NamedTuple):
    """A square crop around one outline, at up to the file's resolution."""

    webp: bytes
    outline: Box
    """Coordinates as fractions of the square's side."""


@dataclass(frozen=True)
class ViewImage:
    """One view, downscaled and oriented for display. It is compressed, because a worklist holds thousands."""

    webp: bytes
    size: Size
    chest_wall_on_right: bool
    height_mm: float | None
    outlines: tuple[Outline, ...]
    enlargements: tuple[Enlargement, ...]


def render_view(
    tissue: NDArray[np.uint16], marks: Sequence[Mark], *, laterality: str, spacing_mm: float | None
) -> ViewImage:
    """Render `tissue`, an upright breast on black. A right breast gets its chest wall on the right."""
    grey, (rows, columns) = to_grey(tissue), tissue.shape
    profile = np.count_nonzero(tissue[:: rows // 128 + 1], axis=0)
    tissue_columns = np.flatnonzero(profile).tolist() or range(columns)  # Pillow rejects NumPy integers
    start, stop = tissue_columns[0], tissue_columns[-1] + 1
    left_area, right_area = (part.sum() for part in np.array_split(profile[start:stop], 2))
    on_right = bool(right_area > left_area)
    width = max(stop - start + rows // 50, rows * _MIN_WIDTH // _HEIGHT)
    left = stop - width if on_right else start
    region, mirrored = (left, 0, left + width, rows), laterality == ("L" if on_right else "R")
    grey, scale = ImageOps.mirror(grey.crop(region)) if mirrored else grey.crop(region), _HEIGHT / rows
    geometry, size = InputGeometry(np.array(region), mirrored), (round(width * scale), _HEIGHT)
    boxes = geometry.to_input_boxes(np.reshape([mark.box for mark in marks], (-1, 4))) * (size * 2)
    marks = [mark._replace(box=box) for mark, box in zip(marks, boxes.tolist(), strict=True)]
    outlines = tuple(lay_out_marks(marks, size))
    enlargements = tuple(_create_enlargement(grey, np.reshape(o.box, (2, 2)) / scale) for o in outlines)
    webp = _encode_webp(grey.resize(size, Image.Resampling.HAMMING), 65)
    return ViewImage(
        webp, size, on_right != mirrored, spacing_mm and rows * spacing_mm, outlines, enlargements
    )


def _create_enlargement(grey: Image.Image, corners: NDArray[np.float64]) -> Enlargement:
    side = round(_ENLARGED_CONTEXT * np.ptp(corners, axis=0).max())
    x, y = np.rint(corners.mean(axis=0) - side / 2).astype(int).tolist()
    square = grey.crop((x, y, x + side, y + side))
    square.thumbnail((_ENLARGED_SIDE, _ENLARGED_SIDE))
    x0, y0, x1, y1 = ((corners - [x, y]) / side).ravel().tolist()
    return Enlargement(_encode_webp(square, 85), (x0, y0, x1, y1))


def _encode_webp(image: Image.Image, quality: int) -> bytes:
    image.save(stream := io.BytesIO(), "WEBP", quality=quality, method=1)
    return stream.getvalue()


class DisplayView(NamedTuple):
    """A view to display, with its caption."""

    laterality: str
    view: str
    caption: str
    image: ViewImage | None

    @property
    def is_left_tile(self) -> bool:
        """Whether the view is the left tile of a pair, as a right breast is."""
        if self.laterality in ("L", "R") or not self.image:
            return self.laterality == "R"
        return self.image.chest_wall_on_right


class Tile(NamedTuple):
    """The bounding boxes of one view and of its caption."""

    view: DisplayView
    box: Box
    caption_box: Box


class ExamLayout(NamedTuple):
    """The layout of an exam."""

    size: Size
    tiles: list[Tile]


def lay_out_exam(views: Sequence[DisplayView]) -> ExamLayout:
    """Lay out `views` in pairs, at a common scale if all of them have a pixel spacing."""
    heights_mm = [view.image.height_mm or 0 for view in views if view.image]

    def get_size(view: DisplayView) -> tuple[float, float]:
        if view.image is None:
            return _MIN_WIDTH, _HEIGHT
        scale = (view.image.height_mm or 0) / max(heights_mm) if all(heights_mm) else 1
        return view.image.size[0] * scale, _HEIGHT * scale

    pairs, tiles, max_width, top = _pair_views(views), [], 0.0, 0.0
    for start in range(0, len(pairs), _PAIRS_PER_ROW):
        right_edge, top = -float(_GAP), top + _CAPTION_HEIGHT
        for pair in pairs[start : start + _PAIRS_PER_ROW]:
            half_width = max(_MIN_WIDTH, *(get_size(view)[0] for view in pair))
            centre_x, right_edge = right_edge + _GAP + half_width, right_edge + _GAP + 2 * half_width
            for view, caption_x in zip(pair, (centre_x - half_width, centre_x), strict=True):
                width, height = get_size(view)
                x, y = centre_x - width if caption_x < centre_x else centre_x, top + (_HEIGHT - height) / 2
                caption = (caption_x, top - _CAPTION_HEIGHT, caption_x + half_width, top)
                tiles.append(Tile(view, (x, y, x + width, y + height), caption))
        max_width, top = max(max_width, right_edge), top + _HEIGHT
    return ExamLayout((round(max_width), round(top)), tiles)


def _pair_views(views: Sequence[DisplayView]) -> list[tuple[DisplayView, DisplayView]]:
    """Return a pair for each view position, and an additional pair for each retake."""
    names = sorted({view.view for view in views}, key=lambda name: (name not in STANDARD_VIEWS, name))
    pairs: list[tuple[DisplayView, DisplayView]] = []
    for name in names:
        left = [view for view in views if view.view == name and view.is_left_tile]
        right = [view for view in views if view.view == name and not view.is_left_tile]
        pairs += itertools.zip_longest(left, right, fillvalue=DisplayView("", name, "", None))
    return pairs


def draw_exam(layout: ExamLayout, lines: Sequence[str]) -> Image.Image:
    """Draw the views of `layout` with their marks, and the text `lines` below them."""
    width, height = layout.size
    lines = [part for line in lines for part in textwrap.wrap(line, int(1.8 * width / _FONT_SIZE))]
    page = Image.new("RGB", (width, height + (len(lines) + 1) * _LINE_HEIGHT))
    draw = ImageDraw.Draw(page)
    for view, (x0, y0, x1, y1), (left, top, right, bottom) in layout.tiles:
        if view.image:
            image = Image.open(io.BytesIO(view.image.webp)).convert("RGB")
            draw_outlines(image, view.image.outlines)
            page.paste(image.resize((round(x1 - x0), round(y1 - y0))), (round(x0), round(y0)))
        draw.text(((left + right) / 2, (top + bottom) / 2), view.caption, anchor="mm", font_size=_FONT_SIZE)
    for index, line in enumerate(lines):
        draw.text((_GAP / 2, height + (index + 0.5) * _LINE_HEIGHT), line, font_size=_FONT_SIZE)
    return page
