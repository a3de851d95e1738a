"""Compute metrics.json, predictions.csv and report.html from held-out predictions."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mammo_tf.cohort.cases import Cohort
from mammo_tf.cohort.splits import Split, draw_folds
from mammo_tf.config.settings import Settings
from mammo_tf.evaluation import subgroups
from mammo_tf.evaluation.levels import DEFAULT_THRESHOLD, count_incomplete
from mammo_tf.evaluation.metrics import HeldOutFold, pool_folds, summarise_metrics
from mammo_tf.evaluation.misclassifications import select_misclassifications
from mammo_tf.evaluation.secondary_metrics import summarise_secondary
from mammo_tf.files import write_csv, write_json, write_text
from mammo_tf.reading.mammogram import Mammogram
from mammo_tf.reading.workers import get_reader_pool
from mammo_tf.reporting.flow_diagram import ScoreSummary, build_flow_diagram
from mammo_tf.reporting.overlay import extract_visible_tissue, render_overlay
from mammo_tf.reporting.report import Misclassification, render_report
from mammo_tf.runs import records
from mammo_tf.runs.held_out import write_grouping
from mammo_tf.runs.predictions import Regions
from mammo_tf.runs.run_directory import REPORT_FILE, RUN_FORMAT
from mammo_tf.workflows.localization import measure_findings

_MAX_OVERLAY_SIDE = 800
_SHORTCUT_FOLD_COUNT = 5


class Assessment:
    """Metrics and report of held-out predictions.

    `folds` has one entry per split, and `regions` one row per test image, in split order.
    """

    def __init__(
        self,
        cohort: Cohort,
        splits: Sequence[Split],
        folds: Sequence[HeldOutFold],
        regions: Regions,
        settings: Settings,
    ) -> None:
        self._cohort, self._splits, self._regions, self._settings = cohort, splits, regions, settings
        self._cases, self._labels = cohort.used, cohort.build_labels()
        self._test_rows = np.concatenate([split.test for split in splits])
        self._test_cases = [self._cases[row] for row in self._test_rows]
        self.levels = pool_folds(folds)
        classes, test_labels = cohort.classes, self._labels[self._test_rows]
        incomplete_counts = count_incomplete(test_labels)
        bootstrap = {"resamples": settings.evaluation.resamples, "seed": settings.seed}
        prevalence, self._folds = settings.evaluation.prevalence, folds
        default_threshold = DEFAULT_THRESHOLD if len(classes.names) == 2 else None
        self.metrics: dict[str, Any] = {
            "format": RUN_FORMAT,
            "classes": classes.names,
            "positive_class": classes.positive,
            "folds": len(splits),
            "test_patients": len(set(test_labels.patients)),
            "test_patients_by_class": test_labels.count_class_patients(),
            "screening_prevalence": prevalence,
            "resamples": settings.evaluation.resamples,
            "view_rule": folds[0].view_rule,
            "not_found": sum(not case.region_found for case in self._test_cases),
            "constant_prediction": all(
                len(set(pool_folds([fold])["image"].decisions)) == 1 for fold in folds
            ),
        }
        for level, result in self.levels.items():
            self.metrics[level] = (
                summarise_metrics(result, classes, **bootstrap)
                | summarise_secondary(result, ordered=classes.ordered, prevalence=prevalence, **bootstrap)
                | incomplete_counts.get(level, {})
                | {"fold_thresholds": [fold.thresholds.get(level, default_threshold) for fold in folds]}
            )
        self.metrics |= measure_findings(self._test_cases, test_labels, regions, settings)

    def write_results(
        self,
        directory: Path,
        *,
        data: Path,
        card: Mapping[str, Any],
        design: str,
        warnings: Sequence[str] = (),
        unclassed: Sequence[ScoreSummary] = (),
        feature_sets: Sequence[Mapping[str, Any]] = (),
        model_name: str = "",
    ) -> None:
        """Write metrics.json, predictions.csv, regions.npz, aliases.csv and report.html."""
        images, seed = self.levels["image"], self._settings.seed
        traits = subgroups.collect_traits(self._cases)
        test_traits = {trait: values[self._test_rows] for trait, values in traits.items()}
        test_labels, columns = self._labels[self._test_rows], self._settings.cohort.subgroups
        subgroup_rows = subgroups.evaluate_subgroups(test_traits, test_labels, images, columns, seed)
        shortcuts = self._find_shortcuts(traits)
        self.metrics["shortcuts"] = {shortcut.trait: shortcut.auc for shortcut in shortcuts}
        write_json(directory / "metrics.json", self.metrics)
        records.write_predictions(directory / "predictions.csv", self._cohort, self._splits, images)
        write_grouping(directory, self._test_rows, self._folds)
        image_names = np.array([case.image for case in self._test_cases])
        self._regions.write(directory, image=image_names, probabilities=images.samples.probabilities)
        mistake_indices = select_misclassifications(images, ordered=self._cohort.classes.ordered)
        aliases = [f"Image {number}" for number in range(1, len(mistake_indices) + 1)]
        mistake_cases = [self._test_cases[index] for index in mistake_indices]
        alias_rows = [
            (a, case.image, case.patient_id) for a, case in zip(aliases, mistake_cases, strict=True)
        ]
        write_csv(directory / "aliases.csv", ("alias", "image", "patient_id"), alias_rows)
        report_html = render_report(
            levels=self.levels,
            metrics=self.metrics,
            data_name=data.resolve().name,
            class_descriptions=self._cohort.class_descriptions,
            flow=build_flow_diagram(self._cohort, self._splits),
            unclassed=unclassed,
            subgroups=subgroup_rows,
            shortcuts=shortcuts,
            misclassifications=list(self._build_mistakes(mistake_indices, aliases)),
            card=card,
            design=design,
            warnings=warnings,
            feature_sets=feature_sets,
            model_name=model_name,
        )
        write_text(directory / REPORT_FILE, report_html)

    def _find_shortcuts(self, traits: dict[str, subgroups.TraitValues]) -> list[subgroups.Shortcut]:
        images, seed = self.levels["image"], self._settings.seed
        if not all(self._labels.count_class_patients()):
            return []
        if len(self._splits[0].train):
            return list(subgroups.find_shortcuts(traits, self._labels, self._splits, images, seed))
        # Without a training set, estimate each trait's class rates by cross-validation on this cohort.
        splits = draw_folds(self._labels, _SHORTCUT_FOLD_COUNT, seed)
        images_in_fold_order = images[np.concatenate([split.test for split in splits])]
        return list(subgroups.find_shortcuts(traits, self._labels, splits, images_in_fold_order, seed))

    def _build_mistakes(self, indices: list[int], aliases: list[str]) -> Iterator[Misclassification]:
        images, names, heatmaps = self.levels["image"], self._cohort.classes.names, self._regions.heatmap
        readers = get_reader_pool()
        mammograms = readers.read_all(self._test_cases[index].path for index in indices)
        for index, alias, mammogram in zip(indices, aliases, mammograms, strict=True):
            case, decision, overlay_image = self._test_cases[index], images.decisions[index], None
            # The file may have been deleted since it was scored.
            if (
                isinstance(mammogram, Mammogram)
                and not mammogram.burned_in_text
                and (tissue := extract_visible_tissue(mammogram)) is not None
            ):
                region = self._regions.box[index].tolist()
                heatmap, crop = (heatmaps[index], region) if heatmaps.size else (None, ())
                overlay_image = render_overlay(
                    tissue, region=region, heatmap=heatmap, max_side=_MAX_OVERLAY_SIDE, crop=crop
                )
            probabilities = dict(zip(names, images.samples.probabilities[index].tolist(), strict=True))
            yield Misclassification(
                alias, case.label, names[decision], probabilities, overlay_image, case.region_found
            )
