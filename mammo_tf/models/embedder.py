"""The embedder: a backbone with fixed weights, as plain data that can be saved and used as a cache key."""

import functools
import hashlib
import weakref
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mammo_tf.framework import keras, tf
from mammo_tf.models.backbones import PER_PATCH, get_backbone
from mammo_tf.models.networks import (
    add_test_time_augmentation,
    build_inference_function,
    build_network,
    compute_tissue_fractions,
)

Embedding = dict[str, tf.Tensor]
# Building a network takes seconds, so embedders with the same weights share one through a weak cache.
_networks: weakref.WeakValueDictionary[str, keras.Model] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Architecture:
    """The arguments of `build_network` that determine a network's layers."""

    backbone: str
    size: tuple[int, int]
    blocks: tuple[int, ...]
    pooling: str

    @property
    def output_names(self) -> tuple[str, ...]:
        """The backbone's named outputs, or none if the feature map does not end with its last block's."""
        spec = get_backbone(self.backbone)
        return spec.output_names if self.blocks[-1] == len(spec.strides) else ()

    def build(self, weights_file: Any = None, fine_tune: str = "none") -> keras.Model:
        """Build a new network, with random weights if `weights_file` is None."""
        options: dict[str, Any] = {"blocks": self.blocks, "pooling": self.pooling, "fine_tune": fine_tune}
        return build_network(self.backbone, self.size, weights_file, **options)


@dataclass(frozen=True, eq=False)
class Embedder:
    """Maps images to `features`, averaged over test-time augmentation.

    With per-patch pooling, `features` is a map and `tissue` is each patch's tissue fraction. The
    backbone's named outputs follow under their names.
    """

    architecture: Architecture
    orientations: int
    weights: tuple[NDArray[Any], ...]

    @classmethod
    def from_network(cls, network: keras.Model, architecture: Architecture, orientations: int) -> Self:
        """Create an embedder with the weights of `network`, which must not be trained further."""
        embedder = cls(architecture, orientations, tuple(network.get_weights()))
        _networks[embedder.digest] = network
        embedder.network  # noqa: B018 - caches a strong reference
        return embedder

    @functools.cached_property
    def digest(self) -> str:
        """The SHA-256 of the architecture, orientations and weights."""
        hasher = hashlib.sha256(repr((self.architecture, self.orientations)).encode())
        for array in self.weights:
            hasher.update(np.ascontiguousarray(array).data)
        return hasher.hexdigest()

    @functools.cached_property
    def network(self) -> keras.Model:
        """The Keras model."""
        if (network := _networks.get(self.digest)) is None:
            with tf.init_scope():
                network = _networks[self.digest] = self.architecture.build()
                network.set_weights(self.weights)
        return network

    @property
    def is_per_patch(self) -> bool:
        """Whether `features` is a map instead of a vector."""
        return self.architecture.pooling == PER_PATCH

    def __call__(self, images: tf.Tensor) -> Embedding:
        """Return the embedding of `images` [N, rows, columns, 1] with values in [0, 1]."""
        apply_network = add_test_time_augmentation(build_inference_function(self.network), self.orientations)
        features = apply_network(images)
        if not self.is_per_patch:
            return {"features": features}
        # float16 halves the cache. The export rounds too, so that its predictions match the evaluation.
        embedding = {"features": tf.cast(features, tf.float16)}
        if self.architecture.output_names:
            embedding |= get_backbone(self.architecture.backbone).split_outputs(features)
        return embedding | {"tissue": compute_tissue_fractions(images, features)}
