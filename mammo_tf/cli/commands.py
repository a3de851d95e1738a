"""Commands that train and use models. Imports are deferred because TensorFlow loads slowly."""

import functools
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mammo_tf
from mammo_tf.cli.prediction_tables import print_groups, print_predictions
from mammo_tf.cli.site_summaries import print_calibration
from mammo_tf.cli.summary import print_next_steps, print_results, print_trials, report_failures
from mammo_tf.errors import InputError
from mammo_tf.log import BOLD, logger
from mammo_tf.progress import show_spinner, track_progress

_DEMO_PATIENT_COUNT = 30
_DEMO_MARKER_FILE = ".mammo-tf-demo"


def _parse_settings(settings: Sequence[tuple[str, str]] | None) -> dict[str, Any]:
    from mammo_tf.config.pipeline_files import parse_value

    return {key: parse_value(value) for key, value in settings or ()}


def run_train(data: Path, settings: Sequence[tuple[str, str]] | None, **options: Any) -> int:
    """Run the `train` command."""
    run = mammo_tf.train_model(data, settings=_parse_settings(settings), **options)
    print_results(run)
    return print_next_steps(run, run.folder)


def run_sweep(
    data: Path, settings: Sequence[tuple[str, str]] | None, vary: Sequence[tuple[str, str]], **options: Any
) -> int:
    """Run the `sweep` command."""
    from mammo_tf.config.pipeline_files import parse_values

    choices: dict[str, list[Any]] = {}
    for key, text in vary:
        choices.setdefault(key, []).extend(parse_values(text))
    result = mammo_tf.sweep_settings(data, vary=choices, settings=_parse_settings(settings), **options)
    print_trials(result.trials, list(result.best))
    print_results(result.run)
    return print_next_steps(result.run, result.folder)


def run_evaluate(data: Path, **options: Any) -> int:
    """Run the `evaluate` command."""
    run = mammo_tf.evaluate_model(data, **options)
    print_results(run)
    return 1 if run.record["failed"] else 0


def run_calibrate(data: Path, **options: Any) -> int:
    """Run the `calibrate` command."""
    run = mammo_tf.calibrate_model(data, **options)
    print_calibration(run)
    return 1 if run.held_back or run.record["failed"] else 0


def _pop_tls(options: dict[str, Any], *, is_requested: bool = False) -> "mammo_tf.Tls | None":
    """Remove --ca, --cert and --key from `options`, and return them as one object if TLS is in use."""
    files = [options.pop(name) for name in ("ca", "cert", "key")]
    return mammo_tf.Tls(*files) if is_requested or any(files) else None


def run_predict(paths: list[Path], by: str, worklist: Path | None, dicom: Path | None, **options: Any) -> int:
    """Run the `predict` command."""
    from mammo_tf.reading.file_discovery import find_images
    from mammo_tf.reading.workers import get_reader_pool

    files = find_images(paths)
    get_reader_pool().start()

    tls = _pop_tls(options, is_requested=options.pop("tls"))
    source = {name: options.pop(name) for name in ("model", "server", "name", "timeout", "in_flight")}
    predictor = mammo_tf.Predictor(
        tls=tls, **{name: value for name, value in source.items() if value is not None}
    )
    if options["heatmaps"] and not predictor.has_heatmaps:
        logger.info("This model makes no heat maps, so the pictures show the region that it scored.")
    if worklist or dicom:
        status = _predict_exams(predictor, files, by, worklist=worklist, dicom=dicom, **options)
    elif by == "image":
        predictions = predictor.predict(files, with_heatmaps=False, **options)
        predictions = track_progress(predictions, "Scoring", len(files), keep_bar=False)
        status = print_predictions(predictions, predictor.scorer.describe_model())
    else:
        groups = predictor.predict_by(by, files, **options)
        status = print_groups(groups, by, predictor.scorer.describe_model())
    if predictor.is_remote:
        logger.info(f"The answers are from {predictor.model}.")
    return status


def _predict_exams(predictor: "mammo_tf.Predictor", files: list[Path], by: str, **options: Any) -> int:
    from mammo_tf.inference.worklist import check_worklist_file, write_worklist

    if worklist := options.pop("worklist"):
        check_worklist_file(worklist)
    if dicom := options.pop("dicom"):
        from mammo_tf.pacs.results import validate_dicom_output, write_dicom_results

        validate_dicom_output(files, predictor.scorer.describe_model(), dicom)
    scored = predictor.predict_exams(files, by=by, **options)
    if worklist:
        write_worklist(scored, worklist)
    status = report_failures(write_dicom_results(scored, dicom)) if dicom else 0
    if by == "image":
        return print_predictions(scored.get_image_predictions(), scored.model) or status
    return print_groups(scored.get_group_predictions(by), by, scored.model) or status


def run_listen(send_ca: Path | None, server_ca: Path | None, **options: Any) -> int:
    """Run the `listen` command."""
    from mammo_tf.pacs.listener import Listener

    source = {name: options.pop(name) for name in ("model", "server", "name")}
    if server_ca and not source["server"]:
        raise InputError("--server-ca requires --server.")
    key_pair = options["cert"], options["key"]
    server_tls, send_tls = (mammo_tf.Tls(ca, *key_pair) if ca else None for ca in (server_ca, send_ca))
    connect, tls = functools.partial(mammo_tf.Predictor, tls=server_tls, **source), _pop_tls(options)
    listener = Listener(connect=connect, tls=tls, send_tls=send_tls, **options)
    try:
        threading.Event().wait()
    except KeyboardInterrupt:
        listener.stop()
    return 0


def run_builtin(export: Path, weights: str) -> int:
    """Run the `builtin` command."""
    from mammo_tf.serving.builtin import publish_builtin

    logger.info(f"The built-in model is in {publish_builtin(export, weights)}.")
    return 0


def run_serve(directory: Path | None, model: Path | None, **options: Any) -> int:
    """Run the `serve` command."""
    tls = _pop_tls(options)
    from mammo_tf.inference.predictions import UNCALIBRATED_NOTE
    from mammo_tf.inference.scorer import Scorer
    from mammo_tf.serving.builtin import BUILTIN, resolve_model_directory

    model_directory = resolve_model_directory(directory or model or BUILTIN)
    with show_spinner("Loading the model"):
        from mammo_tf.serving.server import ModelServer

        server = ModelServer(model_directory, tls=tls, **options)
        is_calibrated = Scorer(server.model).read_metadata()["calibrated"].all()
    try:
        logger.info(
            f"Serving version {server.version} of {server.name} at {server.address}. Ctrl-C stops it."
        )
        if not is_calibrated:
            logger.info(UNCALIBRATED_NOTE)
        logger.info(f"Next: mammo-tf predict FILE --server {server.address}{' --ca PEM' if tls else ''}")
        server.wait()
    except KeyboardInterrupt:
        server.stop()
    return 0


def run_demo(out: Path) -> int:
    """Run the `demo` command."""
    from mammo_tf.phantoms.dataset import write_dataset

    paths = (out / name for name in ("phantoms", "new-phantoms", "run", "model"))
    if (path := next(filter(Path.exists, paths), None)) and not (out / _DEMO_MARKER_FILE).exists():
        raise InputError(f"{path} exists, and the demo would write into it. Choose another --out.")
    print_step = functools.partial(logger.info, extra=BOLD)
    out.mkdir(parents=True, exist_ok=True)
    (out / _DEMO_MARKER_FILE).touch()
    print_step("1. Making phantom DICOMs. Results on phantoms say nothing about accuracy on patients.")
    write_dataset(out / "phantoms", range(_DEMO_PATIENT_COUNT))
    write_dataset(out / "new-phantoms", [_DEMO_PATIENT_COUNT])
    print_step("2. Scoring a phantom with a mass in its right breast with the built-in model, untrained")
    from mammo_tf.serving.server import ModelServer

    def print_scores(predictor: "mammo_tf.Predictor", **options: Any) -> int:
        predictions = predictor.predict(out / "new-phantoms", **options)
        return print_predictions(predictions, predictor.scorer.describe_model())

    print_scores(mammo_tf.Predictor(), findings=out / "findings.csv")
    logger.info(f"Its boxes are in {out / 'findings.csv'}.")
    print_step("3. Training and exporting")
    run = mammo_tf.train_model(out / "phantoms", out=out / "run", export=out / "model")
    print_results(run)
    print_step("4. Serving the trained model, and asking over gRPC about that phantom, which is new to it")
    server = ModelServer(run.model, port=0)
    try:
        status = print_scores(mammo_tf.Predictor(server=server.address))
    finally:
        server.stop()
    print_step("Next: mammo-tf predict DIR, or with a sheet DATA/labels.csv: mammo-tf train DATA")
    return status
