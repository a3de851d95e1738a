"""Scoring and rendering of images with one model version."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mammo_tf.cohort.cases import Case
from mammo_tf.errors import ImageError, MammoError, RetryableError
from mammo_tf.inference.predictions import ModelDescription, Prediction
from mammo_tf.log import logger
from mammo_tf.parallel import WORKER_COUNT, map_parallel
from mammo_tf.reading.in_memory import InMemoryImage, read_in_memory_image
from mammo_tf.reading.mammogram import Mammogram
from mammo_tf.reading.perceptual_hash import compute_perceptual_hash
from mammo_tf.reading.png_output import write_png
from mammo_tf.reading.workers import get_reader_pool
from mammo_tf.reporting.hanging import render_view
from mammo_tf.reporting.overlay import render_overlay
from mammo_tf.serving import protocol
from mammo_tf.serving.migration import run_signature


class Task(NamedTuple):
    """One image to score, and the outputs requested for it."""

    file: Path = Path()
    spacing_mm: float | None = None
    """Pixel spacing in mm from the label sheet; overrides the DICOM value."""
    fallback_spacing_mm: float | None = None
    laterality: str = ""
    with_heatmap: bool = False
    with_identity: bool = False
    with_perceptual_hash: bool = False
    with_view_image: bool = False
    heatmap_file: Path | None = None
    picture_file: Path | None = None
    in_memory_image: InMemoryImage | None = None
    """If set, this image is scored and `file` is only its name."""


TaskRunner = Callable[[Sequence[Task]], Iterator[Prediction]]


def predict_cases(run_tasks: TaskRunner, cases: Sequence[Case], template: Task) -> Iterator[Prediction]:
    """Return an iterator of the predictions for `cases`, which updates or rejects each case as it is scored.

    `template` gives the requested outputs.
    """
    tasks = [template._replace(file=c.path, spacing_mm=c.spacing_mm, laterality=c.laterality) for c in cases]
    return (_update_case(*pair) for pair in zip(cases, run_tasks(tasks), strict=True))


def _update_case(case: Case, prediction: Prediction) -> Prediction:
    if prediction.error:
        case.reject(ImageError(prediction.error))
        return prediction
    case.identity, case.perceptual_hash = prediction.identity, prediction.perceptual_hash
    case.region_found, case.inverted = prediction.found, prediction.inverted
    case.spacing_estimated = prediction.spacing_estimated
    case.implant |= prediction.implant
    return replace(prediction, implant=case.implant)


@dataclass(frozen=True)
class Scorer:
    """Scores up to `in_flight` images concurrently."""

    model: protocol.Model
    in_flight: int = WORKER_COUNT + 1

    def read_metadata(self) -> protocol.Outputs:
        """Return the outputs of the model's metadata signature."""
        try:
            return run_signature(self.model, protocol.METADATA_SIGNATURE, protocol.METADATA_INPUTS)
        except ImageError as error:  # such as an overloaded server
            raise MammoError(f"Cannot read the metadata of the model {self.model.name}: {error}.") from error

    def describe_model(self) -> ModelDescription:
        """Return the model's name, version and classes."""
        return ModelDescription.from_outputs(self.model.name, self.model.version, self.read_metadata())

    def predict_tasks(self, tasks: Sequence[Task]) -> Iterator[Prediction]:
        """Yield the prediction for each of `tasks`, in order, after rendering its requested images."""
        get_reader_pool()  # create the pool here, or each thread would create one
        pool = ThreadPoolExecutor(self.in_flight)
        yield from map_parallel(self._predict_task, zip(tasks), pool, self.in_flight, self.model.cancel)

    def _predict_task(self, task: Task) -> Prediction:
        image = task.in_memory_image
        mammogram = get_reader_pool().read(task.file) if image is None else read_in_memory_image(image)
        if isinstance(mammogram, ImageError):
            return Prediction(task.file, error=str(mammogram))
        with_heatmap = task.with_heatmap or task.heatmap_file
        with_rendering = bool(task.heatmap_file or task.picture_file or task.with_view_image)
        signature = "raw"
        if with_rendering:
            signature = protocol.DISPLAY_SIGNATURE
        elif with_heatmap and protocol.HEATMAP_SIGNATURE in self.model.signatures:
            signature = protocol.HEATMAP_SIGNATURE
        spacing_mm = task.spacing_mm or mammogram.spacing_mm or task.fallback_spacing_mm
        try:
            inputs = protocol.build_raw_inputs(mammogram.normalize_pixels(), spacing_mm)
            outputs = run_signature(self.model, signature, inputs)
        except ImageError as error:
            return Prediction(task.file, error=str(error), is_retryable=isinstance(error, RetryableError))
        prediction = Prediction.from_outputs(task.file, outputs).restore_geometry(mammogram.geometry)
        prediction = replace(
            prediction,
            heatmap=prediction.heatmap if with_heatmap else None,
            implant=prediction.implant or mammogram.implant,
            stated_spacing_mm=None if prediction.spacing_replaced else spacing_mm,
            identity=mammogram.compute_digest() if task.with_identity else "",
            perceptual_hash=compute_perceptual_hash(mammogram.pixels) if task.with_perceptual_hash else b"",
        )
        return _render_images(task, prediction, mammogram, outputs) if with_rendering else prediction


def apply_display_mask(mammogram: Mammogram, outputs: protocol.Outputs) -> NDArray[np.uint16]:
    """Return the stored pixels with bright tissue, and 0 outside the mask in the display `outputs`."""
    x0, y0, x1, y1 = mammogram.geometry.restore_boxes(outputs["display_box"][0]).tolist()
    small_mask = mammogram.geometry.flip(outputs["display_mask"][0]) * np.uint8(255)
    mask = np.asarray(Image.fromarray(small_mask).resize((x1 - x0, y1 - y0), Image.Resampling.BILINEAR)) > 127
    content, tissue = mammogram.pixels[y0:y1, x0:x1], np.zeros_like(mammogram.pixels)
    tissue[y0:y1, x0:x1] = mask * (content.max() - content if outputs["display_inverted"][0] else content)
    return tissue


def _render_images(
    task: Task, prediction: Prediction, mammogram: Mammogram, outputs: protocol.Outputs
) -> Prediction:
    if mammogram.burned_in_text:  # it may overlap tissue, where masking it could also hide a lesion
        return replace(prediction, is_image_withheld=True)
    if not outputs["display_mask"].any():
        logger.warning(f"{task.file} gets no picture, because it does not look like breast tissue.")
        return prediction
    tissue, marks, geometry = apply_display_mask(mammogram, outputs), prediction.marks, mammogram.geometry
    if task.heatmap_file:
        image = render_overlay(tissue, marks=marks, region=prediction.box, heatmap=prediction.heatmap)
        write_png(task.heatmap_file, image)
    if task.picture_file:
        write_png(task.picture_file, render_overlay(tissue, marks=marks))
    if not task.with_view_image:
        return prediction
    marks = [mark._replace(box=geometry.normalize_boxes(mark.box).tolist()) for mark in marks]
    tissue = geometry.normalize_pixels(tissue)
    view = render_view(tissue, marks, laterality=task.laterality, spacing_mm=prediction.stated_spacing_mm)
    return replace(prediction, view_image=view)
