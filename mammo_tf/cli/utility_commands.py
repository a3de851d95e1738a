"""Commands that never import TensorFlow."""

import json as json_module
import shlex
from pathlib import Path
from typing import Any

import mammo_tf
from mammo_tf.cli.site_summaries import print_comparison
from mammo_tf.cli.summary import print_inspection
from mammo_tf.cohort.builder import load_cohort
from mammo_tf.cohort.inspection import check_pixels, describe_cohort
from mammo_tf.config.pipeline_files import DEFAULT_PIPELINE
from mammo_tf.config.settings import build_cohort_overrides
from mammo_tf.data.cache import Cache
from mammo_tf.errors import InputError
from mammo_tf.files import write_atomically
from mammo_tf.log import NO_WRAP, logger
from mammo_tf.serving.container_files import write_serving_files
from mammo_tf.serving.versions import roll_back
from mammo_tf.workflows.configuration import load_settings


def run_inspect(data: Path, labels: Path | None, lesions: Path | None, crops: bool, **options: Any) -> int:
    """Run the `inspect` command."""
    pixels, json = options.pop("pixels"), options.pop("json")
    settings = load_settings(DEFAULT_PIPELINE, build_cohort_overrides(**options))
    cohort = load_cohort(data, labels, settings.cohort, crops=crops, lesions=lesions)
    if pixels:
        check_pixels(cohort)
    evaluation = settings.evaluation
    report = describe_cohort(cohort, folds=evaluation.folds, test_share=evaluation.test_share)
    if json:
        print(json_module.dumps(report, indent=2))
    else:
        print_inspection(report)
    return 1 if report["problems"] else 0


def run_compare(first: Path, second: Path, json: bool) -> int:
    """Run the `compare` command."""
    comparison = mammo_tf.compare_runs(first, second)
    if json:
        print(json_module.dumps(comparison, indent=2))
    else:
        print_comparison(comparison)
    return 0


def run_cache(clear: bool) -> int:
    """Run the `cache` command."""
    cache = Cache()
    if clear:
        from mammo_tf.inference.prediction_cache import remove_cached_predictions

        cache.clear()
        remove_cached_predictions()
    used_gb, max_gb = cache.get_used_bytes() / 1e9, cache.get_max_bytes() / 1e9
    print(f"{cache.directory}: {used_gb:.2f} GB, of at most {max_gb:.2f} GB")
    return 0


def run_rollback(export: Path) -> int:
    """Run the `rollback` command."""
    withdrawn_path, served_path = roll_back(export)
    print(f"Withdrawn to {withdrawn_path}. Servers answer with it until they have loaded {served_path}.")
    return 0


def run_serving_files(out: Path) -> int:
    """Run the `serving-files` command."""
    logger.info(f"{out} holds the {write_serving_files(out)} files for containers and other clients.")
    compose = shlex.quote(str(out / "compose.yaml"))
    logger.info(
        f'Next: MODEL_DIR="$PWD/saved_models/NAME" docker compose -f {compose} up --build', extra=NO_WRAP
    )
    return 0


def run_phantoms(out: Path) -> int:
    """Run the `phantoms` command."""
    from mammo_tf.phantoms.dataset import write_dataset, write_exam

    if out.exists() or out.is_symlink():
        raise InputError(f"{out} already exists. Choose a new directory with --out.")
    patients, mass_sides = range(20), {101: "", 102: "L", 103: "R"}
    out.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(out) as temporary_path:
        write_dataset(temporary_path / "labelled", patients)
        for patient, side in mass_sides.items():
            write_exam(temporary_path / "new", patient, mass_side=side)
    logger.info(f"{out / 'labelled'} holds {len(patients)} patients and labels.csv.")
    logger.info(f"{out / 'new'} holds {len(mass_sides)} exams without labels.")
    logger.info("Results on phantoms say nothing about accuracy on patients.")
    return 0
