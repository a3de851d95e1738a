"""Populate the cache on Beam workers, with the same preprocessing and embedding as a local run."""

import functools
import pickle
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mammo_tf.classifiers.estimator import Estimator
from mammo_tf.cohort.cases import Case, Cohort
from mammo_tf.data.beam import BeamJob
from mammo_tf.data.cache import Cache
from mammo_tf.data.embeddings import embeddings, hash_embedder
from mammo_tf.data.feature_cache import compute_feature_key, create_samples
from mammo_tf.data.preprocessing import Preprocessor
from mammo_tf.errors import InputError
from mammo_tf.labels.classes import Classes
from mammo_tf.models.embedder import Embedder
from mammo_tf.training.initial_weights import InitialWeights
from mammo_tf.workflows.planning import Plan
from mammo_tf.workflows.resources import estimate_feature_bytes, estimate_input_bytes

_EMBEDDER_FILE = "embedder.pickle"


def fill_cache(plan: Plan, estimator: Estimator, cache: Cache, options: str) -> None:
    """Preprocess the uncached cases of `plan` on Beam, and embed them if the backbone is frozen."""
    cases, settings = plan.cohort.used, estimator.settings
    required_bytes = estimate_input_bytes(estimator, len(cases))
    required_bytes += estimate_feature_bytes(estimator, len(cases))
    if required_bytes > cache.get_max_bytes():
        raise InputError(
            f"With Beam, the cache must hold the whole cohort, which needs {required_bytes / 1e9:.1f} GB. "
            "Set MAMMO_TF_CACHE to a directory with that much free space, and raise MAMMO_TF_CACHE_GB."
        )
    embedder = None
    if estimator.traits.has_frozen_backbone:
        embedder = InitialWeights(settings, plan.base_weights_path).frozen_embedder(estimator.pooling)
    preprocessor = Preprocessor(settings, estimator.traits.preprocessing, cache, plan.file_digests)

    def is_cached(case: Case) -> bool:
        key = preprocessor.compute_key(case)
        return cache.has(key) and (
            not embedder or cache.has(compute_feature_key(hash_embedder(embedder), key))
        )

    items = [
        (replace(c, path=c.path.absolute()), plan.file_digests[c.path]) for c in cases if not is_cached(c)
    ]
    with BeamJob(options) as job:
        # In a file, because Beam compresses a function's arguments with bzip2 several times.
        # The copy holds the weights without the Keras model, so workers need no download.
        (path := job.directory / _EMBEDDER_FILE).write_bytes(pickle.dumps(embedder and replace(embedder)))
        path.chmod(0o640)
        cache_batch = functools.partial(_cache_batch, estimator, plan.cohort.classes, job.directory)
        try:
            list(job.map(cache_batch, items, "Reading images"))
        finally:
            cache.move_from(Cache(job.directory))


def _cache_batch(
    estimator: Estimator, classes: Classes, directory: Path, items: Sequence[tuple[Case, str]]
) -> list[None]:
    cache, embedder = _open_job(directory)
    cohort, digests = Cohort([case for case, _ in items], classes), {c.path: digest for c, digest in items}
    preprocessor = Preprocessor(estimator.settings, estimator.traits.preprocessing, cache, digests)
    cohort.apply_read_results(preprocessor.read_cases(cohort.used))  # the main process reports errors
    if cohort.used and embedder:
        dataset = preprocessor.build_dataset(cohort)
        embeddings(dataset, embedder).precompute(create_samples(np.arange(len(dataset.keys))))
    return []


@functools.lru_cache(1)
def _open_job(directory: Path) -> tuple[Cache, Embedder | None]:
    """Load the cache and the embedder in `directory` once per worker, because both are slow to open."""
    return Cache(directory, unlimited=True), pickle.loads((directory / _EMBEDDER_FILE).read_bytes())
