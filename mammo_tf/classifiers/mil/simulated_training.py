"""Head training on a backbone without lesion outputs, helped by simulated masses and matched filters."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import override

from mammo_tf.classifiers.mil.head_training import HeadTrainer
from mammo_tf.classifiers.mil.heads import UNKNOWN
from mammo_tf.classifiers.mil.targets import TrainingTargets
from mammo_tf.cohort.cases import Indices
from mammo_tf.data.feature_cache import Features, Sample

_SIMULATED_IMAGE_COUNT = 64
_SUFFICIENT_ANNOTATION_COUNT = 30  # from this many annotated images on, simulated masses lower the AUC
_SHRINKAGE = 1.5


class SimulatingHeadTrainer(HeadTrainer):
    """Learns the appearance of lesions from annotations or, where those are few, from simulated masses."""

    @override
    def build_targets(self, rows: Indices) -> TrainingTargets:
        targets, dataset = super().build_targets(rows), self.dataset
        can_simulate = dataset.labels.classes.ordered and dataset.settings.view.region != "crop"
        if not can_simulate or len(targets.patch_masks) >= _SUFFICIENT_ANNOTATION_COUNT:
            return targets
        # Selected by content, so that the folds share most of them.
        host_rows = sorted(rows[targets.classes == 0].tolist(), key=dataset.get_seed)[:_SIMULATED_IMAGE_COUNT]
        samples = [*targets.samples, *(Sample(row, simulated=True) for row in host_rows)]
        unknown = np.full(len(host_rows), UNKNOWN)
        classes, has_lesion = np.r_[targets.classes, unknown], np.r_[targets.has_lesion, unknown]
        return replace(targets, samples=samples, classes=classes, has_lesion=has_lesion)

    @override
    def fit_filters(self, targets: TrainingTargets, member_mask: Features, tissue: Features) -> NDArray[Any]:
        """Each image counts once, whatever the size of its lesion. A member without any gets zeros."""
        mean, counts = tissue.mean(axis=0), np.zeros(member_mask.shape[1])
        sums = np.zeros((len(counts), len(mean)))
        for sample, is_visible in zip(targets.samples, member_mask, strict=True):
            if sample.simulated or sample in targets.patch_masks:
                example = self.load_example(targets, sample)
                mask = example["mask"] * example["tissue"]
                if (core := mask > mask.max() / 2).any():
                    sums += np.outer(is_visible, np.average(example["features"][core], 0, mask[core]) - mean)
                    counts += is_visible
        return compute_matched_filters(tissue, mean + sums / np.maximum(counts, 1)[:, None])


def compute_matched_filters(tissue: NDArray[Any], lesions: NDArray[Any]) -> NDArray[Any]:
    """Return Fisher's discriminant of each of `lesions` against `tissue`: [channels and an offset, members].

    Its response is in standard deviations of tissue. It needs far fewer lesions than a head does.
    """
    mean, std = tissue.mean(axis=0), tissue.std(axis=0) + 1e-3
    scaled = (tissue - mean) / std
    correlation = (scaled.T @ scaled / len(scaled)).astype(np.float64)
    filters = np.linalg.solve(correlation + _SHRINKAGE * np.eye(len(mean)), ((lesions - mean) / std).T)
    filters /= (np.sqrt(np.sum(correlation @ filters * filters, axis=0)) + 1e-9) * std[:, None]
    return np.vstack([filters, -mean @ filters])
