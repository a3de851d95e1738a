"""Multiple-instance learning on the patches of a breast, so that one small lesion can decide an image."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import Field
from typing_extensions import override

from mammo_tf.classifiers.estimator import Estimator, FitContext, Traits
from mammo_tf.cohort.cases import Cohort, Indices
from mammo_tf.cohort.splits import Split
from mammo_tf.config.settings import Count, Preprocessing, Section
from mammo_tf.errors import InputError, join_truncated
from mammo_tf.models.backbones import PER_PATCH

if TYPE_CHECKING:
    from mammo_tf.classifiers.classifier import Classifier
    from mammo_tf.data.dataset import Dataset


class MilOptions(Section):
    """The settings of the multiple-instance classifier."""

    calcifications: bool
    passes: Count
    """Training epochs of the heads."""
    most_images: Annotated[int, Field(ge=100)]


class MilEstimator(Estimator):
    """An ensemble of multiple-instance heads on a frozen backbone, stacked on out-of-fold predictions."""

    Options = MilOptions
    options: MilOptions

    @override
    def fit(self, dataset: "Dataset", rows: Indices, context: FitContext) -> "Classifier":
        from mammo_tf.classifiers.mil.fitting import fit_mil

        return fit_mil(dataset, rows, context, self.options)

    @override
    def load(self, directory: Path) -> "Classifier":
        from mammo_tf.classifiers.mil.classifier import MilClassifier

        return MilClassifier.load(directory)

    @property
    @override
    def pooling(self) -> str:
        return PER_PATCH

    @property
    @override
    def traits(self) -> Traits:
        settings, view = self.settings, self.settings.view
        uses_finder = self.options.calcifications and view.region == "breast" and settings.backbone.strides
        return Traits(
            Preprocessing(view, stretch_crops=True, finder_grid=settings.patch_grid if uses_finder else None),
            uses_boxes=view.region != "crop",
            uses_masks=True,
            uses_augmentation=not settings.frozen,
            has_frozen_backbone=True,
            max_images=self.options.most_images,
            head_epochs=self.options.passes,
        )

    @override
    def check_settings(self) -> None:
        settings, network = self.settings, self.settings.network
        for is_violated, requirement in (
            (not settings.backbone.strides, f"a backbone with feature maps, got {network.backbone}"),
            (network.orientations > 2, f"network.orientations of 1 or 2, got {network.orientations}"),
            (settings.view.detects_region, f"view.region breast, frame or crop, got {settings.view.region}"),
        ):
            if is_violated:
                raise InputError(
                    f"classifier.kind=local needs {requirement}. Choose another classifier.kind."
                )

    @override
    def check_cohort(self, cohort: Cohort, splits: Sequence[Split]) -> None:
        used_cases, rows = cohort.used, sorted({row for split in splits for row in split.train})
        cases = filter(self.has_usable_annotations, (used_cases[row] for row in rows))
        if missing := [str(path) for case in cases for path in case.masks if not path.is_file()]:
            raise InputError(f"The mask column names files that are not there: {join_truncated(missing, 3)}.")
