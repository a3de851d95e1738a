"""Head training on a backbone with a `mass` output, which guides the heads' attention."""

import functools
from typing import Any

import numpy as np
from typing_extensions import override

from mammo_tf.classifiers.mil.head_training import HeadTrainer
from mammo_tf.classifiers.mil.heads import PatchScores, compute_prior_logits
from mammo_tf.classifiers.mil.targets import TrainingTargets
from mammo_tf.classifiers.patch_logits import MIN_TISSUE_FRACTION
from mammo_tf.data.cache import Arrays
from mammo_tf.data.feature_cache import Sample
from mammo_tf.framework import tf
from mammo_tf.models.embedder import Embedding

CANDIDATE_COUNT, _RANDOM_CANDIDATE_COUNT = 32, 8
_DISTILLATION_WEIGHT = 0.5


class GuidedHeadTrainer(HeadTrainer):
    """Distils the backbone's attention, which a small cohort would unlearn from image labels alone."""

    @functools.cached_property
    def _candidates(self) -> dict[Sample, Arrays]:
        return {}

    @override
    def load_example(self, targets: TrainingTargets, sample: Sample) -> Arrays:
        # Annotations also raise the logits of plain tissue, unless the heads see all of it.
        if targets.patch_masks:
            return super().load_example(targets, sample)
        if sample not in self._candidates:
            example = super().load_example(targets, sample)
            self._candidates[sample] = select_candidates(example, self.dataset.get_seed(sample.row))
        return self._candidates[sample]

    @override
    def compute_losses(
        self, scores: PatchScores, batch: Embedding, classes: Any, has_lesion: Any
    ) -> tf.Tensor:
        teacher = tf.nn.softmax(compute_prior_logits(batch))
        divergence = tf.math.xlogy(teacher, teacher) - teacher * tf.nn.log_softmax(scores.lesion_logits)
        is_unannotated = tf.cast(tf.reduce_max(batch["mask"], (1, 2)) == 0, tf.float32)[:, None]
        distillation = _DISTILLATION_WEIGHT * is_unannotated * tf.reduce_sum(divergence, -1)
        return super().compute_losses(scores, batch, classes, has_lesion) + distillation


def select_candidates(example: Arrays, seed: int) -> Arrays:
    """Reduce each map of `example` to one column with its highest mass logits and a few random patches.

    The others have almost no weight in the loss. The random patches keep the scores of plain tissue low.
    """
    is_tissue = example["tissue"].ravel() >= MIN_TISSUE_FRACTION
    shuffled = np.random.default_rng(seed).permutation(np.flatnonzero(is_tissue))
    ranked = np.lexsort((-example["mass"].ravel(), ~is_tissue))
    indices = dict.fromkeys([*shuffled[-_RANDOM_CANDIDATE_COUNT:], *ranked[:CANDIDATE_COUNT]])
    rows, columns = np.unravel_index([*indices][:CANDIDATE_COUNT], example["tissue"].shape)
    return {name: values[rows, columns][:, None] for name, values in example.items()}
