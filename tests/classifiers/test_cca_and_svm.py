import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from sklearn.cross_decomposition import CCA
from sklearn.svm import SVC

from mammo_tf.classifiers.svm.cca import FeatureFilter, compute_canonical_weights, fit_filter
from mammo_tf.classifiers.svm.grid_search import select_svm
from mammo_tf.classifiers.svm.rbf_svm import fit_platt_scaling
from mammo_tf.cohort.splits import Split
from mammo_tf.training.model_selection import Examples
from mammo_tf.workflows.configuration import load_settings


def make_correlated_features(seed, sample_count, deep_count, handcrafted_count):
    """Return features where a tenth of the deep and a third of the handcrafted share a latent variable."""
    random = np.random.default_rng(seed)
    latent, planted = (
        random.normal(size=(sample_count, 1)),
        random.permutation(deep_count)[: deep_count // 10],
    )
    deep, handcrafted = (
        random.normal(size=(sample_count, deep_count)),
        random.normal(size=(sample_count, handcrafted_count)),
    )
    deep[:, planted] += latent * random.choice([-1, 1], len(planted))
    handcrafted[:, ::3] += latent
    return deep * random.uniform(0.1, 10, deep_count), handcrafted, set(planted)


@given(st.integers(0, 99))
def test_cca_agrees_with_scikit_learn_where_it_is_well_posed(seed):
    deep, handcrafted, _ = make_correlated_features(seed, 400, 20, 6)
    expected = CCA(1, tol=1e-14, max_iter=5000).fit(deep, handcrafted).x_weights_[:, 0]
    assert abs(compute_canonical_weights(deep, handcrafted, 1e-9) @ expected) == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize("sizes", [(100, 100), (4000, 200)])
def test_planted_features_are_recovered_from_fewer_samples_than_features(sizes):
    deep, handcrafted, planted = make_correlated_features(0, 100, *sizes)
    weights = compute_canonical_weights(
        deep, handcrafted, load_settings("calcification", {}).classifier.cca_ridge
    )
    selected = fit_filter(weights, 0.1).kept
    assert len(selected) == len(planted)
    assert len(planted & set(selected)) >= 0.95 * len(planted)


def test_the_filter_is_a_keras_layer():
    layer = FeatureFilter.from_config(fit_filter(np.array([0.1, -0.9, 0.0, 0.5]), 0.5).get_config())
    np.testing.assert_array_equal(layer(np.array([[10.0, 11, 12, 13]])), [[11, 13]])


@pytest.mark.parametrize("classes", [2, 3])
def test_the_tensorflow_svm_matches_scikit_learn(classes):
    random = np.random.default_rng(0)
    targets = np.minimum(np.arange(150) % 4, classes - 1)
    features = (random.normal(50, 2, (150, 30)) + targets[:, None]).astype(np.float32)
    folds = [Split.from_test_mask(np.arange(150) % 3 == fold) for fold in range(3)]
    svm, _ = select_svm(Examples(features[None], features, targets, folds))
    test_features = random.normal(51, 2, (40, 30)).astype(np.float32)
    reference_svm = SVC(C=svm.cost, gamma=svm.gamma, class_weight="balanced")
    standardize = svm.scaler.apply
    class_indices = [1] if classes == 2 else range(classes)
    margins = np.stack(
        [
            reference_svm.fit(standardize(features), targets == k).decision_function(
                standardize(test_features)
            )
            for k in class_indices
        ],
        1,
    )
    np.testing.assert_allclose(svm.compute_margins(test_features), margins, atol=1e-5)
    expected = special.softmax(margins @ svm.calibration.kernel + svm.calibration.bias, axis=1)
    np.testing.assert_allclose(svm(test_features), expected, atol=1e-5)


def test_calibration_finds_the_true_odds_and_never_reverses_them():
    random = np.random.default_rng(0)
    margins = random.normal(size=(20_000, 1))
    true_probabilities = special.expit(2 * margins[:, 0] - 1)
    targets = (random.random(20_000) < true_probabilities).astype(int)
    np.testing.assert_allclose(
        fit_platt_scaling(margins, targets)(margins)[:, 1], true_probabilities, atol=0.02
    )
    assert fit_platt_scaling(-margins, targets).kernel[0, 1] > 0
