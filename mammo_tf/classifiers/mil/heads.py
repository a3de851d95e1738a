"""Multiple-instance heads: small networks that score each patch of a feature map, and their loss."""

from typing import Any, NamedTuple

from typing_extensions import override

from mammo_tf.classifiers.findings import MASKED_LOGIT
from mammo_tf.classifiers.patch_logits import MIN_TISSUE_FRACTION
from mammo_tf.framework import keras, tf
from mammo_tf.models.embedder import Embedding

UNKNOWN = -1
_HIDDEN_UNITS = 64
# With these, an untrained head gives an image of some hundred patches even odds of containing a lesion.
_DEFAULT_MASS_LOGIT, _PRIOR_OFFSET = -4.0, -2.0
_CLASS_LOSS_WEIGHT = 0.3


class PatchScores(NamedTuple):
    """The heads' outputs for N images and M ensemble members. Patches are in row-major order."""

    lesion_logits: tf.Tensor
    """[N, M, patches]; MASKED_LOGIT outside the breast."""
    class_logits: tf.Tensor
    """[N, M, patches, classes]: logits of the image's class, conditional on a lesion in the patch."""

    @property
    def attention(self) -> tf.Tensor:
        """[N, M, patches]: the softmax of the lesion logits."""
        return tf.nn.softmax(self.lesion_logits)

    def pool_class_logits(self, weights: tf.Tensor) -> tf.Tensor:
        """Return [N, M, classes]: the class logits, averaged over the patches with `weights`."""
        return tf.reduce_sum(self.class_logits * weights[..., None], 2)


def flatten_patches(maps: tf.Tensor) -> tf.Tensor:
    """Reshape `maps` [N, rows, columns] to [N, 1, patches], which broadcasts over ensemble members."""
    return tf.reshape(maps, [tf.shape(maps)[0], 1, -1])


def compute_prior_logits(embedding: Embedding) -> tf.Tensor:
    """Return the lesion logits before training: the backbone's `mass` output, or else a constant."""
    logits = embedding.get("mass", _DEFAULT_MASS_LOGIT) + _PRIOR_OFFSET
    return flatten_patches(tf.where(embedding["tissue"] >= MIN_TISSUE_FRACTION, logits, MASKED_LOGIT))


@keras.saving.register_keras_serializable("mammo_tf")
class MilHeads(keras.layers.Layer):
    """An ensemble of heads that correct each patch's prior logit; with `context`, from its neighbours too."""

    def __init__(
        self, member_count: int, class_count: int, seed: int = 0, *, context: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.member_count = member_count
        self.class_count = class_count
        self.seed = seed
        self.context = context
        self._seed_generator = keras.random.SeedGenerator(seed)

    @override
    def build(self, shape: tuple[Any, ...]) -> None:
        def add_kernel(name: str, size: tuple[int, ...], fan_in: int) -> keras.Variable:
            bound, seed = fan_in**-0.5, self.seed + len(self.weights)
            return self.add_weight(size, keras.initializers.RandomUniform(-bound, bound, seed), name=name)

        # Runs store these weights by position.
        channels, members, units, outputs = shape[-1], self.member_count, _HIDDEN_UNITS, 1 + self.class_count
        self.mean = self.add_weight((channels,), "zeros", trainable=False, name="mean")
        self.std = self.add_weight((channels,), "ones", trainable=False, name="std")
        self.input_kernel = add_kernel("input_kernel", (channels, members, units), channels)
        if self.context:
            self.context_kernel = add_kernel("context_kernel", (members, 3, 3, units, units), 9 * units)
        self.output_kernel = add_kernel("output_kernel", (members, units, outputs), units)
        self.biases = self.add_weight((1 + self.context, members, units), "zeros", name="biases")
        self.output_bias = self.add_weight((members, outputs), "zeros", name="output_bias")
        self.filters = self.add_weight((channels + 1, members), "zeros", trainable=False, name="filters")

    def apply_matched_filters(self, maps: tf.Tensor) -> tf.Tensor:
        """Return [N, M, patches]: the response of each member's matched filter to `maps`."""
        patches = tf.reshape(maps, [tf.shape(maps)[0], -1, maps.shape[-1]])
        return tf.transpose(patches @ self.filters[:-1] + self.filters[-1], [0, 2, 1])

    @override
    def call(self, maps: tf.Tensor, prior_logits: tf.Tensor, training: bool = False) -> PatchScores:
        def apply_dropout(values: tf.Tensor, rate: float, shape: tuple[Any, ...] | None = None) -> tf.Tensor:
            return keras.random.dropout(values, rate, shape, self._seed_generator) if training else values

        # Standardization and channel dropout are applied to the kernel, which saves two passes over the maps.
        width = self.member_count * _HIDDEN_UNITS
        kernel = apply_dropout(self.input_kernel / self.std[:, None, None], 0.3, (None, None, 1))
        kernel = tf.reshape(kernel, [-1, width])
        bias = tf.reshape(self.biases[0], [-1]) - tf.linalg.matvec(kernel, self.mean, transpose_a=True)
        hidden = tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(maps, kernel[None, None], 1, "VALID"), bias))
        if self.context:
            parts = []
            for member, part in enumerate(tf.split(hidden, self.member_count, -1)):
                residual = tf.nn.conv2d(part, self.context_kernel[member], 1, "SAME")
                residual = tf.nn.bias_add(residual, self.biases[1, member])
                parts.append(apply_dropout(tf.nn.relu(part + residual), 0.2))
            hidden = tf.concat(parts, -1)
        else:
            hidden = apply_dropout(hidden, 0.2)
        # A block-diagonal kernel applies all members in one matrix product.
        blocks = tf.eye(self.member_count)[:, None, :, None] * self.output_kernel[:, :, None]
        outputs = tf.reshape(hidden, [-1, width]) @ tf.reshape(blocks, [width, -1])
        outputs = tf.reshape(outputs, [tf.shape(maps)[0], -1, *self.output_bias.shape]) + self.output_bias
        outputs = tf.transpose(outputs, [0, 2, 1, 3])
        lesion_logits = tf.where(prior_logits == MASKED_LOGIT, MASKED_LOGIT, outputs[..., 0] + prior_logits)
        return PatchScores(lesion_logits, outputs[..., 1:])

    @override
    def get_config(self) -> dict[str, Any]:
        names = ("member_count", "class_count", "seed", "context")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}


def compute_mil_loss(
    scores: PatchScores, masks: tf.Tensor, classes: tf.Tensor, has_lesion: tf.Tensor
) -> tf.Tensor:
    """Return the multiple-instance loss [N, M]. `masks` holds the annotated fraction of each patch.

    The patches and "no lesion" compete in one softmax. Its target is the annotated patches if there are any,
    and otherwise any patch if `has_lesion` is 1, or none if it is 0. A label of UNKNOWN adds no loss.
    """
    logits, has_lesion = scores.lesion_logits, tf.cast(has_lesion, tf.float32)[:, None]
    masks = flatten_patches(masks) * tf.cast(logits > MASKED_LOGIT, tf.float32)
    masks *= tf.cast(masks > 0.3 * tf.reduce_max(masks, -1, keepdims=True), tf.float32)
    is_annotated, image_logits = tf.reduce_sum(masks, -1) > 0, tf.reduce_logsumexp(logits, -1)
    weights = tf.math.divide_no_nan(masks, tf.reduce_sum(masks, -1, keepdims=True))
    target_logits = tf.where(is_annotated, tf.reduce_sum(logits * weights, -1), image_logits * has_lesion)
    loss = tf.where(is_annotated | (has_lesion != UNKNOWN), tf.nn.softplus(image_logits) - target_logits, 0.0)
    class_logits = scores.pool_class_logits(tf.where(is_annotated[..., None], weights, scores.attention))
    one_hot = tf.one_hot(classes, tf.shape(class_logits)[-1])[:, None]
    return loss - _CLASS_LOSS_WEIGHT * tf.reduce_sum(one_hot * tf.nn.log_softmax(class_logits), -1)
