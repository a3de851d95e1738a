import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression

from mammo_tf.classifiers.mil.heads import MilHeads, PatchScores, compute_mil_loss, compute_prior_logits
from mammo_tf.classifiers.mil.simulated_training import compute_matched_filters
from mammo_tf.classifiers.mil.sources import summarise_patches
from mammo_tf.classifiers.mil.stacking import Stacker
from mammo_tf.framework import tf
from mammo_tf.models.backbones import PER_PATCH
from mammo_tf.models.networks import add_test_time_augmentation, build_inference_function, build_network
from mammo_tf.phantoms.breast import make_phantom
from mammo_tf.phantoms.masses import add_masses


def test_the_loss_is_a_softmax_over_the_patches_and_no_lesion():
    logits = np.array([0.5, -1, 2], np.float32)
    patches = PatchScores(tf.constant(np.tile(logits, (4, 1, 1))), tf.zeros([4, 1, 3, 2]))
    masks = np.array([[0, 1, 0.1], [0, 0, 0], [0, 0, 0], [0, 0, 0]], np.float32)
    losses = compute_mil_loss(patches, masks, tf.fill([4], -1), tf.constant([1, 1, 0, -1]))[:, 0]
    log_probabilities = log_softmax([*logits, 0])
    np.testing.assert_allclose(
        losses,
        [-log_probabilities[1], -np.log1p(-np.exp(log_probabilities[3])), -log_probabilities[3], 0],
        atol=1e-6,
    )


def test_a_member_gets_no_gradient_from_other_folds_and_attends_only_to_tissue():
    heads, maps = MilHeads(2, 2), tf.random.stateless_normal([1, 4, 3, 8], [0, 1])
    tissue = tf.constant([[[1.0, 1, 0]] * 4])
    with tf.GradientTape() as tape:
        patches = heads(maps, compute_prior_logits({"tissue": tissue}), training=True)
        loss = compute_mil_loss(patches, tf.zeros([1, 12]), tf.constant([1]), tf.constant([1]))[0, 0]
    for weight, gradient in zip(
        heads.trainable_variables, tape.gradient(loss, heads.trainable_variables), strict=True
    ):
        own_gradient, other_gradient = np.moveaxis(
            gradient, 1 if weight.name in ("input_kernel", "biases") else 0, 0
        )
        assert (own_gradient.any(), other_gradient.any()) == (True, False)
    assert patches.attention.numpy().reshape(2, 4, 3)[..., 2].max() < 1e-8


def test_a_strong_lesion_does_not_raise_the_scores_of_findings_elsewhere():
    heads, tissue = MilHeads(2, 2, context=False), tf.ones([1, 12, 8])
    features = tf.random.stateless_normal([1, 12, 8, 4], [0, 1])
    heads.build(features.shape)
    baseline_logits = np.full((1, 12, 8), -5, np.float32)
    with_mass = baseline_logits.copy()
    with_mass[0, 2, 2] = 15
    (_, baseline), (summary, patches) = (
        summarise_patches(
            heads, {"features": features, "tissue": tissue, "mass": logits}, tf.zeros([1, 0, 0])
        )
        for logits in (baseline_logits, with_mass)
    )
    np.testing.assert_allclose(patches.mass[0, 5:], baseline.mass[0, 5:], atol=1e-5)
    assert np.max(patches.mass) == pytest.approx(np.mean(summary.peak), abs=1e-5)


def test_the_matched_filter_is_shrunken_discriminant_analysis():
    random = np.random.default_rng(0)
    tissue, shift = random.normal(size=(500, 6)) @ random.normal(size=(6, 6)) + 3, random.normal(size=6)
    filters = compute_matched_filters(tissue, np.stack([tissue.mean(0) + shift, tissue.mean(0)]))
    features = np.concatenate([tissue, tissue + shift]) / tissue.std(0)
    reference = LinearDiscriminantAnalysis("lsqr", 1.5 / 2.5).fit(features, np.arange(1000) // 500)
    expected, responses = reference.decision_function(features[:500]), tissue @ filters[:-1] + filters[-1]
    np.testing.assert_allclose(responses[:, 0], (expected - expected.mean()) / expected.std(), atol=0.01)
    assert not responses[:, 1].any()


def test_maps_of_two_orientations_rotate_with_the_image():
    maps = add_test_time_augmentation(
        build_inference_function(build_network("densenet121", (96, 64), None, blocks=[1], pooling=PER_PATCH)),
        2,
    )
    images = np.random.default_rng(0).random((1, 96, 64, 1), np.float32)
    assert maps(images).shape == (1, 6, 4, 256)
    np.testing.assert_allclose(maps(images[:, ::-1, ::-1]), maps(images)[:, ::-1, ::-1], atol=1e-5)


def test_stacking_matches_scikit_learn_but_inverts_no_score():
    random = np.random.default_rng(0)
    targets = (random.random(5000) < 0.2).astype(int)
    scores = random.normal(size=(5000, 4)) * [1, 5, 1, 0] + targets[:, None] * [1, 3, -1, 0]
    names = ("weak", "wide", "inverted", "constant")
    sources = {name: np.c_[0 * column, column] for name, column in zip(names, scores.T, strict=True)}
    expected = LogisticRegression(C=1e6).fit(scores[:, :2], targets).predict_proba(scores[:, :2])
    stacker = Stacker.fit(sources, targets, np.zeros(2))
    assert (stacker.weights["inverted"], stacker.weights["constant"]) == (0, 0)
    np.testing.assert_allclose(softmax(stacker(sources), 1), expected, atol=0.01)
    reweighted = softmax(Stacker.fit(sources, targets, np.log([10, 1]))(sources), 1)
    np.testing.assert_allclose(reweighted, softmax(np.log(expected * [10, 1]), axis=1), atol=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_planted_masses_brighten_their_marks_and_leave_the_background_black(seed):
    phantom = make_phantom(seed, rows=256)
    view = phantom.pixels * phantom.breast * np.uint16(16)
    pixels, marked = add_masses(view, seed)
    assert 0 < marked.mean() < 0.05
    assert (pixels[marked] > view[marked]).all()
    np.testing.assert_array_equal(pixels > 0, phantom.breast)
    assert not add_masses(0 * view, seed)[1].any()
