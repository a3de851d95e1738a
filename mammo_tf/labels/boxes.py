"""Parsers for lesion boxes in sheets, COCO files and public data sets."""

import plistlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.parsers.expat import ExpatError

from pydantic import BaseModel, ValidationError

from mammo_tf.errors import InputError
from mammo_tf.labels import embed
from mammo_tf.labels.classes import MISSING_VALUES, normalize_text, parse_birads
from mammo_tf.labels.layouts import COLUMN_NAMES, MINI_MIAS, read_mias_sheet
from mammo_tf.labels.sheet import Row, Sheet, check_file_size, read_sheet

Corners = tuple[float, float, float, float]
_CORNER_COLUMNS = (
    ("x0", "y0", "x1", "y1"),
    ("x1", "y1", "x2", "y2"),
    ("xmin", "ymin", "xmax", "ymax"),
    ("left", "top", "right", "bottom"),
)
# Order matters: if w and h are present, width and height describe the image.
_CORNER_AND_SIZE_COLUMNS = (
    ("x", "y", "w", "h"),
    ("x", "y", "width", "height"),
    ("left", "top", "width", "height"),
)
_BOX_COLUMNS = (*_CORNER_COLUMNS, *_CORNER_AND_SIZE_COLUMNS)
_EMBED_DICOM_BOX_COLUMN = "DCM_ROI_coords"
_EMBED_BOX_COLUMNS = (_EMBED_DICOM_BOX_COLUMN, "PNG_ROI_coords", "ROI_coords")
_VINDR_COLUMNS = ("finding_categories", "finding_birads", "breast_birads")
# The other categories are lymph nodes and changes of the skin or nipple.
_VINDR_LESIONS = re.compile(r"mass|calcification|distortion|asymmetry")
_MIAS_SIDE = 1024
_MIAS_ON_BACKGROUND = ("mdb212", "mdb214")
# Includes the data set's misspellings. Single calcifications are mostly benign, and are excluded.
_INBREAST_LESIONS = re.compile(r"mass|cluster|calcifications|distortion|ass?ymm?etry")
_INBREAST_SPICULES = re.compile(r"e?spiculated region")
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")


class SourceBox(NamedTuple):
    """A box in the coordinates of its source: x0, y0, x1, y1, with the origin at the top left."""

    location: str
    image: str
    corners: Corners
    image_size: tuple[float, float] | None = None
    """Rows and columns of the annotated image, if the source provides them."""
    on_embed_png: bool = False
    """Whether it was measured on Emory's PNG copy, which may be the mirror image of the DICOM file."""


def read_boxes(source: Path) -> list[SourceBox]:
    """Read the boxes of `source`: a sheet, a COCO file, mini-MIAS's Info.txt or INbreast's XML directory."""
    if source.is_dir():
        paths = sorted(source.glob("[!.]*.[xX][mM][lL]"))
        return [box for path in paths for box in _read_inbreast_boxes(path)]
    if source.is_file() and source.suffix.lower() == ".json":
        return list(_read_coco_boxes(source))
    if source.is_file() and source.name.lower() in MINI_MIAS.sheet_patterns:
        return list(_read_mias_boxes(source))
    known_columns = [name for names in (COLUMN_NAMES["image"], *_BOX_COLUMNS) for name in names]
    known_columns += [*_VINDR_COLUMNS, embed.PATH_COLUMN, *_EMBED_BOX_COLUMNS]
    header_advice = "the columns of a lesion sheet: image, x0, y0, x1, y1"
    sheet = read_sheet(source, known_columns, header_advice, only_known=True)
    parse_boxes = _parse_embed_boxes if sheet.has_column(embed.PATH_COLUMN) else _parse_box_columns
    return list(parse_boxes(sheet))


def _parse_box_columns(sheet: Sheet) -> Iterator[SourceBox]:
    image = next(filter(sheet.has_column, COLUMN_NAMES["image"]), "image")
    columns = max(_BOX_COLUMNS, key=lambda names: sum(map(sheet.has_column, names)))
    sheet.require_columns([image, *columns])
    is_vindr = all(map(sheet.has_column, ("finding_categories", "height", "width")))
    for row in filter(_is_vindr_lesion, sheet.rows) if is_vindr else sheet.rows:
        if not all(normalize_text(row[column]) in MISSING_VALUES for column in columns):
            x0, y0, x1, y1 = (row.get_number(column) for column in columns)
            corners = (x0, y0, x1, y1) if columns in _CORNER_COLUMNS else (x0, y0, x0 + x1, y0 + y1)
            size = (row.get_number("height"), row.get_number("width")) if is_vindr else None
            yield SourceBox(row.location, row[image], corners, size)


def _is_vindr_lesion(row: Row) -> bool:
    """Return whether `row` is a breast lesion. BI-RADS 1 to 3 count only in a breast of the same grade."""
    finding_grade, breast_grade = (parse_birads(row[name]) for name in ("finding_birads", "breast_birads"))
    is_incidental = finding_grade in ("1", "2", "3") and finding_grade != breast_grade
    return bool(_VINDR_LESIONS.search(normalize_text(row["finding_categories"]))) and not is_incidental


def _parse_embed_boxes(sheet: Sheet) -> Iterator[SourceBox]:
    """Yield the boxes of an EMBED table, whose cells hold nested lists of ymin, xmin, ymax, xmax."""
    column = next(filter(sheet.has_column, _EMBED_BOX_COLUMNS), _EMBED_BOX_COLUMNS[-1])
    sheet.require_columns([column])
    on_png = column != _EMBED_DICOM_BOX_COLUMN
    for row in sheet.rows:
        if len(numbers := list(map(float, _NUMBER.findall(row[column])))) % 4:
            raise row.create_error(column, "each box has four numbers")
        for start in range(0, len(numbers), 4):
            y0, x0, y1, x1 = numbers[start : start + 4]
            yield SourceBox(row.location, embed.get_image_name(row), (x0, y0, x1, y1), on_embed_png=on_png)


def _read_mias_boxes(path: Path) -> Iterator[SourceBox]:
    """Yield the bounding square of each circle. The y axis of mini-MIAS starts at the bottom."""
    for row in read_mias_sheet(path).rows:
        if row["radius"].isdecimal() and row["image"] not in _MIAS_ON_BACKGROUND:
            x, y, radius = row.get_number("x"), _MIAS_SIDE - row.get_number("y"), row.get_number("radius")
            corners = x - radius, y - radius, x + radius, y + radius
            yield SourceBox(row.location, row["image"], corners, (_MIAS_SIDE, _MIAS_SIDE))


def _read_inbreast_boxes(path: Path) -> Iterator[SourceBox]:
    """Yield the box of each outline in an OsiriX plist, except spiculated regions that overlap a lesion."""
    lesions, spicules = [], []
    try:
        images = plistlib.loads(_read_annotation_bytes(path))["Images"]
        for outline in (roi for image in images for roi in image["ROIs"]):
            points = [map(float, point.strip("()").split(",")) for point in outline["Point_px"]]
            if len(points) > 2:
                xs, ys = zip(*points, strict=True)
                box = SourceBox(path.name, path.stem, (min(xs), min(ys), max(xs) + 1, max(ys) + 1))
                lesions += [box] * bool(_INBREAST_LESIONS.fullmatch(normalize_text(outline["Name"])))
                spicules += [box] * bool(_INBREAST_SPICULES.fullmatch(normalize_text(outline["Name"])))
    except (ExpatError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not an OsiriX outline file, as those of INbreast are.") from error
    yield from lesions
    yield from (box for box in spicules if not any(_has_overlap(box.corners, b.corners) for b in lesions))


def _has_overlap(a: Corners, b: Corners) -> bool:
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]


class _CocoImage(BaseModel):
    id: int | str
    file_name: str
    height: float = 0
    width: float = 0


class _CocoAnnotation(BaseModel):
    image_id: int | str
    bbox: Corners


class _CocoFile(BaseModel):
    images: list[_CocoImage]
    annotations: list[_CocoAnnotation]


def _read_coco_boxes(path: Path) -> Iterator[SourceBox]:
    try:
        coco = _CocoFile.model_validate_json(_read_annotation_bytes(path).removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        detail = error.errors()[0]
        field_path = ".".join(map(str, detail["loc"])) or "the file"
        raise InputError(f"{path} is not in the COCO format. At {field_path}: {detail['msg']}.") from None
    images = {str(image.id): image for image in coco.images}
    if len(images) < len(coco.images):
        raise InputError(f"Several images in {path} have the same id.")
    for number, annotation in enumerate(coco.annotations, start=1):
        location, (x, y, width, height) = f"{path.name}, annotation {number}", annotation.bbox
        if (image := images.get(str(annotation.image_id))) is None:
            raise InputError(f"{location}: image_id {annotation.image_id!r} is not among the file's images.")
        size = (image.height, image.width) if image.height and image.width else None
        yield SourceBox(location, image.file_name, (x, y, x + width, y + height), size)


def _read_annotation_bytes(path: Path) -> bytes:
    check_file_size(path, "annotations")
    return path.read_bytes()
