import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage import measure, morphology, transform

from mammo_tf.framework import tf
from mammo_tf.transforms import morphology as m
from mammo_tf.transforms.augment import augment_image, rotate_image

masks = st.builds(
    lambda seed, rows, columns, density: np.random.default_rng(seed).random((rows, columns)) < density,
    st.integers(0, 999),
    st.integers(3, 60),
    st.integers(3, 60),
    st.sampled_from([0, 0.05, 0.5, 0.6, 0.95, 1]),
)
IMAGE = ndimage.gaussian_filter(np.random.default_rng(0).random((40, 30, 1)), 2).astype(np.float32)


@given(masks, st.integers(1, 9))
def test_dilation_and_erosion_match_scikit_image(mask, radius):
    disk = morphology.disk(radius)
    np.testing.assert_array_equal(m.dilate(tf.constant(mask), radius), ndimage.binary_dilation(mask, disk))
    expected = ndimage.binary_erosion(mask, disk, border_value=1)
    np.testing.assert_array_equal(m.erode(tf.constant(mask), radius), expected)


@given(masks)
def test_regions_match_scikit_image(mask):
    regions, expected_labels = m.Regions(tf.constant(mask)), measure.label(mask, connectivity=1)
    marked = np.random.default_rng(0).random(mask.shape) < 0.6
    counts, expected = (
        regions.count(marked).numpy(),
        np.bincount(expected_labels[mask & marked], minlength=mask.size),
    )
    assert sorted(counts[counts > 0]) == sorted(expected[expected > 0])
    np.testing.assert_array_equal(regions.select(counts % 2 == 1), expected[expected_labels] % 2 == 1)
    assert (
        m.keep_largest_region(tf.constant(mask)).numpy().sum()
        == np.bincount(expected_labels[mask], minlength=1).max()
    )


@given(st.integers(1, 90), st.integers(1, 90))
def test_interpolation_matches_scikit_image(rows, columns):
    expected = transform.resize(IMAGE[..., 0], (rows, columns), mode="edge", anti_aliasing=False)
    np.testing.assert_allclose(m.resize(IMAGE[..., 0], (rows, columns)), expected, atol=1e-6)


@given(masks)
def test_hole_filling_matches_scipy(mask):
    np.testing.assert_array_equal(m.fill_holes(tf.constant(mask)), ndimage.binary_fill_holes(mask))


def test_quantiles_match_numpy():
    fractions = [0, 0.3, 0.999, 1.0]
    np.testing.assert_array_equal(
        m.get_quantiles(IMAGE, fractions), np.quantile(IMAGE, fractions, method="lower")
    )


@given(st.floats(-180, 180, width=32))
def test_rotation_matches_scikit_image(degrees):
    expected = transform.rotate(IMAGE, degrees, order=1, clip=False)
    np.testing.assert_allclose(rotate_image(tf.constant(IMAGE), tf.constant(degrees)), expected, atol=1e-4)


def test_copies_are_seeded_and_the_first_is_untouched():
    def make_copy(index, seed=1, jitter=10.0):
        return augment_image(
            tf.constant(IMAGE), index, [seed, 0], angles=(0,), jitter=jitter, flips=True
        ).numpy()

    np.testing.assert_array_equal(make_copy(0), IMAGE)
    np.testing.assert_allclose(make_copy(1, jitter=0.0), IMAGE[:, ::-1], atol=1e-6)
    np.testing.assert_allclose(make_copy(2, jitter=0.0), IMAGE[::-1], atol=1e-6)
    np.testing.assert_array_equal(make_copy(1), make_copy(1))
    assert not np.allclose(make_copy(1), make_copy(1, seed=2))
