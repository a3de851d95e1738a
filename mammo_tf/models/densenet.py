"""DenseNet121 (Huang et al. 2017), with the layer names, padding and input scaling of timm's."""

from collections.abc import Sequence
from pathlib import Path

from mammo_tf.framework import keras, tf
from mammo_tf.models.timm import FusedNorm, load_timm_weights, normalize_imagenet_input

_LAYERS_PER_BLOCK = (6, 12, 24, 16)
_GROWTH_RATE = 32


def build(images: tf.Tensor, blocks: int, *, rectified: bool) -> list[tf.Tensor]:
    """Return the feature map of each dense block, after its last norm and ReLU if `rectified`."""
    x = normalize_imagenet_input(images)
    # Keras's "same" pads a strided layer on one side only; PyTorch pads both.
    x = _apply_norm_relu(_apply_conv(keras.layers.ZeroPadding2D(3)(x), 64, 7, "conv0", stride=2), "norm0")
    x = keras.layers.MaxPooling2D(3, 2)(keras.layers.ZeroPadding2D(1)(x))
    maps: list[tf.Tensor] = []
    pre_activations: list[tf.Tensor] = []
    for block, depth in enumerate(_LAYERS_PER_BLOCK[:blocks], start=1):
        if maps:
            # Pooling commutes with a 1×1 convolution, and pooling first takes a quarter of the operations.
            x = keras.layers.AveragePooling2D(2)(maps[-1])
            x = _apply_conv(x, x.shape[-1] // 2, 1, f"transition{block - 1}.conv")
        for layer in range(1, depth + 1):
            name = f"denseblock{block}.denselayer{layer}"
            branch = _apply_conv(_apply_norm_relu(x, f"{name}.norm1"), 4 * _GROWTH_RATE, 1, f"{name}.conv1")
            branch = _apply_conv(_apply_norm_relu(branch, f"{name}.norm2"), _GROWTH_RATE, 3, f"{name}.conv2")
            x = keras.layers.Concatenate(name=f"{name}.concat")([x, branch])
        pre_activations.append(x)
        maps.append(_apply_norm_relu(x, "norm5" if block == 4 else f"transition{block}.norm"))
    return maps if rectified else pre_activations


def _apply_conv(x: tf.Tensor, filters: int, size: int, name: str, stride: int = 1) -> tf.Tensor:
    padding = "same" if stride == 1 else "valid"
    return keras.layers.Conv2D(filters, size, stride, padding, use_bias=False, name=name)(x)


def _apply_norm_relu(x: tf.Tensor, name: str) -> tf.Tensor:
    x = FusedNorm(name.endswith(("norm0", "norm2")), epsilon=1e-5, momentum=0.9, name=name)(x)
    return keras.layers.ReLU(name=f"{name}.relu")(x)


def last_block(blocks: Sequence[int]) -> str:
    """Return the name prefix of the layers that `training.fine_tune=last-block` trains."""
    return f"denseblock{max(blocks)}"


def load_weights(network: keras.Model, path: Path, *, for_fine_tuning: bool) -> None:
    """Load the timm safetensors file at `path` into `network`."""
    load_timm_weights(network, path, prefix="features.")
