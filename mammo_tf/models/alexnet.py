"""AlexNet as Caffe trained it, and its weights in the layout of the ONNX model zoo."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from typing_extensions import override

from mammo_tf.framework import keras, tf

_MEAN_BGR = np.array([103.939, 116.779, 123.68])
# Caffe's input range of ±128 is too large for training from scratch. `load_weights` compensates for this.
_INPUT_DIVISOR = 64
_GROUPS = {"conv1": 1, "conv2": 2, "conv3": 1, "conv4": 2, "conv5": 2}


@keras.saving.register_keras_serializable("mammo_tf")
class LocalResponseNormalization(keras.layers.Layer):
    """AlexNet's normalization across neighbouring channels."""

    @override
    def call(self, maps: tf.Tensor) -> tf.Tensor:
        # Caffe divides alpha by the window's size, and TensorFlow does not.
        return tf.nn.local_response_normalization(maps, depth_radius=2, bias=1.0, alpha=1e-4 / 5, beta=0.75)


def build(images: tf.Tensor, blocks: int, *, rectified: bool) -> list[tf.Tensor]:
    """Return the 4,096 activations of the penultimate layer. `blocks` is ignored."""
    layers = keras.layers
    x = layers.Concatenate()([images] * 3)
    x = layers.Rescaling(255 / _INPUT_DIVISOR, (-_MEAN_BGR / _INPUT_DIVISOR).tolist())(x)
    x = layers.MaxPooling2D(3, 2)(LocalResponseNormalization()(_apply_conv(x, "conv1", 96, 11, stride=4)))
    x = layers.MaxPooling2D(3, 2)(LocalResponseNormalization()(_apply_conv(x, "conv2", 256, 5)))
    x = _apply_conv(_apply_conv(_apply_conv(x, "conv3", 384, 3), "conv4", 384, 3), "conv5", 256, 3)
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(((0, 1), (0, 1)))(x))  # Caffe rounds the size up
    x = layers.Flatten()(layers.Permute((3, 1, 2))(x))
    for name in ("fc6", "fc7"):
        x = layers.Dropout(0.5)(layers.Dense(4096, "relu", name=name)(x))
    return [x]


def _apply_conv(x: tf.Tensor, name: str, filters: int, size: int, stride: int = 1) -> tf.Tensor:
    """Apply one convolution per group. Keras's grouped convolution needs XLA, which the server lacks."""
    groups, padding = _GROUPS[name], "same" if stride == 1 else "valid"
    options = {"activation": "relu", "kernel_initializer": "he_normal"}
    outputs = [
        keras.layers.Conv2D(filters // groups, size, stride, padding, name=f"{name}.{index}", **options)(part)
        for index, part in enumerate(keras.ops.split(x, groups, axis=-1))
    ]
    return keras.layers.Concatenate()(outputs)


def last_block(blocks: Sequence[int]) -> str:
    """Return the name prefix of the layers that `training.fine_tune=last-block` trains."""
    return "fc"


def load_weights(network: keras.Model, path: Path, *, for_fine_tuning: bool) -> None:
    """Load the ONNX file at `path`. With `for_fine_tuning`, fc7 stays random, as in the paper."""
    import onnx

    try:
        graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    except DecodeError as error:
        raise ValueError(f"{path} is not an ONNX file.") from error
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    weight_nodes = [node for node in graph.node if node.op_type in ("Conv", "Gemm")]
    for name, node in zip([*_GROUPS, "fc6", "fc7", "fc8"], weight_nodes, strict=True):
        kernel, bias = (onnx.numpy_helper.to_array(tensors[key]) for key in node.input[1:])
        if name in _GROUPS:
            kernels = np.split(kernel * (_INPUT_DIVISOR if name == "conv1" else 1), _GROUPS[name])
            for index, group_bias in enumerate(np.split(bias, len(kernels))):
                group_kernel = kernels[index].transpose(2, 3, 1, 0)
                network.get_layer(f"{name}.{index}").set_weights([group_kernel, group_bias])
        elif name == "fc6" or (name == "fc7" and not for_fine_tuning):
            network.get_layer(name).set_weights([kernel.T, bias])
