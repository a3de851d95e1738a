"""Per-patch logits that need no training: the backbone's outputs combined with the cluster finder."""

import math
from typing import NamedTuple, Self

from mammo_tf.classifiers.findings import DEFAULT_RADIUS, MASKED_LOGIT
from mammo_tf.framework import tf
from mammo_tf.models.embedder import Embedding
from mammo_tf.transforms.clusters import BACKGROUND_LOGIT

MIN_TISSUE_FRACTION = 0.3
_MIN_RADIUS, _MAX_RADIUS = 0.5, 8.0  # in patches
# Calcifications are common and mostly benign, so their logits have a lower weight than mass logits.
_CALCIFICATION_SCALE, _CALCIFICATION_OFFSET = 0.5, 4.0
_FINDER_BIAS = -2.0  # the finder also responds to dust and vessels, so it needs a higher logit


class PatchLogits(NamedTuple):
    """Per-patch logits of a batch, [N, rows, columns]. They are MASKED_LOGIT outside the breast."""

    mass: tf.Tensor
    """The logit of a malignant mass."""
    malignant: tf.Tensor
    """The logit of malignancy, conditional on a mass."""
    calcifications: tf.Tensor
    """The logit of a calcification cluster."""
    radii: tf.Tensor
    """[N, rows, columns, kinds, 2], the `radii` argument of `decode_findings`."""

    @classmethod
    def from_embedding(cls, embedding: Embedding, finder_logits: tf.Tensor) -> Self:
        """Combine a per-patch `embedding` with `finder_logits`, which are empty if the finder is disabled.

        An output that the backbone lacks is neutral: a mass is equally likely in every patch.
        """
        tissue = embedding["tissue"]
        zeros, is_tissue = tf.zeros_like(tissue), tissue >= MIN_TISSUE_FRACTION
        clusters, malignant = zeros + MASKED_LOGIT, embedding.get("malignant", zeros)
        if finder_logits.shape[-1]:
            clusters = tf.where(finder_logits > BACKGROUND_LOGIT, finder_logits, MASKED_LOGIT)
        if "calcifications" in embedding:
            coarse_clusters = tf.where(is_tissue, embedding["calcifications"], MASKED_LOGIT)
            clusters = tf.reduce_logsumexp([clusters + _FINDER_BIAS, coarse_clusters], 0)
        mass = embedding.get("mass", zeros) + tf.math.log_sigmoid(malignant)
        mass = tf.where(is_tissue, mass, MASKED_LOGIT)
        default = zeros + math.log(DEFAULT_RADIUS)
        mass_radii = tf.stack([embedding.get(f"log_radius_{axis}", default) for axis in "xy"], -1)
        mass_radii = tf.clip_by_value(tf.exp(mass_radii), _MIN_RADIUS, _MAX_RADIUS)
        radii = tf.stack([mass_radii, tf.fill(tf.shape(mass_radii), DEFAULT_RADIUS)], -2)
        return cls(mass, malignant, clusters, radii)

    @property
    def logits(self) -> tf.Tensor:
        """[N, rows, columns, kinds]: mass and calcification logits on a common scale."""
        return tf.stack([self.mass, rescale_calcification_logits(self.calcifications)], -1)

    @property
    def score(self) -> tf.Tensor:
        """[N]: the log-sum-exp over patches and kinds."""
        return tf.reduce_logsumexp(self.logits, (1, 2, 3))


def rescale_calcification_logits(cluster_logits: tf.Tensor) -> tf.Tensor:
    """Convert `cluster_logits` to the scale of mass logits."""
    return _CALCIFICATION_SCALE * (cluster_logits - _CALCIFICATION_OFFSET)
