"""The built-in model's logistic function, fitted to the validation patients."""

import functools

import numpy as np
from pretraining.images import SIZE
from pretraining.patches import PATCH_SIDE
from scipy.special import logsumexp
from sklearn.linear_model import LogisticRegression

from mammo_tf.classifiers.builtin import PREPROCESSING, build_lesion_embedder
from mammo_tf.classifiers.patch_logits import PatchLogits
from mammo_tf.data.preprocessing import preprocess
from mammo_tf.framework import tf
from mammo_tf.progress import track_progress
from mammo_tf.reading.reader import read_mammogram
from mammo_tf.transforms.model_input import to_network_input

CENTRES = np.stack(np.meshgrid(*(np.arange(PATCH_SIDE // 2, side, PATCH_SIDE) for side in SIZE[::-1])), -1)


def _compute_patch_logits(embedder, pixels):
    model_input = preprocess(PREPROCESSING, pixels, tf.constant(0.0))
    return PatchLogits.from_embedding(
        embedder(to_network_input(model_input.pixels[None])), model_input.calcifications[None]
    ).logits[0]


def fit_calibration(images):
    """Fit the slope and intercept that separate cancers from normal breasts, with balanced classes.

    No CC BY data set has normal breasts, so `images` with their annotated regions masked are the negatives.
    """
    signature = [tf.TensorSpec([None, None], tf.uint16)]
    compute_logits = tf.function(
        functools.partial(_compute_patch_logits, build_lesion_embedder()), signature, autograph=False
    )
    scores, labels = [], []
    for image in track_progress(images, "Calibrating", len(images)):
        logits = compute_logits(read_mammogram(image.path).pixels).numpy()
        abnormal_mask = image.ignore_mask[CENTRES[..., 1], CENTRES[..., 0]]
        for mass in image.masses:
            abnormal_mask |= np.linalg.norm((CENTRES - mass[:2]) / (mass[2:] + 2 * PATCH_SIDE), axis=-1) < 1
        if image.is_malignant:
            scores, labels = [*scores, logsumexp(logits)], [*labels, True]
        if abnormal_mask.any() and abnormal_mask.mean() < 0.25:
            scores, labels = [*scores, logsumexp(logits[~abnormal_mask])], [*labels, False]
    regression = LogisticRegression(class_weight="balanced").fit(np.c_[scores], labels)
    return {"slope": regression.coef_.item(), "intercept": regression.intercept_.item()}
