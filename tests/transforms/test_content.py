import numpy as np
import pydicom.examples
import pytest
import skimage.data
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from mammo_tf import ImageError, read_mammogram
from mammo_tf.framework import keras, tf
from mammo_tf.phantoms.breast import make_phantom
from mammo_tf.transforms import content_network
from mammo_tf.transforms.content import ACCEPTED, VERDICTS, check_image, extract_breast
from support import REAL_DATA, add_implant, draw_paper_form, needs_real_data, read_csv

BREAST = make_phantom(3, rows=400).pixels


@given(st.integers(0, 99), st.sampled_from("LR"), st.sampled_from([4095, 65535]), st.booleans())
def test_an_inverted_mammogram_is_corrected(seed, side, white, mass):
    pixels = make_phantom(seed, laterality=side, mass=mass, rows=256).pixels
    upright, inverted = check_image(pixels), check_image(white - pixels)
    assert [(*map(int, result.content[:3]),) for result in (upright, inverted)] == [
        (ACCEPTED, 0, 0),
        (ACCEPTED, 1, 0),
    ]
    np.testing.assert_array_equal(inverted.pixels, pixels - pixels.min())


def draw_chest():
    y, x = np.indices((300, 300)) / 300
    lungs = sum(np.hypot((x - middle) / 0.15, (y - 0.45) / 0.33) < 1 for middle in (0.3, 0.7))
    return 200 * (abs(x - 0.5) < 0.45) - lungs * (100 + 30 * np.sin(60 * y))


@pytest.mark.parametrize(
    ("pixels", "cause"),
    [
        (skimage.data.camera(), "not look like a mammogram"),
        (skimage.data.coins(), "not look like a mammogram"),
        (skimage.data.shepp_logan_phantom() * 255, "not look like a mammogram"),
        (np.random.default_rng(0).integers(256, size=(300, 200)), "not look like a mammogram"),
        (skimage.data.moon(), "not look like a mammogram|crop"),
        (pydicom.examples.overlay.pixel_array, "not look like a mammogram|turned"),
        (draw_chest(), "not look like a mammogram"),
        (np.hstack([BREAST[:, ::-1], BREAST]), "of one breast"),
        (draw_paper_form(), "document"),
        (BREAST[150:250, 20:120], "--crops"),
        (np.rot90(BREAST), "turned"),
        (np.minimum(BREAST, 1200), "saturated"),
        (np.vstack([BREAST[:200], np.full_like(BREAST[200:], 2048)]), "lower part"),
        (np.vstack([BREAST[:200], 0 * BREAST[200:]]), "lower part"),
    ],
)
def test_what_is_not_a_whole_mammogram_is_rejected_with_its_cause(pixels, cause):
    with pytest.raises(ImageError, match=cause):
        extract_breast(pixels.astype(np.uint16))


def test_an_implant_is_accepted_and_named():
    content = check_image(add_implant(BREAST)).content
    assert (content.verdict, content.implant) == (ACCEPTED, True)


def add_pacemaker(pixels):
    """Add a rounded rectangle of 35 by 45 mm across the skin line of `BREAST`."""
    canvas = Image.new("1", pixels.shape[::-1])
    ImageDraw.Draw(canvas).rounded_rectangle([90, 50, 150, 128], 22, 1)
    return np.where(np.asarray(canvas), np.uint16(4095), pixels)


def add_noisy_frame(pixels):
    framed = np.random.default_rng(0).integers(3700, 4096, np.add(pixels.shape, 24), np.uint16)
    framed[12:-12, 12:-12] = pixels
    return framed


def draw_half_ellipse(noise_level):
    y, x = np.indices((400, 300)) / 400
    noise = np.random.default_rng(0).normal(0, noise_level, x.shape)
    return np.uint16((np.hypot(x / 0.55, (y - 0.5) / 0.42) < 1) * (2000 + noise))


@pytest.mark.parametrize("is_inverted", [False, True])
@pytest.mark.parametrize(
    "pixels",
    [
        pytest.param(add_pacemaker(BREAST), id="pacemaker"),
        pytest.param(add_noisy_frame(BREAST), id="noisy frame"),
        pytest.param(BREAST[::-1], id="upside down"),
        pytest.param(BREAST[50:350, :170], id="cropped to the breast"),
        pytest.param(draw_half_ellipse(40), id="smooth half ellipse"),
        pytest.param(draw_half_ellipse(300), id="noisy half ellipse"),
    ],
)
def test_unusual_mammograms_are_accepted_with_their_polarity_and_no_implant(pixels, is_inverted):
    content = check_image(4095 - pixels if is_inverted else pixels).content
    assert (content.verdict, content.inverted, content.implant) == (ACCEPTED, is_inverted, False)


def test_keras_ops_give_the_logits_of_tensorflow_ops():
    weights, side = content_network.load_weights(), content_network.SIDE

    def convolve(x, name, channels, kernel_size, stride):
        kernel = weights[f"{name}.kernel"]
        assert kernel.shape == (kernel_size, kernel_size, x.shape[-1], channels)
        return keras.ops.conv(x, kernel, stride, "same") + weights[f"{name}.bias"]

    thumbnail = np.float32(BREAST[100 : 100 + side, :side])
    batch = np.stack([thumbnail, thumbnail[:, ::-1], -thumbnail, -thumbnail[:, ::-1]])[..., None]
    features = content_network.compute_features(keras.ops.convert_to_tensor(batch), keras.ops)
    expected = np.mean(content_network.compute_logits(features, convolve, keras.ops), 0)[:-2]
    np.testing.assert_allclose(
        content_network.predict_logits(tf.constant(thumbnail)).kinds, expected, atol=0.01
    )


@pytest.mark.parametrize(("log_odds", "expected"), [(5.0, "mammogram"), (9.0, "subtracted")])
def test_only_a_certain_subtracted_image_is_rejected(monkeypatch, log_odds, expected):
    kinds = [{"mammogram": 0.0, "subtracted": log_odds}.get(kind, -5.0) for kind in content_network.KINDS]
    logits = content_network.Logits(tf.constant(kinds), tf.constant(-5.0), tf.constant(-5.0))
    monkeypatch.setattr(content_network, "predict_logits", lambda _: logits)
    assert VERDICTS[check_image.python_function(tf.constant(BREAST)).content.verdict] == expected


@needs_real_data
def test_real_screening_images_are_accepted_and_end_with_a_dark_background():
    rows = read_csv(REAL_DATA / "rsna-screening/labels.csv")[::15]
    results = [
        check_image(read_mammogram(REAL_DATA / "rsna-screening" / row["image"]).pixels) for row in rows
    ]
    assert {int(result.content.verdict) for result in results} == {ACCEPTED}
    assert 8 < sum(bool(result.content.inverted) for result in results) < 25
    assert min(np.mean(result.pixels.numpy() < 5000) for result in results) > 0.15
