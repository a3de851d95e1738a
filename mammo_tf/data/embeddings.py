"""Deep and handcrafted features of a dataset, through the feature cache."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mammo_tf.data.cache import Arrays, compute_digest, hash_code
from mammo_tf.data.dataset import Dataset
from mammo_tf.data.feature_cache import FeatureCache, Features, Sample
from mammo_tf.framework import tf, to_tf_dataset
from mammo_tf.models.backbones import get_backbone
from mammo_tf.models.embedder import Embedder
from mammo_tf.models.networks import compute_tissue_fractions
from mammo_tf.parallel import map_parallel
from mammo_tf.phantoms.masses import add_masses
from mammo_tf.transforms.model_input import to_network_input

# Entire packages, so that no dependency is missed. The row's own key covers the preprocessing code.
_EMBEDDING_PACKAGES = ("mammo_tf.data", "mammo_tf.models", "mammo_tf.phantoms", "mammo_tf.transforms")
_HANDCRAFTED_PACKAGES = ("mammo_tf.data", "mammo_tf.features")


def embeddings(dataset: Dataset, embedder: Embedder) -> FeatureCache:
    """Return the embeddings of a dataset. The latest result is memoized, because tracing takes seconds.

    Args:
        dataset: The model inputs.
        embedder: The backbone to apply.

    Returns:
        A lazy feature cache, whose `matrix(rows)` returns the feature vectors.
    """
    return dataset.memoize(_create_embedding_cache, embedder)


def _create_embedding_cache(dataset: Dataset, embedder: Embedder) -> FeatureCache:
    size = dataset.settings.view.size

    def load_pixels(row: int, simulated: bool) -> tuple[NDArray[Any], ...]:
        pixels = dataset.get_entry(row)["pixels"]
        return add_masses(pixels, dataset.get_seed(row)) if simulated else (pixels, np.zeros(size, bool))

    integer_spec = tf.TensorSpec([], tf.int64)
    signature = [integer_spec, integer_spec, tf.TensorSpec([], tf.bool), tf.TensorSpec([2], tf.int64)]

    @tf.function(input_signature=signature, autograph=False)
    def embed_sample(
        row: tf.Tensor, copy: tf.Tensor, simulated: tf.Tensor, seed: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        pixels, masses = tf.numpy_function(load_pixels, [row, simulated], [tf.uint16, tf.bool])
        image = to_network_input(tf.ensure_shape(pixels, size))
        embedding = embedder(dataset.augment_image(image, copy, seed)[None])
        if embedder.is_per_patch:
            masses = tf.cast(tf.ensure_shape(masses, size), tf.float32)[None, ..., None]
            embedding["simulated_masses"] = compute_tissue_fractions(masses, embedding["features"])
        return {name: value[0] for name, value in embedding.items()}

    def compute_features(samples: Sequence[Sample]) -> Iterator[Arrays]:
        rows, copies, simulated = map(np.array, zip(*samples, strict=True))
        tasks = to_tf_dataset((rows, copies, simulated, dataset.compute_augmentation_seeds(rows, copies)))
        # A batch of one fits in the CPU cache, and two parallel calls keep the cores busy.
        yield from tasks.map(embed_sample, num_parallel_calls=2).as_numpy_iterator()

    return FeatureCache(dataset, hash_embedder(embedder), compute_features, "Extracting features")


def hash_embedder(embedder: Embedder) -> str:
    """Hash the code and the weights that determine the output of `embedder`."""
    code = hash_code(*_EMBEDDING_PACKAGES, get_backbone(embedder.architecture.backbone).module)
    return compute_digest(code, embedder.digest)


def compute_handcrafted_features(dataset: Dataset) -> Features:
    """Return the morphological and texture features of all rows of `dataset`."""
    from mammo_tf.features.handcrafted import extract_handcrafted_features  # scikit-image loads slowly

    def compute_features(samples: Sequence[Sample]) -> Iterator[Arrays]:
        entries = (dataset.get_entry(sample.row) for sample in samples)
        tasks = ((entry["pixels"], entry["box"], entry["spacing_mm"]) for entry in entries)
        for features in map_parallel(extract_handcrafted_features, tasks):
            yield {"features": np.array(list(features.values()), np.float32)}

    cache = FeatureCache(dataset, hash_code(*_HANDCRAFTED_PACKAGES), compute_features, "Handcrafted features")
    return cache.matrix(np.arange(len(dataset.keys)), keep_progress_bar=True)
