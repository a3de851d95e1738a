"""The free-response ROC curve (FROC): lesion sensitivity against false findings per image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mammo_tf.arrays import Floats
from mammo_tf.evaluation.intervals import compute_bootstrap_interval
from mammo_tf.evaluation.metrics import draw_bootstrap_weights

FALSE_FINDING_RATES = (0.25, 0.5, 1, 2)


@dataclass(frozen=True)
class MarkedImage:
    """One image's findings, by descending score, and its annotated lesions. Boxes are [count, 4]."""

    patient: int
    lesions: NDArray[Any]
    boxes: NDArray[Any]
    scores: NDArray[Any]

    @property
    def hits(self) -> NDArray[np.bool_]:
        """[findings, lesions]: whether the finding's centre lies in the lesion's box."""
        centres = (self.boxes[:, None, :2] + self.boxes[:, None, 2:]) / 2
        return np.asarray(((self.lesions[:, :2] <= centres) & (centres <= self.lesions[:, 2:])).all(-1))


class _FrocCurve:
    """The FROC curve under image weights. A second finding in one lesion is neither true nor false."""

    def __init__(self, images: Sequence[MarkedImage]) -> None:
        events = []
        for index, image in enumerate(images):
            hits = image.hits
            events += [(image.scores[hit].max(), index, True) for hit in hits.T if hit.any()]
            events += [(score, index, False) for score in image.scores[~hits.any(1)]]
        scores, image_indices, is_hit = np.array(events, np.float64).reshape(-1, 3).T
        self._image_indices, self._is_hit = image_indices.astype(np.intp), is_hit
        self._ranks = np.unique(-scores, return_inverse=True)[1]
        self._lesion_counts = np.array([len(image.lesions) for image in images])
        self._first_hits = np.array([image.hits[:1].any() for image in images])

    def compute_points(self, weights: Floats) -> tuple[Floats, Floats]:
        """Return false findings per image and sensitivity: for no findings, then at each descending score."""
        false_counts, hit_counts = (
            np.cumsum(np.bincount(self._ranks + 1, weights[self._image_indices] * kind, minlength=1))
            for kind in (1 - self._is_hit, self._is_hit)
        )
        return false_counts / weights.sum(), hit_counts / (weights @ self._lesion_counts)

    def compute_metrics(self, weights: Floats) -> list[float]:
        """Return the first finding's hit rate, and the sensitivity at each of FALSE_FINDING_RATES."""
        with np.errstate(invalid="ignore"):
            rates, sensitivities = self.compute_points(weights)
            first_hit_rate = weights @ self._first_hits / (weights @ (self._lesion_counts > 0))
        indices = np.searchsorted(rates, FALSE_FINDING_RATES, "right") - 1
        return [float(first_hit_rate), *sensitivities[indices]]


def summarise_froc(
    images: Sequence[MarkedImage], thresholds: float | Floats, *, resamples: int, seed: int
) -> dict[str, Any]:
    """Compute the `froc` entry of metrics.json. At least one of `images` must have a lesion.

    `thresholds` is the minimum score of a displayed finding: a scalar, or one value per image.
    """
    curve, patients = _FrocCurve(images), np.array([image.patient for image in images])
    draws = np.array([*map(curve.compute_metrics, draw_bootstrap_weights(patients, resamples, seed))])
    patient_count = len({image.patient for image in images if len(image.lesions)})
    first_hit_rate, *estimates = (
        compute_bootstrap_interval(value, resampled, patient_count)
        for value, resampled in zip(curve.compute_metrics(np.ones(len(images))), draws.T, strict=True)
    )
    rates, sensitivities = curve.compute_points(np.ones(len(images)))
    shown_images = []
    for image, threshold in zip(images, np.broadcast_to(thresholds, len(images)), strict=True):
        is_shown = image.scores >= threshold
        shown_images.append(replace(image, boxes=image.boxes[is_shown], scores=image.scores[is_shown]))
    shown_points = _FrocCurve(shown_images).compute_points(np.ones(len(images)))
    shown_rate, shown_sensitivity = (float(values[-1]) for values in shown_points)
    corners = np.flatnonzero(np.diff(sensitivities, prepend=-1) > 0)
    return {
        "images": len(images),
        "annotated_images": sum(len(image.lesions) > 0 for image in images),
        "lesions": sum(len(image.lesions) for image in images),
        "first_finding_hit_rate": first_hit_rate,
        "sensitivity_at": dict(zip(map(str, FALSE_FINDING_RATES), estimates, strict=True)),
        "shown": {"false_findings_per_image": shown_rate, "sensitivity": shown_sensitivity},
        "false_findings_per_image": [*rates[corners].tolist(), float(rates[-1])],
        "sensitivity": [*sensitivities[corners].tolist(), float(sensitivities[-1])],
    }
