"""The SVM classifier, and its fit to the ten feature sets."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from typing_extensions import override

from mammo_tf.classifiers.classifier import NOT_SAVED, Variant
from mammo_tf.classifiers.estimator import FitContext
from mammo_tf.classifiers.pooled import PooledClassifier, PooledFit
from mammo_tf.classifiers.svm import SvmOptions
from mammo_tf.classifiers.svm.feature_sets import EXPORTABLE_SETS, FEATURE_SETS, FeatureSets
from mammo_tf.classifiers.svm.grid_search import select_svms
from mammo_tf.classifiers.svm.rbf_svm import Svm
from mammo_tf.cohort.cases import Indices
from mammo_tf.data.dataset import Dataset
from mammo_tf.data.embeddings import compute_handcrafted_features, embeddings
from mammo_tf.data.feature_cache import Features
from mammo_tf.framework import tf
from mammo_tf.progress import track_progress


@dataclass(frozen=True)
class Candidate:
    """The SVM of one feature set."""

    svm: Svm
    thresholds: dict[str, float]
    inner_aucs: list[float]


@dataclass(frozen=True, eq=False)
class SvmClassifier(PooledClassifier):
    """An SVM on deep features, with or without the CCA filter."""

    feature_sets: FeatureSets
    feature_set: str
    svm: Svm
    candidates: Mapping[str, Candidate] = field(default_factory=dict, metadata=NOT_SAVED)

    @override
    def predict_probabilities(self, features: tf.Tensor) -> tf.Tensor:
        return self.svm(self.feature_sets.select_deep_features(self.feature_set, features))

    def compute_feature_sets(self, dataset: Dataset, rows: Indices) -> dict[str, Features]:
        """Return the feature matrix of `rows` for each feature set."""
        deep = embeddings(dataset, self.embedder).matrix(rows)
        ranks = self.feature_sets.to_ranks(dataset.memoize(compute_handcrafted_features)[rows])
        return {name: self.feature_sets.build_features(name, deep, ranks) for name in FEATURE_SETS}

    @override
    def predict_variants(self, dataset: Dataset, rows: Indices) -> dict[str, Variant]:
        features, variants = self.compute_feature_sets(dataset, rows) if len(rows) else {}, {}
        for name, candidate in self.candidates.items():
            probabilities = []
            if features:
                scores = candidate.svm(features[name])
                probabilities = self.apply_fallback(dataset.has_region[rows], scores).numpy().tolist()
            variants[name] = Variant(probabilities, candidate.thresholds, candidate.inner_aucs)
        return variants

    @override
    def get_card_entries(self) -> dict[str, Any]:
        return super().get_card_entries() | {"feature_set": self.feature_set}


def fit_svms(dataset: Dataset, rows: Indices, context: FitContext, options: SvmOptions) -> SvmClassifier:
    """Fit an SVM to each feature set, and select the exportable one with the best cross-validated AUC."""
    pooled_fit = PooledFit(dataset, rows, context)
    examples, train_rows = pooled_fit.build_examples(), dataset.training_rows[pooled_fit.usable_rows]
    handcrafted = dataset.memoize(compute_handcrafted_features)
    [deep] = examples.train_features
    sets = FeatureSets.fit(deep, handcrafted[train_rows], fraction=options.cca_share, ridge=options.cca_ridge)
    ranks = sets.to_ranks(handcrafted)
    tasks = (
        replace(
            examples,
            train_features=sets.build_features(name, deep, ranks[train_rows])[None],
            validation_features=sets.build_features(
                name, examples.validation_features, ranks[pooled_fit.usable_rows]
            ),
        )
        for name in FEATURE_SETS
    )
    results = track_progress(select_svms(tasks, len(deep)), "SVM search", len(FEATURE_SETS), keep_bar=False)
    validation_rows = pooled_fit.usable_rows[examples.validation_indices]
    candidates = {
        name: Candidate(
            svm,
            pooled_fit.fit_thresholds(validation_rows, out_of_fold),
            examples.compute_fold_aucs(out_of_fold),
        )
        for (svm, out_of_fold), name in zip(results, FEATURE_SETS, strict=True)
    }
    best_name = max(EXPORTABLE_SETS, key=lambda name: float(np.mean(candidates[name].inner_aucs)))
    return SvmClassifier(
        **pooled_fit.get_common_fields(),
        thresholds=candidates[best_name].thresholds,
        feature_sets=sets,
        feature_set=best_name,
        svm=candidates[best_name].svm,
        candidates=candidates,
    )
