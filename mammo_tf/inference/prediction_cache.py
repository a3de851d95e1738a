"""On-disk prediction cache that lets a long `predict` call resume after it is killed."""

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ValidationError

from mammo_tf.data.cache import Cache, compute_digest, hash_code
from mammo_tf.files import OWNER_ONLY_MODE
from mammo_tf.inference.predictions import Prediction
from mammo_tf.inference.scorer import Task, TaskRunner
from mammo_tf.log import logger

_MAX_AGE_SECONDS = 7 * 24 * 3600


class _CachedPrediction(
    BaseModel, arbitrary_types_allowed=True, ser_json_bytes="base64", val_json_bytes="base64"
):
    prediction: Prediction
    heatmap: list[list[float]] | None


def score_resumably(score: TaskRunner, tasks: Sequence[Task], model: object) -> Iterator[Prediction]:
    """Yield the predictions for `tasks`, calling `score` only on those that no interrupted call cached.

    `repr(model)` must identify the model uniquely. Errors are not cached, as they may be transient.
    """
    directory, model_digest = _get_cache_directory(), compute_digest(model, hash_code("mammo_tf"))
    with contextlib.suppress(OSError):  # an unwritable cache only disables resuming
        directory.mkdir(OWNER_ONLY_MODE, parents=True, exist_ok=True)
        remove_cached_predictions(_MAX_AGE_SECONDS)
    keys = map(_get_cache_key, tasks)
    paths = [directory / f"{compute_digest(model_digest, key)}.json" if key else None for key in keys]
    cached_predictions = list(map(_read_entry, paths, tasks))
    pending_tasks = [task for task, cached in zip(tasks, cached_predictions, strict=True) if cached is None]
    if cached_count := len(tasks) - len(pending_tasks):
        logger.info(f"Resuming: {cached_count} of {len(tasks)} images were scored by an interrupted call.")
    new_predictions = score(pending_tasks)
    for path, prediction in zip(paths, cached_predictions, strict=True):
        if prediction is None:
            prediction = next(new_predictions)
            if path and not prediction.error:
                _write_entry(path, prediction)
        yield prediction
    next(new_predictions, None)  # exhaust the generator so that its cleanup runs
    for path in filter(None, paths):
        with contextlib.suppress(OSError):
            path.unlink()


def _get_cache_key(task: Task) -> object:
    """Return a key of `task` and its file's state. Every write changes the ctime, which cannot be set."""
    try:
        status = task.file.stat()
    except OSError:
        return None
    file_state = status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return task.in_memory_image is None and (task._replace(file=task.file.absolute()), file_state)


def _write_entry(path: Path, prediction: Prediction) -> None:
    heatmap = None if prediction.heatmap is None else prediction.heatmap.tolist()
    entry = _CachedPrediction(prediction=replace(prediction, image=Path(), heatmap=None), heatmap=heatmap)
    with contextlib.suppress(OSError):
        path.write_text(entry.model_dump_json(), "utf-8")


def _read_entry(path: Path | None, task: Task) -> Prediction | None:
    """Return the cached prediction, or None if it is missing or truncated or an output PNG was deleted."""
    if path is None or not all(map(os.path.exists, filter(None, (task.heatmap_file, task.picture_file)))):
        return None
    try:
        entry = _CachedPrediction.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        return None
    heatmap = None if entry.heatmap is None else np.array(entry.heatmap, np.float32)
    return replace(entry.prediction, image=task.file, heatmap=heatmap)


def _get_cache_directory() -> Path:
    return Cache.get_root_directory() / "answers"


def remove_cached_predictions(older_than_seconds: float = 0) -> None:
    """Remove the cached predictions that are at least `older_than_seconds` old."""
    for path in _get_cache_directory().glob("[0-9a-f]" * 64 + ".json"):
        with contextlib.suppress(FileNotFoundError):
            if path.stat().st_mtime <= time.time() - older_than_seconds:
                path.unlink()
