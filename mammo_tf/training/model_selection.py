"""Model selection by cross-validation within the training patients."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mammo_tf.arrays import Floats
from mammo_tf.cohort.cases import Indices
from mammo_tf.cohort.splits import Split
from mammo_tf.data.feature_cache import Features
from mammo_tf.evaluation.metrics import compute_auc, compute_log_loss
from mammo_tf.models.linear import C_VALUES, LinearClassifier, fit_regularization_path
from mammo_tf.training.loop import Log


@dataclass(frozen=True)
class Examples:
    """The features and classes of training images, with their inner folds."""

    train_features: Features
    """[copies, images, features]: augmented, and from annotated boxes where there are any."""
    validation_features: Features
    """[images, features], preprocessed as in the export."""
    targets: Indices
    folds: Sequence[Split]

    @property
    def validation_indices(self) -> Indices:
        """Indices of the images that the folds validate on, in the order of out-of-fold predictions."""
        return np.concatenate([fold.test for fold in self.folds])

    def stack_copies(self, rows: Indices | slice = slice(None)) -> tuple[Features, Indices]:
        """Return the features and targets of all augmented copies of `rows`."""
        features = self.train_features[:, rows]
        return features.reshape(-1, features.shape[-1]), np.tile(self.targets[rows], len(features))

    def compute_fold_aucs(self, scores: Floats) -> list[float]:
        """Return the AUC of the out-of-fold `scores` in each fold."""
        parts = np.split(scores, np.cumsum([len(fold.test) for fold in self.folds])[:-1])
        return [
            compute_auc(self.targets[fold.test], part) for fold, part in zip(self.folds, parts, strict=True)
        ]


class Regularization(NamedTuple):
    """The best strength of regularization, with each fold's classifier at that strength."""

    strengths: Sequence[float]
    """The regularization path, ending at the best strength."""
    classifiers: list[LinearClassifier]
    out_of_fold: Floats


def select_regularization(
    train_sets: Iterable[tuple[Features, Indices]],
    validation_sets: Sequence[tuple[Features, Indices]],
    log: Log,
) -> Regularization:
    """Decrease the penalty until the out-of-fold log loss rises, which also calibrates the regression."""
    targets = np.concatenate([targets for _, targets in validation_sets])
    paths = [fit_regularization_path(*examples, C_VALUES) for examples in train_sets]
    min_loss = math.inf
    for step, classifiers in enumerate(zip(*paths, strict=True)):
        probabilities = np.concatenate(
            [classify(features) for classify, (features, _) in zip(classifiers, validation_sets, strict=True)]
        )
        loss, auc = compute_log_loss(targets, probabilities), compute_auc(targets, probabilities)
        log(step, {"penalty_search/inner_loss": loss, "penalty_search/inner_auc": auc})
        if loss >= min_loss:
            break
        min_loss, best = loss, Regularization(C_VALUES[: step + 1], list(classifiers), probabilities)
    return best
