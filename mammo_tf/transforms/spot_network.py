"""A small CNN that detects calcifications. scripts/train_finder.py trains it on simulations."""

import functools
from collections.abc import Mapping
from importlib import resources
from typing import Any

from safetensors.numpy import load

from mammo_tf.framework import tf
from mammo_tf.transforms.morphology import average_masked, blur_batch, interpolate

SPACING_MM = 0.1
PATCH_STRIDE = 16
WEIGHTS_FILE = "spot_network.safetensors"
# Name: kernel side, input channels, output channels, stride.
LAYERS = {
    "stem": (6, 1, 16, 2),
    "fine": (3, 16, 16, 1),
    "down1": (3, 16, 32, 2),
    "shape": (3, 32, 32, 1),
    "up": (1, 32, 16, 1),
    "spots": (1, 16, 1, 1),
    "down2": (3, 32, 32, 2),
    "near": (3, 32, 32, 1),
    "group1": (3, 32, 32, 1),
    "group2": (3, 32, 32, 1),
    "group3": (5, 32, 16, 1),
    "clusters": (1, 16, 1, 1),
}


@functools.cache
def load_weights() -> Mapping[str, Any]:
    """Load the packaged weights."""
    return load(resources.files("mammo_tf.transforms").joinpath(WEIGHTS_FILE).read_bytes())


def _downsample(images: tf.Tensor, factor: int) -> tf.Tensor:
    return tf.nn.avg_pool2d(images, factor, factor, "SAME")


def compute_local_contrast(images: tf.Tensor, tissue: tf.Tensor) -> tf.Tensor:
    """Return high-pass detail relative to the local clutter, which is similar for film and digital images.

    `images` and `tissue` are [N, rows, columns, 1], with sides that are multiples of PATCH_STRIDE.
    """
    size = tf.shape(images)[1:3]
    half, mask = _downsample(images, 2), _downsample(tissue, 2)
    band = tf.abs(half - blur_batch(half, 5))
    global_mean = average_masked(band, mask, functools.partial(tf.reduce_sum, axis=(1, 2), keepdims=True))
    # Clipped, so that a bright cluster does not inflate its own clutter estimate.
    band = tf.minimum(band, 4 * global_mean)
    clutter = average_masked(band, mask, lambda x: blur_batch(blur_batch(_downsample(x, 4), 7), 5))
    detail = images - interpolate(blur_batch(_downsample(half, 2), 9), size)
    contrast = tf.math.divide_no_nan(detail, interpolate(4 * clutter + 0.6 * global_mean, size)) * tissue
    return contrast * tf.math.rsqrt(1 + tf.abs(contrast) / 2)


def compute_logits(contrast: tf.Tensor, weights: Mapping[str, Any]) -> tuple[tf.Tensor, tf.Tensor]:
    """Return calcification logits at a stride of 2, and cluster logits at PATCH_STRIDE."""

    def apply_conv(x: tf.Tensor, name: str) -> tf.Tensor:
        x = tf.nn.conv2d(x, weights[f"{name}.kernel"], LAYERS[name][3], "SAME")
        return tf.nn.bias_add(x, weights[f"{name}.bias"])

    def apply_layers(x: tf.Tensor, *names: str) -> tf.Tensor:
        for name in names:
            x = tf.nn.relu(apply_conv(x, name))
        return x

    fine = apply_layers(contrast, "stem", "fine")
    shapes = apply_layers(fine, "down1", "shape")
    context = tf.image.resize(apply_conv(shapes, "up"), tf.shape(fine)[1:3], "nearest")
    pooled = tf.nn.max_pool2d(apply_layers(shapes, "down2", "near"), 2, 2, "SAME")
    patches = apply_layers(pooled, "group1", "group2", "group3")
    return apply_conv(tf.nn.relu(fine + context), "spots"), apply_conv(patches, "clusters")
