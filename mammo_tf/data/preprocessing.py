"""Preprocessing: read a file, validate its content, remove markers, crop a region and resize it."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mammo_tf.cohort.annotations import BOX_OUTSIDE_IMAGE, is_any_box_outside
from mammo_tf.cohort.cases import Case, Cohort, ReadResult
from mammo_tf.config.settings import Preprocessing, Settings
from mammo_tf.data.cache import Arrays, Cache, compute_digest, hash_code
from mammo_tf.data.dataset import Dataset
from mammo_tf.errors import ImageError, InputError, MammoError
from mammo_tf.framework import tf, to_tf_dataset
from mammo_tf.parallel import WORKER_COUNT, create_process_pool
from mammo_tf.progress import track_progress
from mammo_tf.reading.mammogram import MIN_SIDE
from mammo_tf.reading.perceptual_hash import compute_perceptual_hash
from mammo_tf.reading.reader import read_mammogram
from mammo_tf.reading.workers import get_reader_pool
from mammo_tf.transforms.content import ValidatedImage, check_image, get_verdict_error
from mammo_tf.transforms.model_input import ModelInput, make_breast_input, make_crop_input, make_lesion_input

_ErrorsByIndex = dict[int, ImageError]
_PREPROCESSING_PACKAGES = ("mammo_tf.data", "mammo_tf.reading", "mammo_tf.transforms")


def preprocess(
    steps: Preprocessing,
    pixels: tf.Tensor,
    spacing_mm: tf.Tensor,
    lesion_box: tf.Tensor | None = None,
    image: ValidatedImage | None = None,
) -> ModelInput:
    """Convert `pixels` to a model input, in both tf.data and the export. `spacing_mm` is 0 if unknown.

    `image` is the result of `check_image(pixels)`, if the caller has computed it.
    """
    region, size = steps.view.region, steps.view.size
    if region == "crop":
        return make_crop_input(pixels, spacing_mm, size, stretched=steps.stretch_crops)
    image = image or check_image(pixels)
    if steps.view.detects_region:
        is_paper_roi = region == "paper-roi"
        return make_lesion_input(
            image, spacing_mm, size, use_paper_roi=is_paper_roi, annotated_box=lesion_box
        )
    return make_breast_input(
        image, size, cropped=region == "breast", stated_mm=spacing_mm, finder_grid=steps.finder_grid
    )


@functools.cache
def _trace_preprocess(steps: Preprocessing) -> Any:
    pixels_only = functools.partial(preprocess, steps._replace(finder_grid=None))
    return tf.function(pixels_only, reduce_retracing=True, autograph=False)


def _recompute_pixels(
    steps: Preprocessing, path: Path, spacing_mm: Any, lesion_box: tuple[int, ...] | None, identity: str
) -> Any:
    mammogram = read_mammogram(path)
    if mammogram.compute_digest() != identity:
        raise MammoError(f"{path} changed during the run. Run the same command again.")
    box = None if lesion_box is None else tf.constant(mammogram.geometry.normalize_boxes(lesion_box))
    pixels = tf.constant(mammogram.normalize_pixels())
    return _trace_preprocess(steps)(pixels, tf.constant(spacing_mm), box).pixels.numpy()


def _to_result(metadata: Arrays) -> ReadResult:
    return ReadResult(
        identity=str(metadata["identity"]),
        perceptual_hash=metadata["perceptual_hash"].tobytes(),
        inverted=bool(metadata["inverted"]),
        implant=bool(metadata["implant"]),
        region_found=bool(metadata["found"]),
        spacing_estimated=bool(metadata["spacing_mm"] and metadata["spacing_mm"] != metadata["stated_mm"]),
        error=get_verdict_error(int(metadata["verdict"])),
    )


class Preprocessor:
    """Preprocesses the files of a cohort into the cache, and builds a Dataset from them.

    It leaves `reserved_bytes` of the cache free for features, which cost more to compute.
    """

    def __init__(
        self,
        settings: Settings,
        steps: Preprocessing,
        cache: Cache,
        file_digests: dict[Path, str],
        reserved_bytes: int = 0,
    ) -> None:
        self._settings, self._steps, self._cache = settings, steps, cache
        self._file_digests, self._reserved_bytes = file_digests, reserved_bytes
        self._metadata: dict[str, Arrays] = {}
        self._process_pool = create_process_pool(min(WORKER_COUNT, 2))  # its workers start on first use

    def read_cases(self, cases: Sequence[Case]) -> list[ReadResult]:
        """Preprocess `cases` into the cache, and return their results for `Cohort.apply_read_results`."""
        errors = self._preprocess_missing(cases, "Reading images", use_box=False)
        return [
            ReadResult(error=errors[index]) if index in errors else _to_result(self._metadata[key])
            for index, key in enumerate(map(self.compute_key, cases))
        ]

    def build_dataset(self, cohort: Cohort, scratch_directory: Path | None = None) -> Dataset:
        """Build the dataset of `cohort`. Apply the results of `read_cases` to it first."""
        cases = cohort.used
        crops_boxes = self._steps.view.detects_region and self._settings.annotations.use != "never"
        box_rows = [row for row, case in enumerate(cases) if case.lesion and crops_boxes]
        box_cases = [cases[row] for row in box_rows]
        if errors := self._preprocess_missing(box_cases, "Cutting given boxes", use_box=True):
            raise InputError(f"{box_cases[min(errors)].image}: {errors[min(errors)]}.")
        sources = [(case, False) for case in cases] + [(case, True) for case in box_cases]
        keys = [self.compute_key(case, use_box=use_box) for case, use_box in sources]
        training_rows = np.arange(len(cases))
        training_rows[box_rows] = range(len(cases), len(keys))
        return Dataset(
            self._settings,
            cases,
            cohort.build_labels(),
            keys,
            [self._metadata[key] for key in keys],
            training_rows,
            self._cache,
            scratch_directory,
            lambda row: self._recompute_entry(*sources[row]),
        )

    def _recompute_entry(self, case: Case, use_box: bool) -> Arrays:
        """Recompute the entry of `case` in a subprocess, because tf.data may hold all TensorFlow threads."""
        key = self.compute_key(case, use_box=use_box)
        metadata = self._metadata[key]
        lesion_box, identity = case.lesion if use_box else None, str(metadata["identity"])
        task = (self._steps, case.path.absolute(), metadata["stated_mm"], lesion_box, identity)
        entry = metadata | {"pixels": self._process_pool.submit(_recompute_pixels, *task).result()}
        self._cache.put(key, entry, reserved_bytes=self._reserved_bytes)
        return entry

    def compute_key(self, case: Case, *, use_box: bool = False) -> str:
        """Return the cache key of the model input of `case`; with `use_box`, of its lesion box crop."""
        spacing = (case.spacing_mm, self._settings.cohort.pixel_spacing_mm)
        code_digest, file_digest = hash_code(*_PREPROCESSING_PACKAGES), self._file_digests[case.path]
        return compute_digest(code_digest, self._steps, file_digest, spacing, use_box and case.lesion)

    def _store_metadata(self, key: str, entry: Arrays | None) -> bool:
        if entry is not None:
            self._metadata[key] = {name: value for name, value in entry.items() if name != "pixels"}
        return entry is not None

    def _preprocess_missing(self, cases: Sequence[Case], title: str, *, use_box: bool) -> _ErrorsByIndex:
        """Preprocess the uncached `cases`, and return the errors of those that cannot be read."""
        keys = [self.compute_key(case, use_box=use_box) for case in cases]
        missing = [i for i, key in enumerate(keys) if not self._store_metadata(key, self._cache.get(key))]
        errors: _ErrorsByIndex = {}
        if missing:
            entries = self._stream_entries(cases, missing, errors, use_box=use_box).as_numpy_iterator()
            for entry, index in zip(track_progress(entries, title, len(missing)), missing, strict=True):
                if index not in errors:
                    entry["identity"] = np.array(entry["identity"].decode())
                    self._store_metadata(key := keys[index], entry)
                    if not self._cache.put(key, entry, reserved_bytes=self._reserved_bytes):
                        self._cache.put(key, self._metadata[key])
        return errors

    def _stream_entries(
        self, cases: Sequence[Case], indices: list[int], errors: _ErrorsByIndex, *, use_box: bool
    ) -> tf.data.Dataset:
        """Stream the entries of `cases` at `indices`. A read error yields a dummy, and goes in `errors`."""
        readers = get_reader_pool()

        def read_case(index: int) -> tuple[Any, ...]:
            case = cases[index]
            image, box = readers.read(case.path), np.array(case.lesion if use_box else [0] * 4, np.int32)
            if not isinstance(image, ImageError) and is_any_box_outside([tuple(box)], image.pixels.shape):
                image = ImageError(BOX_OUTSIDE_IMAGE)
            if isinstance(image, ImageError):
                errors[int(index)] = image
                return np.eye(MIN_SIDE, dtype=np.uint16), np.float32(1), 0 * box, "", np.zeros(0, np.int8)
            spacing = np.float32(case.spacing_mm or self._settings.cohort.pixel_spacing_mm)
            image_hash = np.frombuffer(compute_perceptual_hash(image.pixels), np.int8)
            box = image.geometry.normalize_boxes(box)
            return image.normalize_pixels(), spacing, box, image.compute_digest(), image_hash

        @tf.autograph.experimental.do_not_convert
        def transform_case(index: tf.Tensor) -> dict[str, tf.Tensor]:
            types = [tf.uint16, tf.float32, tf.int32, tf.string, tf.int8]
            pixels, spacing, box, identity, image_hash = tf.numpy_function(read_case, [index], types)
            pixels, spacing = tf.ensure_shape(pixels, [None, None]), tf.ensure_shape(spacing, [])
            lesion_box = tf.ensure_shape(box, [4]) if use_box else None
            entry: dict[str, tf.Tensor] = preprocess(self._steps, pixels, spacing, lesion_box)._asdict()
            entry |= entry.pop("content")._asdict()
            return entry | {"stated_mm": spacing, "identity": identity, "perceptual_hash": image_hash}

        return to_tf_dataset(np.array(indices)).map(transform_case, num_parallel_calls=WORKER_COUNT + 1)
