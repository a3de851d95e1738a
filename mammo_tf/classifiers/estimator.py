"""The Estimator interface: the settings, validation and fitting of one classifier kind.

Importing an estimator must not import TensorFlow, so that invalid input is rejected without delay. `fit` and
`load` import it lazily.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from mammo_tf.cohort.cases import Case, Cohort, Indices
from mammo_tf.cohort.splits import Split
from mammo_tf.config.settings import Preprocessing, Section, Settings, validate_section

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from mammo_tf.classifiers.classifier import Classifier
    from mammo_tf.data.dataset import Dataset
    from mammo_tf.data.feature_cache import Features
    from mammo_tf.training.initial_weights import InitialWeights
    from mammo_tf.training.loop import Log


class FitContext(NamedTuple):
    """The arguments of a fit other than its data."""

    initial_weights: "InitialWeights"
    checkpoint: Path
    """Path at which a long fit may save its progress."""
    log: "Log"
    """Callback that logs a step number and scalars to TensorBoard."""


class Figures(NamedTuple):
    """Figures of a fitted classifier by file name, and labelled points for TensorBoard's projector."""

    figures: dict[str, "Figure"]
    points: dict[str, "Features"]
    labels: list[str]


class Traits(NamedTuple):
    """What a classifier kind needs and uses, from which a run is validated, planned and described."""

    preprocessing: Preprocessing
    uses_boxes: bool
    uses_augmentation: bool
    has_frozen_backbone: bool
    """Whether the embeddings are identical in every fold, so that Beam workers can compute them."""
    uses_masks: bool = False
    needs_validation_patients: bool = True
    """Whether the classifier must be fitted on patients held out from fine-tuning."""
    has_support_vectors: bool = False
    """Whether the export holds features of single training images, which the model card must say."""
    max_images: int = sys.maxsize
    """The size of the sample that is drawn from a larger training set."""
    head_epochs: int = 0
    """Passes over cached feature maps in one fit, for the estimate that `train` prints."""
    seconds_per_image: float = 0.0
    """Time excluding preprocessing and the backbone, for the same estimate."""


class Estimator(ABC):
    """Fits one classifier kind. Subclasses implement `fit` and `load`; the defaults assume pooled features.

    Each run creates one estimator and calls `fit` once per fold.
    """

    Options: ClassVar[type[Section]] = Section
    """Schema of this kind's keys in the `classifier` table."""

    def __init__(self, settings: Settings) -> None:
        self.settings, extra = settings, settings.classifier.model_extra or {}
        values = {name: value for name, value in extra.items() if name in self.Options.model_fields}
        self.options = validate_section(self.Options, values, "classifier.")

    @abstractmethod
    def fit(self, dataset: "Dataset", rows: Indices, context: FitContext) -> "Classifier":
        """Fit a classifier.

        Args:
            dataset: The preprocessed cohort.
            rows: Indices of the training rows. The labels of other rows must not be read.
            context: Initial weights, checkpoint path and logger.

        Returns:
            The fitted, immutable classifier.
        """

    @abstractmethod
    def load(self, directory: Path) -> "Classifier":
        """Load a classifier from `directory`, which `Classifier.save` wrote."""

    @property
    def pooling(self) -> str:
        """The pooling mode of the backbone."""
        return self.settings.network.pooling

    @property
    def traits(self) -> Traits:
        """The traits of this kind with `settings`."""
        view, frozen = self.settings.view, self.settings.frozen
        return Traits(Preprocessing(view), view.detects_region, not frozen, has_frozen_backbone=frozen)

    def check_settings(self) -> None:  # noqa: B027
        """Raise an InputError if this kind cannot work with `settings`."""

    def check_cohort(self, cohort: Cohort, splits: Sequence[Split]) -> None:  # noqa: B027
        """Raise an InputError if this kind cannot be fitted to `cohort` with `splits`."""

    def has_usable_annotations(self, case: Case) -> bool:
        """Return whether `case` has boxes or masks that training uses."""
        has_annotations = (case.boxes and self.traits.uses_boxes) or (case.masks and self.traits.uses_masks)
        return bool(has_annotations) and self.settings.annotations.use != "never"

    def draw_figures(self, classifier: "Classifier", dataset: "Dataset", split: Split) -> Figures | None:
        """Draw figures of the final `classifier`, or return None if this kind has none."""
        return None
