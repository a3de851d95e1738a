import numpy as np

from mammo_tf.cohort.cases import Labels
from mammo_tf.evaluation.comparison import compare_classifiers
from mammo_tf.evaluation.metrics import HeldOutFold
from mammo_tf.labels.classes import Classes


def test_in_small_folds_the_interval_of_a_difference_rarely_finds_one_in_noise():
    labels = Labels.from_complete_exams(
        Classes(("a", "b"), ordered=True), np.arange(6) % 2, np.arange(6), np.full(6, "")
    )
    random, false_positive_count = np.random.default_rng(0), 0
    for seed in range(60):
        results = {
            name: [HeldOutFold(labels, random.dirichlet([1, 1], 6), {}) for _ in range(5)] for name in "xy"
        }
        row = compare_classifiers(results, "x", resamples=150, seed=seed)["y"]
        false_positive_count += not row["difference_low"] <= 0 <= row["difference_high"]
    assert false_positive_count <= 5
