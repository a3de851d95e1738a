"""The training targets of each image: its class, whether it shows a lesion, and where."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from mammo_tf.classifiers.mil.heads import UNKNOWN
from mammo_tf.cohort.annotations import Annotations, PatchMask, compute_patch_mask
from mammo_tf.cohort.cases import Indices
from mammo_tf.data.dataset import Dataset
from mammo_tf.data.feature_cache import Sample, create_samples
from mammo_tf.errors import ImageError, InputError
from mammo_tf.progress import track_progress
from mammo_tf.reading.workers import get_reader_pool

_MAX_CLASS_RATIO = 3


@dataclass(frozen=True)
class TrainingTargets:
    """The targets of `samples`. A label may be UNKNOWN."""

    samples: list[Sample]
    classes: Indices
    has_lesion: Indices
    patch_masks: dict[Sample, PatchMask]
    """Only for the samples that have an annotation inside their model input."""

    @classmethod
    def from_rows(cls, dataset: Dataset, rows: Indices) -> Self:
        """Build the targets of the training `rows`. No other image's annotations are read."""
        labels, masks = dataset.labels, dataset.memoize(_PatchMaskReader).read_masks(rows)
        classes, has_lesion = labels.targets[rows], np.full_like(rows, UNKNOWN)
        if labels.classes.ordered:
            has_lesion[classes > 0] = 1
            if labels.targets[list(masks)].all():  # otherwise the least severe class has benign lesions
                has_lesion[classes == 0] = 0
        return cls(create_samples(rows), classes, has_lesion, {Sample(row): masks[row] for row in masks})

    def generate_epochs(self, seed: int) -> Iterator[Indices]:
        """Yield the shuffled sample indices of each epoch, with a dominant class undersampled."""
        random = np.random.default_rng(seed)
        groups = [np.flatnonzero(self.classes == k) for k in np.unique(self.classes)]
        max_size = _MAX_CLASS_RATIO * np.sort(np.bincount(self.classes[self.classes != UNKNOWN]))[-2]
        queues = [itertools.chain.from_iterable(map(random.permutation, itertools.repeat(g))) for g in groups]
        sizes = [min(len(group), max_size) for group in groups]
        while True:
            yield random.permutation([*itertools.chain(*map(itertools.islice, queues, sizes))])


class _PatchMaskReader:
    """Reads the annotations of each row of a dataset at most once."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._masks: dict[int, PatchMask] = {}

    def read_masks(self, rows: Indices) -> dict[int, PatchMask]:
        dataset, cases = self._dataset, self._dataset.cases
        if dataset.settings.annotations.use == "never":
            return {}
        annotated_rows = [row for row in rows.tolist() if cases[row].boxes or cases[row].masks]
        new_rows = [row for row in annotated_rows if row not in self._masks]
        tasks = ((Annotations.from_case(cases[row]), dataset.get_geometry(row)) for row in new_rows)
        compute_mask = functools.partial(compute_patch_mask, dataset.settings.patch_grid)
        masks = get_reader_pool().map(compute_mask, tasks)
        masks = track_progress(masks, "Reading annotations", len(new_rows), keep_bar=False)
        for mask, row in zip(masks, new_rows, strict=True):
            if isinstance(mask, ImageError):
                raise InputError(f"{cases[row].image}: {mask}.")
            self._masks[row] = mask
        return {row: self._masks[row] for row in annotated_rows if self._masks[row].any()}
