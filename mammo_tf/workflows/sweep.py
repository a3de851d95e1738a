"""The `sweep` workflow: grid search on validation patients. Only the best settings are tested, once."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from mammo_tf.classifiers.registry import create_estimator
from mammo_tf.config.settings import Settings
from mammo_tf.data.cache import Cache, compute_digest
from mammo_tf.errors import InputError
from mammo_tf.files import AnyPath
from mammo_tf.runs.run_directory import Run, RunDirectory
from mammo_tf.workflows.configuration import reject_unused_settings
from mammo_tf.workflows.planning import TrainOptions, build_plan, check_cohort, check_inputs, resolve_options
from mammo_tf.workflows.resources import require_disk_space
from mammo_tf.workflows.train import run_plan

MAX_TRIALS = 200
_DEFAULT_TEST_FRACTION = 0.2
_SWEEPABLE_TABLES = ("view", "augment", "network", "training", "classifier")


@dataclass(frozen=True)
class Sweep:
    """The result of `sweep_settings`."""

    folder: Path
    trials: list[dict[str, Any]]
    """The rows of sweep.csv."""
    best: dict[str, Any]
    """The best value of each varied setting, by dotted key."""
    run: Run


def sweep_settings(
    data: AnyPath,
    *,
    vary: Mapping[str, Sequence[Any]],
    ratios: Sequence[tuple[float, float]] = ((7, 3),),
    out: AnyPath | None = None,
    export: AnyPath | None = None,
    force: bool = False,
    **options: Unpack[TrainOptions],
) -> Sweep:
    """Try combinations of settings on validation patients, then train and test the best.

    Args:
        data: The image directory.
        vary: The values to try for each setting, by dotted key.
        ratios: The ratios of training to validation patients at which each combination is tried.
        out: The output directory. The best run is in its subdirectory `best`.
        export: The directory to which the best model is exported as the next version.
        force: Export even if the served version is better or has other classes.
        **options: The other options of `train_model`.

    Returns:
        The trials, the best values and the run that was trained with them.

    Raises:
        InputError: If `vary`, `ratios`, an option or the cohort is invalid.

    Example:
        >>> sweep = sweep_settings("DATA", vary={"classifier.passes": [3, 5, 8]})
        >>> sweep.best
    """
    if fixed_keys := [key for key in vary if key.partition(".")[0] not in _SWEEPABLE_TABLES]:
        raise InputError(
            f"A sweep varies the settings under {', '.join(_SWEEPABLE_TABLES)}, and not {fixed_keys[0]}: "
            "all trials must hold out the same test patients. --ratios varies the split of the others."
        )
    if not 0 < (trial_count := math.prod(map(len, vary.values())) * len(ratios)) <= MAX_TRIALS:
        raise InputError(f"A sweep has 1 to {MAX_TRIALS} trials (combinations × ratios), got {trial_count}.")
    if options.get("folds"):
        raise InputError("A sweep keeps one set of test patients, so it takes no --folds.")
    if not all(0 < part < math.inf for ratio in ratios for part in ratio):
        raise InputError(f"Both parts of --ratios must be finite and above 0, as in 7:3, got {ratios}.")
    combinations = [dict(zip(vary, values, strict=True)) for values in itertools.product(*vary.values())]
    first_settings, _ = resolve_options(options, combinations[0])
    test_fraction = first_settings.evaluation.test_share or _DEFAULT_TEST_FRACTION
    options["settings"] = {**(options.get("settings") or {}), "evaluation.test_share": test_fraction}
    resolved = [resolve_options(options, values) for values in combinations]
    reasons = [unused_reasons for _, unused_reasons in resolved]
    shared_reasons = {key: reason for key, reason in reasons[0].items() if all(key in r for r in reasons)}
    reject_unused_settings(shared_reasons)
    # Combinations that differ only in settings without effect would be identical trials.
    candidates_by_digest: dict[str, tuple[dict[str, Any], Settings]] = {}
    for values, (settings, _) in zip(combinations, resolved, strict=True):
        candidates_by_digest.setdefault(compute_digest(settings), (values, settings))
    candidates = list(candidates_by_digest.values())
    plan = build_plan(data, options, candidates[0][1])
    for estimator in (create_estimator(settings) for _, settings in candidates[1:]):
        check_inputs(estimator, options.get("lesions") is not None, plan.base_run)
        check_cohort(estimator, plan.cohort, plan.base_run)
    fingerprint = compute_digest(
        plan.fingerprint, candidates, [[float(part) for part in ratio] for ratio in ratios]
    )
    directory = RunDirectory(Path(out or Path("runs", f"{plan.name}-sweep-{fingerprint[:8]}")), fingerprint)
    record = directory.read_finished_record()
    if record is None:
        require_disk_space(create_estimator(plan.settings), len(plan.cohort.used), Cache(), directory.path)
        from mammo_tf.workflows.trials import run_trials

        record = run_trials(directory, plan, candidates, ratios)
    best_settings, _ = resolve_options(options, record["best"])
    run = run_plan(build_plan(data, options, best_settings), directory.path / "best", export, force=force)
    return Sweep(directory.path, record["trials"], record["best"], run)
