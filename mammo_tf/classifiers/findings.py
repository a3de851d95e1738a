"""Findings: ranked, scored boxes at the peaks of each lesion kind's logit map."""

from collections.abc import Mapping

from mammo_tf.evaluation.levels import DEFAULT_THRESHOLD
from mammo_tf.framework import tf
from mammo_tf.transforms.model_input import ModelInput

KINDS = ("mass", "calcification")
MAX_FINDINGS = 8
MASKED_LOGIT = -30.0
"""Logit of a patch that cannot contain a finding."""
DEFAULT_RADIUS = 1.5
"""Box radius in patches, for a map without size estimates."""
_MIN_LOGIT = -10.0
_MAX_IOU = 0.1
DEFAULT_FINDING_THRESHOLD = 0.5


def decode_findings(logits: tf.Tensor, radii: tf.Tensor, inputs: ModelInput) -> dict[str, tf.Tensor]:
    """Return the heat map and the zero-padded findings of a batch, in original image coordinates.

    Args:
        logits: [N, rows, columns, kinds], the logit of a finding in each patch.
        radii: [N, rows, columns, kinds, 2], the finding's half width and half height, in patches.
        inputs: The model inputs from which the maps were computed.
    """
    logits = tf.clip_by_value(tf.cast(logits, tf.float32), MASKED_LOGIT, -MASKED_LOGIT)
    batch_size, (rows, columns) = tf.shape(logits)[0], logits.shape[1:3]
    x, y = (axis[..., None] for axis in tf.meshgrid(tf.range(0.5, columns), tf.range(0.5, rows)))
    # The centroid of a peak's 3×3 neighbourhood locates the box with sub-patch precision.
    mass, *moments = (tf.nn.avg_pool2d(tf.exp(logits) * coords, 3, 1, "SAME") for coords in (1.0, x, y))
    centres = tf.stack(moments, -1) / mass[..., None]
    corners = tf.concat([centres - radii, centres + radii], -1) / ([columns, rows] * 2)
    peaks = tf.where(logits == tf.nn.max_pool2d(logits, 3, 1, "SAME"), logits, MASKED_LOGIT)
    boxes, box_logits, kinds, box_counts = tf.image.combined_non_max_suppression(
        tf.reshape(corners, [batch_size, -1, len(KINDS), 4]),
        tf.reshape(peaks, [batch_size, -1, len(KINDS)]),
        MAX_FINDINGS,
        MAX_FINDINGS,
        iou_threshold=_MAX_IOU,
        score_threshold=_MIN_LOGIT,
    )
    boxes = tf.cast(tf.round(inputs.geometry.to_original_boxes(boxes)), tf.int32)
    is_valid = tf.sequence_mask(box_counts, MAX_FINDINGS)
    return {
        "heatmap": inputs.geometry.flip_grid(tf.sigmoid(tf.reduce_logsumexp(logits, -1))),
        "finding_boxes": tf.where(is_valid[..., None], boxes, 0),
        "finding_scores": tf.where(is_valid, tf.sigmoid(box_logits), 0.0),
        "finding_kinds": tf.where(is_valid, 1 + tf.cast(kinds, tf.int32), 0),
        "finding_threshold": tf.fill([batch_size], DEFAULT_FINDING_THRESHOLD),
    }


def align_finding_threshold(
    outputs: Mapping[str, tf.Tensor], thresholds: Mapping[str, float], *, ordered: bool
) -> dict[str, tf.Tensor]:
    """Return each image's `finding_threshold`, adjusted so that its marks agree with its prediction.

    An image shows findings if and only if it is suspicious under the threshold of every level. A breast or an
    exam with a mark is then never predicted normal, and ranks above all those without marks.

    Args:
        outputs: A batch's probabilities and findings. Without findings, the result is empty.
        thresholds: The threshold of each level for the most severe class.
        ordered: Whether the classes have an order. If not, none is normal, and the result is empty.
    """
    if not (ordered and "finding_scores" in outputs):
        return {}
    # In float32, as clients receive the probabilities and the thresholds.
    probabilities = tf.cast(outputs["probabilities"], tf.float32)
    if thresholds or probabilities.shape[1] == 2:
        is_severe = probabilities[:, -1] >= max(thresholds.values(), default=DEFAULT_THRESHOLD)
        is_suspicious = is_severe | (tf.argmax(probabilities[:, :-1], 1) > 0)
    else:
        is_suspicious = tf.argmax(probabilities, 1) > 0
    best_score, threshold = outputs["finding_scores"][:, 0], outputs["finding_threshold"]
    lowered = tf.where(best_score > 0, tf.minimum(threshold, best_score), threshold)
    return {"finding_threshold": tf.where(is_suspicious, lowered, tf.maximum(threshold, best_score + 1e-5))}
