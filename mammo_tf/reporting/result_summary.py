"""Plain-language summary of the results, and formatting of metrics."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mammo_tf.errors import join_words

# Below this many patients of a class, the bootstrap itself is unreliable.
MIN_RELIABLE_PATIENTS = 20
_MAX_INTERVAL_WIDTH = 0.25
_MAX_DECIMALS = 10


@dataclass(frozen=True)
class ResultSummary:
    """The summary at the top of the report."""

    headline: str
    sentences: list[str]
    warning: str
    """Why the metrics are inconclusive; empty if they are not."""


def count_decimals(estimate: Mapping[str, Any], minimum: int) -> int:
    """Return the fewest decimals, at least `minimum`, at which the bounds of `estimate` print differently."""
    for decimals in range(minimum, _MAX_DECIMALS + 1):
        if round(estimate["low"], decimals) != round(estimate["high"], decimals):
            return decimals
    return minimum


def format_interval(estimate: Mapping[str, float | None], value_decimals: int = 3) -> str:
    """Format `estimate` as a value and its interval, such as 0.812 (0.76–0.86)."""
    value, low, high = estimate["value"], estimate["low"], estimate["high"]
    if value is None:
        return "undefined"
    decimals = count_decimals(estimate, 3 if 0 < (high or 0) < 0.1 else 2)
    return f"{value:.{max(decimals, value_decimals)}f} ({low:.{decimals}f}–{high:.{decimals}f})"


def format_difference(estimate: Mapping[str, float | None], min_decimals: int = 2) -> str:
    """Format `estimate` as a signed difference and its interval, such as +0.012 (-0.02 to +0.04)."""
    value, low, high = estimate["value"], estimate["low"], estimate["high"]
    if value is None:
        return "undefined"
    decimals = count_decimals(estimate, min_decimals)
    return f"{value:+.{max(decimals, 3)}f} ({low:+.{decimals}f} to {high:+.{decimals}f})"


def _format_percent(estimate: Mapping[str, float | None]) -> str:
    spec = f".{count_decimals(estimate, 2) - 2}%"
    return f"{estimate['value']:{spec}} ({estimate['low']:{spec}} to {estimate['high']:{spec}})"


def describe_constant_prediction(metrics: Mapping[str, Any]) -> str:
    """Return a sentence if held-out images of several classes all got one class in each fold, or else ""."""
    confusion = metrics["image"]["confusion"]
    if not metrics["constant_prediction"] or sum(map(any, confusion)) < 2:
        return ""
    columns = zip(*confusion, strict=True)
    predicted = [name for name, column in zip(metrics["classes"], columns, strict=True) if any(column)]
    if len(predicted) > 1:
        return "In each fold, the model gives every test image the same class."
    return f"The model gives every test image the same class, {predicted[0]}."


def get_metric_titles(prevalence: float) -> dict[str, str]:
    """Return the display title of each metric, in table order."""
    return {
        "auc": "AUC",
        "accuracy": "accuracy",
        "sensitivity": "sensitivity",
        "specificity": "specificity",
        "precision": "precision (PPV)",
        "npv": "NPV",
        "ppv_at_prevalence": f"PPV at {100 * prevalence:g}% prevalence",
        "sensitivity_at_90_specificity": "sensitivity at 90% specificity",
        "sensitivity_at_95_specificity": "sensitivity at 95% specificity",
        "kappa": "kappa",
        "quadratic_kappa": "quadratic kappa",
        "brier_score": "Brier score",
        "calibration_slope": "calibration slope",
    }


def get_threshold_target(card: Mapping[str, Any]) -> dict[str, float]:
    """Return the target sensitivity or specificity of the thresholds in the model `card`, if any."""
    targets = {name: card.get(f"threshold_is_for_{name}") for name in ("sensitivity", "specificity")}
    return {name: rate for name, rate in targets.items() if rate}


def _summarise_partial_classes(metrics: Mapping[str, Any]) -> ResultSummary:
    image, names, patients = metrics["image"], metrics["classes"], metrics["test_patients_by_class"]
    present = [name for name, count in zip(names, patients, strict=True) if count]
    accuracy = _format_percent(image["accuracy"])
    headline = f"The model is right for {accuracy} of these {join_words(present)} images."
    sentences = [f"It was tested on {image['count']:,} images of {metrics['test_patients']:,} patients."]
    if len(names) == 2:
        rate, other_rate = ("sensitivity", "specificity") if patients[1] else ("specificity", "sensitivity")
        sentences.append(f"That is its {rate}. A model can reach any {rate} by giving up {other_rate}.")
    absent = join_words([name for name in names if name not in present], "or")
    warning = f"No image here is {absent}, so the AUC and several other figures are undefined."
    return ResultSummary(headline, sentences, warning)


def summarise_results(metrics: Mapping[str, Any], target: Mapping[str, float] | None = None) -> ResultSummary:
    """Summarise image-level `metrics`, which every cohort has. `target` is from `get_threshold_target`."""
    image, names = metrics["image"], metrics["classes"]
    if not all(metrics["test_patients_by_class"]):
        return _summarise_partial_classes(metrics)
    auc, gain = image["auc"], image["accuracy_over_commonest"]
    count, rarest = min(zip(metrics["test_patients_by_class"], names, strict=True))
    warning = ""
    if constant_prediction := describe_constant_prediction(metrics):
        headline = constant_prediction
        warning = f"{constant_prediction} Its decisions separate nothing, whatever its accuracy and AUC."
    elif count < MIN_RELIABLE_PATIENTS:
        headline = "The cohort is too small to tell how good this model is."
        warning = f"Only {count} held-out patients are in class {rarest}: too few to rely on these figures."
    elif auc["high"] - auc["low"] > _MAX_INTERVAL_WIDTH:
        headline = "The cohort is too small to tell how good this model is."
        warning = "The interval of the AUC is too wide to tell a good model from a poor one."
    elif auc["low"] <= 0.5:
        headline = "This model has not been shown to be better than chance."
        warning = "The interval of the AUC reaches 0.5: this model may be no better than chance."
    else:
        task = f"{names[1]} from {names[0]}" if len(names) == 2 else f"its {len(names)} classes apart"
        headline = f"The model tells {task} with an AUC of {format_interval(auc, value_decimals=2)}."
    sentences = [f"It was tested on {image['count']:,} images of {metrics['test_patients']:,} patients."]
    if len(names) == 2:
        threshold = "each fold's own threshold" if metrics.get("folds", 1) > 1 else "its threshold"
        sentences += [
            f"Given one image labelled {names[1]} and one labelled {names[0]}, it scores the first higher "
            f"{_format_percent(auc)} of the time. That is the AUC; a coin gets 50%.",
            f"At {threshold}, its sensitivity for {names[1]} is {_format_percent(image['sensitivity'])}, "
            f"and its specificity is {_format_percent(image['specificity'])}.",
        ]
    else:
        sentences.append(f"Its AUC, averaged over the classes, is {_format_percent(auc)}; a coin gets 50%.")
        if metrics.get("positive_class"):
            positive = image["per_class"][names[-1]]
            sentences.append(
                f"Its sensitivity for {names[-1]} is {_format_percent(positive['sensitivity'])}, and its "
                f"specificity is {_format_percent(positive['specificity'])}."
            )
    for name, rate in (target or {}).items():
        sentences.append(f"Its threshold was set for a {name} of {100 * rate:g}%, not for accuracy.")
    counts = [sum(row) for row in image["confusion"]]
    if gain["low"] > 0:
        comparison = "so the model does better"
    elif gain["high"] < 0:
        comparison = "so the model does worse"
    else:
        comparison = "which may be chance"
    value, low, high = (100 * rate for rate in gain.values())
    spec = f"+.{count_decimals(gain, 2) - 2}f"
    sentences.append(
        f"It is right for {_format_percent(image['accuracy'])} of the images. Always answering "
        f"{names[counts.index(max(counts))]} would be right for {max(counts) / sum(counts):.0%}. "
        f"The difference is {value:{spec}} points ({low:{spec}} to {high:{spec}}), {comparison}."
    )
    return ResultSummary(headline, sentences, warning)


def describe_incomplete_exams(metrics: Mapping[str, Any]) -> list[str]:
    """Describe the breasts and exams in `metrics` that have excluded images."""
    sentences = []
    for level, unit in (("breast", "breasts"), ("patient", "exams")):
        counts = metrics.get(level, {})
        if count := counts.get("scored_on_part"):
            total = counts["count"]
            sentences.append(f"By {level}, {count} of {total} {unit} were scored on part of their images.")
        if dropped_count := counts.get("not_counted"):
            sentences.append(
                f"By {level}, {unit} are not counted where an image that may be more severe, such as one "
                f"with BI-RADS 6, was left out. That applies to {dropped_count}."
            )
    return sentences


def get_metric_warnings(metrics: Mapping[str, Any]) -> list[str]:
    """Return warnings about the patient level, incomplete exams and shortcuts."""
    warnings = []
    if "patient" in metrics:  # an exam takes its most severe label, so a class may shrink
        count, name = min(zip(map(sum, metrics["patient"]["confusion"]), metrics["classes"], strict=True))
        if count < min(MIN_RELIABLE_PATIENTS, *metrics["test_patients_by_class"]):
            warnings = [
                f"By patient, class {name} has only {count}: too few to rely on that level's figures."
            ]
    shortcut_warnings = [
        f"The label can partly be told from {trait} alone, with an AUC of {format_interval(auc)}. "
        "The model may owe some of its result to that: see the report's shortcut check."
        for trait, auc in metrics["shortcuts"].items()
        if (auc["low"] or 0) > 0.5
    ]
    return warnings + describe_incomplete_exams(metrics) + shortcut_warnings
