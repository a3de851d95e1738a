"""The lesion network: ResNet18 to a stride of 16, pretrained to detect masses and calcifications.

scripts/train_lesion_network.py trains it. The package stores only the deltas from the ImageNet weights.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import load_file
from typing_extensions import override

from mammo_tf.framework import keras, tf
from mammo_tf.models.backbones import LESION_OUTPUTS
from mammo_tf.models.resnet import apply_conv_norm, build_resnet_stages
from mammo_tf.models.timm import load_timm_weights
from mammo_tf.transforms.contrast import normalize_contrast

WEIGHTS_FILE = Path(__file__).with_name("lesion_network.safetensors")
STAGE_COUNT = 3
_HEAD_PREFIX = "head."
_INITIAL_BIAS = (-3, 0, -4, 0.5, 0.5)


@keras.saving.register_keras_serializable("mammo_tf")
class ContrastNormalization(keras.layers.Layer):
    """`normalize_contrast` as a layer."""

    @override
    def call(self, images: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(normalize_contrast(images), images.shape)

    @override
    def compute_output_shape(self, shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return shape


def build_lesion_head(features: tf.Tensor) -> tf.Tensor:
    """Return the channels of LESION_OUTPUTS from the last stage's `features`."""
    x = keras.layers.SpatialDropout2D(0.1)(features)
    hidden = keras.layers.ReLU()(apply_conv_norm(x, 128, 3, 1, f"{_HEAD_PREFIX}conv", f"{_HEAD_PREFIX}norm"))
    return keras.layers.Conv2D(
        len(LESION_OUTPUTS),
        1,
        kernel_initializer=keras.initializers.RandomNormal(0, 0.01),
        bias_initializer=keras.initializers.Constant(list(_INITIAL_BIAS)),
        name=f"{_HEAD_PREFIX}outputs",
    )(hidden)


def build(images: tf.Tensor, blocks: int, *, rectified: bool) -> list[tf.Tensor]:
    """Return each stage's feature map. The last stage's ends with the channels of LESION_OUTPUTS."""
    maps = build_resnet_stages(ContrastNormalization(dtype="float32")(images), blocks)
    if blocks == STAGE_COUNT:
        maps[-1] = keras.layers.Concatenate()([maps[-1], build_lesion_head(maps[-1])])
    return maps


def last_block(blocks: Sequence[int]) -> str:
    """Return the name prefix of the layers that `training.fine_tune=last-block` trains."""
    return f"layer{max(blocks)}"


def get_named_weights(network: keras.Model) -> dict[str, keras.Variable]:
    """Return the weights of `network`, keyed by their names in WEIGHTS_FILE."""
    return {f"{layer.name}.{weight.name}": weight for layer in network.layers for weight in layer.weights}


def load_imagenet_weights(network: keras.Model, path: Path) -> dict[str, NDArray[Any]]:
    """Load the timm file at `path` into all layers except the head, and return the loaded weights."""
    load_timm_weights(network, path, skip_prefixes=(_HEAD_PREFIX,))
    weights = get_named_weights(network)
    return {name: weight.numpy() for name, weight in weights.items() if not name.startswith(_HEAD_PREFIX)}


def compute_checksum(path: Path) -> str:
    """Hash one kernel in `path`, to identify the ImageNet weights that the deltas apply to."""
    return hashlib.sha256(load_file(path)["layer3.1.conv2.weight"].tobytes()).hexdigest()


def load_weights(network: keras.Model, path: Path, *, for_fine_tuning: bool) -> None:
    """Load timm's ResNet18 from `path`, and add the deltas in WEIGHTS_FILE."""
    imagenet, deltas = load_imagenet_weights(network, path), load_file(WEIGHTS_FILE)
    with safe_open(WEIGHTS_FILE, "numpy") as file:
        expected = file.metadata()["checksum"]
    if (actual := compute_checksum(path)) != expected:
        raise ValueError(f"Checksum of {path} is {actual}, expected {expected}.")
    for name, weight in get_named_weights(network).items():
        if name in deltas:
            weight.assign(imagenet.get(name, 0) + deltas[name].astype(np.float32))
