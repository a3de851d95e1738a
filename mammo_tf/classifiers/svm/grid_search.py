"""Grid search for the SVM's C and gamma. Distances are computed once, for all folds and settings."""

import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from sklearn.metrics.pairwise import euclidean_distances
from threadpoolctl import threadpool_limits

from mammo_tf.arrays import Floats
from mammo_tf.classifiers.svm.rbf_svm import Svm, fit_dual_coefficients, fit_platt_scaling
from mammo_tf.models.scaling import Scaler
from mammo_tf.parallel import WORKER_COUNT, map_parallel
from mammo_tf.training.model_selection import Examples

_GAMMAS = (0.03, 0.1, 0.4)
_COSTS = (1.0, 3.0, 10.0, 30.0)
_MAX_PARALLEL_IMAGES = 4000


def select_svms(tasks: Iterable[Examples], image_count: int) -> Iterator[tuple[Svm, Floats]]:
    """Run `select_svm` on `tasks`; for a small `image_count`, in parallel with one BLAS thread each."""
    thread_count = WORKER_COUNT if image_count <= _MAX_PARALLEL_IMAGES else 1
    with threadpool_limits(WORKER_COUNT // thread_count, "blas"):
        yield from map_parallel(select_svm, zip(tasks), ThreadPoolExecutor(thread_count))


def select_svm(examples: Examples) -> tuple[Svm, Floats]:
    """Return the SVM whose C and gamma maximize the inner AUC, and its out-of-fold probabilities."""
    [features], targets = examples.train_features, examples.targets
    class_count = int(targets.max()) + 1
    scaler = Scaler.fit(features)
    scaled = scaler.apply(features)
    distances = euclidean_distances(scaled, squared=True)
    validation_features = scaler.apply(examples.validation_features)
    validation_distances = euclidean_distances(validation_features, scaled, squared=True)
    fold_margins: dict[tuple[float, float], list[Floats]] = {}
    for fold, gamma in itertools.product(examples.folds, _GAMMAS):
        kernel = np.exp(-gamma * distances[np.ix_(fold.train, fold.train)])
        validation_kernel = np.exp(-gamma * validation_distances[np.ix_(fold.test, fold.train)])
        for cost in _COSTS:
            weights, offsets = fit_dual_coefficients(kernel, targets[fold.train], class_count, cost)
            fold_margins.setdefault((gamma, cost), []).append(validation_kernel @ weights + offsets)

    def compute_inner_auc(params: tuple[float, float]) -> float:
        scores = np.pad(np.concatenate(fold_margins[params]), ((0, 0), (1 if class_count == 2 else 0, 0)))
        return float(np.mean(examples.compute_fold_aucs(scores)))

    gamma, cost = max(fold_margins, key=compute_inner_auc)
    margins = np.concatenate(fold_margins[gamma, cost])
    calibration = fit_platt_scaling(margins, targets[examples.validation_indices])
    weights, offsets = fit_dual_coefficients(np.exp(-gamma * distances), targets, class_count, cost)
    is_support = weights.any(axis=1)
    svm = Svm(scaler, scaled[is_support], gamma, cost, weights[is_support], offsets, calibration)
    return svm, np.asarray(calibration(margins))
