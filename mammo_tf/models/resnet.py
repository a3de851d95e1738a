"""The first stages of ResNet18 (He et al. 2016), with the layer names and padding of timm's."""

from mammo_tf.framework import keras, tf
from mammo_tf.models.timm import FusedNorm

_WIDTHS = (64, 128, 256, 512)


def build_resnet_stages(inputs: tf.Tensor, stage_count: int) -> list[tf.Tensor]:
    """Return the feature maps of the first `stage_count` stages, for standardised `inputs`."""
    x = keras.layers.ReLU()(apply_conv_norm(inputs, 64, 7, 2, "conv1", "bn1"))
    x = keras.layers.MaxPooling2D(3, 2)(keras.layers.ZeroPadding2D(1)(x))
    maps = []
    for stage, width in enumerate(_WIDTHS[:stage_count], start=1):
        x = _build_basic_block(x, width, 1 if stage == 1 else 2, f"layer{stage}.0")
        x = _build_basic_block(x, width, 1, f"layer{stage}.1")
        maps.append(x)
    return maps


def _build_basic_block(x: tf.Tensor, width: int, stride: int, name: str) -> tf.Tensor:
    residual = keras.layers.ReLU()(apply_conv_norm(x, width, 3, stride, f"{name}.conv1", f"{name}.bn1"))
    residual = apply_conv_norm(residual, width, 3, 1, f"{name}.conv2", f"{name}.bn2")
    if stride > 1:
        x = apply_conv_norm(x, width, 1, stride, f"{name}.downsample.0", f"{name}.downsample.1")
    return keras.layers.ReLU()(keras.layers.Add()([residual, x]))


def apply_conv_norm(
    x: tf.Tensor, filters: int, size: int, stride: int, name: str, norm_name: str
) -> tf.Tensor:
    """Apply a convolution and batch normalization to `x`."""
    if stride > 1 and size > 1:  # Keras's "same" pads a strided layer on one side only; PyTorch pads both
        x = keras.layers.ZeroPadding2D(size // 2)(x)
    padding = "valid" if stride > 1 else "same"
    x = keras.layers.Conv2D(filters, size, stride, padding, use_bias=False, name=name)(x)
    return FusedNorm(True, epsilon=1e-5, momentum=0.9, name=norm_name)(x)
