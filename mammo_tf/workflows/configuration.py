"""Resolve a pipeline and overrides to validated settings, and detect settings without effect."""

from collections.abc import Mapping
from typing import Any

from mammo_tf.classifiers.estimator import Estimator
from mammo_tf.classifiers.registry import ESTIMATORS, create_estimator
from mammo_tf.config.pipeline_files import read_defaults, read_pipeline
from mammo_tf.config.settings import (
    RANDOM_WEIGHTS,
    AugmentSettings,
    Settings,
    TrainingSettings,
    validate_section,
)
from mammo_tf.errors import InputError
from mammo_tf.log import logger
from mammo_tf.models.backbones import (
    AUTO_BACKBONE,
    IMAGENET_BACKBONE,
    LESION_NETWORK,
    PER_PATCH,
    Backbone,
    get_backbone,
)

_BACKBONE_KEY = "network.backbone"


def load_settings(pipeline: str, overrides: Mapping[str, Any]) -> Settings:
    """Load `pipeline` (a built-in name or a path) and apply `overrides` by dotted key."""
    settings, unused_reasons = resolve_settings(pipeline, overrides)
    reject_unused_settings(unused_reasons)
    return settings


def resolve_settings(
    pipeline: str, overrides: Mapping[str, Any], base_backbone: str = LESION_NETWORK
) -> tuple[Settings, dict[str, str]]:
    """Return the settings, and the reason for each user-specified key that has no effect.

    network.backbone=auto means `base_backbone`, or DenseNet121 for per-patch pooling on crops.
    """
    option_keys = [f"classifier.{name}" for kind in ESTIMATORS.values() for name in kind.Options.model_fields]
    raw, defaults = read_pipeline(pipeline, overrides, option_keys), read_defaults()
    if raw.values[_BACKBONE_KEY] == AUTO_BACKBONE:
        settings = validate_section(Settings, raw.values | {_BACKBONE_KEY: base_backbone})
        is_per_patch = create_estimator(settings).pooling == PER_PATCH
        is_unsuitable = is_per_patch and settings.view.region == "crop"
        raw.values[_BACKBONE_KEY] = IMAGENET_BACKBONE if is_unsuitable else base_backbone
    backbone = get_backbone(str(raw.values[_BACKBONE_KEY]))
    for key, value in _get_backbone_defaults(backbone, defaults["network.blocks"]).items():
        if value and key not in raw.explicit and raw.values[key] == defaults[key]:
            raw.values[key] = value
    estimator = create_estimator(validate_section(Settings, raw.values))
    _check_settings(estimator)
    option_values = {f"classifier.{name}": value for name, value in estimator.options.model_dump().items()}
    other_kind_reasons = dict.fromkeys(
        set(option_keys) - set(option_values), f"classifier.kind is {estimator.settings.classifier.kind}"
    )
    unused = _find_unused_settings(estimator) | other_kind_reasons
    for key in sorted(raw.optional & unused.keys() - raw.required):
        logger.warning(f"{key} in {pipeline} has no effect and is ignored, because {unused[key]}.")
    # Reset unused settings to their defaults, so that equivalent pipelines compare equal.
    values = raw.values | option_values | {key: value for key, value in defaults.items() if key in unused}
    values = {key: value for key, value in sorted(values.items()) if key not in other_kind_reasons}
    settings = validate_section(Settings, values | {"unused": sorted(unused.keys() & values.keys())})
    return settings, {key: unused[key] for key in sorted(raw.required & unused.keys())}


def _get_backbone_defaults(backbone: Backbone, default_blocks: list[int]) -> dict[str, Any]:
    """Return the defaults that depend on `backbone`. A false value keeps the pipeline's."""
    return {
        "view.size": backbone.input_size,
        "network.blocks": backbone.strides and [min(len(backbone.strides), *default_blocks)],
        "classifier.most_images": backbone.max_training_images,
    }


def _check_settings(estimator: Estimator) -> None:
    settings, network, backbone = estimator.settings, estimator.settings.network, estimator.settings.backbone
    if backbone.strides and max(network.blocks) > len(backbone.strides):
        limit = f"{len(backbone.strides)} for {network.backbone}"
        raise InputError(f"network.blocks must be at most {limit}, got {max(network.blocks)}.")
    required_size = None if backbone.strides or network.weights == RANDOM_WEIGHTS else backbone.input_size
    if required_size and required_size != settings.view.size:
        raise InputError(f"The pretrained weights of {network.backbone} need view.size={[*required_size]}.")
    if estimator.traits.needs_validation_patients and not (
        settings.frozen or settings.training.validation_share
    ):
        raise InputError(
            f"classifier.kind={settings.classifier.kind} is fitted on patients that fine-tuning did "
            "not see, so training.validation_share must be above 0."
        )
    estimator.check_settings()


def _find_unused_settings(estimator: Estimator) -> dict[str, str]:
    """Map each setting that has no effect on `estimator` to the reason."""
    settings, traits, unused = estimator.settings, estimator.traits, {}
    augment, keys = settings.augment, [f"augment.{name}" for name in AugmentSettings.model_fields]
    kind = f"classifier.kind={settings.classifier.kind}"
    if not traits.uses_augmentation:
        reason = "this classifier trains on augmented images only if training.fine_tune is set"
        unused = dict.fromkeys(keys, reason)
    elif estimator.pooling == PER_PATCH:
        unused["augment.copies"] = f"{kind} draws one new copy of each image in every epoch"
    elif augment.copies == 1:
        unused = {key: "augment.copies is 1" for key in keys if key != "augment.copies"}
    elif augment.copies <= len(augment.angles):
        unused["augment.flips"] = "augment.copies is no more than the number of augment.angles"
    if settings.frozen:
        keys = [f"training.{name}" for name in TrainingSettings.model_fields if name != "fine_tune"]
        unused |= dict.fromkeys(keys, "training.fine_tune is none")
    if not settings.backbone.strides:
        reason = f"{settings.network.backbone} gives one feature vector"
        unused |= dict.fromkeys(("network.blocks", "network.pooling"), reason)
    if not traits.uses_boxes and not traits.uses_masks:
        unused["annotations.use"] = "this pipeline learns from no boxes or masks"
    if settings.evaluation.test_share:
        unused["evaluation.folds"] = "evaluation.test_share is above 0"
    if estimator.pooling == PER_PATCH:
        unused["network.pooling"] = f"{kind} scores each patch"
        if settings.view.region != "breast":
            unused["classifier.calcifications"] = "the cluster finder needs view.region=breast"
    return unused


def reject_unused_settings(reasons: Mapping[str, str]) -> None:
    """Raise InputError for the first key of `reasons`, if any."""
    for key, reason in reasons.items():
        raise InputError(f"{key} has no effect here, because {reason}. Remove the setting.")
