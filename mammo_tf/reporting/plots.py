"""Figures of held-out results."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import TABLEAU_COLORS
from matplotlib.figure import Figure
from numpy.typing import NDArray
from sklearn.calibration import calibration_curve
from sklearn.metrics import average_precision_score, precision_recall_curve, roc_auc_score, roc_curve

from mammo_tf.evaluation.metrics import ClassificationResult
from mammo_tf.text import escape_mathtext

_MIN_BIN_SIZE = 30


def _create_plot(title: str, x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(4.6, 4.6), layout="constrained")
    axes = figure.subplots()
    axes.set(title=title, xlabel=x_label, ylabel=y_label, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect=1)
    axes.grid(alpha=0.25)
    # Each curve is thinner than the previous one, so that identical curves remain visible.
    axes.set_prop_cycle(color=TABLEAU_COLORS.values(), linewidth=[3, 2, *[1.2] * 8])
    return figure, axes


def _iterate_curves(
    levels: Mapping[str, ClassificationResult], names: Sequence[str]
) -> Iterator[tuple[str, Any, Any, Any]]:
    """Yield title, truth, scores and decisions: per level for two classes, else per class at image level."""
    if len(names) == 2:
        curves = [(f"by {level}", result, 1) for level, result in levels.items()]
    else:
        curves = [(f" {escape_mathtext(name)}", levels["image"], k) for k, name in enumerate(names)]
    for title, result, k in curves:
        if 0 < (truth := result.samples.targets == k).sum() < len(truth):
            yield title, truth, result.samples.probabilities[:, k], result.decisions == k


def plot_roc(levels: Mapping[str, ClassificationResult], names: Sequence[str]) -> Figure:
    """Plot ROC curves, with a dot at each operating point."""
    figure, axes = _create_plot("ROC; dots are the decisions", "1 - specificity", "sensitivity")
    axes.axline((0, 0), (1, 1), linestyle=":", color="grey", label="chance")
    for title, truth, scores, predicted in _iterate_curves(levels, names):
        label = f"{title}: {roc_auc_score(truth, scores):.3f}"
        [line] = axes.plot(*roc_curve(truth, scores)[:2], label=label)
        axes.plot(predicted[~truth].mean(), predicted[truth].mean(), "o", color=line.get_color(), linewidth=0)
    axes.legend(loc="lower right")
    return figure


def plot_precision_recall(levels: Mapping[str, ClassificationResult], names: Sequence[str]) -> Figure:
    """Plot precision-recall curves."""
    figure, axes = _create_plot("Precision and recall; dotted is chance", "recall (sensitivity)", "precision")
    for title, truth, scores, _ in _iterate_curves(levels, names):
        precision, recall, _ = precision_recall_curve(truth, scores)
        label = f"{title}: {average_precision_score(truth, scores):.3f}"
        [line] = axes.step(recall[:-1], precision[:-1], where="post", label=label)
        axes.axhline(truth.mean(), linestyle=":", color=line.get_color())
    axes.legend(loc="best", title="average precision")
    return figure


def plot_calibration(images: ClassificationResult, names: Sequence[str]) -> Figure:
    """Plot a reliability diagram."""
    title = "Calibration, in groups of equal size"
    figure, axes = _create_plot(title, "probability given", "share of that class")
    axes.axline((0, 0), (1, 1), linestyle=":", color="grey", label="perfect")
    for title, truth, scores, _ in _iterate_curves({"image": images}, names):
        bins = int(np.clip(len(truth) // _MIN_BIN_SIZE, 2, 10))
        observed, predicted = calibration_curve(truth, scores.clip(0, 1), n_bins=bins, strategy="quantile")
        axes.plot(predicted, observed, "o-", label=title)
    axes.legend(loc="lower right")
    return figure


def plot_scores(images: ClassificationResult, names: Sequence[str]) -> Figure:
    """Plot a histogram of the last class's probability, for a cohort that has no ROC curve."""
    figure, axes = _create_plot("Scores, by image", f"probability of {escape_mathtext(names[-1])}", "images")
    axes.set(aspect="auto", autoscaley_on=True)
    axes.hist(images.samples.probabilities[:, -1], 20, range=(0, 1))
    return figure


def plot_froc(froc: Mapping[str, Any]) -> Figure:
    """Plot the FROC curve, with a dot at the display threshold for findings."""
    title = "FROC; the dot is what is shown"
    figure, axes = _create_plot(title, "false findings per image", "share of lesions found")
    [line] = axes.step(froc["false_findings_per_image"], froc["sensitivity"], where="post")
    axes.plot(*froc["shown"].values(), "o", color=line.get_color())
    x_max = max(3, 1.1 * froc["shown"]["false_findings_per_image"])
    axes.set(xlim=(-0.05, x_max), aspect="auto")
    return figure


def plot_confusion(result: ClassificationResult, names: Sequence[str], level: str) -> Figure:
    """Plot the confusion matrix of `result`."""
    figure = Figure(figsize=(4.6, 4.6), layout="constrained")
    axes = figure.subplots()
    confusion = result.compute_confusion()
    axes.imshow(confusion, cmap="Blues", vmin=0)
    for (row, column), count in np.ndenumerate(confusion):
        colour = "white" if count > confusion.max() / 2 else "black"
        axes.text(column, row, f"{count:.0f}", ha="center", va="center", color=colour, fontsize=14)
    for set_ticks in (axes.set_xticks, axes.set_yticks):
        set_ticks(range(len(names)), [escape_mathtext(name) for name in names])
    axes.set(xlabel="prediction", ylabel="label", title=f"Decisions, by {level}")
    return figure


def to_pixels(figure: Figure) -> NDArray[np.uint8]:
    """Render `figure` to RGB pixels."""
    content, (width, height) = FigureCanvasAgg(figure).print_to_buffer()  # type: ignore[no-untyped-call]
    return np.frombuffer(content, np.uint8).reshape(height, width, 4)[..., :3]
