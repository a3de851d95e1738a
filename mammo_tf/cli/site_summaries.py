"""Console output of `calibrate` and `compare`."""

from collections.abc import Mapping
from typing import Any

from mammo_tf.cli.summary import console, create_table, print_exclusions, print_line
from mammo_tf.errors import join_words
from mammo_tf.evaluation.levels import LEVELS
from mammo_tf.log import logger
from mammo_tf.reporting.result_summary import format_difference, format_interval, get_metric_titles
from mammo_tf.runs.run_directory import Run

_RATES = ("sensitivity", "specificity")


def _format_number(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.3f}"


def print_calibration(run: Run) -> None:
    """Print the new thresholds of `run`, their expected performance and the exported model's path."""
    result, levels = run.metrics, [level for level in LEVELS if level in run.metrics]
    counts = [f"{n} {name}" for n, name in zip(result["images_by_class"], result["classes"], strict=True)]
    target = "".join(f", for a {name} of {100 * fraction:g}%" for name, fraction in result["aim"].items())
    console.print(
        f"\nCalibrated on {result['patients']} patients ({join_words(counts)} images){target}", style="bold"
    )
    sentences = []
    if levels:
        table = create_table("", *(f"by {level}" for level in levels))
        table.add_row("threshold", *(_format_number(result[level]["threshold"]) for level in levels))
        for name in (name for name in _RATES if result["image"][name]["value"] is not None):
            table.add_row(name, *(format_interval(result[level][name]) for level in levels))
            if all("before" in result[level] for level in levels):
                rates_before = (result[level]["before"][name] for level in levels)
                table.add_row("  before", *map(_format_number, rates_before))
        console.print(table)
        sentences.append(
            "95% of new samples of this size from this site will measure within these intervals."
        )
        if (specificity := result[levels[-1]]["specificity"]["value"]) is not None:
            unit = "exams" if levels[-1] == "patient" else f"{levels[-1]}s"
            sentences.append(
                f"In this sample, {1 - specificity:.0%} of the {unit} that are not {result['classes'][-1]} "
                "would be recalled."
            )
    if result["probabilities_refitted"]:
        sentences.append("The probabilities hold for images with this sample's mix of classes.")
    for sentence in (*sentences, *run.record["cautions"]):
        print_line(sentence)
    print_exclusions(run)
    print_line(f"\nRun    {run.folder}\nModel  {run.model}")
    if run.held_back:
        logger.error(f"Held back. {run.release_note}")


def print_comparison(comparison: Mapping[str, Any]) -> None:
    """Print the configuration differences and paired metric differences in `comparison`."""
    first_run, second_run = comparison["first"], comparison["second"]
    for title, run in (("First ", first_run), ("Second", second_run)):
        print_line(f"{title} {run['run']} ({run['held_out_images']} images held out)")
    table = create_table("What differs", "first", "second")
    for name, values in comparison["differences"].items():
        table.add_row(name, *("none" if value is None else str(value) for value in values.values()))
    console.print("", table if table.rows else "They have the same data and settings.")
    console.print(
        f"\nOn the {comparison['images']} images of {comparison['patients']} patients that both held "
        "out, with paired 95% intervals",
        style="bold",
    )
    titles = get_metric_titles(comparison["screening_prevalence"])
    for level in (level for level in LEVELS if level in comparison):
        table = create_table(f"by {level}", "first", "second", "second less first")
        for name in (name for name in titles if name in comparison[level]):
            difference = comparison[level][name]
            text = "" if difference["value"] is None else format_difference(difference, min_decimals=3)
            is_significant = text and (difference["low"] > 0 or difference["high"] < 0)
            cells = (_format_number(run[level][name]) for run in (first_run, second_run))
            table.add_row(titles[name], *cells, text + " *" * bool(is_significant))
        console.print(table, "")
    console.print(
        "* The interval excludes 0. Among many rows, some do so by chance. The intervals cover the choice of "
        "patients, not the luck of training."
    )
    for warning in comparison["cautions"]:
        print_line(warning)
