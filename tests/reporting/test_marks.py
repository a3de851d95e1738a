import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mammo_tf.reading.geometry import StorageGeometry
from mammo_tf.reporting.hanging import DisplayView, lay_out_exam, render_view
from mammo_tf.reporting.marks import Mark, lay_out_marks
from mammo_tf.reporting.overlay import render_overlay

TISSUE = np.random.default_rng(0).integers(10_000, 50_000, (600, 450), dtype=np.uint16)
BOXES = st.builds(
    lambda x, y, width, height: (x, y, x + width, y + height),
    st.integers(2, 380),
    st.integers(2, 530),
    st.integers(8, 60),
    st.integers(8, 60),
)
MARKS = st.builds(Mark, st.sampled_from(["mass", "calcification"]), BOXES, st.floats(0.5, 1))


@given(st.lists(MARKS, min_size=1, max_size=4))
def test_each_finding_is_outlined_and_labelled_and_none_is_drawn_over(marks):
    baseline, marked = (np.asarray(render_overlay(TISSUE, marks=subset)) for subset in ([], marks))
    outlines = lay_out_marks(marks, (450, 600))
    assert (baseline != marked).any()
    assert sorted(label for outline in outlines for label in outline.labels) == sorted(
        mark.label for mark in marks
    )
    for _, (x0, y0, x1, y1), _ in marks:
        assert (baseline[y0:y1, x0:x1] == marked[y0:y1, x0:x1]).all()
        assert any(a <= x0 and b <= y0 and c >= x1 and d >= y1 for (a, b, c, d), *_ in outlines)


def test_a_heat_map_lies_over_its_box_keeps_the_detail_and_has_a_legend():
    heatmap = np.zeros((4, 4), np.float32)
    heatmap[0, 3] = 1
    tissue = TISSUE.copy()
    tissue[:100, :200] = 0
    baseline, tinted = (
        render_overlay(tissue, **options)
        for options in ({}, {"region": (40, 200, 200, 520), "heatmap": heatmap})
    )
    colour = np.asarray(tinted, int) @ [1, 0, -1]
    assert colour[220:260, 170:190].min() > 60
    assert not colour[100:200].any()
    assert colour[:100, :200].max() > 100
    before, after = (
        np.asarray(image.convert("L"), float)[200:280, 160:200].ravel() for image in (baseline, tinted)
    )
    assert np.corrcoef(before, after)[0, 1] > 0.98
    bright = render_overlay(
        np.tile(np.arange(0, 2**16, 64, dtype=np.uint16), (400, 1)),
        region=(0, 0, 1024, 400),
        heatmap=heatmap * 0 + 1,
    )
    assert np.ptp(np.asarray(bright.convert("L"))[200, 850:]) > 15  # of the 43 levels that a white mass spans


@pytest.mark.parametrize("stored", [np.s_[:], np.s_[:, ::-1], np.s_[::-1], np.s_[::-1, ::-1]])
@pytest.mark.parametrize("side", "LR")
def test_a_view_is_hung_the_same_way_however_it_was_stored(stored, side):
    y, x = np.indices((600, 450))
    tissue = np.where(np.hypot(x / 300, (y - 300) / 280) < 1, 20_000, 0).astype(np.uint16)
    tissue[150:190, 60:100] = 60_000
    rows, columns = np.nonzero(tissue[stored] == 60_000)
    mark = Mark("mass", (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1), 0.9)
    geometry = StorageGeometry(tissue.shape, upside_down=rows[0] > 300)
    mark = mark._replace(box=geometry.normalize_boxes(mark.box))
    hung = render_view(geometry.normalize_pixels(tissue[stored]), [mark], laterality=side, spacing_mm=None)
    grey = np.asarray(Image.open(io.BytesIO(hung.webp)).convert("L"))
    lesion = np.argwhere(grey > 200).mean(0)[::-1]
    assert lesion == pytest.approx([120 if side == "L" else hung.size[0] - 120, 255], abs=2)
    assert np.reshape(hung.outlines[0].box, (2, 2)).mean(0) == pytest.approx(lesion, abs=2)
    enlarged = np.asarray(Image.open(io.BytesIO(hung.enlargements[0].webp)).convert("L"))
    assert np.argwhere(enlarged > 200).mean(0) == pytest.approx([len(enlarged) / 2] * 2, abs=2)


def test_views_hang_back_to_back_at_one_scale():
    def make_view(side, name, spacing_mm=0.4):
        return DisplayView(
            side,
            name,
            side + name,
            render_view(TISSUE, [], laterality=side, spacing_mm=spacing_mm),
        )

    tiles = lay_out_exam(
        [
            make_view("L", "MLO"),
            make_view("L", "XCCL"),
            make_view("L", "CC", 0.2),
            make_view("R", "MLO"),
            make_view("R", "CC"),
        ]
    ).tiles
    assert [tile.view.caption for tile in tiles] == ["RCC", "LCC", "RMLO", "LMLO", "", "LXCCL"]
    assert [right.box[2] for right in tiles[::2]] == [left.box[0] for left in tiles[1::2]]
    assert [tile.box[3] - tile.box[1] for tile in tiles[:2]] == [900, 450]
