"""The training loop of the multiple-instance heads, on cached feature maps."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mammo_tf.classifiers.mil.heads import MilHeads, PatchScores, compute_mil_loss, compute_prior_logits
from mammo_tf.classifiers.mil.sources import summarise_patches
from mammo_tf.classifiers.mil.targets import TrainingTargets
from mammo_tf.cohort.cases import Indices
from mammo_tf.cohort.splits import INNER_FOLDS
from mammo_tf.data.cache import Arrays
from mammo_tf.data.dataset import Dataset
from mammo_tf.data.embeddings import embeddings
from mammo_tf.data.feature_cache import Features, Sample
from mammo_tf.framework import keras, tf
from mammo_tf.models.embedder import Embedder, Embedding
from mammo_tf.parallel import map_parallel
from mammo_tf.training.loop import Log, Trainer

_BATCH_SIZE = 8
_LEARNING_RATE, _WEIGHT_DECAY, _WARMUP_FRACTION = 2e-3, 0.1, 0.3
_MIN_STEPS_PER_EPOCH = 20
_SCALING_IMAGE_COUNT = 128


def build_heads(embedder: Embedder, class_count: int, seed: int = 0) -> MilHeads:
    """Build the ensemble for `embedder`. A backbone with a `mass` output has seen the context already."""
    heads = MilHeads(INNER_FOLDS, class_count, seed, context="mass" not in embedder.architecture.output_names)
    heads.build(embedder.network.output_shape)
    return heads


class HeadTrainer:
    """Trains the heads anew in each call of `train`. All folds share one instance, so it is traced once.

    A subclass supplies what the labels cannot teach a small cohort: where lesions are.
    """

    def __init__(self, dataset: Dataset, embedder: Embedder) -> None:
        self.dataset, self.maps, self._seed = dataset, embeddings(dataset, embedder), dataset.settings.seed
        self._heads = build_heads(embedder, len(dataset.labels.classes.names), self._seed)
        # The schedule runs from 0 to 1, so that one traced step serves any number of steps.
        self._step_count = tf.Variable(1.0)
        peak, warmup = _LEARNING_RATE, _WARMUP_FRACTION
        schedule = keras.optimizers.schedules.CosineDecay(
            peak / 25, 1 - warmup, warmup_target=peak, warmup_steps=warmup
        )
        optimizer: keras.Optimizer = keras.optimizers.AdamW(
            lambda: schedule(tf.cast(optimizer.iterations, tf.float32) / self._step_count),
            weight_decay=_WEIGHT_DECAY,
        )
        self._trainer = Trainer(self._heads, optimizer, self._compute_objective)
        self._initial_state = [variable.numpy() for variable in self._trainer.state]
        summarise = functools.partial(summarise_patches, self._heads)
        self.summarise_patches = tf.function(summarise, autograph=False, reduce_retracing=True)

    def build_targets(self, rows: Indices) -> TrainingTargets:
        """Return the samples and targets for the training `rows`."""
        return TrainingTargets.from_rows(self.dataset, rows)

    def load_example(self, targets: TrainingTargets, sample: Sample) -> Arrays:
        """Return the maps of `sample`, with its patch mask as `mask`."""
        example = self.maps.get(sample)
        example["mask"] = targets.patch_masks.get(sample, example.pop("simulated_masses"))
        return example

    def compute_losses(
        self, scores: PatchScores, batch: Embedding, classes: Any, has_lesion: Any
    ) -> tf.Tensor:
        """Return the loss [N, M] of each example of `batch` for each member."""
        return compute_mil_loss(scores, batch["mask"], classes, has_lesion)

    def fit_filters(self, targets: TrainingTargets, member_mask: Features, tissue: Features) -> NDArray[Any]:
        """Return the members' matched filters, given features of `tissue`. By default they are zero."""
        return np.zeros(self._heads.filters.shape)

    def train(
        self,
        targets: TrainingTargets,
        member_mask: Features,
        epoch_count: int,
        base_weights: Sequence[NDArray[Any]] | None,
        log: Log,
    ) -> tuple[NDArray[Any], ...]:
        """Train the heads, starting from the `base_weights` of a `--from` run, and return their weights.

        `member_mask` [samples, members] is 0 where an ensemble member must not see the sample's patient.
        """
        self._reset_state(targets, member_mask, base_weights)
        epochs = targets.generate_epochs(self._seed)
        first_epoch = next(epochs)
        step_count = max(len(first_epoch) // _BATCH_SIZE, _MIN_STEPS_PER_EPOCH)
        stream = itertools.chain(first_epoch, itertools.chain.from_iterable(epochs))
        order = np.fromiter(stream, np.intp, epoch_count * step_count * _BATCH_SIZE)
        self._step_count.assign(epoch_count * step_count)

        def load_batch(indices: Indices) -> tuple[Any, ...]:
            examples = [self.load_example(targets, targets.samples[index]) for index in indices]
            batch = {name: np.stack([example[name] for example in examples]) for name in examples[0]}
            return batch, targets.classes[indices], targets.has_lesion[indices], member_mask[indices]

        def generate_batches(epoch: int) -> tuple[Iterator[tuple[Any, ...]], int]:
            batches = order.reshape(epoch_count, step_count, _BATCH_SIZE)[epoch - 1]
            return map_parallel(load_batch, zip(batches), ThreadPoolExecutor(1)), step_count

        return tuple(self._trainer.train(epoch_count, generate_batches, log, name="lesion_heads"))

    def _compute_objective(
        self, batch: Embedding, classes: Any, has_lesion: Any, member_mask: Any
    ) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        maps = tf.cast(batch["features"], tf.float32)
        scores = self._heads(maps, compute_prior_logits(batch), training=True)
        total = tf.reduce_sum(self.compute_losses(scores, batch, classes, has_lesion) * member_mask)
        return total / _BATCH_SIZE, {"loss": tf.math.divide_no_nan(total, tf.reduce_sum(member_mask))}

    def _reset_state(
        self, targets: TrainingTargets, member_mask: Features, base_weights: Sequence[NDArray[Any]] | None
    ) -> None:
        """Reset all variables, and fit those that need no gradient: the scaling and the matched filters."""
        for variable, value in zip(self._trainer.state, self._initial_state, strict=True):
            variable.assign(value)
        samples = [sample for sample in targets.samples if not sample.simulated]
        indices = np.random.default_rng(self._seed).permutation(len(samples))[:_SCALING_IMAGE_COUNT]
        entries = (self.maps.get(samples[index]) for index in indices)
        patches = [entry["features"][entry["tissue"] >= entry["tissue"].max() / 2][::4] for entry in entries]
        tissue = np.concatenate(patches, dtype=np.float32)
        filters = self.fit_filters(targets, member_mask, tissue)
        if base_weights is None:
            self._heads.mean.assign(tissue.mean(axis=0))
            self._heads.std.assign(tissue.std(axis=0) + 1e-3)
        else:
            self._heads.set_weights(base_weights)
            filters = (filters + self._heads.filters.numpy()) / 2
        self._heads.filters.assign(filters)
