"""95% confidence intervals: bootstrap percentiles, with lower limits on their width for small samples."""

import math

import numpy as np

from mammo_tf.arrays import Floats

Estimate = dict[str, float | None]
"""The keys `value`, `low` and `high`. All three are None where the metric is undefined."""
ValueRange = tuple[float, float]
UNIT_RANGE: ValueRange = (0.0, 1.0)
SIGNED_RANGE: ValueRange = (-1.0, 1.0)
UNBOUNDED_RANGE: ValueRange = (-math.inf, math.inf)
_TOLERANCE = 1e-9


def create_estimate(
    value: float | None = None, low: float | None = None, high: float | None = None
) -> Estimate:
    """Return an Estimate of Python floats. Without arguments it is undefined."""
    numbers = {"value": value, "low": low, "high": high}
    return {name: None if number is None else float(number) for name, number in numbers.items()}


def compute_bootstrap_interval(
    value: float, resampled: Floats, patient_count: int, value_range: ValueRange = UNIT_RANGE
) -> Estimate:
    """Compute the percentile interval of `resampled`, which contains `value` and never has zero width.

    If all resamples agree, as they do for a perfect or a constant classifier, the sample still allows a
    fraction of the population to differ: Wilson's upper bound for 0 events in `patient_count` trials. The
    interval then extends that fraction of the way to each end of `value_range`. The result is undefined if
    that range is unbounded.
    """
    finite = resampled[np.isfinite(resampled)]
    if not np.isfinite(value) or not len(finite):
        return create_estimate()
    low, high = np.quantile(finite, [0.025, 0.975])
    if high - low < _TOLERANCE:
        if value_range == UNBOUNDED_RANGE:
            return create_estimate()
        unobserved_fraction = compute_wilson_bounds(0, patient_count)[1]
        low, high = (value + unobserved_fraction * (limit - value) for limit in value_range)
    return create_estimate(value, min(low, value), max(high, value))


def compute_wilson_bounds(proportion: float, trial_count: float) -> tuple[float, float]:
    """Compute Wilson's score interval for `proportion`. It is 0 to 1 for a `trial_count` of 0."""
    from scipy.stats import binomtest  # slow to import

    if not trial_count:
        return UNIT_RANGE
    low, high = binomtest(round(proportion * trial_count), round(trial_count)).proportion_ci(method="wilson")
    return low, high


def widen_to_wilson(estimate: Estimate, proportions: Floats, trial_counts: Floats) -> Estimate:
    """Widen the interval of the mean of `proportions` to Wilson's, as the bootstrap undercovers small counts.

    The margins of several proportions are added in quadrature (the method of variance estimates recovery).
    """
    value, low, high = estimate.values()
    if value is None or low is None or high is None:
        return estimate
    bounds = np.array([compute_wilson_bounds(*pair) for pair in zip(proportions, trial_counts, strict=True)])
    lower_margin, upper_margin = np.linalg.norm(bounds - proportions[:, None], axis=0) / len(proportions)
    low, high = min(low, value - lower_margin), max(high, value + upper_margin)
    return create_estimate(value, max(low, 0), min(high, 1))
