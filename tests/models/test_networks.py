import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale

from mammo_tf import InputError
from mammo_tf.framework import keras, tf
from mammo_tf.models import weights
from mammo_tf.models.linear import fit_regularization_path
from mammo_tf.models.networks import (
    TissuePooling,
    add_test_time_augmentation,
    build_inference_function,
    build_network,
)
from mammo_tf.models.resnet import build_resnet_stages
from mammo_tf.models.timm import FusedNorm, load_timm_weights
from mammo_tf.transforms.contrast import BACKGROUND_VALUE, normalize_contrast
from models.timm_reference import FEATURE_STRIDE, REFERENCE_PATH, make_reference_image


@pytest.mark.parametrize("repository", ["timm/densenet121.tv_in1k", "timm/densenet121.ra_in1k"])
def test_densenet_equals_timm(repository):
    network = build_network(
        "densenet121", make_reference_image().shape, weights.find_weights("densenet121", repository)
    )
    features = build_inference_function(network)(tf.constant(make_reference_image()[None, ..., None]))
    np.testing.assert_allclose(
        features[0, ::FEATURE_STRIDE], json.loads(REFERENCE_PATH.read_text())[repository], atol=1e-4
    )


def test_resnet_equals_timm_on_grey_images():
    images = keras.Input((*make_reference_image().shape, 1))
    network, repository = keras.Model(images, build_resnet_stages(images, 3)[-1]), "timm/resnet18.a1_in1k"
    load_timm_weights(network, weights.find_weights("lesion-network", repository))
    features = np.mean(
        build_inference_function(network)(tf.constant(make_reference_image()[None, ..., None]))[0], (0, 1)
    )
    np.testing.assert_allclose(
        features[::FEATURE_STRIDE], json.loads(REFERENCE_PATH.read_text())[repository], atol=1e-4
    )


def test_the_lesion_network_rejects_other_weights_than_it_started_from(tmp_path):
    tensors = load_file(weights.find_weights("lesion-network", "imagenet"))
    save_file(
        {name: np.asarray(tensor * 2) for name, tensor in tensors.items()}, tmp_path / "other.safetensors"
    )
    with pytest.raises(InputError, match="does not hold lesion-network weights"):
        build_network("lesion-network", (64, 64), tmp_path / "other.safetensors", blocks=[3])


def test_contrast_normalization_ignores_brightness_and_contrast_and_keeps_the_background():
    tissue = np.indices(make_reference_image().shape)[1] < 120
    bright, faint = (
        normalize_contrast((tissue * x)[None, ..., None])[0, ..., 0]
        for x in (make_reference_image() + 0.01, 0.5 + make_reference_image() / 2)
    )
    np.testing.assert_allclose(bright, faint, atol=0.15)
    assert 0.5 < bright[tissue].numpy().std() < 2
    assert set(bright[~tissue].numpy()) == {BACKGROUND_VALUE}


def test_the_fused_norm_trains_as_keras_own_does():
    maps, results = tf.constant(np.random.default_rng(0).normal(2, 3, (4, 30, 30, 5)), tf.float32), []
    for layer in (FusedNorm(momentum=0.9), keras.layers.BatchNormalization(momentum=0.9)):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.relu(layer(maps, training=True)) * maps)
        results.append([*tape.gradient(loss, layer.trainable_variables), *layer.get_weights(), layer(maps)])
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-5)


def test_features_over_eight_orientations_are_invariant_to_rotation_and_mirroring():
    features = add_test_time_augmentation(
        build_inference_function(build_network("densenet121", (64, 64), None, blocks=[1])), 8
    )
    square = make_reference_image()[:64, :64, None]
    original, *variants = features(
        tf.constant(np.stack([square, np.rot90(square), square[::-1], square**2]))
    ).numpy()
    assert [np.allclose(original, variant, atol=1e-5) for variant in variants] == [True, True, False]


@pytest.mark.parametrize("orientations", [1, 2, 4, 8])
def test_feature_maps_are_realigned_before_they_are_averaged(orientations):
    images = np.random.default_rng(0).random((2, 5, 5, 1), np.float32)
    np.testing.assert_allclose(
        add_test_time_augmentation(tf.identity, orientations)(images), images, atol=1e-6
    )


def test_missing_weights_raise_an_error_with_advice(monkeypatch):
    def raise_connection_error(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(weights, "hf_hub_download", raise_connection_error)
    with pytest.raises(InputError, match=r"--set network\.weights=PATH"):
        weights.find_weights("densenet121", "imagenet")
    with pytest.raises(InputError, match="neither a file nor a repository"):
        weights.find_weights("densenet121", "missing/weights.safetensors")


def test_a_file_of_other_content_is_rejected(png):
    with pytest.raises(InputError, match="does not hold densenet121 weights"):
        build_network("densenet121", (64, 64), png, blocks=[1], pooling="average")


def test_pooling_ignores_the_background():
    images = np.zeros((1, 8, 8, 1), np.float32)
    images[:, :, :4] = 0.5
    maps = np.array([[1, 90], [3, 90]], np.float32).reshape(1, 2, 2, 1)
    np.testing.assert_allclose(TissuePooling()(maps, images), [[2, 3]])


@pytest.mark.parametrize("classes", [2, 3])
def test_logistic_regression_matches_scikit_learn(classes):
    random = np.random.default_rng(0)
    targets = np.arange(90) % classes
    features = random.normal(5, 3, (90, 9)) + targets[:, None]
    expected = (
        LogisticRegression(C=2, tol=1e-8).fit(scale(features) / 3, targets).predict_proba(scale(features) / 3)
    )
    with_dead_unit = np.c_[features, np.ones(90)]
    *_, classify = fit_regularization_path(with_dead_unit, targets, [0.1, 2])
    np.testing.assert_allclose(classify(with_dead_unit), expected, atol=2e-3)
