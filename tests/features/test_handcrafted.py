import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage import draw, feature

from features.pyradiomics_reference import REFERENCE_PATH, make_grey_levels
from mammo_tf.features import matrices, texture
from mammo_tf.features.handcrafted import MORPHOLOGICAL_COUNT, extract_handcrafted_features, get_feature_names
from mammo_tf.features.morphological import compute_morphological_features, find_spots
from mammo_tf.phantoms.calcifications import draw_cluster
from mammo_tf.phantoms.noise import sample_power_law_noise
from support import ROOT

BOX = np.array([0, 0, 128, 128])


def test_there_are_200_and_352_and_the_docs_define_each():
    names = get_feature_names()
    assert len(names) == 552
    assert [name.startswith(("spots_", "dilated_")) for name in names] == [
        n < MORPHOLOGICAL_COUNT for n in range(552)
    ]
    terms = set(re.findall(r"`([\w.]+)`", (ROOT / "docs/features.md").read_text()))

    def is_documented(name):
        parts = name.split("_")
        return name in terms or any(
            "_".join(parts[:n]) in terms and is_documented("_".join(parts[n:])) for n in range(1, len(parts))
        )

    assert [name for name in names if not is_documented(name)] == []


@pytest.mark.parametrize(
    "region", [np.s_[:0], np.s_[5, 5], np.s_[5], np.s_[:]], ids=["empty", "pixel", "line", "flat"]
)
def test_degenerate_regions_give_finite_features(region):
    view = np.zeros((128, 128), np.uint16)
    view[region] = 900
    assert np.isfinite(list(extract_handcrafted_features(view, BOX, 0.2).values())).all()
    assert np.isfinite(list(compute_morphological_features(view > 0, 0.2).values())).all()


def test_no_feature_is_constant_or_a_copy_of_another():
    def make_view(seed):
        random = np.random.default_rng(seed)
        spots, _ = draw_cluster((128, 128), np.array([64, 64]), 0.15, random, count=4 + 3 * seed)
        spots[draw.circle_perimeter(20, 20, 4 + 3 * seed, shape=spots.shape)] = seed % 2
        spots[draw.circle_perimeter(64, 64, 52)] = seed % 3 == 2
        spots[*random.integers(128, size=(2, seed))] = 6
        image = sample_power_law_noise((128, 128), 2.2 + seed / 10, random) + 12 * spots
        return (1 + (image - image.min()) / np.ptp(image) * 65534).astype(np.uint16)

    table = np.array(
        [list(extract_handcrafted_features(make_view(seed), BOX, 0.4).values()) for seed in range(10)]
    )
    names = np.array(get_feature_names())
    assert list(names[table.std(axis=0) == 0]) == []
    duplicate_pairs = np.argwhere(np.triu(np.abs(np.corrcoef(table.T)) > 1 - 1e-12, 1))
    assert names[duplicate_pairs].tolist() == []


@pytest.mark.parametrize("spacing", [0.05, 0.1, 0.2])
def test_planted_spots_are_counted_and_measured_in_millimetres(spacing):
    side = round(20 / spacing)
    image = np.random.default_rng(0).normal(0.3, 0.01, (side, side))
    for y, x in [(5, 5), (5, 8), (9, 5), (15, 15)]:
        image[draw.disk((y / spacing, x / spacing), 0.45 / spacing)] += 0.3
    features = compute_morphological_features(find_spots(image, np.ones(image.shape, bool), spacing), spacing)
    assert [features[f"{scale}_count"] for scale in ("spots", "dilated_0.5mm", "dilated_2mm")] == [4, 4, 2]
    assert features["spots_area_mean"] == pytest.approx(np.pi * 0.45**2, rel=0.35)
    assert features["spots_nearest_mean"] == pytest.approx((3 + 3 + 4 + np.hypot(10, 6)) / 4, rel=0.01)


@given(st.integers(0, 99), st.sampled_from([1, 2, 4]))
def test_co_occurrence_matches_scikit_image(seed, step):
    grey = np.random.default_rng(seed).integers(0, 8, (20, 30)).cumsum(axis=1).astype(np.uint8) // 7 % 8
    matrix = feature.graycomatrix(grey, [step], [0], 8, symmetric=True, normed=True)
    actual = matrices.compute_glcm_features(grey + 1, step)[0]
    names = {
        "contrast": "contrast",
        "correlation": "correlation",
        "idm": "homogeneity",
        "joint_energy": "ASM",
    }
    for name, skimage_name in names.items():
        assert actual[name] == pytest.approx(feature.graycoprops(matrix, skimage_name).item())


def translate_feature_name(pyradiomics_name):
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", pyradiomics_name).lower()
    for old, new in [
        ("gray_level", "grey"),
        ("normalized", "normalised"),
        ("short_run|small_area", "small"),
        ("long_run|large_area", "large"),
        ("run_length|size_zone", "size"),
        ("(run|zone)_variance", "size_variance"),
        ("(run|zone)_", ""),
        (r"(\d+)percentile", r"p\1"),
    ]:
        name = re.sub(old, new, name)
    return name


@pytest.mark.parametrize(
    ("family", "actual", "common_count"),
    [
        ("first_order", texture.compute_first_order(make_grey_levels()[make_grey_levels() > 0]), 13),
        (
            "co_occurrence",
            matrices.reduce_directions(np.mean, matrices.compute_glcm_features(make_grey_levels(), 1)),
            16,
        ),
        ("run_length", matrices.compute_run_features(make_grey_levels()), 16),
        ("size_zone", matrices.compute_zone_features(make_grey_levels()), 16),
    ],
    ids=["first_order", "co_occurrence", "run_length", "size_zone"],
)
def test_standard_features_match_pyradiomics(family, actual, common_count):
    expected = {
        translate_feature_name(name): value
        for name, value in json.loads(REFERENCE_PATH.read_text())[family].items()
    }
    common = actual.keys() & expected.keys()
    assert len(common) == common_count
    assert {name: actual[name] for name in common} == pytest.approx({name: expected[name] for name in common})
