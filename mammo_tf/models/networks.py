"""Building a backbone with its weights and pooling, and applying it with test-time augmentation."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from typing_extensions import override

from mammo_tf.errors import InputError
from mammo_tf.framework import keras, tf
from mammo_tf.models.backbones import PER_PATCH, get_backbone

TensorFunction = Callable[[tf.Tensor], tf.Tensor]
_MAX_CONSTANT_SIZE = 2_000_000


@keras.saving.register_keras_serializable("mammo_tf")
class TissuePooling(keras.layers.Layer):
    """Tissue-weighted mean pooling of a feature map, concatenated with max pooling if `maximum`."""

    def __init__(self, maximum: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.maximum = maximum

    @override
    def call(self, maps: tf.Tensor, images: tf.Tensor) -> tf.Tensor:
        tissue = tf.image.resize(tf.cast(images > 0, maps.dtype), tf.shape(maps)[1:3], "area")
        weighted = maps * tf.stop_gradient(tissue)
        mean = tf.math.divide_no_nan(tf.reduce_sum(weighted, (1, 2)), tf.reduce_sum(tissue, (1, 2)))
        return tf.concat([mean, tf.reduce_max(weighted, (1, 2))], -1) if self.maximum else mean

    @override
    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "maximum": self.maximum}


def build_network(
    backbone: str,
    size: tuple[int, int],
    weights: Path | None,
    *,
    blocks: Sequence[int] = (4,),
    pooling: str = "average",
    fine_tune: str = "none",
) -> keras.Model:
    """Build a Keras model from grey images in [0, 1] to features, randomly initialized without `weights`."""
    spec, images = get_backbone(backbone), keras.Input((*size, 1), name="images")
    outputs = spec.implementation.build(images, max(blocks), rectified=pooling != PER_PATCH)
    if spec.strides:
        grid = spec.get_patch_grid(size)
        pooled = [_pool_features(outputs[block - 1], images, pooling, grid) for block in blocks]
        outputs = [keras.layers.Concatenate(name="features")(pooled)]
    network = keras.Model(images, outputs[0], name=backbone)
    try:
        if weights is not None:
            spec.implementation.load_weights(network, weights, for_fine_tuning=fine_tune != "none")
    except (KeyError, ValueError) as error:
        raise InputError(
            f"{weights} does not hold {backbone} weights in the layout of {spec.repository}. "
            "The weights of another network need its network.backbone."
        ) from error
    if fine_tune == "last-block":
        for layer in network.layers:
            layer.trainable = layer.name.startswith(spec.implementation.last_block(blocks))
    return network


def compute_tissue_fractions(images: tf.Tensor, feature_maps: tf.Tensor) -> tf.Tensor:
    """Return [N, rows, columns]: the non-zero fraction of `images` in each patch of `feature_maps`."""
    return tf.image.resize(tf.cast(images > 0, tf.float32), tf.shape(feature_maps)[1:3], "area")[..., 0]


def _pool_features(maps: tf.Tensor, images: tf.Tensor, pooling: str, grid: tuple[int, int]) -> tf.Tensor:
    if pooling == PER_PATCH:
        resize = keras.layers.Resizing(*grid, antialias=True, dtype="float32")
        return maps if maps.shape[1:3] == grid else resize(maps)
    if pooling == "average":
        return keras.layers.GlobalAveragePooling2D()(maps)
    return TissuePooling(maximum=pooling == "tissue")(maps, images)


def build_inference_function(network: keras.Model) -> TensorFunction:
    """Wrap `network` for inference, with all but its largest weights as constants for constant folding."""

    def freeze_variable(variable: keras.Variable) -> tf.Tensor:
        # TensorFlow copies a graph several times during optimization, including its constants.
        is_large = math.prod(variable.shape) > _MAX_CONSTANT_SIZE
        with tf.init_scope():
            value = variable.value if is_large else variable.numpy()
        return tf.convert_to_tensor(value)

    def run_inference(images: tf.Tensor) -> tf.Tensor:
        trainable = list(map(freeze_variable, network.trainable_variables))
        non_trainable = list(map(freeze_variable, network.non_trainable_variables))
        batch = tf.ensure_shape(images, network.input_shape)
        return network.stateless_call(trainable, non_trainable, batch, training=False)[0]

    return run_inference


def _rotate_90(images: tf.Tensor, quarter_turns: int) -> tf.Tensor:
    """Rotate `images` anticlockwise. `tf.image.rot90` would add a graph branch for each angle."""
    match quarter_turns % 4:
        case 1:
            return tf.transpose(tf.reverse(images, [2]), [0, 2, 1, 3])
        case 2:
            return tf.reverse(images, [1, 2])
        case 3:
            return tf.reverse(tf.transpose(images, [0, 2, 1, 3]), [2])
    return images


def add_test_time_augmentation(function: TensorFunction, orientations: int) -> TensorFunction:
    """Average `function` over 1, 2, 4 or 8 `orientations`: 180° rotations, 90° rotations, then flips.

    Feature maps are transformed back to the input's orientation before averaging.
    """
    transforms = [(n >= 4, n * max(4 // orientations, 1)) for n in range(orientations)]

    def average_outputs(images: tf.Tensor) -> tf.Tensor:
        copies = [
            _rotate_90(tf.reverse(images, [1]) if mirrored else images, turns)
            for mirrored, turns in transforms
        ]
        outputs = tf.split(function(tf.concat(copies, 0)), orientations)
        if outputs[0].shape.rank == 4:
            outputs = [
                tf.reverse(_rotate_90(output, -turns), [1]) if mirrored else _rotate_90(output, -turns)
                for output, (mirrored, turns) in zip(outputs, transforms, strict=True)
            ]
        return tf.reduce_mean(outputs, 0)

    return average_outputs
