"""Run the trials of a sweep."""

import copy
import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mammo_tf.classifiers.estimator import Estimator, FitContext
from mammo_tf.classifiers.registry import create_estimator
from mammo_tf.cohort.splits import Split, draw_split, require_patients
from mammo_tf.config.settings import Settings
from mammo_tf.data.cache import Cache
from mammo_tf.data.dataset import Dataset
from mammo_tf.evaluation.metrics import METRICS, HeldOutFold, pool_folds, summarise_metrics
from mammo_tf.files import write_csv, write_json
from mammo_tf.log import BOLD, logger
from mammo_tf.reporting.tensorboard import TensorBoardWriter
from mammo_tf.runs.run_directory import RunDirectory
from mammo_tf.training.initial_weights import InitialWeights
from mammo_tf.workflows.planning import Plan
from mammo_tf.workflows.training_stages import prepare_dataset, translate_tf_errors

_TrialInputs = tuple[Estimator, Dataset, Split, InitialWeights]
_RESULT_FILE = "result.json"


def run_trials(
    run: RunDirectory,
    plan: Plan,
    candidates: Sequence[tuple[dict[str, Any], Settings]],
    ratios: Sequence[tuple[float, float]],
) -> dict[str, Any]:
    """Run all `candidates` at all `ratios`; return the record with the best by mean image validation AUC."""
    cache, directories = Cache(), []
    trials: list[dict[str, Any]] = []

    def prepare_inputs(settings: Settings) -> _TrialInputs:
        cohort, estimator = copy.deepcopy(plan.cohort), create_estimator(settings)
        initial_weights = InitialWeights(settings, plan.base_weights_path)
        dataset = prepare_dataset(plan, cohort, estimator, cache)
        dataset = replace(dataset, scratch_directory=run.scratch_directory)
        return estimator, dataset, settings.create_splits(cohort)[0], initial_weights

    with run.acquire_lock([]), translate_tf_errors():
        for values, settings in candidates:
            get_inputs = functools.cache(functools.partial(prepare_inputs, settings))
            display_values = {k: str(v) if isinstance(v, list) else v for k, v in values.items()}
            hyperparameters = {key: settings.get_redacted_values().get(key, "unused") for key in values}
            for train_part, validation_part in ratios:
                number, ratio = len(trials) + 1, f"{train_part:g}:{validation_part:g}"
                description = ", ".join([*(f"{key}={value}" for key, value in display_values.items()), ratio])
                logger.info(f"Trial {number} of {len(candidates) * len(ratios)}: {description}", extra=BOLD)
                name, fraction = f"trial-{number}", validation_part / (train_part + validation_part)
                trial = functools.partial(
                    _run_trial, get_inputs, fraction, name, run.get_checkpoint_path(name)
                )
                directories.append(directory := run.run_stage(name, trial))
                result = json.loads((directory / _RESULT_FILE).read_bytes())
                trials.append({"trial": number, **display_values, "ratio": ratio, **result})
                scores = {f"validation/{metric}": result[metric] for metric in METRICS}
                writer = TensorBoardWriter(directory / "tensorboard")
                writer.write_trial(name, hyperparameters | {"ratio": ratio}, scores)
        aucs = np.reshape([trial["auc"] for trial in trials], (-1, len(ratios)))
        best_index = int(aucs.mean(axis=1).argmax())
        for index, row in enumerate(trials):
            row["best"] = index // len(ratios) == best_index
        write_csv(run.path / "sweep.csv", list(trials[0]), [list(row.values()) for row in trials])
        run.merge_tensorboards(directories)
        return run.write_record({**plan.sources, "best": candidates[best_index][0], "trials": trials})


def _run_trial(
    get_inputs: Callable[[], _TrialInputs],
    validation_fraction: float,
    name: str,
    checkpoint: Path,
    directory: Path,
) -> None:
    estimator, dataset, outer_split, initial_weights = get_inputs()
    labels, settings = dataset.labels, dataset.settings
    eligible_rows = dataset.exclude_pretraining_rows(outer_split.train)
    validation = eligible_rows[draw_split(labels[eligible_rows], validation_fraction, settings.seed).test]
    train = np.setdiff1d(outer_split.train, validation)
    require_patients(labels[train], 2, "a trial's training side")
    require_patients(labels[validation], 1, "a trial's validation side")
    log = functools.partial(TensorBoardWriter(directory / "tensorboard").write_scalars, name)
    classifier = estimator.fit(dataset, train, FitContext(initial_weights, checkpoint, log))
    probabilities = classifier.predict(dataset, validation)["probabilities"]
    fold = HeldOutFold(labels[validation], probabilities, dict(classifier.thresholds))
    images, resamples = pool_folds([fold])["image"], settings.evaluation.resamples
    summary = summarise_metrics(images, labels.classes, resamples=resamples, seed=settings.seed)
    bounds = {f"auc_{bound}": summary["auc"][bound] for bound in ("low", "high")}
    write_json(directory / _RESULT_FILE, {metric: summary[metric]["value"] for metric in METRICS} | bounds)
