"""The feature cache: features of a dataset's rows, computed once for all folds and later runs."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mammo_tf.cohort.cases import Indices
from mammo_tf.data.cache import Arrays, Cache, compute_digest
from mammo_tf.data.dataset import Dataset
from mammo_tf.progress import track_progress

Features = NDArray[np.float32]


class Sample(NamedTuple):
    """A dataset row: unchanged, as an augmented copy, or with simulated masses."""

    row: int
    copy: int = 0
    simulated: bool = False


def create_samples(rows: Indices, copy: int = 0) -> list[Sample]:
    """Create a sample with copy index `copy` for each of `rows`."""
    return [Sample(row, copy) for row in rows.tolist()]


def compute_feature_key(
    source_digest: str, input_key: str, augmentation: object = None, simulated: bool = False
) -> str:
    """Return the cache key of the features of the model input `input_key`."""
    return compute_digest(source_digest, input_key, augmentation, simulated)


@dataclass
class FeatureCache:
    """Read-through cache of features, which calls `compute` for missing samples."""

    dataset: Dataset
    source_digest: str
    """Must cover the code and the weights that `compute` depends on."""
    compute: Callable[[Sequence[Sample]], Iterator[Arrays]]
    title: str

    @functools.cached_property
    def _stores(self) -> list[Cache]:
        """The shared cache, then the run's overflow cache, because training reads features repeatedly."""
        scratch = self.dataset.scratch_directory
        return [self.dataset.cache, *([Cache(scratch, unlimited=True)] if scratch else [])]

    def _compute_key(self, sample: Sample) -> str:
        settings = self.dataset.settings
        augmentation = (sample.copy, settings.augment, settings.seed) if sample.copy else None
        input_key = self.dataset.keys[sample.row]
        return compute_feature_key(self.source_digest, input_key, augmentation, sample.simulated)

    def _find_missing(self, samples: Sequence[Sample]) -> list[Sample]:
        keys = {sample: self._compute_key(sample) for sample in samples}
        return [sample for sample, key in keys.items() if not any(store.has(key) for store in self._stores)]

    def _store_entry(self, sample: Sample, entry: Arrays) -> None:
        if not any(store.put(self._compute_key(sample), entry) for store in self._stores):
            raise OSError(f"No space is left for features in {self._stores[-1].directory}")

    def precompute(self, samples: Sequence[Sample], *, keep_progress_bar: bool = False) -> None:
        """Compute and store the uncached `samples`."""
        if missing := self._find_missing(samples):
            entries = self.compute(missing)
            entries = track_progress(entries, self.title, len(missing), keep_bar=keep_progress_bar)
            for entry, sample in zip(entries, missing, strict=True):
                self._store_entry(sample, entry)

    def get(self, sample: Sample) -> Arrays:
        """Return the features of `sample`. Do not call inside tf.data, because a miss recomputes them."""
        for store in self._stores:
            if (entry := store.get(self._compute_key(sample))) is not None:
                return entry
        [entry] = self.compute([sample])
        self._store_entry(sample, entry)
        return entry

    def stream_features(self, samples: Sequence[Sample]) -> Iterator[Arrays]:
        """Yield the features of `samples` once, storing them only if the shared cache has space."""
        missing = dict.fromkeys(self._find_missing(samples))
        computed = self.compute(list(missing))
        for sample in samples:
            if sample in missing:
                del missing[sample]
                self.dataset.cache.put(self._compute_key(sample), entry := next(computed))
                yield entry
            else:
                yield self.get(sample)

    def matrix(self, rows: Indices, copy: int = 0, *, keep_progress_bar: bool = False) -> Features:
        """Return the feature vectors of `rows` for copy index `copy`, with shape [rows, features]."""
        self.precompute(samples := create_samples(rows, copy), keep_progress_bar=keep_progress_bar)
        return np.stack([self.get(sample)["features"] for sample in samples])
