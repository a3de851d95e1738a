"""Generate the description of the training method for the model card."""

from mammo_tf.classifiers.estimator import Estimator
from mammo_tf.cohort.cases import Cohort
from mammo_tf.cohort.splits import INNER_FOLDS
from mammo_tf.config.settings import RANDOM_WEIGHTS
from mammo_tf.errors import join_words

_REGION_DESCRIPTIONS = {
    "breast": "Markers were removed, and the breast was cut out, mirrored to face one way, and resized to",
    "frame": "Markers were removed, and the whole image was resized to",
    "cluster": "The likeliest cluster of calcifications was found automatically, cut out and resized to",
    "paper-roi": "A region of calcifications was found by morphological filtering, cut out and resized to",
    "crop": "Each lesion crop was resized to",
}
_CLASSIFIER_DESCRIPTIONS = {
    "network": "A softmax layer, trained together with the backbone, classified the pooled features.",
    "logistic": "A logistic regression classified the pooled features, with its regularization chosen by "
    "cross-validation within the training patients.",
    "svm": "A support vector machine was tuned by cross-validation within the training patients, on each of "
    "ten sets of deep and handcrafted features, some filtered by canonical correlation analysis. The "
    "results are those of the best set that needs deep features alone.",
}


def describe_annotations(annotated_image_count: int) -> str:
    """Return a sentence that states whether training used boxes or masks."""
    if annotated_image_count:
        subject = f"the lesion boxes or masks of {annotated_image_count:,} images"
        return f"Training used {subject}, besides image labels."
    return "Training used image labels alone, and no lesion boxes or masks."


def describe_training(
    estimator: Estimator, annotated_image_count: int, class_count: int, *, warm_start: bool
) -> str:
    """Describe the preprocessing, backbone, classifier and thresholds from `estimator.settings`."""
    settings, effective_settings = estimator.settings, estimator.settings.get_effective_values()
    network, training, (rows, columns) = settings.network, settings.training, settings.view.size
    origin = "random weights" if network.weights == RANDOM_WEIGHTS else settings.backbone.pretraining
    if (
        settings.get_redacted_values()["network.weights"] == "a local file"
        and not settings.pretraining_patients
    ):
        origin = "weights from a local file"
    sentences = [
        f"{_REGION_DESCRIPTIONS[settings.view.region]} {rows}×{columns} pixels.",
        f"The backbone was {settings.backbone.title or network.backbone}, with {origin}.",
    ]
    if settings.frozen:
        sentences.append("It was kept frozen.")
    else:
        layers = "All of its layers were" if training.fine_tune == "all" else "Its last block was"
        optimizer = (
            f"{'Adam (β₁' if training.optimizer == 'adam' else 'SGD (momentum'} {training.momentum:g})"
        )
        sentences.append(
            f"{layers} fine-tuned for {'up to ' * bool(training.validation_share)}{training.epochs} "
            f"epoch{'s' * (training.epochs > 1)} with {optimizer}, a learning rate of "
            f"{training.learning_rate:g} and batches of {training.batch_size}."
        )
        if fraction := training.validation_share:
            sentences.append(
                f"A validation share of {fraction:.0%} of the training patients chose the epoch."
            )
    if warm_start:
        sentences.append("The trained layers started from those of an earlier run.")
    if "augment.angles" in effective_settings:
        copies = f", in {settings.augment.copies} copies of each" * ("augment.copies" in effective_settings)
        flips = " and flips" * bool(effective_settings.get("augment.flips"))
        sentences.append(f"Training images were augmented by rotation{flips}{copies}.")
    if network.orientations > 1:
        sentences.append(f"Test-time augmentation averaged {network.orientations} orientations.")
    sentences += [_describe_classifier(estimator), describe_annotations(annotated_image_count)]
    return " ".join([*sentences, _describe_decision_rule(estimator, class_count)])


def describe_sampling(estimator: Estimator, cohort: Cohort) -> list[str]:
    """Return a sentence if the training set of `cohort` is sampled."""
    splits, limit = estimator.settings.create_splits(cohort), estimator.traits.max_images
    if (len(cohort.used) if len(splits) > 1 else len(splits[0].train)) <= limit:
        return []
    return [f"Each frozen model is fitted to a sample of about {limit:,} images (classifier.most_images)."]


def _describe_classifier(estimator: Estimator) -> str:
    traits, kind = estimator.traits, estimator.settings.classifier.kind
    if kind != "local":
        return _CLASSIFIER_DESCRIPTIONS.get(kind, f"The classifier was of the kind {kind}.")
    sources = ["The heads' scores", "logistic regressions on the pooled features"]
    sources += ["a detector of calcification clusters"] * bool(traits.preprocessing.finder_grid)
    fine_tuning = " The heads used the frozen backbone, and the fine-tuned copy was combined with them."
    return (
        f"An ensemble of {INNER_FOLDS} multiple-instance heads scored each patch, each trained for "
        f"{traits.head_epochs} epochs without one inner fold of the training patients. {join_words(sources)} "
        f"were combined by stacking on out-of-fold predictions.{fine_tuning * traits.uses_augmentation}"
    )


def _describe_decision_rule(estimator: Estimator, class_count: int) -> str:
    settings = estimator.settings
    if sensitivity := settings.evaluation.sensitivity:
        return (
            f"Thresholds were set within the training patients, for a sensitivity of {100 * sensitivity:g}%."
        )
    if class_count > 2:
        return "The likeliest class was predicted."
    if not (settings.frozen or settings.training.validation_share):
        return "The threshold was 0.5."
    return "Thresholds were set within the training patients, where sensitivity equalled specificity."
