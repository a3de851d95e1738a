"""Attaches lesion boxes to cases, in the pixel coordinates of their files."""

import math
from collections import defaultdict
from collections.abc import Container
from pathlib import Path

from mammo_tf.cohort.annotations import MAX_BOX_STRETCH, has_same_aspect_ratio, is_any_box_outside
from mammo_tf.cohort.cases import Box, Case, Cohort
from mammo_tf.errors import InputError
from mammo_tf.labels import embed
from mammo_tf.labels.boxes import SourceBox, read_boxes
from mammo_tf.labels.catalogue import Catalogue, DataFile
from mammo_tf.labels.identifiers import to_id_key
from mammo_tf.labels.layouts import get_inbreast_keys
from mammo_tf.log import logger
from mammo_tf.reading.mammogram import MAX_SIDE
from mammo_tf.reading.raster import RASTER_FORMATS

_MAX_OUTSIDE_RATIO = 0.02


def attach_lesions(cohort: Cohort, catalogue: Catalogue, source: Path) -> None:
    """Attach the boxes in `source` (`--lesions`). Boxes of images outside `cohort` are skipped."""
    if not (source_boxes := read_boxes(source)):
        raise InputError(f"No {'XML file in' if source.is_dir() else 'row of'} {source} has a box.")
    for error in _attach_boxes(cohort, catalogue, source_boxes, source, quiet=False):
        raise error
    if not any(case.boxes for case in cohort.used):
        raise InputError(
            f"No image in {source} is in the label sheet. Both give paths relative to {catalogue.directory}."
        )


def attach_public_lesions(cohort: Cohort, catalogue: Catalogue, source: Path) -> None:
    """Attach a public data set's boxes from `source`. Errors are added to `cohort.notes`, not raised."""
    try:
        errors = _attach_boxes(cohort, catalogue, read_boxes(source), source, quiet=True)
    except InputError as error:
        cohort.notes.append(f"The data set's annotations are not used. {error}")
    else:
        if errors:
            cohort.notes.append(f"{len(errors)} of the data set's boxes are not used. {errors[0]}")


def _attach_boxes(
    cohort: Cohort, catalogue: Catalogue, source_boxes: list[SourceBox], source: Path, *, quiet: bool
) -> list[InputError]:
    """Attach the valid boxes, and return an error for each invalid one."""
    boxes: dict[Path, list[Box]] = defaultdict(list)
    by_number = catalogue.build_index(get_inbreast_keys) if source.is_dir() else {}
    used = {case.path: case for case in cohort.used}
    errors, unmatched, outside_count = [], [], 0
    for box in source_boxes:
        files = by_number.get(to_id_key(box.image)) or catalogue.find_files(box.image)
        unmatched += [box.location] * (not files)
        try:
            corners = _scale_box(box, files, used)
            if corners and box.on_embed_png:
                corners = _undo_embed_mirroring(box, corners, used[files[0].path])
            if quiet and corners and is_any_box_outside([corners], files[0].header.size):
                outside_count += 1
                raise InputError(f"{box.location}: its box lies outside the image.")
        except InputError as error:
            errors.append(error)
            continue
        if corners:
            boxes[files[0].path].append(corners)
    if outside_count > _MAX_OUTSIDE_RATIO * sum(map(len, boxes.values())):
        raise InputError(f"{outside_count} boxes lie outside their images, which may be resized copies.")
    for case in cohort.used:
        case.boxes = tuple(boxes.get(case.path, ()))
    if any(boxes.values()):
        cohort.annotation_source = source.name
        if unmatched and not quiet:
            logger.warning(
                f"{len(unmatched)} boxes name no file, and are skipped. The first is in {unmatched[0]}."
            )
    return errors


def _scale_box(box: SourceBox, files: list[DataFile], used: Container[Path]) -> Box | None:
    """Scale `box` to the pixels of its file, which may be resized. Return None if the file is unused."""
    x0, y0, x1, y1 = box.corners
    if not (-MAX_SIDE < x0 < x1 < 2 * MAX_SIDE and -MAX_SIDE < y0 < y1 < 2 * MAX_SIDE) or max(x1, y1) <= 2:
        raise InputError(
            f"{box.location}: the box is {tuple(box.corners)}, but must be in pixels, not fractions, with "
            "x0 below x1 and y0 below y1. Leave the cells empty for an image without a box."
        )
    if len(files) > 1:
        raise InputError(
            f"{box.location}: the image is {box.image!r}, but that fits several files. Give its path."
        )
    if not files or files[0].path not in used:
        return None
    scale, (rows, columns) = 1.0, files[0].header.size
    if box.image_size:
        (height, width), scale = box.image_size, rows / max(box.image_size[0], 1)
        if not has_same_aspect_ratio((rows, columns), box.image_size, MAX_BOX_STRETCH):
            raise InputError(
                f"{box.location}: its box was drawn on {height:g}×{width:g} pixels, but {files[0].name} has "
                f"{rows}×{columns}."
            )
    x0, y0, x1, y1 = (math.ceil(corner * scale) for corner in box.corners)
    return min(x0, x1 - 1), min(y0, y1 - 1), x1, y1


def _undo_embed_mirroring(box: SourceBox, corners: Box, case: Case) -> Box:
    """Convert `corners` from the coordinates of EMBED's PNG copy to those of the file of `case`."""
    header = case.header
    side, view = header.laterality or case.laterality, header.view or case.view
    is_mirrored = embed.is_png_mirrored("".join(header.orientation[:1]), side, view)
    if is_mirrored is None or header.encoding in RASTER_FORMATS:
        raise InputError(
            f"{box.location}: it is unknown whether its box is mirrored, because {case.image} has no DICOM "
            "header with a Patient Orientation or a side. Use the DICOM files, or the column DCM_ROI_coords."
        )
    (x0, y0, x1, y1), width = corners, header.size[1]
    return (width - x1, y0, width - x0, y1) if is_mirrored else corners
