"""Mammography CAD SR construction, following the PS3.16 templates from TID 4000 on."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from highdicom import sr
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from mammo_tf.inference.exam_results import ExamResult
from mammo_tf.inference.predictions import RESEARCH_DISCLAIMER, ModelDescription
from mammo_tf.pacs.sources import Patient, ResultImage, build_dataset, build_polyline
from mammo_tf.reading.header import VIEW_CODES
from mammo_tf.reading.mammogram import PROGRAM_NAME
from mammo_tf.reporting.marks import Mark

DCM, SCT = codes.DCM, codes.SCT
_CONTAINS, _PROPERTY, _MODIFIER = "CONTAINS", "HAS PROPERTIES", "HAS CONCEPT MOD"
_CONTEXT, _INFERRED = "HAS ACQ CONTEXT", "INFERRED FROM"
_KIND_CODES = {"mass": SCT.MammographyBreastDensity, "calcification": SCT.CalcificationCluster}
_SIDE_CODES = {"L": SCT.LeftBreast, "R": SCT.RightBreast, "B": SCT.BothBreasts}
_VIEW_CODES = {
    name: code
    for name, code_values in VIEW_CODES.items()
    for code in codes.cid4014.concepts.values()
    if code.value in code_values
}
_ENGLISH, _PERCENT = Code("en", "RFC5646", "English"), Code("%", "UCUM", "Percent")
_MICROMETRE = Code("um", "UCUM", "micrometer")  # the unit that every edition of TID 4020 allows
_DATE_TIME_ITEMS = {
    "StudyDate": (sr.DateContentItem, DCM.StudyDate),
    "StudyTime": (sr.TimeContentItem, DCM.StudyTime),
    "ContentDate": (sr.DateContentItem, DCM.ContentDate),
    "ContentTime": (sr.TimeContentItem, DCM.ContentTime),
}
# pydicom's definition of this code has a zero-width space in its meaning.
_IMPRESSION = Code("111034", "DCM", "Individual Impression/Recommendation")
_PRESENTATION_REQUIRED = DCM.PresentationRequiredRenderingDeviceIsExpectedToPresent
_LIBRARY_POSITION = (1, 2)  # the second child of the content tree's root


def build_cad_report(
    exam: ExamResult, images: Sequence[ResultImage], patient: Patient, **attributes: Any
) -> Dataset:
    """Build the CAD SR for `exam`. `images` excludes views whose headers could not be read."""
    root = sr.ContainerContentItem(DCM.MammographyCADReport, is_content_continuous=False, template_id="4000")
    language = _build_code(DCM.LanguageOfContentItemAndDescendants, _ENGLISH, _MODIFIER)
    _attach_children(root, language)
    # highdicom has no class for this IOD, which has the modules of a Comprehensive SR.
    evidence = {image.source.instance_uid: image.source.build_header(patient) for image in images}
    report = sr.ComprehensiveSR(list(evidence.values()), root, is_complete=True, **attributes)
    report.SOPClassUID = report.file_meta.MediaStorageSOPClassUID = uid.MammographyCADSRStorage
    images_by_number = dict(enumerate(images, start=1))
    succeeded = {n: image.model for n, image in images_by_number.items() if not image.view.prediction.error}
    failed = {n: image.model for n, image in images_by_number.items() if n not in succeeded}
    is_complete = not (exam.aggregate.error or exam.missing_sides or failed)
    impressions = [
        _build_impression(mark, number, image.model)
        for number, image in images_by_number.items()
        for mark in image.view.prediction.marks
    ]
    return _attach_children(
        report,
        language,
        _build_container(DCM.ImageLibrary, _CONTAINS, *map(_build_library_entry, images)),
        _build_summary(exam, is_complete, bool(succeeded), impressions),
        _build_detections(is_complete, succeeded, failed),
        _build_code(DCM.SummaryOfAnalyses, DCM.NotAttempted, _CONTAINS),
    )


def _attach_children(item: Dataset, *children: Dataset) -> Dataset:
    """Add `children` to `item`. highdicom's sequences reject the by-reference items that are required."""
    if children:
        item.add_new("ContentSequence", "SQ", list(children))
    return item


def _build_code(name: Code, value: Code, relationship: str, *children: Dataset) -> Dataset:
    return _attach_children(sr.CodeContentItem(name, value, relationship), *children)


def _build_container(name: Code, relationship: str, *children: Dataset) -> Dataset:
    return _attach_children(sr.ContainerContentItem(name, False, relationship_type=relationship), *children)


def _build_percentage(name: Code, fraction: float) -> Dataset:
    return sr.NumContentItem(name, round(100 * fraction, 4), _PERCENT, relationship_type=_PROPERTY)


def _build_reference(number: int, relationship: str) -> Dataset:
    position = [*_LIBRARY_POSITION, number]
    return build_dataset(RelationshipType=relationship, ReferencedContentItemIdentifier=position)


def _build_library_entry(image: ResultImage) -> Dataset:
    """Build the TID 4020 entry for `image`. Its IMAGE item has no concept name."""
    references = [image.source.build_reference()]
    entry = build_dataset(RelationshipType=_CONTAINS, ValueType="IMAGE", ReferencedSOPSequence=references)
    return _attach_children(entry, *_describe_acquisition(image))


def _describe_acquisition(image: ResultImage) -> Iterator[Dataset]:
    """Yield rows 2 to 12 of TID 4020, in order."""
    case, acquisition = image.view.case, image.source.acquisition
    if side := _SIDE_CODES.get(case.laterality):
        yield _build_code(DCM.ImageLaterality, side, _CONTEXT)
    if view := _VIEW_CODES.get(case.view) or (acquisition.view and Code(*acquisition.view)):
        values = [Code(*triplet) for triplet in acquisition.view_modifiers]
        modifiers = (_build_code(DCM.ImageViewModifier, value, _MODIFIER) for value in values)
        yield _build_code(DCM.ImageView, view, _CONTEXT, *modifiers)
    names = (DCM.PatientOrientationRow, DCM.PatientOrientationColumn)
    for name, direction in zip(names, image.source.orientation, strict=False):
        yield sr.TextContentItem(name, direction, _CONTEXT)
    for keyword, (item_class, name) in _DATE_TIME_ITEMS.items():
        if value := acquisition.dates_and_times.get(keyword):
            yield item_class(name, value, _CONTEXT)
    if acquisition.spacing_mm:
        names = (DCM.HorizontalPixelSpacing, DCM.VerticalPixelSpacing)
        for name, spacing_mm in zip(names, reversed(acquisition.spacing_mm), strict=True):
            spacing_um = float(f"{1000 * spacing_mm:.9g}")
            yield sr.NumContentItem(name, spacing_um, _MICROMETRE, relationship_type=_CONTEXT)


def _describe_algorithm(model: ModelDescription) -> Iterator[Dataset]:
    """Yield the TID 4019 items for `model`."""
    yield sr.TextContentItem(DCM.AlgorithmName, f"{PROGRAM_NAME} {model.name}", _PROPERTY)
    yield sr.TextContentItem(DCM.AlgorithmVersion, model.version, _PROPERTY)
    yield sr.TextContentItem(DCM.AlgorithmParameters, RESEARCH_DISCLAIMER, _PROPERTY)


def _build_summary(
    exam: ExamResult, is_complete: bool, any_succeeded: bool, impressions: Sequence[Dataset]
) -> Dataset:
    """Build TID 4001 and 4002. The code distinguishes no findings from a failed view or missing breast."""
    if is_complete:
        outcomes = DCM.AllAlgorithmsSucceededWithoutFindings, DCM.AllAlgorithmsSucceededWithFindings
    elif any_succeeded:
        outcomes = DCM.NotAllAlgorithmsSucceededWithoutFindings, DCM.NotAllAlgorithmsSucceededWithFindings
    else:
        outcomes = (DCM.NoAlgorithmsSucceededWithoutFindings,) * 2
    aggregate = exam.aggregate
    return _build_code(
        DCM.CADProcessingAndFindingsSummary,
        outcomes[bool(impressions)],
        _CONTAINS,
        sr.TextContentItem(DCM.ImpressionDescription, " ".join(exam.statements), _PROPERTY),
        *([] if aggregate.error else [_build_percentage(DCM.CertaintyOfImpression, aggregate.score)]),
        *_describe_algorithm(exam.model),
        *impressions,
    )


def _build_impression(mark: Mark, image_number: int, model: ModelDescription) -> Dataset:
    """Build TID 4003, 4006 and 4021 for `mark`."""

    def build_geometry(name: Code, shape: str, points: NDArray[np.float64]) -> Dataset:
        item = sr.ScoordContentItem(name, shape, points, relationship_type=_PROPERTY)
        return _attach_children(item, _build_reference(image_number, "SELECTED FROM"))

    finding = _build_code(
        DCM.SingleImageFinding,
        _KIND_CODES[mark.kind],
        _CONTAINS,
        _build_code(DCM.RenderingIntent, _PRESENTATION_REQUIRED, _MODIFIER),
        *_describe_algorithm(model),
        _build_percentage(DCM.CertaintyOfFinding, mark.score),
        build_geometry(DCM.Center, "POINT", np.reshape(mark.box, (1, 2, 2)).mean(1)),
        build_geometry(DCM.Outline, "POLYLINE", build_polyline(mark.box)),
    )
    intent = _build_code(DCM.RenderingIntent, _PRESENTATION_REQUIRED, _MODIFIER)
    return _build_container(_IMPRESSION, _INFERRED, intent, finding)


def _build_detections(
    is_complete: bool, succeeded: Mapping[int, ModelDescription], failed: Mapping[int, ModelDescription]
) -> Dataset:
    """Build TID 4015 and 4017. `succeeded` and `failed` map image library positions to models.

    A detection must reference an image, so a missing breast or a file without UIDs affects only the status.
    """

    def list_detections(name: Code, models: Mapping[int, ModelDescription]) -> list[Dataset]:
        detections = [
            _build_code(
                DCM.DetectionPerformed,
                kind,
                _CONTAINS,
                *_describe_algorithm(model),
                *(_build_reference(number, _PROPERTY) for number in models if models[number] == model),
            )
            for model in dict.fromkeys(models.values())
            for kind in _KIND_CODES.values()
        ]
        return [_build_container(name, _INFERRED, *detections)] if detections else []

    return _build_code(
        DCM.SummaryOfDetections,
        DCM.Succeeded if is_complete else DCM.PartiallySucceeded if succeeded else DCM.Failed,
        _CONTAINS,
        *list_detections(DCM.SuccessfulDetections, succeeded),
        *list_detections(DCM.FailedDetections, failed),
    )
