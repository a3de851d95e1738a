import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from mammo_tf import read_mammogram
from mammo_tf.framework import tf
from mammo_tf.phantoms.breast import make_phantom
from mammo_tf.transforms.content import check_image, extract_breast
from mammo_tf.transforms.model_input import make_breast_input
from support import REAL_DATA, needs_real_data, read_csv

INPUT_SIGNATURE = [tf.TensorSpec([None, None], tf.uint16)]
compute_view = tf.function(
    lambda pixels: make_breast_input(check_image(pixels), (96, 64), cropped=True),
    INPUT_SIGNATURE,
    autograph=False,
)


def compute_breast_mask(pixels):
    return extract_breast(pixels) > 0


@given(
    st.integers(0, 99),
    st.sampled_from("LR"),
    st.sampled_from([0, 0.03, 0.3]),
    st.sampled_from([1 / 16, 1, 16]),
)
def test_the_marker_is_removed_and_the_breast_kept_at_any_depth_and_background(seed, side, background, scale):
    phantom = make_phantom(seed, mass=True, laterality=side, rows=400, background=background)
    mask = compute_breast_mask((phantom.pixels * scale).astype(np.uint16))
    assert not mask[phantom.marker].any()
    assert mask[phantom.breast].mean() > 0.995


def test_a_plate_on_the_skin_is_removed_and_an_equally_white_calcification_kept():
    phantom = make_phantom(1, rows=512)
    pixels, skin = phantom.pixels.copy(), phantom.breast[256].sum()
    plate, calcification = np.s_[230:280, skin - 4 : skin + 46], np.s_[250:262, 100:112]
    pixels[plate] = pixels[calcification] = 4095
    assert not compute_breast_mask(pixels)[plate].any()
    assert compute_breast_mask(pixels)[calcification].all()


def test_the_view_is_the_same_for_either_side_and_any_depth():
    pixels = make_phantom(2, rows=512).pixels
    expected = compute_view(pixels)
    for variant in (pixels[:, ::-1], pixels * 16, pixels + 9000):
        assert np.abs(compute_view(variant).pixels.numpy().astype(int) - expected.pixels.numpy()).mean() < 20
    assert expected.box[0] == 0
    assert compute_view(pixels[:, ::-1]).box[2] == pixels.shape[1]


@needs_real_data
def test_every_marked_mias_lesion_is_kept():
    for lesion in read_csv(REAL_DATA / "mias/lesions.csv"):
        x0, y0, x1, y1 = (int(lesion[key]) for key in ("x0", "y0", "x1", "y1"))
        pixels = read_mammogram(REAL_DATA / "mias" / lesion["image"]).pixels
        box = np.s_[y0:y1, x0:x1]
        assert compute_breast_mask(pixels)[box][pixels[box] > 40 * 257].all(), lesion["image"]


@needs_real_data
@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("mias/images/mdb005.png", np.s_[0:90, 230:330]),
        ("mias/images/mdb006.png", np.s_[0:110, 640:720]),
        ("mias/images/mdb274.png", np.s_[210:255, 585:660]),
        ("samples/dicom/MG1_J2KI", np.s_[200:800, 2200:2900]),
    ],
)
def test_real_labels_are_removed_even_where_they_touch_the_breast(name, label):
    pixels = read_mammogram(REAL_DATA / name).pixels
    bright = pixels[label] > 40000
    assert bright.sum() > 200
    assert not compute_breast_mask(pixels)[label][bright].any()


@needs_real_data
def test_digital_breasts_keep_their_bright_skin_and_lose_their_text():
    for path in (REAL_DATA / "samples/digital-16bit").iterdir():
        pixels = read_mammogram(path).pixels
        regions, _ = ndimage.label(ndimage.binary_opening(pixels[::4, ::4] > 0))
        breast = regions == np.bincount(regions[regions > 0]).argmax()
        mask = compute_breast_mask(pixels)[::4, ::4]
        assert mask[breast].mean() > 0.999
        assert not (mask & ~ndimage.binary_dilation(breast, iterations=20)).any()
