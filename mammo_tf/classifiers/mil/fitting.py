"""Fitting the multiple-instance classifier: one ensemble member for each inner fold, then stacking."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import softmax

from mammo_tf.classifiers.estimator import FitContext
from mammo_tf.classifiers.mil import MilOptions
from mammo_tf.classifiers.mil.classifier import HEADS_PART, MilClassifier
from mammo_tf.classifiers.mil.fine_tuned_network import fine_tune_network
from mammo_tf.classifiers.mil.guided_training import GuidedHeadTrainer
from mammo_tf.classifiers.mil.head_training import HeadTrainer
from mammo_tf.classifiers.mil.simulated_training import SimulatingHeadTrainer
from mammo_tf.classifiers.mil.sources import ImageSummary, LesionScale, SourceModel
from mammo_tf.classifiers.mil.stacking import Prior, Stacker
from mammo_tf.cohort.cases import Indices, Labels
from mammo_tf.cohort.splits import INNER_FOLDS, Split, draw_inner_folds, draw_validation_rows, sample_patients
from mammo_tf.data.dataset import Dataset
from mammo_tf.data.feature_cache import create_samples
from mammo_tf.evaluation.levels import choose_thresholds
from mammo_tf.framework import tf
from mammo_tf.models.backbones import PER_PATCH
from mammo_tf.models.linear import LinearClassifier
from mammo_tf.progress import track_progress
from mammo_tf.training.loop import Log
from mammo_tf.training.model_selection import select_regularization
from mammo_tf.transforms.model_input import to_network_input

_SCORING_BATCH_SIZE = 8
# A small cohort relies on the backbone: on its score, or on its malignancy if every image has a lesion.
_DETECTION_PRIOR = Prior(
    {"lesion_peak": 0.15, "backbone_score": 0.55, "head_classes": 0.1, "regression": 0.15}, 0.2
)
_DIAGNOSIS_PRIOR = Prior({"backbone_malignancy": 0.6, "head_classes": 0.3, "regression": 0.3}, 0.2)


def get_member_folds(folds: Sequence[Split]) -> list[Split]:
    """Return the fold that each ensemble member holds out. With few patients, several members share one."""
    return [folds[member % len(folds)] for member in range(INNER_FOLDS)]


def score_out_of_fold(
    score: Callable[[ImageSummary, Sequence[int]], Any], summary: ImageSummary, folds: Sequence[Split]
) -> Any:
    """Apply `score` to each image of `summary` with only the members that were not trained on its patient."""
    members, order = range(INNER_FOLDS), np.argsort(np.concatenate([fold.test for fold in folds]))
    parts = [score(summary.select_images(f.test), members[n :: len(folds)]) for n, f in enumerate(folds)]
    return tf.nest.map_structure(lambda *arrays: np.concatenate(arrays)[order], *parts)


def fit_mil(dataset: Dataset, train_rows: Indices, context: FitContext, options: MilOptions) -> MilClassifier:
    """Fit the classifier to `train_rows`, or to a sample of them above `options.most_images`."""
    settings, classes = dataset.settings, dataset.labels.classes
    rows = train_rows[sample_patients(dataset.labels[train_rows], options.most_images, settings.seed)]
    labels, embedder = dataset.labels[rows], context.initial_weights.frozen_embedder(PER_PATCH)
    folds = draw_inner_folds(labels, np.arange(len(rows)), settings.seed)
    is_guided = "mass" in embedder.architecture.output_names
    trainer: HeadTrainer = dataset.memoize(
        GuidedHeadTrainer if is_guided else SimulatingHeadTrainer, embedder
    )
    targets = trainer.build_targets(rows)
    if len(dataset.cases) <= options.most_images:  # for all folds at once
        trainer.maps.precompute(create_samples(np.arange(len(dataset.cases))), keep_progress_bar=True)
    trainer.maps.precompute(targets.samples)
    sample_rows = [sample.row for sample in targets.samples]
    member_mask = np.stack([np.isin(sample_rows, rows[fold.train]) for fold in get_member_folds(folds)], 1)
    base_weights = context.initial_weights.base_weights.get(HEADS_PART)
    weights = trainer.train(targets, member_mask.astype("f4"), options.passes, base_weights, context.log)

    summary = _summarise_rows(trainer, rows)
    indices = np.flatnonzero(np.isin(rows, dataset.select_validation_rows(rows)))
    peaks = score_out_of_fold(ImageSummary.average_peaks, summary, folds)[indices]
    source_model = SourceModel(
        _fit_regressions(summary, labels, folds, context.log),
        LesionScale.fit(peaks, targets.has_lesion[indices] == 0),
        tuple(np.linspace(0, 1 if classes.ordered else 0, len(classes.names)).tolist()),
    )
    # The class rates of the sample may differ from those of the cohort.
    labels, rows = labels[indices], rows[indices]
    shift = np.log(np.bincount(dataset.labels.targets[train_rows]) / np.bincount(labels.targets))
    sources = score_out_of_fold(source_model, summary, folds)
    sources = {name: logits[indices] for name, logits in sources.items()}
    prior = _DETECTION_PRIOR if (targets.has_lesion == 0).any() else _DIAGNOSIS_PRIOR
    stacker = Stacker.fit(sources, labels.targets, shift, prior if is_guided else None)
    logits, sensitivity = stacker(sources).numpy(), settings.evaluation.sensitivity
    thresholds = choose_thresholds(labels, softmax(logits, 1), sensitivity)
    classifier = MilClassifier(embedder, thresholds, weights, source_model, stacker)
    if settings.frozen:
        return classifier

    indices = draw_validation_rows(labels, settings.training.validation_share, settings.seed)
    labels, rows = labels[indices], rows[indices]
    tuning_rows = train_rows[~np.isin(dataset.labels.patients[train_rows], labels.patients)]
    network = fine_tune_network(dataset, tuning_rows, rows, context)
    compute_logits = tf.function(network.compute_logits, autograph=False)
    images = (to_network_input(dataset.get_entry(row)["pixels"][None]) for row in rows.tolist())
    sources = {"ensemble": logits[indices], "fine_tuned": np.concatenate([*map(compute_logits, images)])}
    stacker = Stacker.fit(sources, labels.targets, shift)
    thresholds = choose_thresholds(labels, softmax(stacker(sources), 1), sensitivity)
    return replace(classifier, thresholds=thresholds, fine_tuned_network=network, final_stacker=stacker)


def _summarise_rows(trainer: HeadTrainer, rows: Indices) -> ImageSummary:
    entries, summaries = trainer.maps.stream_features(create_samples(rows)), []
    entries = track_progress(entries, "Scoring", len(rows), keep_bar=False)
    for batch_rows in np.split(rows, range(_SCORING_BATCH_SIZE, len(rows), _SCORING_BATCH_SIZE)):
        examples = list(itertools.islice(entries, len(batch_rows)))
        batch = {name: np.stack([example[name] for example in examples]) for name in examples[0]}
        finder_logits = np.stack([trainer.dataset.metadata[row]["calcifications"] for row in batch_rows])
        summaries.append(trainer.summarise_patches(batch, finder_logits)[0])
    entries.close()
    return ImageSummary(*tf.nest.map_structure(lambda *arrays: np.concatenate(arrays), *summaries))


def _fit_regressions(
    summary: ImageSummary, labels: Labels, folds: Sequence[Split], log: Log
) -> tuple[LinearClassifier, ...]:
    """Fit a regression for each member, on its attention-pooled features and the breast's mean features."""

    def get_examples(member: int, indices: Indices) -> tuple[Any, Indices]:
        features = summary.select_images(indices).get_regression_features(member)
        return np.asarray(features), labels.targets[indices]

    member_folds = list(enumerate(get_member_folds(folds)))
    train_sets = (get_examples(member, fold.train) for member, fold in member_folds)
    validation_sets = [get_examples(member, fold.test) for member, fold in member_folds]
    return tuple(select_regularization(train_sets, validation_sets, log).classifiers)
