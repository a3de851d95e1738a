"""The prediction API, in process or over gRPC."""

import functools
import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mammo_tf.cohort.cases import Case
from mammo_tf.data.beam import create_header_reader
from mammo_tf.errors import InputError
from mammo_tf.files import AnyPath
from mammo_tf.inference.beam_scoring import predict_on_beam
from mammo_tf.inference.case_metadata import build_cases, check_groups
from mammo_tf.inference.exam_results import ScoredFiles
from mammo_tf.inference.exams import GroupPrediction, aggregate_predictions, reconcile_marks
from mammo_tf.inference.findings_file import check_findings_file, tee_findings
from mammo_tf.inference.grouping import attribute_damaged_files, group_exams
from mammo_tf.inference.predictions import Prediction
from mammo_tf.inference.scorer import Scorer, Task, TaskRunner, predict_cases
from mammo_tf.log import logger
from mammo_tf.parallel import WORKER_COUNT
from mammo_tf.progress import track_progress
from mammo_tf.reading.file_discovery import find_images
from mammo_tf.reading.in_memory import IN_MEMORY_TYPES, InMemoryImage
from mammo_tf.reading.mammogram import check_spacing
from mammo_tf.reading.png_output import allocate_output_paths
from mammo_tf.serving.builtin import BUILTIN, find_model
from mammo_tf.serving.client import DEFAULT_TIMEOUT_SECONDS, RemoteModel
from mammo_tf.serving.model_source import ModelSource
from mammo_tf.serving.protocol import HEATMAP_SIGNATURE
from mammo_tf.serving.tls import Tls

_MIN_RESUMABLE_TASKS = 200
Paths = AnyPath | Iterable[AnyPath]
Images = AnyPath | InMemoryImage | Iterable[AnyPath | InMemoryImage]


def _to_image_list(images: Images) -> list[Any]:
    is_single = isinstance(images, (str, bytes, os.PathLike, *IN_MEMORY_TYPES))
    items: list[Any] = list(images) if isinstance(images, Iterable) and not is_single else [images]
    for item in items:
        if not isinstance(item, (str, os.PathLike, *IN_MEMORY_TYPES)):
            raise InputError(
                "Each image in `paths` must be a path, a NumPy array, a pydicom data set or a result of "
                f"read_mammogram, got {type(item).__name__}."
            )
    return items


def _find_files(paths: Images) -> list[Path]:
    items = _to_image_list(paths)
    if any(isinstance(item, IN_MEMORY_TYPES) for item in items):
        raise InputError("`paths` must be files: only `predict` without `labels` takes in-memory images.")
    return find_images(map(Path, items))


def _build_tasks(images: Images, template: Task) -> Iterator[Task]:
    """Yield one task per image. An in-memory image is named after its index in `images`."""
    items = enumerate(_to_image_list(images))
    for is_in_memory, group in itertools.groupby(items, lambda item: isinstance(item[1], IN_MEMORY_TYPES)):
        if is_in_memory:
            yield from (template._replace(file=Path(f"image-{n}"), in_memory_image=item) for n, item in group)
        else:
            yield from (template._replace(file=file) for file in find_images(Path(path) for _, path in group))


def _log_calibration_note(predictions: Iterable[Prediction]) -> Iterator[Prediction]:
    is_logged = False
    for prediction in predictions:
        if prediction.calibration_note and not is_logged:
            is_logged = True
            logger.info(prediction.calibration_note)
        yield prediction


class Predictor:
    """Scores images with a loaded model or over a persistent server connection.

    Args:
        model: An exported version, or its parent directory for the latest. Defaults to the built-in model.
        server: HOST:PORT of TensorFlow Serving or `mammo-tf serve`, instead of `model`.
        name: The model's name on the server.
        tls: The certificates for the connection. If None, the connection is not encrypted.
        timeout: The request timeout per image, in seconds.
        in_flight: The number of images scored concurrently.

    Raises:
        InputError: If both `model` and `server` are given, or either has no usable model.
        MammoError: If `server` does not respond.

    Example:
        >>> predictor = Predictor(model="saved_models/NAME")
        >>> for exam in predictor.predict_by("patient", "new/"):
        ...     print(exam.patient_id, exam.study_date, exam.prediction, exam.error)
    """

    def __init__(
        self,
        *,
        model: AnyPath | None = None,
        server: str | None = None,
        name: str | None = None,
        tls: Tls | None = None,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        in_flight: int = WORKER_COUNT + 1,
    ) -> None:
        if model is not None and server is not None:
            raise InputError(f"`model` and `server` are mutually exclusive, got {model} and {server}.")
        location = find_model(BUILTIN if model is None else model).absolute() if server is None else server
        self._source, self._in_flight = ModelSource(location, name, tls, timeout), in_flight
        self.model = self._source.load()

    @property
    def has_heatmaps(self) -> bool:
        """Whether the model outputs heat maps."""
        return HEATMAP_SIGNATURE in self.model.signatures

    @property
    def is_remote(self) -> bool:
        """Whether the model runs on a server."""
        return isinstance(self.model, RemoteModel)

    @property
    def scorer(self) -> Scorer:
        """A scorer for the most recently used model version."""
        return Scorer(self.model, self._in_flight)

    def get_latest_scorer(self) -> Scorer:
        """Pin the model's latest version, which a server may replace at any time.

        Returns:
            A scorer that keeps that version.

        Raises:
            MammoError: If the server does not respond.
        """
        model = self.model = self.model.get_latest_version()
        return Scorer(model, self._in_flight)

    def predict(
        self,
        paths: Images,
        *,
        labels: AnyPath | None = None,
        columns: Mapping[str, str] | None = None,
        with_heatmaps: bool = True,
        **options: Any,
    ) -> Iterator[Prediction]:
        """Score images lazily.

        Args:
            paths, labels, **options: As for `mammo_tf.predict`.
            columns: The column names in `labels`, by role.
            with_heatmaps: Whether to compute heat maps. Without them, a server's first response is faster.

        Returns:
            An iterator of one prediction per image, in input order.

        Raises:
            InputError: If an argument is invalid, or requires findings that the model does not output.
            MammoError: If the server does not respond.
        """
        run_tasks: TaskRunner = functools.partial(self._run_tasks, self.get_latest_scorer(), **options)
        template, findings = Task(with_heatmap=with_heatmaps), options.get("findings")
        if labels is None:
            predictions = run_tasks(list(_build_tasks(paths, template)))
        else:
            files = _find_files(paths)
            cases = build_cases(files, Path(labels), columns or {}, create_header_reader(options.get("beam")))
            predictions = predict_cases(run_tasks, cases[: len(files)], template)
        return predictions if findings is None else tee_findings(Path(findings), predictions)

    def predict_by(
        self,
        by: str,
        paths: Paths,
        *,
        labels: AnyPath | None = None,
        columns: Mapping[str, str] | None = None,
        **options: Any,
    ) -> list[GroupPrediction]:
        """Score files and aggregate their predictions by breast or exam.

        Args:
            by: "breast" for one prediction per breast of each exam, or "patient" for one per exam.
            paths: Image files or directories.
            labels: A sheet of patients, exams and sides. By default, they are read from the headers.
            columns, **options: As for `predict`.

        Returns:
            One prediction per breast or exam.

        Raises:
            InputError: If the ids do not identify patients, or `by` is "breast" and a side is unknown.
        """
        if by not in ("breast", "patient"):
            raise InputError(f"`by` must be 'breast' or 'patient', got {by!r}.")
        scorer = self.get_latest_scorer()
        _, cases, predictions = self._score_files(scorer, paths, by, labels, columns, options)
        return aggregate_predictions(cases, predictions, by)

    def predict_exams(
        self,
        paths: Paths,
        *,
        by: str = "patient",
        labels: AnyPath | None = None,
        columns: Mapping[str, str] | None = None,
        **options: Any,
    ) -> ScoredFiles:
        """Score files and render their views.

        Args:
            paths, by, labels, columns, **options: As for `predict_by`.

        Returns:
            The input of `write_worklist` and `write_dicom_results`.

        Raises:
            InputError: As for `predict_by`, or if the model's classes are not ordered.
        """
        scorer = self.get_latest_scorer()
        model = scorer.describe_model()
        model.require_ordered_classes()
        results = self._score_files(scorer, paths, by, labels, columns, options, render=True)
        return ScoredFiles(model, *results)

    def _score_files(
        self,
        scorer: Scorer,
        paths: Paths,
        by: str,
        labels: AnyPath | None,
        columns: Mapping[str, str] | None,
        options: Mapping[str, Any],
        *,
        render: bool = False,
    ) -> tuple[list[Path], list[Case], dict[Path, Prediction]]:
        """Return the files in `paths`, their cases, and the predictions for the cases that were readable."""
        files, sheet = list(dict.fromkeys(_find_files(paths))), None if labels is None else Path(labels)
        cases = build_cases(files, sheet, columns or {}, create_header_reader(options.get("beam")))
        check_groups(cases, by)
        valid_cases = [case for case in cases if case.status == "used"]
        run_tasks = functools.partial(self._run_tasks, scorer, **options)
        results = predict_cases(run_tasks, valid_cases, Task(with_identity=True, with_view_image=render))
        results = track_progress(results, "Scoring", len(valid_cases), keep_bar=False)
        predictions = {prediction.image: prediction for prediction in results}
        skipped_cases = (case for case in cases if case.status == "excluded" or not case.shows_breast)
        for reason, count in Counter(case.reason for case in skipped_cases).items():
            logger.warning(f"Not scored: {reason} ({count}).")
        attribute_damaged_files(cases)
        for exam in group_exams(cases):
            predictions |= reconcile_marks(exam, predictions)
        if (findings := options.get("findings")) is not None:
            list(tee_findings(Path(findings), predictions.values()))
        return files, cases, predictions

    def _run_tasks(
        self,
        scorer: Scorer,
        tasks: Sequence[Task],
        *,
        pixel_spacing_mm: float | None = None,
        heatmaps: AnyPath | None = None,
        pictures: AnyPath | None = None,
        findings: AnyPath | None = None,
        beam: str | None = None,
    ) -> Iterator[Prediction]:
        check_spacing(pixel_spacing_mm)
        if findings is not None:
            check_findings_file(Path(findings))
        if findings is not None or pictures is not None:
            scorer.describe_model().require_findings()
        if heatmaps and pictures and Path(heatmaps).resolve() == Path(pictures).resolve():
            raise InputError(
                f"`heatmaps` and `pictures` use the same file names and must differ; both are {pictures}."
            )
        tasks = [task._replace(fallback_spacing_mm=pixel_spacing_mm) for task in tasks]
        for name, directory in (("heatmap_file", heatmaps), ("picture_file", pictures)):
            if directory is not None:
                paths: list[Any] = allocate_output_paths([t.file for t in tasks], Path(directory).absolute())
                tasks = [task._replace(**{name: path}) for task, path in zip(tasks, paths, strict=True)]
        run_tasks: TaskRunner = scorer.predict_tasks
        if beam is not None:
            run_tasks = functools.partial(predict_on_beam, self._source, scorer.model.version, beam)
        if len(tasks) >= _MIN_RESUMABLE_TASKS:
            from mammo_tf.inference.prediction_cache import score_resumably

            metadata = {name: values.tolist() for name, values in sorted(scorer.read_metadata().items())}
            model_key = self._source, scorer.model.version, metadata
            run_tasks = functools.partial(score_resumably, run_tasks, model=model_key)
        return _log_calibration_note(run_tasks(tasks))


def predict(
    paths: Images,
    *,
    labels: AnyPath | None = None,
    pixel_spacing_mm: float | None = None,
    heatmaps: AnyPath | None = None,
    pictures: AnyPath | None = None,
    findings: AnyPath | None = None,
    beam: str | None = None,
    **source: Any,
) -> list[Prediction]:
    """Score files, directories of files, and in-memory images.

    Args:
        paths: One or more images: paths, pydicom data sets, results of `read_mammogram`, or arrays
            [rows, columns] as a viewer displays them, of integers or of floats in [0, 1].
        labels: A sheet with pixel spacings and implant flags.
        pixel_spacing_mm: The spacing of images for which neither the sheet nor the header gives one.
        heatmaps: Output directory for a PNG of each image with its heat map and findings.
        pictures: Output directory for a PNG of each image with its findings only.
        findings: Output CSV file for the findings, which each prediction also contains.
        beam: Apache Beam options, or "" for the local runner. None disables Beam.
        **source: `model=DIR` or `server="HOST:PORT"`, and the other arguments of `Predictor`. Defaults to
            the built-in model.

    Returns:
        One prediction per image, in input order. An image that cannot be scored has an `error`.

    Raises:
        InputError: If an argument is invalid.

    Example:
        >>> for result in predict("new/", model="saved_models/NAME"):
        ...     print(result.image, result.prediction, result.probabilities, result.error)
    """
    options: dict[str, Any] = {"heatmaps": heatmaps, "pictures": pictures, "findings": findings, "beam": beam}
    predictor = Predictor(**source)
    return list(predictor.predict(paths, labels=labels, pixel_spacing_mm=pixel_spacing_mm, **options))
