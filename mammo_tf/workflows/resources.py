"""Estimate the disk space and duration of a run before it starts."""

import math
import os
import shutil
from pathlib import Path

from rich.filesize import decimal

from mammo_tf.classifiers.estimator import Estimator
from mammo_tf.cohort.cases import Cohort
from mammo_tf.data.cache import Cache
from mammo_tf.errors import InputError
from mammo_tf.models.backbones import PER_PATCH
from mammo_tf.parallel import WORKER_COUNT

# Seconds on two cores of the Zen 5 in docs/measurements.md.
_STARTUP_SECONDS = 25.0
_MASK_SECONDS, _DETECTOR_SECONDS, _READ_SECONDS_PER_MEGAPIXEL = 0.015, 0.08, 0.004
_FORWARD_PASSES_PER_STEP = 4
_FORWARD_PASSES_PER_HEAD_STEP, _MIN_HEAD_STEP_PIXELS = 0.03, 5000
_MIN_DETECTOR_SIDE = 700
_POOLED_FEATURE_BYTES = 20_000
_INPUT_BYTES_PER_PIXEL = 1.6  # compressed
_MODEL_COPY_COUNT = 8  # the checkpoint with its optimizer, and classifier and export in the stage and the run


def estimate_feature_bytes(estimator: Estimator, image_count: int) -> int:
    """Estimate the size of the cached features of `image_count` images."""
    settings = estimator.settings
    if estimator.pooling == PER_PATCH:
        return round(image_count * math.prod(settings.view.size) * settings.backbone.feature_bytes_per_pixel)
    return image_count * _POOLED_FEATURE_BYTES * settings.augment.copies


def estimate_reused_feature_bytes(estimator: Estimator, image_count: int) -> int:
    """Estimate the size of the features that are read repeatedly and must therefore be stored."""
    return estimate_feature_bytes(estimator, min(image_count, 2 * estimator.traits.max_images))


def estimate_input_bytes(estimator: Estimator, image_count: int) -> int:
    """Estimate the size of `image_count` cached model inputs."""
    return round(image_count * _INPUT_BYTES_PER_PIXEL * math.prod(estimator.settings.view.size))


def estimate_seconds(estimator: Estimator, cohort: Cohort) -> float:
    """Estimate the duration of a run with an empty cache, assuming Zen 5 cores."""
    settings, traits, cases = estimator.settings, estimator.traits, cohort.used
    splits, pixel_count = settings.create_splits(cohort), math.prod(settings.view.size)
    seconds = _READ_SECONDS_PER_MEGAPIXEL * sum(math.prod(case.header.size) for case in cases) / 1e6
    seconds += len(cases) * (_MASK_SECONDS + traits.seconds_per_image)
    if settings.view.detects_region or traits.preprocessing.finder_grid:
        seconds += _DETECTOR_SECONDS * sum(max(case.header.size) >= _MIN_DETECTOR_SIDE for case in cases)
    sizes = [len(split.train) for split in splits] + ([len(cases)] if len(splits) > 1 else [])
    copy_count = settings.augment.copies if settings.frozen else 1
    head_steps = sum(min(size, traits.max_images) for size in sizes) * traits.head_epochs
    passes = len(cases) * copy_count * settings.network.orientations
    passes += round(head_steps * max(_FORWARD_PASSES_PER_HEAD_STEP, _MIN_HEAD_STEP_PIXELS / pixel_count))
    if not settings.frozen:
        passes += sum(sizes) * settings.augment.copies * settings.training.epochs * _FORWARD_PASSES_PER_STEP
    seconds += passes * settings.backbone.seconds_per_megapixel * pixel_count / 1e6
    return _STARTUP_SECONDS + seconds * 2 / WORKER_COUNT


def describe_requirements(estimator: Estimator, cohort: Cohort, cache: Cache) -> str:
    """Return a sentence with the estimated duration and cache size of a run."""
    count, minutes = len(cohort.used), estimate_seconds(estimator, cohort) / 60
    required_bytes = estimate_input_bytes(estimator, count) + estimate_reused_feature_bytes(estimator, count)
    duration = f"{max(round(minutes), 1)} min" if minutes < 100 else f"{minutes / 60:.0f} h"
    cost = f"{duration} on {WORKER_COUNT} cores and {decimal(required_bytes)} of cache."
    if (max_bytes := cache.get_max_bytes()) < required_bytes:
        cost += f" Only {decimal(int(max_bytes))} may be cached, so some images will be read again."
    return f"From an empty cache, this takes roughly {cost}"


def require_writable(directory: Path) -> Path:
    """Return `directory` or its nearest existing ancestor. Raise InputError if that is not writable."""
    ancestor = next(path for path in (directory, *directory.parents) if path.exists())
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
        raise InputError(f"{directory} cannot be written: {ancestor} is not a writable directory.")
    return ancestor


def require_disk_space(
    estimator: Estimator, image_count: int, cache: Cache, run: Path, *other_directories: Path
) -> None:
    """Raise InputError if disk space is insufficient. Features that exceed `cache` count against `run`."""
    overflow_bytes = max(estimate_reused_feature_bytes(estimator, image_count) - cache.get_max_bytes(), 0)
    for directory in (run, *other_directories):
        required_bytes = estimator.settings.backbone.size_mb * 1e6 * _MODEL_COPY_COUNT
        required_bytes += overflow_bytes if directory is run else 0
        if (free_bytes := shutil.disk_usage(require_writable(directory)).free) < required_bytes:
            raise InputError(
                f"{directory} needs {decimal(int(required_bytes))} of disk, and only "
                f"{decimal(free_bytes)} are free."
            )
