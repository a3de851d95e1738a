"""Feature standardisation."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mammo_tf.arrays import Floats


@dataclass(frozen=True)
class Scaler:
    """Standardises features to a mean squared norm of 1, so one hyperparameter grid suits any dimension."""

    mean: Floats
    scale: Floats

    @classmethod
    def fit(cls, features: NDArray[Any]) -> "Scaler":
        """Fit the scaler to training `features`."""
        mean, std = features.mean(axis=0, dtype=np.float64), features.std(axis=0, dtype=np.float64)
        # Scaling a near-constant feature would amplify rounding noise, and any variation at inference.
        is_active = std > 1e-4 * np.abs(mean) + 1e-6
        return cls(mean, np.where(is_active, std * np.sqrt(is_active.sum()), np.inf))

    def apply(self, features: NDArray[Any]) -> Floats:
        """Return the scaled `features`."""
        return (features.astype(np.float64) - self.mean) / self.scale
