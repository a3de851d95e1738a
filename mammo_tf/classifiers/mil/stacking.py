"""Stacking: a calibrated, weighted sum of the out-of-fold logits of named sources."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from mammo_tf.arrays import Floats
from mammo_tf.cohort.cases import Indices
from mammo_tf.evaluation.softmax_fit import fit_softmax
from mammo_tf.framework import tf


class Prior(NamedTuple):
    """A Gaussian prior on the standardized weights. It decides them where patients are few."""

    means: Mapping[str, float]
    """By source; 0 for one that is not listed."""
    std: float


@dataclass(frozen=True)
class Stacker:
    """One weight for each source, and one bias for each class."""

    weights: Mapping[str, float]
    biases: Floats

    @classmethod
    def fit(
        cls, sources: Mapping[str, Floats], targets: Indices, shift: Floats, prior: Prior | None = None
    ) -> Self:
        """Fit to the logits [images, classes] of `sources`, and add `shift` to the biases.

        No weight is negative, because a source that is worse than chance on few patients is so by chance.
        """
        prior, logits = prior or Prior(dict.fromkeys(sources, 0.3), 0.5), np.stack([*sources.values()], 1)
        centred = logits - logits.mean(axis=2, keepdims=True)
        mean, std = centred.mean(axis=0), np.sqrt(centred.var(axis=0).sum(axis=1) * 2)
        std = np.where(std > 1e-3, std, np.inf)
        scaled, one_hot = (centred - mean) / std[:, None], np.eye(logits.shape[2])[targets]
        means = [prior.means.get(name, 0) for name in sources]
        weights, biases = fit_softmax(scaled, one_hot, min_weight=0, prior_mean=means, prior_std=prior.std)
        weights = weights / std
        return cls(dict(zip(sources, weights.tolist(), strict=True)), biases - weights @ mean + shift)

    def __call__(self, sources: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """Return the combined logits [N, classes]."""
        return tf.add_n([weight * sources[name] for name, weight in self.weights.items()]) + self.biases
