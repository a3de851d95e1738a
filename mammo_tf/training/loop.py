"""The training loop: gradient steps, metric logging, best-epoch selection and checkpoints."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mammo_tf.errors import MammoError
from mammo_tf.files import write_atomically
from mammo_tf.framework import keras, tf
from mammo_tf.log import logger
from mammo_tf.progress import track_progress

Log = Callable[[int, Mapping[str, float]], None]
EpochMetrics = dict[str, float]
Objective = Callable[..., tuple[tf.Tensor, dict[str, tf.Tensor]]]
"""Maps the tensors of a batch to the loss and the metrics to log, which must include `loss`."""


class Trainer:
    """Trains a Keras layer or model. Construct it inside the distribution strategy's scope, if any."""

    def __init__(self, model: keras.layers.Layer, optimizer: keras.Optimizer, objective: Objective) -> None:
        self.model, self.optimizer, self.strategy = model, optimizer, tf.distribute.get_strategy()
        weights = model.trainable_variables
        optimizer.build(weights)
        self.state = [*model.variables, *optimizer.variables]
        """Every variable that training changes, the seeds of dropout included."""

        def run_replica_step(*batch: tf.Tensor) -> dict[str, tf.Tensor]:
            with tf.GradientTape() as tape:
                loss, metrics = objective(*batch)
                scaled_loss = optimizer.scale_loss(loss / self.strategy.num_replicas_in_sync)
            optimizer.apply(tape.gradient(scaled_loss, weights), weights)
            return metrics

        @tf.function(reduce_retracing=True, autograph=False)
        def run_step(batch: tuple[tf.Tensor, ...]) -> dict[str, tf.Tensor]:
            metrics = self.strategy.run(run_replica_step, batch)
            return {name: self.strategy.reduce("MEAN", value, None) for name, value in metrics.items()}

        self._step = run_step

    def train(
        self,
        epochs: int,
        get_batches: Callable[[int], tuple[Iterable[Any], int]],
        log: Log,
        *,
        name: str = "epoch",
        validate: Callable[[], EpochMetrics] | None = None,
        checkpoint: Path | None = None,
    ) -> list[NDArray[Any]]:
        """Train, and return the weights of the epoch with the lowest validation loss, or else of the last.

        `get_batches` returns the batches of a 1-based epoch and their count. With a `checkpoint`, each
        epoch is saved and reported, and an interrupted call resumes.
        """
        history, best_weights = self._restore_checkpoint(checkpoint)
        for epoch in range(1, epochs + 1):
            if epoch > len(history):
                title = f"Epoch {epoch}/{epochs}"
                metrics = self._train_epoch(*get_batches(epoch), title) | (validate() if validate else {})
                if validate and all(metrics["validation_loss"] < past["validation_loss"] for past in history):
                    best_weights = self.model.get_weights()
                history.append(metrics)
                if checkpoint:
                    state = [variable.numpy() for variable in self.state]
                    with write_atomically(checkpoint) as temporary_path:
                        np.savez(temporary_path, json.dumps(history), *state, *best_weights)
                    values = (f"{key.replace('_', ' ')} {value:.4f}" for key, value in metrics.items())
                    logger.info(f"{title}: {', '.join(values)}")
            log(epoch, {f"{name}/{key}": value for key, value in history[epoch - 1].items()})
        return best_weights or self.model.get_weights()

    def _train_epoch(self, batches: Iterable[Any], batch_count: int, title: str) -> EpochMetrics:
        steps = []
        for batch in track_progress(batches, title, batch_count, keep_bar=False):
            steps.append({name: float(value) for name, value in self._step(batch).items()})
            if not math.isfinite(steps[-1]["loss"]):
                raise MammoError("Training diverged. If you fine-tune, lower training.learning_rate.")
        names = sorted(steps[0], reverse=True)
        return {name: float(np.mean([step[name] for step in steps])) for name in names}

    def _restore_checkpoint(self, checkpoint: Path | None) -> tuple[list[EpochMetrics], list[NDArray[Any]]]:
        """Restore `state` from `checkpoint`, and return the metric history and the best weights."""
        if not (checkpoint and checkpoint.exists()):
            return [], []
        with np.load(checkpoint) as archive:
            history_json, *arrays = archive.values()
        for variable, value in zip(self.state, arrays, strict=False):
            variable.assign(value)
        history = json.loads(str(history_json))
        logger.info(f"Resuming after epoch {len(history)}.")
        return history, arrays[len(self.state) :]
