"""The `train` workflow: plan, run the stages, release. TensorFlow is imported only when needed."""

from pathlib import Path
from typing import Unpack

from mammo_tf.classifiers.registry import create_estimator
from mammo_tf.data.cache import Cache
from mammo_tf.files import AnyPath
from mammo_tf.log import logger
from mammo_tf.runs.blessing import release_model
from mammo_tf.runs.lineage import register_run
from mammo_tf.runs.run_directory import Run, RunDirectory
from mammo_tf.workflows.configuration import reject_unused_settings
from mammo_tf.workflows.planning import Plan, TrainOptions, build_plan, resolve_options
from mammo_tf.workflows.resources import describe_requirements, require_disk_space


def train_model(
    data: AnyPath,
    *,
    out: AnyPath | None = None,
    export: AnyPath | None = None,
    force: bool = False,
    beam: str | None = None,
    **options: Unpack[TrainOptions],
) -> Run:
    """Train a classifier, measure it on held-out patients, and export it as a numbered version.

    Args:
        data: The image directory, with labels.csv unless `labels` names another sheet.
        out: The run directory. An interrupted run in it is resumed.
        export: The directory to which the model is exported as the next version.
        force: Export even if the served version is better or has other classes.
        beam: Apache Beam pipeline options, "" for the local runner, or None to disable Beam.
        **options: The other options of `mammo-tf train`. `settings` holds those of `--set`.

    Returns:
        The finished run, with its metrics and the exported model's directory.

    Raises:
        InputError: If an option or the cohort is invalid, or disk space is insufficient.
        MammoError: If training or the export fails.

    Example:
        >>> run = train_model("DATA", folds=5, settings={"classifier.passes": 8})
        >>> run.metrics["patient"]["auc"]
    """
    settings, unused_reasons = resolve_options(options)
    reject_unused_settings(unused_reasons)
    return run_plan(build_plan(data, options, settings, beam), out, export, force=force, beam=beam)


def run_plan(
    plan: Plan,
    output_directory: AnyPath | None,
    export: AnyPath | None,
    *,
    force: bool,
    beam: str | None = None,
) -> Run:
    """Run the unfinished stages of `plan`, and release the model to `export`."""
    default_directory = Path("runs", f"{plan.name}-{plan.fingerprint[:8]}")
    run = RunDirectory(Path(output_directory or default_directory), plan.fingerprint)
    export_directory = Path(export or Path("saved_models", plan.name))
    record = run.read_finished_record()
    if record is None:
        estimator, cache = create_estimator(plan.settings), Cache()
        require_disk_space(estimator, len(plan.cohort.used), cache, run.path, export_directory)
        logger.info(describe_requirements(estimator, plan.cohort, cache))
        if beam is not None:
            from mammo_tf.workflows.beam_cache import fill_cache

            fill_cache(plan, estimator, cache, beam)
        from mammo_tf.workflows.training_stages import run_stages

        record = run_stages(run, plan, estimator, cache)
    else:
        logger.info("This run is finished already; nothing is trained again.")
    register_run(run.path)
    model, held_back, note = release_model(
        run, record, plan.cohort, plan.settings, export_directory, force=force
    )
    return Run(run.path, model, run.read_json("metrics.json"), record, held_back, note)
