"""Random textures and sizes."""

import numpy as np

from mammo_tf.arrays import Floats


def sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    """Sample a log-uniform number between `low` and `high`."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def sample_power_law_noise(shape: tuple[int, int], exponent: float, rng: np.random.Generator) -> Floats:
    """Sample unit-variance noise with power 1/f^`exponent`. Breast tissue has an exponent near 3."""
    frequency = np.hypot(np.fft.fftfreq(shape[0])[:, None], np.fft.rfftfreq(shape[1]))
    spectrum = np.fft.rfft2(rng.standard_normal(shape)) / (frequency + 2 / max(shape)) ** (exponent / 2)
    spectrum[0, 0] = 0
    noise = np.fft.irfft2(spectrum, shape)
    return noise / float(noise.std())
