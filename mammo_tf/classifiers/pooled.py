"""Shared code of the classifiers on pooled features: backbone, validation split and fallback."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from typing_extensions import override

from mammo_tf.arrays import Floats
from mammo_tf.classifiers.classifier import Classifier, Outputs
from mammo_tf.classifiers.estimator import FitContext
from mammo_tf.cohort.cases import Indices
from mammo_tf.cohort.splits import draw_inner_folds, draw_validation_rows, require_patients
from mammo_tf.data.dataset import Dataset, expand_copies
from mammo_tf.data.embeddings import embeddings
from mammo_tf.data.feature_cache import Features, create_samples
from mammo_tf.evaluation.levels import choose_thresholds
from mammo_tf.framework import keras, tf, to_tf_dataset
from mammo_tf.models.embedder import Embedder, Embedding
from mammo_tf.models.linear import LinearClassifier
from mammo_tf.training.fine_tuning import FineTuningTask, fine_tune
from mammo_tf.training.initial_weights import BACKBONE_PART, Weights
from mammo_tf.training.model_selection import Examples
from mammo_tf.transforms.model_input import ModelInput


@dataclass(frozen=True, eq=False)
class PooledClassifier(Classifier):
    """A classifier on one feature vector per image."""

    fallback_probabilities: Floats | None
    """Fallback probabilities for an image without a region; None if every image has one."""
    output_layer: LinearClassifier | None
    """The output layer used in fine-tuning; None if the backbone is frozen."""

    @abstractmethod
    def predict_probabilities(self, features: tf.Tensor) -> tf.Tensor:
        """Return probabilities [N, classes] for a batch of `features`."""

    def apply_fallback(self, has_region: tf.Tensor, probabilities: tf.Tensor) -> tf.Tensor:
        """Replace `probabilities` with `fallback_probabilities` where `has_region` is false."""
        if self.fallback_probabilities is None:
            return probabilities
        return tf.where(has_region[:, None], probabilities, self.fallback_probabilities)

    @override
    def classify(self, inputs: ModelInput, embedding: Embedding) -> Outputs:
        probabilities = self.predict_probabilities(embedding["features"])
        return {"probabilities": self.apply_fallback(inputs.found, probabilities)}

    @override
    def get_card_entries(self) -> dict[str, Any]:
        rates = None if self.fallback_probabilities is None else self.fallback_probabilities.tolist()
        return super().get_card_entries() | {"probabilities_when_not_found": rates}

    @override
    def get_trained_weights(self) -> Weights:
        return {BACKBONE_PART: self.embedder.weights} if self.output_layer else {}


@dataclass(frozen=True, eq=False)
class PooledLinearClassifier(PooledClassifier):
    """A softmax layer on pooled features."""

    head: LinearClassifier

    @override
    def predict_probabilities(self, features: tf.Tensor) -> tf.Tensor:
        return self.head(features)


class PooledFit:
    """The shared steps of a fit to `rows`: freeze or fine-tune the backbone, and extract features.

    Classifiers on these features are validated on patients held out from the backbone's training.
    """

    def __init__(self, dataset: Dataset, rows: Indices, context: FitContext) -> None:
        settings, labels, has_region = dataset.settings, dataset.labels, dataset.has_region
        self._dataset, self.usable_rows = dataset, rows[has_region[dataset.training_rows[rows]]]
        """The rows that have a region to train on."""
        held_out, fraction = dataset.select_validation_rows(rows), settings.training.validation_share
        if not settings.frozen:
            held_out = held_out[draw_validation_rows(labels[held_out], fraction, settings.seed)]
        self.validation_rows = held_out[has_region[held_out]]
        self._rows_without_region = held_out[~has_region[held_out]]
        if len(held_out):
            prefix = "among the images in which a region is found, " if settings.view.detects_region else ""
            require_patients(labels[self.validation_rows], 2, f"{prefix}choosing the classifier")
        self._fallback = _compute_fallback_probabilities(dataset, rows)
        self.output_layer: LinearClassifier | None = None
        if settings.frozen:
            self.embedder = context.initial_weights.frozen_embedder(settings.network.pooling)
            all_folds_samples = create_samples(np.arange(len(dataset.keys)))
            embeddings(dataset, self.embedder).precompute(all_folds_samples, keep_progress_bar=True)
        else:
            train_rows = np.setdiff1d(self.usable_rows, held_out)
            require_patients(labels[train_rows], 1, "fine-tuning")
            self.embedder, self.output_layer = _fine_tune_backbone(
                dataset, train_rows, self.validation_rows, context
            )

    def get_common_fields(self) -> dict[str, Any]:
        """Return the fields of a PooledClassifier, except `thresholds`."""
        fallback = self._fallback if self._dataset.settings.view.detects_region else None
        return {
            "embedder": self.embedder,
            "fallback_probabilities": fallback,
            "output_layer": self.output_layer,
        }

    def get_features(self, rows: Indices, copy_index: int = 0) -> Features:
        """Return the feature vectors of `rows`, augmented if `copy_index` is above 0."""
        features = embeddings(self._dataset, self.embedder)
        return features.matrix(rows, copy_index, keep_progress_bar=copy_index > 0)

    def build_examples(self, copy_count: int = 1) -> Examples:
        """Return the features, targets and inner folds of `usable_rows`, for model selection."""
        dataset, rows = self._dataset, self.usable_rows
        validation_indices = np.flatnonzero(np.isin(rows, self.validation_rows))
        folds = draw_inner_folds(dataset.labels[rows], validation_indices, dataset.settings.seed)
        train_rows = dataset.training_rows[rows]
        train_features = np.stack([self.get_features(train_rows, copy) for copy in range(copy_count)])
        return Examples(train_features, self.get_features(rows), dataset.labels.targets[rows], folds)

    def fit_thresholds(self, rows: Indices, probabilities: Floats) -> dict[str, float]:
        """Fit thresholds to the `probabilities` of `rows` and to the validation images without a region."""
        fallback = np.tile(self._fallback, (len(self._rows_without_region), 1))
        return choose_thresholds(
            self._dataset.labels[np.concatenate([rows, self._rows_without_region])],
            np.concatenate([probabilities, fallback]),
            self._dataset.settings.evaluation.sensitivity,
        )


def _compute_fallback_probabilities(dataset: Dataset, rows: Indices) -> Floats:
    """Return the class rates of `rows` without a region, with a pseudo-count of 2 at the overall rates."""
    one_hot = np.eye(len(dataset.labels.classes.names))[dataset.labels.targets[rows]]
    counts = one_hot[~dataset.has_region[rows]].sum(axis=0) + 2 * one_hot.mean(axis=0)
    return np.asarray(counts / counts.sum())


def _fine_tune_backbone(
    dataset: Dataset, train_rows: Indices, validation_rows: Indices, context: FitContext
) -> tuple[Embedder, LinearClassifier]:
    """Train the backbone with a new softmax layer on `train_rows`, and return both."""
    settings, initial_weights = dataset.settings, context.initial_weights
    rows, copies = expand_copies(train_rows, settings.augment.copies)

    def build_model() -> keras.Model:
        network = initial_weights.build_network(settings.network.pooling, settings.training.fine_tune)
        # A small stddev keeps the first gradients from destroying the pretrained weights.
        initializer = keras.initializers.RandomNormal(stddev=1e-3)
        class_count = len(dataset.labels.classes.names)
        output = keras.layers.Dense(class_count, kernel_initializer=initializer, dtype="float32")
        return keras.Model(network.input, output(network.output))

    def build_epoch_dataset(epoch: int) -> tf.data.Dataset:
        order = np.random.default_rng([settings.seed, epoch]).permutation(len(rows))
        images = dataset.stream_inputs(dataset.training_rows[rows[order]], copies[order], epoch)
        return tf.data.Dataset.zip(images, to_tf_dataset(dataset.labels.targets[rows[order]]))

    def compute_losses(classes: tf.Tensor, logits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.nn.sparse_softmax_cross_entropy_with_logits(classes, logits), classes

    keras.backend.clear_session()
    task = FineTuningTask(build_model, build_epoch_dataset, compute_losses, tf.nn.softmax)
    model = fine_tune(task, dataset, validation_rows, context.checkpoint, context.log)
    network = keras.Model(model.input, model.layers[-1].input)
    architecture = initial_weights.get_architecture(settings.network.pooling)
    embedder = Embedder.from_network(network, architecture, settings.network.orientations)
    return embedder, LinearClassifier(*model.layers[-1].get_weights())
