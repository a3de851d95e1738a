"""The registry of backbones. Never imports TensorFlow: a backbone's module loads when it is built."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from mammo_tf.errors import InputError

PER_PATCH = "per-patch"
"""Pooling mode that keeps one feature vector per patch of the input."""
LESION_OUTPUTS = ("mass", "malignant", "calcifications", "log_radius_x", "log_radius_y")
"""The logits of a mass's centre, of its malignancy and of a cluster, and the mass's log radii in patches."""


@dataclass(frozen=True)
class Backbone:
    """An architecture and its pretrained weights. docs/architecture.md lists the functions of `module`."""

    module: str
    repository: str
    """ImageNet weights on huggingface.co: OWNER/NAME@REVISION, or a name pinned in `models.weights`."""
    weights_file: str
    strides: tuple[int, ...] = ()
    """Stride of each block's feature map. Empty for a network that outputs only a feature vector."""
    patch_stride: int | None = None
    """Stride to which the maps are resampled for per-patch classifiers, if not the last of `strides`."""
    input_size: tuple[int, int] | None = None
    """The default of `view.size`. Pretrained weights of a network without feature maps require it."""
    output_names: tuple[str, ...] = ()
    """Names of the channels that end the last block's map. Those of LESION_OUTPUTS guide the findings."""
    pretraining_patients: Path | None = None
    """The patients that the weights were trained on, as `cohort.pretraining.write_patients` stores them."""
    max_training_images: int = 6000
    """The default of `classifier.most_images`, which bounds the disk space of the feature maps."""
    seconds_per_megapixel: float = 0.4
    """Time of a forward pass on two cores, for the estimate that `train` prints."""
    size_mb: int = 30
    feature_bytes_per_pixel: float = 8
    """Size of a cached feature map, for the same estimate."""
    title: str = ""
    """Display name in the report's methods section."""
    pretraining: str = "weights pretrained on ImageNet"

    @property
    def implementation(self) -> ModuleType:
        """The imported `module`."""
        return importlib.import_module(self.module)

    def get_patch_grid(self, size: Sequence[int]) -> tuple[int, int]:
        """Return the rows and columns of patches in an input of `size`."""
        stride = self.patch_stride or self.strides[-1]
        return size[0] // stride, size[1] // stride

    def split_outputs(self, feature_map: Any) -> dict[str, Any]:
        """Return the channels of the last block's `feature_map` that `output_names` lists, by name."""
        start = -len(self.output_names)
        return {name: feature_map[..., index] for index, name in enumerate(self.output_names, start)}


AUTO_BACKBONE = "auto"
LESION_NETWORK = "lesion-network"
IMAGENET_BACKBONE = "densenet121"
"""Backbone for inputs that the lesion network does not suit, such as lesion crops."""
BACKBONES = {
    LESION_NETWORK: Backbone(
        "mammo_tf.models.lesion_network",
        "timm/resnet18.a1_in1k",
        "model.safetensors",
        strides=(4, 8, 16),
        input_size=(512, 320),
        output_names=LESION_OUTPUTS,
        pretraining_patients=Path(__file__).with_name("lesion_network_patients.safetensors"),
        max_training_images=60_000,
        seconds_per_megapixel=0.2,
        size_mb=12,
        feature_bytes_per_pixel=1.5,
        title="the first three stages of ResNet18",
        pretraining="weights pretrained on ImageNet and then on the lesions of CBIS-DDSM and CDD-CESM",
    ),
    IMAGENET_BACKBONE: Backbone(
        "mammo_tf.models.densenet",
        "timm/densenet121.ra_in1k",
        "model.safetensors",
        strides=(4, 8, 16, 32),
        patch_stride=16,
        title="DenseNet121",
    ),
    "alexnet": Backbone(
        "mammo_tf.models.alexnet",
        "onnxmodelzoo/bvlcalexnet-12",
        "bvlcalexnet-12.onnx",
        input_size=(224, 224),
        seconds_per_megapixel=0.2,
        size_mb=230,
        title="AlexNet",
    ),
}


def get_backbone(name: str) -> Backbone:
    """Return the backbone registered as `name`, or raise an InputError that lists the valid names."""
    if name not in BACKBONES:
        raise InputError(
            f"The setting network.backbone cannot be {name!r}: it is one of {', '.join(BACKBONES)}."
        )
    return BACKBONES[name]
