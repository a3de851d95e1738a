"""Softmax regression on weighted sources of logits, as in Platt scaling, temperature scaling and stacking."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import minimize
from scipy.special import log_softmax

from mammo_tf.arrays import Floats


def fit_softmax(
    logits: Floats,
    targets: Floats,
    *,
    min_weight: float,
    prior_mean: ArrayLike = 1.0,
    prior_std: float = np.inf,
) -> tuple[Floats, Floats]:
    """Return the MAP weight of each source and the bias of each class.

    Args:
        logits: [samples, sources, classes].
        targets: [samples, classes], one-hot or soft.
        min_weight: The lower bound of the weights, which keeps noise from inverting a ranking.
        prior_mean: The mean of the weights' Gaussian prior.
        prior_std: Its standard deviation.
    """
    sample_count, source_count, class_count = logits.shape

    def compute_loss(parameters: Floats) -> tuple[float, Floats]:
        weights, biases = np.split(parameters, [source_count])
        logs = log_softmax(np.einsum("nsk,s->nk", logits, weights) + biases, axis=1)
        errors, deviations = np.exp(logs) - targets, (weights - np.asarray(prior_mean)) / prior_std
        gradient = np.r_[np.einsum("nsk,nk->s", logits, errors) + deviations / prior_std, errors.sum(axis=0)]
        return (deviations @ deviations / 2 - (logs * targets).sum()) / sample_count, gradient / sample_count

    bounds = [(min_weight, None)] * source_count + [(None, None)] * class_count
    parameters = minimize(compute_loss, np.zeros(len(bounds)), jac=True, bounds=bounds, tol=1e-12).x
    return parameters[:source_count], parameters[source_count:]
