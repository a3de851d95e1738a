"""A copy of the backbone, fine-tuned under one multiple-instance head, to complement the frozen one."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mammo_tf.classifiers.estimator import FitContext
from mammo_tf.classifiers.mil.heads import MilHeads, PatchScores, compute_mil_loss, compute_prior_logits
from mammo_tf.classifiers.mil.targets import TrainingTargets
from mammo_tf.cohort.cases import Indices
from mammo_tf.data.dataset import Dataset
from mammo_tf.data.feature_cache import Sample
from mammo_tf.framework import keras, tf, to_tf_dataset
from mammo_tf.models.backbones import PER_PATCH
from mammo_tf.models.embedder import Architecture
from mammo_tf.models.networks import (
    add_test_time_augmentation,
    build_inference_function,
    compute_tissue_fractions,
)
from mammo_tf.training.fine_tuning import FineTuningTask, fine_tune

FINE_TUNED_PART = "tuned"
_FLIP_COUNT = 3


class _Head(keras.layers.Layer):
    """One head, with its outputs in one tensor: [N, 1, patches, the lesion logit and the class logits]."""

    def __init__(self, class_count: int, seed: int) -> None:
        super().__init__(dtype="float32", name="scores")
        self.norm = keras.layers.BatchNormalization(momentum=0.9, center=False, scale=False, dtype="float32")
        self.head = MilHeads(1, class_count, seed, dtype="float32")

    def build(self, maps_shape: tuple[int, ...]) -> None:
        self.norm.build(maps_shape)
        self.head.build(maps_shape)

    def compute_output_shape(self, maps_shape: tuple[int, ...]) -> tuple[int | None, ...]:
        return None, 1, maps_shape[1] * maps_shape[2], 1 + self.head.class_count

    def call(self, maps: tf.Tensor, images: tf.Tensor, training: bool = False) -> tf.Tensor:
        prior_logits = compute_prior_logits({"tissue": compute_tissue_fractions(images, maps)})
        scores = self.head(self.norm(maps, training=training), prior_logits, training=training)
        return tf.concat([scores.lesion_logits[..., None], scores.class_logits], -1)


def _attach_head(network: keras.Model, class_count: int, seed: int) -> keras.Model:
    return keras.Model(network.input, _Head(class_count, seed)(network.output, network.input))


def _pool_logits(outputs: tf.Tensor) -> tf.Tensor:
    scores = PatchScores(outputs[..., 0], outputs[..., 1:])
    return scores.pool_class_logits(scores.attention)[:, 0]


def _compute_losses(targets: tf.Tensor, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the losses and classes. A row of `targets` is the class, `has_lesion`, then the patch mask."""
    scores, classes = PatchScores(outputs[..., 0], outputs[..., 1:]), tf.cast(targets[:, 0], tf.int32)
    return compute_mil_loss(scores, targets[:, 2:], classes, targets[:, 1])[:, 0], classes


@dataclass(frozen=True, eq=False)
class FineTunedNetwork:
    """The fine-tuned backbone and its head."""

    architecture: Architecture
    class_count: int
    orientations: int
    weights: tuple[NDArray[Any], ...]

    @functools.cached_property
    def _model(self) -> keras.Model:
        with tf.init_scope():
            model = _attach_head(self.architecture.build(), self.class_count, 0)
            model.set_weights(self.weights)
        return model

    def compute_logits(self, images: tf.Tensor) -> tf.Tensor:
        """Return the class logits [N, classes] of `images`, averaged over test-time augmentation."""
        apply_model = build_inference_function(self._model)
        average = add_test_time_augmentation(
            lambda batch: _pool_logits(apply_model(batch)), self.orientations
        )
        return tf.cast(average(images), tf.float64)


def fine_tune_network(
    dataset: Dataset, train_rows: Indices, validation_rows: Indices, context: FitContext
) -> FineTunedNetwork:
    """Fine-tune on `train_rows`, with one new augmented copy of each image in every epoch."""
    settings, initial_weights, grid = dataset.settings, context.initial_weights, dataset.settings.patch_grid
    targets, empty_mask = TrainingTargets.from_rows(dataset, train_rows), np.zeros(grid, np.float32)
    class_count = len(dataset.labels.classes.names)

    def build_model() -> keras.Model:
        network = initial_weights.build_network(PER_PATCH, settings.training.fine_tune)
        for layer in network.layers:
            if isinstance(layer, keras.layers.BatchNormalization):
                layer.trainable = False  # a batch of a few large images has poor statistics
        model = _attach_head(network, class_count, settings.seed)
        if FINE_TUNED_PART in initial_weights.base_weights:
            model.set_weights(initial_weights.base_weights[FINE_TUNED_PART])
        return model

    @tf.autograph.experimental.do_not_convert
    def pack_example(image_and_mask: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        mask = tf.image.resize(image_and_mask[..., 1:], grid, "area")
        return image_and_mask[..., :1], tf.concat([labels, tf.reshape(mask, [-1])], 0)

    def build_epoch_dataset(epoch: int) -> tf.data.Dataset:
        order = next(targets.generate_epochs(settings.seed + epoch))
        random = np.random.default_rng([settings.seed, epoch])
        copies = 1 + random.integers(_FLIP_COUNT * len(settings.augment.angles), size=len(order))
        images = dataset.stream_inputs(
            train_rows[order], copies, epoch, lambda row: targets.patch_masks.get(Sample(row), empty_mask)
        )
        labels = np.stack([targets.classes[order], targets.has_lesion[order]], 1).astype(np.float32)
        return tf.data.Dataset.zip(images, to_tf_dataset(labels)).map(pack_example)

    task = FineTuningTask(
        build_model, build_epoch_dataset, _compute_losses, lambda x: tf.nn.softmax(_pool_logits(x))
    )
    weights = tuple(fine_tune(task, dataset, validation_rows, context.checkpoint, context.log).get_weights())
    architecture = initial_weights.get_architecture(PER_PATCH)
    return FineTunedNetwork(architecture, class_count, settings.network.orientations, weights)
