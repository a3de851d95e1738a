"""Initial weights of a fit: pretrained, or from the `--from` run."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from mammo_tf.config.settings import RANDOM_WEIGHTS, Settings
from mammo_tf.errors import InputError
from mammo_tf.framework import keras
from mammo_tf.models.embedder import Architecture, Embedder
from mammo_tf.models.weights import find_weights

Weights = Mapping[str, Sequence[NDArray[Any]]]
"""The arrays of each trained part of a classifier."""
BACKBONE_PART = "network"


def save_weights(path: Path, weights: Weights) -> None:
    """Write `weights` to `path` in the safetensors layout that `--from` reads."""
    arrays_by_name = {
        f"{part}/{n:04d}": array for part, arrays in weights.items() for n, array in enumerate(arrays)
    }
    save_file({name: np.ascontiguousarray(array) for name, array in arrays_by_name.items()}, path)


class InitialWeights:
    """Builds the backbone with its initial weights. `base_weights` holds the parts of a `--from` run."""

    def __init__(self, settings: Settings, base_weights_path: Path | None = None) -> None:
        self._settings, network = settings, settings.network
        self._frozen_embedders: dict[str, Embedder] = {}
        self.base_weights: dict[str, list[NDArray[Any]]] = {}
        try:
            for name, array in sorted(load_file(base_weights_path).items() if base_weights_path else ()):
                self.base_weights.setdefault(name.partition("/")[0], []).append(array)
        except SafetensorError as error:
            raise InputError(f"{base_weights_path} is damaged.") from error
        needs_file = network.weights != RANDOM_WEIGHTS and BACKBONE_PART not in self.base_weights
        self._pretrained_path = find_weights(network.backbone, network.weights) if needs_file else None

    def get_architecture(self, pooling: str) -> Architecture:
        """Return the configured backbone architecture with `pooling`."""
        network = self._settings.network
        return Architecture(network.backbone, self._settings.view.size, network.blocks, pooling)

    def build_network(self, pooling: str, fine_tune: str) -> keras.Model:
        """Build a new backbone, whose trainable layers are selected by `fine_tune`."""
        keras.utils.set_random_seed(self._settings.seed)
        network = self.get_architecture(pooling).build(self._pretrained_path, fine_tune)
        if BACKBONE_PART in self.base_weights:
            network.set_weights(self.base_weights[BACKBONE_PART])
        return network

    def frozen_embedder(self, pooling: str) -> Embedder:
        """Return the embedder with the initial weights and `pooling`. All folds share the instance."""
        if pooling not in self._frozen_embedders:
            network, orientations = self.build_network(pooling, "none"), self._settings.network.orientations
            architecture = self.get_architecture(pooling)
            self._frozen_embedders[pooling] = Embedder.from_network(network, architecture, orientations)
        return self._frozen_embedders[pooling]
