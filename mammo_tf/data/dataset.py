"""The dataset that estimators are fitted to: a cohort's cached model inputs, and tf.data streams of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, TypeVarTuple, cast

import numpy as np
from numpy.typing import NDArray

from mammo_tf.cohort.annotations import PatchMask
from mammo_tf.cohort.cases import Case, Indices, Labels
from mammo_tf.config.settings import Settings
from mammo_tf.data.cache import Arrays, Cache, compute_digest
from mammo_tf.framework import tf, to_tf_dataset
from mammo_tf.reading.geometry import InputGeometry
from mammo_tf.transforms.augment import augment_image
from mammo_tf.transforms.content import Content
from mammo_tf.transforms.model_input import ModelInput, to_network_input

_MIN_VALIDATION_PATIENTS = 10
T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


@dataclass(frozen=True)
class Dataset:
    """The model inputs of a cohort, indexed by row.

    The first `len(cases)` rows are preprocessed as in the export. The remaining rows are crops around
    annotated boxes, which only `training_rows` refers to.
    """

    settings: Settings
    cases: Sequence[Case]
    labels: Labels
    keys: Sequence[str]
    """The cache key of each row."""
    metadata: Sequence[Arrays]
    """Each row's cache entry, without its pixels. Its `box` is in the normalized image."""
    training_rows: Indices
    """For each case, the row to use when it is a training image."""
    cache: Cache
    scratch_directory: Path | None
    """Overflow directory for features that do not fit in `cache`."""
    recompute_entry: Callable[[int], Arrays]
    """Recomputes the entry of a row after a cache miss."""
    _memoized: dict[object, tuple[object, Any]] = field(default_factory=dict, init=False)

    def memoize(self, create: Callable[["Dataset", *Arguments], T], *arguments: *Arguments) -> T:
        """Return `create(self, *arguments)`, reusing its latest result, so that all folds share it."""
        if create not in self._memoized or self._memoized[create][0] != arguments:
            self._memoized[create] = arguments, create(self, *arguments)
        return cast(T, self._memoized[create][1])

    @property
    def has_region(self) -> NDArray[np.bool_]:
        """Whether a region was detected, per row."""
        return np.array([metadata["found"] for metadata in self.metadata])

    @property
    def is_whole_breast(self) -> NDArray[np.bool_]:
        """Whether the image shows a whole breast, per row."""
        return np.array([metadata["is_whole"] for metadata in self.metadata])

    def get_geometry(self, row: int) -> InputGeometry:
        """Return the mapping between the model input of the case at `row` and the pixels of its file."""
        storage, metadata = self.cases[row].header.geometry, self.metadata[row]
        region = storage.restore_boxes(metadata["box"])
        return InputGeometry(region, bool(metadata["mirrored"]), storage.upside_down)

    def get_seed(self, row: int) -> int:
        """Derive a seed from the image content of `row`, independent of the cohort and its order."""
        return int(str(self.metadata[row]["identity"])[:15], 16)

    def select_displayable(self, rows: Indices) -> Indices:
        """Return the case `rows` whose headers declare no burned-in text."""
        return np.array([row for row in rows if not self.cases[row].header.burned_in_text], np.intp)

    def exclude_pretraining_rows(self, rows: Indices) -> Indices:
        """Return the case `rows` that the backbone was not pretrained on, whose features are unbiased."""
        return np.array([row for row in rows if self.cases[row].pretraining_role != "training"], np.intp)

    def select_validation_rows(self, rows: Indices) -> Indices:
        """Return `rows` for model selection and calibration, without pretraining rows if enough remain."""
        eligible_rows = self.exclude_pretraining_rows(rows)
        patient_counts = self.labels[eligible_rows].count_class_patients()
        return eligible_rows if min(patient_counts) >= _MIN_VALIDATION_PATIENTS else rows

    def get_entry(self, row: int) -> Arrays:
        """Return the cache entry of `row` with its pixels, recomputing it on a cache miss."""
        entry = self.cache.get(self.keys[row])
        return entry if entry is not None and "pixels" in entry else self.recompute_entry(row)

    def get_model_input(self, row: int) -> ModelInput:
        """Return the model input of `row` as a batch of size 1."""
        entry = self.get_entry(row)
        tensors = {name: tf.constant(value[None]) for name, value in entry.items() if value.dtype.kind != "U"}
        tensors["content"] = Content._make(tensors[name] for name in Content._fields)
        return ModelInput._make(tensors[name] for name in ModelInput._fields)

    def compute_augmentation_seeds(
        self, rows: Sequence[int] | Indices, copies: Sequence[int] | Indices, epoch: int = 0
    ) -> NDArray[np.int64]:
        """Return the seed of each augmented copy, with shape [len(rows), 2]."""
        seeds = [
            (self.get_seed(row), int(compute_digest(self.settings.seed, epoch, int(copy))[:15], 16))
            for row, copy in zip(rows, copies, strict=True)
        ]
        return np.array(seeds, np.int64).reshape(-1, 2)

    def augment_image(self, image: tf.Tensor, copy: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        """Return augmented copy number `copy` of `image`. Copy 0 is the unchanged image."""
        settings = self.settings.augment
        return augment_image(
            image, copy, seed, angles=settings.angles, jitter=settings.jitter_degrees, flips=settings.flips
        )

    def stream_inputs(
        self,
        rows: Indices,
        copies: Indices | None = None,
        epoch: int = 0,
        masks: Callable[[int], PatchMask] | None = None,
    ) -> tf.data.Dataset:
        """Stream the network input of each of `rows`, augmented by its copy index in `copies`.

        `masks` are appended as a second channel, so that they are transformed with the image.
        """
        copies, size = np.zeros_like(rows) if copies is None else copies, self.settings.view.size

        def load_input(row: tf.Tensor, copy: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
            pixels = tf.numpy_function(lambda index: self.get_entry(index)["pixels"], [row], tf.uint16)
            image = to_network_input(tf.ensure_shape(pixels, size))
            if masks is not None:
                mask = tf.ensure_shape(tf.numpy_function(masks, [row], tf.float32), [None, None])
                image = tf.concat([image, tf.image.resize(mask[..., None], size)], -1)
            return self.augment_image(image, copy, seed)

        tasks = to_tf_dataset((rows, copies, self.compute_augmentation_seeds(rows, copies, epoch)))
        return tasks.map(tf.autograph.experimental.do_not_convert(load_input), num_parallel_calls=2)


def expand_copies(rows: Indices, copy_count: int) -> tuple[Indices, Indices]:
    """Repeat `rows` `copy_count` times, and return them with the copy index of each."""
    return np.tile(rows, copy_count), np.repeat(np.arange(copy_count), len(rows))
