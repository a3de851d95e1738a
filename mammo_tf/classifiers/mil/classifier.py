"""The fitted multiple-instance classifier."""

import functools
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray
from typing_extensions import override

from mammo_tf.classifiers.classifier import Classifier, Outputs
from mammo_tf.classifiers.findings import decode_findings
from mammo_tf.classifiers.mil.fine_tuned_network import FINE_TUNED_PART, FineTunedNetwork
from mammo_tf.classifiers.mil.head_training import build_heads
from mammo_tf.classifiers.mil.heads import MilHeads
from mammo_tf.classifiers.mil.sources import SourceModel, summarise_patches
from mammo_tf.classifiers.mil.stacking import Stacker
from mammo_tf.framework import tf
from mammo_tf.models.embedder import Embedding
from mammo_tf.training.initial_weights import Weights
from mammo_tf.transforms.model_input import ModelInput, to_network_input

HEADS_PART = "heads"


@dataclass(frozen=True, eq=False)
class MilClassifier(Classifier):
    """Computes probabilities, a heat map and findings from the patches of a whole breast."""

    head_weights: tuple[NDArray[Any], ...]
    source_model: SourceModel
    stacker: Stacker
    fine_tuned_network: FineTunedNetwork | None = None
    final_stacker: Stacker | None = None
    """Combines the logits of the `ensemble` with those of the `fine_tuned` network."""

    @functools.cached_property
    def _heads(self) -> MilHeads:
        with tf.init_scope():
            heads = build_heads(self.embedder, len(self.source_model.class_weights))
            heads.set_weights(self.head_weights)
        return heads

    @override
    def classify(self, inputs: ModelInput, embedding: Embedding) -> Outputs:
        summary, patches = summarise_patches(self._heads, embedding, inputs.calcifications)
        logits = self.stacker(self.source_model(summary, range(self._heads.member_count)))
        if self.fine_tuned_network and self.final_stacker:
            fine_tuned_logits = self.fine_tuned_network.compute_logits(to_network_input(inputs.pixels))
            logits = self.final_stacker({"ensemble": logits, "fine_tuned": fine_tuned_logits})
        finding_logits = self.source_model.lesion_scale(patches.mass, patches.calcifications)
        findings = decode_findings(finding_logits, patches.radii, inputs)
        return {"probabilities": tf.nn.softmax(logits)} | findings

    @override
    def get_trained_weights(self) -> Weights:
        fine_tuned = {FINE_TUNED_PART: self.fine_tuned_network.weights} if self.fine_tuned_network else {}
        return {HEADS_PART: self.head_weights, **fine_tuned}
