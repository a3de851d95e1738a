"""A small residual network that classifies an image's content from its thumbnail.

scripts/train_content_check.py trains it on CC BY mammograms and simulated images. The architecture takes
its ops as arguments, so that training runs on any Keras backend without TensorFlow, and inference runs on
TensorFlow without Keras.
"""

import functools
from collections.abc import Callable, Mapping
from importlib import resources
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load

Tensor: TypeAlias = Any
Convolution: TypeAlias = Callable[[Tensor, str, int, int, int], Tensor]
"""Takes the input, the layer's name, its output channels, kernel size and stride. Pads as "same"."""

SIDE = 96
WEIGHTS_FILE = "content_network.safetensors"
KINDS = ("mammogram", "turned", "crop", "document", "incomplete", "too_dark", "other", "subtracted")
# The channels and the residual blocks of each stage. A stage halves the resolution.
_STAGES = ((24, 0), (40, 1), (64, 1), (96, 1))


class Logits(NamedTuple):
    """The network's outputs for one thumbnail."""

    kinds: Tensor
    """One value for each of KINDS."""
    inverted: Tensor
    implant: Tensor


@functools.cache
def load_weights() -> Mapping[str, NDArray[np.float32]]:
    """Load the packaged float16 weights as float32."""
    tensors = load(resources.files("mammo_tf.transforms").joinpath(WEIGHTS_FILE).read_bytes())
    return {name: values.astype(np.float32) for name, values in tensors.items()}


def compute_features(thumbnails: Tensor, ops: Any) -> Tensor:
    """Return standardised grey levels and local contrast at two scales, for `thumbnails` [N, SIDE, SIDE, 1].

    Inverting a thumbnail changes only their signs. `ops` is `keras.ops`, or has the same signatures.
    """
    centred = thumbnails - ops.mean(thumbnails, (1, 2, 3), keepdims=True)
    grey = centred / ops.sqrt(ops.mean(centred * centred, (1, 2, 3), keepdims=True) + 1e-6)
    blurred = ops.average_pool(grey, 3, 1, "same")
    fine, coarse = grey - blurred, blurred - ops.average_pool(blurred, 5, 1, "same")
    channels = [ops.tanh(grey / 2), fine / (ops.abs(fine) + 0.04), coarse / (ops.abs(coarse) + 0.1)]
    return 2 * ops.concatenate(channels, -1)


def compute_logits(features: Tensor, convolve: Convolution, ops: Any) -> Tensor:
    """Return logits [N, len(KINDS) + 2]: those of KINDS, then of inverted polarity, then of an implant."""
    x = ops.relu(convolve(features, "stem", 16, 4, 2))
    for stage, (channels, block_count) in enumerate(_STAGES):
        x = ops.relu(convolve(x, f"stage{stage}_down", channels, 3, 2))
        for block in range(block_count):
            hidden = ops.relu(convolve(x, f"stage{stage}_block{block}_a", channels, 3, 1))
            x = ops.relu(x + convolve(hidden, f"stage{stage}_block{block}_b", channels, 3, 1))
    pooled = ops.mean(ops.relu(convolve(x, "head", 256, 1, 1)), (1, 2), keepdims=True)
    return convolve(pooled, "output", len(KINDS) + 2, 1, 1)[:, 0, 0]


def predict_logits(thumbnail: Tensor) -> Logits:
    """Return the logits of `thumbnail`, averaged over horizontal flips and both polarities."""
    from mammo_tf.framework import tf

    weights = load_weights()
    ops = SimpleNamespace(
        abs=tf.abs,
        average_pool=lambda x, size, stride, padding: tf.nn.avg_pool2d(x, size, stride, padding.upper()),
        concatenate=tf.concat,
        mean=tf.reduce_mean,
        relu=tf.nn.relu,
        sqrt=tf.sqrt,
        tanh=tf.tanh,
    )

    def convolve(x: Tensor, name: str, _channels: int, _kernel_size: int, stride: int) -> Tensor:
        x = tf.nn.conv2d(x, weights[f"{name}.kernel"], stride, "SAME")
        return tf.nn.bias_add(x, weights[f"{name}.bias"])

    features = compute_features(tf.image.resize(thumbnail[None, ..., None], (SIDE, SIDE), "area"), ops)
    mirrored = tf.reverse(features, [2])
    logits = compute_logits(tf.concat([features, mirrored, -features, -mirrored], 0), convolve, ops)
    means = tf.reduce_mean(logits, 0)
    return Logits(means[:-2], tf.reduce_mean(logits[:, -2] * [1.0, 1.0, -1.0, -1.0]), means[-1])
