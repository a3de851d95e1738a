"""Predictions are invariant to borders, orientation, pixel aspect ratio and metal objects."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from mammo_tf.framework import tf
from mammo_tf.phantoms.breast import make_phantom
from mammo_tf.reading.mammogram import Mammogram
from mammo_tf.transforms.borders import find_content_box
from mammo_tf.transforms.metal import find_metal
from support import find_phantom_mass, write_image, write_rows

PHANTOM = make_phantom(3, mass=True, rows=640, height_mm=200)
REFERENCE = Mammogram(PHANTOM.pixels, spacing_mm=200 / 640)
WHITE = 4095
find_box = tf.function(find_content_box, [tf.TensorSpec([None, None], tf.uint16)], autograph=False)
WIDTHS = st.tuples(st.integers(0, 40), st.integers(0, 40))


@pytest.fixture(scope="module")
def predict(builtin):
    return lambda **changes: next(builtin.predict(replace(REFERENCE, **changes)))


@given(st.lists(st.tuples(WIDTHS, WIDTHS, st.sampled_from([0, 900, WHITE])), max_size=3))
def test_any_nested_borders_leave_the_same_content(layers):
    pixels, offset = PHANTOM.pixels[::4, ::4], np.zeros(2, int)
    expected = find_box(pixels).numpy()
    for rows, columns, value in layers:
        pixels, offset = (
            np.pad(pixels, [rows, columns], constant_values=value),
            np.add(offset, [columns[0], rows[0]]),
        )
    assert find_box(pixels).numpy().tolist() == (expected + np.tile(offset, 2)).tolist()


def test_a_noisy_frame_is_removed():
    framed = np.pad(PHANTOM.pixels, 10, constant_values=WHITE)
    noise = np.random.default_rng(0).integers(200, size=framed.shape, dtype=np.uint16)
    box = find_box(np.where(framed == WHITE, framed - noise, framed))
    assert box.numpy() == pytest.approx([10, 10, framed.shape[1] - 10, len(framed) - 10], abs=2)


@pytest.mark.parametrize("spacing_mm", [REFERENCE.spacing_mm, None])
@pytest.mark.parametrize(("width", "value"), [(3, WHITE), (300, 0)])
def test_a_frame_moves_the_boxes_and_changes_no_score(predict, spacing_mm, width, value):
    expected = predict(spacing_mm=spacing_mm)
    actual = predict(pixels=np.pad(PHANTOM.pixels, width, constant_values=value), spacing_mm=spacing_mm)
    assert actual.probabilities == pytest.approx(expected.probabilities, abs=1e-6)
    assert actual.findings[0].box == pytest.approx(np.add(expected.findings[0].box, width), abs=1)


def test_an_upside_down_image_gets_the_upright_prediction_in_its_own_coordinates(predict):
    expected, actual = predict(), predict(pixels=PHANTOM.pixels[::-1], upside_down=True)
    x0, y0, x1, y1 = expected.findings[0].box
    assert (actual.probabilities, actual.findings[0].box) == (
        expected.probabilities,
        (x0, 640 - y1, x1, 640 - y0),
    )
    np.testing.assert_array_equal(actual.heatmap, expected.heatmap[::-1])


def test_non_square_pixels_get_the_square_prediction_in_their_own_coordinates(predict):
    expected, actual = predict(), predict(pixels=PHANTOM.pixels.repeat(2, 0), pixel_aspect=0.5)
    assert actual.probabilities == pytest.approx(expected.probabilities, abs=0.05)
    assert actual.findings[0].box == pytest.approx(np.multiply(expected.findings[0].box, [1, 2, 1, 2]), abs=6)


@pytest.mark.parametrize("spacing_mm", [0.01, 1.0])
def test_an_impossible_spacing_is_replaced_with_a_warning(predict, spacing_mm):
    expected, actual = predict(spacing_mm=None), predict(spacing_mm=spacing_mm)
    assert actual.probabilities == expected.probabilities
    assert ["impossible breast" in prediction.warning for prediction in (expected, actual)] == [False, True]


def test_a_pacemaker_is_named_and_keeps_the_mass(predict):
    expected = predict()
    (_, mass_top, _, _), canvas = expected.findings[0].box, Image.new("1", PHANTOM.pixels.shape[::-1])
    top = 150 if mass_top > 300 else 380
    ImageDraw.Draw(canvas).rounded_rectangle([25, top, 125, top + 110], 40, 1)
    actual = predict(pixels=np.where(canvas, np.uint16(WHITE), PHANTOM.pixels))
    assert actual.probabilities == pytest.approx(expected.probabilities, abs=0.05)
    assert actual.findings[0].box == pytest.approx(expected.findings[0].box, abs=6)
    assert ["metal" in prediction.warning for prediction in (expected, actual)] == [False, True]


@pytest.mark.parametrize(
    ("profile", "is_metal"),
    [
        (lambda distance: distance < 18, True),
        (lambda distance: 1.5 * np.clip(1 - (distance / 22) ** 2, 0, 1), False),
        (lambda distance: abs(distance - 16) < 1.5, False),
    ],
    ids=["disc", "saturated mass", "ring marker"],
)
def test_only_a_solid_object_with_a_step_edge_is_metal(profile, is_metal):
    distance = np.hypot(*np.indices((256, 200)) - 100)
    thumbnail = np.minimum(0.3 + profile(distance), 1) * (distance < 95)
    assert find_metal(np.float32(thumbnail))[100, 100] == is_metal


@pytest.mark.slow
def test_training_on_upside_down_images_equals_training_on_upright_ones(train, tmp_path):
    regions = []
    for step, orientation in ((1, ["A", "F"]), (-1, ["A", "H"])):
        directory, rows, boxes = tmp_path / orientation[1], [], []
        for index in range(14):
            pixels = make_phantom(index, mass=index % 2 == 1, rows=256).pixels[::step]
            write_image(directory / f"{index}.dcm", pixels, PatientOrientation=orientation)
            split = "train" if index < 10 else "test"
            rows.append(
                {"image": f"{index}.dcm", "patient_id": index + 1, "label": index % 2, "split": split}
            )
            y, x = find_phantom_mass(index, rows=256)
            y = y if step == 1 else 255 - y
            box = {"x0": x.min(), "y0": y.min(), "x1": x.max() + 1, "y1": y.max() + 1}
            boxes += [{"image": f"{index}.dcm"} | box] * (index % 2)
        write_rows(directory / "labels.csv", rows)
        run = train(directory, lesions=write_rows(directory / "boxes.csv", boxes), graph=False, force=True)
        regions.append(dict(np.load(run.folder / "regions.npz")))
    upright, flipped = regions
    assert flipped["probabilities"] == pytest.approx(upright["probabilities"], abs=1e-3)
    assert flipped["heatmap"] == pytest.approx(upright["heatmap"][:, ::-1], abs=1e-3)
    assert flipped["finding_boxes"][:, 0, [3, 1]] == pytest.approx(
        256 - upright["finding_boxes"][:, 0, [1, 3]], abs=1
    )
