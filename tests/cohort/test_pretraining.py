import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from mammo_tf import InputError, read_mammogram
from mammo_tf.cohort.cases import Case, Cohort
from mammo_tf.cohort.pretraining import find_pretraining_roles, mark_pretraining_cases
from mammo_tf.cohort.splits import build_evaluation_splits
from mammo_tf.labels.classes import Classes
from mammo_tf.models.backbones import BACKBONES, LESION_NETWORK
from mammo_tf.reading.header import Header
from mammo_tf.reading.perceptual_hash import compute_perceptual_hash
from support import REAL_DATA, needs_real_data, read_csv

TRAIN_ID, TEST_ID = "00001", "00016"  # in CBIS-DDSM's official split
PATIENTS_FILE = BACKBONES[LESION_NETWORK].pretraining_patients


def make_cohort(cases, **options):
    return Cohort(list(cases), Classes(("a", "b"), ordered=True), **options)


@pytest.mark.parametrize(
    ("image", "patient", "header", "known"),
    [
        (f"Mass-Training_P_{TRAIN_ID}_LEFT_CC/1/1-1.dcm", "7", "", True),
        ("1.3.6.1/1-1.dcm", "7", f"Mass-Training_P_{TRAIN_ID}_LEFT_CC", True),
        (f"{TRAIN_ID}_left_cc.png", f"P_{TRAIN_ID}", "", True),
        ("Low energy images/P102_R_DM_CC.jpg", "102", "", True),
        (f"Mass-Test_P_{TEST_ID}_LEFT_CC/1/1-1.dcm", f"P_{TEST_ID}", "", False),
        (f"{TRAIN_ID}_LEFT_CC.png", TRAIN_ID, "", False),
        ("scan.dcm", f"P_{TRAIN_ID}", "", False),
        ("scan.dcm", "P102", "", False),
    ],
)
def test_public_names_are_recognised_and_a_hospitals_own_ids_are_not(image, patient, header, known):
    cases = [Case(image, None, patient, "a", header=Header(header))]
    assert bool(find_pretraining_roles(make_cohort(cases), PATIENTS_FILE)) == known
    assert not find_pretraining_roles(make_cohort(cases, new_patients=True), PATIENTS_FILE)


@needs_real_data
def test_copies_of_pretraining_images_are_recognised_under_any_name_and_test_patients_are_not():
    cases, expected = [], set()
    for index, row in enumerate(read_csv(REAL_DATA / "cbis-mass-800/labels.csv")[::40]):
        image, copy = (
            Image.open(REAL_DATA / "cbis-mass-800" / row["image"]).resize((480, 700)),
            io.BytesIO(),
        )
        if index % 3:
            image = ImageOps.expand(ImageOps.crop(image, (20, 60, 30, 25)), (0, 40, 90, 0))
        (ImageOps.mirror(image) if index % 2 else image).save(copy, "jpeg", quality=85)
        pixels = np.asarray(Image.open(copy).convert("L"), np.uint16)
        cases.append(
            Case(f"{index}.jpg", None, f"w{index}", "a", perceptual_hash=compute_perceptual_hash(pixels))
        )
        expected |= {f"w{index}"} if row["split"] == "train" else set()
    for path in sorted((REAL_DATA / "mias/images").iterdir())[:10]:
        cases.append(
            Case(
                path.name,
                None,
                path.stem,
                "a",
                perceptual_hash=compute_perceptual_hash(read_mammogram(path).pixels),
            )
        )
    assert 20 < len(expected) < 40
    assert set(find_pretraining_roles(make_cohort(cases), PATIENTS_FILE)) == expected


@pytest.mark.parametrize("design", [{"test_share": 0}, {"test_share": 0.3}])
def test_pretraining_patients_are_trained_on_and_never_held_out(design):
    public_cases = [
        Case(f"P_{n}_LEFT_CC", None, f"P_{n}", "ab"[i % 2])
        for i, n in enumerate([TRAIN_ID, "00004", "00009"])
    ]
    cohort = make_cohort([*public_cases, *(Case(str(n), None, str(n), "ab"[n % 2]) for n in range(20))])
    mark_pretraining_cases(cohort, PATIENTS_FILE)
    for split in build_evaluation_splits(cohort, folds=5, seed=0, **design):
        assert {0, 1, 2} <= set(split.train)
        assert sorted([*split.train, *split.test]) == list(range(23))
    with pytest.raises(InputError, match="pretrained on every patient"):
        build_evaluation_splits(make_cohort(public_cases), folds=5, seed=0, **design)


def test_a_sheet_cannot_put_pretraining_patients_in_the_test_split():
    cohort = make_cohort(Case(f"P_{n}_LEFT_CC", None, f"P_{n}", "a", "test") for n in (TRAIN_ID, TEST_ID))
    mark_pretraining_cases(cohort, PATIENTS_FILE)
    assert [case.patient_id for case in cohort.used] == [f"P_{TEST_ID}"]
