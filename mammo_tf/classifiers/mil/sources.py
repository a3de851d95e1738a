"""The stacker's sources: named image-level scores, computed from the heads' patch scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from mammo_tf.classifiers.mil.heads import MilHeads, compute_prior_logits, flatten_patches
from mammo_tf.classifiers.patch_logits import PatchLogits, rescale_calcification_logits
from mammo_tf.framework import tf
from mammo_tf.models.embedder import Embedding
from mammo_tf.models.linear import LinearClassifier

_MIN_STD = 0.1
_SMOOTHING_KERNEL = np.outer([1, 2, 1], [1, 2, 1])[..., None, None].astype(np.float32) / 16


class ImageSummary(NamedTuple):
    """The image-level outputs for N images and M ensemble members."""

    peak: tf.Tensor
    """[N, M]: the highest lesion logit."""
    calcification_peak: tf.Tensor
    """[N]: the highest cluster logit."""
    backbone_scores: dict[str, tf.Tensor]
    """[N] each: the sources that need no training. Empty without a `mass` output."""
    class_logits: tf.Tensor
    """[N, M, classes]"""
    attended_features: tf.Tensor
    """[N, M, channels]: pooled by the backbone's attention, or else by each member's."""
    mean_features: tf.Tensor
    """[N, channels]: the mean over the breast."""

    def select_images(self, indices: NDArray[np.intp]) -> "ImageSummary":
        """Return the summary of the images at `indices`."""
        return ImageSummary(*tf.nest.map_structure(lambda values: values[indices], self))

    def get_regression_features(self, member: int) -> tf.Tensor:
        """Return the input of the regression of `member`."""
        return tf.concat([self.attended_features[:, member], self.mean_features], -1)

    def average_peaks(self, members: Sequence[int]) -> tf.Tensor:
        """Return [N]: the peak, averaged over `members`."""
        return tf.reduce_mean(tf.gather(self.peak, list(members), axis=1), 1)


def _smooth_logits(logits: tf.Tensor, grid: Sequence[int], *, local: bool = False) -> tf.Tensor:
    """Average each patch's logit with its neighbours', because a lesion spans patches and noise does not.

    Logits far below the peak are raised first, so that background does not suppress a lesion at the skin.
    The peak is the image's or, if `local`, the nearest, so that a strong lesion raises no other finding.
    """
    patches = tf.reshape(logits, [-1, *grid, 1])
    peak = tf.nn.max_pool2d(patches, 3, 1, "SAME") if local else tf.reduce_max(patches, (1, 2), keepdims=True)
    padded = tf.pad(tf.maximum(patches, peak - 8), [[0, 0], [1, 1], [1, 1], [0, 0]], "SYMMETRIC")
    return (logits + tf.reshape(tf.nn.conv2d(padded, _SMOOTHING_KERNEL, 1, "VALID"), tf.shape(logits))) / 2


def summarise_patches(
    heads: MilHeads, embedding: Embedding, finder_logits: tf.Tensor
) -> tuple[ImageSummary, PatchLogits]:
    """Apply `heads` to a batch. Return its summary, and its patch logits with the ensemble's as `mass`."""
    maps = tf.cast(embedding["features"], tf.float32)
    pretrained = PatchLogits.from_embedding(embedding, finder_logits)
    scores, grid = heads(maps, compute_prior_logits(embedding)), maps.shape[1:3]
    features = tf.reshape(maps, [tf.shape(maps)[0], -1, maps.shape[-1]])
    tissue = flatten_patches(embedding["tissue"])
    logits = scores.lesion_logits + heads.apply_matched_filters(maps)
    attention = scores.attention
    backbone_scores = {}
    if "mass" in embedding:
        # Unlike a head's attention, the backbone's is no sharper on training images than on new ones.
        attention = tf.nn.softmax(flatten_patches(pretrained.mass))
        malignancy = tf.reduce_sum(attention * flatten_patches(pretrained.malignant), (1, 2))
        backbone_scores = {"backbone_score": pretrained.score, "backbone_malignancy": malignancy}
        attention = tf.tile(attention, [1, heads.member_count, 1])
    summary = ImageSummary(
        tf.reduce_max(_smooth_logits(logits, grid), -1),
        tf.reduce_max(pretrained.calcifications, (1, 2)),
        backbone_scores,
        scores.pool_class_logits(scores.attention),
        attention @ features,
        tf.math.divide_no_nan((tissue @ features)[:, 0], tf.reduce_sum(tissue, -1)),
    )
    lesion_map = tf.reduce_mean(_smooth_logits(logits, grid, local=True), 1)
    return summary, pretrained._replace(mass=tf.reshape(lesion_map, [-1, *grid]))


@dataclass(frozen=True)
class LesionScale:
    """Standardizes lesion logits by the mean and standard deviation of the peaks of lesion-free images."""

    mean: float
    std: float

    @classmethod
    def fit(cls, peaks: NDArray[Any], is_lesion_free: NDArray[np.bool_]) -> Self:
        """Fit to out-of-fold `peaks`. Without lesion-free images, the mean is set below that of all."""
        if is_lesion_free.sum() > 1:
            return cls(float(peaks[is_lesion_free].mean()), float(peaks[is_lesion_free].std() + _MIN_STD))
        return cls(float(peaks.mean() - 2 * peaks.std()), float(peaks.std() + _MIN_STD))

    def __call__(self, lesion_logits: tf.Tensor, cluster_logits: tf.Tensor) -> tf.Tensor:
        """Return [..., kinds]: both kinds of logit on one scale, where a normal image's peak is about -1."""
        lesions, clusters = (tf.cast(logits, tf.float64) for logits in (lesion_logits, cluster_logits))
        standardized = (lesions - self.mean) / self.std
        return tf.stack([2 * standardized, rescale_calcification_logits(clusters)], -1) - 1


@dataclass(frozen=True)
class SourceModel:
    """Computes the stacker's sources from an image summary."""

    regressions: tuple[LinearClassifier, ...]
    """One for each ensemble member."""
    lesion_scale: LesionScale
    class_weights: tuple[float, ...]
    """Per-class weight of the lesion evidence."""

    def __call__(self, summary: ImageSummary, members: Sequence[int]) -> dict[str, tf.Tensor]:
        """Return the logits [N, classes] of each source by name, averaged over `members`."""
        kind_logits = self.lesion_scale(summary.average_peaks(members), summary.calcification_peak)
        evidence = {"lesion_peak": tf.reduce_logsumexp(kind_logits, 1)} | summary.backbone_scores
        weights = tf.constant(self.class_weights, tf.float64)
        head_logits = tf.reduce_mean(tf.gather(summary.class_logits, list(members), axis=1), 1)
        regression_logits = [self.regressions[m].logits(summary.get_regression_features(m)) for m in members]
        return {name: tf.cast(score, tf.float64)[:, None] * weights for name, score in evidence.items()} | {
            "head_classes": tf.cast(head_logits, tf.float64),
            "regression": tf.reduce_mean(regression_logits, 0),
        }
