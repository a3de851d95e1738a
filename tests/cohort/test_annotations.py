import imagecodecs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.transform import downscale_local_mean

from mammo_tf import ImageError
from mammo_tf.cohort.annotations import Annotations, compute_patch_mask
from mammo_tf.cohort.cases import Labels
from mammo_tf.cohort.splits import sample_patients
from mammo_tf.labels.classes import Classes
from mammo_tf.reading.geometry import InputGeometry

SIZE, REGION, GRID = (60, 50), (10, 4, 40, 52), (8, 5)


def project_annotations(boxes, masks, **flips):
    return compute_patch_mask(
        GRID, (Annotations(boxes, masks, SIZE), InputGeometry(np.array(REGION), **flips))
    )


def write_mask(directory, pixels):
    (directory / "mask.png").write_bytes(imagecodecs.png_encode(np.asarray(pixels, np.uint8)))
    return [directory / "mask.png"]


@given(st.integers(0, 40), st.integers(0, 30), st.integers(1, 20), st.sampled_from([1, 255]))
def test_a_box_and_its_mask_at_any_scale_cover_the_same_cells(tmp_path_factory, top, left, side, white):
    mask = np.zeros(SIZE)
    mask[top : top + side, left : left + side] = 1
    expected = downscale_local_mean(mask[4:52, 10:40], 6)
    box_mask = project_annotations([(left, top, left + side, top + side)], [])
    upscaled_paths = write_mask(tmp_path_factory.mktemp("mask"), np.kron(mask, np.full((2, 2), white)))
    np.testing.assert_allclose(
        [box_mask, project_annotations([], upscaled_paths)],
        [expected] * 2,
        atol=1e-5,
    )
    np.testing.assert_allclose(
        project_annotations([], upscaled_paths, mirrored=True), expected[:, ::-1], atol=1e-5
    )
    np.testing.assert_allclose(
        project_annotations([], upscaled_paths, upside_down=True), expected[::-1], atol=1e-5
    )


def test_an_empty_mask_marks_nothing_and_what_is_no_mask_is_rejected(tmp_path):
    assert not project_annotations([], write_mask(tmp_path, np.zeros(SIZE))).any()
    for pixels, message in [
        (np.eye(30, 60), "expected the ratio"),
        (1 - np.eye(*SIZE, 3), "bright lesion on black"),
    ]:
        with pytest.raises(ImageError, match=message):
            project_annotations([], write_mask(tmp_path, pixels))
    with pytest.raises(ImageError, match="outside the image"):
        project_annotations([(70, 0, 80, 9)], [])


def test_a_sample_of_a_large_cohort_keeps_rare_patients_and_splits_none():
    patients = np.arange(50_000) // 4
    targets = ((patients % 25 == 0) & (np.arange(50_000) % 4 < 2)).astype(np.intp)
    labels = Labels.from_complete_exams(
        Classes(("a", "b"), ordered=True), targets, patients, np.full(50_000, "")
    )
    rows = sample_patients(labels, 6000, 0)
    assert (len(rows), targets[rows].sum(), set(np.bincount(patients[rows]))) == (6000, 1000, {0, 4})
    assert len(sample_patients(labels[:900], 6000, 0)) == 900
