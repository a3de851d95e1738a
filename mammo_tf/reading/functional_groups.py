"""Access to the functional groups of enhanced DICOM objects, such as synthesized 2-D images."""

from pydicom import Dataset

_MACROS = (
    "FrameAnatomySequence",
    "FramePixelDataPropertiesSequence",
    "FrameVOILUTSequence",
    "PixelMeasuresSequence",
    "PixelValueTransformationSequence",
    "XRay3DFrameTypeSequence",
)


def flatten_functional_groups(dicom: Dataset) -> Dataset:
    """Copy the first frame's window, rescale, spacing, side and type to the top level of `dicom`."""
    for keyword in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in (dicom.get(keyword) or [])[:1]:
            for macro in filter(None, map(group.get, _MACROS)):
                dicom.update(macro[0])
    return dicom
