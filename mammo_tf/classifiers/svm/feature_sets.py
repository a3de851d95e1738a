"""The ten feature sets of the calcification paper's Table 3, fitted to training images."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from sklearn.preprocessing import QuantileTransformer

from mammo_tf.arrays import Floats
from mammo_tf.classifiers.svm.cca import compute_canonical_weights, fit_filter
from mammo_tf.data.feature_cache import Features
from mammo_tf.features.handcrafted import MORPHOLOGICAL_COUNT
from mammo_tf.framework import tf

CNN = "cnn"
ALL_HANDCRAFTED = "morphological+textural"
_FAMILIES = {
    "morphological": slice(MORPHOLOGICAL_COUNT),
    "textural": slice(MORPHOLOGICAL_COUNT, None),
    ALL_HANDCRAFTED: slice(None),
}


class _FeatureSetSpec(NamedTuple):
    deep: bool
    family: str | None = None
    filtered_by: str | None = None


def get_filtered_set_name(family: str) -> str:
    """Return the name of the deep feature set that is filtered by the handcrafted `family`."""
    return f"cnn_filtered_by_{family}"


_SPECS = {CNN: _FeatureSetSpec(deep=True)} | {
    name: spec
    for family in _FAMILIES
    for name, spec in (
        (family, _FeatureSetSpec(deep=False, family=family)),
        (f"cnn+{family}", _FeatureSetSpec(deep=True, family=family)),
        (get_filtered_set_name(family), _FeatureSetSpec(deep=True, filtered_by=family)),
    )
}
FEATURE_SETS = tuple(_SPECS)
# Handcrafted features need Python, so only sets without them can be exported.
EXPORTABLE_SETS = tuple(name for name, spec in _SPECS.items() if spec.family is None)


def _fit_rank_transform(handcrafted: Features) -> QuantileTransformer:
    """Fit a quantile transform. The long tails of counts and moments would dominate any distance."""
    return QuantileTransformer(n_quantiles=min(len(handcrafted), 200), subsample=None).fit(handcrafted)


@dataclass(frozen=True, eq=False)
class FeatureSets:
    """Builds each feature set from deep and handcrafted features. Uses no labels, so inner folds share it."""

    training_handcrafted: Features
    canonical_weights: Mapping[str, Floats]
    """Weights of the deep features, per handcrafted family."""
    keep_fraction: float

    @classmethod
    def fit(cls, deep: Features, handcrafted: Features, *, fraction: float, ridge: float) -> Self:
        """Fit the rank transform and the CCA filters to training images."""
        ranks = _fit_rank_transform(handcrafted).transform(handcrafted)
        weights = {
            family: compute_canonical_weights(deep, ranks[:, columns], ridge)
            for family, columns in _FAMILIES.items()
        }
        return cls(handcrafted, weights, fraction)

    @functools.cached_property
    def _rank_transformer(self) -> QuantileTransformer:
        return _fit_rank_transform(self.training_handcrafted)

    def to_ranks(self, handcrafted: Features) -> Features:
        """Convert `handcrafted` features to quantiles of the training distribution."""
        return np.asarray(self._rank_transformer.transform(handcrafted))

    def select_deep_features(self, name: str, deep: tf.Tensor | Features) -> tf.Tensor:
        """Apply the CCA filter of the set `name` to `deep`, if the set has one."""
        family = _SPECS[name].filtered_by
        return fit_filter(self.canonical_weights[family], self.keep_fraction)(deep) if family else deep

    def build_features(self, name: str, deep: Features, ranks: Features) -> Features:
        """Return the feature matrix of the set `name`."""
        spec = _SPECS[name]
        parts = [np.asarray(self.select_deep_features(name, deep))] if spec.deep else []
        if spec.family:
            parts.append(ranks[:, _FAMILIES[spec.family]])
        return np.hstack(parts)
