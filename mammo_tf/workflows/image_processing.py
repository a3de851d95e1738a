"""The workflows that need no trained model: marker removal, cluster search and handcrafted features."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from PIL import Image

from mammo_tf.errors import ImageError
from mammo_tf.framework import tf
from mammo_tf.log import logger
from mammo_tf.parallel import WORKER_COUNT, Result, map_parallel
from mammo_tf.progress import track_progress
from mammo_tf.reading.file_discovery import find_images
from mammo_tf.reading.mammogram import BURNED_IN_TEXT_WARNING, SPACING_WARNING, Mammogram, check_spacing
from mammo_tf.reading.png_output import allocate_output_paths, write_png
from mammo_tf.reading.workers import get_reader_pool
from mammo_tf.reporting.marks import Mark
from mammo_tf.reporting.overlay import extract_visible_tissue, render_overlay
from mammo_tf.transforms import clusters, content, model_input

_INPUT_SPECS = [tf.TensorSpec([None, None], tf.uint16), tf.TensorSpec([])]


class ImageSource:
    """The image files in `paths`. Reading them records the `failures` and the images without a spacing."""

    def __init__(self, paths: Sequence[Path], pixel_spacing_mm: float | None = None) -> None:
        check_spacing(pixel_spacing_mm)
        self.files, self._spacing_mm = find_images(paths), pixel_spacing_mm or 0.0
        self.failures: list[str] = []
        self.missing_spacing_count = 0

    def allocate_outputs(self, output_directory: Path) -> dict[Path, Path]:
        """Return the PNG path in `output_directory` for each file."""
        return dict(zip(self.files, allocate_output_paths(self.files, output_directory), strict=True))

    def read(self, title: str) -> Iterator[tuple[Path, Mammogram, float]]:
        """Yield each readable file with its image and its pixel spacing, which is 0 if unknown."""
        results = zip(self.files, get_reader_pool().read_all(self.files), strict=True)
        for file, result in track_progress(results, title, len(self.files), keep_bar=False):
            if isinstance(result, ImageError):
                self.failures.append(f"{file}: {result}")
            else:
                spacing_mm = result.spacing_mm or self._spacing_mm
                self.missing_spacing_count += not spacing_mm
                yield file, result, spacing_mm

    def flat_map(self, function: Callable[..., list[Result]], title: str) -> Iterator[Result]:
        """Concatenate the results of `function` for the items of `read`. An ImageError is recorded."""

        def try_function(file: Path, mammogram: Mammogram, spacing_mm: float) -> list[Result]:
            try:
                return function(file, mammogram, spacing_mm)
            except ImageError as error:
                self.failures.append(f"{file}: {error}")
                return []

        results = map_parallel(try_function, self.read(title), ThreadPoolExecutor(WORKER_COUNT), WORKER_COUNT)
        return itertools.chain.from_iterable(results)


def write_previews(images: ImageSource, output_directory: Path) -> Iterator[Path]:
    """Write each of `images` without its markers to `output_directory`, and yield the paths."""
    output_paths = images.allocate_outputs(output_directory)

    def write_preview(file: Path, mammogram: Mammogram, _: float) -> list[Path]:
        if mammogram.burned_in_text:
            raise ImageError(BURNED_IN_TEXT_WARNING)
        write_png(output_paths[file], Image.fromarray(content.extract_breast(mammogram.pixels)))
        return [output_paths[file]]

    return images.flat_map(write_preview, "Removing markers")


def locate_clusters(images: ImageSource, max_count: int, pictures: Path | None) -> Iterator[list[object]]:
    """Yield the file, rank, box corners and score of up to `max_count` calcification clusters per image."""
    output_paths = images.allocate_outputs(pictures) if pictures else {}

    def find_clusters(pixels: tf.Tensor, stated_mm: tf.Tensor) -> tuple[tf.Tensor, ...]:
        image = content.check_image(pixels)
        spacing_mm = model_input.choose_spacing(image, stated_mm)
        boxes, scores = clusters.find_clusters(image.pixels, image.tissue, spacing_mm, max_count)
        return boxes + image.offset, scores, spacing_mm, image.content.verdict

    traced = tf.function(find_clusters, _INPUT_SPECS, autograph=False).get_concrete_function()

    def search_image(file: Path, mammogram: Mammogram, stated_mm: float) -> list[list[object]]:
        outputs = traced(mammogram.normalize_pixels(), stated_mm)
        boxes, scores, spacing_mm, verdict = (output.numpy().tolist() for output in outputs)
        if error := content.get_verdict_error(verdict):
            raise error
        if stated_mm and not math.isclose(stated_mm, spacing_mm, rel_tol=1e-6):
            logger.warning(f"{file}: {SPACING_WARNING}.")
        boxes = [mammogram.geometry.restore_boxes(box).tolist() for box in boxes]
        marks = [Mark("calcification", box, score) for box, score in zip(boxes, scores, strict=True)]
        if pictures and mammogram.burned_in_text:
            logger.warning(f"{file}: {BURNED_IN_TEXT_WARNING}.")
        if pictures and (tissue := extract_visible_tissue(mammogram)) is not None:
            write_png(output_paths[file], render_overlay(tissue, marks=marks))
        if not marks:
            cause = f"; pixels of {spacing_mm:.2f} mm are too coarse to show one"
            logger.info(f"{file}: no cluster found{cause if spacing_mm > clusters.MAX_SPACING_MM else ''}")
        return [[str(file), rank, *mark.box, round(mark.score, 3)] for rank, mark in enumerate(marks, 1)]

    return images.flat_map(search_image, "Looking for clusters")


def extract_features(images: ImageSource) -> Iterator[list[object]]:
    """Yield the file and the handcrafted feature values of each of `images`, which are lesion crops."""
    from mammo_tf.features.handcrafted import extract_handcrafted_features
    from mammo_tf.workflows.configuration import load_settings

    size, files = load_settings("calcification", {}).view.size, []
    make_input = functools.partial(model_input.make_crop_input, size=size)
    preprocess = tf.function(make_input, _INPUT_SPECS, autograph=False)

    def generate_tasks() -> Iterator[tuple[Any, ...]]:
        for file, mammogram, spacing_mm in images.read("Handcrafted features"):
            files.append(str(file))
            crop = preprocess(mammogram.normalize_pixels(), spacing_mm)
            yield crop.pixels.numpy(), crop.box.numpy(), crop.spacing_mm.numpy()

    for index, features in enumerate(map_parallel(extract_handcrafted_features, generate_tasks())):
        yield [files[index], *features.values()]
