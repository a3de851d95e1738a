"""Fine-tune a backbone and its head, data-parallel and in mixed precision if GPUs are available."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mammo_tf.cohort.cases import Indices
from mammo_tf.config.settings import TrainingSettings
from mammo_tf.data.dataset import Dataset
from mammo_tf.evaluation.metrics import compute_auc, compute_log_loss
from mammo_tf.framework import keras, tf
from mammo_tf.models.networks import TensorFunction
from mammo_tf.training.loop import EpochMetrics, Log, Trainer


class FineTuningTask(NamedTuple):
    """The model, training examples and loss of a fine-tuning run."""

    build_model: Callable[[], keras.Model]
    get_examples: Callable[[int], tf.data.Dataset]
    """Maps an epoch number to (image, targets) pairs."""
    compute_losses: Callable[[tf.Tensor, tf.Tensor], tuple[tf.Tensor, tf.Tensor]]
    """Maps (targets, model outputs) to each image's loss and class index."""
    to_probabilities: TensorFunction
    """Maps model outputs to class probabilities."""


def list_gpus() -> list[Any]:
    """List the GPUs that are visible to TensorFlow."""
    return list(tf.config.list_logical_devices("GPU"))


@contextmanager
def _enter_device_scope(devices: list[Any]) -> Iterator[None]:
    """Enter a scope in which new models are mirrored on `devices` and use mixed precision, if any."""
    keras.config.set_dtype_policy("mixed_float16" if devices else "float32")
    try:
        with tf.distribute.MirroredStrategy(devices).scope() if len(devices) > 1 else nullcontext():
            yield
    finally:
        keras.config.set_dtype_policy("float32")


def _create_optimizer(settings: TrainingSettings) -> keras.Optimizer:
    optimizer_class = keras.optimizers.SGD if settings.optimizer == "sgd" else keras.optimizers.Adam
    clip_norm = settings.clip_norm or None
    return optimizer_class(settings.learning_rate, settings.momentum, global_clipnorm=clip_norm)


def fine_tune(
    task: FineTuningTask, dataset: Dataset, validation: Indices, checkpoint: Path, log: Log
) -> keras.Model:
    """Train the model of `task`, and return it in float32 regardless of the training precision.

    Keep the epoch with the lowest loss on the `validation` rows, or the last epoch if there are none.
    """
    settings, devices = dataset.settings.training, list_gpus()

    def compute_objective(images: tf.Tensor, targets: tf.Tensor) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        outputs = model(images, training=True)
        losses, classes = task.compute_losses(targets, outputs)
        is_correct = tf.argmax(task.to_probabilities(outputs), 1) == tf.cast(classes, tf.int64)
        loss = tf.reduce_mean(losses)
        return loss, {"loss": loss, "accuracy": tf.reduce_mean(tf.cast(is_correct, tf.float32))}

    with _enter_device_scope(devices):
        model, optimizer = task.build_model(), _create_optimizer(settings)
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer) if devices else optimizer
        trainer = Trainer(model, optimizer, compute_objective)

    def batch_examples(examples: tf.data.Dataset) -> tf.data.Dataset:
        """Batch `examples`, padding the last batch with the first ones so that no replica is empty."""
        replica_count = trainer.strategy.num_replicas_in_sync
        count = math.ceil(len(examples) / replica_count) * replica_count
        size = math.ceil(settings.batch_size / replica_count) * replica_count
        return examples.repeat().take(count).batch(size)

    def get_batches(epoch: int) -> tuple[Iterable[Any], int]:
        stream = batch_examples(task.get_examples(epoch)).prefetch(1)
        return trainer.strategy.experimental_distribute_dataset(stream), len(stream)

    def validate_epoch() -> EpochMetrics:
        outputs = model.predict(batch_examples(dataset.stream_inputs(validation)), verbose=0)
        probabilities = np.asarray(task.to_probabilities(outputs[: len(validation)]))
        targets = dataset.labels.targets[validation]
        return {
            "validation_loss": compute_log_loss(targets, probabilities),
            "validation_auc": compute_auc(targets, probabilities),
        }

    validate = validate_epoch if len(validation) else None
    weights = trainer.train(settings.epochs, get_batches, log, validate=validate, checkpoint=checkpoint)
    float32_model = task.build_model() if devices else model
    float32_model.set_weights(weights)
    return float32_model
