"""Image-level predictions and model metadata."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mammo_tf.errors import InputError
from mammo_tf.evaluation.levels import DEFAULT_VIEW_RULE, LEVELS, ViewRule
from mammo_tf.reading.geometry import StorageGeometry
from mammo_tf.reading.mammogram import BURNED_IN_TEXT_WARNING, SPACING_WARNING
from mammo_tf.reporting.hanging import ViewImage
from mammo_tf.reporting.marks import Mark
from mammo_tf.serving.protocol import Outputs

_IMPLANT_WARNING = "the breast has an implant, which hides tissue"
_METAL_WARNING = "a metal object, such as a pacemaker, hides tissue that was not scored"
_UNFAMILIAR_WARNING = "the image is unlike those that the model was trained on"
_COARSE_WARNING = "the image is too coarse for the cluster finder, so calcifications may be missed"
_HIDDEN_MARKS_WARNING = (
    "a view has a finding that this export's thresholds do not call suspicious; calibrate the export again"
)
RESEARCH_DISCLAIMER = "For research only. Not a medical device, and not for diagnosis."
UNCALIBRATED_NOTE = (
    "The built-in model is not calibrated for your site: its scores rank images, but are no probabilities of "
    "cancer, and its threshold may call too many or too few."
)
_THRESHOLDS_ONLY_NOTE = (
    "The built-in model's thresholds were set on local exams. Its scores rank images, but are no "
    "probabilities of cancer."
)
_SPACING_FLAGS = ("too_coarse", "spacing_estimated", "spacing_replaced")
_FLAG_OUTPUTS = ("found", "ordered", "inverted", "implant", "metal", "unfamiliar", *_SPACING_FLAGS)


def _get_calibration_note(output: Mapping[str, Any]) -> str:
    if not output["calibrated"]:
        return UNCALIBRATED_NOTE
    return "" if output.get("probabilities_fitted", True) else _THRESHOLDS_ONLY_NOTE


def _parse_thresholds(output: Mapping[str, Any]) -> dict[str, float]:
    return dict(zip(LEVELS, output["thresholds"].tolist(), strict=True)) if output["uses_thresholds"] else {}


@dataclass(frozen=True)
class Finding:
    """A candidate lesion. A prediction lists its findings by descending score."""

    kind: str
    """Either "mass" or "calcification"."""
    box: tuple[int, ...]
    """x0, y0, x1, y1 in pixels of the stored image."""
    score: float
    shown: bool
    """Whether `score` reaches the model's finding threshold."""


def _parse_findings(output: Mapping[str, Any]) -> tuple[Finding, ...]:
    columns = (output.get(f"finding_{name}", ()) for name in ("kinds", "boxes", "scores"))
    return tuple(
        Finding(kind.decode(), tuple(box.tolist()), float(score), bool(score >= output["finding_threshold"]))
        for kind, box, score in zip(*columns, strict=True)
        if kind
    )


@dataclass(frozen=True)
class Prediction:
    """The model's output for one image, or the `error` that prevented scoring."""

    image: Path
    prediction: str = ""
    probabilities: dict[str, float] = field(default_factory=dict)
    found: bool = False
    box: tuple[int, ...] = ()
    spacing_mm: float | None = None
    """The pixel spacing that the model used; None unless the model detects a region."""
    spacing_estimated: bool = False
    error: str = ""
    inverted: bool = False
    """Whether the image had a white background and was inverted before scoring."""
    implant: bool = False
    unfamiliar: bool = False
    """Whether the image is outside the model's training distribution."""
    too_coarse: bool = False
    """Whether the pixel spacing is too large for calcification cluster detection."""
    findings: tuple[Finding, ...] = ()
    finding_threshold: float | None = field(default=None, repr=False)
    """None if the model outputs no findings."""
    calibration_note: str = field(default="", repr=False)
    """States which parts of the built-in model are not calibrated for the site."""
    heatmap: NDArray[np.float32] | None = field(default=None, repr=False, compare=False)
    """Values in [0, 1] covering `box`; None if the model outputs no heat maps."""
    thresholds: dict[str, float] = field(default_factory=dict, repr=False)
    ordered: bool = field(default=True, repr=False)
    identity: str = field(default="", repr=False, compare=False)
    """Digest that copies of an image share; set only if requested."""
    perceptual_hash: bytes = field(default=b"", repr=False, compare=False)
    view_image: ViewImage | None = field(default=None, repr=False, compare=False)
    """The image in hanging-protocol orientation; set only if requested."""
    stated_spacing_mm: float | None = field(default=None, repr=False, compare=False)
    model_digest: str = field(default="", repr=False, compare=False)
    is_retryable: bool = field(default=False, repr=False)
    """Whether `error` is retryable, i.e. caused by the server rather than the image."""
    is_image_withheld: bool = field(default=False, repr=False)
    """Whether a requested rendering was skipped because it could show burned-in text."""
    metal: bool = False
    """Whether a large metal object was excluded from scoring."""
    spacing_replaced: bool = False
    """Whether the stated pixel spacing was impossible, so that the model estimated it."""
    view_rule: ViewRule = field(default=DEFAULT_VIEW_RULE, repr=False)
    """The rule for combining views that `thresholds` were fitted to."""
    has_hidden_marks: bool = field(default=False, repr=False)
    """Whether findings were hidden because the breast or the exam is classified as normal."""

    @property
    def marks(self) -> list[Mark]:
        """The findings to draw."""
        return [Mark(finding.kind, finding.box, finding.score) for finding in self.findings if finding.shown]

    @property
    def warnings(self) -> list[str]:
        """Reasons why the score is less reliable, or why no image was rendered."""
        reasons = {
            _IMPLANT_WARNING: self.implant,
            _UNFAMILIAR_WARNING: self.unfamiliar,
            _COARSE_WARNING: self.too_coarse,
            _METAL_WARNING: self.metal,
            SPACING_WARNING: self.spacing_replaced,
            _HIDDEN_MARKS_WARNING: self.has_hidden_marks,
            BURNED_IN_TEXT_WARNING: self.is_image_withheld,
        }
        return [text for text, applies in reasons.items() if applies]

    @property
    def warning(self) -> str:
        """The `warnings` joined by semicolons, or "" if there are none."""
        return "; ".join(self.warnings)

    def hide_marks(self) -> Self:
        """Return a copy in which no finding is shown."""
        if not self.marks:
            return self
        return replace(
            self,
            findings=tuple(replace(finding, shown=False) for finding in self.findings),
            view_image=self.view_image and replace(self.view_image, outlines=(), enlargements=()),
            has_hidden_marks=True,
        )

    def restore_geometry(self, geometry: StorageGeometry) -> Self:
        """Return a copy with boxes and heat map mapped from normalized to stored image coordinates.

        Args:
            geometry: The geometry of the image that was scored.
        """
        boxes = [self.box, *(finding.box for finding in self.findings)]
        box, *boxes = map(tuple, geometry.restore_boxes(boxes).tolist())
        return replace(
            self,
            box=box,
            findings=tuple(replace(f, box=b) for f, b in zip(self.findings, boxes, strict=True)),
            heatmap=None if self.heatmap is None else geometry.flip(self.heatmap),
        )

    @classmethod
    def from_outputs(cls, image: Path, outputs: Outputs) -> Self:
        """Return the prediction that an export's outputs encode.

        Args:
            image: The path or name of the image.
            outputs: The result of `run_signature` for a batch of one.
        """
        output = {key: values[0] for key, values in outputs.items()}
        classes = [name.decode() for name in output["classes"]]
        flags: dict[str, Any] = {name: bool(output[name]) for name in _FLAG_OUTPUTS if name in output}
        return cls(
            image,
            prediction=output["prediction"].decode(),
            probabilities=dict(zip(classes, output["probabilities"].tolist(), strict=True)),
            box=tuple(output["box"].tolist()),
            spacing_mm=float(output["spacing_mm"]) if "spacing_mm" in output else None,
            view_rule=output["view_rule"].decode(),
            findings=_parse_findings(output),
            finding_threshold=float(output["finding_threshold"]) if "finding_threshold" in output else None,
            calibration_note=_get_calibration_note(output),
            heatmap=output.get("heatmap"),
            thresholds=_parse_thresholds(output),
            model_digest=output["model_digest"].decode(),
            **flags,
        )


@dataclass(frozen=True)
class ModelDescription:
    """The model metadata that results include."""

    name: str
    version: str
    digest: str
    classes: tuple[str, ...]
    ordered: bool
    threshold: float | None
    """Threshold on the exam score; may be None for a model with more than two classes."""
    calibration_note: str
    has_findings: bool
    has_region: bool = False
    """Whether the model detects a region to score, and outputs the pixel spacing that it used."""

    @classmethod
    def from_outputs(cls, name: str, version_number: int | None, outputs: Outputs) -> Self:
        """Describe a model from its `name`, its `version_number` and its metadata signature's `outputs`."""
        output = {key: values[0] for key, values in outputs.items()}
        digest = output["model_digest"].decode()
        return cls(
            name,
            "-".join(filter(None, [str(version_number or ""), digest[:12]])) or "unknown",
            digest,
            tuple(class_name.decode() for class_name in output["classes"]),
            bool(output["ordered"]),
            _parse_thresholds(output).get("patient"),
            _get_calibration_note(output),
            bool(output["has_findings"]),
            bool(output["has_region"]),
        )

    def __str__(self) -> str:
        return f"mammo-tf model {self.name}, version {self.version}"

    def require_findings(self) -> None:
        """Raise InputError unless the model outputs findings."""
        if not self.has_findings:
            raise InputError(
                "This model gives no findings. The built-in model does, and so does any that is "
                "trained now with the pipeline whole-image."
            )

    def require_ordered_classes(self) -> None:
        """Raise InputError unless the classes are ordered by severity, which ranking exams requires."""
        if not self.ordered:
            raise InputError(
                f"The classes of this model ({', '.join(self.classes)}) have no order, so it cannot rank "
                "exams by suspicion. Train it with --classes, from the least severe to the most."
            )
