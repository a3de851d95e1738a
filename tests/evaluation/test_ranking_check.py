import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

from mammo_tf import InputError
from mammo_tf.cohort.cases import Labels
from mammo_tf.evaluation.ranking_check import require_ranking_above_chance
from mammo_tf.labels.classes import Classes


def make_sample(class_sizes, separation, relabelling=None):
    """Return labels and probabilities. `relabelling` maps each true class to the class in the sheet."""
    class_count = len(class_sizes)
    targets = np.repeat(np.arange(class_count), class_sizes)
    logits = np.random.default_rng(1).normal(separation * np.eye(class_count)[targets])
    stated = np.array(relabelling or range(class_count))[targets]
    classes = Classes(tuple("abcd"[:class_count]), ordered=True)
    labels = Labels.from_complete_exams(classes, stated, np.arange(len(targets)), np.full(len(targets), "L"))
    return labels, softmax(logits, axis=1)


@pytest.mark.parametrize(
    ("class_sizes", "separation"),
    [((10, 10), 1.5), ((200, 100), 0.3), ((50, 0), 0), ((50, 2), 1), ((20, 20, 20), 1), ((20, 0, 20), 1)],
)
def test_informative_or_single_class_sample_passes(class_sizes, separation):
    require_ranking_above_chance(*make_sample(class_sizes, separation))


@pytest.mark.parametrize(
    ("class_sizes", "relabelling"),
    [((10, 10), (1, 0)), ((4, 30), (1, 0)), ((20, 20, 20), (2, 1, 0)), ((30, 30, 30, 30), (1, 0, 2, 3))],
)
def test_swapped_classes_are_rejected(class_sizes, relabelling):
    with pytest.raises(InputError, match="reversed"):
        require_ranking_above_chance(*make_sample(class_sizes, 3, relabelling))


def test_auc_above_half_by_chance_is_rejected():
    labels, probabilities = make_sample((30, 30), 0)
    auc = roc_auc_score(labels.targets, probabilities[:, 1])
    assert 0.5 < auc < 0.6
    with pytest.raises(InputError, match=f"no better than chance: the AUC is {auc:.3f}"):
        require_ranking_above_chance(labels, probabilities)
