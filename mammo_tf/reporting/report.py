"""report.html: one self-contained page. It is meant to be shared, so it contains no ids or paths."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from importlib import resources
from importlib.metadata import version
from typing import Any

import jinja2
from matplotlib.figure import Figure
from PIL import Image

from mammo_tf.errors import join_words
from mammo_tf.evaluation.metrics import ClassificationResult
from mammo_tf.evaluation.subgroups import Shortcut
from mammo_tf.reporting import plots, result_summary
from mammo_tf.reporting.flow_diagram import FlowDiagram, ScoreSummary


@dataclass(frozen=True)
class Misclassification:
    """A misclassified image that the report shows."""

    alias: str
    label: str
    prediction: str
    probabilities: dict[str, float]
    image: Image.Image | None
    region_found: bool


def render_report(
    *,
    levels: Mapping[str, ClassificationResult],
    metrics: Mapping[str, Any],
    data_name: str,
    class_descriptions: Mapping[str, str],
    flow: FlowDiagram,
    unclassed: Sequence[ScoreSummary],
    subgroups: Mapping[str, Any],
    shortcuts: Sequence[Shortcut],
    misclassifications: Sequence[Misclassification],
    card: Mapping[str, Any],
    design: str,
    warnings: Sequence[str],
    feature_sets: Sequence[Mapping[str, Any]] = (),
    model_name: str = "",
) -> str:
    """Render the report as HTML. `model_name` identifies the exported version that `evaluate` measured."""
    names, images = metrics["classes"], levels["image"]
    if all(metrics["test_patients_by_class"]):
        figures = {
            "ROC curves": plots.plot_roc(levels, names),
            "Precision against recall": plots.plot_precision_recall(levels, names),
            "Calibration": plots.plot_calibration(images, names),
        }
    else:
        figures = {"Scores": plots.plot_scores(images, names)}
    figures["Confusion matrix"] = plots.plot_confusion(images, names, "image")
    scores, is_positive = images.samples.probabilities[:, -1], images.decisions == len(names) - 1
    class_scores = [
        ScoreSummary.from_scores(name, scores[rows], is_positive[rows])
        for k, name in enumerate(names)
        if (rows := images.samples.targets == k).any()
    ]
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "interval": result_summary.format_interval,
        "difference": result_summary.format_difference,
        "data_uri": _to_data_uri,
        "listed": join_words,
        "thousands": "{:,}".format,
    }
    template = resources.files("mammo_tf.reporting").joinpath("report.html.jinja").read_text("utf-8")
    return environment.from_string(template).render(
        summary=result_summary.summarise_results(metrics, result_summary.get_threshold_target(card)),
        metrics=metrics,
        levels=list(levels),
        metric_titles=result_summary.get_metric_titles(metrics["screening_prevalence"]),
        data_name=data_name,
        date=date.today().isoformat(),
        class_descriptions=class_descriptions,
        unclassed=unclassed,
        class_scores=class_scores,
        figures=figures,
        froc_figure=plots.plot_froc(metrics["froc"]) if "froc" in metrics else None,
        flow=flow,
        subgroups=subgroups,
        shortcuts=shortcuts,
        misclassifications=misclassifications,
        card=card,
        design=design,
        warnings=[*warnings, *result_summary.get_metric_warnings(metrics)],
        feature_sets=feature_sets,
        model_name=model_name,
        versions={name: version(name) for name in ("mammo-tf", "tensorflow", "keras", "scikit-learn")},
    )


def _to_data_uri(image: Figure | Image.Image) -> str:
    content = io.BytesIO()
    if isinstance(image, Figure):
        image.savefig(content, format="svg", metadata={"Date": None})
    else:
        image.save(content, "jpeg", quality=88)
    subtype = "svg+xml" if isinstance(image, Figure) else "jpeg"
    return f"data:image/{subtype};base64,{base64.b64encode(content.getvalue()).decode()}"
