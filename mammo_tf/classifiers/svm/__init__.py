"""The calcification paper's classifier: deep and handcrafted features, a CCA filter and an SVM."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import Field
from typing_extensions import override

from mammo_tf.classifiers.estimator import Estimator, Figures, FitContext, Traits
from mammo_tf.cohort.cases import Cohort, Indices
from mammo_tf.cohort.splits import Split
from mammo_tf.config.settings import Section
from mammo_tf.errors import InputError

if TYPE_CHECKING:
    from mammo_tf.classifiers.classifier import Classifier
    from mammo_tf.data.dataset import Dataset

MAX_IMAGES = 12_000  # the full kernel matrix is in memory: several copies of 1.2 GB at this size


class SvmOptions(Section):
    """The settings of the CCA filter."""

    cca_share: Annotated[float, Field(gt=0, le=1)]
    cca_ridge: Annotated[float, Field(gt=0)]


class SvmEstimator(Estimator):
    """Fits an SVM to each of the paper's ten feature sets, and selects the best exportable one."""

    Options = SvmOptions
    options: SvmOptions

    @property
    @override
    def traits(self) -> Traits:
        return super().traits._replace(has_support_vectors=True, seconds_per_image=0.04)

    @override
    def check_settings(self) -> None:
        if not (self.settings.view.detects_region or self.settings.view.region == "crop"):
            raise InputError(
                "classifier.kind=svm measures a lesion, and cannot take a whole image. "
                "Use --pipeline calcification, or add --crops if the images show single lesions."
            )

    @override
    def check_cohort(self, cohort: Cohort, splits: Sequence[Split]) -> None:
        if (image_count := len(cohort.used)) > MAX_IMAGES:
            raise InputError(
                f"The SVM takes at most {MAX_IMAGES:,} images, and there are {image_count:,}. "
                "Choose another classifier.kind, such as the linear probe in docs/pipelines.md."
            )

    @override
    def fit(self, dataset: "Dataset", rows: Indices, context: FitContext) -> "Classifier":
        from mammo_tf.classifiers.svm.classifier import fit_svms

        return fit_svms(dataset, rows, context, self.options)

    @override
    def load(self, directory: Path) -> "Classifier":
        from mammo_tf.classifiers.svm.classifier import SvmClassifier

        return SvmClassifier.load(directory)

    @override
    def draw_figures(self, classifier: "Classifier", dataset: "Dataset", split: Split) -> Figures:
        from mammo_tf.classifiers.svm.classifier import SvmClassifier
        from mammo_tf.classifiers.svm.figures import draw_feature_figures

        assert isinstance(classifier, SvmClassifier)
        return draw_feature_figures(classifier, dataset, split)
