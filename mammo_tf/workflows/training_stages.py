"""The stages of `train`: preprocessing, a fit for each fold, the final fit, export, figures, evaluation."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from mammo_tf.classifiers.classifier import Classifier
from mammo_tf.classifiers.estimator import Estimator, FitContext
from mammo_tf.cohort.cases import Cohort, Indices
from mammo_tf.cohort.pretraining import get_pretraining_warnings, mark_pretraining_cases
from mammo_tf.cohort.splits import Split
from mammo_tf.config.pipeline_files import format_pipeline
from mammo_tf.data.cache import Cache, compute_digest, hash_code, hash_file
from mammo_tf.data.dataset import Dataset, expand_copies
from mammo_tf.data.preprocessing import Preprocessor, preprocess
from mammo_tf.errors import MammoError
from mammo_tf.evaluation.comparison import compare_classifiers, compute_mean_and_sd
from mammo_tf.evaluation.metrics import HeldOutFold
from mammo_tf.files import write_csv, write_json, write_text
from mammo_tf.framework import tf
from mammo_tf.models.novelty import NoveltyDetector, compute_appearance_features
from mammo_tf.progress import show_spinner
from mammo_tf.reporting.flow_diagram import ScoreSummary, get_selection_warnings
from mammo_tf.reporting.tensorboard import TensorBoardWriter
from mammo_tf.runs import records
from mammo_tf.runs.lineage import TrainingPatients
from mammo_tf.runs.predictions import Predictions, Regions
from mammo_tf.runs.run_directory import CLASSIFIER_DIRECTORY, NETWORK_FILE, RunDirectory
from mammo_tf.serving.export import save_model
from mammo_tf.serving.versions import CARD_FILE
from mammo_tf.training.initial_weights import InitialWeights, save_weights
from mammo_tf.workflows.assessment import Assessment
from mammo_tf.workflows.method_description import describe_annotations, describe_sampling, describe_training
from mammo_tf.workflows.planning import Plan
from mammo_tf.workflows.resources import estimate_reused_feature_bytes
from mammo_tf.workflows.unclassed import score_unclassed

_SINGLE_SPLIT_DESIGN = "The exported model itself was measured, on held-out test patients."
_CROSS_VALIDATION_DESIGN = (
    "The method was measured by {}-fold cross-validation by patient. The exported model was then trained in "
    "the same way on all patients."
)
_PROBE_FILE, _PROBE_IMAGE_COUNT = "probe.json", 4
_PREVIEW_IMAGE_COUNT = 8
_MAX_WHOLE_BREAST_FRACTION = 0.05  # of the training images; below it, the model accepts only crops
_MAX_NOVELTY_IMAGES, _MIN_NOVELTY_PATIENTS = 1000, 3
_LIBRARIES = ("tensorflow", "keras", "numpy", "scikit-learn", "scikit-image", "pydicom", "imagecodecs")


def run_stages(run: RunDirectory, plan: Plan, estimator: Estimator, cache: Cache) -> dict[str, Any]:
    """Run the unfinished stages of `plan`, and return the content of run.json."""
    settings, cohort = plan.settings, plan.cohort
    initial_weights = InitialWeights(settings, plan.base_weights_path)  # first: the download may fail
    with run.measure_time("preprocessing"):
        dataset = prepare_dataset(plan, cohort, estimator, cache)
    with run.acquire_lock(list(dataset.keys)), translate_tf_errors():
        dataset = replace(dataset, scratch_directory=run.scratch_directory)
        stages = _Stages(run, plan, dataset, estimator, initial_weights)
        write_text(run.path / "pipeline.toml", format_pipeline(settings))
        records.write_cohort(run.path / "cohort.csv", cohort, stages.splits)
        backbones = frozenset([settings.network.backbone] if settings.pretraining_patients else [])
        known_patients = TrainingPatients.from_cohort(cohort, stages.training_rows)
        known_patients |= plan.read_base_patients() | TrainingPatients(pretrained_backbones=backbones)
        known_patients.write(run.path)
        record = {
            "versions": {name: version(name) for name in ("mammo-tf", *_LIBRARIES)},
            "seed": settings.seed,
            **plan.sources,
            "annotated_training_images": stages.annotated_count,
            **records.summarise_cohort(cohort),
            "cautions": stages.warnings,
        }
        return run.write_record(record | {"probe": stages.run_all(known_patients)})


def prepare_dataset(plan: Plan, cohort: Cohort, estimator: Estimator, cache: Cache) -> Dataset:
    """Preprocess `cohort`, excluding rejected images, duplicates and the patients of a `--from` run."""
    reserved_bytes = estimate_reused_feature_bytes(estimator, len(cohort.used))
    steps = estimator.traits.preprocessing
    preprocessor = Preprocessor(estimator.settings, steps, cache, plan.file_digests, reserved_bytes)
    cohort.apply_read_results(preprocessor.read_cases(cohort.used))
    cohort.validate()
    plan.read_base_patients().keep_new_patients(cohort)
    cohort.drop_duplicates()
    mark_pretraining_cases(cohort, estimator.settings.pretraining_patients)
    return preprocessor.build_dataset(cohort)


@contextmanager
def translate_tf_errors() -> Iterator[None]:
    """Convert a TensorFlow OpError (a full disk, an exception inside tf.data) to a one-line MammoError."""
    try:
        yield
    except tf.errors.OpError as error:
        cause = error.message.removeprefix("{{").rpartition("}} ")[2].strip().partition("\n")[0]
        raise MammoError(f"The run failed: {cause}") from error


@dataclass
class _Stages:
    run: RunDirectory
    plan: Plan
    dataset: Dataset
    estimator: Estimator
    initial_weights: InitialWeights

    def __post_init__(self) -> None:
        self.cohort, self.settings, cases = self.plan.cohort, self.dataset.settings, self.dataset.cases
        self.splits = self.settings.create_splits(self.cohort)
        self.training_rows = {row for split in self.splits for row in split.train.tolist()}
        training_cases = (cases[row] for row in self.training_rows)
        self.annotated_count = sum(map(self.estimator.has_usable_annotations, training_cases))
        self.warnings = [*get_selection_warnings(self.cohort), *get_pretraining_warnings(self.cohort)]
        whole_breast_fraction = float(self.dataset.is_whole_breast[self.splits[0].train].mean())
        self.crops_only = whole_breast_fraction < _MAX_WHOLE_BREAST_FRACTION

    def run_all(self, known_patients: TrainingPatients) -> Any:
        """Run the stages, and return the probe predictions that the export must reproduce.

        With one split, the evaluated classifier is exported. With folds, a final one is fitted to all rows.
        """
        run, fits = self.run, {"final": self.splits[0]}
        if len(self.splits) > 1:
            fits = {f"fold-{number}": split for number, split in enumerate(self.splits, start=1)}
            fits["final"] = Split.from_test_mask(np.zeros(len(self.dataset.cases), bool))
        fit_directories = [
            run.run_stage(name, partial(self._fit_classifier, name, fits[name])) for name in fits
        ]
        final_directory, final_split = fit_directories[-1], fits["final"]
        classifier = self.estimator.load(classifier_directory := final_directory / CLASSIFIER_DIRECTORY)
        files = sorted(filter(Path.is_file, classifier_directory.rglob("*")))
        digest = compute_digest([hash_code("mammo_tf"), *map(hash_file, files)])
        export_stage = partial(self._export_model, classifier, digest, final_split)
        export_directory = run.run_stage("export", export_stage)
        figure_directory = run.run_stage("figures", partial(self._draw_figures, classifier, final_split))
        run.merge_tensorboards([*fit_directories, export_directory, figure_directory])
        unclassed = score_unclassed(export_directory / "model", self.cohort, known_patients, self.settings)
        with run.measure_time("evaluation"), show_spinner("Measuring"):
            card = self._evaluate_fits([*map(Predictions.read, fit_directories)], unclassed)
        for artifact in (classifier_directory, final_directory / NETWORK_FILE, figure_directory / "figures"):
            run.copy_stage_output(artifact)
        with run.replace_directory(run.model.name) as temporary_path:
            shutil.copytree(export_directory / "model", temporary_path)
            write_json(temporary_path / CARD_FILE, card | {"created": datetime.now(UTC).isoformat()})
        return json.loads((final_directory / _PROBE_FILE).read_bytes())

    def _fit_classifier(self, name: str, split: Split, directory: Path) -> None:
        dataset, log = self.dataset, partial(TensorBoardWriter(directory / "tensorboard").write_scalars, name)
        context = FitContext(self.initial_weights, self.run.get_checkpoint_path(name), log)
        title = "the final model" if name == "final" else f"{name} of {len(self.splits)}"
        with show_spinner(f"Fitting {title}"):
            classifier = self.estimator.fit(dataset, split.train, context)
            Predictions.from_classifier(classifier, dataset, split.test).write(directory)
            if name != "final":
                return
            classifier.save(directory / CLASSIFIER_DIRECTORY)
            if weights := classifier.get_trained_weights():
                save_weights(directory / NETWORK_FILE, weights)
            rows = np.random.default_rng(0).permutation(split.test if len(split.test) else split.train)
            rows = rows[~(dataset.is_whole_breast[rows] & self.crops_only)][:_PROBE_IMAGE_COUNT]
            probabilities = classifier.predict(dataset, rows)["probabilities"].tolist()
            images = (dataset.cases[row].image for row in rows)
            write_json(directory / _PROBE_FILE, dict(zip(images, probabilities, strict=True)))

    def _export_model(self, classifier: Classifier, model_digest: str, split: Split, directory: Path) -> None:
        with show_spinner("Exporting"):
            graph = save_model(
                directory / "model",
                preprocess=partial(preprocess, self.estimator.traits.preprocessing),
                classifier=classifier,
                classes=self.cohort.classes,
                view=self.settings.view,
                novelty=self._fit_novelty(split.train),
                digest=model_digest,
                crops_only=self.crops_only,
            )
            TensorBoardWriter(directory / "tensorboard").write_graph(graph)

    def _fit_novelty(self, train: Indices) -> NoveltyDetector | None:
        dataset = self.dataset
        rows = np.random.default_rng(0).permutation(train[dataset.has_region[train]])[:_MAX_NOVELTY_IMAGES]
        if len(set(patients := dataset.labels.patients[rows])) < _MIN_NOVELTY_PATIENTS:
            return None
        compute_features = tf.autograph.experimental.do_not_convert(compute_appearance_features)
        descriptors = dataset.stream_inputs(rows).batch(1).map(compute_features)
        return NoveltyDetector.fit(np.concatenate(list(descriptors.as_numpy_iterator())), patients)

    def _draw_figures(self, classifier: Classifier, split: Split, directory: Path) -> None:
        dataset, writer = self.dataset, TensorBoardWriter(directory / "tensorboard")
        with show_spinner("Drawing"):
            rows = dataset.training_rows[dataset.select_displayable(split.train)]
            rows, copies = expand_copies(rows[dataset.has_region[rows]], self.settings.augment.copies)
            indices = np.random.default_rng(self.settings.seed).permutation(len(rows))[:_PREVIEW_IMAGE_COUNT]
            if len(indices):
                images = dataset.stream_inputs(rows[indices], copies[indices]).batch(len(indices))
                writer.write_images("network_input/training", images.get_single_element())
            if plots := self.estimator.draw_figures(classifier, dataset, split):
                writer.write_embeddings(plots.points, plots.labels)
                (directory / "figures").mkdir()
                for name, figure in plots.figures.items():
                    figure.savefig(directory / "figures" / f"{name}.png")
                    writer.write_figure(f"features/{name}", figure)

    def _get_held_out(self, fits: list[Predictions], variant: str | None = None) -> list[HeldOutFold]:
        """Return each split's predictions for `variant`, or for the split's selected classifier if None."""
        pairs = zip(self.splits, fits, strict=False)
        return [fit.to_held_out_fold(self.dataset.labels[split.test], variant) for split, fit in pairs]

    def _evaluate_fits(self, fits: list[Predictions], unclassed: list[ScoreSummary]) -> dict[str, Any]:
        """Write the metrics, the report and their TensorBoard summaries, and return the model card."""
        settings, classes, fold_count = self.settings, self.cohort.classes, len(self.splits)
        regions = Regions.concatenate([fit.regions for fit in fits[:fold_count]])
        assessment = Assessment(self.cohort, self.splits, self._get_held_out(fits), regions, settings)
        final, metrics, warm_start = fits[-1], assessment.metrics, bool(self.plan.base_run)
        method = describe_training(
            self.estimator, self.annotated_count, len(classes.names), warm_start=warm_start
        )
        annotations = describe_annotations(self.annotated_count)
        entries = final.card_entries | {"method": method, "annotations": annotations}
        card = records.build_model_card(self.estimator, classes, final.thresholds, entries, metrics)
        design = _SINGLE_SPLIT_DESIGN if fold_count == 1 else _CROSS_VALIDATION_DESIGN.format(fold_count)
        assessment.write_results(
            self.run.path,
            data=Path(self.plan.sources["data"]),
            card=card,
            warnings=self.warnings,
            unclassed=unclassed,
            design=" ".join([design, *describe_sampling(self.estimator, self.cohort)]),
            feature_sets=self._compare_variants(fits) if final.variants else (),
        )
        writer = TensorBoardWriter(self.run.path / "tensorboard")
        writer.write_results(assessment.levels, classes.names, metrics, settings.get_redacted_values())
        return card

    def _compare_variants(self, fits: list[Predictions]) -> list[dict[str, Any]]:
        """Write feature_sets.csv, and return its rows."""
        final, settings = fits[-1], self.settings
        results = {name: self._get_held_out(fits, name) for name in final.variants}
        rows = compare_classifiers(
            results, next(iter(results)), resamples=settings.evaluation.resamples, seed=settings.seed
        )
        table = [
            {
                "feature_set": name,
                **row,
                **compute_mean_and_sd("inner_auc", final.variants[name].inner_aucs),
                "served": name == final.card_entries["feature_set"],
            }
            for name, row in rows.items()
        ]
        write_csv(self.run.path / "feature_sets.csv", list(table[0]), [list(row.values()) for row in table])
        return table
