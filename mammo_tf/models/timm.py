"""Shared code of the timm backbones: input scaling, batch normalization and weight loading."""

from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file
from typing_extensions import override

from mammo_tf.framework import keras, tf

_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406])
_IMAGENET_STD = np.array([0.229, 0.224, 0.225])


@keras.saving.register_keras_serializable("mammo_tf")
class FusedNorm(keras.layers.BatchNormalization):
    """Batch normalization in one op. Keras's layer uses about 12, each a pass over the feature maps."""

    def __init__(self, follows_convolution: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.follows_convolution = follows_convolution

    @override
    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        if not (training or self.follows_convolution):
            # TensorFlow fuses a shift and a ReLU only into a convolution, so scale with a depthwise one.
            scale = self.gamma * tf.math.rsqrt(self.moving_variance + self.epsilon)
            kernel = tf.cast(scale, inputs.dtype)
            shift = tf.cast(self.beta - scale * self.moving_mean, inputs.dtype)
            scaled = tf.nn.depthwise_conv2d(inputs, tf.reshape(kernel, [1, 1, -1, 1]), [1] * 4, "VALID")
            return tf.nn.bias_add(scaled, shift)
        if not (training and self.trainable):
            return super().call(inputs, training=False)
        outputs, mean, variance = tf.compat.v1.nn.fused_batch_norm(
            inputs, self.gamma, self.beta, epsilon=self.epsilon
        )
        for moving, batch in ((self.moving_mean, mean), (self.moving_variance, variance)):
            moving.assign(moving * self.momentum + batch * (1 - self.momentum))
        return outputs

    @override
    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "follows_convolution": self.follows_convolution}


def normalize_imagenet_input(images: tf.Tensor) -> tf.Tensor:
    """Convert grey `images` in [0, 1] to three channels with ImageNet normalization."""
    scaling = keras.layers.Rescaling((1 / _IMAGENET_STD).tolist(), (-_IMAGENET_MEAN / _IMAGENET_STD).tolist())
    return scaling(keras.layers.Concatenate()([images] * 3))


def load_timm_weights(
    network: keras.Model, path: Path, *, prefix: str = "", skip_prefixes: tuple[str, ...] = ()
) -> None:
    """Load the timm safetensors file at `path` into all layers except those matching `skip_prefixes`.

    A convolution with one input channel gets the sum of the colour channels' kernels.
    """
    try:
        tensors = load_file(path)
    except SafetensorError as error:
        raise ValueError(f"{path} is not a safetensors file.") from error
    for layer in (layer for layer in network.layers if not layer.name.startswith(skip_prefixes)):
        if isinstance(layer, keras.layers.Conv2D):
            kernel = tensors[f"{prefix}{layer.name}.weight"].transpose(2, 3, 1, 0)
            layer.set_weights([kernel.sum(2, keepdims=True) if layer.kernel.shape[2] == 1 else kernel])
        elif isinstance(layer, keras.layers.BatchNormalization):
            suffixes = ("weight", "bias", "running_mean", "running_var")
            layer.set_weights([tensors[f"{prefix}{layer.name}.{suffix}"] for suffix in suffixes])
