"""The metadata and display signatures, and their emulation for exports that lack them."""

import copy
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

from mammo_tf import Predictor
from mammo_tf.inference.scorer import Scorer, Task, apply_display_mask
from mammo_tf.phantoms.breast import crop_tissue, make_phantom
from mammo_tf.reading.mammogram import Mammogram
from mammo_tf.serving import protocol
from mammo_tf.serving.display import compute_display_outputs
from mammo_tf.transforms.content import extract_breast
from support import draw_paper_form

PHANTOM = make_phantom(5, mass=True, rows=600)
PIXELS = PHANTOM.pixels - PHANTOM.pixels.min()


@pytest.fixture
def earlier_scorer(builtin):
    """A scorer for the built-in model with only the signatures of commit a0a7b6d."""
    model = copy.copy(builtin.model)
    model.signatures = {name: model.signatures[name] for name in ("raw", protocol.HEATMAP_SIGNATURE)}
    return Scorer(model)


def test_metadata_is_read_without_scoring_an_image(server, monkeypatch):
    signatures, run_model = [], server.model.run
    monkeypatch.setattr(server.model, "run", lambda *call: signatures.append(call[0]) or run_model(*call))
    model = Predictor(server=server.address).scorer.describe_model()
    assert signatures == ["metadata"]
    assert (model.name, model.classes, model.ordered) == ("mammo", ("normal", "abnormal"), True)
    assert (model.has_findings, model.has_region, model.calibration_note) == (True, False, "")


def test_metadata_has_a_row_for_each_request_of_a_server_batch(builtin):
    outputs = builtin.model.run("metadata", {"batch": np.zeros(3, np.float32)})
    assert {len(values) for values in outputs.values()} == {3}


def test_an_earlier_export_has_the_same_description_and_rendering(builtin, earlier_scorer):
    assert earlier_scorer.describe_model() == builtin.scorer.describe_model()
    tasks = [Task(Path("inverted"), with_view_image=True, in_memory_image=PIXELS.max() - PIXELS)]
    (actual,), (expected,) = (scorer.predict_tasks(tasks) for scorer in (earlier_scorer, builtin.scorer))
    assert actual.view_image == expected.view_image is not None


def test_only_the_display_signature_returns_the_mask(builtin):
    signatures = builtin.model.signatures
    assert [name for name in signatures if "display_mask" in signatures[name].outputs] == ["display_raw"]


def mask_for_display(mammogram):
    outputs = compute_display_outputs(mammogram.normalize_pixels())
    return apply_display_mask(mammogram, {name: value.numpy()[None] for name, value in outputs.items()})


@pytest.mark.parametrize(
    "mammogram",
    [
        Mammogram(PIXELS),
        Mammogram(PIXELS.max() - PIXELS),
        Mammogram(np.pad(PIXELS, ((30, 10), (25, 40)), constant_values=4095)),
        Mammogram(np.pad(PIXELS, ((60, 0), (0, 0)))[::-1], upside_down=True),
    ],
    ids=["upright", "inverted", "framed", "upside down"],
)
def test_the_display_mask_equals_marker_removal_up_to_its_outline(mammogram):
    expected = mammogram.geometry.flip(extract_breast(mammogram.normalize_pixels()))
    actual, is_tissue = mask_for_display(mammogram), expected > 0
    is_outline = ndimage.binary_dilation(is_tissue, iterations=3) ^ ndimage.binary_erosion(
        is_tissue, iterations=3
    )
    np.testing.assert_array_equal(actual[~is_outline], expected[~is_outline])


def test_the_display_mask_covers_the_breast_in_pixels_that_are_not_square():
    mammogram = Mammogram(np.repeat(PIXELS, 2, 1), pixel_aspect=2.0)
    interior = ndimage.binary_erosion(np.repeat(PHANTOM.breast, 2, 1), iterations=8)
    np.testing.assert_array_equal(mask_for_display(mammogram)[interior], mammogram.pixels[interior])


def test_a_crop_is_displayed_unchanged_and_a_form_not_at_all():
    crop = crop_tissue(make_phantom(0, mass=True, cluster=True, rows=720, height_mm=144))
    np.testing.assert_array_equal(mask_for_display(Mammogram(crop)), crop)
    assert not mask_for_display(Mammogram(draw_paper_form())).any()
