"""A linear probe: logistic regression on the backbone's pooled features."""

from pathlib import Path
from typing import TYPE_CHECKING

from typing_extensions import override

from mammo_tf.classifiers.estimator import Estimator, FitContext, Traits
from mammo_tf.cohort.cases import Indices

if TYPE_CHECKING:
    from mammo_tf.classifiers.classifier import Classifier
    from mammo_tf.data.dataset import Dataset


class LinearProbeEstimator(Estimator):
    """Logistic regression, with its regularization chosen by cross-validation."""

    @property
    @override
    def traits(self) -> Traits:
        return super().traits._replace(uses_augmentation=True)

    @override
    def fit(self, dataset: "Dataset", rows: Indices, context: FitContext) -> "Classifier":
        from mammo_tf.classifiers.pooled import PooledFit, PooledLinearClassifier
        from mammo_tf.models.linear import fit_regularization_path
        from mammo_tf.training.model_selection import select_regularization

        pooled_fit = PooledFit(dataset, rows, context)
        examples = pooled_fit.build_examples(self.settings.augment.copies)
        train_sets = (examples.stack_copies(fold.train) for fold in examples.folds)
        features, targets = examples.validation_features, examples.targets
        validation_sets = [(features[fold.test], targets[fold.test]) for fold in examples.folds]
        selection = select_regularization(train_sets, validation_sets, context.log)
        *_, head = fit_regularization_path(*examples.stack_copies(), selection.strengths)
        validation_rows = pooled_fit.usable_rows[examples.validation_indices]
        thresholds = pooled_fit.fit_thresholds(validation_rows, selection.out_of_fold)
        return PooledLinearClassifier(**pooled_fit.get_common_fields(), thresholds=thresholds, head=head)

    @override
    def load(self, directory: Path) -> "Classifier":
        from mammo_tf.classifiers.pooled import PooledLinearClassifier

        return PooledLinearClassifier.load(directory)
