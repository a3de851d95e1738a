"""Scoring on Apache Beam workers."""

import functools
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mammo_tf.data.beam import BeamJob
from mammo_tf.files import write_atomically
from mammo_tf.inference.predictions import Prediction
from mammo_tf.inference.scorer import Scorer, Task
from mammo_tf.serving.model_source import ModelSource

_OUTPUT_FILE_FIELDS = ("heatmap_file", "picture_file")


def predict_on_beam(
    source: ModelSource, version: int | None, options: str, tasks: Sequence[Task]
) -> Iterator[Prediction]:
    """Yield each task's prediction by `version` of the model at `source`.

    Workers write PNG files to the job directory, from which they are copied to the tasks' output paths.
    """
    with BeamJob(options) as job:
        if isinstance(source.location, Path):
            source = source._replace(location=job.stage_path(source.location))
        worker_tasks = [_build_worker_task(task, job.directory / str(n)) for n, task in enumerate(tasks)]
        score_tasks = functools.partial(_score_tasks, source, version)
        # Incremental results let a killed process resume.
        predictions = job.map(score_tasks, worker_tasks, "Scoring", incremental=True)
        for prediction, task, worker_task in zip(predictions, tasks, worker_tasks, strict=True):
            for name in _OUTPUT_FILE_FIELDS:
                if (worker_file := getattr(worker_task, name)) and worker_file.exists():
                    with write_atomically(getattr(task, name)) as temporary_path:
                        shutil.copyfile(worker_file, temporary_path)
            yield replace(prediction, image=task.file)


def _build_worker_task(task: Task, stem: Path) -> Task:
    output_files: dict[str, Any] = {
        name: getattr(task, name) and stem.with_suffix(f".{name}.png") for name in _OUTPUT_FILE_FIELDS
    }
    return task._replace(file=task.file.absolute(), **output_files)


@functools.lru_cache(1)
def _get_scorer(source: ModelSource, version: int | None) -> Scorer:
    model = source.load()
    model.version = version
    return Scorer(model)


def _score_tasks(source: ModelSource, version: int | None, tasks: Sequence[Task]) -> list[Prediction]:
    return list(_get_scorer(source, version).predict_tasks(tasks))
