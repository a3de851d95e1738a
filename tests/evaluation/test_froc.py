import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mammo_tf.cohort.annotations import Annotations, read_lesion_boxes
from mammo_tf.evaluation.froc import MarkedImage, summarise_froc
from support import write_image


def make_random_boxes(random, count):
    corners = random.integers(0, 10, (count, 2))
    return np.c_[corners, corners + random.integers(1, 8, (count, 2))]


def compute_operating_point(images, threshold):
    false_positives = true_positives = 0
    for image in images:
        centres = [((b[0] + b[2]) / 2, (b[1] + b[3]) / 2) for b in image.boxes[image.scores >= threshold]]
        inside = [[x0 <= x <= x1 and y0 <= y <= y1 for x0, y0, x1, y1 in image.lesions] for x, y in centres]
        false_positives += sum(not any(row) for row in inside)
        true_positives += sum(map(any, zip(*inside, strict=True)))
    return false_positives / len(images), true_positives / sum(len(image.lesions) for image in images)


@given(st.integers(0, 10_000))
def test_the_curve_equals_counting_at_every_threshold(seed):
    random, images = np.random.default_rng(seed), []
    for n in range(8):
        count = random.integers(5)
        scores = -np.sort(-random.integers(1, 10, count) / 10)  # with ties
        images.append(
            MarkedImage(n // 2, make_random_boxes(random, n % 3), make_random_boxes(random, count), scores)
        )
    froc = summarise_froc(images, 0.5, resamples=20, seed=0)
    points = [compute_operating_point(images, threshold / 10) for threshold in range(1, 11)]
    assert tuple(froc["shown"].values()) == pytest.approx(compute_operating_point(images, 0.5))
    for rate, result in froc["sensitivity_at"].items():
        assert result["value"] == pytest.approx(
            max(s for false_positives, s in points if false_positives <= float(rate))
        )
    assert set(zip(froc["false_findings_per_image"], froc["sensitivity"], strict=True)) <= set(points)


def test_each_region_of_a_mask_is_a_lesion_in_the_images_pixels(tmp_path):
    mask = np.zeros((40, 32), np.uint16)
    mask[2:6, 4:10] = mask[20:30, 12:16] = 255
    boxes = read_lesion_boxes(Annotations([(1, 2, 3, 4)], [write_image(tmp_path / "mask", mask)], (80, 64)))
    assert boxes.tolist() == [[1, 2, 3, 4], [8, 4, 20, 12], [24, 40, 32, 60]]
