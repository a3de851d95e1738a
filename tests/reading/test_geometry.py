import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mammo_tf.framework import tf
from mammo_tf.reading.geometry import InputGeometry

REGION = np.array([10.0, 4, 40, 52])


@given(st.integers(10, 30), st.integers(4, 40), st.integers(1, 10), st.booleans(), st.booleans())
def test_a_box_follows_its_pixels_into_the_input_and_back(left, top, side, mirrored, upside_down):
    geometry, boxes = (
        InputGeometry(REGION, mirrored, upside_down),
        np.array([[left, top, left + side, top + side]]),
    )
    original = np.zeros((60, 50))
    original[top : top + side, left : left + side] = 1
    rows, columns = np.nonzero(geometry.flip_grid(original[4:52, 10:40]))
    expected = np.array([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]) / [30, 48, 30, 48]
    np.testing.assert_allclose(geometry.to_input_boxes(boxes), expected, atol=1e-9)
    np.testing.assert_allclose(geometry.to_original_boxes(expected), boxes)


def test_a_batch_of_tensors_mirrors_only_its_flagged_images():
    geometry = InputGeometry(tf.constant([REGION] * 2), tf.constant([False, True]), ops=tf)
    boxes = geometry.to_original_boxes(tf.constant([[[0, 0, 0.1, 0.5]]] * 2, tf.float64))
    np.testing.assert_allclose(boxes, [[[10, 4, 13, 28]], [[37, 4, 40, 28]]])
    assert geometry.flip_grid(tf.constant([[[1, 2]]] * 2)).numpy().tolist() == [[[1, 2]], [[2, 1]]]
