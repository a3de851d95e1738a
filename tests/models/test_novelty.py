import numpy as np
import pytest
from sklearn.covariance import EmpiricalCovariance

from mammo_tf.models.novelty import NoveltyDetector


def test_the_distance_is_scikit_learns_and_one_new_patient_in_a_hundred_exceeds_the_limit():
    random = np.random.default_rng(0)
    mixing = random.normal(size=(8, 8)) + 3 * np.eye(8)
    training, test_features = (random.normal(size=(count, 8)) @ mixing for count in (500, 20_000))
    # A patient's two views are identical, so the distance of a new patient needs leave-one-patient-out.
    detector = NoveltyDetector.fit(np.repeat(training, 2, 0), np.arange(1000) // 2)
    expected = EmpiricalCovariance().fit(training).mahalanobis(test_features)
    offsets = test_features - detector.mean
    np.testing.assert_allclose(np.sum(offsets @ detector.precision * offsets, 1), expected, rtol=1e-2)
    assert np.mean(expected > detector.limit) == pytest.approx(0.01, abs=0.008)
