"""A fine-tuned network with its own output layer, as in the whole-image paper."""

from pathlib import Path
from typing import TYPE_CHECKING

from typing_extensions import override

from mammo_tf.classifiers.estimator import Estimator, FitContext, Traits
from mammo_tf.cohort.cases import Indices
from mammo_tf.errors import InputError

if TYPE_CHECKING:
    from mammo_tf.classifiers.classifier import Classifier
    from mammo_tf.data.dataset import Dataset


class FineTunedEstimator(Estimator):
    """The backbone and a softmax layer, trained end to end."""

    @property
    @override
    def traits(self) -> Traits:
        return super().traits._replace(needs_validation_patients=False)

    @override
    def check_settings(self) -> None:
        if self.settings.frozen:
            raise InputError("classifier.kind=network requires fine-tuning, but training.fine_tune is none.")

    @override
    def fit(self, dataset: "Dataset", rows: Indices, context: FitContext) -> "Classifier":
        from mammo_tf.classifiers.pooled import PooledFit, PooledLinearClassifier

        pooled_fit, thresholds = PooledFit(dataset, rows, context), {}
        head = pooled_fit.output_layer
        assert head is not None
        if len(rows := pooled_fit.validation_rows):
            thresholds = pooled_fit.fit_thresholds(rows, head(pooled_fit.get_features(rows)).numpy())
        return PooledLinearClassifier(**pooled_fit.get_common_fields(), thresholds=thresholds, head=head)

    @override
    def load(self, directory: Path) -> "Classifier":
        from mammo_tf.classifiers.pooled import PooledLinearClassifier

        return PooledLinearClassifier.load(directory)
