"""Grayscale Softcopy Presentation State construction, so that standard viewers display the outlines."""

import collections
import itertools
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from highdicom import pr
from highdicom.color import CIELabColor
from pydicom import Dataset, uid
from pydicom.valuerep import format_number_as_ds

from mammo_tf.inference.exam_results import ExamResult
from mammo_tf.inference.predictions import RESEARCH_DISCLAIMER
from mammo_tf.pacs.sources import GreyLevels, Patient, ResultImage, SourceImage, build_dataset, build_polyline
from mammo_tf.reading.mammogram import WHITE
from mammo_tf.reporting.marks import COLOURS, Outline, lay_out_marks

_NOTES_LAYER = "notes"
_NOTE_HEIGHT = 0.09  # as a fraction of the displayed area
_MAX_LINE_LENGTH = 250  # four lines fit the 1024 characters of an Unformatted Text Value


def group_by_state(images: Sequence[ResultImage]) -> list[list[ResultImage]]:
    """Group the greyscale `images` by study and SOP class, as a state may reference only one of each."""
    groups = collections.defaultdict(list)
    for image in images:
        if image.source.grey_levels:
            groups[image.source.study_uid, image.source.class_uid].append(image)
    return [groups[key] for key in sorted(groups)]


def build_presentation_state(
    exam: ExamResult, images: Sequence[ResultImage], patient: Patient, **attributes: Any
) -> Dataset:
    """Build the state for one `group_by_state` group. It preserves the default display of `images`."""
    layers = {name: _build_layer(name, order) for order, name in enumerate([*COLOURS, _NOTES_LAYER], start=1)}
    sources = list({image.source.instance_uid: image.source for image in images}.values())
    grey_sources = [(source, source.grey_levels) for source in sources if source.grey_levels]
    inverse = grey_sources[0][1].inverse
    # For an enhanced class, highdicom would look for functional groups. The references are replaced below.
    template = replace(sources[0], class_uid=uid.SecondaryCaptureImageStorage).build_header(patient)
    state = pr.GrayscaleSoftcopyPresentationState(
        [template], content_label="MAMMO_TF", content_description=RESEARCH_DISCLAIMER, **attributes
    )
    state.PatientName = state.PatientName or "^"  # also an empty name, and the only one that dcmtk loads
    state.Laterality = ""  # the state covers both breasts
    # highdicom requires images of one size and polarity, so these sequences are built directly.
    by_series = itertools.groupby(sorted(sources, key=lambda s: s.series_uid), lambda s: s.series_uid)
    state.ReferencedSeriesSequence = [
        build_dataset(SeriesInstanceUID=series, ReferencedImageSequence=[s.build_reference() for s in group])
        for series, group in by_series
    ]
    state.DisplayedAreaSelectionSequence = list(map(_build_displayed_area, sources))
    state.PresentationLUTShape = "INVERSE" if inverse else "IDENTITY"
    state.SoftcopyVOILUTSequence = [_build_voi_lut(*pair, inverse) for pair in grey_sources]
    state.GraphicLayerSequence = list(layers.values())
    annotations = []
    for image in images:
        for outline in lay_out_marks(image.view.prediction.marks, image.source.size):
            annotations.append(_build_outline(image, outline))
        annotations.append(_build_annotation(image, _NOTES_LAYER, _build_note(exam, image, images)))
    state.GraphicAnnotationSequence = annotations
    return state


def _build_layer(name: str, order: int) -> pr.GraphicLayer:
    colour = CIELabColor.from_rgb(*COLOURS.get(name, (255,) * 3))
    layer = pr.GraphicLayer(name.upper(), order, display_color=colour)
    layer.GraphicLayerRecommendedDisplayGrayscaleValue = WHITE
    return layer


def _build_displayed_area(source: SourceImage) -> Dataset:
    return build_dataset(
        ReferencedImageSequence=[source.build_reference()],
        DisplayedAreaTopLeftHandCorner=[1, 1],
        DisplayedAreaBottomRightHandCorner=list(source.size),
        PresentationSizeMode="SCALE TO FIT",
        PresentationPixelAspectRatio=list(source.pixel_aspect),
    )


def _build_voi_lut(source: SourceImage, levels: GreyLevels, inverse: bool) -> Dataset:
    """Build the VOI item of `source`: a window, or else a LUT, as a state has one polarity and rescale."""
    item = build_dataset(ReferencedImageSequence=[source.build_reference()])
    if levels.window and levels.inverse == inverse:
        item.WindowCenter, item.WindowWidth = (format_number_as_ds(float(value)) for value in levels.window)
        return item
    values, table = np.frombuffer(levels.table, "<u2"), Dataset()
    descriptor = [len(values) % 2**16, levels.first_value, 16]
    table.add_new("LUTDescriptor", "SS" if levels.first_value else "US", descriptor)
    table.add_new("LUTData", "OW", (~values if inverse else values).tobytes())
    item.VOILUTSequence = [table]
    return item


def _build_annotation(image: ResultImage, layer: str, text: Dataset) -> Dataset:
    item = build_dataset(ReferencedImageSequence=[image.source.build_reference()], TextObjectSequence=[text])
    item.GraphicLayer = layer.upper()
    return item


def _build_outline(image: ResultImage, outline: Outline) -> Dataset:
    label = pr.TextObject("\r\n".join(outline.labels), "PIXEL", outline.label_box, text_justification="LEFT")
    item = _build_annotation(image, outline.kind, label)
    item.GraphicObjectSequence = [pr.GraphicObject("POLYLINE", build_polyline(outline.box), "PIXEL")]
    return item


def _build_note(exam: ExamResult, image: ResultImage, images: Sequence[ResultImage]) -> Dataset:
    """Annotate `image` with its score or error and the exam's result, so no marks is not read as normal.

    Images that share an instance UID show each other's annotations, so their notes are stacked.
    """
    prediction = image.view.prediction
    duplicates = [other for other in images if other.source.instance_uid == image.source.instance_uid]
    messages = [
        image.view.caption,
        "another image has this instance UID, so marks may be of either" if len(duplicates) > 1 else "",
        prediction.error or ("" if prediction.marks else "no findings in this view"),
        *prediction.warnings,
    ]
    lines = ["; ".join(filter(None, messages)), exam.summary, str(image.model), RESEARCH_DISCLAIMER]
    text = "\r\n".join(textwrap.shorten(line, _MAX_LINE_LENGTH, placeholder="...") for line in lines)
    index = next(index for index, duplicate in enumerate(duplicates) if duplicate is image)
    bottom = 1 - _NOTE_HEIGHT * (index % 10)
    return pr.TextObject(text, "DISPLAY", (0.02, bottom - _NOTE_HEIGHT, 0.98, bottom))
