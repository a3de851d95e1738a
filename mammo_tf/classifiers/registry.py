"""The registry of classifier kinds. Never imports TensorFlow."""

from mammo_tf.classifiers.estimator import Estimator
from mammo_tf.classifiers.fine_tuned import FineTunedEstimator
from mammo_tf.classifiers.linear_probe import LinearProbeEstimator
from mammo_tf.classifiers.mil import MilEstimator
from mammo_tf.classifiers.svm import SvmEstimator
from mammo_tf.config.settings import Settings
from mammo_tf.errors import InputError

ESTIMATORS: dict[str, type[Estimator]] = {
    "local": MilEstimator,
    "logistic": LinearProbeEstimator,
    "svm": SvmEstimator,
    "network": FineTunedEstimator,
}


def create_estimator(settings: Settings) -> Estimator:
    """Create the estimator that `classifier.kind` selects in `settings`."""
    if (kind := settings.classifier.kind) not in ESTIMATORS:
        raise InputError(
            f"The setting classifier.kind cannot be {kind!r}: it is one of {', '.join(ESTIMATORS)}."
        )
    return ESTIMATORS[kind](settings)
