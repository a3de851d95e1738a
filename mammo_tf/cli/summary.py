"""Console summaries printed at the end of commands."""

import csv
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from mammo_tf.errors import join_truncated
from mammo_tf.evaluation.comparison import get_auc_difference
from mammo_tf.evaluation.levels import LEVELS
from mammo_tf.evaluation.metrics import METRICS
from mammo_tf.log import BOLD, NO_WRAP, logger
from mammo_tf.reporting.result_summary import (
    format_difference,
    format_interval,
    get_metric_warnings,
    get_threshold_target,
    summarise_results,
)
from mammo_tf.runs.run_directory import REPORT_FILE, Run
from mammo_tf.serving.versions import read_card

_MAX_PROBLEMS_SHOWN = 8
console = Console(markup=False, emoji=False, highlight=False)


def print_line(text: str) -> None:
    """Print `text` on standard output without wrapping it."""
    console.print(text, soft_wrap=True)


def create_table(*headings: str, **options: Any) -> Table:
    """Return an empty table whose columns fold long values. `options` are those of `Table`."""
    columns = (Column(heading, overflow="fold") for heading in headings)
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, **options)


def print_results(run: Run) -> None:
    """Print the metrics, warnings and output paths of `run`."""
    metrics = run.metrics
    levels = [level for level in LEVELS if level in metrics]
    design = f" in {metrics['folds']} folds" if metrics["folds"] > 1 else ""
    is_multiclass = len(metrics["classes"]) > 2
    design += ", macro averages" if is_multiclass else f", positive class {metrics['positive_class']}"
    console.print(f"\n{metrics['test_patients']} patients held out{design}; 95% intervals", style="bold")
    table = create_table("", *(f"by {level} ({metrics[level]['count']})" for level in levels))
    for name in METRICS:
        intervals = (format_interval(metrics[level][name]) for level in levels)
        table.add_row("AUC" if name == "auc" else name, *intervals)
    console.print(table)
    fold_thresholds = [value for value in metrics["image"].get("fold_thresholds", ()) if value is not None]
    if len(fold_thresholds) > 1:
        print_line(
            "These figures use each fold's own threshold, not the exported model's. By image, those are "
            f"{', '.join(f'{value:.3f}' for value in fold_thresholds)}."
        )
    if froc := metrics.get("froc"):
        hit_rate, count = format_interval(froc["first_finding_hit_rate"]), froc["annotated_images"]
        print_line(f"Of {count} annotated images, the share whose first finding is in a lesion: {hit_rate}.")
    warnings = [summarise_results(metrics).warning, *get_metric_warnings(metrics)]
    for warning in filter(None, [*warnings, *run.record["cautions"]]):
        print_line(warning)
    if (run.folder / "feature_sets.csv").exists():
        _print_feature_sets(run)
    if count := metrics["not_found"]:
        console.print(f"No region was found in {count} held-out images. They count in these figures.")
    if count := run.record["spacing_estimated"]:
        logger.warning(
            f"The pixel spacing of {count} images was estimated. Give --pixel-spacing if you know it."
        )
    if count := run.record["inverted"]:
        console.print(f"{count} images were inverted (white background), and were turned back.")
    if count := run.record["implants"]:
        console.print(f"{count} images are of breasts with an implant; the report has them as a subgroup.")
    print_exclusions(run)
    card, rule = read_card(run.model), ""
    if card["threshold"] is not None:
        target = "".join(f", for a {name} of {rate:g}" for name, rate in get_threshold_target(card).items())
        rule = f" (calls an image {metrics['positive_class']} from {card['threshold']:.3f} up{target})"
    print_line(f"\nReport {run.folder / REPORT_FILE}\nModel  {run.model}{rule}")


def print_exclusions(run: Run) -> None:
    """Print the notes, excluded images and failed files of `run`."""
    for note in run.record["notes"]:
        logger.info(note)
    for reason, count in run.record["left_out"].items():
        logger.info(f"Left out ({count}): {reason}")
    if failures := run.record["failed"]:
        logger.warning(
            f"{len(failures)} could not be read or matched: {join_truncated(failures, 3)}. See cohort.csv."
        )


def _print_feature_sets(run: Run) -> None:
    is_single_split = run.metrics["folds"] == 1
    auc_column, heading = ("inner_auc", "inner folds") if is_single_split else ("auc", "over folds")
    headings = ["test", heading] if is_single_split else [heading]
    table = create_table("AUC by image; * is served", *headings, "minus CNN", padding=0)
    for row in csv.DictReader((run.folder / "feature_sets.csv").read_text("utf-8").splitlines()):
        name, is_served = row.pop("feature_set"), row.pop("served") == "true"
        values = {key: float(value or "nan") for key, value in row.items()}
        table.add_row(
            ("*" if is_served else "")
            + name.replace("_", " ").replace("morphological", "morph.").replace("cnn", "CNN"),
            *([f"{values['auc']:.3f}"] if is_single_split else []),
            f"{values[auc_column]:.3f} ± {values[f'{auc_column}_sd']:.3f}",
            "" if name == "cnn" else format_difference(get_auc_difference({**values})).replace(" to ", ", "),
            style="bold" if is_served else "",
        )
    console.print("", table)


def print_trials(trials: Sequence[Mapping[str, Any]], varied_settings: Sequence[str]) -> None:
    """Print a sweep's `trials` as a table."""
    columns = [*varied_settings, "ratio"]
    scores = ("accuracy", "sensitivity", "specificity", "kappa", "auc")
    headings = [name.rpartition(".")[2] or name for name in columns]
    table = create_table(*headings, "accuracy", "sens.", "spec.", "kappa", "AUC", padding=(0, 1, 0, 0))
    for trial in trials:
        cells = ["undefined" if trial[name] is None else f"{trial[name]:.3f}" for name in scores]
        if trial["best"]:
            cells[-1] += " *"
        table.add_row(*(str(trial[name]) for name in columns), *cells, style="bold" if trial["best"] else "")
    console.print(
        "\nOn validation patients, by image; * is the winner, whose figures here are too high", table
    )


def print_inspection(report: Mapping[str, Any]) -> None:
    """Print the `report` of `inspect` as a table."""
    columns = Column(style="bold", no_wrap=True), Column(overflow="fold")
    table = Table(*columns, box=None, show_header=False, pad_edge=False)
    for name, value in report.items():
        if isinstance(value, dict) and name != "left_out":
            value = join_truncated([f"{key} ({count})" for key, count in value.items()], 6)
        elif isinstance(value, dict):
            value = "\n".join(f"{count} {reason}" for reason, count in value.items())
        elif isinstance(value, list):
            hidden_count = len(value) - _MAX_PROBLEMS_SHOWN
            overflow = [f"and {hidden_count} more; --json lists all"] if hidden_count > 0 else []
            value = "\n".join(value[:_MAX_PROBLEMS_SHOWN] + overflow)
        table.add_row(name.replace("_", " "), "none" if value in ("", None) else str(value))
    console.print(table)


def report_failures(failures: list[str]) -> int:
    """Print `failures`, and return the exit status."""
    for failure in failures:
        logger.error(f"Error: {failure}")
    return 1 if failures else 0


def print_next_steps(run: Run, log_directory: Path) -> int:
    """Print the release note of `run` and suggested next commands, and return the exit status."""
    if run.held_back:
        logger.error(f"Held back. {run.release_note}")
        return 1
    if run.release_note:
        logger.info(run.release_note)
    model = shlex.quote(str(run.model))
    logger.info(f"\nNext   mammo-tf predict FILE --model {model}", extra=BOLD | NO_WRAP)
    logger.info(f"       mammo-tf serve {shlex.quote(str(run.model.parent))}", extra=NO_WRAP)
    log_path = shlex.quote(str(log_directory / "tensorboard"))
    logger.info(f"       tensorboard --logdir {log_path}", extra=NO_WRAP)
    return 1 if run.record["failed"] else 0
