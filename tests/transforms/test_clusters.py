import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage import draw, filters, measure

from mammo_tf.framework import tf
from mammo_tf.phantoms.breast import make_phantom
from mammo_tf.transforms import breast, paper_roi
from mammo_tf.transforms.clusters import find_clusters
from mammo_tf.transforms.content import check_image
from mammo_tf.transforms.model_input import make_crop_input, make_lesion_input

INPUT_SIGNATURE = [tf.TensorSpec([None, None], tf.uint16), tf.TensorSpec([])]


@tf.function(input_signature=INPUT_SIGNATURE, autograph=False)
def find_cluster_boxes(pixels, spacing_mm):
    return find_clusters(pixels, breast.find_breast(breast.make_thumbnail(pixels)), spacing_mm, 3)[0]


def make_scaled_phantom(seed, spacing=0.2, **options):
    return make_phantom(seed, rows=round(120 / spacing), height_mm=120, **options)


@pytest.mark.parametrize("spacing", [0.05, 0.07, 0.1, 0.2])
@pytest.mark.parametrize("side", "LR")
def test_a_cluster_is_ranked_first_at_any_spacing(spacing, side):
    phantom = make_scaled_phantom(3, spacing, cluster=True, laterality=side)
    x0, y0, x1, y1 = find_cluster_boxes(phantom.pixels, spacing)[0].numpy()
    assert np.hypot(*(np.array([x0 + x1, y0 + y1]) / 2 - phantom.cluster)) * spacing < 6
    assert 29 < (x1 - x0) * spacing <= 30


def test_a_coarse_calcification_a_vessel_and_dust_are_no_cluster():
    pixels = make_scaled_phantom(4, 0.1).pixels.astype(float)
    artifacts = np.zeros_like(pixels)
    artifacts[draw.disk((500, 200), 15)] = 900
    artifacts[draw.bezier_curve(750, 20, 650, 200, 800, 380, 1)] = 1200
    pixels += ndimage.gaussian_filter(artifacts, 1.5)
    pixels[[350, 420, 610], [100, 310, 330]] += 1200
    assert len(find_cluster_boxes(pixels.astype(np.uint16), 0.1)) == 0


def test_pixels_too_coarse_to_show_calcifications_give_nothing():
    pixels = make_scaled_phantom(3, cluster=True).pixels
    assert (len(find_cluster_boxes(pixels, 0.2)) > 0, len(find_cluster_boxes(pixels, 0.5))) == (True, 0)


def test_a_given_box_replaces_the_finder():
    pixels = tf.constant(make_scaled_phantom(4).pixels)
    assert not make_lesion_input(check_image(pixels), 0.2, (64, 64), use_paper_roi=False).found
    view = make_lesion_input(
        check_image(pixels),
        0.2,
        (64, 64),
        use_paper_roi=False,
        annotated_box=tf.constant([90, 290, 110, 310]),
    )
    assert (bool(view.found), view.box.numpy().tolist()) == (True, [26, 226, 175, 375])


def test_a_crop_keeps_its_proportions():
    view = make_crop_input(tf.constant(make_scaled_phantom(0).pixels[200:260, :120]), 0.0, (64, 64))
    np.testing.assert_array_equal(np.flatnonzero(view.pixels.numpy().all(axis=1)), range(16, 48))
    assert view.spacing_mm == 30 / 120


def compute_scipy_top_hat(grey):
    distance = np.hypot(*(np.indices((9, 9)) - 4))
    ball = 100 * np.sqrt(np.maximum(1 - (distance / 4) ** 2, 0))
    shape = {"footprint": distance <= 4, "structure": ball, "mode": "constant"}
    return grey - ndimage.grey_dilation(ndimage.grey_erosion(grey, cval=1e9, **shape), cval=-1e9, **shape)


@given(st.integers(0, 99))
def test_top_hat_and_otsu_match_scipy_and_scikit_image(seed):
    grey = (255 * np.random.default_rng(seed).random((30, 40)) ** 3).astype(np.float32)
    np.testing.assert_allclose(
        paper_roi.apply_ball_top_hat(tf.constant(grey), 4, 100), compute_scipy_top_hat(grey), atol=1e-3
    )
    assert paper_roi.compute_otsu_threshold(tf.constant(grey.ravel())).numpy() == pytest.approx(
        filters.threshold_otsu(grey), abs=1e-3
    )


def test_the_papers_algorithm_matches_scipy():
    phantom = make_scaled_phantom(3, cluster=True)
    grey = (phantom.pixels / 16).astype(np.float32)
    inner, heights = ndimage.distance_transform_edt(phantom.breast) > 50, compute_scipy_top_hat(grey)
    spots = inner & (heights > filters.threshold_otsu(heights[inner]))
    regions = measure.label(ndimage.distance_transform_edt(~spots) <= 50, connectivity=1)
    expected = regions == np.bincount(regions[regions > 0]).argmax()
    np.testing.assert_array_equal(
        paper_roi.find_paper_region(tf.constant(grey), tf.constant(phantom.breast)), expected
    )
