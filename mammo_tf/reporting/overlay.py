"""Draws a model's findings, heat map or box on the image that it scored."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from mammo_tf.errors import ImageError
from mammo_tf.reading.geometry import InputGeometry
from mammo_tf.reading.mammogram import Mammogram
from mammo_tf.reporting.marks import COLOURS, Mark, Outline, get_line_height, lay_out_marks

FONT_SCALE = 0.85
"""Font size as a fraction of the line height."""
_BOX_COLOUR = (0, 200, 255)
_TINT = np.array([1, -0.377, -0.686], np.float32)  # orange, with a luminance of 0 by ITU-R BT.601
_MAX_TINT, _MIN_HEAT = 70, 0.1
_LEGEND_GREY = 140


def extract_visible_tissue(mammogram: Mammogram) -> NDArray[np.uint16] | None:
    """Return the breast without markers, or None if there is none or the header declares burned-in text.

    Text of any grey level may overlap tissue, where masking it could also hide a lesion.
    """
    from mammo_tf.transforms.content import extract_breast  # imports TensorFlow; clients may not need it

    try:
        return None if mammogram.burned_in_text else extract_breast(mammogram.pixels, allow_crop=True)
    except ImageError:
        return None


def to_grey(pixels: NDArray[np.uint16]) -> Image.Image:
    """Convert `pixels` to an 8-bit image, stretched to the full grey range."""
    step = max(pixels.shape) // 512 + 1
    black, white = np.quantile(pixels[::step, ::step], [0.001, 0.9995])
    lut = np.clip((np.arange(2**16) - black) * 255 / max(white - black, 1), 0, 255).astype(np.uint8)
    return Image.fromarray(lut[pixels])


def render_overlay(
    pixels: NDArray[np.uint16],
    *,
    marks: Iterable[Mark] = (),
    region: Sequence[int] = (),
    heatmap: NDArray[Any] | None = None,
    max_side: int | None = None,
    crop: Sequence[int] = (),
) -> Image.Image:
    """Render `crop` or all of `pixels`, with `marks`, and with `heatmap` over `region` or its outline."""
    left, top, right, bottom = crop or (0, 0, *pixels.shape[::-1])
    grey, geometry = (
        to_grey(pixels[top:bottom, left:right]),
        InputGeometry(np.array([left, top, right, bottom])),
    )
    if max_side:
        grey.thumbnail((max_side, max_side))
    image, marks = grey.convert("RGB"), list(marks)
    boxes = np.array([region or (0, 0, 0, 0), *(mark.box for mark in marks)])
    region_box, *mark_boxes = (geometry.to_input_boxes(boxes) * (image.size * 2)).round(6).tolist()
    x0, y0, x1, y1 = map(round, region_box)
    if x1 > x0 and y1 > y0:
        if heatmap is None:
            width = 1 + max(image.size) // 400
            ImageDraw.Draw(image).rectangle((x0, y0, x1 - 1, y1 - 1), outline=_BOX_COLOUR, width=width)
        else:
            heat = Image.fromarray(heatmap.astype("f4")).resize((x1 - x0, y1 - y0), Image.Resampling.BICUBIC)
            image.paste(_apply_tint(np.asarray(grey.crop((x0, y0, x1, y1))), np.asarray(heat)), (x0, y0))
            _draw_legend(image)
    scaled_marks = (mark._replace(box=box) for mark, box in zip(marks, mark_boxes, strict=True))
    draw_outlines(image, lay_out_marks(scaled_marks, image.size))
    return image


def draw_outlines(image: Image.Image, outlines: Iterable[Outline]) -> None:
    """Draw thin `outlines` and their labels on the RGB `image`."""
    draw, line_height = ImageDraw.Draw(image), get_line_height(image.size)
    for (x0, y0, x1, y1), kind, labels, label_box in outlines:
        draw.rectangle((x0, y0, x1 - 1, y1 - 1), outline=COLOURS[kind], width=max(round(line_height / 14), 1))
        for index, label in enumerate(labels):
            position = (label_box[0], label_box[1] + index * line_height)
            _draw_text(draw, position, label, line_height, COLOURS[kind])


def _draw_text(
    draw: ImageDraw.ImageDraw,
    position: tuple[float, float],
    text: str,
    line_height: float,
    colour: Any,
    anchor: str = "la",
) -> None:
    size, stroke = FONT_SCALE * line_height, max(round(line_height / 14), 1)
    draw.text(position, text, colour, anchor=anchor, font_size=size, stroke_width=stroke, stroke_fill="black")


def _apply_tint(grey: NDArray[np.uint8], heat: NDArray[Any]) -> Image.Image:
    """Tint `grey` in proportion to `heat`, preserving its detail."""
    strength = np.clip((heat - _MIN_HEAT) * (_MAX_TINT / (1 - _MIN_HEAT)), 0, _MAX_TINT)
    strength = np.minimum(strength, grey / -_TINT.min())
    # The red channel saturates at white, so bright greys are compressed. Clipping them would hide a mass.
    base = grey - np.maximum(grey / np.float32(127.5) - 1, 0) * strength * 0.7
    channels = (np.clip(np.rint(base + strength * weight), 0, 255).astype(np.uint8) for weight in _TINT)
    return Image.merge("RGB", list(map(Image.fromarray, channels)))


def _draw_legend(image: Image.Image) -> None:
    """Draw the colour scale in the corner of `image` with the least tissue."""
    line_height = get_line_height(image.size)
    width, height = round(7 * line_height), round(3 * line_height)
    corners = [
        (x, y)
        for y in (image.height - height, round(line_height / 2))
        for x in (round(line_height / 2), image.width - width - round(line_height / 2))
    ]
    x, y = min(corners, key=lambda xy: np.asarray(image.crop((*xy, xy[0] + width, xy[1] + height))).sum())
    scale = np.tile(np.linspace(0, 1, width), (round(line_height / 2), 1))
    tinted_scale = _apply_tint(np.full(scale.shape, _LEGEND_GREY, np.uint8), scale)
    image.paste(tinted_scale, (x, round(y + 1.1 * line_height)))
    draw = ImageDraw.Draw(image)
    _draw_text(draw, (x, y), "like a lesion", line_height, "white")
    for fraction, anchor in ((0, "la"), (0.5, "ma"), (1, "ra")):
        position = (x + fraction * width, y + 1.6 * line_height)
        _draw_text(draw, position, f"{fraction:g}", line_height, "white", anchor)
