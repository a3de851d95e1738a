"""The built-in classifier: the lesion network and the cluster finder, not fitted to any cohort."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from typing_extensions import override

from mammo_tf.classifiers.classifier import Classifier, Outputs
from mammo_tf.classifiers.findings import decode_findings
from mammo_tf.classifiers.patch_logits import PatchLogits
from mammo_tf.config.settings import Preprocessing, ViewSettings
from mammo_tf.evaluation.levels import DEFAULT_THRESHOLD, LEVELS
from mammo_tf.framework import tf
from mammo_tf.models.backbones import BACKBONES, LESION_NETWORK, PER_PATCH
from mammo_tf.models.embedder import Architecture, Embedder, Embedding
from mammo_tf.models.weights import find_weights
from mammo_tf.transforms.model_input import ModelInput

CALIBRATION_FILE = Path(__file__).with_suffix(".toml")
BACKBONE = BACKBONES[LESION_NETWORK]
_VIEW = ViewSettings.model_validate({"region": "breast", "size": BACKBONE.input_size})
PREPROCESSING = Preprocessing(_VIEW, finder_grid=BACKBONE.get_patch_grid(_VIEW.size))
_ORIENTATION_COUNT = 2


def build_lesion_embedder(weights: str = "imagenet") -> Embedder:
    """Build the built-in model's embedder. `weights` is a value of `network.weights`."""
    architecture = Architecture(LESION_NETWORK, _VIEW.size, (len(BACKBONE.strides),), PER_PATCH)
    network = architecture.build(find_weights(LESION_NETWORK, weights))
    return Embedder.from_network(network, architecture, _ORIENTATION_COUNT)


@dataclass(frozen=True, eq=False)
class BuiltinClassifier(Classifier):
    """Maps the log-sum-exp of an image's patch logits to a probability with a logistic function."""

    slope: float
    intercept: float

    @classmethod
    def load_pretrained(cls, weights: str = "imagenet") -> Self:
        """Load the classifier with the calibration in CALIBRATION_FILE, which pretraining writes."""
        calibration = tomllib.loads(CALIBRATION_FILE.read_text("utf-8"))
        return cls(build_lesion_embedder(weights), dict.fromkeys(LEVELS, DEFAULT_THRESHOLD), **calibration)

    @override
    def classify(self, inputs: ModelInput, embedding: Embedding) -> Outputs:
        patch_logits = PatchLogits.from_embedding(embedding, inputs.calcifications)
        # The score sums over patches, so compensate for the fraction that metal occludes.
        score = patch_logits.score - tf.math.log1p(-inputs.content.hidden_fraction)
        image_logit, logits = self.slope * score + self.intercept, self.slope * patch_logits.logits
        # The top finding gets the image's logit, so an image is suspicious if and only if it shows one.
        logits += image_logit[:, None, None, None] - tf.reduce_max(logits, (1, 2, 3), keepdims=True)
        probability = tf.sigmoid(image_logit)
        probabilities = tf.stack([1 - probability, probability], 1)
        return {"probabilities": probabilities} | decode_findings(logits, patch_logits.radii, inputs)
